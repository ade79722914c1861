"""Caruana's forward selection with replacement, on the run's metric."""

import math
from collections.abc import Sequence

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.ensembling.decisions import apply_cost_rule
from stackrun.ensembling.pruning import Solver
from stackrun.ensembling.strategies import CombinerInput, nnls
from stackrun.metrics.base import Metric
from stackrun.model.ensemble import Pool

_MAX_STEPS, _MAX_STEPS_WITHOUT_GAIN = 25, 6
_RELATIVE_TOLERANCE = 1e-7  # adding the same member again changes the score only by rounding
_MAX_ROWS = 20_000  # enough to estimate weights in steps of 1/25


def fit_combiner(inputs: CombinerInput) -> Pool:
    metric = inputs.metric
    weights = compute_greedy_weights(inputs.members, inputs.targets, metric)
    sample = _select_sample(inputs.targets)
    targets, members = inputs.targets[sample], [member[sample] for member in inputs.members]
    perfect_score = metric.compute_perfect_signed_score(targets)

    def rescale_weights(indices: np.ndarray) -> tuple[np.ndarray, float]:
        subset_weights = weights[indices] / weights[indices].sum()
        blend = Pool("mean", subset_weights).combine([members[index] for index in indices])
        return subset_weights, perfect_score - metric.compute_signed_score(targets, apply_cost_rule(blend, metric))

    return Pool("mean", inputs.compute_pruned_weights(rescale_weights) if np.isfinite(perfect_score) else weights)


def create_solver(inputs: CombinerInput) -> Solver:
    """Return a least-squares solver, because the metric would take a pass over the rows for each subset."""
    return nnls.create_solver(inputs)


def _select_sample(targets: Targets) -> slice:
    return slice(None, None, math.ceil(len(targets) / _MAX_ROWS))


def compute_greedy_weights(predictions: Sequence[Predictions], targets: Targets, metric: Metric) -> np.ndarray:
    sample = _select_sample(targets)
    targets, members = targets[sample], [member.values[sample] for member in predictions]
    if metric.uses_only_true_class:
        members = [values[np.arange(len(targets)), targets.values][:, None] for values in members]
        targets = Targets(np.zeros(len(targets), int), targets.classes, weights=targets.weights)
    total, counts = np.zeros_like(members[0]), np.zeros(len(members))
    best_score, best_counts = -np.inf, np.ones(len(members))
    for step in range(1, _MAX_STEPS + 1):
        blends = (Predictions((total + values) / step, predictions[0].kind) for values in members)
        scores = [metric.compute_signed_score(targets, apply_cost_rule(blend, metric)) for blend in blends]
        index = int(np.argmax(scores))
        total += members[index]
        counts[index] += 1
        if scores[index] > best_score and not math.isclose(scores[index], best_score, rel_tol=_RELATIVE_TOLERANCE):
            best_score, best_counts = scores[index], counts.copy()
        elif step - best_counts.sum() >= _MAX_STEPS_WITHOUT_GAIN:
            break
    return best_counts / best_counts.sum()
