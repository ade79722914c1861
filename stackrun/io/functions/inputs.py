"""Convert a table to the pandas frame that the user's functions get, with the dtypes inferred from training."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from stackrun.config.specs import DatasetSpec
from stackrun.core.task import to_datetimes
from stackrun.errors import InputError, format_list, suggest_nearest
from stackrun.schema import roles
from stackrun.schema.cells import FactorizedColumn, as_text
from stackrun.schema.column_inference import parse_as_role
from stackrun.schema.conventions import Conventions, ParsedColumn
from stackrun.schema.dates import ParsedDates
from stackrun.schema.definition import Column, InputColumn, Schema
from stackrun.schema.numbers import ParsedNumbers
from stackrun.schema.row_reader import RowReader
from stackrun.schema.table import Table

_STRING_DTYPE = pd.StringDtype(na_value=np.nan)
_MAX_EXACT_INTEGER = 2**53  # in float64
_NON_NULLABLE_DTYPES = ("int64", "bool")


def infer_input_columns(table: Table, spec: DatasetSpec) -> tuple[list[InputColumn], dict[str, Any]]:
    """Return the type of each column of `table`, and the number and date conventions inferred from them."""
    conventions = Conventions(spec.model_copy())
    parsed_columns = {
        name: _parse_input_column(name, table, spec)
        for name in table.frame.columns
        if not table.frame[name].dtype.is_nested()
    }
    conventions.update(table, parsed_columns)
    inputs = [
        _describe_input(name, parsed_columns[name], table, conventions)
        if name in parsed_columns
        else InputColumn(name, "text", dtype="object")
        for name in table.frame.columns
    ]
    return inputs, {"decimal": conventions.decimal_mark, "day_first": conventions.day_first}


def _has_typed_columns(table: Table) -> bool:
    """Return whether the source stores dtypes, as a frame or a Parquet file does."""
    return not (table.separator or table.sheet)


def _parse_input_column(name: str, table: Table, spec: DatasetSpec) -> ParsedColumn:
    cells, column = table.get_column(name), InputColumn(name, "text")
    role = "date" if column.is_among(spec.dates) else "number" if column.is_among(spec.numbers) else None
    if not role and cells.dtype == pl.String and (_has_typed_columns(table) or column.is_among(spec.texts)):
        return FactorizedColumn.from_series(cells)
    if not role and cells.dtype.is_numeric() and _has_typed_columns(table):
        role = "number"
    parsed = parse_as_role(cells, role, spec)
    if isinstance(parsed, FactorizedColumn) or not column.is_among(spec.categories):
        return parsed
    is_numeric_code = isinstance(parsed, ParsedNumbers) and not parsed.unit
    return parsed if is_numeric_code else FactorizedColumn.from_series(cells)


def _describe_input(name: str, parsed: ParsedColumn, table: Table, conventions: Conventions) -> InputColumn:
    if isinstance(parsed, FactorizedColumn):
        column = _describe_text_input(name, parsed, table, conventions)
    else:
        try:
            column = _describe_parsed_input(name, parsed, table, conventions)
        except InputError:  # a function may exist to clean this column
            column = _describe_text_input(
                name, FactorizedColumn.from_series(table.get_column(name)), table, conventions
            )
    if name in table.categories and column.dtype in ("str", "int64", "float64"):
        order = table.categories[name]
        levels = order or as_text(table.get_column(name).drop_nulls().unique().sort()).to_list()
        return replace(column, dtype="category", levels=levels, categorical="ordered" if order else "category")
    return column


def _describe_text_input(name: str, cells: FactorizedColumn, table: Table, conventions: Conventions) -> InputColumn:
    missing_markers = sorted(roles.get_missing_markers(cells, conventions))
    is_missing = cells.match_spellings(missing_markers)
    is_typed_text = _has_typed_columns(table) and table.get_column(name).dtype == pl.String
    if not is_typed_text and not is_missing.all() and (is_missing | cells.match_spellings(("true", "false"))).all():
        return InputColumn(name, "number", is_flag=True, dtype="float64" if is_missing.any() else "bool")
    return InputColumn(name, "text", dtype="str", blanks=missing_markers)


def _describe_parsed_input(
    name: str, parsed: ParsedNumbers | ParsedDates, table: Table, conventions: Conventions
) -> InputColumn:
    values, source_dtype = conventions.resolve_values(parsed, table, name), table.get_column(name).dtype
    column = replace(InputColumn(**vars(roles.describe_as_feature(name, parsed, table, conventions))), exponent=0)
    if isinstance(parsed, ParsedDates):
        return replace(column, parts=["days"], dtype="datetime64[us]")
    if source_dtype == pl.Duration:
        return replace(column, dtype="timedelta64[us]")
    has_integer_notation = not (
        parsed.decimal_mark or parsed.unit or parsed.has_percent or name in table.decimal_point_columns
    )
    is_integer = (
        source_dtype.is_integer() if _has_typed_columns(table) else has_integer_notation and not np.nansum(values % 1)
    )
    if is_integer and (np.abs(values) >= _MAX_EXACT_INTEGER).any():
        return (
            replace(column, dtype="float64")
            if source_dtype.is_float()
            else InputColumn(name, "text", dtype="str", blanks=[""])
        )
    return replace(column, dtype="int64" if is_integer and not np.isnan(values).any() else "float64")


class InputReader:
    """Reads the chunks of one input as frames of the same types."""

    def __init__(self, schema: Schema, read_options: dict[str, Any] | None = None) -> None:
        self.inputs = schema.inputs
        columns: list[Column] = [column for column in schema.inputs if column.role != "text"]
        numeric_schema = replace(schema, columns=columns, inputs=[], reading=schema.reading | schema.input_reading)
        self._number_reader = RowReader.from_schema(numeric_schema, read_options)

    def find_columns(self, table: Table) -> dict[str, str]:
        """Return the name in `table` of each input column, by its training name."""
        table_names = {column.name: name for column in self.inputs if (name := table.find_column(column.name))}
        if absent := [column.name for column in self.inputs if column.name not in table_names]:
            unused_names = set(table.frame.columns) - set(table_names.values())
            raise InputError(
                f"{table.source} lacks the column{'s' * (len(absent) > 1)} {format_list(map(repr, absent))}, "
                f"which the run reads. {suggest_nearest(absent[0], unused_names)}".strip()
            )
        table.reject_nested_columns(table_names[column.name] for column in self.inputs if column.dtype != "object")
        return table_names

    def read_table(self, table: Table) -> pd.DataFrame:
        """Return the inputs. Integers and booleans are float64 until `partition_by_dtypes` casts them."""
        table_names = self.find_columns(table)
        numbers = iter(self._number_reader.read_columns(table).values)
        columns = {
            column.name: _cast_values(
                column,
                _read_strings(column, table.get_column(table_names[column.name]))
                if column.role == "text"
                else next(numbers),
            )
            for column in self.inputs
        }
        return pd.DataFrame(columns, index=pd.RangeIndex(len(table)))


def _read_strings(column: InputColumn, cells: pl.Series) -> np.ndarray:
    if column.dtype == "object":
        if cells.count() and not cells.dtype.is_nested():
            raise InputError(
                f"The column {column.name!r} held lists in training. Give it in Parquet or a polars frame."
            )
        return np.fromiter(cells.to_list(), object, len(cells))
    factorized = FactorizedColumn.from_series(cells)
    return factorized.values.set(pl.Series(factorized.match_spellings(column.blanks)), None).to_numpy()[
        factorized.codes
    ]


def _cast_values(column: InputColumn, values: np.ndarray) -> Any:
    if column.dtype == "category":
        levels = pd.Index(column.levels) if column.role == "text" else pd.Index(pd.to_numeric(column.levels))
        return pd.Categorical.from_codes(levels.get_indexer(values), levels, column.categorical == "ordered")
    if column.role == "date":
        return to_datetimes(values)
    if column.dtype.startswith("timedelta"):
        return np.round(values * 1e6).astype(column.dtype)
    return pd.array(values, _STRING_DTYPE) if column.dtype == "str" else values


def partition_by_dtypes(frame: pd.DataFrame, inputs: list[InputColumn]) -> list[pd.DataFrame]:
    """Cast `frame` to its final dtypes, and return it in parts that keep the row index.

    An int64 or bool column cannot hold a missing value or a fraction. Rows with one go in a separate part, where that
    column is float64, so that they do not change the dtypes of other rows.
    """
    dtypes = {
        column.name: column.dtype for column in inputs if column.dtype in _NON_NULLABLE_DTYPES and column.name in frame
    }
    values = frame[list(dtypes)].to_numpy(float)
    is_flag = np.array([dtype == "bool" for dtype in dtypes.values()], bool)
    is_castable = np.where(
        is_flag, (values == 0) | (values == 1), (values % 1 == 0) & (np.abs(values) < _MAX_EXACT_INTEGER)
    )
    if is_castable.all():
        return [frame.astype(dtypes) if dtypes else frame]
    patterns, pattern_indices = np.unique(is_castable, axis=0, return_inverse=True)
    return [
        frame[pattern_indices == index].astype(
            {name: dtypes[name] for name, can_cast in zip(dtypes, pattern, strict=True) if can_cast}
        )
        for index, pattern in enumerate(patterns)
    ]
