"""How often `compare` finds a clear difference between two feature ideas: where there is none, and where there is.

Usage: python benchmarks/paired_runs.py [PAIRS]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import stackrun
from stackrun import runs
from stackrun.report.comparison.ranking import group_runs

ROWS = 1000
CASES = {"ridge": "rmse", "lightgbm_coarse": "roc_auc"}


def has_significant_difference(model: str, second_weight: float, seed: int) -> bool:
    """Each run gets a shared column and one of two others. At a weight of 1, the two are equally useful."""
    shared, first, second, noise = np.random.default_rng(seed).normal(size=(4, ROWS))
    signal = shared + first + second_weight * second + noise
    target = signal if CASES[model] == "rmse" else signal > 0
    config = {"dataset": {"target": "y", "test_size": 0}, "metric": CASES[model], "base_models": [model]}
    with tempfile.TemporaryDirectory() as directory:
        for feature in (first, second):
            frame = pl.DataFrame({"shared": shared, "idea": feature, "y": target})
            stackrun.fit(config, frame, runs_dir=directory, jobs=1, cache=False)
        (group,) = group_runs(
            [runs.open_run(run_directory) for run_directory in runs.list_run_directories(Path(directory))], None
        )
        gain = group.compute_paired_gain(group.best_entries[1])
    assert gain is not None
    return gain.outcome != "tie"


def main() -> None:
    pairs = int(sys.argv[1]) if sys.argv[1:] else 100
    warnings.simplefilter("ignore")
    for model, metric in CASES.items():
        for label, weight in (("equally useful", 1), ("one half as strong", 0.5)):
            significant_count = sum(has_significant_difference(model, weight, seed) for seed in range(pairs))
            print(f"{model}, {metric}, {label}: a clear difference in {significant_count} of {pairs} pairs", flush=True)


if __name__ == "__main__":
    main()
