"""The covariance function of a Gaussian process, with fixed hyperparameters."""

from dataclasses import dataclass

import numpy as np

from stackrun.model.form import compute_in_batches
from stackrun.model.kernel import LAPLACE_OFFSET, RADIAL_KERNELS

# A smooth component for the trend, and a rough one for local effects. For each kernel k of the squared distance d,
# the function gives -2 * k'(d) / k(d) from r = sqrt(d).
KERNEL_SLOPES = {
    "matern52": lambda r: (1 + r) / (3 + r * (3 + r)),
    "laplace": lambda r: 1 / np.sqrt(r * r + LAPLACE_OFFSET),
}


@dataclass
class Covariance:
    """A linear kernel on the ramps, plus each kernel of `KERNEL_SLOPES` on its own projection of them."""

    linear_scales: np.ndarray  # the prior standard deviation of each ramp's weight
    projections: list[np.ndarray]  # (ramps, dimensions)
    variances: np.ndarray
    noise_variance: float  # of a row with a weight of 1

    def compute_matrix(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the covariance, without noise, between two sets of rows of ramps."""
        linear_factors = (right * self.linear_scales**2).T
        points = [right @ projection for projection in self.projections]

        def compute_batch(rows: np.ndarray) -> np.ndarray:
            matrix = rows @ linear_factors
            for index, name in enumerate(KERNEL_SLOPES):
                distances = compute_squared_distances(rows @ self.projections[index], points[index])
                matrix += self.variances[index] * RADIAL_KERNELS[name](-distances)
            return matrix

        return compute_in_batches(compute_batch, left, len(right))


def compute_squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    distances = (-2 * left) @ right.T
    distances += np.einsum("ij,ij->i", left, left)[:, None]
    distances += np.einsum("ij,ij->i", right, right)
    return np.abs(distances, out=distances)  # rounding can make a zero negative
