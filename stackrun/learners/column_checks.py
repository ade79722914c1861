"""Reject column parameters that would not apply to the columns that the user means.

column_params.py translates the known parameters of the model itself. Any other parameter that depends on column
positions reaches its estimator unchanged, which is correct only if encoding preserves those positions.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from stackrun.config.names import find_name
from stackrun.config.specs import PreprocessSpec
from stackrun.core.task import Task
from stackrun.features.recipe import Recipe
from stackrun.learners.column_params import ColumnParam, find_column_param_keys
from stackrun.learners.construction import get_canonical_params, list_nested_estimators
from stackrun.learners.registry import get_adapter
from stackrun.user_code.importing import ErrorFactory

# A numpydoc parameter whose type, which may span several lines, has a dimension of n_features.
_PER_FEATURE_PARAM = re.compile(r"^ *(\w+) : [^\n]*shape[ =]*\([^)]*\bn_features\b", re.MULTILINE)


def check_untranslated_params(
    estimator: Any, recipe: Recipe, preprocess: PreprocessSpec, task: Task, make_error: ErrorFactory
) -> None:
    """Raise InputError if the estimator, a step, or an estimator nested in either would get the wrong columns."""
    has_user_positions = _has_user_positions(replace(recipe, steps=()), preprocess, task)
    roots = (estimator, *recipe.steps)
    components = [component for root in roots for component in (root, *list_nested_estimators(root))]
    uses_column_subsets = any(get_adapter(component).uses_column_subsets(component) for component in components)
    for component in components:
        adapter, name = get_adapter(component), type(component).__name__
        if adapter.selects_columns_by_name(component):
            raise make_error(f"its {name} selects columns by name or type. Add `preprocess: frame`.")
        params = get_canonical_params(component)
        column_keys = find_column_param_keys(adapter, params)
        for key in (*column_keys, *_find_positional_params(type(component), params)):
            is_scaled_category = adapter.column_params.get(key) == "categories" and recipe.effective_scaler != "none"
            if uses_column_subsets:
                problem = "gets a random subset of the columns. Remove max_features and bootstrap_features"
            elif not has_user_positions or (key in column_keys and recipe.steps):
                problem = (
                    "gets encoded columns, whose positions differ from yours. Use `preprocess: frame`, or list only "
                    "number columns, in the file's order, in preprocess.columns"
                )
            elif key in column_keys and adapter.column_params[key] != "unsupported" and _has_names(params[key], recipe):
                problem = "is inside another estimator and gets no column names. Use `preprocess: frame`, or positions"
            elif is_scaled_category and adapter.needs_integer_categories:
                problem = "gets scaled values, which are not category codes. Set preprocess.scaler to none"
            else:
                continue
            raise make_error(f"{key} cannot be matched to your columns, because {name} {problem}.", "params")


def check_categorical_columns(
    estimator: Any, column_params: Sequence[ColumnParam], recipe: Recipe, task: Task, make_error: ErrorFactory
) -> None:
    """Raise InputError if the estimator cannot treat a column that the user declares as categorical."""
    adapter, params = get_adapter(estimator), estimator.get_params(deep=False)
    for key in (key for key, kind in adapter.column_params.items() if kind == "categories"):
        columns = {recipe.columns[index] for param in column_params if param.key == key for index in param.value}
        if not columns and params.get(key) == adapter.get_declared_params(type(estimator)).get(key):
            continue
        features = [feature for feature in recipe.get_features("number") if feature.column in columns]
        # If it accepts the category column with the most levels, it accepts the others.
        features += sorted(recipe.get_native_categories(), key=lambda feature: feature.levels)[-1:]
        for feature in features:
            values = np.unique(task.rows.get_cells(feature))
            try:
                if feature.kind == "number" and adapter.needs_integer_categories and recipe.effective_scaler != "none":
                    raise ValueError(
                        "preprocess.scaler would make its values fractional. List it in dataset.categories."
                    )
                adapter.validate_categorical_values(estimator, values[~np.isnan(values)], len(task.targets.classes))
            except ValueError as error:
                raise make_error(f"{key} cannot apply to the column {feature.column!r}: {error}", key) from None


def _has_user_positions(recipe: Recipe, preprocess: PreprocessSpec, task: Task) -> bool:
    """Return whether each column of the encoded matrix has the index at which the user counts it."""
    listed_columns = [find_name(name, task.columns) for name in preprocess.columns]
    user_columns = listed_columns or list(task.counted_columns) or task.columns
    return recipe.preserves_columns and user_columns[: len(recipe.columns)] == recipe.columns


@cache
def _list_per_feature_params(estimator_class: type) -> tuple[str, ...]:
    """Return the parameters that the class documents as having one entry for each feature."""
    docstrings = "\n".join(base.__doc__ or "" for base in estimator_class.__mro__)
    return tuple(_PER_FEATURE_PARAM.findall(docstrings))


def _find_positional_params(estimator_class: type, params: dict[str, Any]) -> Iterator[str]:
    """Yield the per-column keys of `params` that are set to an array. A scalar applies to all columns equally."""
    for key in (*_list_per_feature_params(estimator_class), *get_adapter(estimator_class).positional_params):
        value = params.get(key)
        entries = value.values() if isinstance(value, dict) else [value]
        if any(isinstance(entry, list | tuple | np.ndarray) for entry in entries):
            yield key


def _has_names(value: Any, recipe: Recipe) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(_has_names(entry, recipe) for entry in value)
    return isinstance(value, str) and not value.isdecimal() and find_name(value, recipe.columns) is not None
