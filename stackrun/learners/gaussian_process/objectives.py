"""The losses by which a Gaussian process chooses its hyperparameters.

Each function takes a batch's inverse covariance matrix, with noise, its targets and its weights. It returns twice the
gradient of the loss with respect to the covariance matrix, averaged over the columns of the targets.
"""

from collections.abc import Callable

import numpy as np

Objective = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
_LEAVE_ONE_OUT_WEIGHT = 0.3  # relative to the priors; leave-one-out errors are correlated, so they overfit sooner


def compute_likelihood_gradient(inverse: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The loss is the negative log marginal likelihood. `weights` act only through the noise in `inverse`."""
    coefficients = inverse @ targets
    return inverse - (coefficients / targets.shape[1]) @ coefficients.T


class LeaveOneOutObjective:
    """The weighted sum of squared leave-one-out errors, divided by a moving average of their mean over batches.

    Unlike the likelihood, it does not assume constant noise, and gains nothing from rows of one class that it already
    predicts exactly.
    """

    def __init__(self) -> None:
        self._mean_loss = 0.0

    def __call__(self, inverse: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        coefficients, precisions = inverse @ targets, inverse.diagonal()
        errors = coefficients / precisions[:, None]
        losses = weights * (errors**2).mean(axis=1)
        self._mean_loss += (0.1 if self._mean_loss else 1) * (losses.mean() - self._mean_loss)
        factor = inverse * np.sqrt(2 * losses / precisions)
        cross_term = (inverse @ (errors * (weights / precisions / targets.shape[1])[:, None])) @ coefficients.T
        return (factor @ factor.T - cross_term - cross_term.T) * (_LEAVE_ONE_OUT_WEIGHT / (self._mean_loss + 1e-30))
