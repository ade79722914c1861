"""`base_models: auto` against AutoGluon, on the same cores: error and seconds for each table.

    python benchmarks/accuracy.py SUITE --autogluon PYTHON --preset medium --share 0.2
    python benchmarks/accuracy.py SUITE --autogluon PYTHON --preset best_v150 --its-limit 180 --our-limit 60

PYTHON is that of an environment with `autogluon.tabular[lightgbm,catboost,fastai] xgboost-cpu torch setuptools`.
All figures are kept in --figures, so that a second budget need not fit AutoGluon again.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from tables import Table, load_suite
from timing import fit, print_machine, print_row, print_target_check, run_timed

import stackrun

MIN_TIME_LIMIT = 10  # seconds


def cache_figures(path: Path, key: str, figures: dict | None = None) -> dict | None:
    """Store `figures` under `key` if they are given, and return the figures under `key`."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    if figures:
        path.write_text(json.dumps(stored | {key: figures}, indent=1))
    return figures or stored.get(key)


def measure_autogluon(table: Table, options: argparse.Namespace) -> dict:
    key, script = f"{options.preset} {table.name}", Path(__file__).with_name("autogluon_peer.py")
    command = [options.autogluon, script, table.directory, table.target, table.task, options.preset, options.its_limit]
    return cache_figures(options.figures, key) or cache_figures(options.figures, key, run_timed(command).parse_json())


def measure_stackrun(table: Table, limit: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        result = fit(table.make_config(base_models="auto", time_limit=limit), Path(directory))
        report = result.parse_json()
        run = stackrun.load(report["run_dir"])
        started = time.perf_counter()  # as AutoGluon's: in a process that has its libraries, loading its models
        run.predict(table.directory / "test.csv.gz")
        predict_seconds = time.perf_counter() - started
    results = {row["name"]: row for row in report["results"]}
    verdict = report["verdict"]
    test_gain = table.get_error(results[verdict["baseline"]]["test"]) - table.get_error(
        results[verdict["strategy"]]["test"]
    )
    return {
        "error": table.get_error(results[report["best"]]["test"]),
        "seconds": result.seconds,
        "predict_seconds": predict_seconds,
        "test_rows": report["data"]["test_rows"],
        "verdict": f"{verdict['outcome']} {verdict['difference']:+.3g}, test {test_gain:+.3g}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--autogluon", metavar="PYTHON")
    parser.add_argument("--preset", choices=["medium", "best", "best_v150"], default="medium")
    parser.add_argument("--its-limit", type=float, default=300, metavar="SECONDS")
    parser.add_argument("--our-limit", type=float, default=300, metavar="SECONDS")
    parser.add_argument("--share", type=float, help="of AutoGluon's time on each table, instead of --our-limit")
    parser.add_argument("--figures", type=Path, default=Path("runs/accuracy.json"))
    options = parser.parse_args()
    import lightgbm, xgboost, stackrun.inference.predictor  # noqa: E401, F401, I001  (so that no prediction is timed with an import)

    print_machine()
    print_row(
        "table", "its error", "our error", "ratio", "its s", "our limit", "our s", "its predict s", "ours", "verdict"
    )
    ratios, large_table_ratios, predict_ratios = [], [], []
    for table in load_suite(options.suite):
        peer = measure_autogluon(table, options)
        limit = max(MIN_TIME_LIMIT, round(options.share * peer["seconds"], 1)) if options.share else options.our_limit
        our_figures = cache_figures(
            options.figures, f"ours {options.share or limit} {table.name}", measure_stackrun(table, limit)
        )
        ratios.append(our_figures["error"] / peer["error"])
        large_table_ratios += ratios[-1:] if our_figures["test_rows"] >= 1000 else []
        predict_ratios.append(our_figures["predict_seconds"] / peer["predict_seconds"])
        seconds = (
            peer["seconds"],
            limit,
            our_figures["seconds"],
            peer["predict_seconds"],
            our_figures["predict_seconds"],
        )
        print_row(table.name, peer["error"], our_figures["error"], ratios[-1], *seconds, our_figures["verdict"])
    print(f"error ratio, geometric mean: {geometric_mean(ratios):.3f}")
    print_target_check("worst ratio with 1,000 test rows or more", max(large_table_ratios, default=0), 1.02)
    print(f"prediction time ratio, geometric mean: {geometric_mean(predict_ratios):.2f}")


if __name__ == "__main__":
    main()
