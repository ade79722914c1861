"""Sums, differences, products and ratios of two or three numbers. `formula_selection` chooses them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Rows
from stackrun.features.base import Block, InputNames, Transformer, iter_transformers

if TYPE_CHECKING:
    from stackrun.features.tensor_rows import TensorRows
    from stackrun.features.training import TrainingSet

ADD, SUBTRACT, MULTIPLY, DIVIDE, NO_OPERATOR = range(5)  # runs store these codes
OPERATORS: tuple[Any, ...] = (np.add, np.subtract, np.multiply, np.divide, lambda left, _: left)
_SYMBOLS = "+-*/"
_MAX_MAGNITUDE = 1e30  # boosters reject or clip values near the float32 maximum
_CLIPPED_QUANTILES = (0.01, 0.99)  # a few extreme ratios would dominate a net or a linear model
_CHUNK_CELLS = 250_000


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    if "arithmetic" not in training.recipe.derive:
        return
    from stackrun.features.formula_selection import select_formulas

    if not len(formulas := select_formulas(training)):
        return
    arithmetic = Arithmetic(formulas)
    if not training.recipe.is_for_trees:
        results = evaluate_formulas(formulas, training.rows.values[training.residual_sample.row_indices])
        results[:, np.isnan(results).all(axis=0)] = 0
        arithmetic.bounds = np.nanquantile(results, _CLIPPED_QUANTILES, axis=0).astype(float)
    yield training.build_derived_block(arithmetic)


@dataclass
class Arithmetic(Transformer):
    """A result that is undefined or above `_MAX_MAGNITUDE` is missing."""

    # Shape (outputs, 5): column, operator, column, operator, column, evaluated from the left.
    formulas: np.ndarray
    bounds: np.ndarray | None = None  # shape (2, outputs): the results are clipped to these

    def transform(self, rows: Rows) -> np.ndarray:
        output = np.empty((len(rows), len(self.formulas)))
        chunk_size = max(_CHUNK_CELLS // len(self.formulas), 1)
        for start in range(0, len(rows), chunk_size):
            output[start : start + chunk_size] = evaluate_formulas(self.formulas, rows.values[start:][:chunk_size])
        return self._clip(output)

    def _clip(self, results: Any) -> Any:
        if self.bounds is None:
            return results
        lower, upper = self.bounds
        return np.where(results < lower, lower, np.where(results > upper, upper, results))  # NaN stays NaN

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        output_names = []
        for first, operator, second, last_operator, third in self.formulas:
            name = f"{names.values[first]} {_SYMBOLS[operator]} {names.values[second]}"
            is_pair = last_operator == NO_OPERATOR
            output_names.append(name if is_pair else f"({name}) {_SYMBOLS[last_operator]} {names.values[third]}")
        return output_names

    def to_onnx(self, rows: TensorRows) -> Any:
        """Evaluate the formulas of all fold models, so that their nodes are identical and the graph has one copy."""
        others = (other for other in iter_transformers(list(rows.encoders)) if isinstance(other, Arithmetic))
        all_formulas = [self.formulas, *(other.formulas for other in others)]
        union, indices = np.unique(np.vstack(all_formulas), axis=0, return_inverse=True)
        return self._clip(evaluate_formulas(union, rows.values).astype(float)[:, indices[: len(self.formulas)]])


def evaluate_formulas(formulas: np.ndarray, values: Any) -> Any:
    """Return float32 results, so that 1/3 equals 0.1/0.3 and no tree splits between their last digits."""
    columns, operands = np.unique(formulas[:, ::2], return_inverse=True)
    numbers = values[:, columns]
    with np.errstate(all="ignore"):
        pairs = _apply_operators(formulas[:, 1], numbers, operands[:, 0], numbers, operands[:, 1])
        results = _apply_operators(formulas[:, 3], pairs, np.arange(len(formulas)), numbers, operands[:, 2])
        return np.where(np.abs(results) < _MAX_MAGNITUDE, results, np.nan).astype(np.float32)


def _apply_operators(
    operators: np.ndarray, left: Any, left_columns: np.ndarray, right: Any, right_columns: np.ndarray
) -> Any:
    """Return a column for each item of `operators`, with one call for each distinct operator."""
    parts = [
        OPERATORS[code](left[:, left_columns[operators == code]], right[:, right_columns[operators == code]])
        for code in np.unique(operators)
    ]
    return np.hstack(parts)[:, np.argsort(np.argsort(operators, kind="stable"))]
