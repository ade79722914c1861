"""Sums over consecutive rows of a tensor.

They are differences of prefix sums. onnxruntime's `ScatterND` with `reduction="add"` would be shorter, but on several
threads it loses updates to duplicate indices.
"""

from typing import Any

import numpy as np

from stackrun.onnx.tensors import apply_op, make_constant, tile_row

_QUANTUM = 2.0**-12  # multiples of it add exactly up to a total of 2**41


def shift_vector(vector: Any, offset: int, fill_value: int = -1) -> Any:
    """Return the predecessor of each element for a positive `offset`, and its successor for a negative one."""
    padding = [max(offset, 0), max(-offset, 0)]
    padded = apply_op("Pad", vector, padding, make_constant(fill_value, vector.dtype))
    return apply_op("Slice", padded, [padding[1]], [-offset if offset > 0 else np.iinfo(np.int64).max])


def select_rows(matrix: Any, mask: Any) -> Any:
    return apply_op("Compress", matrix, mask, axis=0, width=matrix.width)


def scatter_rows(distinct_indices: Any, values: Any, row_count: Any) -> Any:
    """Return a matrix of `row_count` rows that is zero but for the rows of `values` at `distinct_indices`."""
    zeros = tile_row(np.zeros(values.width, values.dtype), row_count)
    return apply_op("ScatterND", zeros, distinct_indices[:, None], values, width=values.width)


def sum_segments(sorted_indices: Any, values: Any, segment_count: Any) -> Any:
    """Return `segment_count` rows, where row i is the sum of the rows of `values` whose index is i.

    `sorted_indices` must be non-decreasing, and `values` must be finite.
    """
    is_last = sorted_indices != shift_vector(sorted_indices, -1)
    if values.dtype.kind == "f":
        # The coarse parts add exactly, so the rounding error does not grow with the sum of the earlier segments.
        coarse = np.rint(values / _QUANTUM) * _QUANTUM
        sums = _sum_runs(coarse, is_last) + _sum_runs(values - coarse, is_last)
    else:
        sums = _sum_runs(values, is_last)
    return scatter_rows(sorted_indices.compress(is_last), sums, segment_count)


def _sum_runs(values: Any, is_last: Any) -> Any:
    totals = select_rows(values.cumsum(), is_last)
    previous_totals = apply_op("Concat", np.zeros((1, values.width), values.dtype), totals, axis=0)
    return totals - apply_op("Slice", previous_totals, [0], [-1], [0], width=values.width)
