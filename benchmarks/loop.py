"""Time reruns after a config change, the lightweight commands, and the estimator, as whole processes."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from joblib import cpu_count
from speed import HEAVY, make_config, write_data
from timing import STACKRUN, fit, print_figure, print_machine, print_target_check, run_timed

_MIN_CHECKED_SECONDS = 30  # on a shorter run, start-up outweighs the scheduling
ESTIMATOR = """
import sys, numpy as np
from lightgbm import LGBMClassifier
from sklearn.ensemble import ExtraTreesClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
table = np.loadtxt(sys.argv[2], delimiter=",", skiprows=1)
models = [("a", LGBMClassifier(verbose=-1, n_jobs=1)), ("b", ExtraTreesClassifier()), ("c", LogisticRegression())]
if sys.argv[1] == "ours":
    from stackrun import StackClassifier
    stack = StackClassifier(models, meta_model=LogisticRegression(), strategies=["cv_stacking"], preprocess="none")
else:
    stack = StackingClassifier(models, LogisticRegression(), n_jobs=int(sys.argv[1]))
stack.fit(table[:, :-1], table[:, -1]).predict(table[:1000, :-1])
"""


def measure_median_seconds(*arguments: object, rounds: int = 15) -> float:
    return median(run_timed([*STACKRUN, *arguments]).seconds for _ in range(rounds))


def time_reruns(directory: Path, rows: int) -> Path:
    write_data(rows, directory / "data.csv")
    cold = fit(make_config(directory, HEAVY), directory)
    fit_seconds = sum(row["fit_seconds"] for row in cold.parse_json()["results"] if row["kind"] == "model")
    print(f"cold run: {cold.seconds:.1f} s")
    overhead = "wall time over the fits' own time for each core", cold.seconds / (fit_seconds / cpu_count())
    if cold.seconds >= _MIN_CHECKED_SECONDS:
        print_target_check(*overhead, 1.1)
    else:
        print_figure(*overhead)
    for change in ({"meta_model": "ridge"}, {"strategies": ["nnls", "soft_voting"]}):
        rerun = fit(make_config(directory, HEAVY, **change), directory)
        print_target_check(
            f"rerun with {change}, {rerun.parse_json()['fits']['computed']} fits, times as fast",
            cold.seconds / rerun.seconds,
            10,
            at_least=True,
        )
    print("fits to add one model:", fit(make_config(directory, [*HEAVY, "ridge"]), directory).parse_json()["fits"])
    return Path(cold.parse_json()["run_dir"])


def time_commands(directory: Path, run: Path) -> None:
    for index in range(200):
        (copy := directory / "many" / f"2027-01-01_000000_run{index}").mkdir(parents=True)
        shutil.copy(run / "report.json", copy)
    for arguments in (["--help"], ["models"], ["compare", "--runs-dir", directory / "many"]):
        print_figure(f"{arguments[0]}, seconds", measure_median_seconds(*arguments))


def time_estimator(directory: Path, sizes: list[int]) -> None:
    for rows in sizes:
        write_data(rows, directory / "data.csv")
        command = [sys.executable, "-c", ESTIMATOR]
        rounds = [
            [run_timed([*command, variant, directory / "data.csv"]).seconds for variant in ("ours", 1, -1)]
            for _ in range(3)
        ]
        our_seconds, *peer_seconds = map(median, zip(*rounds, strict=True))
        print(
            f"{rows:,} rows: StackClassifier {our_seconds:.2f} s, "
            f"StackingClassifier at its fastest {min(peer_seconds):.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="so many rows, in place of the usual sizes")
    rows = parser.parse_args().rows
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        time_commands(Path(name), time_reruns(Path(name), rows or 24_000))
        time_estimator(Path(name), [rows] if rows else [569, 30_000])
