import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import Metric
from stackrun.metrics.measurements import EPSILON, Measurement, count_by_rank, make_undefined


class AveragePrecision(Metric):
    name = "average_precision"
    tasks = ("binary",)
    needs = "ranking"
    pooling = "never"
    score_range = (0, 1)
    interval_scale = "proportion"
    needs_permutation_baseline = True  # in a small fold, a random order scores better than a constant
    uses_positive_class = True

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        is_positive, weights = targets.values == targets.positive, targets.row_weights
        ranks, positives, negatives = count_by_rank(-predictions.values[:, targets.positive], is_positive, weights)
        if not positives.any():
            return make_undefined(targets)
        retrieved = np.maximum(np.cumsum(positives + negatives), EPSILON)
        precision = np.cumsum(positives) / retrieved
        area = float(positives @ precision / positives.sum())

        def compute_influences() -> np.ndarray:
            # A row changes the precision at its score and at every lower score.
            gain, loss = (np.cumsum((positives * factor / retrieved)[::-1])[::-1] for factor in (1, precision))
            return weights * (is_positive * (precision - area + gain)[ranks] - loss[ranks]) / positives.sum()

        return area, compute_influences
