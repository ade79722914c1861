import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_spread_scale
from stackrun.core.task import FoldTargets, Targets
from stackrun.metrics.base import REGRESSION, SQUARED_ERROR, Metric
from stackrun.metrics.measurements import EPSILON, Measurement, make_undefined, measure_mean, safe_divide


class R2(Metric):
    name = "r2"
    tasks = REGRESSION
    needs = "numbers"
    pooling = "without_time"
    score_range = (-np.inf, 1)
    interval_scale = "log"
    objective = SQUARED_ERROR

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        return _measure_r2(targets, predictions, np.zeros(len(targets), int))

    def evaluate_within_folds(self, targets: FoldTargets, predictions: Predictions) -> Measurement:
        """Return one ratio over all folds. The fold with the least variance would dominate a mean of ratios."""
        return _measure_r2(targets, predictions, targets.split_indices)


def _measure_r2(targets: Targets, predictions: Predictions, period_indices: np.ndarray) -> Measurement:
    """Compare the squared error with the variance around the mean of each period."""
    scale, weights = compute_spread_scale(targets.values), targets.row_weights
    values = (targets.values - targets.values[0]) / scale
    means = safe_divide(np.bincount(period_indices, weights * values), np.bincount(period_indices, weights))
    error, error_influence = measure_mean(((predictions.values[:, 0] - targets.values) / scale) ** 2, targets)
    variance, variance_influence = measure_mean((values - means[period_indices]) ** 2, targets)
    if not variance > EPSILON**2:
        return make_undefined(targets)
    return 1 - error / variance, lambda: (error / variance * variance_influence() - error_influence()) / variance
