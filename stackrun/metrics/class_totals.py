"""The base class of metrics that are functions of per-class totals."""

from typing import NamedTuple

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import CLASSIFICATION, Metric
from stackrun.metrics.measurements import Measurement, make_undefined


class ClassTotals(NamedTuple):
    """Sums of row weights, of shape (..., classes). They are complex while the formula is differentiated."""

    correct: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    squared_distance: np.ndarray  # shape (...): between the true and the predicted class codes
    positive: int  # the code of the positive class; -1 for multiclass


class ClassTotalsMetric(Metric):
    tasks = CLASSIFICATION
    needs = "labels"
    pooling = "without_time"
    needs_decision_rule = True

    def score_totals(self, totals: ClassTotals) -> np.ndarray:
        raise NotImplementedError

    def score_confusion_matrices(self, counts: np.ndarray, positive: int) -> np.ndarray:
        correct, errors = np.diagonal(counts, axis1=-2, axis2=-1), counts[..., 0, 1] + counts[..., 1, 0]
        return self.sign * self.score_totals(ClassTotals(correct, counts.sum(-1), counts.sum(-2), errors, positive))

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        class_count = len(targets.classes) + int(targets.values.min() < 0)  # all unseen classes count as one
        actual, predicted, weights = targets.values % class_count, predictions.labels, targets.row_weights
        if not weights.any():
            return make_undefined(targets)
        is_correct, distance = actual == predicted, (actual - predicted) ** 2
        tallies = [(actual, weights * is_correct), (actual, weights), (predicted, weights)]
        totals = np.concatenate([*(np.bincount(*tally, class_count) for tally in tallies), [weights @ distance]])
        positive = targets.positive if targets.kind == "binary" else -1

        def score(point: np.ndarray) -> np.ndarray:
            correct_totals, actual_totals, predicted_totals = np.split(point[..., :-1], 3, axis=-1)
            return self.score_totals(
                ClassTotals(correct_totals, actual_totals, predicted_totals, point[..., -1], positive)
            )

        def compute_influences() -> np.ndarray:
            gradient = score(totals + 1e-20j * np.eye(len(totals))).imag * 1e20  # complex-step differentiation
            by_correct, by_actual, by_predicted = np.split(gradient[:-1], 3)
            return weights * (
                by_correct[actual] * is_correct + by_actual[actual] + by_predicted[predicted] + gradient[-1] * distance
            )

        return round(float(score(totals)), 14), compute_influences  # so that a constant's kappa is 0, not 1e-17
