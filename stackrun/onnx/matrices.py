"""The column blocks of an encoded matrix. A sparse block stays sparse if its model only multiplies it by weights."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from stackrun.onnx.segments import scatter_rows, select_rows, sum_segments
from stackrun.onnx.tensors import Tensor, hstack, take
from stackrun.onnx.trees import round_to_float32


class KeyIndex(Protocol):
    def get_indices(self, keys: Sequence[Hashable]) -> Any:
        """Return each row's level index for each of `keys`, as a tensor of shape (rows, keys)."""


@dataclass(frozen=True)
class KeyColumns:
    """A dense block: each row is the row of `table` at its level index for `key`."""

    keys: KeyIndex
    key: Hashable
    table: np.ndarray

    @property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True)
class OneHot:
    """A one-hot block: each row has `scale` in column `columns[level index for key]`, or in no column if that is -1."""

    keys: KeyIndex
    key: Hashable
    columns: np.ndarray
    scale: float
    width: int


@dataclass(frozen=True)
class SparseBlock:
    """A block in coordinate format. An entry in column -1 is ignored."""

    rows: Any
    columns: Any
    values: Any  # a matrix of one column
    width: int
    count: Any  # of rows

    def normalize_rows(self, target_norm: float, min_norm: float) -> SparseBlock:
        norms = np.maximum(np.sqrt(sum_segments(self.rows, self.values * self.values, self.count)), min_norm)
        return replace(self, values=self.values / take(norms, self.rows).with_width(1) * target_norm)


Block = Tensor | KeyColumns | OneHot | SparseBlock


@dataclass
class BlockMatrix:
    """An encoder's output. Like a sparse matrix, it can be multiplied by weights without being made dense."""

    blocks: list[Any]  # of `Block`
    dtype: str
    max_level_count: int  # of any category
    is_interpolated: bool = False  # the last digits of some column differ from those in Python

    @property
    def shape(self) -> tuple[None, int]:
        return None, sum(block.width for block in self.blocks)

    def __matmul__(self, weights: np.ndarray) -> Any:
        return multiply_blocks(self.blocks, weights)

    def toarray(self) -> Any:
        """Return a float64 tensor, whose values are rounded to `dtype`."""
        return self.matrix

    @cached_property
    def matrix(self) -> Any:
        matrix = to_dense(self.blocks)
        return round_to_float32(matrix) if self.dtype == "float32" else matrix


def _group_by_type(blocks: Sequence[Block]) -> Iterator[list[Any]]:
    """Group adjacent blocks of one type, which can share operators."""
    return (list(group) for _, group in groupby(blocks, type))


def _get_flat_indices(blocks: Sequence[KeyColumns | OneHot], sizes: Sequence[int]) -> Any:
    """Return the level indices of `blocks` in the concatenation of their tables, whose lengths are `sizes`."""
    return blocks[0].keys.get_indices([block.key for block in blocks]) + np.cumsum([0, *sizes[:-1]])


def to_dense(blocks: Sequence[Block]) -> Any:
    parts = []
    for group in _group_by_type(blocks):
        if isinstance(group[0], KeyColumns):
            owners, columns = zip(*((block, column) for block in group for column in block.table.T), strict=True)
            parts.append(take(np.concatenate(columns), _get_flat_indices(owners, list(map(len, columns)))))
        else:
            parts += map(_densify_block, group)
    return hstack(parts)


def _densify_block(block: Any) -> Any:
    if isinstance(block, OneHot):
        columns = take(block.columns, block.keys.get_indices([block.key]))
        return (columns == np.arange(block.width)).astype(float) * block.scale
    if isinstance(block, SparseBlock):
        is_known = block.columns >= 0
        indices = (block.rows * block.width + block.columns).compress(is_known)
        cells = scatter_rows(indices, select_rows(block.values, is_known), block.count * block.width)
        return cells.reshape(-1, block.width).declare_matrix()
    return block


def select_columns(blocks: Sequence[Block], column_indices: np.ndarray) -> list[Block]:
    """Return the columns at the ascending `column_indices`. A `SparseBlock` stays sparse."""
    selected: list[Block] = []
    ends = np.cumsum([block.width for block in blocks])
    for block, mask in zip(blocks, np.split(np.isin(np.arange(ends[-1]), column_indices), ends[:-1]), strict=True):
        if mask.any() and isinstance(block, SparseBlock):
            new_indices = np.r_[np.where(mask, np.cumsum(mask) - 1, -1), -1]
            selected.append(replace(block, columns=take(new_indices, block.columns), width=int(mask.sum())))
        elif mask.any():
            selected.append(to_dense([block])[:, mask])
    return selected


def multiply_blocks(blocks: Sequence[Block], weights: np.ndarray) -> Any:
    """Return the matrix times `weights` (columns, outputs). The many weights of sparse columns are float32."""
    parts, start = [], 0
    for group in _group_by_type(blocks):
        ends = start + np.cumsum([block.width for block in group])
        block_weights = np.split(weights[start : ends[-1]], ends[:-1] - start)
        start = ends[-1]
        if not isinstance(group[0], OneHot | SparseBlock):
            parts.append(to_dense(group) @ np.vstack(block_weights))
            continue
        block_weights = [np.vstack([part, np.zeros(weights.shape[1])]).astype(np.float32) for part in block_weights]
        if isinstance(group[0], OneHot):
            tables = [table[block.columns] for block, table in zip(group, block_weights, strict=True)]
            selected = take(np.vstack(tables), _get_flat_indices(group, list(map(len, tables)))).astype(float)
            parts.append((selected * np.array([[block.scale] for block in group])).sum(1).with_width(weights.shape[1]))
        else:
            for block, table in zip(group, block_weights, strict=True):
                products = take(table, block.columns).astype(float) * block.values
                parts.append(sum_segments(block.rows, products, block.count).declare_matrix())
    return sum(parts[1:], parts[0])
