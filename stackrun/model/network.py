"""Feed-forward neural networks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs, compute_in_batches, to_dense
from stackrun.model.linear import ACTIVATIONS

_COSINE_NANOSECONDS = 5


@dataclass
class PeriodicEmbedding:
    """Maps each of some columns to a few learned sums of cosines."""

    column_indices: np.ndarray
    scale: float
    frequencies: np.ndarray  # (columns, frequencies, 1), in units of `scale`
    phases: np.ndarray  # (columns, frequencies, 1)
    weights: np.ndarray  # (columns, outputs of each column, frequencies)

    def transform(self, matrix: Any) -> Any:
        width = self.weights.shape[0] * self.weights.shape[1]
        numbers = (self.scale * matrix[:, self.column_indices]).transpose(1, 0)[:, None]
        embeddings = self.weights @ np.cos(numbers * self.frequencies + self.phases)
        return embeddings.reshape(width, -1).transpose(1, 0).reshape(-1, width)  # the last call sets a tensor's width


@dataclass
class Network(Form):
    layers: list[tuple[np.ndarray, np.ndarray]]  # weights of shape (inputs, outputs), and biases
    activation: str  # this and the next are keys of `ACTIVATIONS`
    output_activation: str
    clips_inputs: bool = False  # by `clip_softly`
    embedding: PeriodicEmbedding | None = None  # its outputs precede the inputs

    requires_finite_input = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        scores = compute_in_batches(self._compute_scores, matrix, max(len(biases) for _, biases in self.layers))
        return ACTIVATIONS[self.output_activation](scores.astype(float)), None

    def _compute_scores(self, hidden: Any) -> Any:
        if self.clips_inputs:
            hidden = clip_softly(to_dense(hidden))
        if self.embedding:
            hidden = np.hstack([self.embedding.transform(hidden), hidden])
        for index, (weights, biases) in enumerate(self.layers):
            hidden = (ACTIVATIONS[self.activation](hidden) if index else hidden) @ weights
            hidden += biases
        return hidden

    def estimate_footprint(self) -> Footprint:
        footprint = Footprint.from_weights(sum(weights.size + biases.size for weights, biases in self.layers))
        if self.embedding:
            cosine_count = self.embedding.frequencies.size
            footprint += Footprint.from_weights(2 * cosine_count + self.embedding.weights.size)
            footprint += Footprint(0, _COSINE_NANOSECONDS * cosine_count)
        return footprint


def clip_softly(matrix: Any) -> Any:
    """Limit standardized values smoothly to the interval (-4, 4), in float32."""
    matrix = matrix.astype(np.float32).clip(-1e6, 1e6)
    return matrix / np.sqrt(1 + matrix * matrix / 16)
