"""Reduce a lightgbm model, by reading the arrays of its model format."""

import re

import numpy as np

from stackrun.core.tree_arrays import Trees, tabulate_members
from stackrun.learners.lightgbm.form import LinearTreeBooster
from stackrun.model.fit import Model
from stackrun.model.form import Form
from stackrun.model.trees import TreeEnsemble

_ZERO_THRESHOLD = float(np.float32(1e-35))  # lightgbm treats any value up to this magnitude as zero
_CATEGORICAL_BIT, _DEFAULT_LEFT_BIT = 1, 2  # of a split's decision type, whose higher bits are the missing type
_MISSING_IS_ZERO = 1
_INVERSE_LINKS = {  # by objective; any other has the identity
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    **dict.fromkeys(("binary", "cross_entropy"), "sigmoid"),
    "multiclass": "softmax",
    "multiclassova": "one_vs_rest",
}


def reduce_estimator(model: Model) -> Form | str:
    if callable(model.estimator.objective):
        return "a custom objective"
    booster = model.estimator.booster_
    text = booster.model_to_string(num_iteration=model.predict_options.get("num_iteration"))
    header = text.partition("\n\n")[0].splitlines()
    objective, *options = next(line for line in header if line.startswith("objective=")).partition("=")[2].split()
    inverse_link = "signed_square" if "sqrt" in options else _INVERSE_LINKS.get(objective, "identity")
    inverse_link = "binary_sigmoid" if model.class_count and inverse_link == "sigmoid" else inverse_link
    trees_per_round = booster.num_model_per_iteration()
    divisor = 1 / next((float(option.partition(":")[2]) for option in options if option.startswith("sigmoid:")), 1)
    divisor *= text.count("\nTree=") // trees_per_round if "average_output" in header else 1
    if "\nis_linear=1" in text:
        return LinearTreeBooster(text, inverse_link, divisor)
    trees, zero_columns = _read_trees(text.partition("\nend of trees")[0], trees_per_round)
    form = TreeEnsemble(
        trees, np.zeros(trees_per_round), inverse_link, divisor, truncates_categories=True, is_histogram_booster=True
    )
    if len(zero_columns):
        form.missing_bounds = np.full((2, booster.num_feature()), np.nan)
        form.missing_bounds[:, zero_columns] = [[-_ZERO_THRESHOLD], [_ZERO_THRESHOLD]]
    return form


def _read_field(text: str, name: str, dtype: type = int) -> np.ndarray:
    """Return the values of the field `name` in all trees."""
    return np.fromstring(" ".join(filter(None, re.findall(f"\n{name}=(.*)", text))), dtype, sep=" ")


def _read_trees(text: str, trees_per_round: int) -> tuple[Trees, np.ndarray]:
    """Return the trees, and the columns in which zero counts as missing."""
    split_counts, columns = _read_field(text, "num_leaves") - 1, _read_field(text, "split_feature")
    thresholds, decision_types = _read_field(text, "threshold", float), _read_field(text, "decision_type")
    tree_indices = np.repeat(np.arange(len(split_counts)), split_counts)
    first_splits = (np.cumsum(split_counts) - split_counts)[tree_indices]
    children = np.array([_read_field(text, "left_child"), _read_field(text, "right_child")])  # a leaf is ~index
    children = first_splits + np.where(children < 0, len(columns) + tree_indices + ~children, children)
    is_categorical, missing_types = (decision_types & _CATEGORICAL_BIT) > 0, decision_types >> 2
    # Without a missing type, NaN counts as zero.
    missing_goes_left = np.where(missing_types, decision_types & _DEFAULT_LEFT_BIT, thresholds >= 0) * ~is_categorical
    thresholds[thresholds == -_ZERO_THRESHOLD] = np.nextafter(-_ZERO_THRESHOLD, -1)
    leaf_values = _read_field(text, "leaf_value", float)[:, None]
    trees = Trees(split_counts, children.T, columns, thresholds, missing_goes_left, leaf_values, trees_per_round)
    if len(splits := np.flatnonzero(is_categorical)):
        word_counts = np.diff(_read_field(text, "cat_boundaries"))  # they restart from 0 in each tree
        word_ends = np.cumsum(word_counts[word_counts > 0])
        words = _read_field(text, "cat_threshold").astype("<u4")
        positions = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
        set_indices = np.searchsorted(word_ends, positions // 32, side="right")
        members = positions - 32 * np.r_[0, word_ends][set_indices]
        trees = trees.with_categories(splits, *tabulate_members(set_indices, members, len(splits)), True)
    return trees, np.unique(columns[(missing_types == _MISSING_IS_ZERO) & ~is_categorical])
