import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_scale
from stackrun.core.task import Targets
from stackrun.metrics.base import REGRESSION, Metric, Objective
from stackrun.metrics.measurements import Measurement, measure_mean


class MeanAbsoluteError(Metric):
    name = "mae"
    tasks = REGRESSION
    needs = "numbers"
    score_range = (0, np.inf)
    interval_scale = "log"
    unit = "target"
    objective = Objective("absolute_error")
    is_mean_optimal = False

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        errors = np.abs(predictions.values[:, 0] - targets.values)
        scale = compute_scale(errors)
        mean, influence = measure_mean(errors / scale, targets)
        return scale * mean, lambda: influence() * scale

    def solve_best_constant(self, targets: Targets, weights: np.ndarray) -> np.ndarray:
        return np.quantile(targets.values, [0.5], weights=weights, method="inverted_cdf")
