"""Whole-process seconds against scikit-learn, mlxtend and vecstack, on the same models, folds and cores.

python benchmarks/speed.py [--rounds 3] [--rows N]

"careful" is a scikit-learn user who calls cross_val_predict once for each model, and reuses it for four strategies.
mlxtend takes scikit-learn 1.10 for an old version and fails, so install scikit-learn 1.9.1 first.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from joblib import cpu_count
from sklearn.datasets import load_breast_cancer, make_classification
from timing import TimedRun, fit, print_figure, print_machine, print_row, print_target_check, run_timed

from stackrun.config.registry import MODELS

LIGHT = ["knn", "random_forest", "decision_tree", "adaboost"]
HEAVY = [
    *LIGHT,
    "extra_trees",
    "bagging",
    "gradient_boosting",
    "xgboost",
    "lightgbm",
    "logistic_regression",
    "naive_bayes",
]
BOOSTERS = ["lightgbm", "xgboost", "hist_gradient_boosting", "logistic_regression"]
WORKLOADS = [(569, LIGHT), (569, HEAVY), (5_000, HEAVY), (120_000, BOOSTERS)]
FOUR_STRATEGIES = ["cv_stacking", "naive_stacking", "hard_voting", "soft_voting"]


def write_data(rows: int, path: Path) -> None:
    X, y = (
        load_breast_cancer(return_X_y=True)
        if rows == 569
        else make_classification(rows, 20, n_informative=10, random_state=0)
    )
    np.savetxt(
        path, np.c_[X, y], "%.6g", ",", header=",".join([*(f"x{i}" for i in range(X.shape[1])), "y"]), comments=""
    )


def make_config(directory: Path, models: list[str], **keys: object) -> dict:
    dataset = {"path": str(directory / "data.csv"), "target": "y"}
    shared = {"preprocess": "none", "meta_model": "logistic_regression", "strategies": ["cv_stacking"]}
    return {"dataset": dataset, "base_models": models} | shared | keys


def compare_contenders(directory: Path, models: list[str], rounds: int) -> tuple[dict[str, list[float]], list[float]]:
    """Return each contender's seconds, and the peak memory of scikit-learn and of stackrun.

    Every contender runs once per round, so that a slow period of the machine affects all. Memory is measured in
    separate runs, since sampling it slows a program that uses every core.
    """
    cores, classes = cpu_count(), json.dumps([MODELS[name].classifier for name in models])

    def run_stackrun(memory: bool = False, **keys: object) -> TimedRun:
        shutil.rmtree(directory / "runs", ignore_errors=True)
        return fit(make_config(directory, models, **keys), directory, memory=memory)

    def run_peer(name: str, jobs: int, memory: bool = False) -> TimedRun:
        script = Path(__file__).with_name("peers.py")
        return run_timed([sys.executable, script, name, jobs, directory / "data.csv", classes], memory)

    megabytes = [run_peer("sklearn", cores, memory=True).megabytes, run_stackrun(memory=True).megabytes]
    contenders = {
        "ours": run_stackrun,
        "refit": partial(run_stackrun, refit=True),
        "ours, four": partial(run_stackrun, strategies=FOUR_STRATEGIES),
    }
    settings = [
        ("vecstack", 1),
        *((name, jobs) for name in ("sklearn", "mlxtend", "four", "careful") for jobs in (1, cores)),
    ]
    contenders |= {f"{name} {jobs}": partial(run_peer, name, jobs) for name, jobs in settings}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds[name].append(contender().seconds)
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="one workload of so many rows, in place of the usual four")
    arguments, ratios = parser.parse_args(), defaultdict(list)
    print_machine()
    peers = ("sklearn", "mlxtend", "vecstack")
    titles = ("ours", "ratio", "ours, refit", "sklearn, four", "careful, four", "ours, four")
    print_row("rows x models", *peers, *titles, "sklearn MB", "our MB", "widest spread")
    for rows, models in [(arguments.rows, LIGHT)] if arguments.rows else WORKLOADS:
        with tempfile.TemporaryDirectory() as name:
            write_data(rows, Path(name, "data.csv"))
            runs, (peer_megabytes, our_megabytes) = compare_contenders(Path(name), models, arguments.rounds)
        seconds = {name: median(samples) for name, samples in runs.items()}
        *others, four, careful = (
            min(s for name, s in seconds.items() if name.startswith(peer)) for peer in (*peers, "four", "careful")
        )
        ratios["one"].append(min(others) / seconds["ours"])
        ratios["refit"].append(min(others) / seconds["refit"])
        ratios["four"].append(four / seconds["ours, four"])
        ratios["careful"].append(careful / seconds["ours, four"])
        ratios["memory"].append(our_megabytes / peer_megabytes)
        spread = max((max(samples) - min(samples)) / median(samples) for samples in runs.values())
        cells = (*others, seconds["ours"], ratios["one"][-1], seconds["refit"], four, careful, seconds["ours, four"])
        print_row(f"{rows:,} x {len(models)}", *cells, round(peer_megabytes), round(our_megabytes), f"{spread:.0%}")
    print_figure("one stack, times as fast as the fastest peer", geometric_mean(ratios["one"]))
    print_figure("  on the worst workload", min(ratios["one"]))
    print_figure("  with refit: true", geometric_mean(ratios["refit"]))
    print_target_check(
        "four strategies, times as fast as scikit-learn", geometric_mean(ratios["four"]), 2.8, at_least=True
    )
    print_figure("four strategies, times as fast as its careful user", geometric_mean(ratios["careful"]))
    print_figure("peak memory over scikit-learn's, at worst", max(ratios["memory"]))


if __name__ == "__main__":
    main()
