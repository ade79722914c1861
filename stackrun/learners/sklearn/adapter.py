"""The adapter for scikit-learn, with a subclass for each family of estimators that differs from the rest."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn import (
    calibration,
    compose,
    decomposition,
    dummy,
    ensemble,
    gaussian_process,
    impute,
    linear_model,
    neighbors,
    svm,
)
from sklearn.pipeline import Pipeline

from stackrun.config.registry import Style
from stackrun.core.folds import make_inner_splits
from stackrun.core.footprint import Footprint
from stackrun.core.task import Targets
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import CHECKED_ROW_COUNT, Adapter, ColumnParamKind, Params, Sample, is_estimator
from stackrun.learners.sklearn.reduction import reduce_estimator
from stackrun.model.fit import Link, Model
from stackrun.model.form import Form

# The current values of defaults that scikit-learn warns will change.
_PINNED_DEFAULTS = {
    "LogisticRegressionCV": {"l1_ratios": (0.0,), "scoring": "accuracy", "use_legacy_attributes": False},
}
# Regressors by how they depend on the target's units. Any other gets the target unchanged.
_TARGET_RULES: dict[TargetRule, str] = {
    "standard": "MLPRegressor",
    "units": "Lasso ElasticNet HuberRegressor SGDRegressor BayesianRidge",
    "free": "Ridge RidgeCV LassoCV ElasticNetCV LinearRegression KNeighborsRegressor DecisionTreeRegressor "
    "ExtraTreeRegressor RandomForestRegressor ExtraTreesRegressor GradientBoostingRegressor AdaBoostRegressor "
    "BaggingRegressor HistGradientBoostingRegressor PLSRegression VotingRegressor Pipeline",
}
_AUTO_STOPPING_ROWS = 10_000  # above this, histogram gradient boosting stops early by default
_STORED_NEIGHBOR_CHECKS = 500
_NEIGHBOR_CLASSES = (neighbors.KNeighborsClassifier, neighbors.KNeighborsRegressor)
_SVM_CLASSES = (svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR)
_CLASSES_THAT_STORE_ROWS = (
    *(*_NEIGHBOR_CLASSES, *_SVM_CLASSES, neighbors.KNeighborsTransformer, impute.KNNImputer, decomposition.KernelPCA),
    *(gaussian_process.GaussianProcessClassifier, gaussian_process.GaussianProcessRegressor),
)


def get_penalty_params(penalty: float, is_regression: bool) -> Params:
    """Return the L2 parameter of Ridge or LogisticRegression, which before scikit-learn 1.10 takes its inverse."""
    has_alpha = is_regression or "alpha" in linear_model.LogisticRegression().get_params()
    return {"alpha": penalty} if has_alpha else {"C": 1 / penalty}


def _is_library_class(estimator_class: type) -> bool:
    """Return False for a user's subclass."""
    return estimator_class.__module__.startswith("sklearn.")


class SklearnAdapter(Adapter):
    library = "sklearn"
    column_params: ClassVar[Mapping[str, ColumnParamKind]] = {
        "monotonic_cst": "monotone",
        "interaction_cst": "groups",
        "categorical_features": "categories",
    }
    positional_params = ("categories", "metric_params", "transformers")

    def supports_class(self, estimator_class: type) -> bool:
        # Nearly every estimator inherits from scikit-learn's base classes, which have no `fit`.
        return any(_is_library_class(base) and hasattr(base, "fit") for base in estimator_class.__mro__)

    def get_overrides(self, estimator_class: type, params: Params) -> Params:
        declared = self.get_declared_params(estimator_class)
        defaults = _PINNED_DEFAULTS.get(estimator_class.__name__, {}).items()
        pinned = {key: value for key, value in defaults if declared.get(key) == params.get(key, "warn") == "warn"}
        if not _is_library_class(estimator_class):
            return pinned | super().get_overrides(estimator_class, params)
        return pinned | ({"n_jobs": None} if "n_jobs" in declared else {})  # one thread; some warn of any other value

    def validate(self, estimator: Any) -> None:
        # scikit-learn has no public way to validate parameters without a fit, so a test guards this call.
        if _is_library_class(type(estimator)) and hasattr(estimator, "_parameter_constraints"):
            estimator._validate_params()

    def validate_categorical_values(self, estimator: Any, values: np.ndarray, class_count: int) -> None:
        """The limits on levels, classes and criteria depend on the estimator, so it is fitted on `values` alone."""
        row_count = max(len(values), 20 * class_count, 100)
        matrix = np.resize(values, (row_count, 1))
        target = 1 + np.arange(row_count) % (class_count or row_count)
        overrides = {"n_estimators": 1, "max_iter": 1, "max_features": 1.0, "max_samples": None, "class_weight": None}
        params = {key: value for key, value in overrides.items() if key in estimator.get_params(deep=False)}
        if len(values) and _is_library_class(type(estimator)):
            with warnings.catch_warnings(action="ignore"):
                self.clone(estimator).set_params(categorical_features=[0], **params).fit(matrix, target)

    def get_categorical_style(self, params: Params) -> Style | None:
        return None if params.get("categorical_features") is None else "native"

    def uses_column_subsets(self, estimator: Any) -> bool:
        if not isinstance(estimator, ensemble.BaggingClassifier | ensemble.BaggingRegressor):
            return False
        uses_all_columns = isinstance(estimator.max_features, float) and estimator.max_features == 1
        return estimator.bootstrap_features or not uses_all_columns

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        if categorical_indices:
            estimator.set_params(categorical_features=categorical_indices)
        return {}

    def get_test_fit_params(self, estimator_class: type, params: Params) -> Params | None:
        """An integer may count rows or columns, and a mapping may hold an estimator or a value for each column."""
        if any(isinstance(value, dict | np.ndarray) for value in params.values()):
            return None
        params = {key: value for key, value in params.items() if not isinstance(value, int) or value in (0, 1)}
        return super().get_test_fit_params(estimator_class, params)

    def selects_columns_by_name(self, estimator: Any) -> bool:
        transformers = estimator.transformers if isinstance(estimator, compose.ColumnTransformer) else []
        selections = [columns if isinstance(columns, list | tuple) else [columns] for _, _, columns in transformers]
        return any(isinstance(key, str | compose.make_column_selector) for keys in selections for key in keys)

    def get_target_rule(self, estimator: Any) -> TargetRule:
        params = estimator.get_params(deep=False)
        has_log_link = {params.get("loss"), params.get("criterion")} & {"poisson", "gamma"}
        if has_log_link or params.get("fit_intercept") is False or not _is_library_class(type(estimator)):
            return "none"
        rules = [rule for rule, names in _TARGET_RULES.items() if type(estimator).__name__ in names.split()]
        rule = rules[0] if rules else "none"
        return "units" if rule == "free" and (params.get("ccp_alpha") or params.get("min_impurity_decrease")) else rule

    def find_random_holdout_param(self, estimator: Any) -> str | None:
        params = estimator.get_params(deep=False)
        key = "early_stopping" if "early_stopping" in params else "n_iter_no_change"
        return key if params.get("validation_fraction") and params.get(key) not in (None, False, "auto") else None

    def find_class_label_param(self, estimator: Any) -> str | None:
        return "constant" if isinstance(estimator, dummy.DummyClassifier) and estimator.constant is not None else None

    def has_probabilities(self, estimator: Any) -> bool:
        # AdaBoost's predict_proba is a softmax of votes, and that of modified_huber is a clipped margin.
        if isinstance(estimator, ensemble.AdaBoostClassifier) or getattr(estimator, "loss", "") == "modified_huber":
            return False
        return super().has_probabilities(estimator)

    def list_output_sources(self, estimator: Any) -> list[Any]:
        if isinstance(estimator, Pipeline):
            return [estimator[-1]]
        if isinstance(estimator, calibration.CalibratedClassifierCV | ensemble.StackingClassifier):
            return []  # these learn probabilities from their members' scores
        members = [value for key, value in estimator.get_params().items() if "__" not in key and is_estimator(value)]
        return [member for member in members if hasattr(member, "predict")]

    def reduce(self, model: Model) -> Form | str:
        return reduce_estimator(model)

    def choose_checked_rows(self, estimator: Any, form: Any, sample: Any) -> Any:
        """Far from the training rows, a radial kernel is zero, and naive Bayes loses its precision."""
        stored_rows = getattr(estimator, "support_vectors_", getattr(estimator, "theta_", ()))
        return stored_rows[:CHECKED_ROW_COUNT] if sample is None and np.size(stored_rows) else sample

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint | None:
        if tree := getattr(estimator, "tree_", None):
            if tree.max_n_classes <= 2:
                return Footprint.from_trees(1, tree.node_count // 2)
            class_counts = np.where(tree.impurity > 0, tree.n_node_samples.clip(max=tree.max_n_classes), 1)
            return Footprint.from_trees(1, tree.node_count // 2, float(class_counts[tree.children_left < 0].mean()))
        if row_count := getattr(estimator, "n_samples_fit_", 0):
            return Footprint.from_stored_rows(row_count, estimator.n_features_in_)
        return None

    def stores_training_rows(self, estimator: Any) -> bool:
        return isinstance(estimator, _CLASSES_THAT_STORE_ROWS)


class HistGradientBoostingAdapter(SklearnAdapter):
    accepts_validation_set = True

    def supports_class(self, estimator_class: type) -> bool:
        return issubclass(
            estimator_class, ensemble.HistGradientBoostingClassifier | ensemble.HistGradientBoostingRegressor
        )

    def split_validation_rows(self, estimator: Any, targets: Targets, seed: int) -> Sequence[np.ndarray] | None:
        setting = estimator.early_stopping
        stops_early = setting is True or (setting == "auto" and len(targets) > _AUTO_STOPPING_ROWS)
        if not (stops_early and targets.is_constrained):
            return None
        for train, validation in make_inner_splits(targets, 10, seed)[-1:]:
            if targets.classes:
                validation = validation[np.isin(targets.values[validation], targets.values[train])]
            if len(validation):
                return train, validation
        estimator.set_params(early_stopping=False)
        return None

    def fit(self, estimator: Any, train: Sample, options: Params, validation: Sample | None, threads: int) -> None:
        if validation:
            options = options | {"X_val": validation.matrix, "y_val": validation.target}
            options |= {} if validation.weights is None else {"sample_weight_val": validation.weights}
            estimator.set_params(early_stopping=True)
        if not isinstance(train.matrix, np.ndarray):  # a data frame is passed unchanged
            return super().fit(estimator, train, options, None, threads)
        # It cannot bin a column that is all NaN in its training rows. Too few values to fill a leaf can be dropped.
        is_present = ~np.isnan(train.matrix if train.weights is None else train.matrix[train.weights > 0])
        is_empty = is_present.sum(axis=0) < min(estimator.min_samples_leaf, 10)
        matrix = np.where(is_empty, 0, train.matrix) if is_empty.any() else train.matrix
        super().fit(estimator, Sample(matrix, train.target, train.weights), options, None, threads)

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint:
        # The trees are private, so each is assumed to have the maximum number of leaves.
        tree_count = estimator.n_iter_ * estimator.n_trees_per_iteration_
        leaf_count = min(estimator.max_leaf_nodes or 1024, 2 ** (estimator.max_depth or 10))
        return Footprint.from_trees(tree_count, tree_count * (leaf_count - 1))


class ForestAdapter(SklearnAdapter):
    uses_threads = True

    def supports_class(self, estimator_class: type) -> bool:
        forests = (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor)
        return estimator_class in (*forests, ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor)

    def fit(self, estimator: Any, train: Sample, options: Params, validation: Sample | None, threads: int) -> None:
        estimator.n_jobs = threads
        super().fit(estimator, train, options, validation, threads)
        estimator.n_jobs = None  # threads would sum the trees' predictions in a nondeterministic order

    def estimate_fitted_bytes(self, estimator: Any, row_count: int, class_count: int) -> int:
        return estimator.n_estimators * row_count * (64 + 8 * max(class_count, 1))


class NeighborsAdapter(SklearnAdapter):
    float64_tolerance = 1e-6  # scikit-learn's distance between equal rows can be 1e-7

    def supports_class(self, estimator_class: type) -> bool:
        return estimator_class in (neighbors.KNeighborsClassifier, neighbors.KNeighborsRegressor)

    def fit(self, estimator: Any, train: Sample, options: Params, validation: Sample | None, threads: int) -> None:
        if estimator.n_neighbors > (row_count := train.matrix.shape[0]):
            raise ValueError(f"n_neighbors is {estimator.n_neighbors}, but the fit has only {row_count} training rows")
        super().fit(estimator, train, options, validation, threads)

    def choose_checked_rows(self, estimator: Any, form: Any, sample: Any) -> Any:
        """The form averages over tied rows, whereas scikit-learn selects some of them.

        A new fit is scored as the form, so its ties are not compared. A stored fit must keep its predictions, so it is
        not reduced if equal rows have different targets, or if distinct rows are tied for any of many training rows.
        """
        if sample is None:
            rows = estimator._fit_X[:: max(estimator.n_samples_fit_ // _STORED_NEIGHBOR_CHECKS, 1)]
            has_conflicts = len(np.unique(np.c_[estimator._fit_X, estimator._y], axis=0)) > len(form.points)
            has_ties = replace(form, totals=np.ones((len(form.points), 1))).find_tied_rows(rows).any()
            return "nearest neighbors with tied training rows" if has_conflicts or has_ties else rows
        rows = 0.7 * sample + 0.3 * sample[::-1]  # scikit-learn's distances near zero are inaccurate
        return rows[~form.find_tied_rows(rows)]


class SVMAdapter(SklearnAdapter):
    drops_zero_weight_classes = True

    def supports_class(self, estimator_class: type) -> bool:
        return issubclass(estimator_class, _SVM_CLASSES)

    def get_target_rule(self, estimator: Any) -> TargetRule:
        return "standard" if type(estimator).__name__.startswith("SVR") else "units"

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        # One-vs-rest scores are only vote counts, whereas one-vs-one scores are margins.
        if hasattr(estimator, "decision_function_shape") and not getattr(estimator, "break_ties", False):
            estimator.decision_function_shape = "ovo"
        return {}

    def get_link(self, estimator: Any, class_count: int) -> Link:
        is_one_vs_one = getattr(estimator, "decision_function_shape", "") == "ovo"
        return "pairwise" if class_count > 2 and is_one_vs_one else "identity"

    def has_decision_rule(self, estimator: Any) -> bool:
        return True

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint:
        vector_count, column_count = estimator.support_vectors_.shape
        return Footprint.from_stored_rows(vector_count, column_count + estimator.dual_coef_.shape[0])


SKLEARN_ADAPTERS = (HistGradientBoostingAdapter(), ForestAdapter(), SVMAdapter(), NeighborsAdapter(), SklearnAdapter())
