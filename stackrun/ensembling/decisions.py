"""Fit the rule that `model.ensemble.decide` applies, for a metric under which the most probable class is not best."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.metrics.base import Metric
from stackrun.metrics.cost import compute_bayes_rule, compute_regrets
from stackrun.model.ensemble import decide

_THRESHOLD_COUNT = 200
_SMOOTHING_WINDOW = 7  # neighboring thresholds that are averaged, because the best single one is mostly noise
_COARSE_THRESHOLD_COUNT, _FINE_THRESHOLD_COUNT = 15, 8  # at which a user's scorer is called
_MIN_Z_SCORE = 2.5  # the best of many rules often gains two standard errors by chance


def apply_cost_rule(predictions: Predictions, metric: Metric) -> Predictions:
    """Decide by `metric.costs`, if any, so that a search scores the decisions that the saved model would make."""
    return predictions if metric.costs is None else decide(predictions, compute_bayes_rule(metric.costs))


def fit_decision_rule(predictions: Predictions, targets: Targets, metric: Metric) -> np.ndarray:
    """Return class factors or a cost table.

    With `metric.costs`, the Bayes rule is optimal for calibrated probabilities. It is kept unless a tuned rule is
    significantly better.
    """
    if len(targets.classes) == 2:
        tuned_rule = _tune_threshold(predictions, targets, metric)
    else:
        rules = _generate_multiclass_rules(predictions, targets, metric)
        tuned_rule = max(rules, key=lambda rule: metric.compute_signed_score(targets, decide(predictions, rule)))
    if metric.costs is None:
        return tuned_rule
    bayes_rule = compute_bayes_rule(metric.costs)
    bayes_labels, tuned_labels = (decide(predictions, rule).labels for rule in (bayes_rule, tuned_rule))
    savings = (metric.costs.T[bayes_labels] - metric.costs.T[tuned_labels]) * targets.row_weights[:, None]
    return tuned_rule if _is_significant_gain(savings, predictions, targets) else bayes_rule


def _is_significant_gain(savings: np.ndarray, predictions: Predictions, targets: Targets) -> bool:
    """Test the total of `savings`, of shape (rows, true classes).

    A small sample may contain no rare, expensive error, so the variance is at least what `predictions` imply.
    """
    probabilities = predictions.values
    implied_variance = (probabilities * savings**2).sum() - ((probabilities * savings).sum(axis=1) ** 2).sum()
    gains = savings[np.arange(len(targets)), targets.values]
    gains = gains if targets.groups is None else np.bincount(targets.groups, gains)
    return bool(gains.sum() > _MIN_Z_SCORE * max(implied_variance, ((gains - gains.mean()) ** 2).sum()) ** 0.5)


def _generate_multiclass_rules(predictions: Predictions, targets: Targets, metric: Metric) -> Iterator[np.ndarray]:
    """Yield rules from a few families with very few parameters, which limits overfitting."""
    class_weights = np.bincount(targets.values, targets.row_weights, len(targets.classes)) + 1e-9
    if metric.costs is not None:  # corrections for overconfidence, underconfidence and a shifted class prior
        regrets = compute_regrets(metric.costs)
        magnitudes = np.abs(regrets) / (np.abs(regrets).max() or 1)
        prior_ratios = class_weights / (targets.row_weights @ predictions.values + 1e-9)
        for power, shift in product((1, 0.5, 0.75, 1.5, 2, 3), (0, 1, 2)):
            yield np.sign(regrets) * magnitudes**power * prior_ratios[:, None] ** shift
        return
    for power in np.linspace(0, 1.2, 13):  # how strongly frequent classes are discounted
        yield np.where(class_weights > 1e-6, class_weights**-power, 0)
    if metric.is_ordinal:  # the class nearest to the expected code, scaled away from the mean code
        codes = np.arange(len(class_weights))
        mean = codes @ class_weights / class_weights.sum()
        for scale in np.linspace(1, 2.4, 8):
            yield (mean + scale * (codes[:, None] - mean) - codes) ** 2


def _tune_threshold(predictions: Predictions, targets: Targets, metric: Metric) -> np.ndarray:
    """Return the class factors of the best threshold on the probability of the second class."""
    quantiles = np.unique(np.quantile(predictions.values[:, 1], np.linspace(0, 1, _THRESHOLD_COUNT), method="nearest"))
    if len(quantiles) == 1:
        return np.ones(2)
    thresholds = (quantiles[1:] + quantiles[:-1]) / 2
    scores = metric.score_confusion_matrices(_count_decisions(thresholds, predictions, targets), targets.positive)
    if scores is None:
        scores = _interpolate_scores(thresholds, predictions, targets, metric)
    perfect_score = metric.compute_perfect_signed_score(targets)
    if len(thresholds) > _THRESHOLD_COUNT // 2 and not np.isclose(scores.max(), perfect_score, rtol=1e-9, atol=0):
        window = np.hanning(_SMOOTHING_WINDOW + 2)
        scores = np.convolve(np.pad(scores, len(window) // 2, "edge"), window, "valid")
    threshold = thresholds[scores.argmax()]
    return np.array([threshold, 1 - threshold])


def _count_decisions(thresholds: np.ndarray, predictions: Predictions, targets: Targets) -> np.ndarray:
    """Return weighted confusion matrices of shape (thresholds, true, predicted), in one pass over the rows."""
    histogram = np.zeros((len(thresholds) + 1, 2))
    np.add.at(histogram, (np.searchsorted(thresholds, predictions.values[:, 1]), targets.values), targets.row_weights)
    below = histogram.cumsum(axis=0)[:-1]
    return np.stack([below, histogram.sum(axis=0) - below], axis=-1)


def _interpolate_scores(
    thresholds: np.ndarray, predictions: Predictions, targets: Targets, metric: Metric
) -> np.ndarray:
    """Return a signed score for each threshold, interpolated from a coarse grid and a fine grid around its best."""
    scores: dict[int, float] = {}
    low, high = 0, len(thresholds) - 1
    for count in (_COARSE_THRESHOLD_COUNT, _FINE_THRESHOLD_COUNT + 2):
        grid = np.unique(np.linspace(low, high, count).round().astype(int))
        for index in set(grid) - set(scores):
            rule = np.array([thresholds[index], 1 - thresholds[index]])
            scores[index] = metric.compute_signed_score(targets, decide(predictions, rule))
        best = int(np.argmax([scores[index] for index in grid]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    defined = sorted(index for index, score in scores.items() if np.isfinite(score))
    if not defined:
        return -np.abs(thresholds - 0.5)
    return np.interp(np.arange(len(thresholds)), defined, [scores[index] for index in defined])
