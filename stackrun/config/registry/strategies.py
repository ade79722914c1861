"""The strategy names that a config accepts."""

from dataclasses import dataclass
from typing import Literal

_CLASSIFICATION = ("binary", "multiclass")
_META_OPTIONS = ("meta_model", "stack_on", "passthrough")


@dataclass(frozen=True)
class StrategyEntry:
    module: str  # in stackrun.ensembling.strategies
    learns_from: Literal["nothing", "out_of_fold", "one_fold", "training_rows"]
    about: str
    options: tuple[str, ...] = ()
    tasks: tuple[str, ...] = (*_CLASSIFICATION, "regression")
    is_pool: bool = False  # its module defines `create_solver`, so it can be slimmed, or be a stack's `meta_model`
    default_pool_for: Literal["classification", "regression", "forecast"] | None = None
    evaluates_metric: bool = False  # at each step of its fit, which makes it slow
    is_for_ranking: bool = False  # it is a default strategy only under a ranking metric

    @property
    def is_cross_fitted(self) -> bool:
        return self.learns_from in ("out_of_fold", "one_fold")

    @property
    def uses_training_predictions(self) -> bool:
        return self.learns_from == "training_rows"


# fmt: off
STRATEGIES: dict[str, StrategyEntry] = {
    "cv_stacking": StrategyEntry("stacking", "out_of_fold", "a meta model on out-of-fold predictions", _META_OPTIONS),
    "naive_stacking": StrategyEntry(
        "stacking", "training_rows", "a meta model on predictions of the training rows", (*_META_OPTIONS, "meta_rows")),
    "blending": StrategyEntry("stacking", "one_fold", "a meta model on one held-out part", _META_OPTIONS),
    "hard_voting": StrategyEntry("hard_voting", "nothing", "the class with most votes", ("weights",), _CLASSIFICATION),
    "soft_voting": StrategyEntry("soft_voting", "nothing", "the mean prediction", ("weights",)),
    "rank_averaging": StrategyEntry(
        "rank_averaging", "out_of_fold", "the mean rank, for ROC AUC", ("weights",), ("binary",), is_for_ranking=True),
    "greedy": StrategyEntry(
        "greedy", "out_of_fold", "an average that adds the most helpful member at each step",
        is_pool=True, evaluates_metric=True),
    "nnls": StrategyEntry("nnls", "out_of_fold", "non-negative weights that sum to one", is_pool=True),
    "shrunk_weights": StrategyEntry(
        "shrunk_weights", "out_of_fold", "weights that sum to one and stay close to equal, for forecasts",
        is_pool=True, default_pool_for="forecast"),
    "log_pool": StrategyEntry(
        "log_pool", "out_of_fold", "non-negative weights on log-probabilities", tasks=_CLASSIFICATION,
        is_pool=True, default_pool_for="classification"),
    "linear_pool": StrategyEntry(
        "linear_pool", "out_of_fold", "non-negative weights and an intercept", tasks=("regression",),
        is_pool=True, default_pool_for="regression"),
}
# fmt: on

POOL_STRATEGIES = tuple(name for name, entry in STRATEGIES.items() if entry.is_pool)
