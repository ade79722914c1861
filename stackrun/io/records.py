"""Convert records, which are mappings from column names to values, to a `Table` of independent rows."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from stackrun.config.names import clean_text, find_name
from stackrun.errors import InputError, suggest_nearest
from stackrun.schema.table import RowError, Table

Record = Mapping[Any, Any]
Cell = bool | int | float | str | timedelta | None
_SOURCE = "the records"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DURATION_DAYS = 10**8  # polars stores microseconds as int64


def as_records(data: Any) -> Sequence[Record] | None:
    """Return a list of mappings, or one mapping of scalars, as records. Return None for other `data`."""
    if isinstance(data, Mapping):
        return None if all(map(_is_collection, data.values())) else [data]
    if not isinstance(data, list | tuple):
        return None
    for row, record in enumerate(data):
        if not isinstance(record, Mapping):
            raise _make_error(row, None, f"a record maps column names to values, but this is {record!r:.40}.")
    return data


def build_record_table(
    records: Sequence[Record], names: Sequence[str], optional_names: Sequence[str] = (), separator: str | None = None
) -> Table:
    """Return the columns `names`, and those of `optional_names` that have a value. `separator` is the training file's.

    A column whose cells differ in type has the dtype Object, since a cast could change how one of them is parsed.
    """
    if not records:
        raise InputError("There are no rows to predict.")
    columns = {name: _get_cells(records, name, is_required=True) for name in names}
    for name in optional_names:
        cells = _get_cells(records, name, is_required=False)
        if any(cell is not None for cell in cells):
            columns[name] = cells
    mixed_names = [name for name, cells in columns.items() if len(records) > 1 and _has_mixed_types(cells)]
    mixed_columns = [pl.Series(name, columns.pop(name), pl.Object) for name in mixed_names]
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    frame = pl.DataFrame(rows, infer_schema_length=None)  # one call is faster than a Series for each column
    frame = pl.DataFrame([*frame, *mixed_columns]) if mixed_columns else frame
    return Table(frame, pl.int_range(len(records), eager=True), _SOURCE, separator, has_independent_rows=True)


def _has_mixed_types(cells: Sequence[Cell]) -> bool:
    types = set(map(type, cells)) - {NoneType}
    return len(types) > 1 and types != {int, float}


def _make_error(row: int, name: str | None, problem: str) -> RowError:
    return RowError(f"{_SOURCE}, row {row}{f', column {name!r}' if name else ''}: {problem}", row, name)


def _is_collection(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _get_cells(records: Sequence[Record], name: str, is_required: bool) -> list[Cell]:
    """Return each record's value for the column `name`, which matches a key as it would match a file's header."""
    cells: list[Cell] = []
    last_keys, match = None, None
    for row, record in enumerate(records):
        if name in record:
            value = record[name]
        else:
            if record.keys() != last_keys:  # most records have the same keys as the previous one
                last_keys, keys = record.keys(), {clean_text(str(key)): key for key in record}
                match = find_name(name, list(keys))
            if match is None and is_required:
                hint = suggest_nearest(name, keys) if len(keys) < 1000 else ""
                raise _make_error(row, name, f"the record lacks it. Give null for a missing value. {hint}".strip())
            value = None if match is None else record[keys[match]]
        cells.append(_convert_value(value, row, name))
    return cells


def _convert_value(value: Any, row: int, name: str) -> Cell:
    """Return `value` as exactly one of the types of `Cell`. An integer is exact as a float, or else it is text."""
    if isinstance(value, np.generic):
        value = (value.astype(f"{value.dtype.kind}8[us]") if value.dtype.kind in "Mm" else value).item()
    if isinstance(value, float):
        return float(value) if value == value else None
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 2**53:
        return int(value)
    if isinstance(value, timedelta) and abs(value.days) < _MAX_DURATION_DAYS:
        return timedelta(value.days, value.seconds, value.microseconds)
    if _is_collection(value):
        raise _make_error(row, name, f"expected a single value, not a {type(value).__name__}.")
    text = str(value)
    if not text.isascii() and _SURROGATE.search(text):
        raise _make_error(row, name, "the text is not valid Unicode.")
    return text
