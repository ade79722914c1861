"""Weights that sum to one, shrunk toward equal. An intercept or free weights would fit the level of past periods."""

import numpy as np

from stackrun.core.folds import assign_time_blocks
from stackrun.ensembling.pruning import Solver
from stackrun.ensembling.strategies import CombinerInput
from stackrun.ensembling.strategies.nnls import compute_weighted_errors, create_simplex_solver
from stackrun.model.ensemble import Pool

_SHRINKAGE = 0.15  # the L2 penalty, as a fraction of the best member's squared error
_PERIOD_COUNT, _RECENCY_POWER = 5, 1.5


def fit_combiner(inputs: CombinerInput) -> Pool:
    return Pool("mean", inputs.compute_pruned_weights(create_solver(inputs)))


def create_solver(inputs: CombinerInput) -> Solver:
    targets = inputs.targets
    periods = np.zeros(len(targets), int) if targets.times is None else assign_time_blocks(targets.times, _PERIOD_COUNT)
    gram = np.zeros((len(inputs.members),) * 2)
    for period in range(periods.max() + 1):
        positions = np.flatnonzero(periods == period)
        errors = compute_weighted_errors([member[positions] for member in inputs.members], targets[positions])
        # Normalized by the median error, so that a hard period has no extra weight. Later periods have more.
        gram += errors @ errors.T / (np.median((errors**2).sum(axis=1)) or 1) * (period + 1) ** _RECENCY_POWER
    penalty = _SHRINKAGE * gram.diagonal().min() if gram.any() else 1
    return create_simplex_solver(gram + penalty * np.eye(len(gram)))
