"""One result's held-out predictions, and the weighted statistics that the overview shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Cases:
    actual: np.ndarray  # numbers, or class codes with -1 for a class that training lacked
    predicted: np.ndarray  # numbers, or predicted class codes
    values: np.ndarray  # (rows, classes) probabilities, or (rows, 1) numbers
    constant: np.ndarray  # the baseline's predictions
    weights: np.ndarray
    times: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.actual)

    def compute_mean(self, values: np.ndarray, mask: np.ndarray | bool = True) -> float | None:
        """Return the weighted mean of `values` over `mask`, or None if those rows have no weight."""
        weights = self.weights * mask
        return float(weights @ values / weights.sum()) if weights.sum() else None

    def compute_quantile(self, values: np.ndarray, shares: np.ndarray | float) -> Any:
        return np.quantile(values, shares, weights=self.weights, method="inverted_cdf")

    def compute_gains(self, code: int, shares: np.ndarray) -> np.ndarray:
        """Return the cumulative gains curve of class `code` at each of `shares`. Ties are interpolated."""
        rank = np.unique(-self.values[:, code], return_inverse=True)[1]
        cumulative_rows, cumulative_hits = (
            np.r_[0, np.bincount(rank, self.weights * indicator).cumsum()] for indicator in (1, self.actual == code)
        )
        return np.interp(shares, cumulative_rows / cumulative_rows[-1], cumulative_hits / (cumulative_hits[-1] or 1))

    def sum_above_thresholds(self, code: int, thresholds: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each threshold, sum the weighted `values` of the rows that reach it, and divide by the total weight."""
        bins = np.searchsorted(thresholds, self.values[:, code], "right")
        sums = np.bincount(bins, self.weights * values, len(thresholds) + 1)
        return np.cumsum(sums[::-1])[::-1][1:] / self.weights.sum()

    def compute_mean_cost(self, costs: np.ndarray, decided: np.ndarray | int) -> float:
        """Return the mean cost of `decided` per row, without classes that training lacked, which have no cost."""
        return self.compute_mean(costs[self.actual, decided], self.actual >= 0) or 0.0

    def compute_confusion_matrix(self, class_count: int) -> np.ndarray:
        is_known = self.actual >= 0
        return np.bincount(
            self.actual[is_known] * class_count + self.predicted[is_known], minlength=class_count**2
        ).reshape(class_count, -1)
