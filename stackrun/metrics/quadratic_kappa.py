import numpy as np

from stackrun.metrics.class_totals import ClassTotals, ClassTotalsMetric
from stackrun.metrics.measurements import safe_divide


class QuadraticKappa(ClassTotalsMetric):
    name = "quadratic_kappa"
    score_range = (-1, 1)
    is_ordinal = True

    def score_totals(self, totals: ClassTotals) -> np.ndarray:
        codes = np.arange(totals.actual.shape[-1])
        expected = ((totals.actual @ (codes[:, None] - codes) ** 2) * totals.predicted).sum(-1) / totals.actual.sum(-1)
        return safe_divide(expected - totals.squared_distance, expected)
