"""Non-negative weights and an intercept. The weights need not sum to one, so they can undo the members' shrinkage."""

import numpy as np
from scipy.optimize import nnls
from sklearn.linear_model import LinearRegression

from stackrun.core.scales import compute_spread_scale
from stackrun.core.task import Targets
from stackrun.ensembling.pruning import Solver, refit_pruned_pool
from stackrun.ensembling.strategies import CombinerInput
from stackrun.model.ensemble import Pool

_MAX_UNPENALIZED_WEIGHT = 10


def fit_combiner(inputs: CombinerInput) -> Pool:
    def fit(indices: np.ndarray) -> Pool:
        return _fit_pool(np.hstack([inputs.members[index].values for index in indices]), inputs.targets)

    return refit_pruned_pool(inputs.compute_pruned_weights(create_solver(inputs)), fit)


def create_solver(inputs: CombinerInput) -> Solver:
    targets = inputs.targets
    matrix = np.column_stack([*(member.values for member in inputs.members), targets.values])
    matrix = matrix / compute_spread_scale(targets.values)
    matrix -= np.average(matrix, 0, targets.row_weights)
    r_factor = np.asarray(np.linalg.qr(matrix * np.sqrt(targets.row_weights)[:, None], "r"))

    def solve(indices: np.ndarray) -> tuple[np.ndarray, float]:
        weights, residual = nnls(r_factor[:, indices], r_factor[:, -1], maxiter=100 * len(indices))
        return weights, residual**2

    return solve


def _fit_pool(predictions: np.ndarray, targets: Targets) -> Pool:
    scale = compute_spread_scale(targets.values)
    regression = LinearRegression(positive=True).fit(predictions / scale, targets.values / scale, targets.weights)
    if regression.coef_.sum() <= _MAX_UNPENALIZED_WEIGHT:
        return Pool("mean", regression.coef_, float(regression.intercept_) * scale)
    weights, intercept = _fit_ridge(predictions / scale, targets.values / scale, targets.row_weights)
    return Pool("mean", weights, intercept * scale)


def _fit_ridge(predictions: np.ndarray, target: np.ndarray, row_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit with a small L2 penalty. Without it, nearly constant or canceling members get arbitrarily large weights."""
    member_means, target_mean = np.average(predictions, 0, row_weights), np.average(target, weights=row_weights)
    row_scales, member_count = np.sqrt(row_weights / row_weights.mean()), predictions.shape[1]
    weights, _ = nnls(
        np.vstack([row_scales[:, None] * (predictions - member_means), np.eye(member_count) / _MAX_UNPENALIZED_WEIGHT]),
        np.r_[row_scales * (target - target_mean), np.zeros(member_count)],
    )
    return weights, float(target_mean - member_means @ weights)
