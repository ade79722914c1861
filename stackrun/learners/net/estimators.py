"""A small neural network for tabular data.

scikit-learn's MLP has no dropout, learning-rate schedule or embedding of numbers, and PyTorch is too heavy
for a core dependency. Stored runs pickle these classes and their attributes, so a rename needs an entry in
`runs.pickles.MIGRATIONS`.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from stackrun.core.predictions import encode_one_hot, softmax
from stackrun.model.network import clip_softly

_EMBEDDING_SIZE = 4  # for each embedded column
_MAX_EMBEDDED_COLUMNS = 48
_PREDICT_BATCH_SIZE = 2048


class _Net(BaseEstimator):
    """ReLU layers trained by AdamW with a one-cycle learning rate schedule.

    With `frequencies`, each column with many distinct values also gets a periodic embedding
    (Gorishniy et al. 2022), which lets the network fit sharp local effects, as trees do.
    """

    def __init__(
        self,
        layers: Sequence[int] = (128, 128),
        frequencies: int = 0,
        wave_scale: float = 3.0,
        steps: int = 800,
        learning_rate: float = 0.01,
        weight_decay: float = 0.6,
        dropout: float = 0.2,
        last_epoch: int | None = None,
        random_state: int | None = None,
    ) -> None:
        self.layers = layers
        self.frequencies = frequencies
        self.wave_scale = wave_scale
        self.steps = steps  # for 10,000 rows; it grows with the square root of the row count
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.dropout = dropout
        self.last_epoch = last_epoch
        self.random_state = random_state

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Return an array of shape (rows, outputs)."""
        raise NotImplementedError

    def _apply_output_activation(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        sample_weight: np.ndarray | None = None,
        select_checkpoints: Callable[[int], list[int]] | None = None,
    ) -> Self:
        """`select_checkpoints` is called after each epoch, and returns the epochs whose weights to keep in `kept_`."""
        random = np.random.default_rng(self.random_state)
        inputs, targets = clip_softly(np.asarray(X)), self._encode_targets(y).astype(np.float32)
        row_count = len(inputs)
        weights = np.ones(row_count) if sample_weight is None else sample_weight / sample_weight.mean()
        weights = weights.astype(np.float32)[:, None]
        self._initialize_weights(inputs, targets.shape[1], random)
        batch_count = max(1, round(row_count / np.clip(2 * row_count**0.5, 32, 512)))
        epoch_count = int(np.clip(self.steps * (row_count / 10_000) ** 0.5 / batch_count, 4, 200))
        gradient, momentum, second_moment = (np.zeros_like(self.weights_) for _ in range(3))
        layers, gradients = self._split_layers(self.weights_), self._split_layers(gradient)
        self.kept_: dict[int, np.ndarray] = {}
        step = 0
        for epoch in range(1, min(epoch_count, self.last_epoch or epoch_count) + 1):
            for batch in np.array_split(random.permutation(row_count), batch_count):
                step += 1
                outputs, activations = self._run_forward(layers, inputs[batch], random)
                error = (self._apply_output_activation(outputs) - targets[batch]) * (weights[batch] / len(batch))
                self._run_backward(layers, gradients, activations, error)
                progress = step / (epoch_count * batch_count)
                rate = self.learning_rate * min(progress / 0.1, (1 - progress) / 0.9)
                momentum += 0.1 * (gradient - momentum)
                second_moment += 0.01 * (gradient * gradient + 1e-16 - second_moment)
                self.weights_ *= 1 - rate * self.weight_decay
                self.weights_ -= rate * (1 - 0.99**step) ** 0.5 * momentum / np.sqrt(second_moment)
                if step % 64 == 0:  # the momentum of unused weights would decay into slow denormal floats
                    momentum[np.abs(momentum) < 1e-20] = 0
            if select_checkpoints:
                self.kept_[epoch] = self.weights_.copy()
                self.kept_ = {index: self.kept_[index] for index in select_checkpoints(epoch)}
        return self

    def _initialize_weights(self, inputs: np.ndarray, output_count: int, random: np.random.Generator) -> None:
        sample = inputs[:: max(1, len(inputs) // 2000)]
        distinct_counts = (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(axis=0) + 1
        candidates = np.argsort(-distinct_counts, kind="stable")[: _MAX_EMBEDDED_COLUMNS if self.frequencies else 0]
        self.embedded_ = candidates[distinct_counts[candidates] > 2]
        embedded_count, frequency_count = len(self.embedded_), self.frequencies
        initial = [
            random.normal(0, 0.5, (embedded_count, frequency_count, 1)),  # frequencies, in units of wave_scale
            random.uniform(-np.pi, np.pi, (embedded_count, frequency_count, 1)),  # phases
            random.normal(0, 0.5 / max(frequency_count, 1) ** 0.5, (embedded_count, _EMBEDDING_SIZE, frequency_count)),
        ]
        sizes = [inputs.shape[1] + embedded_count * _EMBEDDING_SIZE, *self.layers, output_count]
        for fan_in, fan_out in pairwise(sizes):
            initial += [random.normal(0, fan_in**-0.5, (fan_in, fan_out)), np.zeros(fan_out)]
        initial[-2] *= 0.1
        self.shapes_ = [array.shape for array in initial]
        self.weights_ = np.concatenate([array.ravel() for array in initial], dtype=np.float32)

    def _split_layers(self, flat: np.ndarray) -> list[np.ndarray]:
        """Return the layers as views of `flat`, so that the optimizer updates all of them in a few operations."""
        pieces = np.split(flat, np.cumsum([np.prod(shape) for shape in self.shapes_])[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.shapes_, strict=True)]

    def _run_forward(
        self, layers: list[np.ndarray], inputs: np.ndarray, random: np.random.Generator | None = None
    ) -> tuple[np.ndarray, list[Any]]:
        frequency, phase, mixing, *dense = layers
        activations: list[Any] = [None]
        if len(self.embedded_):
            numbers = self.wave_scale * inputs.T[self.embedded_, None, :]  # (columns, 1, rows)
            angles = frequency * numbers + phase
            cosines = np.cos(angles)
            inputs = np.hstack([(mixing @ cosines).reshape(-1, len(inputs)).T, inputs])
            activations = [(numbers, angles, cosines)]
        gate = None
        for index in range(0, len(dense), 2):
            activations.append((inputs, gate))
            inputs = inputs @ dense[index]
            inputs += dense[index + 1]
            if index + 2 < len(dense):
                gate = (inputs > 0).astype(np.float32)
                if random is not None and self.dropout:
                    noise = np.frombuffer(random.bytes(gate.size), np.uint8).reshape(gate.shape)
                    gate *= noise >= round(256 * self.dropout)
                    gate *= 1 / (1 - self.dropout)
                inputs *= gate
        return inputs, activations

    def _run_backward(
        self, layers: list[np.ndarray], gradients: list[np.ndarray], activations: list[Any], error: np.ndarray
    ) -> None:
        for index in range(len(layers) - 2, 2, -2):
            inputs, gate = activations.pop()
            np.matmul(inputs.T, error, out=gradients[index])
            error.sum(axis=0, out=gradients[index + 1])
            if gate is not None:
                error = error @ layers[index].T
                error *= gate
        if activations[0]:
            numbers, angles, cosines = activations[0]
            error = (layers[3][: len(cosines) * _EMBEDDING_SIZE] @ error.T).reshape(len(cosines), _EMBEDDING_SIZE, -1)
            np.matmul(error, cosines.transpose(0, 2, 1), out=gradients[2])
            error = layers[2].transpose(0, 2, 1) @ error
            error *= -np.sin(angles)
            np.matmul(error, numbers.transpose(0, 2, 1), out=gradients[0])
            error.sum(axis=2, keepdims=True, out=gradients[1])

    def get_layers(self, epoch: int | None = None) -> list[np.ndarray]:
        """Return the embedding's frequencies, phases and mixing weights, then each dense layer's weights and bias."""
        return self._split_layers(self.weights_ if epoch is None else self.kept_[epoch])

    def _compute_outputs(self, X: np.ndarray, epoch: int | None = None) -> np.ndarray:
        layers = self.get_layers(epoch)
        batches = np.split(np.asarray(X), range(_PREDICT_BATCH_SIZE, len(X), _PREDICT_BATCH_SIZE))
        outputs = [self._run_forward(layers, clip_softly(batch))[0] for batch in batches]
        return self._apply_output_activation(np.concatenate(outputs, dtype=float))


class NetClassifier(ClassifierMixin, _Net):
    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        self.classes_, codes = np.unique(y, return_inverse=True)
        return encode_one_hot(codes, len(self.classes_))

    def _apply_output_activation(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs)

    def predict_proba(self, X: np.ndarray, epoch: int | None = None) -> np.ndarray:
        return self._compute_outputs(X, epoch)

    def predict(self, X: np.ndarray, epoch: int | None = None) -> np.ndarray:
        return self.classes_[self._compute_outputs(X, epoch).argmax(axis=1)]

    def compute_loss(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
        likelihood = self._compute_outputs(X)[np.arange(len(y)), np.searchsorted(self.classes_, y)]
        return float(np.average(-np.log(likelihood + 1e-7), weights=weights))


class NetRegressor(RegressorMixin, _Net):
    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        return np.reshape(y, (-1, 1))

    def predict(self, X: np.ndarray, epoch: int | None = None) -> np.ndarray:
        return self._compute_outputs(X, epoch)[:, 0]

    def compute_loss(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
        return float(np.average((self.predict(X) - y) ** 2, weights=weights))
