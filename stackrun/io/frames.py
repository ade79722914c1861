"""Convert a pandas frame, a polars frame or a mapping of columns to a `Table`."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import polars as pl

from stackrun import limits
from stackrun.config.names import clean_text
from stackrun.errors import InputError
from stackrun.schema.cells import as_text
from stackrun.schema.table import UNNAMED_PREFIX, Categories, Table

_RENAMED_FREQUENCIES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # in pandas 2.2


def convert_to_table(data: Any) -> Table:
    frame, categories = as_polars(data)
    return build_typed_table(frame, "the data frame", 0, categories)


def build_typed_table(frame: pl.DataFrame, source: str, first_row: int, categories: Categories | None = None) -> Table:
    """Number the rows from `first_row`. `categories` has the categorical columns that the dtypes do not show."""
    names = [clean_text(name) for name in frame.columns]
    check_column_count(frame.width, source)
    if len(set(names)) < len(names):
        raise InputError(f"{source}: two columns have the same name. Rename one.")
    frame, all_categories = convert_to_plain_types(set_column_names(frame.clone(), names))
    all_categories |= {clean_text(name): levels for name, levels in (categories or {}).items()}
    return Table(frame, pl.int_range(first_row, first_row + len(frame), eager=True), source, categories=all_categories)


def check_column_count(column_count: int, source: str) -> None:
    if column_count > limits.COLUMNS:
        raise InputError(f"{source}: it has {column_count:,} columns, and the limit is {limits.COLUMNS:,}.")


def set_column_names(frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    frame.columns = [name or f"{UNNAMED_PREFIX} {index + 1}" for index, name in enumerate(names)]
    return frame


def as_polars(data: Any) -> tuple[pl.DataFrame, Categories]:
    """Return `data` as a polars frame, and its pandas categoricals, which get the dtype of their levels."""
    if isinstance(data, pl.DataFrame):
        return data, {}
    if not hasattr(data, "items"):
        raise InputError(f"Expected a pandas or polars data frame, not {type(data).__name__}.")
    import pandas as pd

    columns, categories = [], Categories()
    for key, values in data.items():
        name = str(key)
        if not pd.api.types.is_list_like(values):
            raise InputError(f"{name!r} holds a single value, not a column. Give a data frame, even for one row.")
        if isinstance(values, pl.Series):
            column = values
        elif isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
            categorical = pd.Categorical(values)
            levels = _convert_column(categorical.categories)
            categories[name] = as_text(levels).to_list() if categorical.ordered else None
            column = levels.extend_constant(None, 1).gather(categorical.codes.astype(int))  # code -1 is missing
        else:
            column = _convert_column(values)
        columns.append(column.alias(name))
    if len({column.name for column in columns}) < len(columns):
        raise InputError("The data frame has two columns with the same name. Rename one.")
    if len({len(column) for column in columns}) > 1:
        raise InputError("The columns differ in length.")
    return pl.DataFrame(columns), categories


def _convert_column(values: Any) -> pl.Series:
    """Convert by the pandas dtype, which pandas infers for Python objects. A dtype that NumPy lacks becomes text.

    `pl.from_pandas` would require pyarrow, and fails on a column of mixed types.
    """
    import pandas as pd

    series = pd.Series(values, dtype=object if isinstance(values, list | tuple) else None, copy=False)
    if series.dtype == object:
        series = pd.Series(pd.array(series.to_numpy()), copy=False)
    if series.dtype.kind in "biu" and series.hasnans:  # NumPy would use floats, in which large integers lose digits
        filled = series.fillna(False if series.dtype.kind == "b" else 0)
        return pl.Series(filled.to_numpy()).set(pl.Series(series.isna().to_numpy()), None)
    array = series.to_numpy()
    if array.dtype.kind in "biuf":
        return pl.Series(array, nan_to_null=True)
    if array.dtype.kind in "Mm":
        return pl.Series(array.astype(f"{array.dtype.kind}8[us]"))
    cells = series.to_numpy(object, na_value=None)
    return pl.Series([None if cell is None else _format_cell(cell) for cell in cells], dtype=pl.String)


def _format_cell(cell: object) -> str:
    """Bytes are UTF-8 text, as in older Parquet files, or else a UUID or hexadecimal. No other cell affects this."""
    if not isinstance(cell, bytes):
        return str(cell)
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return str(uuid.UUID(bytes=cell)) if len(cell) == 16 else cell.hex()


def convert_to_plain_types(frame: pl.DataFrame) -> tuple[pl.DataFrame, Categories]:
    """Replace the extension, categorical, binary and object dtypes, and return the categorical columns too."""
    columns, categories = {}, Categories()
    for name in frame.columns:
        column = frame[name].alias("")
        if isinstance(column.dtype, pl.BaseExtension):
            column = _decode_extension(column, column.dtype)
        if column.dtype in (pl.Categorical, pl.Enum):
            categories[name] = column.dtype.categories.to_list() if isinstance(column.dtype, pl.Enum) else None
            column = column.cast(pl.String)
        elif column.dtype == pl.Binary:
            column = pl.Series([None if cell is None else _format_cell(cell) for cell in column], dtype=pl.String)
        elif column.dtype == pl.Object:
            column = _convert_column(column.to_list())
        columns[name] = column
    return pl.DataFrame(columns), categories


def _decode_extension(column: pl.Series, dtype: pl.BaseExtension) -> pl.Series:
    """Return pandas periods and intervals as the text that they have in a frame, and other types as stored."""
    storage, name = column.ext.storage(), dtype.ext_name()
    if name not in ("pandas.period", "pandas.interval"):
        return storage
    import pandas as pd

    metadata, distinct = json.loads(dtype.ext_metadata() or "{}"), storage.drop_nulls().unique()
    if name == "pandas.period":
        frequency = re.sub("[A-Z]+", lambda unit: _RENAMED_FREQUENCIES.get(unit[0], unit[0]), metadata["freq"])
        values = pd.PeriodIndex.from_ordinals(distinct.to_numpy(), freq=frequency)
    else:
        left, right = (pd.Index(bound.to_list()) for bound in distinct.struct.unnest())
        values = pd.IntervalIndex.from_arrays(left, right, metadata["closed"])
    text = pl.DataFrame({"key": distinct, "text": _convert_column(values)})
    return storage.to_frame("key").join(text, on="key", how="left", maintain_order="left")["text"].alias("")
