"""Scores with their row influences, from which the formulas are built."""

from collections.abc import Callable

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_scale
from stackrun.core.task import FoldTargets, Targets

# The score, which is NaN if undefined, and a function that computes the influences, of shape (rows,).
Measurement = tuple[float, Callable[[], np.ndarray]]
EPSILON = float(np.finfo(float).eps)


def make_undefined(targets: Targets) -> Measurement:
    return np.nan, lambda: np.zeros(len(targets))


def measure_mean(losses: np.ndarray, targets: Targets) -> Measurement:
    weights = targets.row_weights
    total = weights.sum()
    if total == 0:
        return make_undefined(targets)
    mean = float(weights @ losses / total)
    return mean, lambda: weights * (losses - mean) / total


def measure_root_mean_square(errors: np.ndarray, targets: Targets) -> Measurement:
    scale = compute_scale(errors)
    mean, influence = measure_mean((errors / scale) ** 2, targets)
    return scale * mean**0.5, lambda: influence() / (2 * mean**0.5 or 1) * scale


def count_by_rank(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each row's rank among the distinct `scores`, and the positive and the negative weight at each rank."""
    _, ranks = np.unique(scores, return_inverse=True)
    return ranks, np.bincount(ranks, weights * is_positive), np.bincount(ranks, weights * ~is_positive)


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or 0 where `denominator` is not positive. Accepts complex values."""
    return numerator / np.where(denominator.real > 0, denominator, np.inf)


def average_over_folds(
    evaluate: Callable[[Targets, Predictions], Measurement], targets: FoldTargets, predictions: Predictions
) -> Measurement:
    """Average the fold scores by total row weight. Folds with a single class or an undefined score are excluded."""
    order = np.argsort(targets.split_indices.astype(np.uint16), kind="stable")  # uint16 gets a radix sort
    folds = []
    for positions in np.split(order, np.flatnonzero(np.diff(targets.split_indices[order])) + 1):
        fold_targets = targets[positions]
        if fold_targets.row_weights.any() and (not fold_targets.classes or np.ptp(fold_targets.values)):
            score, influence = evaluate(fold_targets, predictions[positions])
            if not np.isnan(score):
                folds.append((positions, fold_targets, score, influence))
    if not folds:
        return make_undefined(targets)
    sizes = np.array([fold_targets.row_weights.sum() for _, fold_targets, _, _ in folds])
    mean = float(np.average([score for _, _, score, _ in folds], weights=sizes))

    def compute_influences() -> np.ndarray:
        influences = np.zeros(len(targets))
        for fraction, (positions, fold_targets, score, influence) in zip(sizes / sizes.sum(), folds, strict=True):
            # A fold's influences sum to zero, so they omit its deviation from the mean. The deviation is assigned to
            # its rarest class, which causes most of it, and all of it if that class has one row.
            weights = fold_targets.row_weights * _mask_rarest_class(fold_targets)
            influences[positions] = fraction * (influence() + (score - mean) * weights / weights.sum())
        return influences

    return mean, compute_influences


def _mask_rarest_class(targets: Targets) -> np.ndarray | bool:
    if not targets.classes:
        return True
    codes, counts = np.unique(targets.values[targets.row_weights > 0], return_counts=True)
    return targets.values == codes[counts.argmin()]
