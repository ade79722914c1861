"""Fitted transformers of a matrix, which replace those of scikit-learn. `reduction.py` creates them.

Each does the library's arithmetic in the library's order and precision. A booster splits at exactly a training value,
so a different last digit could change the prediction of a stored run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.features.base import Blocks, Transformer
from stackrun.features.group_keys import to_levels
from stackrun.model.form import is_symbolic, to_dense

_BATCH_CELL_COUNT = 2**15  # so that the intermediate arrays of a batch stay in the CPU cache


def map_row_batches(function: Callable[[Any], Any], matrix: Any, output_width: int) -> Any:
    """Return `function(matrix)`, which transforms each row separately, without intermediate arrays of its size."""
    batch_size = max(1, _BATCH_CELL_COUNT // output_width)
    if is_symbolic(matrix) or len(matrix) <= batch_size:
        return function(matrix)
    output = np.empty((len(matrix), output_width), function(matrix[:1]).dtype)
    for start in range(0, len(matrix), batch_size):
        output[start : start + batch_size] = function(matrix[start : start + batch_size])
    return output


def _cast_like(values: Any, matrix: Any) -> Any:
    return values if values.dtype == matrix.dtype else values.astype(matrix.dtype)


class Elementwise(Transformer):
    """Each output column depends only on the input column at its index, and has its name."""

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return list(names)


@dataclass
class Chain(Transformer):
    """Applies `steps` in order. With no step, it returns its input."""

    steps: list[Transformer]

    def transform(self, inputs: Any) -> Any:
        for step in self.steps:
            inputs = step.transform(inputs)
        return inputs

    def get_feature_names_out(self, names: Any) -> Any:
        for step in self.steps:
            names = step.get_feature_names_out(names)
        return names

    def convert_blocks(self, blocks: Blocks) -> Blocks:
        for step in self.steps:
            blocks = step.convert_blocks(blocks)
        return blocks


@dataclass
class Concatenation(Transformer):
    """The outputs of `branches` for the same input, as one dense matrix."""

    branches: list[Transformer]

    def transform(self, matrix: Any) -> np.ndarray:
        return np.hstack([to_dense(branch.transform(matrix)) for branch in self.branches])

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [name for branch in self.branches for name in branch.get_feature_names_out(names)]

    def convert_blocks(self, blocks: Blocks) -> Blocks:
        return [block for branch in self.branches for block in branch.convert_blocks(blocks)]


@dataclass
class Scaler(Elementwise):
    """`(matrix - center) / scale`. None skips an operation."""

    center: np.ndarray | None
    scale: np.ndarray | None

    def transform(self, matrix: Any) -> Any:
        matrix = matrix if self.center is None else _cast_like(matrix - self.center, matrix)
        return matrix if self.scale is None else _cast_like(matrix / self.scale, matrix)


@dataclass
class Affine(Elementwise):
    """`matrix * factor + offset`, clipped to `bounds`."""

    factor: np.ndarray
    offset: np.ndarray
    bounds: tuple[float, float] | None = None

    def transform(self, matrix: Any) -> Any:
        matrix = matrix * self.factor + self.offset
        return matrix if self.bounds is None else matrix.clip(*self.bounds)


@dataclass
class Imputer(Transformer):
    """Replaces NaN by its column's `fill_values`, and appends a missing-value indicator for `indicated_columns`."""

    fill_values: np.ndarray
    indicated_columns: np.ndarray

    def transform(self, matrix: Any) -> Any:
        is_missing = np.isnan(matrix)
        imputed = np.where(is_missing, self.fill_values, matrix)
        if not len(self.indicated_columns):
            return imputed
        return np.hstack([imputed, is_missing[:, self.indicated_columns].astype(matrix.dtype)])

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [*names, *(f"{names[index]} is missing" for index in self.indicated_columns)]


@dataclass
class LevelIndicators(Transformer):
    """A one-hot encoding: whether the column at each of `source_columns` equals that item of `levels`."""

    source_columns: np.ndarray
    levels: np.ndarray  # as `to_levels` returns them

    def transform(self, matrix: Any) -> Any:
        matrix = to_levels(matrix) if np.isinf(self.levels).any() else matrix
        return map_row_batches(lambda batch: batch[:, self.source_columns] == self.levels, matrix, len(self.levels))

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [f"{names[index]} = {level:g}" for index, level in zip(self.source_columns, self.levels, strict=True)]

    def to_onnx(self, matrix: Any) -> Any:
        return self.transform(matrix).astype(float)


@dataclass
class ColumnSelection(Transformer):
    """The columns of a dense or sparse matrix at the ascending `column_indices`."""

    column_indices: np.ndarray

    def transform(self, matrix: Any) -> Any:
        return matrix[:, self.column_indices]

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [names[index] for index in self.column_indices]

    def convert_blocks(self, blocks: Blocks) -> Blocks:
        from stackrun.onnx.matrices import select_columns

        return select_columns(blocks, self.column_indices)


@dataclass
class Projection(Transformer):
    """The product of a dense or sparse matrix and `weights`. Its last digits differ between runtimes."""

    weights: np.ndarray  # shape (columns, components)
    is_rank_deficient: bool = False  # on the training rows, a component is only rounding error

    def transform(self, matrix: Any) -> np.ndarray:
        product = matrix @ self.weights
        if np.isnan(product).any():  # one missing value would make every component missing
            raise ValueError("a projection such as PCA accepts no missing values")
        return product

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [f"component {index + 1}" for index in range(self.weights.shape[1])]

    def convert_blocks(self, blocks: Blocks) -> Blocks:
        from stackrun.onnx.matrices import multiply_blocks

        return [multiply_blocks(blocks, self.weights)]
