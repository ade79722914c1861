"""Coverage and interval score of `predict --interval 0.9` on test rows, beside MAPIE's cross-conformal lightgbm.

python benchmarks/row_intervals.py RUN...

Each run needs a `test_path` with labels. `benchmarks/shipping.py` leaves such runs in its --work directory.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from mapie.regression import CrossConformalRegressor
from sklearn.model_selection import KFold
from timing import print_row, print_target_check

import stackrun

LEVEL, MIN_CHECKED_ROW_COUNT = 0.9, 1000


def compute_interval_score(actual: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    """Return the Winkler score: the width, plus a penalty proportional to each miss. Lower is better."""
    return np.mean(upper - lower + 2 / (1 - LEVEL) * ((lower - actual).clip(0) + (actual - upper).clip(0)))


def compute_mapie_interval(train: pd.DataFrame, test: pd.DataFrame, target: str) -> tuple[np.ndarray, np.ndarray]:
    rows = pd.concat([train, test]).drop(columns=target)
    string_columns = rows.select_dtypes(exclude="number").columns
    rows[string_columns] = rows[string_columns].astype("category")
    model = LGBMRegressor(verbose=-1, n_jobs=1, random_state=0)
    peer = CrossConformalRegressor(model, confidence_level=LEVEL, cv=KFold(5, shuffle=True, random_state=0))
    bounds = peer.fit_conformalize(rows[: len(train)], train[target]).predict_interval(rows[len(train) :])[1]
    return bounds[:, 0, 0], bounds[:, 1, 0]


def main(run_directories: list[str]) -> None:
    warnings.simplefilter("ignore")
    print_row("table", "test rows", "covered", "by third of the predictions", "labels in a set", "score", "MAPIE's")
    set_coverages, interval_coverages, third_coverages, ratios = [], [], [], []
    for run in map(stackrun.load, run_directories):
        dataset, name = run.report["config"]["dataset"], run.report["name"]
        test, target = pd.read_csv(dataset["test_path"], dtype={dataset["target"]: str}), dataset["target"]
        intervals, is_checked = run.predict_interval(dataset["test_path"], LEVEL), len(test) >= MIN_CHECKED_ROW_COUNT
        if run.classes:
            labels = [text.split("|") for text in intervals["set"]]
            coverage = np.mean([label in label_set for label, label_set in zip(test[target], labels, strict=True)])
            set_coverages += [coverage] * is_checked
            print_row(name, len(test), coverage, "", np.mean(list(map(len, labels))), "", "")
            continue
        actual, lower, upper = (
            test[target].to_numpy(float),
            intervals["lower"].to_numpy(),
            intervals["upper"].to_numpy(),
        )
        is_covered, score, peer = (
            (lower <= actual) & (actual <= upper),
            compute_interval_score(actual, lower, upper),
            "",
        )
        coverage_by_third = [
            third.mean() for third in np.array_split(is_covered[np.argsort(intervals[target].to_numpy())], 3)
        ]
        if not dataset.get("time"):  # MAPIE's folds would learn from the future
            peer = compute_interval_score(actual, *compute_mapie_interval(pd.read_csv(dataset["path"]), test, target))
            ratios.append(score / peer)
            interval_coverages += [is_covered.mean()] * is_checked
            third_coverages += coverage_by_third * is_checked
        print_row(
            name,
            len(test),
            is_covered.mean(),
            ", ".join(f"{value:.3f}" for value in coverage_by_third),
            "",
            score,
            peer,
        )
    if set_coverages:
        print_target_check("Lowest coverage of sets", min(set_coverages), 0.88, at_least=True)
    if interval_coverages:
        print_target_check("Lowest coverage of intervals", min(interval_coverages), 0.88, at_least=True)
        print_target_check("Highest coverage of intervals", max(interval_coverages), 0.93)
        print_target_check("Lowest coverage in a third", min(third_coverages), 0.85, at_least=True)
    if ratios:
        print_target_check("Interval score over MAPIE's, geometric mean", np.exp(np.mean(np.log(ratios))), 0.9)


if __name__ == "__main__":
    main(sys.argv[1:])
