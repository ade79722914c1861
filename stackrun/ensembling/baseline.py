"""The baseline: the constant prediction with the best score under the run's metric."""

import numpy as np

from stackrun.core.predictions import Predictions, get_prediction_kind, make_perfect_values
from stackrun.core.task import Targets
from stackrun.metrics.base import Metric
from stackrun.model.ensemble import Ensemble

_GRID_SIZE, _REFINEMENT_COUNT = 9, 4
_MAX_ROWS = 20_000  # enough to estimate one number


def get_baseline_name(metric: Metric, targets: Targets) -> str:
    if not metric.is_mean_optimal:
        return "best_constant"
    return "majority_class" if targets.classes else "mean_target"


def fit_baseline(metric: Metric, targets: Targets) -> Ensemble:
    """Fit the baseline. Under a label metric it predicts the class frequencies, and a rule selects the best label."""
    name = get_baseline_name(metric, targets)
    weights = targets.row_weights if targets.row_weights.any() else np.ones(len(targets))
    weights = weights / weights.sum()
    mean = weights @ make_perfect_values(targets)
    constant = metric.solve_best_constant(targets, weights)
    if constant is None:
        constant = mean if metric.is_mean_optimal else _search_best_constant(metric, targets, mean)
    if metric.needs != "labels":
        return Ensemble(name, constant=constant)
    if constant.argmax() == mean.argmax():
        return Ensemble(name, constant=mean)
    return Ensemble(name, constant=mean, decision_costs=np.tile(1 - constant, (len(constant), 1)))


def _search_best_constant(metric: Metric, targets: Targets, mean: np.ndarray) -> np.ndarray:
    """Return one row of probabilities, or one number. It is `mean` unless another constant scores better."""
    class_count = len(targets.classes)

    def score(constant: np.ndarray, subset: Targets = targets) -> float:
        values = np.broadcast_to(constant, (len(subset), len(constant)))
        labels = np.full(len(subset), constant.argmax())
        return metric.compute_signed_score(subset, Predictions(values, get_prediction_kind(subset.classes), labels))

    if metric.needs == "labels" or class_count > 2:
        return max([mean, *np.eye(class_count)], key=score)
    sample = targets[np.random.default_rng(0).permutation(len(targets))[:_MAX_ROWS]]

    def to_constant(level: float) -> np.ndarray:
        return np.array([1 - level, level]) if class_count else np.quantile(sample.values, [level])

    grid = np.linspace(0, 1, _GRID_SIZE)
    for _ in range(_REFINEMENT_COUNT):  # a grid search, because a scorer can be piecewise constant
        best_index = int(np.argmax([score(to_constant(level), sample) for level in grid]))
        best_level = grid[best_index]
        grid = np.linspace(grid[max(best_index - 1, 0)], grid[min(best_index + 1, _GRID_SIZE - 1)], _GRID_SIZE)
    return max([mean, to_constant(best_level)], key=score)
