"""The adapter for CatBoost."""

import copy
import json
import sys
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import get_tags

from stackrun.core.footprint import Footprint
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, ColumnParamKind, Params, Sample, describe_class, get_class_key
from stackrun.learners.boosters import build_alias_table, check_objective
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.model.fit import Link, Model
from stackrun.model.form import Form

_ALIASES = (
    ("iterations", "n_estimators", "num_boost_round", "num_trees"),
    ("learning_rate", "eta"),
    ("border_count", "max_bin"),
    ("depth", "max_depth"),
    ("rsm", "colsample_bylevel"),
    ("random_seed", "random_state"),
    ("l2_leaf_reg", "reg_lambda"),
    ("early_stopping_rounds", "od_wait"),
    ("custom_metric", "custom_loss"),
    ("max_leaves", "num_leaves"),
    ("min_data_in_leaf", "min_child_samples"),
    ("loss_function", "objective"),
)
_RESIDUAL_LOSSES = ("RMSE", "MAE", "Quantile")  # these have no parameter in the target's units
# Only these are known to give class probabilities, or one estimate of the target on its original scale.
_CLASS_LOSSES = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
_REGRESSION_LOSSES = (*_RESIDUAL_LOSSES, "Expectile", "Huber", "LogCosh", "Lq", "MAPE", "Poisson", "Tweedie")
_DEFAULT_ITERATIONS = 1000
_DEFAULT_OD_WAIT = 20
_EARLY_STOPPING_LEARNING_RATE = 0.08


def _is_builtin_metric(metric: object) -> bool:
    from catboost.metrics import BuiltinMetric

    return isinstance(metric, str | BuiltinMetric)


def _concatenate_samples(samples: Sequence[Sample]) -> Sample:
    import pandas as pd  # a dependency of CatBoost

    matrices = [sample.matrix for sample in samples]
    weights = [sample.weights for sample in samples if sample.weights is not None]
    return Sample(
        pd.concat(matrices) if isinstance(matrices[0], pd.DataFrame) else np.concatenate(matrices),
        np.concatenate([sample.target for sample in samples]),
        np.concatenate(weights) if weights else None,
    )


def _compute_losses(estimator: Any, pool: Any) -> np.ndarray:
    """Return the evaluation metric on `pool` after each round, negated if higher values are better."""
    # Unlike eval_metrics, a calculator creates no directory in the working directory.
    with TemporaryDirectory() as directory:
        metrics = [estimator.get_all_params()["eval_metric"]]
        calculator = estimator.create_metric_calcer(metrics, thread_count=1, tmp_dir=directory)
        calculator.add(pool)
        metric = calculator.metric_descriptions()[0]
        values = np.array(calculator.eval_metrics().get_result(metric))
    return -values if metric.is_max_optimal() else values


def _find_last_round(monitor: EarlyStoppingMonitor, losses: np.ndarray) -> int | None:
    """Report the rows of `losses` to `monitor`. Return the round at which it stops, or None if it needs more."""
    return next((number for number, row in enumerate(losses.tolist(), 1) if monitor.should_stop(number, row)), None)


def _record_category_values(estimator: Any, train: Sample) -> None:
    """CatBoost stores only hashes of the category values, and the ONNX converter needs the values."""
    has_codes = next(iter(getattr(train.matrix, "columns", ())), None) == 0  # a user's frame has named columns
    if has_codes and (columns := estimator.get_cat_feature_indices()):
        values = {int(value) for column in columns for value in train.matrix[column].unique()}
        estimator.get_metadata()["category_values"] = json.dumps(sorted(values))


class CatBoostAdapter(Adapter):
    library = "catboost"
    column_params: ClassVar[Mapping[str, ColumnParamKind]] = {
        "monotone_constraints": "monotone",
        "cat_features": "categories",
        "ignored_features": "ignored",
        "text_features": "unsupported",
        "embedding_features": "unsupported",
        "per_float_feature_quantization": "unsupported",
        "per_feature_ctr": "unsupported",
        "fixed_binary_splits": "unsupported",
        "input_borders": "unsupported",
        "feature_weights": "per_column",
        "first_feature_use_penalties": "per_column",
        "per_object_feature_penalties": "per_column",
    }
    unsupported_params: ClassVar[Mapping[str, str]] = {
        "class_names": "CatBoost gets class indices, not labels. Use dataset.positive or dataset.order.",
        "target_border": "it would redefine the classes. Derive the target column instead.",
    }
    supports_early_stopping = True
    stopping_rounds_param = "early_stopping_rounds"
    device_param = "task_type"
    rounds_param = "iterations"
    starts_threads = True
    needs_integer_categories = True
    needs_integer_dtype = True

    def get_aliases(self, estimator_class: type) -> dict[str, str]:
        return build_alias_table(_ALIASES, self.get_declared_params(estimator_class))

    def get_overrides(self, estimator_class: type, params: Params) -> Params:
        has_logging_param = params.keys() & {"silent", "logging_level", "verbose"}
        return {"thread_count": 1, "allow_writing_files": False} | ({} if has_logging_param else {"verbose": False})

    def validate(self, estimator: Any) -> None:
        from catboost import CatBoostError

        try:
            get_tags(estimator)  # which makes CatBoost check the parameters that exclude each other
        except CatBoostError as error:
            raise ValueError(str(error)) from None
        loss = estimator.get_params().get("loss_function")
        if _is_builtin_metric(loss):
            supported = _CLASS_LOSSES if hasattr(estimator, "predict_proba") else _REGRESSION_LOSSES
            check_objective("loss_function", str(loss).partition(":")[0], supported, estimator)

    def pop_stopping_rounds(self, params: Params, configured: int | None) -> int | None:
        if params.get("eval_fraction"):  # CatBoost holds out its own validation rows, and applies these parameters
            if configured:
                raise ValueError("'eval_fraction' and early_stopping both select validation rows. Keep one of them.")
            return configured
        detector, use_best_model = params.pop("od_type", None), params.pop("use_best_model", None)
        if params.pop("od_pval", None):
            raise ValueError("'od_pval' needs eval_fraction. Without it, set early_stopping_rounds instead.")
        if detector not in (None, "Iter"):
            raise ValueError(f"'od_type' {detector!r} needs eval_fraction. Without it, only 'Iter' is supported.")
        round_count = super().pop_stopping_rounds(params, configured)
        if round_count is None and detector:
            round_count = _DEFAULT_OD_WAIT
        elif round_count is None and use_best_model:  # train to the last round, and keep the best
            iterations = params.get("iterations")
            round_count = iterations if isinstance(iterations, int) else _DEFAULT_ITERATIONS
        if use_best_model is not None and bool(use_best_model) != bool(round_count) and round_count is not None:
            state = "on, and keeps the best round" if round_count else "off"
            raise ValueError(
                f"'use_best_model' is {use_best_model}, but early stopping is {state}. Remove one of them."
            )
        if round_count and not _is_builtin_metric(params.get("eval_metric") or ""):
            raise ValueError("with early stopping, 'eval_metric' must be one of CatBoost's own metrics.")
        return round_count

    def clone(self, estimator: Any) -> Any:
        return copy.deepcopy(estimator)  # scikit-learn's clone refuses it if a parameter is a list

    def get_max_native_levels(self, row_count: int) -> int:
        return sys.maxsize  # CatBoost encodes high-cardinality categories itself

    def get_target_rule(self, estimator: Any) -> TargetRule:
        loss = str(estimator.get_params().get("loss_function", "RMSE")).partition(":")[0]
        return "units" if loss == "Huber" else "free" if loss in _RESIDUAL_LOSSES else "none"

    def find_random_holdout_param(self, estimator: Any) -> str | None:
        return "eval_fraction" if estimator.get_params().get("eval_fraction") else None

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        return {"cat_features": categorical_indices} if categorical_indices else {}

    def fit(self, estimator: Any, train: Sample, options: Params, validation: Sample | None, threads: int) -> None:
        super().fit(estimator, train, options, validation, threads)
        _record_category_values(estimator, train)

    def can_truncate_rounds(self, params: Params) -> bool:
        # These shrink the earlier trees at each round, as a monotone constraint does by default.
        shrinks = params.get("model_shrink_rate", params.get("monotone_constraints") is not None)
        return not (shrinks or params.get("posterior_sampling") or params.get("langevin"))

    def _set_learning_rate(self, estimator: Any) -> None:
        """Pin the rate, as its default depends on the round count, which differs between the folds and the refit."""
        estimator.set_params(learning_rate=estimator.get_params().get("learning_rate", _EARLY_STOPPING_LEARNING_RATE))

    def limit_rounds(self, estimator: Any, round_count: int | None, stopping_rounds: int) -> None:
        self._set_learning_rate(estimator)
        super().limit_rounds(estimator, round_count, stopping_rounds)

    def fit_with_early_stopping(
        self, estimator: Any, train: Sample, options: Params, halves: Sequence[Sample], monitor: EarlyStoppingMonitor
    ) -> None:
        """Fit with CatBoost's own detector, and then replay each half's losses through `monitor`.

        On a GPU, CatBoost accepts no callback and only one validation set. So the detector gets both halves as one
        set, and decides only how many trees exist. If `monitor` needs more of them, the fit is repeated with a longer
        wait, so that neither half limits the round that the other half selects.
        """
        from catboost import Pool

        params = estimator.get_params()
        self._set_learning_rate(estimator)
        estimator.set_params(use_best_model=False)
        monitor.min_rounds = params.get("best_model_min_trees") or 1
        pools = [Pool(half.matrix, half.target, weight=half.weights, **options) for half in halves]
        union = _concatenate_samples(halves)
        eval_set = Pool(union.matrix, union.target, weight=union.weights, **options)
        options = options | train.weight_options | {"eval_set": eval_set}
        wait = 2 * monitor.stopping_rounds + monitor.min_rounds
        while True:
            estimator.fit(train.matrix, train.target, early_stopping_rounds=wait, metric_period=1, **options)
            losses = np.column_stack([_compute_losses(estimator, pool) for pool in pools])
            last_round = _find_last_round(copy.deepcopy(monitor), losses)
            if last_round or len(losses) >= params.get("iterations", _DEFAULT_ITERATIONS) or len(losses) <= wait:
                break
            wait *= 4
        _find_last_round(monitor, losses)
        if last_round:
            estimator.shrink(last_round)
        _record_category_values(estimator, train)

    def get_predict_options(self, round_count: int | None = None) -> Params:
        return {"thread_count": 1, "ntree_end": round_count or 0}

    def get_link(self, estimator: Any, class_count: int) -> Link:
        return "normalise" if estimator.get_params().get("loss_function") == "MultiClassOneVsAll" else "identity"

    def has_probabilities(self, estimator: Any) -> bool:
        is_focal = str(estimator.get_params().get("loss_function")).startswith("Focal")
        return super().has_probabilities(estimator) and not is_focal

    def reduce(self, model: Model) -> Form | str:
        from stackrun.learners.catboost.reduction import reduce_estimator  # which imports CatBoost

        is_library_class = get_class_key(model.estimator) == "catboost.CatBoost"
        return reduce_estimator(model) if is_library_class else describe_class(model.estimator)

    def count_columns(self, estimator: Any) -> int:
        return len(estimator.feature_names_)  # `n_features_in_` is 0 after unpickling

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint:
        leaf_counts = estimator.get_tree_leaf_counts()[: options.get("ntree_end") or None]
        output_count = len(estimator.classes_) if len(estimator.classes_) > 2 else 1
        return Footprint.from_trees(len(leaf_counts), int(leaf_counts.sum()) - len(leaf_counts), output_count)
