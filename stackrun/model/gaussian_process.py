"""The posterior mean of a Gaussian process with learned input warping."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.core.predictions import softmax
from stackrun.model.form import Form, Outputs, compute_in_batches, to_dense
from stackrun.model.kernel import KernelMachine


@dataclass
class RampBasis:
    """Clipped linear functions of single columns. Their weighted sums are piecewise linear. Fields are by ramp."""

    column_indices: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray
    centers: np.ndarray
    slopes: np.ndarray

    def transform(self, matrix: Any) -> Any:
        values = to_dense(matrix)[:, self.column_indices].astype(float)
        return (np.minimum(np.maximum(values, self.lower_bounds), self.upper_bounds) - self.centers) * self.slopes


@dataclass
class IndicatorCalibrator:
    """Maps least-squares estimates of class indicators, which can leave [0, 1], to probabilities."""

    linear_weight: float
    log_weight: float
    intercept: np.ndarray

    def compute_probabilities(self, estimates: Any) -> Any:
        return softmax(self.linear_weight * estimates + self.log_weight * compute_soft_log(estimates) + self.intercept)


def compute_soft_log(values: Any) -> Any:
    """Return a smooth, increasing function that is near log(values) above 0.1, and finite for negative values."""
    return np.log((values + np.sqrt(values * values + 0.01)) / 2)


@dataclass
class GaussianProcess(Form):
    """A linear model of the ramps, plus kernel machines on linear projections of them."""

    basis: RampBasis
    weights: np.ndarray  # (ramps, outputs)
    intercept: np.ndarray
    projections: list[np.ndarray]  # (ramps, dimensions) for each of `machines`
    machines: list[KernelMachine]
    calibrator: IndicatorCalibrator | None = None

    requires_finite_input = stores_training_rows = True

    def compute_outputs(self, matrix: Any) -> Outputs:
        means = compute_in_batches(self._compute_means, matrix, len(self.weights))
        return self.calibrator.compute_probabilities(means) if self.calibrator else means, None

    def _compute_means(self, matrix: Any) -> Any:
        ramps = self.basis.transform(matrix)
        means = ramps @ self.weights + self.intercept
        for projection, machine in zip(self.projections, self.machines, strict=True):
            means = means + machine.compute_outputs(ramps @ projection)[0]
        return means

    def estimate_footprint(self) -> Footprint:
        column_count = sum(array.shape[1] for array in (self.weights, *self.projections))
        linear = Footprint.from_stored_rows(len(self.weights), column_count)  # products in float64, as for distances
        return sum((machine.estimate_footprint() for machine in self.machines), linear)
