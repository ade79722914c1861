"""Gaussian naive Bayes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.core.predictions import softmax
from stackrun.model.form import Form, Outputs, compute_in_batches, to_dense


@dataclass
class NaiveBayes(Form):
    means: np.ndarray  # (classes, columns)
    variances: np.ndarray  # (classes, columns)
    log_priors: np.ndarray

    requires_finite_input = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        squares = compute_in_batches(self._sum_standardized_squares, to_dense(matrix), self.means.shape[1])
        return softmax(self.log_priors - (np.log(self.variances).sum(axis=1) + squares) / 2), None

    def _sum_standardized_squares(self, rows: Any) -> Any:
        moments = zip(self.means, self.variances, strict=True)
        return np.hstack([((rows - mean) ** 2 / variance).sum(1, keepdims=True) for mean, variance in moments])

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_weights(2 * self.means.size)
