"""The Super Learner: non-negative weights that sum to one, by least squares."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from stackrun.core.predictions import Predictions, make_perfect_values
from stackrun.core.scales import compute_spread_scale
from stackrun.core.task import Targets
from stackrun.ensembling.pruning import Solver
from stackrun.ensembling.strategies import CombinerInput
from stackrun.model.ensemble import Pool


def fit_combiner(inputs: CombinerInput) -> Pool:
    return Pool("mean", inputs.compute_pruned_weights(create_solver(inputs)))


def create_solver(inputs: CombinerInput) -> Solver:
    errors = compute_weighted_errors(inputs.members, inputs.targets)
    return create_simplex_solver(errors @ errors.T)


def create_simplex_solver(gram: np.ndarray) -> Solver:
    def solve(indices: np.ndarray) -> tuple[np.ndarray, float]:
        submatrix = gram[np.ix_(indices, indices)]
        weights = solve_simplex_weights(submatrix)
        return weights, float(weights @ submatrix @ weights)

    return solve


def compute_weighted_errors(members: Sequence[Predictions], targets: Targets) -> np.ndarray:
    """Return errors of shape (members, rows x classes). Regression errors are divided by the target's spread."""
    errors = np.stack([member.values for member in members])
    errors -= make_perfect_values(targets)
    if not targets.classes:
        errors /= compute_spread_scale(targets.values)
    if targets.weights is not None:
        errors *= np.sqrt(targets.weights)[:, None]
    return errors.reshape(len(members), -1)


def solve_simplex_weights(gram: np.ndarray) -> np.ndarray:
    """Minimize w'Gw over non-negative weights that sum to one, where G is the Gram matrix of the members' errors.

    The non-negative minimizer of u'Gu + (sum(u) - 1)^2 is a multiple of that w.
    """
    count = len(gram)
    eigenvalues, eigenvectors = np.linalg.eigh(gram / (gram.diagonal().min() or 1))
    design = np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T
    weights = nnls(np.vstack([design, np.ones(count)]), np.r_[np.zeros(count), 1], maxiter=100 * count)[0]
    weights[weights < 1e-9 * weights.sum()] = 0
    return weights / weights.sum()
