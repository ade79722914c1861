"""Every supported file format and notation gives the same rows, and an invalid file gives a specific error."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from stackrun import InputError
from stackrun.io import delimited
from stackrun.schema import numbers
from stackrun.schema.cells import FactorizedColumn

HEADER = ["price", "count", "city", "day", "y"]


def make_rows(seed=0, cities=("Zürich", "São Paulo", "Oslo, Norway")):
    random = np.random.default_rng(seed)
    return [
        [
            None if index % 7 == 3 else round(random.normal() * 4000, 2),
            int(random.integers(3000)),
            None if index % 9 == 4 else str(random.choice(cities)),
            date(2020, 1, 1) + timedelta(int(random.integers(700))),
            str(random.choice(["no", "yes"])),
        ]
        for index in range(40)
    ]


def format_csv(
    rows, separator=",", number=str, day="%Y-%m-%d", missing_marker="", header=HEADER, padding="", **options
):
    def format_cell(value):
        if value is None:
            return missing_marker
        if isinstance(value, date):
            return value.strftime(day)
        return number(value) if isinstance(value, int | float) else value

    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, **{"lineterminator": "\n"} | options)
    writer.writerows([[padding + format_cell(value) + padding for value in row] for row in [header, *rows]])
    return buffer.getvalue()


def format_european(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def compress_zip(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("inner.csv", text)
    return buffer.getvalue()


def assert_same_source(first, second):
    np.testing.assert_array_equal(first.dataset.task.rows.values, second.dataset.task.rows.values)
    np.testing.assert_array_equal(first.dataset.task.targets.values, second.dataset.task.targets.values)
    assert first.schema.classes == second.schema.classes
    assert [column.levels for column in first.schema.feature_columns] == [
        column.levels for column in second.schema.feature_columns
    ]


def get_roles(source):
    return {column.name: column.role for column in source.schema.columns}


def test_plain_file_gives_the_written_values(project):
    rows = make_rows()
    source = project.read(format_csv(rows))
    assert get_roles(source) == {"price": "number", "count": "number", "city": "category", "day": "date", "y": "target"}
    levels = source.schema.feature_columns[2].levels
    expected = [
        [
            np.nan if price is None else price,
            count,
            levels.index(city or ""),
            (day - date(1970, 1, 1)).days,
            *day.timetuple()[:3],
            day.isoweekday(),
        ]
        for price, count, city, day, _ in rows
    ]
    np.testing.assert_array_equal(source.dataset.task.rows.values, expected)


FORMAT_OPTIONS = {
    "separator": [",", ";", "\t", "|"],
    "number": [
        str,
        format_european,
        "{:,}".format,
        "{:.6e}".format,
        "${:,}".format,
        lambda v: format_european(v).replace(".", "\xa0"),
        lambda v: f"({-v})" if v < 0 else str(v),
    ],
    "day": ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d", "%Y-%m-%dT00:00:00Z"],
    "missing_marker": ["", "NA", "n/a", "NULL", "?", " ", "-", "#N/A", "NaN", "None"],
    "padding": ["", " "],
    "lineterminator": ["\n", "\r\n", "\r", "\n\n"],
    "quoting": [csv.QUOTE_MINIMAL, csv.QUOTE_ALL],
    "header": [HEADER, [name.upper() for name in HEADER]],
}


@pytest.mark.parametrize("seed", range(80))
def test_any_mix_of_notations_matches_the_plain_file(project, seed):
    random = np.random.default_rng(seed)

    def choose_option(options):
        return options[random.integers(len(options))]

    rows = make_rows(seed)
    text = choose_option(["", "Sales, by city\n\n", "Exported:\t2024\nBy:\tX\n"]) + format_csv(
        rows, **{key: choose_option(options) for key, options in FORMAT_OPTIONS.items()}
    )
    content = (text + choose_option(["", "\n\n", "\nSource: the office\n"])).encode(
        choose_option(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    )
    assert_same_source(project.read(content), project.read(format_csv(rows)))


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("a.csv.gz", gzip.compress),
        ("a.tsv.bz2", bz2.compress),
        ("a.TXT.xz", lzma.compress),
        ("a.zip", compress_zip),
        ("[a]*.csv", bytes),
    ],
)
def test_compressed_files(project, name, compress):
    assert_same_source(
        project.read(compress(format_csv(make_rows()).encode()), name), project.read(format_csv(make_rows()))
    )


def test_korean(project):
    text = format_csv(make_rows(cities=("서울", "부산", "똠방각하")), header=["가격", "수량", "도시", "날짜", "y"])
    assert_same_source(project.read(text.encode("cp949")), project.read(text))


def test_a_declared_encoding_is_used(project):
    text = format_csv(make_rows(cities=("Москва", "Тула")))
    assert_same_source(project.read(text.encode("cp1251"), encoding="cp1251"), project.read(text))


def test_non_ascii_character_late_in_the_file_is_decoded(project):
    source = project.read(("x,y\n" + "ab,0\ncd,1\n" * 30_000 + "café,1\n").encode("cp1252"))
    assert source.schema.feature_columns[0].levels == ["ab", "café", "cd"]


def test_parquet_and_xlsx(project):
    rows = make_rows()
    rows[0][0] = 1 / 3
    frame = pl.DataFrame(rows, HEADER, orient="row")
    frame.write_parquet("a.parquet")
    frame.write_excel("a.xlsx", position="B3", worksheet="Sales")
    for name in ("a.parquet", "a.xlsx"):
        assert_same_source(project.read(None, name), project.read(format_csv(rows)))
    with pytest.raises(InputError, match="'Sales'"):
        project.read(None, "a.xlsx", sheet="Sale")


def test_row_numbers_with_no_header_cell(project):
    assert_same_source(project.read('"x" "y"\n"1" 3.5 "a"\n"2" 4.5 "b"\n'), project.read("x,y\n3.5,a\n4.5,b\n"))


def test_sparse_first_row_is_data_with_a_configured_header(project):
    source = project.read(",,,a\n1.5,2,3,b\n2.5,3,4,a\n", header=["p", "q", "r", "y"])
    assert len(source.dataset.task.rows) == 3


def test_empty_rows_and_columns(project):
    lines = ["," + line + ",," for line in format_csv(make_rows()).splitlines()]
    assert_same_source(
        project.read("\n".join([*lines[:5], "," * 7, "   ", *lines[5:], "," * 7])),
        project.read(format_csv(make_rows())),
    )


def test_quoted_line_breaks_and_unpaired_quotes_across_blocks(project, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 997)
    source = project.read("x,n,y\n" + '"two\nlines",1,a\n5" disk,2,b\n7" disk,3,b\n"say ""hi""",4,a\n' * 2000)
    assert source.schema.feature_columns[0].levels == ['5" disk', '7" disk', 'say "hi"', "two\nlines"]
    assert source.dataset.task.rows.values[:, 1].tolist() == [1, 2, 3, 4] * 2000


@pytest.mark.parametrize(
    ("text", "key", "setting", "first_value"),
    [
        ('x,y\n"1,234",a\n"2,500",b\n', "dataset.decimal", {"decimal": ","}, 1.234),
        ("x;y\n1.234;a\n2.500;b\n", "dataset.decimal", {"decimal": ","}, 1234),
        ("x,y\n03/04/1970,a\n05/06/1970,b\n", "dataset.day_first", {"day_first": True}, 92),
        ("1.5,2.5,a\n2.5,3.5,b\n3.5,1.5,a\n", "dataset.header", {"header": ["x", "z", "y"]}, 1.5),
        (
            "x,y\n" + "".join(f"{i}.5,{i % 2}\n" for i in range(30)) + "about 3,1\n",
            "line 32.*dataset.missing",
            {"missing": ["about 3"]},
            0.5,
        ),
    ],
)
def test_ambiguity_error_names_the_config_key(project, text, key, setting, first_value):
    with pytest.raises(InputError, match=key):
        project.read(text)
    assert project.read(text, **setting).dataset.task.rows.values[0, 0] == first_value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("x,y\n", "no rows"),
        ("x,z,y\n1,2,a\n1,b\n3,4,a\n", "line 3: the row has 2 cells"),
        ("x,z,y\n1,2,a\n1,2,3,b\n3,4,a\n", "line 3: the row has 4 cells"),
        ("x,z,y\n1,2,a\nsee below\n3,4,b\n", "line 3"),
        ("x,z,y\n1,2,a\n3,4,b\n7", "line 4"),
        ('x,y\n1,a\n"2,b\n3,a\n', "line 3: a quote"),
        ("x,y\n3,5,a\n4,25,b\n", "line 2: the row has 3 cells"),
        ("x,x,y\n1,2,a\n", "two columns are named 'x'"),
        ("x,yy\n1,a\n2,b\n", "Did you mean 'yy'"),
        ("k,x,y\nu,1,1\nv,2,2\nu,3,3\nTotal,6,6\n", "line 5.*totals"),
        ("x,y\n1,a\n2,a\n", "same target"),
        ("x,y\n1,a\n1,b\n", "no column is left"),
        ("x,y\n" + "".join(f"{i}.5,c{i}\n" for i in range(1001)), "limit is 1,000"),
        (",".join(map("c{}".format, range(20_001))) + ",y\n", "limit is 20,000"),
        (bytes(range(256)) * 20, "data.csv"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_file_error_has_the_cause_and_location(project, content, message):
    with pytest.raises(InputError, match=message):
        project.read(content)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx", "a.zip"])
def test_corrupt_file_is_rejected(project, name):
    with pytest.raises(InputError, match="cannot read"):
        project.read(gzip.compress(format_csv(make_rows()).encode())[:100], name)


@pytest.mark.parametrize(
    ("last_cell", "role"), [("1.5", "number"), ("NA", "category"), ('"1,000.5"', "number"), ("x", "category")]
)
def test_block_size_does_not_change_the_result(project, monkeypatch, last_cell, role):
    text = "code,amount,y\n" + '01,"1,234",1\n02,"2,500",2\n' * 6000 + f"{last_cell},7,1\n"
    single_block = project.read(text, decimal=".")
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 9000)
    assert_same_source(project.read(text, decimal="."), single_block)
    assert get_roles(single_block)["code"] == role


def test_one_fraction_after_many_integers_makes_a_number(project):
    source = project.read("x,y\n" + "".join(f"{i % 977},{i % 2}\n" for i in range(100_000)) + "1.5,1\n")
    assert source.dataset.task.rows.values[-1, 0] == 1.5


def test_missing_markers_in_a_numeric_column(project):
    source = project.read("x,y\n1.5,a\n ,b\n?,a\n-200.0,b\ninf,a\n2,b\n0.125,a\n", missing=["-200"])
    np.testing.assert_array_equal(source.dataset.task.rows.values[:, 0], [1.5, *[np.nan] * 4, 2, 0.125])


@pytest.mark.parametrize(
    ("missing_cell", "classes", "missing_count"), [("", ["NA", "None", "b"], 1), ("NA", ["None", "b"], 2)]
)
def test_na_is_a_class_unless_it_marks_missing_numbers(project, missing_cell, classes, missing_count):
    source = project.read(f"x,y\n1,NA\n2,None\n{missing_cell},b\n4,\n5,b\n")
    assert (source.schema.classes, source.missing_target_count) == (classes, missing_count)


def test_role_inference(project):
    random = np.random.default_rng(0)
    columns = {
        "": range(40),
        "userId": random.permutation(900)[:40],
        "serial": [f"S-{i}" for i in range(40)],
        "rank": random.permutation(40),
        "same": [7] * 40,
        "empty": [None] * 40,
        "zip": random.choice([1010, 2020], 40),
        "note": [f"word{i} and more{i}" for i in range(40)],
        "code": ["1", "2", "x", "1"] * 10,
        "y": ["a", "b"] * 20,
    }
    rows = zip(*([None if value is None else str(value) for value in cells] for cells in columns.values()), strict=True)
    source = project.read(format_csv(rows, header=list(columns)), categories=["zip"])
    assert " ".join(get_roles(source).values()) == "id id id number constant constant category text category target"
    assert all(column.reason for column in source.schema.columns if column not in source.schema.feature_columns)


@pytest.mark.parametrize(
    ("values", "task", "class_count", "has_warning"),
    [
        (range(6), "auto", 6, True),
        (range(6), "regression", 0, False),
        (range(15), "auto", 0, True),
        (range(40), "auto", 0, False),
        ([0.5, 1.5, 2.5], "auto", 0, False),
    ],
)
def test_ambiguous_task_gives_a_warning(project, values, task, class_count, has_warning):
    source = project.read("x,y\n" + "".join(f"{i}.5,{value}\n" for i, value in enumerate(values)), task=task)
    assert (len(source.schema.classes), "dataset.task" in str(source.dataset.notices)) == (class_count, has_warning)


def test_decimal_comma_fast_path_matches_the_full_parser():
    cells = [
        "1,5",
        "-0,125",
        "12,345",
        "1234,567",
        "7",
        "+3,",
        ",5",
        "1,5e3",
        "NA",
        None,
        "1.234,5",
        "1,234,567",
        "-9,9",
    ]
    random, fast_path_count = np.random.default_rng(0), 0
    for _ in range(150):
        column = pl.Series([cells[index] for index in random.integers(len(cells), size=3)], dtype=pl.String)
        missing = ["-9,9"] if random.random() < 0.2 else []
        if actual := numbers._parse_decimal_commas(column, missing):
            expected, fast_path_count = (
                numbers.parse_formatted_numbers(FactorizedColumn.from_series(column), missing),
                fast_path_count + 1,
            )
            np.testing.assert_array_equal(actual.values, expected.values)
            for name in ("decimal_mark", "ambiguous_cell", "unparsed_values"):
                assert getattr(actual, name) == getattr(expected, name)
    assert fast_path_count > 40
