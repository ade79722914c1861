"""Bagging and AdaBoost over other forms. Ensembles of decision trees have a faster form of their own."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.core.predictions import encode_one_hot, softmax
from stackrun.model.form import Form, Outputs, is_symbolic


@dataclass
class EnsembleMember:
    form: Form
    column_indices: np.ndarray | None  # None means all
    class_indices: np.ndarray | None  # the ensemble's index of each of its classes; None for regression
    votes: bool  # it contributes its label, not its probabilities

    def compute_contribution(self, matrix: Any, class_count: int) -> Any:
        if self.column_indices is not None and is_symbolic(matrix):
            matrix = replace(matrix, blocks=[matrix.toarray()[:, self.column_indices]])
        elif self.column_indices is not None:
            matrix = matrix[:, self.column_indices]
        outputs, labels = self.form.compute_outputs(matrix)
        if self.class_indices is None:
            return outputs
        if self.votes:
            outputs = encode_one_hot(outputs.argmax(1) if labels is None else labels, len(self.class_indices))
        return outputs @ np.eye(class_count)[self.class_indices]


@dataclass
class MemberEnsemble(Form):
    members: list[EnsembleMember]
    weights: np.ndarray
    aggregation: Literal["mean", "softmax", "median"]  # "softmax" is that of the weighted sum
    class_count: int  # 0 for regression

    requires_finite_input = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        outputs = (member.compute_contribution(matrix, self.class_count) for member in self.members)
        if self.aggregation == "median":
            return compute_weighted_median(np.hstack(list(outputs)), self.weights), None
        total: Any = sum(output * weight for output, weight in zip(outputs, self.weights, strict=True))
        return softmax(total) if self.aggregation == "softmax" else total / self.weights.sum(), None

    @property
    def stores_training_rows(self) -> bool:  # type: ignore[override]
        return any(member.form.stores_training_rows for member in self.members)

    def estimate_footprint(self) -> Footprint:
        return sum((member.form.estimate_footprint() for member in self.members), Footprint())


def compute_weighted_median(predictions: Any, weights: np.ndarray) -> Any:
    """Return, as one column, each row's smallest prediction at which the cumulative weight reaches half."""
    if not is_symbolic(predictions):
        order = np.argsort(predictions, axis=1)
        cumulative_weights = weights[order].cumsum(1)
        ranks = (cumulative_weights >= 0.5 * cumulative_weights[:, -1:]).argmax(1, keepdims=True)
        return np.take_along_axis(predictions, np.take_along_axis(order, ranks, 1), 1)
    from stackrun.onnx.tensors import apply_op, take

    sorted_predictions, order = predictions.select_smallest(len(weights))
    cumulative_weights = take(weights, order).cumsum(1)
    ranks = (cumulative_weights >= 0.5 * cumulative_weights[:, -1:]).astype(np.int32).argmax(1)
    return apply_op("GatherElements", sorted_predictions, ranks[:, None], axis=1, width=1)
