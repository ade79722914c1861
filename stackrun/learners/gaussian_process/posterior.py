"""Solve for the posterior mean of a Gaussian process, and predict its training rows by leave-one-out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular

from stackrun.learners.gaussian_process.covariance import KERNEL_SLOPES, Covariance
from stackrun.model.gaussian_process import GaussianProcess, RampBasis
from stackrun.model.kernel import KernelMachine

_BATCH_SIZE = 1000
_INDUCING_JITTER = 1e-6  # relative to the variance; duplicate points make their covariance matrix singular
_MAX_LEAVE_ONE_OUT_ROWS = 2000  # with inducing points, where each costs as much as fitting a row


@dataclass
class Posterior:
    """Rows must be in random order. If there are more than `point_count`, the first are the inducing points."""

    basis: RampBasis
    covariance: Covariance
    inputs: np.ndarray
    targets: np.ndarray  # (rows, outputs), centered
    weights: np.ndarray
    point_count: int

    def __post_init__(self) -> None:
        self._points = self.basis.transform(self.inputs[: self.point_count])
        self._is_exact = len(self.inputs) <= self.point_count
        matrix = self.covariance.compute_matrix(self._points, self._points)
        diagonal = np.diag_indices_from(matrix)
        if self._is_exact:
            matrix[diagonal] += self.covariance.noise_variance / self.weights
            right_side = self.targets
        else:  # the normal equations of the subset-of-regressors approximation
            matrix[diagonal] *= 1 + _INDUCING_JITTER
            matrix *= self.covariance.noise_variance
            right_side = np.zeros((self.point_count, self.targets.shape[1]))
            for start in range(0, len(self.inputs), _BATCH_SIZE):
                batch = slice(start, start + _BATCH_SIZE)
                factors = np.sqrt(self.weights[batch])[:, None]
                features = self._compute_features(batch) * factors
                matrix += features.T @ features
                right_side += features.T @ (self.targets[batch] * factors)
            matrix[diagonal] *= 1 + 1e-13  # above the rounding error of the sums
        self._factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        self._coefficients = cho_solve((self._factor, True), right_side, check_finite=False)

    def make_form(self, mean: np.ndarray, scale: float) -> GaussianProcess:
        """Return the form that predicts `mean` + `scale` * the posterior mean."""
        covariance, coefficients = self.covariance, scale * self._coefficients
        machines = [
            KernelMachine((self._points @ projection).astype(np.float32), variance * coefficients, 0 * mean, name, 1.0)
            for name, projection, variance in zip(
                KERNEL_SLOPES, covariance.projections, covariance.variances, strict=True
            )
        ]
        weights = (self._points * covariance.linear_scales**2).T @ coefficients
        return GaussianProcess(self.basis, weights, mean, covariance.projections, machines)

    def predict_leave_one_out(self) -> tuple[slice, np.ndarray]:
        """Return a range of rows, and the prediction for each from all other rows, under the same covariance."""
        if self._is_exact:
            inverse_factor, _ = lapack.dtrtri(self._factor, lower=True)
            precisions = np.einsum("ij,ij->j", inverse_factor, inverse_factor)
            return slice(None), self.targets - self._coefficients / precisions[:, None]
        rows = slice(-_MAX_LEAVE_ONE_OUT_ROWS, None)
        features = self._compute_features(rows)
        whitened = solve_triangular(self._factor, features.T, lower=True, check_finite=False)
        leverages = self.weights[rows] * np.einsum("ij,ij->j", whitened, whitened)
        residuals = self.targets[rows] - features @ self._coefficients
        return rows, self.targets[rows] - residuals / np.maximum(1 - leverages, 1e-6)[:, None]

    def _compute_features(self, rows: Any) -> np.ndarray:
        return self.covariance.compute_matrix(self.basis.transform(self.inputs[rows]), self._points)
