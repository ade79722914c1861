"""A record is parsed like a one-row file, independently of the other records in its batch."""

import random
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import LIGHTGBM, Project, make_table

import stackrun
from stackrun import InputError
from stackrun.core.task import Rows
from stackrun.io.files import ReadHints, read_table
from stackrun.io.records import build_record_table
from stackrun.schema.cells import MAX_SHORT_LENGTH, normalize_cells, read_texts
from stackrun.schema.dates import compute_date_part
from stackrun.schema.definition import Column
from stackrun.schema.levels import make_unseen_predicate
from stackrun.schema.row_reader import RowReader
from stackrun.schema.table import RowError

PLAIN_VALUES = {
    "price": [3, -2.5, 0, 1e20, None],
    "share": [0.25, None],
    "power": [74, 61.5],
    "flag": [True, False, 1, None],
    "wait": [None],
    "shop": ["north", "7", 7, 7.0, "", None, "nowhere", 12345],
    "day": ["2024-02-29", "2021-03-04T05:06", "1969-12-31 23:59:59.125Z", "2021-03-04T23:06:07+09:00", None],
    "note": ["very good value", "très bon", "", None],
}
FORMATTED_VALUES = {
    "price": ["1.234", "1,234", "1,5", "2.5", "$1,200.50", "(3)", "n/a", "", -999, "-999", 1e300, 10**30, "abc", True],
    "share": ["12%", "1,5 %", "150%", 47, "47", 1.5],
    "power": ["74 bhp", "1,234 bhp", "null bhp", "3 kg"],
    "flag": ["TRUE", "maybe"],
    "wait": ["2h 50m", "1:30", 5],
    "shop": ["NORTH", " north", "7.0", "07", "7e0", "-999.0", "NA", 2.5, True],
    "day": ["01/02/2024", "13/02/2024", "02/13/2024", "01.02.2024", "3 Mar 21", "2023-02-30", "1900-01-01", 45000],
    "note": ["N/A", " padded\xa0text ", "e\u0301", 12, 1.5],
}


def make_training_frame(mark, day_format):
    rng, row_count = np.random.default_rng(0), 120
    words = ["very", "good", "bad", "value", "slow", "quick", "parcel", "came", "late", "again"]
    columns = {
        "price": [f"{number:.2f}".replace(".", mark) for number in rng.normal(50, 20, row_count)],
        "share": [f"{number}%" for number in rng.integers(1, 90, row_count)],
        "power": [f"{number} bhp" for number in rng.integers(50, 200, row_count)],
        "flag": rng.choice(["true", "false"], row_count),
        "wait": [f"{number // 60}h {number % 60}m" for number in rng.integers(60, 600, row_count)],
        "shop": rng.choice(["north", "south", "7", ""], row_count),
        "day": pd.to_datetime(rng.integers(1.5e9, 1.7e9, row_count), unit="s").strftime(day_format),
        "note": [" ".join(rng.choice(words, 8)) for _ in range(row_count)],
    }
    return pd.DataFrame(columns).assign(y=rng.integers(0, 2, row_count))


@pytest.fixture(params=[(",", ".", "%Y-%m-%d %H:%M"), (";", ",", "%d/%m/%Y %H:%M")], ids=str)
def schema(request, project):
    separator, mark, day_format = request.param
    content = make_training_frame(mark, day_format).to_csv(index=False, sep=separator)
    return project.read(content, missing=["-999", "1900-01-01"], numbers=["flag"], texts=["note"]).schema


def read_records(schema, records):
    names = [column.name for column in schema.feature_columns]
    return RowReader.from_schema(schema).read(build_record_table(records, names, separator=schema.separator))


def read_as_file(project: Project, schema, record):
    """Return None if the file is rejected. Floats are written with no decimal mark, so that they imply none."""

    def format_value(name, value):
        if isinstance(value, float) and name in ("price", "share", "power"):
            _, digits, exponent = Decimal(repr(value)).as_tuple()
            return f"{'-' * (value < 0)}{''.join(map(str, digits))}e{exponent}"
        return "" if value is None else str(value)

    cells = {name: [format_value(name, value)] for name, value in record.items()} | {"other": ["x"]}
    name = project.write("one.csv", pd.DataFrame(cells).to_csv(index=False, sep=schema.separator))
    reader = RowReader.from_schema(schema)
    try:
        return reader.read(read_table(project.directory / name, reader.conventions.spec, ReadHints(list(record), True)))
    except InputError:
        return None


@pytest.mark.slow
def test_each_record_matches_its_one_row_file(project, schema):
    rng = random.Random(1)
    cases = [(name, value) for name in PLAIN_VALUES for value in (*PLAIN_VALUES[name], *FORMATTED_VALUES[name])]
    records = [
        {key: rng.choice(values) for key, values in PLAIN_VALUES.items()} | {name: value} for name, value in cases
    ]
    marks = ["1.234", "1,234", "1,5", "2.5"]
    records += [records[0] | {"price": a, "power": f"{b} bhp"} for a in marks for b in marks]
    accepted, rejected = [], []
    for record in records:
        if (expected := read_as_file(project, schema, record)) is None:
            rejected.append(record)
            continue
        accepted.append((record, expected))
        rows = read_records(schema, [record])
        np.testing.assert_allclose(rows.values, expected.values, rtol=1e-15, err_msg=str(record))
        assert rows.texts.tolist() == expected.texts.tolist(), record
    assert len(accepted) > 60 and len(rejected) >= 7
    rng.shuffle(accepted)
    batch = read_records(schema, [record for record, _ in accepted])
    np.testing.assert_allclose(batch.values, np.vstack([rows.values for _, rows in accepted]), rtol=1e-15)
    assert batch.texts.tolist() == [rows.texts[0].tolist() for _, rows in accepted]
    for record in rejected:
        neighbors = [neighbor for neighbor, _ in accepted[:9]]
        with pytest.raises(RowError, match=r"row 5, column") as caught:
            read_records(schema, [*neighbors[:5], record, *neighbors[5:]])
        assert caught.value.row == 5 and repr(caught.value.column) in str(caught.value)


def test_short_and_long_tables_give_the_same_rows_and_counts(schema):
    """A table longer than `MAX_SHORT_LENGTH` takes none of the paths for few rows."""
    values = PLAIN_VALUES | {"shop": PLAIN_VALUES["shop"] + FORMATTED_VALUES["shop"], "price": [3, -999, 1e300, None]}
    values["day"] = [*values["day"], "0001-01-01", "9999-12-31T23:59:59Z", "1900-01-01", ""]
    records = [{name: cells[index % len(cells)] for name, cells in values.items()} for index in range(18)]
    names, repeat_count = list(values), MAX_SHORT_LENGTH // len(records) + 1
    short_reader, long_reader = RowReader.from_schema(schema), RowReader.from_schema(schema)
    short = Rows.concatenate([short_reader.read(build_record_table([record], names)) for record in records])
    long = long_reader.read(build_record_table(records * repeat_count, names))[: len(records)]
    np.testing.assert_array_equal(short.values, long.values)
    assert short.texts.tolist() == long.texts.tolist()
    assert long_reader.unseen_counts["shop"] == repeat_count * short_reader.unseen_counts["shop"] > 0
    assert long_reader.overflow_counts["price"] == repeat_count * short_reader.overflow_counts["price"] > 0


def test_texts_are_normalized_like_levels():
    cells = [f"{chr(code)}e\u0301 x{chr(code)}" for code in range(0x3100)]
    assert read_texts(pl.Series(cells), []).tolist() == normalize_cells(pl.Series(cells)).to_list()


def test_date_parts_match_pandas():
    seconds = np.r_[np.random.default_rng(0).uniform(-6e10, 2.5e11, 2000).round(), 0, -1, 951782400, np.nan]
    dates = pd.DatetimeIndex(seconds.astype("datetime64[s]"))
    expected = {"year": dates.year, "month": dates.month, "day": dates.day, "weekday": dates.day_of_week + 1}
    for part, values in expected.items():
        np.testing.assert_array_equal(compute_date_part(seconds, part), values)


@pytest.mark.parametrize(
    "levels", [["", "A b", "7", "1.5", "É"], ["no", "yes"], ["2024-01-31", "10:30:00", "PT1H", "inf"]], ids=str
)
def test_unseen_predicate_has_no_false_positives(levels):
    column, missing = Column("c", "category", levels=levels), ["Not  Given", "-1"]
    cells = [
        "a B",
        " A b",
        "7.00",
        "+7",
        "1.50",
        "é",
        "E\u0301",
        "Y",
        "0.0",
        "TRUE",
        "not given",
        "-1.0",
        "NaN",
        "#REF!",
    ]
    cells += ["2024-01-31T00:00:00", "10:30:00.000", "3600 seconds", "Infinity", "1e999", "new", "8", "N123"]
    unseen = list(filter(make_unseen_predicate(levels, missing), cells))
    assert unseen[-3:] == cells[-3:] and column.encode_levels(pl.Series(unseen), missing)[1] == len(unseen)


def test_python_types_match_their_text_form(schema):
    base = {name: values[0] for name, values in PLAIN_VALUES.items()}
    cases = [
        *(("price", value, 2.5) for value in (np.float32(2.5), Decimal("2.5"))),
        *((name, value, None) for name in PLAIN_VALUES for value in (float("nan"), pd.NA, pd.NaT)),
        ("price", float("inf"), None),
        ("price", 10**400, None),
        ("shop", np.int64(7), "7"),
        ("wait", timedelta(minutes=-90), "-1:30"),
        ("wait", pd.Timedelta(hours=2), "2h"),
        ("day", date(2021, 3, 4), "2021-03-04"),
        *(("day", parse("2021-03-04T05:06"), "2021-03-04 05:06") for parse in (datetime.fromisoformat, pd.Timestamp)),
        ("day", np.datetime64("2021-03-04T05:06", "ns"), "2021-03-04 05:06"),
    ]
    typed, from_text = (read_records(schema, [base | {case[0]: case[side]} for case in cases]) for side in (1, 2))
    np.testing.assert_array_equal(typed.values, from_text.values)
    assert typed.texts.tolist() == from_text.texts.tolist()


def test_record_predictions_match_file_predictions(project):
    data = make_table(mixed=True)
    run = project.fit(data, base_models=[LIGHTGBM, "ridge"])
    records, expected = data.to_dict("records"), run.predict_proba("train.csv")
    np.testing.assert_allclose(run.predict_proba(records), expected, atol=1e-12)
    np.testing.assert_allclose(run.predict_proba(data.to_dict("list")), expected, atol=1e-12)
    uppercase = {name.upper(): value for name, value in records[3].items()} | {"tags": [1, 2]}
    np.testing.assert_allclose(run.predict_proba(uppercase), expected[3:4], atol=1e-12)
    assert run.predict(records[3]).tolist() == [run.predict("train.csv")[3]]
    with pytest.warns(UserWarning, match="1 in 'colour'"):
        run.predict(records[1] | {"colour": "mauve"})
    invalid_inputs = {
        "row 1, column 'x0': the record lacks it.*'x00'": [records[0], {"x00": 1}],
        "row 0, column 'x1': expected a single value": records[0] | {"x1": [1]},
        "row 1: a record maps": [records[0], 5],
        "no rows": [],
    }
    for message, invalid_input in invalid_inputs.items():
        with pytest.raises(InputError, match=message):
            run.predict(invalid_input)


def test_pipeline_gets_unseen_labels_from_records_and_files(project):
    data = make_table(mixed=True)
    lengths = FunctionTransformer(lambda frame: frame[["x0"]].assign(length=frame["colour"].str.len().fillna(0)))
    model = {"model": make_pipeline(lengths, LogisticRegression()), "preprocess": "frame"}
    run = stackrun.fit({"dataset": {"target": "y"}, "base_models": [model], "folds": 3}, data, jobs=1)
    new = data[:4].assign(x0=0, colour=["mauve", " aquamarine ", "RED", None])
    with pytest.warns(UserWarning, match="2 in 'colour'"):
        probabilities = run.predict_proba(new.to_dict("records"))
        np.testing.assert_allclose(probabilities, run.predict_proba(project.write("new.csv", new)), atol=1e-12)
    assert len(set(probabilities[:, 0])) == 4


def test_model_error_names_the_record(project):
    run = project.fit(base_models=[{"model": "logistic_regression", "preprocess": "none"}])
    records = make_table().to_dict("records")[:7]
    records[4]["x2"] = None
    with pytest.raises(InputError, match="row 4, column 'x2': a model refused"):
        run.predict(records)
    with pytest.raises(InputError, match=r"new\.csv, line 6, column 'x2': a model refused"):
        run.predict(project.write("new.csv", pd.DataFrame(records)))
