"""A pandas frame and its Parquet file give the same values."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from stackrun.io.frames import convert_to_table
from stackrun.schema.row_reader import RowReader

FREQUENCIES = ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "2W", "D", "3D", "6h", "15min", "s", "ms"]
TIMES = pd.date_range("2024-01-13 05:00", periods=8, freq="37h")
COLUMNS = {
    **{frequency: pd.period_range("2024-01-01", periods=8, freq=frequency) for frequency in FREQUENCIES},
    "integer_interval": pd.interval_range(0, 8),
    "float_interval": pd.interval_range(0.0, 4.0, 8, closed="left"),
    "time_interval": pd.IntervalIndex.from_arrays(TIMES, TIMES + pd.Timedelta(hours=1)),
    "zoned_time": TIMES.tz_localize("Asia/Tokyo"),
    "duration": TIMES - TIMES[0],
    "boolean": pd.array([True, False] * 4),
    "decimal": [Decimal(index) / 8 for index in range(8)],
    "bytes": [b"red", b"blue"] * 4,
}


@pytest.mark.parametrize("name", COLUMNS)
def test_frame_and_parquet_give_the_same_features(project, name):
    values = pd.Series(COLUMNS[name]).iloc[np.arange(24) % 8].reset_index(drop=True)
    frame = pd.DataFrame({"value": values[1:], "y": pd.Series(np.arange(24) / 7)})  # the first value is missing
    frame.to_parquet("data.parquet")
    source = project.read(None, "data.parquet")
    expected = source.dataset.task.rows.values
    assert len(np.unique(expected[1:, 0])) == values.nunique()
    np.testing.assert_allclose(RowReader.from_schema(source.schema).read(convert_to_table(frame)).values, expected)


@pytest.mark.parametrize(("frequency", "expected"), [("W-SUN", [-3, 4]), ("H", [1 / 24, 2 / 24])])
def test_period_is_its_start_under_any_frequency_name(project, frequency, expected):
    dtype = pl.Extension("pandas.period", pl.Int64, json.dumps({"freq": frequency}))
    pl.DataFrame({"value": pl.Series([1, 2]).ext.to(dtype), "y": [0.5, 1.5]}).write_parquet("data.parquet")
    np.testing.assert_allclose(project.read(None, "data.parquet").dataset.task.rows.values[:, 0], expected)


def test_run_that_learned_ordinals_still_reads_them(project):
    weeks = pd.period_range("2024-01-01", periods=30, freq="W")
    run = project.fit(pd.DataFrame({"week": weeks.asi8, "y": np.arange(30) / 7}), base_models=["ridge"])
    pd.DataFrame({"week": weeks}).to_parquet("new.parquet")
    np.testing.assert_array_equal(run.predict("new.parquet"), run.predict("train.csv"))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (pd.array([2**60 + 1, None]), pl.Int64, [2**60 + 1, None]),
        ([2**60 + 1, np.nan], pl.Int64, [2**60 + 1, None]),
        ([1.0, 2.0], pl.Float64, [1, 2]),
        (pd.Series([True, np.nan], dtype=object), pl.Boolean, [True, None]),
        (pd.Series([1, "a", None], dtype=object), pl.String, ["1", "a", None]),
        (pd.Series(list(TIMES[:2]), dtype=object), pl.Datetime("us"), list(TIMES[:2])),
    ],
)
def test_nullable_and_object_columns_keep_their_values(values, dtype, expected):
    column = convert_to_table({"value": values}).get_column("value")
    assert (column.dtype, column.to_list()) == (dtype, expected)
