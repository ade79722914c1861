"""The contract of a reduced estimator."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint

Outputs = tuple[Any, Any]  # the result of `Form.compute_outputs`
_BATCH_CELLS, _MIN_BATCH_ROWS = 2**18, 32  # a batch's intermediate arrays should fit in a core's cache


class Form:
    """A fitted estimator that needs no training library: its fields are arrays, or a booster's stable model format."""

    requires_finite_input = False  # `Model` then rejects missing and infinite values, as its library does
    stores_training_rows = False  # an ONNX file would disclose them
    uses_search_index = False  # ONNX has none, so it is slower there
    splits_at_exact_values = False  # its thresholds are training values, so the last digit of an input changes a leaf
    is_histogram_booster = False  # splits even on a column that contains only rounding error

    def compute_outputs(self, matrix: Any) -> Outputs:
        """Return the outputs for the encoded `matrix`, and class indices, or None if they are the outputs' argmax.

        The outputs are float64: one column of numbers, or a probability for each class that the fit has seen.
        `matrix` is an array, a sparse matrix, or an `onnx.matrices.BlockMatrix`. It is not modified.
        """
        raise NotImplementedError

    def estimate_footprint(self) -> Footprint:
        raise NotImplementedError

    def find_conversion_obstacle(self) -> str | None:
        """Describe the setting for which it has no exact equivalent in ONNX, or return None."""
        return None

    def list_categorical_indices(self) -> list[int]:
        """Return the columns that contain category codes."""
        return []

    def __getstate__(self) -> dict[str, Any]:
        """Omit cached properties, so that a pickle does not depend on whether the form has predicted."""
        state = vars(self).items()
        return {name: value for name, value in state if not isinstance(getattr(type(self), name, 0), cached_property)}


def compute_in_batches(function: Callable[[Any], Any], matrix: Any, cells_per_row: int) -> Any:
    """Return `function(matrix)` in bounded memory. `cells_per_row` is the width of its widest intermediate array."""
    batch_size = max(_BATCH_CELLS // max(cells_per_row, 1), _MIN_BATCH_ROWS)
    if is_symbolic(matrix) or matrix.shape[0] <= batch_size:
        return function(matrix)
    starts = range(0, matrix.shape[0], batch_size)
    return np.concatenate([function(matrix[start : start + batch_size]) for start in starts])


def is_symbolic(matrix: Any) -> bool:
    """Return whether `matrix` belongs to an ONNX graph, whose row count is unknown."""
    return matrix.shape[0] is None


def to_dense(matrix: Any) -> Any:
    """Return an array or a tensor."""
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def take(table: np.ndarray, indices: Any) -> Any:
    """Return `table[indices]`. numpy does not dispatch that expression to a tensor."""
    if not is_symbolic(indices):
        return table[indices]
    from stackrun.onnx import tensors

    return tensors.take(table, indices)
