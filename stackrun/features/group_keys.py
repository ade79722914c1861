"""Group keys: the hashed levels by which several feature kinds group rows."""

from dataclasses import dataclass

import numpy as np

from stackrun.core.hashing import update_hashes
from stackrun.features.base import Transformer


@dataclass(frozen=True)
class Term:
    """The levels of one column: its values, or bins of width `step`, or bins between `edges`."""

    column_index: int
    step: float = 0.0
    edges: tuple[float, ...] = ()
    period: int = 0  # the number of steps after which the levels repeat

    def compute_levels(self, values: np.ndarray) -> np.ndarray:
        column = values[:, self.column_index]
        if self.edges:
            column = np.where(np.isnan(column), np.nan, np.searchsorted(self.edges, column))
        if self.step:
            column = np.floor(column / self.step + 1e-6)
        return to_levels(column % self.period if self.period else column) + 0.0  # -0.0 becomes 0.0


Key = tuple[Term, ...]  # groups the rows that have the same level in all its terms


@dataclass
class KeyedTransformer(Transformer):
    """Its output depends on each row's level of `key`. In ONNX, `TensorRows.keys` computes that once for all fits."""

    key: Key
    levels: np.ndarray  # the sorted hashes of the training levels

    def find_indices(self, values: np.ndarray) -> np.ndarray:
        return find_level_indices(self.levels, hash_key(self.key, values))

    def describe_key(self, value_names: list[str]) -> str:
        names = (value_names[term.column_index] + f" (step {term.step:g})" * bool(term.step) for term in self.key)
        return " and ".join(names)


def to_levels(cells: np.ndarray) -> np.ndarray:
    """Replace NaN by infinity, so that missing values are one level."""
    return np.where(np.isnan(cells), np.inf, cells)


def find_level_indices(sorted_levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each of `values` in `sorted_levels`, or -1."""
    if not len(sorted_levels):
        return np.full(len(values), -1)
    indices = np.searchsorted(sorted_levels, values)
    return np.where(sorted_levels.take(indices, mode="clip") == values, indices, -1)


def hash_key(key: Key, values: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(values), np.uint64)
    for term in key:
        hashes = update_hashes(hashes, term.compute_levels(values).view(np.uint64))
    return hashes


def factorize_key(key: Key, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted levels of `key` in `values`, and each row's index into them."""
    return np.unique(hash_key(key, values), return_inverse=True)


def sum_by_level(codes: np.ndarray, outputs: np.ndarray, min_level_count: int = 0) -> np.ndarray:
    """Sum `outputs`, of shape (outputs, rows), into shape (outputs, levels)."""
    return np.array([np.bincount(codes, output, min_level_count) for output in outputs])
