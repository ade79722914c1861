"""The adapter for xgboost."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar

import numpy as np

from stackrun.config.registry import Style
from stackrun.core.footprint import Footprint
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, ColumnParamKind, Params, Sample, describe_class, get_class_key
from stackrun.learners.boosters import build_alias_table, check_objective, merge_without_early_stopping
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.xgboost.reduction import reduce_estimator
from stackrun.model.fit import Model
from stackrun.model.form import Form

_ALIASES = (
    ("learning_rate", "eta"),
    ("gamma", "min_split_loss"),
    ("reg_lambda", "lambda"),
    ("reg_alpha", "alpha"),
    ("random_state", "seed"),
    ("n_jobs", "nthread"),
)
# Only these are known to give class probabilities, or one estimate of the target on its original scale.
_CLASS_OBJECTIVES = (
    *("binary:logistic", "binary:logitraw", "binary:hinge"),
    *("reg:logistic", "multi:softprob", "multi:softmax"),
)
_REGRESSION_OBJECTIVES = (
    *("reg:squarederror", "reg:linear", "reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror"),
    *("reg:expectileerror", "reg:squaredlogerror", "reg:squaredlog1perror", "reg:gamma", "reg:tweedie"),
    *("count:poisson", "reg:logistic", "binary:logistic"),
)
# These depend only on the residuals, and have no parameter in the target's units.
_RESIDUAL_OBJECTIVES = (None, "reg:squarederror", "reg:absoluteerror", "reg:quantileerror", "reg:expectileerror")
_PARAMS_IN_TARGET_UNITS = ("reg_alpha", "gamma", "max_delta_step")


@cache
def list_native_params() -> list[str]:
    """Return the parameters of the installed xgboost, of which its scikit-learn classes declare only some.

    A booster's configuration lists the parameters of the components that it uses, so each component is configured once.
    """
    from xgboost import Booster
    from xgboost.core import XGBoostError

    # Some objectives cannot be configured without these.
    required_params = {"quantile": {"quantile_alpha": 0.5}, "expectile": {"expectile_alpha": 0.5}}
    required_params["multi"] = {"num_class": 3}
    components: list[Params] = [{"booster": "dart"}, {"booster": "gblinear", "updater": "coord_descent"}]
    components += [{"tree_method": "exact"}]
    for objective in (*_CLASS_OBJECTIVES, *_REGRESSION_OBJECTIVES):
        matches = [params for word, params in required_params.items() if word in objective]
        components.append({"objective": objective} | (matches[0] if matches else {}))
    names: set[str] = set()
    for component in components:
        # An older xgboost lacks some objectives, and a newer one warns that some components are deprecated.
        with suppress(XGBoostError), warnings.catch_warnings(action="ignore"):
            config = Booster(component | {"num_feature": 1, "nthread": 1}).save_config()
            names.update(_find_param_names(json.loads(config)))
    return sorted(names)


def _find_param_names(config: Any, section: str = "") -> Iterator[str]:
    """Sections named *_model_param hold the state of a fitted model, and the other *_param sections hold parameters."""
    if section.endswith("_param"):
        yield from () if section.endswith("_model_param") else config
    elif isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from _find_param_names(value, str(key))


@cache
def _is_maximized(metric: str) -> bool:
    """Return whether xgboost's early stopping maximizes `metric`."""
    from xgboost import Booster
    from xgboost.callback import EarlyStopping

    stopping = EarlyStopping(rounds=1)
    stopping.after_iteration(Booster(), 0, {"rows": {metric: [0.0]}})
    return bool(stopping.maximize)


class XGBoostAdapter(Adapter):
    library = "xgboost"
    column_params: ClassVar[Mapping[str, ColumnParamKind]] = {
        "monotone_constraints": "monotone",
        "interaction_constraints": "groups",
        "feature_weights": "per_column",
        "feature_types": "unsupported",
    }
    unsupported_params: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("num_target", "rng_state", "updater_seq"), "it is internal state that xgboost sets itself."
    )
    positive_class_params = ("scale_pos_weight", "base_score")
    supports_early_stopping = True
    stopping_rounds_param = "early_stopping_rounds"
    device_param = "device"
    computes_in_float32 = True

    def get_aliases(self, estimator_class: type) -> dict[str, str]:
        groups = [*([name] for name in list_native_params()), *_ALIASES]
        return build_alias_table(groups, self.get_declared_params(estimator_class))

    def merge_preset(self, preset: Params, user_params: Params) -> Params:
        can_truncate = self.can_truncate_rounds(user_params)
        params = preset | user_params if can_truncate else merge_without_early_stopping(preset, user_params)
        if user_params.get("booster") == "gblinear":  # the preset's other parameters apply only to trees
            kept_keys = (*user_params, "n_estimators", "learning_rate")
            return {key: value for key, value in params.items() if key in kept_keys}
        if user_params.get("tree_method") == "exact" and "colsample_bynode" not in user_params:  # unsupported there
            params.pop("colsample_bynode", None)
        return params

    def get_overrides(self, estimator_class: type, params: Params) -> Params:
        # For a classifier, this is the same fit, with probabilities as its output in place of their logits.
        is_raw = params.get("objective") == "binary:logitraw" and hasattr(estimator_class, "predict_proba")
        return {"n_jobs": 1} | ({"objective": "binary:logistic"} if is_raw else {})

    def validate(self, estimator: Any) -> None:
        params = estimator.get_params()
        supported = _CLASS_OBJECTIVES if hasattr(estimator, "predict_proba") else _REGRESSION_OBJECTIVES
        check_objective("objective", params.get("objective"), supported, estimator)
        if not str(class_count := params.get("num_class") or 0).isdecimal():  # xgboost would read -1 as 2**32 - 1
            raise ValueError(f"'num_class' must be the number of classes, not {class_count!r}.")
        for key in ("quantile_alpha", "expectile_alpha"):
            if np.size(params.get(key)) > 1:
                raise ValueError(f"a model predicts one number for each row, so give one {key!r} to each model.")

    def pop_stopping_rounds(self, params: Params, configured: int | None) -> int | None:
        from xgboost.callback import EarlyStopping

        callbacks = params.get("callbacks")
        if isinstance(callbacks, Sequence) and any(isinstance(callback, EarlyStopping) for callback in callbacks):
            raise ValueError("'callbacks' cannot contain EarlyStopping. Set early_stopping_rounds instead.")
        return super().pop_stopping_rounds(params, configured)

    def get_categorical_style(self, params: Params) -> Style | None:
        if params.get("booster") == "gblinear":
            return "scaled"
        return "tree" if params.get("tree_method") == "exact" or "grow_colmaker" in str(params.get("updater")) else None

    def get_target_rule(self, estimator: Any) -> TargetRule:
        params = estimator.get_params()
        if params.get("base_score") is not None:
            return "none"
        if params.get("objective") == "reg:pseudohubererror":
            return "units"
        if params.get("objective") not in _RESIDUAL_OBJECTIVES:
            return "none"
        return "units" if any(map(params.get, _PARAMS_IN_TARGET_UNITS)) else "free"

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        if categorical_indices:
            feature_types = np.where(np.isin(np.arange(column_count), categorical_indices), "c", "q").tolist()
            estimator.set_params(enable_categorical=True, feature_types=feature_types)
        return {}

    def format_column_param(self, kind: ColumnParamKind, value: list[Any]) -> Any:
        if kind == "groups":
            return json.dumps(value)  # a list would be interpreted as feature names
        return tuple(value) if kind == "monotone" else value

    def can_truncate_rounds(self, params: Params) -> bool:
        drops_trees = params.get("booster") == "dart" or params.get("rate_drop") or params.get("one_drop")
        return not drops_trees and params.get("booster") != "gblinear"

    def fit_with_early_stopping(
        self, estimator: Any, train: Sample, options: Params, halves: Sequence[Sample], monitor: EarlyStoppingMonitor
    ) -> None:
        from xgboost.callback import TrainingCallback

        class StoppingCallback(TrainingCallback):
            def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
                if not evals_log:
                    raise ValueError("early stopping needs a metric. Set eval_metric.")
                histories = [list(log.items())[-1] for log in evals_log.values()]  # the last metric decides
                losses = [-values[-1] if _is_maximized(name) else values[-1] for name, values in histories]
                return monitor.should_stop(epoch + 1, losses)

        options = options | {
            "eval_set": [(half.matrix, half.target) for half in halves],
            "sample_weight_eval_set": None if train.weights is None else [half.weights for half in halves],
        }
        user_callbacks = estimator.callbacks
        estimator.set_params(callbacks=[*(user_callbacks or ()), StoppingCallback()])
        estimator.fit(train.matrix, train.target, verbose=False, **train.weight_options, **options)
        estimator.callbacks = user_callbacks

    def get_predict_options(self, round_count: int | None = None) -> Params:
        return {} if round_count is None else {"iteration_range": (0, round_count)}

    def has_probabilities(self, estimator: Any) -> bool:
        return super().has_probabilities(estimator) and estimator.objective != "binary:hinge"

    def reduce(self, model: Model) -> Form | str:
        is_library_class = get_class_key(model.estimator) in ("xgboost.XGB", "xgboost.XGBRF")
        return reduce_estimator(model) if is_library_class else describe_class(model.estimator)

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint:
        if estimator.booster == "gblinear":
            return Footprint.from_weights(estimator.coef_.size)
        booster, class_count = estimator.get_booster(), getattr(estimator, "n_classes_", 0)
        round_count = options["iteration_range"][1] if options else booster.num_boosted_rounds()
        total_split_count = sum(booster.get_score(importance_type="weight").values())
        split_count = total_split_count * round_count / booster.num_boosted_rounds()
        tree_count = round_count * (class_count if class_count > 2 else 1) * (estimator.num_parallel_tree or 1)
        return Footprint.from_trees(tree_count, int(split_count))
