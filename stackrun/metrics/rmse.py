import math

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import REGRESSION, SQUARED_ERROR, Metric
from stackrun.metrics.measurements import Measurement, measure_root_mean_square


class RootMeanSquaredError(Metric):
    name = "rmse"
    tasks = REGRESSION
    needs = "numbers"
    score_range = (0, math.inf)
    interval_scale = "log"
    unit = "target"
    objective = SQUARED_ERROR

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        return measure_root_mean_square(predictions.values[:, 0] - targets.values, targets)
