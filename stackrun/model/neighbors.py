"""k-nearest neighbors whose prediction does not depend on how ties are broken.

scikit-learn selects among equidistant training rows by row order, search algorithm and rounding error, so no other
runtime can reproduce its choice. Here all rows at the k-th distance share the remaining weight equally, which is the
mean of scikit-learn's prediction over every possible choice. Without ties, the predictions are scikit-learn's.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs, compute_in_batches, is_symbolic, to_dense
from stackrun.model.neighbor_search import NeighborSearch


@dataclass
class NearestNeighbors(Form):
    points: np.ndarray  # the distinct training rows
    totals: np.ndarray  # for each point: its number of training rows, then the sum of each of their outputs
    neighbor_count: int
    power: float  # of the Minkowski distance
    weights_by_distance: bool

    requires_finite_input = stores_training_rows = uses_search_index = True

    @classmethod
    def from_rows(cls, matrix: np.ndarray, outputs: np.ndarray, *settings: Any) -> Self:
        """`outputs` has shape (rows, outputs): the target, or a boolean for each class."""
        row_bytes = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}").ravel()
        _, first_rows, point_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
        totals = np.column_stack([np.bincount(point_indices, column) for column in (None, *outputs.T)])
        dtype = np.min_scalar_type(int(totals.max())) if outputs.dtype == bool else float
        return cls(matrix[first_rows], totals.astype(dtype), *settings)

    @cached_property
    def _search(self) -> NeighborSearch:
        return NeighborSearch(self.points, self.power)

    def compute_outputs(self, matrix: Any) -> Outputs:
        queries = to_dense(matrix) - self._search.center
        if is_symbolic(queries):
            return self._average_all_points(queries), None
        return self._average_nearest_points(queries, self.neighbor_count + 1), None

    def find_tied_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Return a mask of the rows for which several choices of `neighbor_count` training rows are nearest."""
        queries = matrix - self._search.center
        squares, indices = self._search.find_nearest(queries, self.neighbor_count + 1)
        row_counts = self.totals[indices, 0].astype(float)
        boundary, tolerance = self._compute_boundary(queries, squares, row_counts)
        return (row_counts * (squares <= boundary + tolerance)).sum(axis=1) > self.neighbor_count

    def _average_nearest_points(self, queries: np.ndarray, candidate_count: int) -> np.ndarray:
        """Query `candidate_count` points, and twice as many again for each row whose last point is tied."""

        def average_batch(rows: np.ndarray) -> np.ndarray:
            squares, indices = self._search.find_nearest(rows, candidate_count)
            totals = self.totals[indices].astype(float)
            boundary, tolerance = self._compute_boundary(rows, squares, totals[:, :, 0])
            outputs = self._average(squares, boundary, tolerance, lambda weights: (weights[:, None] @ totals)[:, 0])
            is_incomplete = (squares[:, -1:] <= boundary + tolerance).ravel()
            if candidate_count < len(self.points) and is_incomplete.any():
                outputs[is_incomplete] = self._average_nearest_points(rows[is_incomplete], 2 * candidate_count)
            return outputs

        return compute_in_batches(average_batch, queries, candidate_count * self.totals.shape[1])

    def _average_all_points(self, queries: Any) -> Any:
        """ONNX has no search index, so every point is a candidate."""
        from stackrun.onnx.tensors import make_constant, take

        points, totals = self._search.points, make_constant(self.totals, float)
        if self.power == 2:
            transposed = make_constant(points.T)  # the file stores it once
            products = queries @ transposed
            squares = (queries * queries).sum(1, keepdims=True) - 2 * products + (transposed * transposed).sum(0)
        else:
            differences = (np.abs(queries[:, [index]] - column) for index, column in enumerate(points.T))
            if self.power == np.inf:
                squares = reduce(np.maximum, differences) ** 2
            else:
                terms = differences if self.power == 1 else (term**self.power for term in differences)
                squares = reduce(np.add, terms) ** (2 / self.power)
        sorted_squares, indices = squares.select_smallest(min(self.neighbor_count, len(points)))
        boundary, tolerance = self._compute_boundary(queries, sorted_squares, take(totals[:, 0], indices))
        return self._average(squares, boundary, tolerance, lambda weights: weights @ totals)

    def _compute_boundary(self, queries: Any, sorted_squares: Any, row_counts: Any) -> tuple[Any, Any]:
        """Return the squared distance of the k-th training row, and the tolerance within which a distance ties.

        `sorted_squares` and `row_counts` describe at least the k nearest points. Both results have shape (rows, 1).
        """
        is_needed = row_counts.cumsum(1) - row_counts < self.neighbor_count
        boundary = np.where(is_needed, sorted_squares, 0.0).max(1, keepdims=True)
        # Each term is about 1,000 times the rounding error that it covers, or more.
        # The second is for ONNX, and is capped so that a large unscaled column does not make distinct distances tie.
        return boundary, 1e-12 * boundary + (1e-12 * (queries * queries).sum(1, keepdims=True)).clip(0, 1e-10)

    def _average(self, squares: Any, boundary: Any, tolerance: Any, sum_totals: Any) -> Any:
        """`sum_totals` maps a weight for each of `squares` to the weighted sum of those points' `totals`."""
        is_nearer = (squares < boundary - tolerance).astype(float)
        is_tied = (squares <= boundary + tolerance).astype(float) - is_nearer
        nearer, tied = sum_totals(is_nearer), sum_totals(is_tied)
        tied_share = (self.neighbor_count - nearer[:, :1]) / tied[:, :1]
        if self.weights_by_distance:
            # As in scikit-learn, the rows at distance zero take all the weight.
            is_zero = squares <= tolerance
            weights = np.where(
                is_zero.astype(float).max(1, keepdims=True) > 0,
                is_zero.astype(float),
                1 / np.sqrt(np.where(is_zero, 1.0, squares)),
            )
            nearer, tied = sum_totals(is_nearer * weights), sum_totals(is_tied * weights)
        sums = nearer + tied_share * tied
        return sums[:, 1:] / sums[:, :1]

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_stored_rows(*self.points.shape)
