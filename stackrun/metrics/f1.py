import numpy as np

from stackrun.metrics.class_totals import ClassTotals, ClassTotalsMetric
from stackrun.metrics.measurements import safe_divide


class F1(ClassTotalsMetric):
    """The F1 score of the positive class, or the macro average for multiclass."""

    name = "f1"
    score_range = (0, 1)
    interval_scale = "proportion"
    is_mean_optimal = False
    uses_positive_class = True

    def score_totals(self, totals: ClassTotals) -> np.ndarray:
        support = totals.actual + totals.predicted
        scores = safe_divide(2 * totals.correct, support)
        return scores[..., totals.positive] if totals.positive >= 0 else scores.sum(-1) / (support.real > 0).sum(-1)
