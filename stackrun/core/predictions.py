"""The output of a model or a strategy for some rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, Self

import numpy as np

from stackrun.core.task import Index, Targets

Kind = Literal["probabilities", "numbers"]


def get_prediction_kind(classes: Sequence[object]) -> Kind:
    return "probabilities" if len(classes) else "numbers"


@dataclass(frozen=True)
class Predictions:
    values: np.ndarray  # (rows, classes) probabilities, or (rows, 1) numbers
    kind: Kind
    explicit_labels: np.ndarray | None = None  # set if the label is not always the most probable class
    vote_shares: np.ndarray | None = None  # (rows, classes) votes of the fold models in an average

    @property
    def labels(self) -> np.ndarray:
        if self.explicit_labels is not None:
            return self.explicit_labels
        if self.values.shape[1] == 2:  # ten times as fast as argmax
            return (self.values[:, 1] > self.values[:, 0]).astype(int)
        return self.values.argmax(axis=1)

    @property
    def one_hot(self) -> np.ndarray:
        return encode_one_hot(self.labels, self.values.shape[1])

    @property
    def votes(self) -> np.ndarray:
        return self.one_hot if self.vote_shares is None else self.vote_shares

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Index) -> Self:
        return type(self)(
            self.values[index] if isinstance(index, slice) else self.values.take(index, axis=0),
            self.kind,
            None if self.explicit_labels is None else self.explicit_labels[index],
            None if self.vote_shares is None else self.vote_shares[index],
        )


def encode_one_hot(codes: np.ndarray, count: int) -> np.ndarray:
    return (codes[:, None] == np.arange(count)).astype(float)


def to_durations(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * 1e6).astype("timedelta64[us]")


def make_perfect_values(targets: Targets) -> np.ndarray:
    """Return the `Predictions.values` of a model that makes no errors."""
    return encode_one_hot(targets.values, len(targets.classes)) if targets.classes else targets.values[:, None]


def softmax(scores: np.ndarray) -> np.ndarray:
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def average(parts: Sequence[Predictions]) -> Predictions:
    """Average several fold models' predictions of the same rows."""
    if len(parts) == 1:
        return parts[0]
    values = reduce(np.add, [part.values for part in parts]) / len(parts)
    if parts[0].kind == "numbers":
        return Predictions(values, "numbers")
    vote_shares = reduce(np.add, [part.one_hot for part in parts]) / len(parts)
    if all(part.explicit_labels is None for part in parts):
        return Predictions(values, "probabilities", None, vote_shares)
    # Models with explicit labels vote, and probabilities only break ties.
    return Predictions(values, "probabilities", (vote_shares + values / (2 * len(parts))).argmax(axis=1), vote_shares)


def concatenate(parts: Sequence[Predictions]) -> Predictions:
    values = np.concatenate([part.values for part in parts])
    if all(part.explicit_labels is None for part in parts):
        return Predictions(values, parts[0].kind)
    return Predictions(values, parts[0].kind, np.concatenate([part.labels for part in parts]))


def assemble(parts: Sequence[Predictions], positions: Sequence[np.ndarray]) -> Predictions:
    """Join predictions of disjoint rows, ordered by `positions`."""
    return concatenate(parts)[np.argsort(np.concatenate(positions))]
