import numpy as np

from stackrun.metrics.class_totals import ClassTotals, ClassTotalsMetric
from stackrun.metrics.measurements import safe_divide


class BalancedAccuracy(ClassTotalsMetric):
    name = "balanced_accuracy"
    score_range = (0, 1)
    interval_scale = "proportion"

    def score_totals(self, totals: ClassTotals) -> np.ndarray:
        return safe_divide(totals.correct, totals.actual).sum(-1) / (totals.actual.real > 0).sum(-1)
