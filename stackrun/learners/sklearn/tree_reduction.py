"""Reduce scikit-learn's decision trees, and its ensembles of them.

scikit-learn exposes neither categorical splits nor the trees of histogram boosting, so private attributes are read.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor

from stackrun.core.tree_arrays import Trees, round_down
from stackrun.learners.adapter import get_class_key
from stackrun.model.fit import Model
from stackrun.model.form import Form
from stackrun.model.trees import TreeEnsemble, TreeMedian

_TREE_CLASSES = ("sklearn.DecisionTree", "sklearn.ExtraTree")
_NODE_DTYPES = {
    **dict.fromkeys(("children_left", "children_right", "feature"), "int32"),
    "threshold": "float64",
    "missing_go_to_left": "uint8",
}
_NUMERIC_SPLIT, _BITSET_SPLIT = 0, 1  # values of `split_kind`; any other split hashes the code


def _reduce_forest(model: Model) -> Form | str:
    """Reduce a decision tree, a forest, or a bagging ensemble of decision trees."""
    estimator, class_count = model.estimator, len(model.seen_classes)
    members = getattr(estimator, "estimators_", [estimator])
    if not hasattr(estimator, "criterion") and (obstacle := _check_members(estimator)):
        return obstacle
    # Of two classes, only the second is stored.
    values = [_get_node_values(member, class_count)[:, class_count == 2 :] for member in members]
    trees = _read_trees(members, values)
    if subsets := getattr(estimator, "estimators_features_", None):
        tree_indices = np.repeat(np.arange(len(members)), trees.split_counts)
        trees = replace(trees, columns=np.array(subsets)[tree_indices, trees.columns])
    if (is_categorical := getattr(estimator, "is_categorical_", None)) is not None:
        kinds = np.concatenate([member.tree_.split_kind[member.tree_.children_left > 0] for member in members])
        bitsets = np.concatenate([member.tree_._left_cat_bitset[member.tree_.children_left > 0] for member in members])
        splits = np.flatnonzero(kinds != _NUMERIC_SPLIT)
        categories = dict(zip(np.flatnonzero(is_categorical), estimator._categorical_encoder.categories_, strict=True))
        trees = _set_categories(trees, splits, categories, bitsets[splits], bool((kinds > _BITSET_SPLIT).any()))
    inverse_link = "binary_identity" if class_count == 2 else "identity"
    return TreeEnsemble(trees, np.zeros(trees.output_count), inverse_link, len(members))


def _reduce_adaboost(model: Model) -> Form | str:
    if obstacle := _check_members(model.estimator):
        return obstacle
    members, class_count = model.estimator.estimators_, len(model.seen_classes)
    weights = model.estimator.estimator_weights_[: len(members)]
    values = [_get_node_values(member, class_count) for member in members]
    if not class_count:
        trees = _read_trees(members, values, len(members))
        return TreeMedian(trees, np.zeros(len(members)), requires_finite_input=True, weights=weights)
    votes = [weight * np.eye(class_count)[part.argmax(axis=1)] for weight, part in zip(weights, values, strict=True)]
    divisor = float(model.estimator.estimator_weights_.sum()) * (class_count - 1) ** 2 / class_count
    return TreeEnsemble(
        _read_trees(members, votes), np.zeros(class_count), "softmax", divisor, requires_finite_input=True
    )


def _check_members(ensemble: Any) -> str | None:
    member = ensemble.estimators_[0]
    if get_class_key(member) not in _TREE_CLASSES:
        return f"{type(member).__name__} as the estimator of {type(ensemble).__name__}"
    if getattr(member, "is_categorical_", None) is not None:
        return f"categorical_features in the estimator of {type(ensemble).__name__}"
    return None


def _reduce_gradient_boosting(model: Model) -> Form | str:
    estimator, initial = model.estimator, model.estimator.init_
    is_prior = type(initial) is DummyClassifier and initial.strategy not in ("stratified", "uniform")
    if not (initial == "zero" or is_prior or type(initial) is DummyRegressor):
        return "an estimator as the init of gradient boosting"
    members = estimator.estimators_.ravel()
    values = [estimator.learning_rate * member.tree_.value[:, 0] for member in members]
    trees = _read_trees(members, values, estimator.estimators_.shape[1])
    intercept = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_)))[0]
    divisor = 0.5 if estimator.loss == "exponential" else 1.0
    return TreeEnsemble(trees, intercept, _get_inverse_link(model), divisor, requires_finite_input=True)


def _reduce_histogram_boosting(model: Model) -> Form | str:
    estimator = model.estimator
    if not isinstance(estimator.loss, str):
        return "a custom loss"
    predictors = [predictor for round_predictors in estimator._predictors for predictor in round_predictors]
    node_counts = np.array([len(predictor.nodes) for predictor in predictors])
    nodes = np.frombuffer(b"".join(predictor.nodes.tobytes() for predictor in predictors), predictors[0].nodes.dtype)
    fields = nodes["left"], nodes["right"], nodes["feature_idx"], nodes["num_threshold"], nodes["missing_go_to_left"]
    trees = Trees.from_nodes(node_counts, *fields, nodes["value"][:, None], estimator.n_trees_per_iteration_)
    if (is_categorical := estimator.is_categorical_) is not None:
        # Its preprocessor puts the categorical columns first.
        trees = replace(trees, columns=np.argsort(~is_categorical, kind="stable")[trees.columns])
        bitsets = [
            predictor.raw_left_cat_bitsets[predictor.nodes["bitset_idx"][predictor.nodes["is_categorical"] > 0]]
            for predictor in predictors
        ]
        values = estimator._preprocessor.named_transformers_["encoder"].categories_
        categories = dict(zip(np.flatnonzero(is_categorical), values, strict=True))
        splits = np.flatnonzero(is_categorical[trees.columns])
        trees = _set_categories(trees, splits, categories, np.concatenate(bitsets), is_hashed=False)
    intercept, inverse_link = estimator._baseline_prediction.ravel(), _get_inverse_link(model)
    return TreeEnsemble(
        trees, intercept, inverse_link, tie_direction=-1, splits_at_exact_values=True, is_histogram_booster=True
    )


def _get_inverse_link(model: Model) -> str:
    if model.class_count:
        return "softmax" if len(model.seen_classes) > 2 else "binary_sigmoid"
    return "exp" if model.estimator.loss in ("poisson", "gamma") else "identity"


def _get_node_values(member: Any, class_count: int) -> np.ndarray:
    """Return an array of shape (nodes, classes), or with one column of numbers."""
    values = member.tree_.value[:, 0]
    if values.shape[1] >= class_count:
        return values
    fractions = np.zeros((len(values), class_count))  # a bagged tree has seen only some of the classes
    fractions[:, member.classes_.astype(int)] = values
    return fractions


def _read_trees(members: Sequence[Any], values: list[np.ndarray], trees_per_round: int = 1) -> Trees:
    nodes = [member.tree_ for member in members]
    left, right, columns, thresholds, missing_goes_left = (
        np.concatenate([getattr(tree, name) for tree in nodes], dtype=dtype) for name, dtype in _NODE_DTYPES.items()
    )
    fields = left, right, columns, thresholds, missing_goes_left
    trees = Trees.from_nodes(np.array(list(map(len, values))), *fields, np.concatenate(values), trees_per_round)
    return replace(trees, thresholds=round_down(trees.thresholds, np.float32))


def _set_categories(
    trees: Trees, splits: np.ndarray, categories: dict[int, np.ndarray], bitsets: np.ndarray, is_hashed: bool
) -> Trees:
    """`categories` has the value of each code, by column. Any other value goes to the same side as a missing one."""
    categories = {column: values[~np.isnan(values)] for column, values in categories.items()}
    all_values = np.unique(np.concatenate(list(categories.values())))
    is_member, missing_goes_left = np.zeros((len(splits), len(all_values)), bool), trees.missing_goes_left[splits]
    for column, values in categories.items():
        rows = np.flatnonzero(trees.columns[splits] == column)
        for code, index in enumerate(np.searchsorted(all_values, values).tolist()):
            is_member[rows, index] = _test_code(code, bitsets, rows, is_hashed) != missing_goes_left[rows]
    return trees.with_categories(splits, all_values, is_member, ~missing_goes_left)


def _test_code(code: int, bitsets: np.ndarray, rows: np.ndarray, is_hashed: bool) -> np.ndarray:
    """Return 1 for each of the `rows` of `bitsets` that sends `code` left."""
    if not is_hashed:
        return bitsets[rows, code // 32 % bitsets.shape[1]] >> code % 32 & 1
    hashes = bitsets[rows, 0] ^ code  # the first word is the seed of the lowbias32 hash
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        hashes = (hashes ^ hashes >> shift) * np.uint32(multiplier)
    return hashes & 1


TREE_REDUCERS: dict[str, Callable[[Model], Form | str]] = {
    **dict.fromkeys((*_TREE_CLASSES, "sklearn.RandomForest", "sklearn.ExtraTrees", "sklearn.Bagging"), _reduce_forest),
    "sklearn.AdaBoost": _reduce_adaboost,
    "sklearn.GradientBoosting": _reduce_gradient_boosting,
    "sklearn.HistGradientBoosting": _reduce_histogram_boosting,
}
