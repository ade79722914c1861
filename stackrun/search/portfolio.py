"""The models that `auto` may try. Each is a preset with a feature set, and only the table and metric exclude any."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stackrun.config.registry import DERIVED_FEATURES, MODELS
from stackrun.config.specs import Config, ModelSpec, PreprocessSpec
from stackrun.core.scales import standardize
from stackrun.core.task import Task
from stackrun.features.recipe import Recipe
from stackrun.features.time_columns import find_coordinate_pairs, find_time_features, supports_trend
from stackrun.features.training import TrainingSet
from stackrun.learners.candidates import get_model_name
from stackrun.learners.sklearn.adapter import get_penalty_params
from stackrun.metrics.base import Metric

_KEY_FEATURES = [kind for kind in DERIVED_FEATURES if kind not in ("crosses", "differences")]
FEATURE_SETS: dict[str, dict[str, Any]] = {
    "plain": {},
    "pairs": {"pairs": True},
    "selected": {"select": 100},
    "means": {"derive": ["means"]},
    "derived": {"derive": _KEY_FEATURES},
    "crossed": {"derive": ["all"]},
    "arithmetic": {"derive": ["arithmetic"]},
    "generated": {"derive": ["generated"]},
    "combined": {"derive": ["all", "generated"]},
}
DERIVED_FEATURE_SETS = ("derived", "crossed")  # their gain depends on the table's texts and categories
LEARNED_PORTFOLIO_PATH = Path(__file__).with_name("portfolio.json")  # written by benchmarks/portfolio_selection.py
FIRST_BATCH_PRIORITY = 10  # of a forecast
MANY_CLASSES = 10  # boosters grow one tree per class, so from this count other models come first
_MAX_FOREST_CELLS = 1_500_000  # rows x (classes + 8), above which a fully grown forest takes gigabytes
_MAX_ROWS_BY_MODEL = {"knn_weighted": 30_000, "gaussian_process": 25_000, "svm_tight": 6_000}
_MANY_ROWS, _MANY_COLUMNS = 12_000, 500
_MANY_LEVELS, _MIN_KEY_GAIN = 20, 0.003


@dataclass(frozen=True)
class PortfolioEntry:
    model: str
    # The fraction of the blend's squared error that it usually removes; in a forecast, only a rank. 0 marks a fallback.
    priority: float
    features: str = "plain"  # a key of FEATURE_SETS
    keys: dict[str, Any] = field(default_factory=dict)  # further keys of its config entry
    penalty: float | None = None  # the strength of a linear model's L2 penalty
    cost_factor: float = 1.0  # its measured time over the registry's estimate
    trend: str = "auto"
    loss: str | None = None  # if set, it is tried only for a metric whose objective has this loss
    spec: ModelSpec = field(default_factory=lambda: ModelSpec.model_validate({}))  # set by select_entries


_LOG_TARGET = {"target_transform": "log"}
_L1 = {"params": {"objective": "l1"}}
_FALLBACKS = {  # the first that fits in the time limit is used
    "lightgbm_coarse_means": PortfolioEntry("lightgbm_coarse", 0, "means"),
    "lightgbm_coarse": PortfolioEntry("lightgbm_coarse", 0),
    "ridge": PortfolioEntry("ridge", 0),
}
# The next three portfolios are set by hand, for cases that the tables of the learned portfolio do not cover.
_ABSOLUTE_ERROR_PORTFOLIO = {
    "lightgbm_l1": PortfolioEntry("lightgbm_quick", 0.3, keys=_L1, loss="absolute_error"),
    "lightgbm_derived_l1": PortfolioEntry("lightgbm_wide", 0.05, "derived", _L1, loss="absolute_error"),
}
# With many rows, a booster can use each level of a key and each word.
_LONG_PORTFOLIO = {"lightgbm_derived": PortfolioEntry("lightgbm_wide", 0.02, "derived")}
# With very many columns, a booster's time to stop early is unpredictable. These run first, to calibrate the estimates.
_WIDE_PORTFOLIO = {
    "lightgbm_selected": PortfolioEntry("lightgbm_quick", 1, "selected"),
    "spline_linear_selected": PortfolioEntry("spline_linear", 0.6, "selected"),
    "lightgbm_coarse": PortfolioEntry("lightgbm_coarse", 0.4),
    "net_selected": PortfolioEntry("net", 0.2, "selected"),
    "extra_trees_selected": PortfolioEntry("extra_trees_full", 0.05, "selected"),
}
_NO_EARLY_STOPPING = {"early_stopping": False}
_SMALL_TREES = {"num_leaves": 6, "n_estimators": 400, "learning_rate": 0.1, "min_child_samples": 5}
_SMALL_LEAVES = {"num_leaves": 40, "n_estimators": 250, "max_bin": 400, "min_child_samples": 4}  # for single days
# Forward folds separate models poorly, so these are few, and differ in their assumptions about the future.
_FORECAST_PORTFOLIO = _FALLBACKS | {
    "lightgbm_steady": PortfolioEntry("lightgbm_steady", 12),
    "lightgbm_trend": PortfolioEntry("lightgbm_steady", 11, keys={"half_life": 0.4}, trend="linear"),
    "net": PortfolioEntry("net", 10, keys=_NO_EARLY_STOPPING),
    "lightgbm_recent": PortfolioEntry("lightgbm_steady", 4, keys={"half_life": 0.15}),
    "lightgbm_small_trees": PortfolioEntry("lightgbm_steady", 4, keys={"params": _SMALL_TREES}),
    "lightgbm_quick": PortfolioEntry("lightgbm_quick", 4),
    "lightgbm_small_leaves": PortfolioEntry("lightgbm_steady", 2, keys={"params": _SMALL_LEAVES}),
    "lightgbm_derived": PortfolioEntry("lightgbm_steady", 4, "derived"),
    "net_trend": PortfolioEntry("net", 4, keys=_NO_EARLY_STOPPING | {"half_life": 0.3}, trend="linear"),
    "spline_linear_recent": PortfolioEntry("spline_linear", 2, keys={"half_life": 0.2}),
    "extra_trees_full": PortfolioEntry(
        "extra_trees_full", 2, keys={"params": {"min_samples_leaf": 2, "n_estimators": 100}}
    ),
    "net_derived": PortfolioEntry("net", 2, "derived", _NO_EARLY_STOPPING),
    "lightgbm_l1": PortfolioEntry("lightgbm_steady", 12, keys=_L1, loss="absolute_error"),
}


def select_portfolio(auto_spec: ModelSpec, config: Config, task: Task, metric: Metric) -> dict[str, PortfolioEntry]:
    """Return the entries that suit `task` and `metric`, by name, each with its `spec` for this run."""
    if task.targets.times is not None:
        return select_entries(_FORECAST_PORTFOLIO, auto_spec, config, task, metric)
    learned = json.loads(LEARNED_PORTFOLIO_PATH.read_text("utf-8"))
    portfolio = (
        _FALLBACKS | _ABSOLUTE_ERROR_PORTFOLIO | {name: PortfolioEntry(**keys) for name, keys in learned.items()}
    )
    if len(task.targets) > _MANY_ROWS:
        portfolio |= _LONG_PORTFOLIO
    if sum(not feature.is_optional for feature in task.features) > _MANY_COLUMNS:
        portfolio |= _WIDE_PORTFOLIO
    return select_entries(portfolio, auto_spec, config, task, metric)


def select_entries(
    portfolio: Mapping[str, PortfolioEntry], auto_spec: ModelSpec, config: Config, task: Task, metric: Metric
) -> dict[str, PortfolioEntry]:
    """Return the entries of `portfolio` that apply, with a lower priority if little can be derived for them."""
    targets, row_count = task.targets, len(task.targets)
    preprocess = auto_spec.preprocess or config.preprocess
    if preprocess.encode == "frame":
        message = "auto needs its own preprocessing. Give `preprocess: frame` only to your own pipelines."
        raise auto_spec.make_error(message)
    features = [feature for feature in task.features if not feature.is_optional]
    is_forecast = targets.times is not None
    is_skewed = not targets.classes and not metric.objective.log_target and _is_skew_reduced_by_log(targets.values)
    has_pairs = sum(feature.kind == "number" for feature in features) > 1
    has_crosses = len({feature.column for feature in features if feature.kind != "text"}) > 1
    has_trend = is_forecast and not targets.classes and supports_trend(task)
    derivation_value = 0 if preprocess.encode == "none" else _estimate_derivation_value(task, config.seed)
    user_models = {get_model_name(spec): spec.model_dump(exclude={"name"}) for spec in config.base_models}
    user_names = {*user_models, *(spec.name or spec.strategy for spec in config.strategies or [])}
    selected = {}
    for name, entry in portfolio.items():
        is_derived = entry.features in DERIVED_FEATURE_SETS
        is_forest = MODELS[entry.model].style == "tree"
        spec = _make_model_spec(name, entry, preprocess, config, task, metric).copy_location(auto_spec)
        exclusions = [
            _LOG_TARGET.items() <= entry.keys.items() and not is_skewed,
            entry.loss not in (None, metric.objective.loss),
            entry.trend == "linear" and not has_trend,
            entry.features == "pairs" and not has_pairs,
            "derive" in FEATURE_SETS[entry.features] and preprocess.encode == "none",
            is_derived and not derivation_value,
            entry.features == "means" and derivation_value < 1,
            entry.features == "crossed" and not has_crosses,
            row_count > _MAX_ROWS_BY_MODEL.get(entry.model, row_count),
            entry.model == "knn_weighted" and (targets.weights is not None or row_count < 100),
            is_forest and row_count * (len(targets.classes) + 8) > _MAX_FOREST_CELLS,
            name in user_models and user_models[name] == spec.model_dump(exclude={"name"}),
        ]
        if not any(exclusions):
            spec.name = f"auto_{name}" if name in user_names else name
            is_discounted = is_derived and derivation_value < 1
            priority = min(entry.priority, 4) * derivation_value if is_discounted else entry.priority
            selected[spec.name] = replace(entry, spec=spec, priority=priority)
    return selected


def _make_model_spec(
    name: str, entry: PortfolioEntry, preprocess: PreprocessSpec, config: Config, task: Task, metric: Metric
) -> ModelSpec:
    overrides = {} if entry.model == "sparse_linear" else FEATURE_SETS[entry.features]
    overrides = overrides | ({} if entry.trend == "auto" else {"trend": entry.trend})
    keys: dict[str, Any] = {"model": entry.model, "name": name} | entry.keys
    keys |= _LOG_TARGET if metric.objective.log_target else {}
    if entry.penalty:
        keys["params"] = get_penalty_params(entry.penalty, not task.targets.classes)
    if overrides or preprocess is not config.preprocess:
        keys["preprocess"] = preprocess.model_dump(exclude_defaults=True) | overrides
    return ModelSpec.model_validate(keys)


def _estimate_derivation_value(task: Task, seed: int) -> float:
    """Return 1 for text or a predictive high-cardinality key, 0 if there is nothing to derive from, and else 0.3."""
    features = [feature for feature in task.features if not feature.is_optional or feature.is_derived_from]
    if any(feature.kind == "text" and feature.part != "words" for feature in features):
        return 1
    time_features, coordinate_pairs = tuple(find_time_features(task, features)), find_coordinate_pairs(task, features)
    values = task.targets.values if task.targets.classes else standardize(task.targets.values)
    recipe = Recipe(
        "native", tuple(features), seed=seed, time_features=time_features, coordinate_pairs=coordinate_pairs
    )
    keys = TrainingSet(recipe, task.rows.select(recipe.feature_ids), replace(task.targets, values=values)).keys.singles
    if any(key.level_count > _MANY_LEVELS and key.is_useful and key.gain > _MIN_KEY_GAIN for key in keys):
        return 1
    return 0.3 if len(keys) > 1 or time_features or any(key.level_count > _MANY_LEVELS for key in keys) else 0


def _is_skew_reduced_by_log(values: np.ndarray) -> bool:
    """For values that are tiny, or far from zero, log1p is nearly linear and does not reduce the skew."""
    from scipy.stats import skew  # slow to import, and few other runs need it

    if values.min() < 0 or (original_skew := skew(standardize(values))) <= 1:
        return False
    return bool(skew(standardize(np.log1p(values))) < 0.99 * original_skew)
