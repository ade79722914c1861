"""The cubic B-spline basis of each column, as scikit-learn's SplineTransformer computes it by default."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.features.base import Transformer
from stackrun.features.steps import map_row_batches


@dataclass
class Splines(Transformer):
    """On uniform knots, the basis functions are shifted copies of one function. They are constant outside the knots."""

    first_knots: np.ndarray
    last_knots: np.ndarray  # a column in which this equals the first knot gives zeros
    interval_count: int

    @property
    def basis_count(self) -> int:
        return self.interval_count + 3

    def transform(self, matrix: Any) -> Any:
        ranges = self.last_knots - self.first_knots
        factors = self.interval_count / np.where(ranges > 0, ranges, 1)
        positions = ((matrix - self.first_knots) * factors).clip(0, self.interval_count)
        source_columns, basis_indices = np.divmod(np.arange(len(ranges) * self.basis_count), self.basis_count)
        centers, weights = basis_indices - 1.0, (ranges > 0)[source_columns] / 6

        def evaluate_basis(batch: Any) -> Any:
            outer = (2 - np.abs(batch[:, source_columns] - centers)).clip(0)
            inner = (outer - 1).clip(0)
            return ((outer * outer * outer - 4 * inner * inner * inner) * weights).astype(matrix.dtype)

        return map_row_batches(evaluate_basis, positions, len(centers))

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [f"{name}: spline {index + 1}" for name in names for index in range(self.basis_count)]
