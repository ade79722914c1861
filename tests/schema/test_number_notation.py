"""Decimal marks, unparsed cells, percent signs and integer codes give the written value, or an error that names it."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest

import stackrun
from stackrun import InputError
from stackrun.config.specs import DatasetSpec
from stackrun.io.files import ReadHints, read_table
from stackrun.io.frames import convert_to_table
from stackrun.io.records import build_record_table
from stackrun.schema.row_reader import RowReader
from stackrun.schema.target import read_target_values

AMOUNTS = [1024, 850, *range(310, 3000, 23)]
LONG_CODES = [310_000_000_000_000_001 + 10 * index for index in range(12)]


def format_grouped(amount, template="{}"):
    return template.format(f"{amount:,}".replace(",", "."))


def read_feature(project, cells, other_cell=None, **dataset):
    """Read `cells` as the column v, beside a column that starts with `other_cell`."""
    other_cells = [other_cell or "2", *(str(index % 5) for index in range(1, len(cells)))]
    frame = pl.DataFrame({"v": list(cells), "w": other_cells, "y": np.resize(["a", "b"], len(cells))})
    return project.read(frame.write_csv(), **dataset)


def read_target(project, cells, **dataset):
    return project.read(pl.DataFrame({"x": np.arange(len(cells)) % 7, "y": list(cells)}).write_csv(), **dataset)


def get_feature_values(source):
    return source.dataset.task.rows.values[:, 0].tolist()


def get_warnings(source):
    return {notice.kind: notice.text for notice in source.dataset.notices}


@pytest.fixture(params=["file", "frame", "record"])
def read_new_cell(request, project):
    """Return a function that reads one new cell of the column v, through each interface."""

    def read_cell(schema, cell, other_cell="2", **overrides):
        record, reader = {"v": cell, "w": other_cell}, RowReader.from_schema(schema, overrides)
        if request.param == "record":
            return reader.read(build_record_table([record], list(record), separator=schema.separator)).values[0, 0]
        if request.param == "frame":
            return reader.read(convert_to_table(pl.DataFrame([record]))).values[0, 0]
        path = project.directory / project.write("later.csv", pl.DataFrame([record]).write_csv())
        return reader.read(read_table(path, reader.conventions.spec, ReadHints(list(record), True))).values[0, 0]

    return read_cell


@pytest.mark.parametrize("other_cell", [None, "-23.55"])
@pytest.mark.parametrize("template", ["R$ {}", "{} €", "{}", "{} km", "kr {}"])
def test_dot_thousands_are_rejected_until_decimal_is_set(project, template, other_cell):
    cells = [format_grouped(amount, template) for amount in AMOUNTS]
    with pytest.raises(InputError, match=r"line 2.*dataset\.decimal"):
        read_feature(project, cells, other_cell)
    assert get_feature_values(read_feature(project, cells, other_cell, decimal=",")) == AMOUNTS
    assert get_feature_values(read_feature(project, cells, other_cell, decimal="."))[:2] == [1.024, 850]


@pytest.mark.parametrize(
    "cells", [["R$ 1.024", "R$ 2.517"], [f"{index}.024 km" for index in range(1, 7)], ["150.000", "89.900"]], ids=str
)
def test_amounts_that_all_have_a_thousands_mark_are_rejected(project, cells):
    with pytest.raises(InputError, match=r"dataset\.decimal"):
        read_feature(project, cells)
    assert get_feature_values(read_feature(project, cells, "2,5"))[0] > 1000


def test_measurements_with_three_decimals_need_no_key(project, read_new_cell):
    source = read_feature(project, ["1.024", "12.517", "0", "3.250"])
    assert get_feature_values(source) == [1.024, 12.517, 0, 3.25]
    assert read_new_cell(source.schema, "1.500") == 1.5


@pytest.mark.parametrize("template", ["R$ {}", "{}"])
@pytest.mark.parametrize(("largest", "dataset"), [(999, {"decimal": ","}), (1_200_000, {})])
def test_new_cell_keeps_the_decimal_mark_of_its_column(project, read_new_cell, template, largest, dataset):
    source = read_feature(project, [format_grouped(amount, template) for amount in (850, largest)], "-23.55", **dataset)
    assert read_new_cell(source.schema, template.format("1.024"), "-23.55") == 1024
    assert read_new_cell(source.schema, template.format("1.024"), "-23,55", decimal=".") == 1.024


def test_a_run_stored_without_a_decimal_mark_keeps_its_rule(project, read_new_cell):
    schema = read_feature(project, ["R$ 850", "R$ 900"]).schema
    with pytest.raises(InputError, match=r"dataset\.decimal"):
        read_new_cell(schema, "R$ 1.024")
    stored = replace(schema, columns=[replace(column, decimal=None) for column in schema.columns])
    assert read_new_cell(stored, "R$ 1.024") == 1.024


def test_a_file_with_another_separator_does_not_inherit_the_decimal_mark(project):
    reader = RowReader.from_schema(read_feature(project, ["1.5", "2.5"]).schema)
    path = project.directory / project.write("later.tsv", "v\tw\n1,234\t2\n")
    with pytest.raises(InputError, match=r"dataset\.decimal"):
        reader.read(read_table(path, reader.conventions.spec, ReadHints(["v", "w"], True)))


def test_one_cell_does_not_override_the_decimal_key(project):
    with pytest.raises(InputError, match=r"line 4.*'12\.5'.*dataset\.decimal"):
        read_feature(project, ["1.024", "2.500", "12.5", "850"], decimal=",")


@pytest.mark.parametrize(("cells", "day_first"), [(["03/04/1970", "05/06/1970"], True), (["04.03.1970"] * 2, False)])
def test_the_day_first_key_takes_precedence_over_other_columns_and_dots(project, cells, day_first):
    frame = pl.DataFrame({"v": [*cells, None], "w": ["01/25/1970", "01/26/1970", "01/27/1970"], "y": ["a", "b", "a"]})
    assert get_feature_values(project.read(frame.write_csv(), day_first=day_first))[0] == 92


def test_new_target_keeps_its_notation(project):
    schema = read_target(project, [format_grouped(amount, "R$ {}") for amount in AMOUNTS], decimal=",").schema
    reader = RowReader.from_schema(schema)
    table = convert_to_table({"x": ["2.5"], "y": ["R$ 1.024"]})
    reader.read(table)
    assert read_target_values(table, schema, reader.conventions).tolist() == [1024]


@pytest.mark.parametrize("read_column", [read_feature, read_target])
@pytest.mark.parametrize("unparsed_count", [1, 20, 900])
@pytest.mark.parametrize(
    ("template", "unparsed_template"),
    [
        ("{}", "{0} - {0}5"),
        ("{}", "about {}"),
        ("{}", "on request"),
        ("{}", "{0}x{0}"),
        ("INR {}", "call"),
        ("{} sq ft", "{0} - {0}5 sq ft"),
        ("R$ {} /venda", "Sob consulta"),
        ("{} € per calendar month, bills included", "ask the owner"),
    ],
)
def test_unparsed_cells_among_numbers_are_named(project, read_column, unparsed_count, template, unparsed_template):
    amounts = np.random.default_rng(0).integers(400, 4500, 1000)
    cells = [
        (unparsed_template if row < unparsed_count else template).format(amount) for row, amount in enumerate(amounts)
    ]
    with pytest.raises(InputError, match=rf"line 2, .*{cells[0].removesuffix(' sq ft')}"):
        read_column(project, cells)


@pytest.mark.parametrize(
    "unit", [" /venda", " per calendar month with bills", " l/100 km", " €/m²", "% p.a.", " (net)"]
)
def test_a_unit_of_any_length_gives_a_regression_target(project, unit):
    source = read_target(
        project, [*(f"{amount}{unit}" for amount in AMOUNTS), "Sob consulta"], missing=["Sob consulta"]
    )
    assert source.dataset.task.targets.values.tolist() == AMOUNTS
    assert not source.schema.classes


def test_amounts_without_a_common_unit_are_not_silently_labels(project):
    cells = [f"from ${amount} a month" for amount in AMOUNTS]
    with pytest.raises(InputError, match=r"'from \$1024 a month'.*dataset\.task"):
        read_target(project, cells)
    assert len(read_target(project, cells, task="classification").schema.classes) == len(set(cells))
    assert "'from $1024 a month'" in get_warnings(read_feature(project, cells * 4))["likely_numbers"]


def test_few_prices_are_a_regression_target(project):
    assert read_target(project, ["$5", "$10", "$20"] * 4).dataset.task.targets.values[:3].tolist() == [5, 10, 20]


@pytest.mark.parametrize(
    "cells",
    [[f"PC {17000 + index}" if index % 4 == 0 else str(3000 + index) for index in range(90)], ["1", "2", "3", "more"]],
    ids=["tickets", "counts"],
)
def test_codes_among_numbers_are_a_category_with_a_warning(project, cells):
    source = read_feature(project, cells * 4)
    assert set(source.schema.feature_columns[0].levels) == set(cells)
    assert "dataset.categories" in get_warnings(source)["likely_numbers"]
    assert not get_warnings(read_feature(project, cells * 4, categories=["v"]))


def test_many_distinct_comments_do_not_make_numbers_a_category(project):
    random = np.random.default_rng(0)
    comments = ["".join(random.choice(list("abcdefgh"), 8)) for _ in range(2 * len(AMOUNTS))]
    with pytest.raises(InputError, match=comments[0]):
        read_feature(project, [*comments, *map(str, AMOUNTS)])


@pytest.mark.parametrize("template", ["{}.0", " {}", "{:,}", "Lot {}"])
def test_formatted_long_codes_stay_distinct(project, template):
    source = read_feature(project, [template.format(code) for code in LONG_CODES * 3])
    assert get_feature_values(source) == list(range(12)) * 3


def test_a_level_that_is_stored_as_a_bytes_literal_matches_its_text(project, read_new_cell):
    assert read_new_cell(read_feature(project, ["b'north'", "b'south'"] * 2).schema, "south") == 1


def test_titles_that_are_numbers_do_not_make_a_numeric_column(project):
    random = np.random.default_rng(0)
    titles = ["".join(random.choice(list("abcdefgh"), 8)) for _ in range(200)] + list(map(str, range(1980, 2010)))
    source = read_feature(project, titles * 2)
    assert source.schema.feature_columns[0].role == "category"
    assert not get_warnings(source)


@pytest.mark.parametrize("extra_labels", [[], ["other"]])
def test_zero_padded_codes_are_classes(project, extra_labels):
    labels = [f"{code:03}" for code in range(7, 200, 6)] + extra_labels
    assert read_target(project, labels * 2).schema.classes == labels


def test_user_keys_and_categorical_types_choose_the_task(project):
    codes = list(range(7, 200, 6)) * 5
    assert len(read_target(project, codes, categories=["y"]).schema.classes) == 33
    assert not read_target(project, [f"{code:03}" for code in codes], task="regression").schema.classes
    assert not read_target(project, [1, 2, 3] * 5, numbers=["y"]).schema.classes
    frame = pd.DataFrame({"x": np.array(codes) / 2, "y": pd.Categorical(codes)})
    with pytest.warns(match="alone explains"):
        run = stackrun.fit({"dataset": {"target": "y"}, "base_models": ["decision_tree"], "folds": 2}, frame, jobs=1)
    assert run.predict(frame).tolist() == codes


@pytest.mark.parametrize("first_code", [310_000_001, 4_006_381_333_901, LONG_CODES[0], 9 * 10**18, 10**24])
def test_long_codes_stay_distinct(project, read_new_cell, first_code):
    codes = [first_code + index for index in range(12)]
    source = read_feature(project, list(map(str, codes)) * 3)
    assert get_feature_values(source) == list(range(12)) * 3
    assert read_new_cell(source.schema, codes[5]) == 5
    assert read_new_cell(source.schema, f"0{codes[5]}") == 5
    assert read_target(project, list(map(str, codes)) * 3).schema.classes == list(map(str, codes))


def test_an_unseen_long_code_matches_no_neighbor(project, read_new_cell):
    codes = [str(LONG_CODES[0]), str(2 * LONG_CODES[0])] * 3
    assert np.isnan(read_new_cell(read_feature(project, codes).schema, LONG_CODES[1]))
    schema = read_target(project, codes).schema
    table = convert_to_table({"y": LONG_CODES[:2]})
    assert read_target_values(table, schema, RowReader.from_schema(schema).conventions).tolist() == [0, -1]


@pytest.mark.parametrize(
    "values",
    [
        [1_700_000_000 + 60 * index for index in range(40)] * 4,
        [(1_700_000_000 + 60 * index) * 10**9 for index in range(40)],
        [20_000_000 + 5_000 * index for index in range(40)] * 4,
        [3 * 10**exponent for exponent in range(4, 22)] * 2,
    ],
    ids=["seconds", "nanoseconds", "prices", "magnitudes"],
)
def test_timestamps_and_large_amounts_stay_numbers(project, values):
    source = read_feature(project, list(map(str, values)))
    assert np.ldexp(get_feature_values(source), -source.schema.feature_columns[0].exponent).tolist() == list(
        map(float, values)
    )


def test_long_labels_ids_and_groups_keep_every_digit(project):
    frame = pd.DataFrame({"code": LONG_CODES * 10, "y": LONG_CODES[::-1] * 10})
    frame["id"], frame["group"] = LONG_CODES[0] + frame.index, LONG_CODES[0] + frame.index // 4
    dataset = {"id": "id", "group": "group", "test_size": 0}
    assert project.prepare(frame, dataset).plan.targets.count_units() == 30
    run = project.fit(frame, dataset)
    assert run.predict(frame).tolist() == run.predict(frame.to_dict("records")).tolist() == frame.y.tolist()
    run.ship(project.directory / "shipped")
    session = onnxruntime.InferenceSession(project.directory / "shipped/model.onnx")
    labels = session.run(None, {"code": frame.code.astype(str).to_numpy(object)})[0]
    assert list(map(int, labels)) == frame.y.tolist()
    readers = {"csv": pl.read_csv, "json": pl.read_json, "parquet": pl.read_parquet}
    readers["xlsx"] = lambda path: read_table(path, DatasetSpec(), ReadHints()).frame
    for suffix, read_output in readers.items():
        assert project.run_cli("predict", "latest", "train.csv", "--out", f"out.{suffix}").status == 0
        output = read_output(project.directory / f"out.{suffix}")
        for name in ("id", "y"):
            assert output[name].cast(pl.Int64).to_list() == frame[name].tolist(), suffix


@pytest.mark.parametrize(
    ("percentages", "accepted", "rejected"),
    [
        (range(100), [0, 0.09, 0.995], [1, 1.5, 2, 9, "9", -9, 10]),
        (range(6), [0.03], [0.5, 1, 3]),
        (range(5, 45), [0.47, 0.9], [1, 4]),
        (range(0, 131, 10), [1, 1.4], [2, 9]),
    ],
    ids=str,
)
def test_a_percentage_without_its_sign_is_rejected(project, read_new_cell, percentages, accepted, rejected):
    schema = read_feature(project, [f"{percentage}%" for percentage in percentages]).schema
    assert [read_new_cell(schema, cell) for cell in (*accepted, "900%")] == [*accepted, 9]
    for cell in rejected:
        with pytest.raises(InputError, match=rf"{cell} would mean"):
            read_new_cell(schema, cell)


def test_signed_percentage_does_not_validate_an_unsigned_one(project):
    cells = [f"{percentage}%" for percentage in range(100)]
    with pytest.raises(InputError, match=r"line 102.*9 would mean 900%"):
        read_feature(project, [*cells, "9"])
    reader = RowReader.from_schema(read_feature(project, cells).schema)
    with pytest.raises(InputError, match=r"row 1.*9 would mean 900%"):
        reader.read(convert_to_table({"v": ["10%", "9"], "w": [1, 2]}))
    schema = read_target(project, cells).schema
    with pytest.raises(InputError, match="9 would mean 900%"):
        read_target_values(convert_to_table({"y": [9]}), schema, RowReader.from_schema(schema).conventions)


def test_a_percent_sign_is_rejected_where_training_had_large_numbers(project, read_new_cell):
    with pytest.raises(InputError, match=r"'47%' would mean 0\.47"):
        read_new_cell(read_feature(project, [3 * index % 41 for index in range(41)]).schema, "47%")
    assert read_new_cell(read_feature(project, [0.05, 0.45]).schema, "47%") == 0.47


@pytest.mark.parametrize("templates", [["{}A"], ["{}a", "{}b"], ["{}1234-0042"], ["{}, 5, 8"], ["{},5,8"], ["{};5"]])
@pytest.mark.parametrize("number_count", [14, 200])
def test_codes_and_lists_among_integers_are_a_category(project, templates, number_count):
    codes = [template.format(number) for template in templates for number in range(1, 10)]
    cells = [*map(str, range(1, number_count + 1)), *codes] * 3
    assert read_feature(project, cells).schema.feature_columns[0].role == "category"


def test_few_integers_beside_frequent_words_are_a_category(project):
    grades = [*map(str, range(1, 13)), "K", "PK"]
    assert set(read_feature(project, grades * 20).schema.feature_columns[0].levels) == set(grades)
    with pytest.raises(InputError, match="'K'"):
        read_feature(project, [*grades[:12] * 20, "K"])


def test_three_decimals_beside_integers_follow_the_other_columns(project, read_new_cell):
    cells = ["3.125", "3.875", "4", "5"]
    source = read_feature(project, cells, "0.33")
    assert get_feature_values(source) == [3.125, 3.875, 4, 5]
    assert read_new_cell(source.schema, "4.125") == 4.125
    for ambiguous_cells, other_cell in ((cells, None), ([*cells, "850"], "0.33"), ([*cells, "3.120"], "0.33")):
        with pytest.raises(InputError, match=r"dataset\.decimal"):
            read_feature(project, ambiguous_cells, other_cell)


@pytest.mark.parametrize("template", ["{} Ford Focus", "{0} Main St, Austin, TX 7{0}"])
def test_names_that_start_with_a_number_have_no_warning(project, template):
    assert not get_warnings(read_feature(project, [template.format(number) for number in range(1900, 2020)] * 4))
