import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import REGRESSION, Metric, Objective
from stackrun.metrics.measurements import Measurement, make_undefined, measure_root_mean_square


class RootMeanSquaredLogError(Metric):
    name = "rmsle"
    tasks = REGRESSION
    needs = "numbers"
    score_range = (0, np.inf)
    interval_scale = "log"
    unit = "log_target"
    objective = Objective("squared_error", log_target=True)
    floor = 0.0
    is_mean_optimal = False

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        if targets.values.min() < 0:
            return make_undefined(targets)
        return measure_root_mean_square(np.log1p(predictions.values[:, 0].clip(0)) - np.log1p(targets.values), targets)

    def solve_best_constant(self, targets: Targets, weights: np.ndarray) -> np.ndarray:
        return np.expm1([weights @ np.log1p(targets.values)])
