"""Dates such as 9999-12-31 are missing values, and real dates are kept."""

import json
from datetime import date, datetime

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from support import LIGHTGBM

import stackrun
from stackrun.io.frames import convert_to_table
from stackrun.schema.definition import Schema
from stackrun.schema.row_reader import RowReader

ROW_COUNT = 300


def make_dates(start="2020-01-01", end="2024-01-01", row_count=ROW_COUNT):
    first, last = np.datetime64(start), np.datetime64(end)
    return first + np.random.default_rng(0).integers((last - first).astype(int), size=row_count).astype("m8[D]")


def read_days(project, cells, **dataset):
    """Return the feature `days` of a training column."""
    source = project.read(pd.DataFrame({"end": cells, "y": np.arange(len(cells)) / 7}), **dataset)
    assert source.schema.feature_columns[0].parts[0] == "days"
    return source.dataset.task.rows.values[:, 0]


@pytest.mark.parametrize("share", [0.004, 0.9])
@pytest.mark.parametrize(
    ("date_format", "placeholder"),
    [
        *(("%Y-%m-%d", cell) for cell in ("9999-12-31", "9999-01-01 00:00:00", "0001-01-01", "1900-01-01")),
        *(("%Y-%m-%d", cell) for cell in ("1899-12-30", "2999-12-31", "2099-12-31", "1970-01-01", "1753-01-01")),
        *(("%Y-%m-%d", cell) for cell in ("0000-00-00", "0000-00-00 00:00:00", "infinity", "9999-99-99")),
        *(("%m/%d/%Y", cell) for cell in ("12/31/9999", "1/1/0001 12:00:00 AM", "00/00/0000", "1/0/1900")),
        *(("%Y%m%d", cell) for cell in ("99991231", "00010101", "00000000", "0", "19000101")),
        ("%d.%m.%y", "01.01.1900"),
        ("%d %B %Y", "31 December 9999"),
        ("%d-%b-%Y", "31-DEC-4712"),
    ],
)
def test_placeholder_is_missing_at_any_share(project, date_format, placeholder, share):
    dates = make_dates()
    is_placeholder = np.arange(ROW_COUNT) < share * ROW_COUNT
    cells = np.where(is_placeholder, placeholder, pd.DatetimeIndex(dates).strftime(date_format))
    np.testing.assert_array_equal(read_days(project, cells), np.where(is_placeholder, np.nan, dates.astype(int)))


def test_several_placeholders_include_unconventional_repeated_dates(project):
    dates, placeholders = make_dates(), ["1111-11-11", "2222-02-22", "2050-12-31", "9999-12-31", "1900-01-01"] * 3
    days = read_days(project, [*dates.astype(str), *placeholders])
    np.testing.assert_array_equal(days, [*dates.astype(int), *[np.nan] * len(placeholders)])


def test_placeholder_just_before_birth_dates_is_missing(project):
    days = read_days(project, [*make_dates("1905-01-01", "2005-01-01").astype(str), *["1900-01-01"] * 6])
    assert np.isnan(days).tolist() == [False] * ROW_COUNT + [True] * 6


def test_placeholders_among_spreadsheet_day_numbers_are_missing(project):
    days = read_days(project, [0, 1, 2_958_465, *range(45_000, 45_030)], dates=["end"])
    np.testing.assert_array_equal(days, [np.nan] * 3 + list(range(19_431, 19_461)))


@pytest.mark.parametrize(
    "cells",
    [
        [*make_dates("1880-01-01", "1930-01-01").astype(str), *["1900-01-01", "1899-12-30"] * 10],
        [*make_dates("1940-01-01", "2000-01-01").astype(str), *["1970-01-01"] * 10],
        [*make_dates("2030-01-01", "2100-01-01").astype(str), "2099-12-31"],
        [*make_dates().astype(str), "1492-10-12", "2150-03-04", *["1985-06-15"] * 5],
        [*make_dates().astype(str), *make_dates("2990-01-01", "3020-01-01", 30).astype(str)],
        make_dates("0700-01-01", "0900-01-01").astype(str),
        [f"{year}-01-01" for year in range(1900, 2101, 10)] * 3,
        [f"{year}-01-01" for year in range(1970, 2020)] * 3,
        [f"1899-12-30 {hour:02}:00:00" for hour in range(24)],
    ],
)
def test_real_dates_are_kept(project, cells):
    expected = np.array(cells, "datetime64[s]").astype(int) / 86400
    np.testing.assert_array_equal(read_days(project, cells), expected)


def test_mostly_zero_durations_are_not_dates(project):
    cells = ["00:00:00"] * 95 + ["01:30:00"] * 5
    assert (
        project.read(pd.DataFrame({"wait": cells, "y": np.arange(100) / 7})).schema.feature_columns[0].role == "number"
    )


def test_every_interface_reads_a_placeholder_as_missing(project):
    dates = make_dates()
    frame = pl.DataFrame({"end": dates, "y": dates.astype(int) / 100}).with_row_index()
    end = pl.when(pl.col("index") % 10 == 0).then(date(9999, 12, 31)).otherwise("end")
    frame.select(end.alias("end"), "y").write_parquet("train.parquet")
    output = project.try_fit(dataset={"path": "train.parquet"}, base_models=["ridge", LIGHTGBM])
    assert "9999-12-31" in output.err
    run = stackrun.load(output.parse_json()["run_dir"])
    placeholders = [datetime(9999, 12, 31, 23, 59, 59), datetime(1, 1, 1), datetime(1900, 1, 1)]
    moments = [None, *placeholders, datetime(2022, 5, 6), datetime(2061, 5, 6)]
    expected = run.predict(pl.DataFrame({"end": [None] * 4 + moments[4:]}), use="ridge")
    assert expected[5] > expected[4] + 50
    texts = [moment and moment.isoformat() for moment in moments]
    project.write("new.csv", pd.DataFrame({"end": texts, "unused": 1}))
    typed = np.array(moments, "datetime64[us]")
    for data in (pl.DataFrame({"end": moments}), pd.DataFrame({"end": typed}), [{"end": t} for t in texts], "new.csv"):
        np.testing.assert_allclose(run.predict(data, use="ridge"), expected)
    assert project.run_cli("ship", "latest", "--use", "ridge", "--out", "shipped").status == 0
    session = onnxruntime.InferenceSession("shipped/model.onnx")
    seconds = np.where(np.isnat(typed), np.nan, typed.astype("datetime64[s]").astype(int))
    (model_input,) = session.get_inputs()
    shipped = session.run(None, {"end": seconds.reshape(-1, *model_input.shape[1:])})[0]
    np.testing.assert_allclose(shipped.ravel(), expected, rtol=1e-4)


def test_time_column_refuses_a_placeholder(project):
    cells = [*make_dates().astype(str), "9999-12-31"]
    data = pd.DataFrame({"day": cells, "y": np.arange(len(cells)) / 7})
    assert project.try_fit(data, {"time": "day"}).assert_failed("line 302", "'9999-12-31' is a placeholder")


def test_schema_without_placeholders_keeps_every_date(project):
    run = project.fit(pd.DataFrame({"end": make_dates().astype(str), "y": np.arange(ROW_COUNT) / 7}))
    stored = json.loads((run.folder / "schema.json").read_text())
    del stored["columns"][0]["placeholder_days"]
    (run.folder / "schema.json").write_text(json.dumps(stored))
    reader = RowReader.from_schema(Schema.from_run(run.folder, run.report))
    assert reader.read(convert_to_table({"end": ["9999-12-31"]})).values[0, 0] == 2_932_896
