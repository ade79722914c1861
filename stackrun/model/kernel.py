"""Kernel machines, whose outputs are weighted sums of a kernel between a row and stored training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs, compute_in_batches, to_dense
from stackrun.model.linear import compute_class_probabilities

_PAIRWISE_SLOPE = 2.0  # of the sigmoid on an SVM's margin; the calibrator that follows corrects it
LAPLACE_OFFSET = 1e-6  # without it, the root would amplify the rounding error of a squared distance near zero


def _compute_matern52(values: Any) -> Any:
    distances = np.sqrt(np.abs(values))
    return (1 + distances - values / 3) * np.exp(-distances)


# Functions of -gamma * squared distance, which rounding can make slightly positive. They may overwrite the argument.
RADIAL_KERNELS: dict[str, Callable[[Any], Any]] = {
    "rbf": lambda values: np.exp(values, out=values),
    "matern52": _compute_matern52,
    "laplace": lambda values: np.exp(-np.sqrt(np.abs(values) + LAPLACE_OFFSET)),
}


@dataclass
class KernelMachine(Form):
    points: np.ndarray  # (points, columns)
    coefficients: np.ndarray  # (points, outputs)
    intercept: np.ndarray
    kernel: str  # a key of `RADIAL_KERNELS`; or "poly" or "sigmoid", of gamma * dot product + offset
    gamma: float
    offset: float = 0.0
    degree: int = 1

    requires_finite_input = stores_training_rows = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        return self.sum_kernels(matrix, [0, len(self.points)]) + self.intercept, None

    def sum_kernels(self, matrix: Any, boundaries: list[int]) -> Any:
        """Return kernel @ `coefficients` for each range of points between `boundaries`, side by side."""

        def sum_batch(rows: Any) -> Any:
            factors = self._compute_row_factors(to_dense(rows).astype(float))
            ranges = [slice(*bounds) for bounds in pairwise(boundaries)]
            kernels = (self._apply_kernel(factors @ self._point_factors[:, points]) for points in ranges)
            return np.hstack([part @ self.coefficients[points] for part, points in zip(kernels, ranges, strict=True)])

        return compute_in_batches(sum_batch, matrix, len(self.points))

    # One product of row factors and point factors gives the argument of the kernel.

    def _compute_row_factors(self, rows: Any) -> Any:
        if self.kernel not in RADIAL_KERNELS:
            return rows
        rows = rows - self._center
        squared_norms = (rows * rows).sum(1, keepdims=True)
        return np.hstack([rows, squared_norms, squared_norms * 0 + 1])

    @cached_property
    def _point_factors(self) -> np.ndarray:
        if self.kernel not in RADIAL_KERNELS:
            return self.gamma * self.points.T.astype(float)
        points = self.points - self._center
        return -self.gamma * np.vstack([-2 * points.T, np.ones(len(points)), (points**2).sum(axis=1)])

    @cached_property
    def _center(self) -> np.ndarray:
        """Centering reduces the cancellation error in |x|^2 - 2xy + |y|^2."""
        return np.median(self.points, axis=0).astype(float)

    def _apply_kernel(self, values: Any) -> Any:
        if self.kernel in RADIAL_KERNELS:
            return RADIAL_KERNELS[self.kernel](values)
        values += self.offset
        return np.tanh(values) if self.kernel == "sigmoid" else values**self.degree

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_stored_rows(len(self.points), self.points.shape[1] + self.coefficients.shape[1])


@dataclass
class KernelClassifier(Form):
    """A one-vs-one support vector classifier, in libsvm's layout.

    The points of `machine` are sorted by class. Each has a coefficient against every other class, and each pair of
    classes has an intercept.
    """

    machine: KernelMachine
    point_counts: np.ndarray  # of each class

    requires_finite_input = stores_training_rows = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        class_count = len(self.point_counts)
        if class_count == 2:
            return compute_class_probabilities(self.machine.compute_outputs(matrix)[0]), None
        outputs = compute_in_batches(self._compute_probabilities_and_votes, matrix, class_count**2)
        return outputs[:, :class_count], outputs[:, class_count:].argmax(1)

    def _compute_probabilities_and_votes(self, matrix: Any) -> Any:
        class_count = len(self.point_counts)
        sums = self.machine.sum_kernels(matrix, [0, *np.cumsum(self.point_counts)])
        first, second = np.triu_indices(class_count, 1)
        stride, identity = class_count - 1, np.eye(class_count)
        scores = sums[:, first * stride + second - 1] + sums[:, second * stride + first] + self.machine.intercept
        votes = (scores > 0).astype(float) @ (identity[first] - identity[second]) + np.arange(class_count)
        return np.hstack([compute_coupled_probabilities(scores, class_count), votes])

    def estimate_footprint(self) -> Footprint:
        return self.machine.estimate_footprint()


def compute_coupled_probabilities(scores: Any, class_count: int) -> Any:
    """Convert one-vs-one decision `scores` to probabilities, by the closed form of Price et al. (1995)."""
    first, second = (np.eye(class_count)[indices] for indices in np.triu_indices(class_count, 1))
    odds = np.exp((_PAIRWISE_SLOPE * scores).clip(-50, 50))
    unnormalized = 1 / (1 + (1 / odds) @ first + odds @ second)
    return unnormalized / unnormalized.sum(1, keepdims=True)
