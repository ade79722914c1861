"""Read a Parquet file in slices, so that memory does not grow with the file."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from stackrun.config.names import normalize_name

_SLICE_CELLS = 2_000_000


def iter_parquet_frames(path: Path, footer: int | None = None) -> Iterator[pl.DataFrame]:
    """Yield all but the last `footer` rows."""
    # Without this setting, polars panics on a time zone that is a fixed offset, such as +05:30.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    with path.open("rb") as file:  # polars would interpret some paths as URLs or glob patterns
        scan = pl.scan_parquet(file)
        if footer:
            scan = scan.head(max(0, scan.select(pl.len()).collect().item() - footer))
        slice_rows, offset = max(1, _SLICE_CELLS // max(1, len(scan.collect_schema()))), 0
        while len(frame := scan.slice(offset, slice_rows).collect()):
            yield pl.DataFrame({column.name: _format_fixed_offset(column.alias("")) for column in frame})
            offset += len(frame)


def read_pandas_categoricals(path: Path) -> list[str]:
    """Return the columns that the file's pandas metadata marks as categorical, including those of integers."""
    with path.open("rb") as file:
        metadata = pl.read_parquet_metadata(file).get("pandas")
    try:
        columns = json.loads(metadata)["columns"] if metadata else []
        categoricals = (column for column in columns if column["pandas_type"] == "categorical")
        return [str(column.get("field_name") or column["name"]) for column in categoricals]
    except ValueError, LookupError, TypeError:  # the cells are readable without the metadata
        return []


def keep_period_ordinals(frame: pl.DataFrame, text_names: Iterable[str]) -> pl.DataFrame:
    """Return the periods outside `text_names` as ordinals, which runs of formats 1 and 2 learned as numbers.

    This applies only to the frequencies that those formats did not convert, and not to years, which are numbers anyway.
    """
    excluded_names = set(map(normalize_name, text_names))

    def is_ordinal(column: pl.Series) -> bool:
        if not isinstance(dtype := column.dtype, pl.BaseExtension) or dtype.ext_name() != "pandas.period":
            return False
        frequency = json.loads(dtype.ext_metadata() or "{}")["freq"]
        return normalize_name(column.name) not in excluded_names and not re.match(
            r"\d*[YA]|(Q-DEC|M|D|h|min|s)$", frequency
        )

    return pl.DataFrame([column.ext.storage() if is_ordinal(column) else column for column in frame])


def _format_fixed_offset(column: pl.Series) -> pl.Series:
    """Convert timestamps with a fixed UTC offset to text, which keeps both the local time and the instant."""
    dtype = column.dtype
    if not isinstance(dtype, pl.Datetime) or not (zone := re.fullmatch(r"([-+])(\d\d):?(\d\d)", dtype.time_zone or "")):
        return column
    instants = column.to_physical().cast(pl.Datetime(dtype.time_unit))
    return instants.dt.offset_by(f"{zone[1].strip('+')}{zone[2]}h{zone[3]}m").cast(pl.String) + zone[0]
