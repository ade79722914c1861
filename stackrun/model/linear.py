"""Linear models, and the activation functions that they share with neural networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.core.predictions import softmax
from stackrun.model.form import Form, Outputs, compute_in_batches, is_symbolic


def compute_class_probabilities(scores: Any) -> Any:
    """Return the softmax of `scores`. A single column is the log odds of the second of two classes."""
    return softmax(scores if scores.shape[1] > 1 else scores * np.array([-0.5, 0.5]))


# Runs store these names. A function may overwrite its argument.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda scores: scores,
    "relu": lambda scores: np.maximum(scores, 0, out=scores),
    "logistic": lambda scores: 0.5 + 0.5 * np.tanh(0.5 * scores),  # cannot overflow
    "tanh": np.tanh,
    "exp": np.exp,
    "softmax": compute_class_probabilities,
}


@dataclass
class LinearModel(Form):
    weights: np.ndarray  # (columns, scores)
    intercept: np.ndarray
    output_activation: str = "identity"

    requires_finite_input = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        # In float64, the result depends on neither the batch nor the BLAS library.
        weights = self.weights.astype(float, copy=False)
        if is_symbolic(matrix) or matrix.dtype == float:
            scores = matrix @ weights
        else:  # the product converts its input
            scores = compute_in_batches(lambda rows: rows @ weights, matrix, matrix.size // max(matrix.shape[0], 1))
        return ACTIVATIONS[self.output_activation](scores + self.intercept), None

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_weights(self.weights.size + self.intercept.size)
