"""scikit-learn estimators that use the same engine as `stackrun fit`, and keep everything in memory."""

import time
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from stackrun.config.loading import parse_config
from stackrun.config.names import find_label
from stackrun.config.specs import Config
from stackrun.core.duplicates import infer_groups
from stackrun.core.machine import count_usable_cores
from stackrun.core.predictions import Predictions, to_durations
from stackrun.core.task import Dataset, Feature, Rows, Targets, Task, make_numeric_features
from stackrun.errors import InputError, StackrunError, suggest
from stackrun.evaluation.summary import summarize_outcome
from stackrun.evaluation.verdict import Comparison
from stackrun.execution.scheduler import Resources
from stackrun.search.plan import make_plan
from stackrun.user_code.importing import register_objects
from stackrun.workflow.embedding import add_embedding_columns, embed_rows
from stackrun.workflow.positive_class import assign_positive_class, check_positive_class
from stackrun.workflow.training import train

# These modules import polars, which arrays do not need, so the methods for data frames import them.
if TYPE_CHECKING:
    from stackrun.schema.definition import Schema
    from stackrun.schema.table import Table


class _BaseStack(BaseEstimator):
    """Fits base models on folds, combines them in each way, and predicts by the best result.

    Parameters
    ----------
    base_models : list, "auto" or None
        As in a config. An entry may also be an estimator, or a (name, estimator) pair.
        None is lightgbm, extra trees and a linear model.
    meta_model, strategies, folds, metric, costs, threshold, preprocess, refit, time_limit
        As in a config. `folds` may also be a scikit-learn splitter.
    positive : label or None
        With two classes, the one that `threshold`, f1 and average_precision refer to. None selects it as
        `stackrun fit` does without `dataset.positive`.
    use : str or None
        The result that predicts. None is the one with the best cross-validated score, and "recommended" is the
        cheapest to run that is as good.
    n_jobs : int or None
        None is every core, or one inside a parallel search.
    random_state : int, RandomState or None
        The config's seed.

    Attributes
    ----------
    report_ : dict
        The results and the verdict, as in report.json.
    best_ : str
        The name of the result that predicts.
    positive_ : label
        The positive class. It is set only for two classes.
    """

    def __init__(
        self,
        base_models: Any = None,
        *,
        meta_model: Any = None,
        strategies: Any = None,
        folds: Any = 5,
        metric: str | None = None,
        costs: Any = None,
        threshold: bool | float = True,
        positive: Any = None,
        preprocess: Any = "auto",
        refit: bool = False,
        time_limit: float | None = None,
        use: str | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.base_models = base_models
        self.meta_model = meta_model
        self.strategies = strategies
        self.folds = folds
        self.metric = metric
        self.costs = costs
        self.threshold = threshold
        self.positive = positive
        self.preprocess = preprocess
        self.refit = refit
        self.time_limit = time_limit
        self.use = use
        self.n_jobs = n_jobs
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit on `X`, an array or data frame of shape (n_samples, n_features). No split divides a group."""
        start_time, config = time.monotonic(), self._build_config()
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        rows, features = self._fit_input(X, config)
        order = _get_category_order(y)
        check_consistent_length(rows.values, y := column_or_1d(y, warn=True), groups)
        targets = self._encode_targets(y, order)
        if config.dataset.positive is not None:
            targets = replace(targets, positive=_find_positive_index(config.dataset.positive, targets))
        if sample_weight is not None:
            targets = replace(targets, weights=_check_sample_weight(sample_weight, len(rows)))
        if groups is not None:
            targets = replace(targets, groups=np.unique(groups, return_inverse=True)[1])
        targets = infer_groups(targets, config.folds, features, rows.get_cells)
        task = Task(rows, features, targets, column_types=self.schema_.column_types if self.schema_ else {})
        dataset, self.embeddings_ = add_embedding_columns(config, assign_positive_class(config, Dataset(task)))
        with register_objects(config.objects):
            plan = make_plan(config, dataset)
            check_positive_class(plan)
            embed_rows(dataset, self.embeddings_, count_usable_cores(self.n_jobs))
            outcome = train(plan, Resources(count_usable_cores(self.n_jobs)), start_time)
        for name, reason in outcome.scheduler.failures.items():
            raise StackrunError(f"{name} {reason}")
        for warning in outcome.warnings:
            warnings.warn(warning, stacklevel=2)
        comparison = Comparison(outcome)
        self.report_ = summarize_outcome(outcome, comparison, {})
        use = self.use or comparison.best.name
        aliases = {"best": self.report_["best"], "recommended": self.report_["recommended"]}
        self.best_ = use if use in outcome.results else aliases.get(use, use)
        if self.best_ not in outcome.results:
            raise InputError(f"use: there is no result {self.use!r}. {suggest(self.use, outcome.results)}")
        self.graph_ = outcome.load_graph(self.best_)
        if targets.kind == "binary":
            self.positive_ = self.classes_[self.order_[plan.targets.positive]]
        return self

    def _build_config(self) -> Config:
        linear = "logistic_regression" if is_classifier(self) else "ridge"
        models = ["lightgbm", "extra_trees", linear] if self.base_models is None else self.base_models
        seed = self.random_state
        shared = ("strategies", "folds", "metric", "costs", "threshold", "preprocess", "refit", "time_limit")
        return parse_config(
            {key: getattr(self, key) for key in shared}
            | {
                "dataset": {"positive": None if self.positive is None else str(self.positive)},
                "seed": seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31 - 1),
                "base_models": models,
                "meta_model": self.meta_model,
            }
        )

    def _encode_targets(self, y: np.ndarray, order: list[Any] | None) -> Targets:
        self.is_duration_ = y.dtype.kind == "m"
        y = y / np.timedelta64(1, "s") if self.is_duration_ else y
        return Targets(check_array(y, ensure_2d=False, dtype=float, input_name="y"))

    def _fit_input(self, X: Any, config: Config) -> tuple[Rows, tuple[Feature, ...]]:
        self.schema_: Schema | None = None
        if not hasattr(X, "columns"):
            rows = self._validate_array(X, reset=True)
            return rows, make_numeric_features(rows.values.shape[1])
        return self._fit_frame(X, config)

    def _fit_frame(self, X: Any, config: Config) -> tuple[Rows, tuple[Feature, ...]]:
        from stackrun.schema.column_inference import infer_columns
        from stackrun.schema.conventions import Conventions
        from stackrun.schema.definition import Schema
        from stackrun.schema.row_reader import RowReader

        table, conventions = self._validate_frame(X, reset=True), Conventions(config.dataset)
        columns, parsed_columns = infer_columns(config, table, {}, conventions, keep_all=True)
        self.schema_ = Schema(
            columns, "", [], {"decimal": conventions.decimal_mark, "day_first": conventions.day_first}
        )
        if not self.schema_.feature_columns:
            raise InputError("X has no column to learn from.")
        return RowReader(self.schema_, conventions).read(table, parsed_columns), self.schema_.features

    def _validate_array(self, X: Any, reset: bool) -> Rows:
        values = validate_data(self, X, reset=reset, dtype=np.float64, order="C", ensure_all_finite="allow-nan")
        return Rows.from_numbers(values)

    def _validate_frame(self, X: Any, reset: bool) -> Table:
        from stackrun.io.frames import convert_to_table

        validate_data(self, X, reset=reset, skip_check_array=True)
        if not hasattr(X, "columns") and self.schema_:
            X = dict(zip((column.name for column in self.schema_.columns), np.asarray(X).T, strict=True))
        return convert_to_table(X)

    def _predict(self, X: Any) -> Predictions:
        check_is_fitted(self, "graph_")
        cores = count_usable_cores(self.n_jobs)
        if self.schema_ is None:  # an array of numbers needs no parser
            return self.graph_.predict(self._validate_array(X, reset=False), cores)
        from stackrun.inference.predictor import TablePredictor

        predictor = TablePredictor(self.schema_, self.graph_, self.embeddings_, cores)
        return predictor.predict(self._validate_frame(X, reset=False))


def _check_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    sample_weight = np.full(row_count, sample_weight) if isinstance(sample_weight, int | float) else sample_weight
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight has the shape {weights.shape}, and there are {row_count} rows.")
    if not weights.any():
        raise InputError("Sample weights must contain at least one non-zero number.")
    return weights


def _find_positive_index(label: str, targets: Targets) -> int:
    if targets.kind != "binary":
        raise InputError(f"positive={label!r} needs a target with two classes. Remove this parameter.")
    if (index := find_label(label, targets.classes)) is None:
        raise InputError(f"positive: y has no class {label!r}. {suggest(label, targets.classes)}")
    return index


def _get_category_order(y: Any) -> list[Any] | None:
    """Return the categories of an ordered pandas categorical or of a polars enum, and otherwise None."""
    dtype: Any = getattr(y, "dtype", None)
    is_ordered = getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum"
    return list(dtype.categories) if is_ordered else None


class StackClassifier(ClassifierMixin, _BaseStack):
    __doc__ = _BaseStack.__doc__

    def _encode_targets(self, y: np.ndarray, order: list[Any] | None) -> Targets:
        check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, so there is nothing to learn.")
        # scikit-learn's metrics need classes_ sorted, so the categories' order is stored separately.
        self.order_ = (
            np.argsort([order.index(label) for label in self.classes_]) if order else np.arange(len(self.classes_))
        )
        return Targets(np.argsort(self.order_)[codes], tuple(map(str, self.classes_[self.order_])))

    def predict(self, X: Any) -> np.ndarray:
        codes = self._predict(X).labels
        return self.classes_[self.order_[codes]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`."""
        values = self._predict(X).values
        return values[:, np.argsort(self.order_)]


class StackRegressor(RegressorMixin, _BaseStack):
    __doc__ = _BaseStack.__doc__

    def predict(self, X: Any) -> np.ndarray:
        numbers = self._predict(X).values[:, 0]
        return to_durations(numbers) if self.is_duration_ else numbers
