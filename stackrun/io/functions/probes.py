"""Synthetic rows with values that training may lack: missing values, outliers, sentinels and unseen levels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

_MAX_COLUMN_GROUPS = 24
_MAX_COUNTED_ROWS = 10_000
_NUMERIC_SENTINELS = (0.0, -1.0, -999.0, 999.0)
_TEXT_SENTINELS = ("", "?", "unknown", "Unknown")


@dataclass(frozen=True)
class Probe:
    """Three frames of equal shape and dtypes, which differ only in the probed columns."""

    rows: pd.DataFrame  # with synthetic values
    original_rows: pd.DataFrame
    constant_rows: pd.DataFrame  # with the column's least frequent value, which changes its mode, mean and quantiles


def group_columns(names: Sequence[str]) -> list[list[str]]:
    """Return the sets of columns to probe together: one column each, unless that needs too many calls.

    A wide table gets two random partitions, so a column is seldom in the same set as its `groupby` key in both.
    """
    if len(names) <= 2 * _MAX_COLUMN_GROUPS:
        return [[name] for name in names]
    rng = np.random.default_rng(0)
    return [group.tolist() for _ in range(2) for group in np.array_split(rng.permutation(names), _MAX_COLUMN_GROUPS)]


def generate_probes(frame: pd.DataFrame, row_indices: np.ndarray, names: Sequence[str]) -> Iterator[Probe]:
    """Yield one Probe of the rows `row_indices` of `frame` for each kind of synthetic value in the columns `names`."""
    # A later file has an int64 or bool column as float64 in the rows that its type cannot represent.
    cast_names = [name for name in names if frame[name].dtype.kind in "ib"]
    sample = frame.iloc[row_indices].reset_index(drop=True)
    original_rows = _replace_columns(sample, {name: sample[name].astype(float) for name in cast_names})
    constants = {
        name: frame[name]
        .iloc[[_find_rarest_value(frame[name])] * len(sample)]
        .astype(original_rows[name].dtype)
        .set_axis(sample.index)
        for name in names
    }
    constant_rows = _replace_columns(original_rows, constants)
    for generate_values in (_generate_missing_values, _generate_unseen_values, _generate_sentinels):
        columns = {name: values for name in names if (values := generate_values(original_rows[name])) is not None}
        if columns:
            yield Probe(_replace_columns(original_rows, columns), original_rows, constant_rows)


def _replace_columns(frame: pd.DataFrame, columns: dict[str, pd.Series]) -> pd.DataFrame:
    result = frame.copy(deep=False)
    for name, values in columns.items():  # assign() would reject a column named "self"
        result[name] = values
    return result


def _find_rarest_value(column: pd.Series) -> int:
    """Return the position of the least frequent value: the largest of several, since mode() takes the smallest."""
    if column.dtype == object or not column.iloc[:_MAX_COUNTED_ROWS].count():  # lists are unhashable
        return 0
    codes = pd.factorize(column.iloc[:_MAX_COUNTED_ROWS], sort=True)[0]
    counts = np.bincount(codes[codes >= 0])
    return int((codes == len(counts) - 1 - counts[::-1].argmin()).argmax())


def _generate_missing_values(column: pd.Series) -> pd.Series:
    return column.mask(np.ones(len(column), bool))


def _generate_unseen_values(column: pd.Series) -> pd.Series | None:
    """Return new levels, or outliers on both sides whose magnitudes grow geometrically."""
    factors = np.geomspace(2, 1000, len(column)) * np.resize([-1, 1], len(column))
    if column.dtype.kind == "f":
        return pd.Series(factors * (np.nan_to_num(column.abs().max()) + 1))
    if column.dtype.kind in "Mm":
        return column + pd.to_timedelta(np.round(30 * factors), "D").astype("timedelta64[us]")
    if isinstance(column.dtype, pd.StringDtype):
        return column.fillna("") + pd.Series([f"x{index}" for index in range(len(column))], dtype=column.dtype)
    return None


def _generate_sentinels(column: pd.Series) -> pd.Series | None:
    if column.dtype.kind == "f":
        return pd.Series(np.resize(_NUMERIC_SENTINELS, len(column)))
    if isinstance(column.dtype, pd.StringDtype):
        return pd.Series(np.resize(_TEXT_SENTINELS, len(column)), dtype=column.dtype)
    return None
