"""Exact nearest neighbor search by a Minkowski distance. Runs do not store it."""

from functools import cached_property
from typing import Any

import numpy as np

from stackrun.model.form import compute_in_batches

_MAX_TREE_COLUMNS = 8  # with more, a k-d tree can visit most of the points
_MIN_TREE_QUERIES = 100  # fewer do not repay building the tree
_TILE_POINTS = 1024  # their distances to a batch of queries fit in a core's cache
_BATCH_DISTANCES, _MIN_BATCH_QUERIES, _MAX_BATCH_QUERIES = 2**23, 16, 256
_FLOAT32 = np.finfo(np.float32)


class NeighborSearch:
    def __init__(self, points: np.ndarray, power: float) -> None:
        """Queries must have `center` subtracted, which reduces the cancellation error in |x|^2 - 2xy + |y|^2."""
        self.center = np.median(points[:: max(len(points) // 1000, 1)], axis=0).astype(float)
        self.points, self.power = points - self.center, power

    def find_nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared distances and the indices of the `count` nearest points, or of all, nearest first."""
        count = min(count, len(self.points))
        if self.points.shape[1] <= _MAX_TREE_COLUMNS and self.power >= 1 and len(queries) >= _MIN_TREE_QUERIES:
            distances, indices = self._tree.query(queries, range(1, count + 1), p=self.power)
            return distances**2, indices
        batch_size = int(np.clip(_BATCH_DISTANCES // len(self.points), _MIN_BATCH_QUERIES, _MAX_BATCH_QUERIES))
        group_size = min(2 ** int(np.log2(len(self.points) / count) / 2), _TILE_POINTS)
        buffer = np.empty((len(self.points) + group_size) * min(batch_size, len(queries)), np.float32)
        squares, indices = np.empty((len(queries), count)), np.empty((len(queries), count), int)
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            with np.errstate(over="ignore", invalid="ignore"):
                pairs = self._find_candidates(queries[batch], count, group_size, buffer)
            squares[batch], indices[batch] = self._select_nearest(queries[batch], pairs, count)
        return squares, indices

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.points, leafsize=32)

    @cached_property
    def _point_factors(self) -> np.ndarray:
        squared_norms = np.einsum("ij,ij->i", self.points, self.points)[:, None]
        return np.hstack([self.points, squared_norms, np.ones_like(squared_norms)], dtype=np.float32)

    def _find_candidates(self, queries: np.ndarray, count: int, group_size: int, buffer: np.ndarray) -> np.ndarray:
        """Return pairs of a query index and a point index, sorted by query, that include the `count` nearest points.

        The `count`-th smallest of the groups' minimum distances is an upper bound of the `count`-th distance. A minimum
        costs much less for each point than a selection does. A distance that overflows to NaN is a candidate.
        """
        group_count = -(-len(self.points) // group_size)
        distances = buffer[: group_count * group_size * len(queries)].reshape(-1, len(queries))
        minima = self._estimate_distances(queries, group_size, distances)
        bounds = np.partition(minima, count - 1, axis=1)[:, count - 1].clip(0)
        # Twice the worst rounding error of a dot product, for a point whose norm is at most |query| + sqrt(bound).
        magnitudes = (2 * np.linalg.norm(queries, axis=1) + np.sqrt(bounds)) ** 2 if self.power == 2 else bounds
        limits = bounds + 2 * (queries.shape[1] + 4) * _FLOAT32.eps * magnitudes + _FLOAT32.smallest_normal
        rows, groups = np.divmod(np.flatnonzero(~(minima > limits[:, None])), group_count)
        members = distances.reshape(group_count, group_size, -1)[groups, :, rows]
        selected, offsets = np.divmod(np.flatnonzero(~(members > limits[rows, None])), group_size)
        pairs = np.column_stack([rows[selected], groups[selected] * group_size + offsets])
        return pairs[pairs[:, 1] < len(self.points)]

    def _estimate_distances(self, queries: np.ndarray, group_size: int, distances: np.ndarray) -> np.ndarray:
        """Fill `distances` (padded points, queries), squared if Euclidean. Return their minima (queries, groups)."""
        factors = np.vstack([-2 * queries.T, np.ones(len(queries)), (queries * queries).sum(axis=1)], dtype=np.float32)
        distances[len(self.points) :], minima = np.inf, []
        for start in range(0, len(self.points), _TILE_POINTS):
            tile = slice(start, min(start + _TILE_POINTS, len(self.points)))
            if self.power == 2:
                np.matmul(self._point_factors[tile], factors, out=distances[tile])
            else:
                from scipy.spatial.distance import cdist

                distances[tile] = cdist(self.points[tile], queries, "minkowski", p=self.power)
            minima.append(distances[start : start + _TILE_POINTS].reshape(-1, group_size, len(queries)).min(axis=1))
        return np.concatenate(minima).T.copy()

    def _select_nearest(self, queries: np.ndarray, pairs: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        def compute_squares(batch: np.ndarray) -> np.ndarray:
            differences = self.points.take(batch[:, 1], axis=0) - queries.take(batch[:, 0], axis=0)
            if self.power == 2:
                return np.einsum("ij,ij->i", differences, differences)
            return np.linalg.norm(differences, self.power, axis=1) ** 2

        squares = compute_in_batches(compute_squares, pairs, 8 * queries.shape[1])
        order = np.lexsort([squares, pairs[:, 0].astype(np.int16)])  # small integers are sorted by radix
        nearest = order[np.searchsorted(pairs[:, 0], np.arange(len(queries)))[:, None] + np.arange(count)]
        return squares[nearest], pairs[nearest, 1]
