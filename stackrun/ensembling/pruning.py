"""Remove the members of a pool that do not measurably reduce its loss."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stackrun.model.ensemble import Pool

# Maps member indices to their optimal weights and the pool's loss with only those members. It should make no pass
# over the rows, because it is called for many subsets.
Solver = Callable[[np.ndarray], tuple[np.ndarray, float]]

_MAX_TOTAL_INCREASE = 0.001  # relative increase in loss, from all removed members together
_ONE_STANDARD_ERROR = 4.0  # in units of the mean loss per row; it equals a weight of two standard errors


def prune_weights(solve: Solver, member_count: int, row_count: int) -> np.ndarray:
    """Return each member's weight after backward elimination.

    In ascending order of weight, remove a member if the loss increases by less than one standard error for
    `row_count` rows.
    """
    weights, loss = solve(np.arange(member_count))
    max_loss = loss + _MAX_TOTAL_INCREASE * abs(loss)
    for member in np.argsort(weights, kind="stable"):
        others = np.setdiff1d(np.flatnonzero(weights), member)
        if weights[member] and len(others):
            reduced_weights, reduced_loss = solve(others)
            if reduced_loss <= min(max_loss, loss + _ONE_STANDARD_ERROR * abs(loss) / row_count):
                weights, loss = _expand(reduced_weights, others, member_count), reduced_loss
    return weights


def refit_pruned_pool(weights: np.ndarray, fit: Callable[[np.ndarray], Pool]) -> Pool:
    """Call `fit` with the indices of the nonzero `weights`, and return its pool with zero weights for the others."""
    indices = np.flatnonzero(weights) if weights.any() else np.arange(1)
    pool = fit(indices)
    floors = None if pool.floors is None else _expand(pool.floors, indices, len(weights))
    if floors is not None:
        floors[floors == 0] = floors.max()
    return replace(pool, weights=_expand(pool.weights, indices, len(weights)), floors=floors)


def _expand(values: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    expanded = np.zeros(size)
    expanded[indices] = values
    return expanded
