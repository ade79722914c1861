"""Parse the metadata columns: each row's group, time, fold and weight."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from stackrun.config.names import find_label, parse_finite_float
from stackrun.config.specs import DatasetSpec
from stackrun.core.task import Targets
from stackrun.errors import InputError, suggest
from stackrun.schema.cells import NULL_MARKERS, FactorizedColumn, cast_flags_to_numbers, sort_labels
from stackrun.schema.conventions import Conventions
from stackrun.schema.dates import DateStyle, ParsedDates, parse_dates
from stackrun.schema.definition import Column
from stackrun.schema.numbers import parse_numbers
from stackrun.schema.roles import parse_column, parse_time_column
from stackrun.schema.table import Table


def _reject_invalid_rows(is_invalid: np.ndarray, table: Table, name: str, expected: str) -> None:
    if is_invalid.any():
        raise InputError(f"{table.format_location(int(is_invalid.argmax()), name)}: every row needs {expected} here.")


def read_group_codes(table: Table, name: str, spec: DatasetSpec) -> np.ndarray:
    """Return each row's index among the sorted values of the group or fold column `name`."""
    name = table.require_column(name, spec, "group")
    cells = FactorizedColumn.from_series(table.get_column(name))
    _reject_invalid_rows(cells.match_spellings(NULL_MARKERS)[cells.codes], table, name, "a value")
    return cells.canonical.cast(pl.Enum(sort_labels(cells.canonical))).to_physical().to_numpy().astype(int)[cells.codes]


def read_group_names(table: Table, spec: DatasetSpec) -> pl.Series | None:
    """Return each row's `dataset.group` as text, or None if `table` has no such column."""
    if not spec.group or (name := table.find_column(spec.group)) is None:
        return None
    cells = FactorizedColumn.from_series(table.get_column(name))
    return cells.canonical.gather(cells.codes)


def read_targets(
    values: np.ndarray, classes: tuple[str, ...], table: Table, conventions: Conventions, columns: Sequence[Column]
) -> Targets:
    """Combine the target `values` with the weights, groups and times that the config names and `table` has."""
    spec, targets = conventions.spec, Targets(values, classes)
    if spec.weight and (name := table.find_column(spec.weight)):
        parsed = parse_numbers(cast_flags_to_numbers(table.get_column(name)), spec.missing)
        weights = conventions.resolve_values(parsed, table, name)
        is_invalid = ~(weights >= 0) | (not weights.any())
        _reject_invalid_rows(is_invalid, table, name, "a weight of zero or more, not all zero,")
        targets = replace(targets, weights=weights)
    if spec.group and table.find_column(spec.group):
        targets = replace(targets, groups=read_group_codes(table, spec.group, spec))
    if spec.time and (name := table.find_column(spec.time)):
        time_column = next(column for column in columns if column.is_among([name]))
        targets = replace(targets, times=_read_times(table, name, time_column, conventions))
    return targets


def _read_times(table: Table, name: str, column: Column, conventions: Conventions) -> np.ndarray:
    """Return numbers, or dates as UTC seconds, so that rows in different time zones sort correctly."""
    spec, cells = conventions.spec, table.get_column(name)
    century_start, year_first = column.century_start or spec.century_start, column.year_first or spec.year_first
    style = DateStyle(century_start, year_first, utc=True, allows_numbers=column.is_among(spec.dates))
    if column.role == "date":
        days, locales = tuple(column.placeholder_days), tuple(column.month_locales)
        style = replace(style, placeholder_days=days, month_locales=locales)
    parse = parse_dates if style.allows_numbers else parse_time_column if column.role == "date" else parse_column
    parsed = parse(cells, spec.missing, style)
    if isinstance(parsed, FactorizedColumn):
        parsed = parse_numbers(cells, spec.missing)
    conventions.update(table, {name: parsed})
    times = conventions.resolve_values(parsed, table, name, column.day_first)
    if isinstance(parsed, ParsedDates) and parsed.placeholders:
        cell, row = next(iter(parsed.placeholders.items()))
        raise InputError(
            f"{table.format_location(row, name)}: {cell!r} is a placeholder for a missing date, and dataset.time needs "
            "a date in every row. Correct or remove such rows."
        )
    _reject_invalid_rows(np.isnan(times), table, name, "a date or a number")
    return times


def restrict_to_training_classes(targets: Targets, train: np.ndarray, spec: DatasetSpec, is_ordered: bool) -> Targets:
    """Keep the classes of the rows `train`, so that test labels affect no model. Other classes get the code -1."""
    training_values = np.unique(targets.values[train])
    if len(training_values) < 2:
        raise spec.make_error("every training row has the same target, so there is nothing to learn.", "target")
    if spec.positive is not None and not (targets.classes and len(training_values) == 2):
        raise spec.make_error("only a target with two classes has a positive class. Remove this key.", "positive")
    if not targets.classes:
        return targets
    labels = [targets.classes[code] for code in training_values]
    classes = tuple(labels if is_ordered else sort_labels(labels))
    codes = np.array([classes.index(label) if label in classes else -1 for label in targets.classes])
    positive = 1 if spec.positive is None else find_label(spec.positive, classes)
    if positive is None:
        raise spec.make_error(f"there is no class {spec.positive!r}. {suggest(spec.positive, classes)}", "positive")
    is_ordered = is_ordered or len(classes) == 2 or None not in map(parse_finite_float, classes)
    return replace(targets, values=codes[targets.values], classes=classes, positive=positive, is_ordered=is_ordered)
