"""The matrices that hold the cells in the fused graph. Each has shape (cells, rows), so a cell is contiguous."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from stackrun.onnx.tensors import ML_DOMAIN, apply_op

# Gather takes 10 ns for each index. ArrayFeatureExtractor takes 2 ns, but needs up to two more operators.
_MIN_EXTRACTED_COUNT = 300
_EXTRACTABLE_DTYPES = (np.float64, np.float32, np.int64)
_MAX_UNUSED_RATIO = 8  # copying this many unused cells for each used one is faster than selecting the used ones


@dataclass(frozen=True)
class Cells:
    """A tensor as the cell ids that it has for one row. With more rows, `row_axis` repeats for each row in turn."""

    ids: np.ndarray
    row_axis: int
    dtype: np.dtype

    @property
    def block_shape(self) -> tuple[int, int]:
        """In memory, the tensor has the shape (block_shape[0], rows, block_shape[1])."""
        return prod(self.ids.shape[: self.row_axis]), prod(self.ids.shape[self.row_axis :])


class Storage:
    """A cell's address is its index in the concatenation of all matrices. Equal cells can share an address."""

    def __init__(self, cell_count: int) -> None:
        self.addresses = np.full(cell_count, -1)
        self._matrices: list[Any] = []
        self._offsets = [0]

    def write(self, matrix: Any, cell_count: int, ids: np.ndarray, indices: np.ndarray | None = None) -> None:
        """Record that the cells `ids` are at `indices` of `matrix`, or in its order. It has `cell_count` cells."""
        self.addresses[ids.ravel()] = self._offsets[-1] + (np.arange(ids.size) if indices is None else indices.ravel())
        self._matrices.append(matrix)
        self._offsets.append(self._offsets[-1] + cell_count)

    def write_tensor(self, tensor: Any, cells: Cells) -> None:
        """Record that `tensor` has `cells` in the layout of the traced graph."""
        outer_count, inner_count = cells.block_shape
        if inner_count > 1:
            tensor = tensor.reshape(outer_count, -1, inner_count).transpose(0, 2, 1)
        is_stored_layout = cells.ids.shape[1:] == (1,) and cells.row_axis == 1
        self.write(tensor if is_stored_layout else tensor.reshape(cells.ids.size, -1), cells.ids.size, cells.ids)

    def read(self, ids: np.ndarray) -> Any:
        """Return a tensor of shape (*ids.shape, rows)."""
        matrix, cell_count, indices = self._join_matrices(ids)
        first, count = indices.flat[0], indices.size
        if np.array_equal(indices.ravel(), first + np.arange(count)):
            matrix = matrix if count == cell_count else apply_op("Slice", matrix, [first], [first + count])
        elif should_extract(matrix.dtype, count):
            matrix = extract_columns(matrix.transpose(1, 0), indices.ravel()).transpose(1, 0)
        else:
            return apply_op("Gather", matrix, indices)
        return matrix if ids.ndim == 1 else matrix.reshape(*ids.shape, -1)

    def read_superset(self, ids: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return a tensor of shape (rows, columns) that includes the cells `ids`, and the column index of each."""
        matrix, cell_count, indices = self._join_matrices(ids)
        _, firsts, inverse = np.unique(indices, return_index=True, return_inverse=True)
        if cell_count > _MAX_UNUSED_RATIO * len(firsts):
            matrix, indices = self.read(ids[firsts]), inverse
        return matrix.transpose(1, 0), indices

    def read_tensor(self, cells: Cells) -> Any:
        """Return `cells` in the layout of the traced graph."""
        shape, axis = cells.ids.shape, cells.row_axis
        outer_count, inner_count = cells.block_shape
        if inner_count == 1:
            tensor, layout = self.read(cells.ids.ravel()), [outer_count, -1]
        elif outer_count == 1:
            tensor, layout = self.read(cells.ids.ravel()).transpose(1, 0), [-1, inner_count]
        else:
            tensor, layout = self.read(cells.ids.reshape(outer_count, inner_count)).transpose(0, 2, 1), []
        expected = [*shape[:axis], -1, *shape[axis + 1 :]]
        return tensor if layout == expected and shape[axis] == 1 else tensor.reshape(*expected)

    def _join_matrices(self, ids: np.ndarray) -> tuple[Any, int, np.ndarray]:
        """Return the concatenation of the matrices that hold `ids`, its cell count, and the index of each id in it."""
        addresses, offsets = self.addresses[ids], np.array(self._offsets)
        owners = np.searchsorted(offsets, addresses, "right") - 1
        used = list(dict.fromkeys(owners.ravel().tolist()))
        sizes, starts = np.diff(offsets)[used], np.zeros(len(offsets), int)
        starts[used] = np.cumsum(sizes) - sizes
        matrices = [self._matrices[index] for index in used]
        matrix = apply_op("Concat", *matrices, axis=0) if len(used) > 1 else matrices[0]
        return matrix, int(sizes.sum()), addresses - offsets[owners] + starts[owners]


def should_extract(dtype: np.dtype, index_count: int) -> bool:
    return index_count >= _MIN_EXTRACTED_COUNT and dtype in _EXTRACTABLE_DTYPES


def extract_columns(matrix: Any, indices: Any) -> Any:
    """Return the columns at the flattened, non-negative int64 `indices`. A vector counts as a matrix of one row."""
    return apply_op("ArrayFeatureExtractor", matrix, indices, domain=ML_DOMAIN)
