"""The file that `ship` writes by default for `base_models: auto`: its answers, its speed on one thread, and its size.

    python benchmarks/shipping.py --runs DIR --work DIR
    python benchmarks/shipping.py SUITE... --work DIR --bare PYTHON --autogluon PYTHON --node-modules DIR

--runs ships each finished run in DIR that has test rows, and needs no peer.
The second form also compares with AutoGluon.
--bare is the Python of an environment with only onnxruntime and numpy, and --autogluon that of AutoGluon's (see
accuracy.py). --node-modules holds onnxruntime-node. Runs and AutoGluon's predictors are kept in --work, and reused.
"""

import argparse
import json
import os
import time
from math import nan
from pathlib import Path
from statistics import geometric_mean

from stackrun.core.machine import SINGLE_THREAD_ENVIRONMENT

MULTITHREADED_ENVIRONMENT = dict(os.environ)
os.environ.update(SINGLE_THREAD_ENVIRONMENT, ORT_DISABLE_TELEMETRY="1", POLARS_MAX_THREADS="1")

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from tables import Table, load_suite  # noqa: E402
from timing import STACKRUN, fit, print_machine, print_row, print_target_check, run_timed  # noqa: E402

import stackrun  # noqa: E402
from stackrun import runs  # noqa: E402
from stackrun.inference.predictor import Predictor  # noqa: E402
from stackrun.io.frames import convert_to_table  # noqa: E402

SCRIPT_DIRECTORY = Path(__file__).parent
BATCH_ROW_COUNT = 100_000


def load_or_fit_run(table: Table, options: argparse.Namespace) -> stackrun.Run:
    if not any(options.work.glob(f"runs/*_{table.name}")):
        fit(table.make_config(base_models="auto", time_limit=60), options.work)
    return stackrun.load(table.name, runs_dir=options.work / "runs")


def measure_autogluon(table: Table, preset: str, rows: int, options: argparse.Namespace) -> float:
    command, models = (
        [options.autogluon, SCRIPT_DIRECTORY / "autogluon_predictor.py"],
        options.work / f"ag/{table.name}-{preset}",
    )
    if not models.exists():
        run_timed(
            [*command, "fit", models, table.directory, table.target, table.task, preset, 180],
            environment=MULTITHREADED_ENVIRONMENT,
        )
    return run_timed(["taskset", "-c", 0, *command, "measure", models, table.directory, rows]).parse_json()["seconds"]


def measure_best_result(run: stackrun.Run, test: pd.DataFrame, rows: int) -> float:
    """`predict` of the best result, with its models loaded and its rows in a frame."""
    predictor, batch = Predictor(run.folder), convert_to_table(test.sample(rows, replace=True, random_state=0))
    started = time.perf_counter()
    predictor.predict(batch)
    return time.perf_counter() - started


def measure(table: Table, options: argparse.Namespace) -> dict[str, float]:
    run, out, test_file = (
        load_or_fit_run(table, options),
        options.work / "shipped" / table.name,
        table.directory / "test.csv.gz",
    )
    ship_seconds = run_timed([*STACKRUN, "ship", run.folder, "--out", out]).seconds
    times = run_timed([options.bare, SCRIPT_DIRECTORY / "onnx_runner.py", out, test_file, BATCH_ROW_COUNT]).parse_json()
    test, card = pd.read_csv(test_file), json.loads((out / "model.json").read_bytes())
    expected = (run.predict_proba if run.classes else run.predict)(test_file, "recommended")
    actual = [np.load(out / "answers.npy")]
    if options.node_modules:
        node = run_timed(
            ["node", SCRIPT_DIRECTORY / "onnx_runner.js", out],
            environment=os.environ | {"NODE_PATH": options.node_modules},
        )
        actual.append(np.reshape(node.parse_json()["answers"], expected.shape))
    scale = BATCH_ROW_COUNT / options.python_rows
    return {
        "difference": np.abs(np.array(actual) - expected).max() / (1 if run.classes else test[table.target].std()),
        "ship s": ship_seconds,
        "MB": card["bytes"] / 1e6,
        "row ms": times["one"] * 1000,
        "best_v150 row ms": measure_autogluon(table, "best_v150", 1, options) * 1000,
        "100,000 rows s": times["many"],
        "best's s": measure_best_result(run, test, options.python_rows) * scale,
        "medium's s": measure_autogluon(table, "medium", BATCH_ROW_COUNT, options),
        "error over best's": table.get_error(card["test"]) / table.get_error(card["best"]["test"]),
        "test rows": len(test),
    }


def measure_finished_run(directory: Path, work: Path) -> dict:
    """The time is the card's: the median over test rows, on one thread."""
    report = runs.read_report(directory)
    card = stackrun.load(directory).ship(work / "shipped" / directory.name)
    metric, result = card["metric"], runs.get_result(report, "recommended")
    error, best_error = (
        1 - scores[metric] if report["greater_is_better"] else scores[metric]
        for scores in (card["test"], card["best"]["test"])
    )
    footprint = result["footprint"] or {"nanoseconds": nan, "bytes": nan}
    return {
        "run": directory.name,
        "members": len(card["members"]),
        "fits": f"{result['fits']} of {runs.get_result(report, 'best')['fits']}",
        "free text": any(column["role"] == "text" for column in card["inputs"]),
        "row ms": card["ms_per_row"],
        "estimate, less overhead": footprint["nanoseconds"] / 1e6,
        "MB": card["bytes"] / 1e6,
        "estimated MB": footprint["bytes"] / 1e6,
        "error over best's": error / best_error,
    }


def report_finished_runs(directory: Path, work: Path) -> None:
    rows = []
    for path in sorted(directory.rglob("report.json")):
        if "included" not in path.parts and runs.read_report(path.parent)["data"]["test_rows"]:
            rows.append(measure_finished_run(path.parent, work))
            if len(rows) == 1:
                print_row(*rows[0])
            print_row(*rows[-1].values())
    if not rows:
        raise SystemExit(f"{directory} has no finished run with test rows.")
    if milliseconds := [row["row ms"] for row in rows if not row["free text"]]:
        print_target_check("ms for one row without free text, at worst", max(milliseconds), 1)
        print_target_check("the same, geometric mean", geometric_mean(milliseconds), 0.3)
    print_target_check("largest file, MB", max(row["MB"] for row in rows), 25)
    print_target_check("test error over best's", geometric_mean(row["error over best's"] for row in rows), 1.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", type=Path, nargs="*")
    parser.add_argument("--runs", type=Path, metavar="DIR")
    parser.add_argument("--tables", nargs="+", help="default: all")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--bare", metavar="PYTHON")
    parser.add_argument("--autogluon", metavar="PYTHON")
    parser.add_argument("--node-modules", metavar="DIR")
    parser.add_argument(
        "--python-rows", type=int, default=BATCH_ROW_COUNT, help="time `predict` on fewer rows, and scale up"
    )
    options = parser.parse_args()
    if not (options.runs or (options.suites and options.bare and options.autogluon)):
        parser.error("give --runs, or a suite with --bare and --autogluon")
    print_machine()
    if options.runs:
        report_finished_runs(options.runs, options.work)
        return
    rows = []
    for table in (table for directory in options.suites for table in load_suite(directory)):
        if table.name in (options.tables or [table.name]):
            rows.append(measure(table, options))
            if len(rows) == 1:
                print_row("table", *rows[0])
            print_row(table.name, *rows[-1].values())

    def compute_mean_ratio(numerator: str, denominator: str = "") -> float:
        return geometric_mean(row[numerator] / row.get(denominator, 1) for row in rows)

    print_target_check("largest difference from predict", max(row["difference"] for row in rows), 1e-4)
    print_target_check("ms for one row", compute_mean_ratio("row ms"), 1)
    print_target_check(
        "one row, times as fast as best_v150", compute_mean_ratio("best_v150 row ms", "row ms"), 50, at_least=True
    )
    print_target_check(
        "100,000 rows, times as fast as best", compute_mean_ratio("best's s", "100,000 rows s"), 2, at_least=True
    )
    print_target_check(
        "100,000 rows, times as fast as medium", compute_mean_ratio("medium's s", "100,000 rows s"), 1, at_least=True
    )
    print_target_check("largest file, MB", max(row["MB"] for row in rows), 25)
    print_target_check("test error over best's", compute_mean_ratio("error over best's"), 1.01)
    large = [row["error over best's"] for row in rows if row["test rows"] >= 1000]
    print_target_check("the same, at worst with 1,000 test rows", max(large, default=1), 1.03)


if __name__ == "__main__":
    main()
