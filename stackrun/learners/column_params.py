"""Parameters that refer to columns, such as monotone constraints.

Users refer to their columns by name or by index. The estimator gets an encoded matrix, in which a date is several
columns and a high-cardinality category is at the end. So these parameters are removed when the config is checked, and
are translated for each fit.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.config.names import find_name
from stackrun.config.specs import PreprocessSpec
from stackrun.core.task import Feature, Task
from stackrun.errors import InputError, format_count, format_list, suggest
from stackrun.features.output_columns import EncodedColumn
from stackrun.features.recipe import Recipe
from stackrun.learners.adapter import Adapter, ColumnParamKind, Params
from stackrun.learners.construction import nest_errors
from stackrun.user_code.importing import ErrorFactory

_LIBRARY_KEYWORDS = ("pairwise", "no_interactions", "from_dtype", "auto")  # values that refer to no column
_NEUTRAL_VALUES = {"monotone": 0, "per_column": 1}  # of the kinds that have a number for each column


@dataclass(frozen=True)
class ColumnParam:
    key: str
    kind: ColumnParamKind
    # For `monotone` and `per_column`, a number for each of the recipe's columns; for `groups`, tuples of indices into
    # those columns; otherwise such indices.
    value: tuple[Any, ...]


def find_column_param_keys(adapter: Adapter, params: Params) -> list[str]:
    """Return the keys of `params` whose values refer to columns."""
    values = {key: params[key] for key in adapter.column_params if params.get(key) is not None}
    return [key for key, value in values.items() if not (isinstance(value, str) and value in _LIBRARY_KEYWORDS)]


def pop_column_params(
    adapter: Adapter, params: Params, recipe: Recipe, preprocess: PreprocessSpec, task: Task, make_error: ErrorFactory
) -> tuple[ColumnParam, ...]:
    """Remove the parameters that refer to columns from `params`, and return them parsed."""
    parsed = []
    for key in find_column_param_keys(adapter, params):
        kind, make_key_error = adapter.column_params[key], nest_errors(make_error, key)
        if kind == "unsupported":  # column_checks.py decides whether it can be passed unchanged
            continue
        if recipe.steps:
            raise make_key_error(
                "this refers to columns, but preprocess.steps replaces them with new ones. Remove one of the two."
            )
        listed_columns = [column for name in preprocess.columns if (column := find_name(name, recipe.columns))]
        orders = [listed_columns, task.columns, list(task.counted_columns)]
        value = _parse_unambiguous_value(kind, params.pop(key), recipe.columns, orders, make_key_error)
        parsed.append(ColumnParam(key, kind, value))
    return tuple(parsed)


def _parse_unambiguous_value(
    kind: ColumnParamKind, value: Any, columns: list[str], other_orders: list[list[str]], make_error: ErrorFactory
) -> tuple[Any, ...]:
    """`other_orders` are the lists other than `columns` to which the user's indices may refer."""
    if kind in _NEUTRAL_VALUES and isinstance(value, list | tuple) and len(value) != len(columns):
        matches = [names for names in other_orders if len(names) == len(value)]
        if matches:
            value = {name: number for name, number in zip(matches[0], value, strict=True) if name in columns}
    parsed = _parse_value(kind, value, columns, make_error)
    for names in other_orders:
        try:
            alternative = _parse_value(kind, value, names, make_error)
        except InputError:
            continue
        if _map_to_names(kind, alternative, names) != _map_to_names(kind, parsed, columns):
            raise make_error(
                "the model does not get all of the file's columns in their order, so give names, not positions."
            )
    return parsed


def _map_to_names(kind: ColumnParamKind, value: tuple[Any, ...], columns: Sequence[str]) -> object:
    if kind in _NEUTRAL_VALUES:
        return {name: number for name, number in zip(columns, value, strict=True) if number != _NEUTRAL_VALUES[kind]}
    return [{columns[index] for index in group} for group in (value if kind == "groups" else [value])]


def _parse_value(kind: ColumnParamKind, value: Any, columns: list[str], make_error: ErrorFactory) -> tuple[Any, ...]:
    """Return `value` in the format of `ColumnParam.value`. An index in it refers to `columns`."""
    value = _parse_list_string(value) if isinstance(value, str) else value
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if kind in _NEUTRAL_VALUES:
        return _parse_per_column_values(kind, value, columns, make_error)
    if kind != "groups":
        return _find_column_indices(value, columns, make_error)
    if not isinstance(value, list | tuple) or not all(isinstance(group, list | tuple | set) for group in value):
        raise make_error(f"{value!r} should be a list of lists of columns.")
    return tuple(_find_column_indices(group, columns, make_error) for group in value)


def _parse_list_string(text: str) -> Any:
    """The libraries also accept a list as a string, such as "(1,0,-1)" and "[0,1],[2]"."""
    try:
        items = json.loads("[" + text.replace("(", "[").replace(")", "]") + "]")
    except ValueError:
        return [text]
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _find_column_index(column: Any, columns: list[str], make_error: ErrorFactory) -> int:
    if isinstance(column, str) and (name := find_name(column, columns)) is not None:
        return columns.index(name)
    if str(column).isdecimal() and int(column) < len(columns):
        return int(column)
    raise make_error(
        f"{column!r} is not one of the model's {format_count(len(columns), 'column')}. {suggest(column, columns)}"
    )


def _find_column_indices(value: Any, columns: list[str], make_error: ErrorFactory) -> tuple[int, ...]:
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    if items and all(isinstance(item, bool) for item in items):
        return tuple(np.flatnonzero(_parse_per_column_values("per_column", items, columns, make_error)).tolist())
    return tuple(sorted({_find_column_index(item, columns, make_error) for item in items}))


def _parse_per_column_values(
    kind: ColumnParamKind, value: Any, columns: list[str], make_error: ErrorFactory
) -> tuple[Any, ...]:
    if isinstance(value, dict):
        by_index = {_find_column_index(name, columns, make_error): number for name, number in value.items()}
        value = [by_index.get(index, _NEUTRAL_VALUES[kind]) for index in range(len(columns))]
    if not isinstance(value, list | tuple) or len(value) != len(columns):
        raise make_error(
            f"give one value for each of the columns {format_list(columns, 12)}, or a mapping from column names."
        )
    for number in value:
        if not isinstance(number, int | float) or (kind == "monotone" and number not in (-1, 0, 1)):
            raise make_error(f"{number!r} should be {'1, -1 or 0' if kind == 'monotone' else 'a number'}.")
    return tuple(map(int, value) if kind == "monotone" else value)


def apply_constraints(
    features: Sequence[Feature], params: Sequence[ColumnParam], make_error: ErrorFactory
) -> tuple[tuple[Feature, ...], tuple[Feature, ...]]:
    """Return the `features` that the model may use, and those of them from which no feature may be derived."""
    columns = list(dict.fromkeys(feature.column for feature in features))
    allowed, constrained = list(features), set()
    for param in params:
        if param.kind != "monotone":
            constrained |= set() if param.kind == "categories" else set(features)
            continue
        for column in (column for column, direction in zip(columns, param.value, strict=True) if direction):
            first, *calendar_features = (feature for feature in features if feature.column == column)
            if first.kind != "number":
                raise make_error(
                    f"{column!r} is a {first.kind} column, so it has no direction to constrain. "
                    "Write it as numbers, and list it in dataset.numbers.",
                    param.key,
                )
            # A date's month and weekday are cyclic, so only its day count is kept.
            allowed = [feature for feature in allowed if feature not in calendar_features]
            constrained.add(first)
    return tuple(allowed), tuple(feature for feature in allowed if feature in constrained)


def translate_column_param(param: ColumnParam, encoded: Sequence[EncodedColumn], columns: list[str]) -> list[Any]:
    """Return the value of `param` for the encoded matrix. A meta model's prediction columns are not in `columns`."""
    index_by_name = {name: index for index, name in enumerate(columns)}
    sources = [index_by_name.get(column.sources[0].column) for column in encoded]
    if param.kind == "monotone":
        pairs = zip(sources, encoded, strict=True)
        return [param.value[source] if source is not None and column.is_direct else 0 for source, column in pairs]
    if param.kind == "per_column":
        return [1 if source is None else param.value[source] for source in sources]
    if param.kind == "groups":
        groups = [[index for index, source in enumerate(sources) if source in (None, *group)] for group in param.value]
        return [group for group in groups if group]
    selected = [index for index, source in enumerate(sources) if source in param.value]
    return selected if param.kind == "ignored" else [index for index in selected if encoded[index].is_direct]
