"""The form of forests and boosters: a sum of trees, and an output function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.core.predictions import softmax
from stackrun.core.tree_arrays import Trees
from stackrun.model.form import Form, Outputs, is_symbolic, to_dense
from stackrun.model.member_ensemble import compute_weighted_median
from stackrun.model.tree_evaluation import TreeEvaluator

_TIE_MARGIN = 1e-11  # 100 times the error of an interpolation in ONNX


def _compute_sigmoid(scores: Any) -> Any:
    return 1 / (1 + np.exp(-scores.clip(-700)))


def _add_first_class(probabilities: Any) -> Any:
    return np.hstack([1 - probabilities, probabilities])


def _normalize_rows(values: Any) -> Any:
    return values / values.sum(1, keepdims=True)


# Runs store these names. A binary function gets the score of the second class, and returns both probabilities.
INVERSE_LINKS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda scores: scores,
    "exp": np.exp,
    "expm1": np.expm1,
    "signed_square": lambda scores: scores * np.abs(scores),
    "sigmoid": _compute_sigmoid,
    "softmax": softmax,
    "one_vs_rest": lambda scores: _normalize_rows(_compute_sigmoid(scores)),
    "binary_sigmoid": lambda scores: _add_first_class(_compute_sigmoid(scores)),
    "binary_hinge": lambda scores: _add_first_class((scores > 0).astype(float)),
}


def _compute_float32_exp(scores: np.ndarray) -> np.ndarray:
    """Round correctly, as C does. numpy's float32 function can differ in the last digit, and between processors."""
    return np.exp(scores.clip(max=88.7), dtype=float).astype(np.float32)


def _compute_float32_softmax(scores: np.ndarray) -> np.ndarray:
    exponentials = _compute_float32_exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True, dtype=float).astype(np.float32)


# xgboost's rounding, on which the meta models and log pools of a migrated run depend.
_FLOAT32_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "binary_sigmoid": lambda scores: _add_first_class(1 / (_compute_float32_exp(-scores) + 1)),
    "softmax": _compute_float32_softmax,
}


@dataclass
class TreeEnsemble(Form):
    """Predicts `inverse_link((intercept + leaves) / divisor)`."""

    trees: Trees
    intercept: np.ndarray  # for each output, in the dtype of the leaves
    inverse_link: str = "identity"
    divisor: float = 1.0
    missing_bounds: np.ndarray | None = None  # (2, columns): a value from the first to the second counts as missing
    sparse_zeros_are_missing: bool = False  # the cells that a sparse matrix does not store
    truncates_categories: bool = False
    requires_finite_input: bool = False
    # If its thresholds are training values, -1 or 1 for the side that such a value goes to. Otherwise 0.
    tie_direction: int = 0
    splits_at_exact_values: bool = False
    is_histogram_booster: bool = False

    def compute_outputs(self, matrix: Any) -> Outputs:
        sums = self._sum_leaves(matrix)
        if self.inverse_link == "binary_identity":  # votes are divided last, so that a tie is exact
            return np.hstack([self.divisor - sums, sums]) / self.divisor, None
        if self.intercept.dtype == np.float32 and not is_symbolic(sums) and self.inverse_link in _FLOAT32_LINKS:
            return _FLOAT32_LINKS[self.inverse_link](sums.astype(np.float32)).astype(float), None
        return INVERSE_LINKS[self.inverse_link](sums / self.divisor), None

    def estimate_footprint(self) -> Footprint:
        values = self.trees.leaf_values
        value_count = max(np.count_nonzero(values) / len(values), 1)  # ONNX omits the zeros of a leaf
        member_count = int(np.bitwise_count(self.trees.category_sets).sum())
        return Footprint.from_trees(
            len(self.trees.split_counts), self.trees.split_count, float(value_count), member_count
        )

    def list_categorical_indices(self) -> list[int]:
        return self.trees.find_categorical_columns().tolist()

    @cached_property
    def _evaluator(self) -> TreeEvaluator:
        return TreeEvaluator(self.trees)

    def _sum_leaves(self, matrix: Any) -> Any:
        if not is_symbolic(matrix):
            return self._evaluator.sum_leaves(matrix, self.intercept, self._read_values)
        from stackrun.onnx.trees import sum_trees

        values, columns = to_dense(matrix), np.arange(matrix.shape[1])
        values = self._apply_input_rules(values, columns)
        if self.tie_direction and matrix.is_interpolated:  # the margin keeps a training value on its side of a split
            values = values + self.tie_direction * _TIE_MARGIN * ~np.isin(columns, self.list_categorical_indices())
        return sum_trees(values, self.trees, self.intercept)

    def _read_values(self, rows: Any) -> np.ndarray:
        if self.sparse_zeros_are_missing and hasattr(rows, "tocoo"):
            cells, rows = rows.tocoo(), np.full(rows.shape, np.nan, rows.dtype)
            rows[cells.row, cells.col] = cells.data
        return self._apply_input_rules(to_dense(rows), self._evaluator.source_columns)

    @cached_property
    def _is_truncated(self) -> np.ndarray:
        """A mask of the columns up to the last one that is truncated, and then False."""
        return np.append(np.bincount(self.trees.find_categorical_columns()) > 0, False) & self.truncates_categories

    def _apply_input_rules(self, values: Any, columns: np.ndarray) -> Any:
        """`values` has these `columns` of the encoded matrix."""
        if self.missing_bounds is not None:
            low, high = self.missing_bounds[:, columns]
            rounded = values.astype(self.trees.thresholds.dtype)
            values = np.where((rounded >= low) & (rounded <= high), np.nan, values)
        if (is_truncated := self._is_truncated.take(columns, mode="clip")).any():
            values = np.where(is_truncated & (values > -1), np.floor(np.abs(values)), values)
        return values


@dataclass(kw_only=True)
class TreeMedian(TreeEnsemble):
    """Predicts the weighted median of one round of trees."""

    weights: np.ndarray

    def compute_outputs(self, matrix: Any) -> Outputs:
        return compute_weighted_median(self._sum_leaves(matrix), self.weights), None
