"""One fit: an encoder and an estimator."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from stackrun.core.predictions import Predictions, encode_one_hot
from stackrun.core.task import Rows, take_columns
from stackrun.model.form import Form, Outputs, is_symbolic, take, to_dense
from stackrun.model.kernel import compute_coupled_probabilities
from stackrun.model.linear import compute_class_probabilities

# How a classifier's output becomes probabilities: unchanged, by dividing one-vs-rest probabilities by their sum, or
# by coupling one-vs-one decision scores.
Link = Literal["identity", "normalise", "pairwise"]


@dataclass
class Encoder:
    """Transforms the selected features of one fit into its estimator's matrix. It knows them only by their order."""

    blocks: list[tuple[list[int] | int | None, Any]]  # (value columns, a text column, or all; a transformer or None)
    dtype: str
    keeps_sparse: bool
    steps: list[Any] = field(default_factory=list)  # only these may be a library's or the user's objects

    def transform(self, rows: Rows) -> Any:
        parts = []
        for columns, transformer in self.blocks:
            part = self.select_columns(rows, columns)
            parts.append(part if transformer is None else transformer.transform(part))
        matrix = self.join(parts)
        if isinstance(matrix, np.ndarray) and np.may_share_memory(matrix, rows.values):
            matrix = matrix.copy()  # a step or an estimator may mutate its input, which other models share
        for step in self.steps:
            matrix = step.transform(matrix)
        return matrix

    @staticmethod
    def select_columns(rows: Rows, columns: list[int] | int | None) -> Any:
        if columns is None:
            return rows
        if isinstance(columns, int):
            return rows.texts[:, columns]
        return np.ascontiguousarray(take_columns(rows.values, columns))

    def join(self, parts: list[Any]) -> Any:
        if self.keeps_sparse and any(hasattr(part, "toarray") for part in parts):
            from scipy import sparse

            return sparse.hstack([sparse.csr_matrix(part, dtype=self.dtype) for part in parts], format="csr")
        parts = list(map(to_dense, parts))
        return np.asarray(parts[0], self.dtype) if len(parts) == 1 else np.hstack(parts, dtype=self.dtype)


@dataclass
class Model:
    """One fit: an estimator with its fitted preprocessing."""

    encoder: Encoder
    estimator: Any  # a `Form`, or a library's object if it was not reduced
    class_count: int  # 0 for regression
    seen_classes: np.ndarray  # the code of each class in its training rows
    has_decision_rule: bool  # the estimator's predict() is not always the most probable class
    log_target: bool = False
    log_ceiling: float = 700.0  # an extrapolation would otherwise grow without bound
    target_center: float = 0.0
    target_scale: float = 1.0
    # These two, and `integer_column_indices`, apply only to a library's object.
    predict_options: dict[str, Any] = field(default_factory=dict)
    link: Link = "identity"
    trend: tuple[int, float] | None = None  # the matrix's time index, and the slope subtracted from the target
    integer_column_indices: tuple[int, ...] = ()  # category codes that the estimator requires as integers
    reduction_obstacle: str | None = None  # the class or setting for which it still holds a library's object

    def predict(self, rows: Rows) -> Predictions:
        return self.predict_encoded(self.encoder.transform(rows))

    def predict_encoded(self, matrix: Any) -> Predictions:
        """`matrix` may be symbolic, if `estimator` is a `Form`."""
        trend = self.compute_trend(matrix)
        outputs, labels = self.compute_outputs(matrix)
        if not self.class_count:
            numbers = (outputs + trend) * self.target_scale + self.target_center
            return Predictions(np.expm1(numbers.clip(max=self.log_ceiling)) if self.log_target else numbers, "numbers")
        if self.has_decision_rule:
            labels = take(self.seen_classes, outputs.argmax(1) if labels is None else labels)
        if not np.array_equal(self.seen_classes, np.arange(self.class_count)):
            outputs = outputs @ np.eye(self.class_count)[self.seen_classes]
        return Predictions(outputs, "probabilities", labels if self.has_decision_rule else None)

    def compute_trend(self, matrix: Any) -> Any:
        return 0.0 if self.trend is None else to_dense(matrix)[:, self.trend[:1]].astype(float) * self.trend[1]

    def compute_outputs(self, matrix: Any) -> Outputs:
        """Return the result of `Form.compute_outputs`, for a library's object too."""
        estimator, options, seen_count = self.estimator, self.predict_options, len(self.seen_classes)
        if isinstance(estimator, Form):
            if estimator.requires_finite_input and not is_symbolic(matrix):
                _check_finite(matrix)
            return estimator.compute_outputs(matrix)
        matrix = self.to_estimator_input(matrix)
        if not self.class_count:
            return np.asarray(estimator.predict(matrix, **options), float).reshape(-1, 1), None
        labels: Any = None
        if self.has_decision_rule:  # on a copy, which predict() may mutate
            labels = np.asarray(estimator.predict(matrix.copy(), **options)).ravel().astype(int)
        if hasattr(estimator, "predict_proba"):
            values = np.empty((matrix.shape[0], seen_count))
            values[:] = estimator.predict_proba(matrix, **options)
            return values / values.sum(axis=1, keepdims=True) if self.link == "normalise" else values, labels
        if not hasattr(estimator, "decision_function"):
            return encode_one_hot(labels, seen_count), labels
        scores = np.asarray(estimator.decision_function(matrix), float)
        if self.link == "pairwise":
            return compute_coupled_probabilities(scores, seen_count), labels
        return compute_class_probabilities(scores if scores.ndim > 1 else scores[:, None]), labels

    def to_estimator_input(self, matrix: Any) -> Any:
        if not self.integer_column_indices:
            return matrix
        import pandas as pd  # a dependency of the library that requires integer columns

        frame = pd.DataFrame(matrix)
        for column in self.integer_column_indices:
            frame[column] = np.nan_to_num(matrix[:, column], nan=-1).astype(np.int64)
        return frame


def _check_finite(matrix: Any) -> None:
    if not np.isfinite(matrix if isinstance(matrix, np.ndarray) else matrix.data).all():
        raise ValueError("its input contains a missing value (NaN) or infinity, and its preprocessing does not impute")
