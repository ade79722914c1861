import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import CLASSIFICATION, LOG_LOSS, Metric
from stackrun.metrics.measurements import Measurement, count_by_rank, make_undefined


class RocAuc(Metric):
    """For multiclass, the one-vs-rest mean over the classes that are present."""

    name = "roc_auc"
    tasks = CLASSIFICATION
    needs = "ranking"
    pooling = "never"
    score_range = (0, 1)
    interval_scale = "proportion"
    objective = LOG_LOSS

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        codes = [targets.positive] if targets.kind == "binary" else range(len(targets.classes))
        areas = [_measure_area(predictions.values[:, code], targets.values == code, targets) for code in codes]
        areas = [(area, influence) for area, influence in areas if not np.isnan(area)]
        if not areas:
            return make_undefined(targets)
        mean = sum(area for area, _ in areas) / len(areas)
        return mean, lambda: np.mean([influence() for _, influence in areas], axis=0)


def _measure_area(scores: np.ndarray, is_positive: np.ndarray, targets: Targets) -> Measurement:
    weights = targets.row_weights
    ranks, positives, negatives = count_by_rank(scores, is_positive, weights)
    positive_total, negative_total = positives.sum(), negatives.sum()
    if not positive_total or not negative_total:
        return make_undefined(targets)
    negatives_below = (np.cumsum(negatives) - negatives / 2) / negative_total
    area = float(positives @ negatives_below / positive_total)

    def compute_influences() -> np.ndarray:  # DeLong's placement values
        positives_above = 1 - (np.cumsum(positives) - positives / 2) / positive_total
        if_positive, if_negative = (negatives_below - area) / positive_total, (positives_above - area) / negative_total
        return weights * np.where(is_positive, if_positive[ranks], if_negative[ranks])

    return area, compute_influences
