import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import CLASSIFICATION, LOG_LOSS, Metric
from stackrun.metrics.measurements import EPSILON, Measurement, measure_mean


class LogLoss(Metric):
    name = "log_loss"
    tasks = CLASSIFICATION
    needs = "probabilities"
    score_range = (0, np.inf)
    interval_scale = "log"
    objective = LOG_LOSS
    uses_only_true_class = True

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        likelihood = predictions.values[np.arange(len(targets)), targets.values] * (targets.values >= 0)
        return measure_mean(-np.log(likelihood.clip(EPSILON, 1 - EPSILON)), targets)
