"""`stackrun predict` as a whole process, and the size of a run, beside another checkout of stackrun.

python benchmarks/predicting.py CHECKOUT [--rows 100000] [--training-rows 2000] [--rounds 3] [--models NAME ...]

Each checkout fits its own runs. The commands alternate, and each time is the least of the rounds.
"""

import argparse
import json
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import polars as pl
from scale import write_table
from timing import STACKRUN, print_machine, print_row, print_target_check, run_timed

ROOT = Path(__file__).resolve().parents[1]
# The base models of each run, and the result to predict with.
CASES = {
    "linear": (["logistic_regression"], "logistic_regression"),
    "net": (["net"], "net"),
    "forest": (["random_forest"], "random_forest"),
    "stack": (["lightgbm", "extra_trees", "logistic_regression"], "cv_stacking"),
}
TARGETS = {"one row, s": 0.6, "all rows, s": 1.0, "run, MB": 1.0}  # as ratios to the other checkout


def build_environment(checkout: Path) -> dict[str, str]:
    """Import stackrun from `checkout`, with cached bytecode as after an installation."""
    variables = {"PYTHONPATH": str(checkout), "PYTHONPYCACHEPREFIX": str(Path("bytecode").resolve())}
    return os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}


def measure_case(name: str, checkouts: list[Path], rounds: int) -> list[list[float]]:
    """Return each figure of `TARGETS` for each of `checkouts`."""
    base_models, use = CASES[name]
    config = {"dataset": {"path": "train.csv", "target": "y"}, "base_models": base_models}
    Path("config.yaml").write_text(json.dumps(config))
    runs = []
    for index, environment in enumerate(map(build_environment, checkouts)):
        command = [*STACKRUN, "fit", "config.yaml", "--json", "--no-cache", "--runs-dir", f"{name}{index}"]
        runs.append((Path(run_timed(command, environment=environment).parse_json()["run_dir"]), environment))

    def time_commands(file: str, round_count: int) -> list[float]:
        options = [file, "--use", use, "--proba", "--out", "out.csv"]
        times = [
            [run_timed([*STACKRUN, "predict", run, *options], environment=variables).seconds for run, variables in runs]
            for _ in range(round_count)
        ]
        return [min(checkout_times) for checkout_times in zip(*times, strict=True)]

    sizes = [sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) / 1e6 for run, _ in runs]
    return [time_commands("one.csv", rounds), time_commands("all.csv", max(1, rounds - 1)), sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--training-rows", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    checkouts, ratios = [ROOT, options.checkout.resolve()], {label: [] for label in TARGETS}
    print_machine()
    print_row("model", "figure", "this checkout", "the other", "ratio")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_table(options.rows, Path("all.csv"))
        head = pl.read_csv("all.csv", infer_schema=False, n_rows=options.training_rows)
        head.write_csv("train.csv")
        head.head(1).write_csv("one.csv")
        for name in options.models:
            for label, (ours, other) in zip(TARGETS, measure_case(name, checkouts, options.rounds), strict=True):
                ratios[label].append(ours / other)
                print_row(name, label, ours, other, ours / other)
    for label, target in TARGETS.items():
        print_target_check(f"{label}, largest ratio", max(ratios[label]), target)


if __name__ == "__main__":
    main()
