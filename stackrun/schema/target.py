"""Parse the target column, and infer whether the task is classification or regression."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stackrun import limits
from stackrun.config.names import find_label, normalize_name, parse_finite_float
from stackrun.config.registry import METRICS
from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, Notice, format_list
from stackrun.metrics import get_metric_class
from stackrun.schema.cells import MISSING_MARKERS, NULL_MARKERS, FactorizedColumn, cast_flags_to_numbers, sort_labels
from stackrun.schema.conventions import Conventions, ParsedColumn, reject_unparsed_values
from stackrun.schema.dates import ParsedDates
from stackrun.schema.definition import Column, LabelType, Schema
from stackrun.schema.long_codes import are_long_codes
from stackrun.schema.mixed_numbers import MAX_CLASS_COUNT, are_formatted_numbers, parse_mixed_numbers
from stackrun.schema.numbers import ParsedNumbers, is_zero_padded
from stackrun.schema.percentages import check_percent_signs
from stackrun.schema.quantities import parse_declared_numbers, parse_quantities
from stackrun.schema.roles import describe_notation, parse_column
from stackrun.schema.table import Table

_MAX_AMBIGUOUS_COUNT = 20  # with more distinct integers, regression is chosen without a warning
_CLASSIFICATION_OVERRIDE = "set dataset.task: classification"


@dataclass(frozen=True)
class Target:
    values: np.ndarray  # numbers, or indices into `labels`; NaN is missing
    labels: list[str]  # empty for regression
    notices: list[Notice]
    label_type: LabelType = "float"
    notation: Column | None = None  # the unit, decimal mark and percent signs of a regression target
    is_ordered: bool = False  # the user specified the order of `labels`

    def describe_column(self, column: Column) -> Column:
        """Return the schema's `column` for the target, with the notation that applies to new data."""
        return replace(self.notation, reason=column.reason) if self.notation else column


def read_target(
    table: Table, name: str, conventions: Conventions, metric: str | None, stored: Schema | None = None
) -> Target:
    """Parse the training target `name`. `stored` is the schema of a run whose training data is being read again."""
    spec, column, target_column = conventions.spec, table.get_column(name), Column(name, "target")
    table.reject_nested_columns([name])
    if spec.order and spec.task == "regression":
        raise spec.make_error(
            "only classes can have an order, and dataset.task is regression. Remove one of them.", "order"
        )
    task, notices = str(spec.task), list[Notice]()
    if task == "auto" and (spec.order or target_column.is_among(spec.categories)):
        task = "classification"
    elif task == "auto" and target_column.is_among(spec.numbers):
        task = "regression"
    elif task == "auto" and name in table.categories and not _is_regression_metric(metric):
        task = "classification"
    parsed = (parse_declared_numbers if task == "regression" else parse_column)(column, spec.missing)
    if task == "auto":
        task, notices = _infer_task(table, name, parsed, conventions, metric)
    if task == "regression":
        assert isinstance(parsed, ParsedNumbers)
        values = conventions.resolve_values(parsed, table, name, trained=stored.target_column if stored else None)
        if not stored:
            target_column = describe_notation(target_column, parsed, values, table, conventions)
        return Target(values, [], notices, "duration" if column.dtype == pl.Duration else "float", target_column)
    is_numeric = isinstance(parsed, ParsedNumbers) and not parsed.unit
    target = _read_labels(table, name, conventions, is_numeric)
    label_type = _infer_label_type(table, column, target.labels)
    target = replace(target, notices=notices + target.notices, label_type=label_type)
    if order := spec.order or table.categories.get(name):
        return _reorder_labels(target, order, spec)
    if get_metric_class(metric).is_ordinal and len(target.labels) > 2 and not is_numeric:
        text = (
            f"{metric} depends on the order of the classes. None is given, so alphabetical order is used: "
            f"{format_list(target.labels)}. List them from lowest to highest in dataset.order."
        )
        target.notices.append(Notice("guessed_order", text))
    return target


def _is_regression_metric(metric: str | None) -> bool:
    return "regression" in get_metric_class(metric).tasks


def _infer_task(
    table: Table, name: str, parsed: ParsedColumn, conventions: Conventions, metric: str | None
) -> tuple[str, list[Notice]]:
    spec, column = conventions.spec, table.get_column(name)
    if isinstance(parsed, ParsedDates):
        if column.n_unique() <= _MAX_AMBIGUOUS_COUNT:
            return "classification", []
        raise spec.make_error(
            f"the target {name!r} holds dates. Predict a number instead, such as the days from another date. "
            f"If each date really is a class, {_CLASSIFICATION_OVERRIDE}.",
            "target",
        )
    if isinstance(parsed, FactorizedColumn):
        return "classification", _check_numeric_labels(table, name, parsed, spec)
    is_code = not parsed.unit and (is_zero_padded(column) or are_long_codes(column, parsed))
    if is_code and not _is_regression_metric(metric):
        text = (
            f"The target {name!r} holds zero-padded or long integer codes, and is taken as classification. "
            "To change that, set dataset.task: regression."
        )
        return "classification", [Notice("guessed_task", text)]
    reject_unparsed_values(table, {name: parsed}, _CLASSIFICATION_OVERRIDE)
    numbers = conventions.resolve_values(parsed, table, name)
    if column.dtype == pl.Duration:
        return "regression", []
    return _infer_numeric_task(name, numbers, parsed, spec, metric)


def _check_numeric_labels(table: Table, name: str, cells: FactorizedColumn, spec: DatasetSpec) -> list[Notice]:
    """Reject labels that are probably amounts, and return a warning for labels that may be."""
    if are_formatted_numbers(cells):
        row, cell = cells.find_first_cell((cells.values != "").to_numpy())
        raise InputError(
            f"{table.format_location(row, name)}: the target has {len(cells.values):,} distinct values such as "
            f"{cell!r:.60}, which are not numbers in one unit. Correct them for regression, or "
            f"{_CLASSIFICATION_OVERRIDE}."
        )
    mixed = parse_mixed_numbers(table.get_column(name), cells, spec.missing)
    if not (mixed and mixed.is_ambiguous):
        return []
    text = (
        f"The target {name!r} is taken as classification, because it holds {mixed.format_unparsed()} beside numbers. "
        "For regression, correct such cells or list them in dataset.missing, and set dataset.task: regression."
    )
    return [Notice("likely_numbers", text)]


def _infer_numeric_task(
    name: str, numbers: np.ndarray, parsed: ParsedNumbers, spec: DatasetSpec, metric: str | None
) -> tuple[str, list[Notice]]:
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if len(distinct) <= 2:
        return "classification", []
    # Above 2**53, every float is an integer. Like integers, quantities such as "3 stars" may be classes.
    if parsed.has_currency or not (parsed.unit or ((distinct % 1 == 0).all() and np.abs(distinct).max() < 2**53)):
        return "regression", []
    task = "classification" if len(distinct) <= MAX_CLASS_COUNT else "regression"
    if spec.builtin:
        return task, []
    if metric in METRICS:
        task = "regression" if _is_regression_metric(metric) else "classification"
    other_task = "regression" if task == "classification" else "classification"
    text = (
        f"The target {name!r} has {len(distinct)} distinct {'values' if parsed.unit else 'integers'}, and is "
        f"taken as {task}. To change that, set dataset.task: {other_task}."
    )
    return task, [Notice("guessed_task", text)] if len(distinct) <= _MAX_AMBIGUOUS_COUNT else []


def _infer_label_type(table: Table, column: pl.Series, labels: list[str]) -> LabelType:
    """Return the type of `column`. For a text file or a sheet, return the type that pandas and polars would infer."""
    if column.dtype == pl.String and table.has_declared_types:
        return "text"
    if sorted(map(str.lower, labels)) == ["false", "true"]:
        return "boolean"
    is_float = column.dtype.is_float() and not table.sheet
    if not is_float and all(
        re.fullmatch(r"0|-?[1-9][0-9]{0,18}", label) and abs(int(label)) < 2**63 for label in labels
    ):
        return "integer"
    is_float |= all(re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", label) and len(label) < 17 for label in labels)
    return "float" if is_float and len(set(map(float, labels))) == len(labels) else "text"


def _reorder_labels(target: Target, order: Sequence[str], spec: DatasetSpec) -> Target:
    ranks = [find_label(label, order) for label in target.labels]
    if absent := [repr(label) for label, rank in zip(target.labels, ranks, strict=True) if rank is None]:
        raise spec.make_error(f"it must list every class, but lacks {format_list(absent)}.", "order")
    permutation = np.argsort(np.array(ranks), kind="stable")
    codes = _remap_codes(target.values, np.argsort(permutation).tolist())
    return replace(target, values=codes, labels=[target.labels[index] for index in permutation], is_ordered=True)


def _remap_codes(codes: np.ndarray, new_codes: list[int]) -> np.ndarray:
    """Return `new_codes[code]` for each of `codes`, keeping NaN."""
    return np.array([*new_codes, np.nan])[np.nan_to_num(codes, nan=len(new_codes)).astype(int)]


def _read_labels(table: Table, name: str, conventions: Conventions, is_numeric: bool) -> Target:
    cells = FactorizedColumn.from_series(table.get_column(name))
    # NA or None is a class, unless this file uses it for missing numbers.
    markers = MISSING_MARKERS if is_numeric else NULL_MARKERS | (conventions.missing_markers - {"unknown"})
    is_missing = cells.match_spellings([*markers, *conventions.spec.missing])
    if (~is_missing).sum() > 2 * limits.CLASSES:
        raise _make_class_count_error(table, name, int((~is_missing).sum()))
    keys = cells.canonical.to_list()
    labels_by_key: dict[str, str] = {}  # 1 and 1.0 are one class, and the more frequent spelling is its label
    for index in np.argsort(-cells.counts, kind="stable").tolist():
        if not is_missing[index]:
            labels_by_key.setdefault(keys[index], cells.values[index])
    if len(labels_by_key) > limits.CLASSES:
        raise _make_class_count_error(table, name, len(labels_by_key))
    labels = sort_labels(labels_by_key.values())
    codes_by_label = {label: code for code, label in enumerate(labels)}
    codes = [np.nan if is_missing[index] else codes_by_label[labels_by_key[key]] for index, key in enumerate(keys)]
    notices = []
    if len(set(map(normalize_name, labels))) < len(labels):
        similar = [
            repr(label)
            for label in labels
            if sum(normalize_name(label) == normalize_name(other) for other in labels) > 1
        ]
        text = f"These labels differ only in letter case, but count as separate classes: {format_list(similar)}."
        notices.append(Notice("alike_labels", text))
    return Target(np.array(codes)[cells.codes], labels, notices)


def _make_class_count_error(table: Table, name: str, class_count: int) -> InputError:
    return InputError(
        f"{table.source}: the target {name!r} has {class_count:,} classes, and the limit is {limits.CLASSES:,}. "
        "If it holds numbers, set dataset.task: regression."
    )


def read_target_values(table: Table, schema: Schema, conventions: Conventions) -> np.ndarray | None:
    """Return new data's target numbers or class codes (-1: unseen, NaN: missing), or None if it has no such column."""
    if (name := table.find_column(schema.target)) is None:
        return None
    if not schema.classes:
        cells = cast_flags_to_numbers(table.get_column(name))
        parsed = parse_quantities(cells, conventions.spec.missing, schema.target_unit)
        trained = conventions.adapt_decimal_mark(schema.target_column, parsed, table, schema.separator)
        values = conventions.resolve_values(parsed, table, name, trained=trained)
        check_percent_signs(trained, parsed, values, table, name)
        return values
    conventions.missing_markers -= {label.lower() for label in schema.classes}
    is_numeric = all(parse_finite_float(label) is not None for label in schema.classes)
    target = _read_labels(table, name, conventions, is_numeric)
    codes = [find_label(label, schema.classes) for label in target.labels]
    return _remap_codes(target.values, [-1 if code is None else code for code in codes])
