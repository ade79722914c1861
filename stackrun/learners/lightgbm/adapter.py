"""The adapter for lightgbm."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, ColumnParamKind, Params, Sample, describe_class, get_class_key
from stackrun.learners.boosters import build_alias_table, check_objective, merge_without_early_stopping
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.lightgbm.reduction import reduce_estimator
from stackrun.model.fit import Link, Model
from stackrun.model.form import Form

_ONE_VS_REST_OBJECTIVES = ("multiclassova", "multiclass_ova", "ova", "ovr")
_CLASS_OBJECTIVES = ("binary", "multiclass", "softmax", "cross_entropy", "xentropy", *_ONE_VS_REST_OBJECTIVES)
# These depend only on the residuals, and have no parameter in the target's units.
_RESIDUAL_OBJECTIVES = (
    *("regression", "regression_l2", "l2", "mean_squared_error", "mse", "l2_root", "root_mean_squared_error", "rmse"),
    *("regression_l1", "l1", "mean_absolute_error", "mae", "quantile"),
)
# Only these are known to give one estimate of the target on its original scale.
_REGRESSION_OBJECTIVES = (
    *_RESIDUAL_OBJECTIVES,
    *("huber", "fair", "poisson", "gamma", "tweedie", "mape", "mean_absolute_percentage_error"),
    *("cross_entropy", "xentropy"),
)
_PARAMS_IN_TARGET_UNITS = (
    *("reg_alpha", "min_split_gain", "max_delta_step"),
    *("reg_sqrt", "cegb_penalty_split", "early_stopping_min_delta"),
)
_ROW_SAMPLING_PARAMS = {"subsample", "pos_bagging_fraction", "neg_bagging_fraction"}


@cache
def list_alias_groups() -> list[list[str]]:
    """Return the names of each parameter. lightgbm's Python package has no public list, so a test guards this call."""
    from lightgbm.basic import _ConfigAliases

    return list(_ConfigAliases._get_all_param_aliases().values())


def _uses_goss(params: Params) -> bool:
    return "goss" in (params.get("boosting_type"), params.get("data_sample_strategy"))


class LightGBMAdapter(Adapter):
    library = "lightgbm"
    column_params: ClassVar[Mapping[str, ColumnParamKind]] = {
        "monotone_constraints": "monotone",
        "interaction_constraints": "groups",
        "categorical_feature": "categories",
        "forcedsplits_filename": "unsupported",
        "forcedbins_filename": "unsupported",
        "feature_contri": "per_column",
        "max_bin_by_feature": "per_column",
        "cegb_penalty_feature_lazy": "per_column",
        "cegb_penalty_feature_coupled": "per_column",
    }
    unsupported_params: ClassVar[Mapping[str, str]] = {
        "ignore_column": "lightgbm applies it only to files that it reads. Use preprocess.drop.",
        "label_column": "lightgbm applies it only to files that it reads. Use dataset.target.",
        "weight_column": "lightgbm applies it only to files that it reads. Use dataset.weight.",
        "group_column": "lightgbm applies it only to files that it reads. Use dataset.group.",
        **dict.fromkeys(("machines", "machine_list_filename"), "each fit runs on one machine."),
    }
    positive_class_params = ("scale_pos_weight", "pos_bagging_fraction", "neg_bagging_fraction")
    supports_early_stopping = True
    stopping_rounds_param = "early_stopping_round"
    device_param = "device_type"
    needs_integer_categories = True

    def get_aliases(self, estimator_class: type) -> dict[str, str]:
        return build_alias_table(list_alias_groups(), self.get_declared_params(estimator_class))

    def merge_preset(self, preset: Params, user_params: Params) -> Params:
        if _uses_goss(user_params):  # GOSS samples the rows itself, and rejects bagging
            preset = {key: value for key, value in preset.items() if key != "subsample"}
        if self.can_truncate_rounds(user_params):
            return preset | user_params
        return merge_without_early_stopping(preset, user_params)

    def get_overrides(self, estimator_class: type, params: Params) -> Params:
        overrides: Params = {"n_jobs": 1} | ({} if params.keys() & {"verbosity", "verbose"} else {"verbosity": -1})
        # By default, lightgbm selects a histogram layout by timing both. Row-wise is faster if all columns are used.
        if not params.keys() & {"force_row_wise", "force_col_wise"}:
            overrides["force_col_wise" if "colsample_bytree" in params else "force_row_wise"] = True
        if params.keys() & _ROW_SAMPLING_PARAMS and "subsample_freq" not in params and not _uses_goss(params):
            overrides["subsample_freq"] = 1  # without this, lightgbm ignores `subsample`
        return overrides

    def validate(self, estimator: Any) -> None:
        supported = _CLASS_OBJECTIVES if hasattr(estimator, "predict_proba") else _REGRESSION_OBJECTIVES
        check_objective("objective", estimator.get_params().get("objective"), supported, estimator)

    def validate_categorical_values(self, estimator: Any, values: np.ndarray, class_count: int) -> None:
        super().validate_categorical_values(estimator, values, class_count)
        # A single negative value remains a separate level, as the missing value.
        if (values < 0).sum() > 1 or (values >= np.iinfo(np.int32).max).any():
            raise ValueError("lightgbm merges negative values, and those above 2**31. List it in dataset.categories.")

    def get_target_rule(self, estimator: Any) -> TargetRule:
        params = estimator.get_params()
        if params.get("objective") not in (None, *_RESIDUAL_OBJECTIVES):
            return "units" if params.get("objective") in ("huber", "fair") else "none"
        if any(map(params.get, _PARAMS_IN_TARGET_UNITS)):
            return "units"
        # DART also drops the first tree, which contains the target's mean.
        return "free" if self.can_truncate_rounds(params) else "centred"

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        return {"categorical_feature": categorical_indices} if categorical_indices else {}

    def can_truncate_rounds(self, params: Params) -> bool:
        return params.get("boosting_type") != "dart"  # each round of DART rescales the earlier trees

    def fit_with_early_stopping(
        self, estimator: Any, train: Sample, options: Params, halves: Sequence[Sample], monitor: EarlyStoppingMonitor
    ) -> None:
        from lightgbm import EarlyStopException

        monitor.min_delta = float(estimator.get_params().get("early_stopping_min_delta") or 0)

        def report_losses(state: Any) -> None:
            results = state.evaluation_result_list
            if not results:
                raise ValueError("early stopping needs a metric, and params.metric is None")
            first_metrics = results[:: len(results) // 2]  # of several metrics, the first one decides
            losses = [-value if is_maximized else value for _, _, value, is_maximized, *_ in first_metrics]
            if monitor.should_stop(state.iteration + 1, losses):
                raise EarlyStopException(max(monitor.best_rounds) - 1, results)

        options = options | {
            "eval_X": tuple(half.matrix for half in halves),
            "eval_y": tuple(half.target for half in halves),
            "eval_sample_weight": [half.weights for half in halves],
        }
        estimator.fit(train.matrix, train.target, callbacks=[report_losses], **train.weight_options, **options)

    def get_predict_options(self, round_count: int | None = None) -> Params:
        return {} if round_count is None else {"num_iteration": round_count}

    def get_link(self, estimator: Any, class_count: int) -> Link:
        return "normalise" if estimator.get_params().get("objective") in _ONE_VS_REST_OBJECTIVES else "identity"

    def reduce(self, model: Model) -> Form | str:
        is_library_class = get_class_key(model.estimator) == "lightgbm.LGBM"
        return reduce_estimator(model) if is_library_class else describe_class(model.estimator)

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint:
        booster = estimator.booster_
        round_count = options.get("num_iteration") or booster.current_iteration()
        split_count = int(booster.feature_importance("split", round_count).sum())
        return Footprint.from_trees(round_count * booster.num_model_per_iteration(), split_count)
