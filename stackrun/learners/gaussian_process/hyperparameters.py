"""Fit a covariance function by stochastic gradient descent.

A step costs the cube of its batch size, however many rows there are. Random batches show the long-range structure,
and batches of nearest neighbors show the short-range structure and the noise (Chen et al. 2020).
"""

import numpy as np
from scipy.linalg import cholesky, lapack

from stackrun.learners.gaussian_process.covariance import KERNEL_SLOPES, Covariance, compute_squared_distances
from stackrun.learners.gaussian_process.objectives import LeaveOneOutObjective, Objective, compute_likelihood_gradient
from stackrun.model.gaussian_process import RampBasis
from stackrun.model.kernel import RADIAL_KERNELS

# Logarithms of factors, but for "mixing". All start at 0, which is also the mean of their Gaussian priors.
Parameters = dict[str, np.ndarray]
_PRIOR_PRECISIONS = {"column_scales": 1.0, "ramp_slopes": 2.0, "linear_column_scales": 1.0, "mixing": 20.0}
_LEARNING_RATE = 0.1
_RELATIVE_RATES = {"mixing": 0.2}
# The values in these arrays add their mean second moment to their own, so that those with no signal drift less.
_POOLED_PARAMETERS = ("column_scales", "ramp_slopes", "mixing")
NEIGHBOR_BATCH_PERIODS = {"likelihood": 4, "leave_one_out": 2}  # in steps, by objective
_INITIAL_SCALES = np.array([1.0, 2.7])  # by kernel
_INITIAL_VARIANCES = np.array([1.0, 0.05])
_INITIAL_NOISE_VARIANCE = 0.05
_INITIAL_LINEAR_SCALE = 0.45
_JITTER = 1e-6  # the least noise variance, relative to the kernels' variance
_MAX_DIMENSIONS = 64  # with more columns, they are not mixed, and the kernels use their principal components


class Parametrization:
    """The covariance as a function of `Parameters`.

    Each column is warped by a monotone, piecewise-linear function. Each kernel then scales the warped columns by its
    own inverse length scales, and mixes them linearly, so that its metric need not be aligned with the columns.
    """

    def __init__(self, basis: RampBasis, ramps: np.ndarray) -> None:
        _, self._starts, self._columns, counts = np.unique(basis.column_indices, True, True, True)
        # The initial warp lies between the identity and the ranks. Numbers get equal variances, and indicators less.
        slopes = basis.slopes**-0.5
        deviations = self._sum_by_column(ramps * slopes).std(axis=0)
        slopes = np.where(counts[self._columns] > 1, slopes / np.maximum(deviations, 1e-150)[self._columns], 1)
        self._initial_slopes = slopes / (np.sqrt(self._sum_by_column(ramps * slopes).var(axis=0).sum()) or 1)
        self._initial_linear_scales = _INITIAL_LINEAR_SCALE / np.sqrt(counts[self._columns] * len(counts))
        self._is_warped = counts[self._columns] > 1

    def make_initial_parameters(self) -> Parameters:
        kernel_count, column_count = len(KERNEL_SLOPES), len(self._starts)
        shapes = {
            "ramp_slopes": (len(self._columns),),
            "scales": (kernel_count, 1),
            "column_scales": (kernel_count, column_count),
            "deviations": (kernel_count,),
            "linear_scale": (1,),
            "linear_column_scales": (column_count,),
            "noise_deviation": (1,),
        }
        if column_count <= _MAX_DIMENSIONS:
            shapes["mixing"] = (kernel_count, column_count, column_count)
        return {name: np.zeros(shape) for name, shape in shapes.items()}

    def make_covariance(self, parameters: Parameters) -> Covariance:
        projections = list(self.project_ramps(parameters, np.eye(len(self._columns)))[1])
        return Covariance(self._compute_linear_scales(parameters), projections, *_compute_variances(parameters))

    def project_ramps(self, parameters: Parameters, ramps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs of the kernels before and after mixing, with the shape (kernels, rows, columns)."""
        warped = self._sum_by_column(ramps * self._compute_slopes(parameters))
        scaled = warped * _compute_column_scales(parameters)[:, None]
        return scaled, (scaled + scaled @ parameters["mixing"] if "mixing" in parameters else scaled)

    def compute_gradients(
        self, parameters: Parameters, ramps: np.ndarray, targets: np.ndarray, weights: np.ndarray, objective: Objective
    ) -> Parameters:
        variances, noise_variance = _compute_variances(parameters)
        scaled, points = self.project_ramps(parameters, ramps)
        linear = ramps * self._compute_linear_scales(parameters)
        distances = [compute_squared_distances(rows, rows) for rows in points]
        kernels = [RADIAL_KERNELS[name](-distances[index]) for index, name in enumerate(KERNEL_SLOPES)]
        matrix = linear @ linear.T + np.diag(noise_variance / weights)
        for kernel, variance in zip(kernels, variances, strict=True):
            kernel *= variance
            matrix += kernel
        inverse_factor, _ = lapack.dtrtri(cholesky(matrix.T, lower=True, check_finite=False), lower=True)
        matrix_gradient = objective(inverse_factor.T @ inverse_factor, targets, weights)

        point_gradients = np.empty_like(points)
        for index, compute_slope in enumerate(KERNEL_SLOPES.values()):
            pair_gradients = matrix_gradient * kernels[index] * compute_slope(np.sqrt(distances[index]))
            point_gradients[index] = (
                pair_gradients @ points[index] - pair_gradients.sum(axis=1, keepdims=True) * points[index]
            )
        gradients = {}
        if "mixing" in parameters:
            gradients["mixing"] = scaled.mT @ point_gradients
            point_gradients += point_gradients @ parameters["mixing"].mT
        gradients["column_scales"] = (point_gradients * scaled).sum(axis=1)
        gradients["scales"] = gradients["column_scales"].sum(axis=1, keepdims=True)
        warp_gradients = (point_gradients * _compute_column_scales(parameters)[:, None]).sum(axis=0)
        slope_gradients = np.einsum("ij,ij->j", warp_gradients[:, self._columns], ramps)
        gradients["ramp_slopes"] = slope_gradients * self._compute_slopes(parameters) * self._is_warped
        gradients["linear_column_scales"] = self._sum_by_column(np.einsum("ij,ij->j", matrix_gradient @ linear, linear))
        gradients["linear_scale"] = gradients["linear_column_scales"].sum(keepdims=True)
        noise_gradient = (matrix_gradient.diagonal() / weights).sum(keepdims=True)
        gradients["noise_deviation"] = noise_gradient * (noise_variance - _JITTER * (1 + variances.sum()))
        kernel_gradients = np.array([np.vdot(matrix_gradient, kernel) for kernel in kernels])
        gradients["deviations"] = kernel_gradients + noise_gradient * _JITTER * variances
        return gradients

    def _sum_by_column(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts, axis=-1)

    def _compute_slopes(self, parameters: Parameters) -> np.ndarray:
        return self._initial_slopes * np.exp(parameters["ramp_slopes"] * self._is_warped)

    def _compute_linear_scales(self, parameters: Parameters) -> np.ndarray:
        log_factors = parameters["linear_scale"] + parameters["linear_column_scales"]
        return self._initial_linear_scales * np.exp(log_factors)[self._columns]


def _compute_column_scales(parameters: Parameters) -> np.ndarray:
    return _INITIAL_SCALES[:, None] * np.exp(parameters["scales"] + parameters["column_scales"])


def _compute_variances(parameters: Parameters) -> tuple[np.ndarray, float]:
    """Return the variances of the kernels, and of the noise."""
    variances = _INITIAL_VARIANCES * np.exp(2 * parameters["deviations"])
    noise_variance = _INITIAL_NOISE_VARIANCE * np.exp(2 * parameters["noise_deviation"].item())
    return variances, noise_variance + _JITTER * (1 + variances.sum())


def fit_covariance(
    basis: RampBasis,
    ramps: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    objective_name: str,
    step_count: int,
    batch_size: int,
    random: np.random.Generator,
) -> Covariance:
    """Minimize the objective plus the negative log priors with Adam. `targets` must be standardized."""
    objective = compute_likelihood_gradient if objective_name == "likelihood" else LeaveOneOutObjective()
    model, row_count = Parametrization(basis, ramps), len(ramps)
    parameters, momenta, second_moments = (model.make_initial_parameters() for _ in range(3))
    for step in range(1, step_count + 1):
        if step % NEIGHBOR_BATCH_PERIODS[objective_name]:
            batch = random.permutation(row_count)[:batch_size]
        else:
            points = model.project_ramps(parameters, ramps)[1][-1]
            distances = compute_squared_distances(points, points[[random.integers(row_count)]])
            batch = np.argsort(distances[:, 0], kind="stable")[:batch_size]
        rate = _LEARNING_RATE * min(1, 2 * (1 - (step - 1) / step_count))
        gradients = model.compute_gradients(parameters, ramps[batch], targets[batch], weights[batch], objective)
        for name, gradient in gradients.items():
            gradient += len(batch) / row_count * _PRIOR_PRECISIONS.get(name, 0) * parameters[name]
            momenta[name] += 0.2 * (gradient - momenta[name])
            second_moments[name] += 0.1 * (gradient**2 - second_moments[name])
            second_moment = second_moments[name] + (second_moments[name].mean() if name in _POOLED_PARAMETERS else 0)
            direction = momenta[name] / (1 - 0.8**step) / (np.sqrt(second_moment / (1 - 0.9**step)) + 1e-8)
            parameters[name] -= rate * _RELATIVE_RATES.get(name, 1) * direction
    covariance = model.make_covariance(parameters)
    covariance.projections = [_limit_dimensions(projection, ramps) for projection in covariance.projections]
    return covariance


def _limit_dimensions(projection: np.ndarray, ramps: np.ndarray) -> np.ndarray:
    if projection.shape[1] <= _MAX_DIMENSIONS:
        return projection
    points = ramps @ projection
    return projection @ np.linalg.eigh(points.T @ points).eigenvectors[:, -_MAX_DIMENSIONS:]
