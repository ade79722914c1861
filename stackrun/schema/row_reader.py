"""Convert a table's cells to model rows, as a schema specifies. Files, frames and records all go through it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from stackrun.config.specs import DatasetSpec
from stackrun.core.task import Feature, FeatureId, Rows, index_features
from stackrun.errors import InputError, Notice, format_count, format_list, suggest_nearest
from stackrun.schema.cells import MAX_SHORT_LENGTH, FactorizedColumn, as_text, cast_flags_to_numbers, read_texts
from stackrun.schema.conventions import Conventions, ParsedColumn, reject_unparsed_values
from stackrun.schema.dates import DateStyle, ParsedDates, compute_date_part, parse_dates
from stackrun.schema.definition import Column, Schema
from stackrun.schema.independent_rows import iter_cell_groups
from stackrun.schema.levels import LevelMatcher
from stackrun.schema.numbers import ParsedNumbers, mask_sentinels
from stackrun.schema.percentages import check_percent_signs
from stackrun.schema.quantities import DURATION_UNITS, parse_quantities
from stackrun.schema.table import Table

_BLOCK_ROWS = 4096  # a block stays in the CPU cache while it is transposed
MAX_FLOAT32 = float(np.finfo(np.float32).max)  # trees store features as float32
type _ValuesByColumn = dict[str, list[np.ndarray]]  # the features of each column, by its training name


@dataclass(frozen=True)
class FeatureColumns:
    values: list[np.ndarray]  # one array for each numeric or categorical feature
    texts: np.ndarray  # shape (rows, text features)
    feature_indices: dict[FeatureId, int]

    def get_cells(self, feature: Feature) -> np.ndarray:
        return (self.texts.T if feature.kind == "text" else self.values)[self.feature_indices[feature.id]]

    def take_rows(self, indices: np.ndarray) -> Rows:
        values = np.empty((len(indices), len(self.values)))

        def fill_block(start: int) -> None:
            block = indices[start : start + _BLOCK_ROWS]
            values[start : start + _BLOCK_ROWS] = np.array([column.take(block) for column in self.values]).T

        with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
            list(executor.map(fill_block, range(0, len(indices) if self.values else 0, _BLOCK_ROWS)))
        return Rows(values, self.texts[indices], self.feature_indices)


class RowReader:
    """Applies a schema to the chunks of one input, and accumulates the counts for its notices."""

    def __init__(self, schema: Schema, conventions: Conventions) -> None:
        self.schema, self._columns = schema, schema.feature_columns
        self._feature_indices = index_features(schema.features)
        self._level_matchers = {
            column.name: LevelMatcher(column.levels, conventions.spec.missing)
            for column in self._columns
            if column.role == "category"
        }
        self._reset_state(conventions)

    def _reset_state(self, conventions: Conventions) -> None:
        self.conventions = conventions
        self.unseen_counts: Counter[str] = Counter()
        self.overflow_counts: Counter[str] = Counter()
        self.percent_columns: set[str] = set()  # they have percent signs, but had larger plain numbers in training
        self.empty_row_count = 0
        self.file_notices: list[Notice] = []
        self.has_scanned_file = False

    @classmethod
    def from_schema(cls, schema: Schema, overrides: dict[str, Any] | None = None) -> Self:
        """Return a reader for new data. `overrides` has `dataset` keys that replace those stored in `schema`."""
        overrides = overrides or {}
        spec = DatasetSpec.model_validate(schema.reading | overrides)
        date_keys = {key: overrides[key] for key in ("day_first", "year_first", "century_start") if key in overrides}
        if date_keys:
            schema = replace(schema, columns=[replace(column, **date_keys) for column in schema.columns])
        return cls(schema, Conventions(spec, spec.decimal if "decimal" in overrides else None))

    def clone(self) -> Self:
        """Return a reader for another input. It shares the schema and the lookup tables, and no state."""
        reader = copy(self)
        reader._reset_state(Conventions(self.conventions.spec, self.conventions.decimal_override))
        return reader

    def read(self, table: Table, parsed_columns: dict[str, ParsedColumn] | None = None) -> Rows:
        columns = self.read_columns(table, parsed_columns)
        if len(table) > _BLOCK_ROWS:
            return columns.take_rows(np.arange(len(table)))
        values = np.array(columns.values, float).reshape(len(columns.values), len(table))
        return Rows(np.ascontiguousarray(values.T), np.ascontiguousarray(columns.texts), columns.feature_indices)

    def read_columns(self, table: Table, parsed_columns: dict[str, ParsedColumn] | None = None) -> FeatureColumns:
        """`parsed_columns` has the columns that are already parsed. Each is removed once used, to free its memory."""
        names = self._find_columns(table)
        self.record_skipped_rows(table)
        parsed_columns = {} if parsed_columns is None else parsed_columns
        values = {} if parsed_columns else self._read_typed_numbers(table, names)
        pending = [
            (column, names[column.name])
            for column in self._columns
            if column.role in ("number", "date") and column.name not in values
        ]
        if table.has_independent_rows and len(table) > 1:
            values |= self._read_independent_rows(table, pending)
        else:
            values |= self._read_related_rows(table, pending, parsed_columns)
        for column_name, matcher in self._level_matchers.items():
            name = names[column_name]
            cells = parsed_columns.pop(name, None)
            codes, unseen_count = matcher.match(
                cells if isinstance(cells, FactorizedColumn) else table.get_column(name)
            )
            values[column_name] = [codes]
            self.unseen_counts[column_name] += unseen_count
        text_columns = [column for column in self._columns if column.role == "text"]
        text_columns += [column for column in self._columns if column.view]
        texts = [
            read_texts(table.get_column(names[column.name]), self.conventions.spec.missing) for column in text_columns
        ]
        return FeatureColumns(
            [feature for column in self._columns for feature in values.get(column.name, ())],
            np.array(texts, object).reshape(len(texts), len(table)).T,
            self._feature_indices,
        )

    def record_skipped_rows(self, table: Table) -> None:
        self.empty_row_count += table.empty_row_count
        self.file_notices += table.notices

    def _read_typed_numbers(self, table: Table, names: dict[str, str]) -> _ValuesByColumn:
        """Read together the columns of a short table that hold numbers already, and so imply no conventions."""
        if len(table) > MAX_SHORT_LENGTH or table.reread or table.decimal_point_columns:
            return {}
        columns = [column for column in self._columns if _needs_no_parsing(column, table.dtypes[names[column.name]])]
        numbers = np.array([table.frame.get_column(names[column.name]).to_list() for column in columns], float)
        numbers = mask_sentinels(numbers, self.conventions.spec.missing)
        if (np.abs(numbers) > MAX_FLOAT32).any():  # `_rescale` counts these by column
            return {}
        return {column.name: [values] for column, values in zip(columns, numbers, strict=True)}

    def _read_related_rows(
        self, table: Table, columns: list[tuple[Column, str]], parsed_columns: dict[str, ParsedColumn]
    ) -> _ValuesByColumn:
        """Read `columns`, each given with its name in `table`, under the conventions of the whole input."""
        self._parse_columns(table, columns, parsed_columns)
        reject_unparsed_values(table, parsed_columns)
        can_scan = not self.has_scanned_file
        if table.reread and can_scan and any(self.conventions.is_unresolved(*item) for item in parsed_columns.items()):
            self.has_scanned_file = True
            for chunk in table.reread():  # a later row may resolve an ambiguous cell
                self._parse_columns(chunk, columns, {})
        values = {}
        for column, name in columns:
            parsed = parsed_columns.pop(name, None) or self.parse_cells(column, table.get_column(name))
            assert not isinstance(parsed, FactorizedColumn)
            values[column.name] = self._expand_numbers(
                column, self._resolve_numbers(column, table, name, parsed, self.conventions)
            )
        return values

    def _read_independent_rows(self, table: Table, columns: list[tuple[Column, str]]) -> _ValuesByColumn:
        numbers = {column.name: np.empty(len(table)) for column, _ in columns}
        for group, conventions in iter_cell_groups(table, columns, self.conventions, self.parse_cells):
            numbers[group.column.name][group.rows] = self._resolve_numbers(
                group.column, group.table, group.name, group.parsed, conventions
            )
        return {column.name: self._expand_numbers(column, numbers[column.name]) for column, _ in columns}

    def _parse_columns(
        self, table: Table, columns: list[tuple[Column, str]], parsed_columns: dict[str, ParsedColumn]
    ) -> None:
        """Add the remaining `columns` to `parsed_columns`, and update the conventions."""
        for column, name in columns:
            if name not in parsed_columns:
                parsed_columns[name] = self.parse_cells(column, table.get_column(name))
        self.conventions.update(table, parsed_columns)

    def parse_cells(self, column: Column, cells: pl.Series) -> ParsedNumbers | ParsedDates:
        spec = self.conventions.spec
        if column.role == "number":
            cells = cast_flags_to_numbers(cells) if column.is_flag else cells
            return parse_quantities(cells, spec.missing, column.unit)
        if column.day_of_times and cells.dtype == pl.Time:
            cells = f"{column.day_of_times} " + as_text(cells)
        style = DateStyle(
            column.century_start,
            column.year_first,
            column.utc,
            column.is_among(spec.dates),
            tuple(column.placeholder_days),
            tuple(column.month_locales),
        )
        return parse_dates(cells, spec.missing, style)

    def _resolve_numbers(
        self, column: Column, table: Table, name: str, parsed: ParsedNumbers | ParsedDates, conventions: Conventions
    ) -> np.ndarray:
        """Return the numbers, or the dates in seconds. Raise RowError for an invalid or ambiguous cell."""
        trained = conventions.adapt_decimal_mark(column, parsed, table, self.schema.separator)
        numbers = conventions.resolve_values(parsed, table, name, column.day_first, trained)
        if isinstance(parsed, ParsedNumbers):
            check_percent_signs(column, parsed, numbers, table, name)
            if parsed.has_percent and column.is_above_fractions:
                self.percent_columns.add(column.name)
        return numbers

    def _expand_numbers(self, column: Column, numbers: np.ndarray) -> list[np.ndarray]:
        """Return one array for each feature of `column`."""
        return [compute_date_part(numbers, part) for part in column.parts] or [self._rescale(column, numbers)]

    def _rescale(self, column: Column, numbers: np.ndarray) -> np.ndarray:
        """Apply `column.exponent`, and replace the numbers that overflow float32 with NaN."""
        with np.errstate(over="ignore"):
            numbers = np.ldexp(numbers, column.exponent) if column.exponent else numbers
        if max(np.fmax.reduce(numbers, initial=0), -np.fmin.reduce(numbers, initial=0)) <= MAX_FLOAT32:
            return numbers
        is_overflow = np.abs(numbers) > MAX_FLOAT32
        self.overflow_counts[column.name] += int(is_overflow.sum())
        return np.where(is_overflow, np.nan, numbers)

    def _find_columns(self, table: Table) -> dict[str, str]:
        """Map the name of each feature column to its spelling in `table`."""
        matches = {column.name: table.find_column(column.name) for column in self._columns}
        if absent := [name for name, match in matches.items() if match is None]:
            unmatched = set(table.frame.columns) - set(matches.values())
            raise InputError(
                f"{table.source} lacks the feature{'s' * (len(absent) > 1)} {format_list(map(repr, absent))}. "
                f"{suggest_nearest(absent[0], unmatched)}".strip()
            )
        names = {name: match for name, match in matches.items() if match}
        table.reject_nested_columns(names.values())
        if table.separator != self.schema.separator and not self.conventions.decimal_override:
            # The training file's mark does not apply to another format. Other readers share the spec.
            self.conventions.spec = self.conventions.spec.model_copy(update={"decimal": None})
        return names

    def get_notices(self) -> list[Notice]:
        notices = [*self.file_notices, *self.get_overflow_notices()]
        if counts := _format_counts(self.unseen_counts):
            text = f"Some category values were unseen in training, and are treated as unknown: {counts}."
            notices.append(Notice("unseen_categories", text))
        if self.percent_columns:
            text = (
                f"In {format_list(map(repr, sorted(self.percent_columns)))}, 12% is read as 0.12, but the training "
                "file had larger numbers with no percent sign. If it wrote 12% as 12, remove the signs."
            )
            notices.append(Notice("percent_signs", text))
        if self.empty_row_count:
            text = (
                f"No prediction was made for {format_count(self.empty_row_count, 'row')} in which every cell is empty."
            )
            notices.append(Notice("empty_rows", text))
        return notices

    def get_overflow_notices(self) -> list[Notice]:
        counts = _format_counts(self.overflow_counts)
        text = f"Some numbers are too extreme for the models to handle, and are treated as missing: {counts}."
        return [Notice("too_large", text)] if counts else []


def _needs_no_parsing(column: Column, dtype: pl.DataType) -> bool:
    """Return whether `column` is numeric, and its cells of `dtype` need no conversion or check but for their range."""
    if column.role != "number":
        return False
    if dtype.is_float() or dtype.is_integer():
        return not (column.exponent or column.largest_percent or column.unit in DURATION_UNITS)
    return dtype == pl.Null or (dtype == pl.Boolean and column.is_flag and not column.exponent)


def _format_counts(counts: Counter[str]) -> str:
    return format_list(f"{count:,} in {name!r}" for name, count in counts.items() if count)
