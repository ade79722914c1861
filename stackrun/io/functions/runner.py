"""Apply a run's `features` functions to a table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import polars as pl

from stackrun.errors import InputError
from stackrun.io.frames import as_polars, convert_to_plain_types
from stackrun.io.functions.chain import FunctionChain, find_differing_column, find_differing_rows, split_batch
from stackrun.io.functions.inputs import InputReader, partition_by_dtypes
from stackrun.schema.definition import Schema
from stackrun.schema.table import Categories, Table
from stackrun.user_code.functions import FeatureFunction


def _convert_to_polars(columns: Mapping[str, pd.Series]) -> tuple[pl.DataFrame, Categories]:
    frame, categories = as_polars(columns)
    return convert_to_plain_types(frame)[0], categories


def merge_columns(table: Table, new_columns: Mapping[str, pd.Series]) -> Table:
    """Return `table` with `new_columns`. Existing columns keep their order, and the others are appended."""
    frame, categories = _convert_to_polars(new_columns)
    columns = {name: table.get_column(name) for name in table.frame.columns}
    columns |= {series.name: series.alias("") for series in frame}
    unchanged_categories = {name: order for name, order in table.categories.items() if name not in frame.columns}
    return replace(
        table,
        frame=pl.DataFrame(columns),
        categories=unchanged_categories | categories,
        decimal_point_columns=table.decimal_point_columns - set(frame.columns),
    )


class FunctionRunner:
    """Applies a run's functions to the chunks of one input."""

    def __init__(
        self, functions: Sequence[FeatureFunction], schema: Schema, read_options: dict[str, Any] | None = None
    ) -> None:
        self.schema = schema
        self.chain = FunctionChain(functions, schema.target)
        self.reader = InputReader(schema, read_options)

    def __call__(self, table: Table) -> Table:
        changed_columns = self._compute_changed_columns(table)
        merged = merge_columns(_rename_columns(table, self.reader.find_columns(table)), changed_columns)
        return replace(merged, reread=table.reread and self._wrap_reread(table.reread))

    def _call_chain(self, rows: pd.DataFrame) -> pd.DataFrame:
        output = self.chain(rows)
        for name in (column.name for column in self.schema.feature_columns if column.name not in output):
            raise InputError(f"the functions in `features` did not give the column {name!r}, as they did in training.")
        return output

    def _depends_on_batch(self, rows: pd.DataFrame, output: pd.DataFrame) -> bool:
        """Return whether `output` changes when `rows` is split into two batches.

        This finds a dependence that needs a value which neither the training rows nor the probes had.
        """
        names = [column.name for column in self.schema.feature_columns]
        with suppress(InputError):  # an error in a half does not invalidate `output`
            for indices in split_batch(len(rows)):
                if find_differing_column(output.iloc[indices], self._call_chain(rows.iloc[indices]), names):
                    return True
        return False

    def _find_failing_row(self, rows: pd.DataFrame, error: InputError) -> tuple[int, str]:
        """Bisect `rows`, and return the index of a row on which the functions fail, with its error message."""
        for half in (rows.iloc[: len(rows) // 2], rows.iloc[len(rows) // 2 :]) if len(rows) > 1 else ():
            try:
                self._call_chain(half)
            except InputError as half_error:
                return self._find_failing_row(half, half_error)
        return int(rows.index[0]), str(error)

    def _compute_changed_columns(self, table: Table) -> dict[str, pd.Series]:
        """Return the columns that the functions add or change."""
        frame = self.reader.read_table(table)

        def call_functions(rows: pd.DataFrame) -> pd.DataFrame:
            try:
                return self._call_chain(rows)
            except InputError as error:
                row, reason = self._find_failing_row(rows, error)
                raise table.make_error(row, None, reason) from error.__cause__

        parts = []
        for rows in partition_by_dtypes(frame, self.schema.inputs):
            output = call_functions(rows)
            if self.schema.verify_batches and self._depends_on_batch(rows, output):
                parts += [call_functions(rows.iloc[[index]]) for index in range(len(rows))]
            else:
                parts.append(output)
        result = pd.concat(parts).sort_index() if parts[1:] else parts[0]
        names = [column.name for column in self.schema.columns if column.made_by and column.name in result]
        # A function may change these rows of a column although it changed no training row.
        unchanged_names = [column.name for column in self.schema.feature_columns if not column.made_by]
        names += [name for name in unchanged_names if find_differing_rows(frame[name], result[name]).any()]
        return {name: result[name] for name in names}

    def _wrap_reread(self, chunks: Callable[[], Iterator[Table]]) -> Callable[[], Iterator[Table]]:
        return lambda: (self(chunk) for chunk in chunks() if len(chunk))


def _rename_columns(table: Table, table_names: Mapping[str, str]) -> Table:
    """Restore the training names, since a function may add a column whose name differs from one only in case."""
    training_names = {table_name: name for name, table_name in table_names.items()}
    columns = {training_names.get(name, name): table.get_column(name) for name in table.frame.columns}
    return replace(
        table,
        frame=pl.DataFrame(columns),
        decimal_point_columns=frozenset(training_names.get(name, name) for name in table.decimal_point_columns),
    )
