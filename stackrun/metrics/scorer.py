"""A user's scikit-learn scorer, as a `Metric` over stored predictions."""

import hashlib
import inspect
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from stackrun.core.predictions import Predictions, concatenate, encode_one_hot, get_prediction_kind, make_perfect_values
from stackrun.core.task import Targets
from stackrun.errors import InputError
from stackrun.metrics.base import Metric
from stackrun.metrics.measurements import Measurement
from stackrun.user_code.code_identity import describe_code
from stackrun.user_code.importing import ErrorFactory, import_object

_JACKKNIFE_BLOCK_COUNT = 50
_PROBE_ROWS_PER_CLASS = 200
_MAX_PROBED_CLASSES = 12  # inferring a cost table takes one call per pair of classes


class _ReplayRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, predictions: Predictions) -> None:
        self.predictions = predictions

    def predict(self, _: Any) -> np.ndarray:
        return self.predictions.values[:, 0]


class _ReplayClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, predictions: Predictions, classes: np.ndarray) -> None:
        self.predictions, self.classes_ = predictions, classes
        self.has_returned_probabilities = False

    def predict(self, _: Any) -> np.ndarray:
        return self.classes_[self.predictions.labels]

    def predict_proba(self, _: Any) -> np.ndarray:
        self.has_returned_probabilities = True
        return self.predictions.values


def to_typed_labels(classes: tuple[str, ...]) -> np.ndarray:
    """Return `classes` as integers if every one is a canonical integer literal, and otherwise as strings."""
    are_integers = all(label.removeprefix("-").isdecimal() and str(int(label)) == label for label in classes)
    return np.array([int(label) for label in classes] if are_integers else classes)


class ScorerMetric(Metric):
    max_block_count = _JACKKNIFE_BLOCK_COUNT
    is_mean_optimal = False

    def __init__(self, name: str, targets: Targets, make_error: ErrorFactory) -> None:
        """Import the scorer `name` and infer its attributes on synthetic predictions, so it fails before any fit."""
        self.name, self._scorer = name, import_object(name, make_error)
        try:
            inspect.signature(self._scorer).bind("estimator", "X", "y")
        except TypeError, ValueError:
            message = f"{name} is not a scorer. Wrap it with sklearn.metrics.make_scorer in your module."
            raise make_error(message) from None
        code = describe_code(self._scorer)  # before any call, which may change the scorer's state
        # make_scorer negates a loss, which only its repr shows.
        self.greater_is_better = "greater_is_better=False" not in repr(self._scorer)
        probe_targets, probe_predictions = _make_probe(targets)
        try:
            estimator = _make_replay_estimator(probe_targets, probe_predictions)
            score = self._call_scorer(estimator, probe_targets)
            is_row_mean = _is_row_mean(self, probe_targets, probe_predictions)
        except InputError as error:
            raise make_error(str(error)) from None
        # The probe's score detects a change outside the code, such as in a file that the scorer reads.
        self.parameter_digest = hashlib.sha256(f"{code} {score:.6g}".encode()).hexdigest()[:16]
        self.pooling = "always" if is_row_mean else "without_time"
        if not targets.classes:
            self.needs = "numbers"
        elif estimator.has_returned_probabilities:
            self.needs = "probabilities"
            self.pooling = "always" if is_row_mean else "never"
            self.needs_permutation_baseline = not is_row_mean
        else:
            self.needs = "labels"
            self.needs_decision_rule = True
            self.is_ordinal = targets.is_ordered
            self.costs = _infer_costs(self, targets)

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        seen_rows = np.flatnonzero(targets.values >= 0) if targets.classes else np.arange(len(targets))

        def compute_influences() -> np.ndarray:
            """Use a delete-a-block jackknife, because the formula is unknown. A block contains whole groups."""
            units = np.arange(len(targets)) if targets.groups is None else targets.groups
            _, first_rows, blocks = np.unique(units % _JACKKNIFE_BLOCK_COUNT, return_index=True, return_inverse=True)
            block_count = len(first_rows)
            subsets = (seen_rows[blocks[seen_rows] != block] for block in range(block_count))
            scores = np.array([self._score_rows(targets[rows], predictions[rows]) for rows in subsets])
            influences = np.zeros(len(targets))
            if not np.isnan(scores).all():
                influences[first_rows] = np.nan_to_num(np.nanmean(scores) - scores) * (block_count - 1) / block_count
            return influences

        return self._score_rows(targets[seen_rows], predictions[seen_rows]), compute_influences

    def _score_rows(self, targets: Targets, predictions: Predictions) -> float:
        if not len(targets):
            return np.nan
        try:
            return self.sign * self._call_scorer(_make_replay_estimator(targets, predictions), targets)
        except InputError:
            if len(np.unique(targets.values)) < len(targets.classes):  # many scores are undefined if a class is absent
                return np.nan
            raise

    def _call_scorer(self, estimator: Any, targets: Targets) -> float:
        actual = estimator.classes_[targets.values] if targets.classes else targets.values
        keywords = {} if targets.weights is None else {"sample_weight": targets.weights}
        try:
            return float(self._scorer(estimator, np.zeros((len(targets), 1)), actual, **keywords))
        except Exception as error:  # user code can raise anything
            raise InputError(f"The scorer {self.name} failed: {type(error).__name__}: {error}") from None


def _make_replay_estimator(targets: Targets, predictions: Predictions) -> Any:
    if targets.classes:
        return _ReplayClassifier(predictions, to_typed_labels(targets.classes))
    return _ReplayRegressor(predictions)


def _make_probe(targets: Targets) -> tuple[Targets, Predictions]:
    """Return a sample with rows of every class, and partly correct predictions for it."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(targets))
    rows_by_class = [order[targets.values[order] == code] for code in range(len(targets.classes))] or [order]
    sample = targets[np.concatenate([rows[:_PROBE_ROWS_PER_CLASS] for rows in rows_by_class])]
    perfect, noise_fraction = make_perfect_values(sample), rng.random((len(sample), 1)) ** 0.5
    noise = rng.dirichlet(np.ones(len(sample.classes)), len(sample)) if sample.classes else rng.permutation(perfect)
    values = (1 - noise_fraction) * perfect + noise_fraction * noise
    return sample, Predictions(values, get_prediction_kind(sample.classes))


def _is_row_mean(metric: Metric, targets: Targets, predictions: Predictions) -> bool:
    """Return whether the score is a mean over rows. If so, folds can be pooled, even those with one class."""
    shuffled = Predictions(np.random.default_rng(1).permutation(predictions.values), predictions.kind)
    rows = np.arange(len(targets))
    second_rows = np.r_[rows, rows[: len(rows) // 3]]  # with different predictions and class frequencies
    sizes = targets.row_weights.sum(), targets[second_rows].row_weights.sum()
    scores = metric(targets, predictions), metric(targets[second_rows], shuffled[second_rows])
    pooled_score = metric(targets[np.r_[rows, second_rows]], concatenate([predictions, shuffled[second_rows]]))
    return bool(np.isclose(pooled_score, np.average(scores, weights=sizes), rtol=1e-9, atol=0))


def _infer_costs(metric: Metric, targets: Targets) -> np.ndarray | None:
    """Return the cost table, scaled to [0, 1], if the score is a sum of one cost per row. Otherwise return None."""
    class_count, rng = len(targets.classes), np.random.default_rng(0)
    if class_count > _MAX_PROBED_CLASSES:
        return None

    def compute_loss(cells: np.ndarray) -> float:
        """Score one row for each of `cells`, which are flat indices into the cost table."""
        weights = None if targets.weights is None else np.ones(len(cells))
        cell_targets = Targets(cells // class_count, targets.classes, targets.positive, weights)
        predictions = Predictions(encode_one_hot(cells % class_count, class_count), "probabilities")
        return -metric.compute_signed_score(cell_targets, predictions)

    all_cells = np.arange(class_count**2)
    # Samples of equal size, with different class frequencies and error rates.
    samples = [rng.choice(all_cells, _PROBE_ROWS_PER_CLASS, p=rng.dirichlet(np.ones(len(all_cells)))) for _ in range(6)]
    try:
        costs = np.array([compute_loss(np.r_[all_cells, cell]) for cell in all_cells])
        losses = np.array([compute_loss(np.r_[all_cells, sample]) for sample in samples])
    except InputError:
        return None
    if not (np.isfinite([*costs, *losses]).all() and np.ptp(costs) and np.ptp(losses)):
        return None
    costs = (costs - costs.min()) / np.ptp(costs)
    correlation = np.corrcoef([costs[sample].sum() for sample in samples], losses)[0, 1]
    return costs.reshape(class_count, class_count) if correlation > 1 - 1e-12 else None
