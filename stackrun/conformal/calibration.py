"""Prediction intervals and label sets, by conformal prediction from a result's out-of-fold errors."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.conformal.difficulty import DIFFICULTY_COLUMN, DifficultyModel, assign_cross_fitting_parts
from stackrun.conformal.residuals import ResidualModel, Residuals, compute_conformal_factor, compute_weighted_quantile
from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows, Targets
from stackrun.errors import InputError, Notice
from stackrun.inference.out_of_fold import StoredOutOfFold
from stackrun.inference.prediction_tables import (
    TEST_PREDICTIONS_FILE,
    extract_predictions,
    extract_targets,
    read_stored_table,
)

_LABEL_SEPARATOR = "|"
_MIN_COVERAGE_SHORTFALL = 0.03  # on the test rows, for a warning


class ConformalPredictor:
    """One result of a run, calibrated for the coverage `level`. It does not depend on the rows to predict."""

    def __init__(self, run_directory: Path, report: runs.Report, result: runs.ResultRecord, level: float) -> None:
        runs.reject_format_1(report, "prediction intervals")
        self.result_name, self.level = result["name"], level
        if not 0 < level < 1:
            raise InputError(f"An interval's level must lie between 0 and 1, as in 0.9. It is {level:g}.")
        if result["leaky"]:
            raise InputError(
                f"{self.result_name} is leaky, so it has no out-of-fold errors to calibrate intervals with. "
                "Choose another result with --use."
            )
        stored = StoredOutOfFold(run_directory, report)
        indices = np.flatnonzero(stored.frame["scored"].to_numpy() & (stored.targets.row_weights > 0))
        targets, values = stored.targets[indices], stored[self.result_name][indices].values
        units = stored.folds.rows[indices] if targets.groups is None else targets.groups
        corrected_level = _compute_corrected_level(level, units, targets)
        self.classes = list(targets.classes)
        if self.classes:
            self.min_probability = _compute_min_probability(values, targets, corrected_level)
        else:
            repeats, is_forward = stored.folds.repeats, stored.folds.is_forward
            self.difficulty_model = DifficultyModel.load(run_directory)
            self.bounds = _infer_target_bounds(stored.targets[: len(stored.targets) // repeats])
            predicted, difficulty = values[:, 0].clip(*self.bounds), _extract_difficulty(stored.frame)[indices]
            errors = targets.values - predicted
            residuals = Residuals(predicted, errors, difficulty, targets.row_weights, repeats, is_forward)
            self.residual_model = ResidualModel(residuals, level)
            parts = assign_cross_fitting_parts(targets.split_indices, repeats)
            self.factor = compute_conformal_factor(residuals, parts, level, corrected_level)
        self.notices = [*_iter_notices(report, result), *self._check_coverage(run_directory / TEST_PREDICTIONS_FILE)]

    def predict_columns(self, predictions: Predictions, rows: Rows) -> list[pl.Series]:
        """Return the columns `lower` and `upper` for regression, or `set` for classification."""
        if not self.classes:
            lower, upper = self._predict_bounds(predictions, self.difficulty_model.predict(rows))
            return [pl.Series("lower", lower), pl.Series("upper", upper)]
        masks, mask_indices = np.unique(self._predict_label_masks(predictions), axis=0, return_inverse=True)
        sets = [_LABEL_SEPARATOR.join(self.classes[code] for code in np.flatnonzero(mask)) for mask in masks]
        return [pl.Series("set", sets, pl.String).gather(mask_indices)]

    def _predict_label_masks(self, predictions: Predictions) -> np.ndarray:
        return _compute_conformity_scores(predictions.values) >= self.min_probability

    def _predict_bounds(self, predictions: Predictions, difficulty: np.ndarray) -> list[np.ndarray]:
        predicted = predictions.values[:, 0].clip(*self.bounds)
        below, above = self.residual_model.predict_margins(predicted, difficulty)
        return [(predicted + self.factor * margin).clip(*self.bounds) for margin in (-below, above)]

    def _check_coverage(self, path: Path) -> Iterator[Notice]:
        """Yield a warning if the coverage of the test predictions at `path` is too low. They change no interval."""
        if not path.exists():
            return
        frame = read_stored_table(path)
        frame = frame.filter(frame["target"].is_not_null() if self.classes else frame["target"].is_not_nan())
        if frame.is_empty() or not frame["weight"].sum() or f"prediction:{self.result_name}" not in frame.columns:
            return
        predictions = extract_predictions(frame, self.result_name, self.classes)
        targets, weights = extract_targets(frame, self.classes), frame["weight"].to_numpy()
        if self.classes:
            is_covered = self._predict_label_masks(predictions)[np.arange(len(frame)), targets]
        else:
            lower, upper = self._predict_bounds(predictions, _extract_difficulty(frame))
            is_covered = (lower <= targets) & (targets <= upper)
        units = frame["group"].to_numpy().astype(int) if "group" in frame.columns else np.arange(len(frame))
        coverage = np.average(is_covered, weights=weights)
        variance = self.level * (1 - self.level) / _compute_effective_count(units, weights)
        if self.level - coverage > max(_MIN_COVERAGE_SHORTFALL, 3 * math.sqrt(variance)):
            text = (
                f"These intervals cover the target for only {coverage:.0%} of the run's test rows, "
                f"not {100 * self.level:g}%. Expect them to be too narrow for new rows too."
            )
            yield Notice("interval_shortfall", text)


def _extract_difficulty(frame: pl.DataFrame) -> np.ndarray:
    return frame[DIFFICULTY_COLUMN].to_numpy().astype(float)


def _compute_effective_count(units: np.ndarray, weights: np.ndarray) -> float:
    """Return Kish's effective number of rows or groups. `units` has each row's row index or group code."""
    totals = np.bincount(units, weights / weights.max())
    return totals.sum() ** 2 / (totals**2).sum()


def _iter_notices(report: runs.Report, result: runs.ResultRecord) -> Iterator[Notice]:
    if report["config"]["dataset"].get("time"):
        text = (
            "The intervals come from the errors of the forward folds. They assume that later errors are like those. "
            "They can be too narrow after a change, or further ahead than one fold."
        )
        yield Notice("interval_assumption", text)
    if result["note"]:
        text = f"{result['name']} is not ranked, so its out-of-fold errors and its intervals may be too small."
        yield Notice("unranked_result", text)
    if labels := [label for label in report["data"]["classes"] if _LABEL_SEPARATOR in label]:
        text = f"The label {labels[0]!r} contains {_LABEL_SEPARATOR}, which also separates the labels of a set."
        yield Notice("ambiguous_sets", text)


def _compute_corrected_level(level: float, units: np.ndarray, targets: Targets) -> float:
    """Return the quantile with the finite-sample correction, which covers one more row or group."""
    count = _compute_effective_count(units, targets.row_weights)
    if count + 1e-9 < level / (1 - level):
        noun = "rows" if targets.groups is None else "groups"
        required_count, actual_count = math.ceil(level / (1 - level) - 1e-9), len(np.unique(units))
        max_level = math.floor(100 * count / (count + 1) + 1e-9) / 100
        remark = f", which are so unequal that they count as {math.floor(count):,}" * (actual_count >= required_count)
        raise InputError(
            f"An interval of {level:g} needs the out-of-fold errors of at least {required_count:,} {noun}. "
            f"This run has {actual_count:,}{remark}. Ask for {max_level:g} or less."
        )
    return level * (count + 1) / count


def _compute_conformity_scores(probabilities: np.ndarray) -> np.ndarray:
    """Return `probabilities` with 1 for the most probable label, so that no set is empty."""
    return np.where(probabilities == probabilities.max(axis=1, keepdims=True), 1, probabilities)


def _compute_min_probability(probabilities: np.ndarray, targets: Targets, level: float) -> float:
    scores = _compute_conformity_scores(probabilities)[np.arange(len(targets)), targets.values]
    quantile = -compute_weighted_quantile(-scores, level, targets.row_weights)
    if quantile == 1:
        return 1.0
    # Use the midpoint to the next score: votes and neighbors give few distinct scores, which the fold mean blurs.
    return (quantile + scores[scores < quantile].max(initial=0)) / 2


def _infer_target_bounds(targets: Targets) -> tuple[float, float]:
    """Return bounds that keep the target's sign, keep a proportion below 1, and stop at a censored extreme."""
    values = targets.values
    minimum, maximum = values.min(), values.max()
    thirds = np.array_split(values if targets.times is None else values[np.argsort(targets.times)], 3)

    def is_censored(value: float) -> bool:  # in every third, because a temporary plateau is not a bound
        return all((third == value).sum() >= max(2, len(third) / 200) for third in thirds)

    low = minimum if is_censored(minimum) else 0.0 if minimum >= 0 else -np.inf
    is_proportion = minimum >= 0 and maximum <= 1
    return low, maximum if is_censored(maximum) else 0.0 if maximum <= 0 else 1.0 if is_proportion else np.inf
