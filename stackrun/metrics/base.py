"""The interface of a metric.

A row's influence is the first-order change in the score when the row is counted once more. Intervals and the
selection-bias correction are sums of influences, so they take one pass where a bootstrap would take hundreds.
scikit-learn computes no influences, so the formulas are implemented here and tested against its values.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from stackrun.config.registry.metrics import METRICS, POOLED
from stackrun.core.predictions import Predictions, get_prediction_kind, make_perfect_values
from stackrun.core.task import FoldTargets, Targets
from stackrun.errors import Notice
from stackrun.metrics.measurements import Measurement, average_over_folds, safe_divide

if TYPE_CHECKING:
    from stackrun.config.specs import Config

CLASSIFICATION, REGRESSION = ("binary", "multiclass"), ("regression",)


@dataclass(frozen=True)
class Objective:
    """How to train a model for a metric, independently of the library."""

    loss: str | None = None  # None if no training loss corresponds to the metric
    log_target: bool = False  # the loss applies to log1p(target)

    @property
    def is_default(self) -> bool:
        """Whether models and pools already minimize it."""
        return self in (SQUARED_ERROR, LOG_LOSS)


SQUARED_ERROR, LOG_LOSS = Objective("squared_error"), Objective("log_loss")


class Metric:
    """A subclass sets `name`, `tasks` and `needs`, implements `evaluate`, and overrides the defaults that differ.

    A metric with parameters takes them in `__init__`, names their `config_keys`, reads them in `from_config` and
    sets `parameter_digest`. Any attribute that depends on them can be set on the instance.
    """

    name: str
    tasks: tuple[str, ...] = ()
    needs: Literal["labels", "ranking", "probabilities", "numbers"]  # the prediction that it scores
    config_keys: tuple[str, ...] = ()
    parameter_digest = ""

    # When the rows of all folds may be scored as one set. A metric that compares rows with each other would count a
    # difference between the folds' models, or between their periods, as skill.
    pooling: Literal["always", "without_time", "never"] = "always"
    score_range = (-math.inf, math.inf)
    # "proportion" gives a Wilson interval. "log" applies to the distance from the best end of `score_range`.
    interval_scale: Literal["linear", "log", "proportion"] = "linear"
    max_block_count: int | None = None  # of an interval estimate, where each block costs one evaluation
    unit: Literal["target", "log_target"] | None = None  # of the score

    objective = Objective()
    floor: float | None = None  # the minimum target; smaller predictions are clipped to it
    is_mean_optimal = True  # the mean target, or the class frequencies, are the best constant prediction
    needs_permutation_baseline = False  # random predictions can score better than a constant
    uses_only_true_class = False  # the probabilities of the other classes do not affect the score

    needs_decision_rule = False  # the most probable class is not the best decision
    is_ordinal = False  # the score may depend on the distance between the predicted and the true class
    uses_positive_class = False  # the binary score changes if the other class is positive
    costs: np.ndarray | None = None  # shape (true, predicted), if the score is a sum of one cost per row

    @classmethod
    def from_config(cls, config: Config, targets: Targets) -> Self:
        return cls()

    @classmethod
    def supports(cls, targets: Targets) -> bool:
        return targets.kind in cls.tasks and (cls.floor is None or targets.values.min() >= cls.floor)

    def check_targets(self, targets: Targets) -> list[Notice]:
        """Return warnings if ranking by this metric is misleading for the training `targets`."""
        return []

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        """Apply the formula to one set of rows."""
        raise NotImplementedError

    def evaluate_within_folds(self, targets: FoldTargets, predictions: Predictions) -> Measurement:
        return average_over_folds(self.evaluate, targets, predictions)

    def solve_best_constant(self, targets: Targets, weights: np.ndarray) -> np.ndarray | None:
        """Return the baseline's prediction, if it has a closed form other than the mean. `weights` sum to 1."""
        return None

    def score_confusion_matrices(self, counts: np.ndarray, positive: int) -> np.ndarray | None:
        """Return the signed scores of binary `counts` of shape (..., true, predicted), or None if unsupported."""
        if self.costs is None:
            return None
        return -safe_divide((counts * self.costs).sum((-2, -1)), counts.sum((-2, -1)))

    @cached_property
    def greater_is_better(self) -> bool:
        return METRICS[self.name].greater_is_better

    @property
    def sign(self) -> int:
        return 1 if self.greater_is_better else -1

    def is_pooled(self, targets: Targets) -> bool:
        """Return whether `targets` are scored as one set, rather than fold by fold."""
        if not isinstance(targets, FoldTargets) or self.pooling == "always":
            return True
        return self.pooling == "without_time" and targets.times is None

    def get_fingerprint(self, targets: Targets) -> str:
        """Return a string that must be equal for two scores of this name to be comparable."""
        return f"{POOLED if self.is_pooled(targets) else 'within folds'} {self.parameter_digest}".strip()

    def measure(self, targets: Targets, predictions: Predictions) -> Measurement:
        if isinstance(targets, FoldTargets) and not self.is_pooled(targets):
            return self.evaluate_within_folds(targets, predictions)
        return self.evaluate(targets, predictions)

    def __call__(self, targets: Targets, predictions: Predictions) -> float:
        return self.measure(targets, predictions)[0]

    def compute_signed_score(self, targets: Targets, predictions: Predictions) -> float:
        """Return the score times `sign`, so that greater is better. An undefined score gives -inf."""
        score = self(targets, predictions)
        return -np.inf if np.isnan(score) else self.sign * score

    def compute_perfect_signed_score(self, targets: Targets) -> float:
        perfect = Predictions(make_perfect_values(targets), get_prediction_kind(targets.classes))
        return self.compute_signed_score(targets, perfect)
