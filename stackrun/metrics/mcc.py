import numpy as np

from stackrun.metrics.class_totals import ClassTotals, ClassTotalsMetric
from stackrun.metrics.measurements import safe_divide


class MatthewsCorrelation(ClassTotalsMetric):
    name = "mcc"
    score_range = (-1, 1)

    def score_totals(self, totals: ClassTotals) -> np.ndarray:
        actual, predicted = totals.actual, totals.predicted
        covariance = totals.correct.sum(-1) * actual.sum(-1) - (actual * predicted).sum(-1)
        variances = (actual.sum(-1) ** 2 - (actual**2).sum(-1)) * (predicted.sum(-1) ** 2 - (predicted**2).sum(-1))
        return safe_divide(covariance, np.sqrt(np.where(variances.real > 0, variances, 0)))
