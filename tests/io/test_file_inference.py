"""A file's notation is inferred once for all chunks, and an inference that drops rows or columns gives a warning."""

import gzip
import json
import shutil
import subprocess
import uuid
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from support import COMMAND, ROOT, make_table

import stackrun
from stackrun import InputError, runs
from stackrun.io import delimited, parquet
from stackrun.io.frames import convert_to_table
from stackrun.schema.definition import Schema
from stackrun.schema.row_reader import RowReader


def predict_file(project, content, *options):
    return project.run_cli("predict", "latest", project.write("new.csv", content), "--jobs", 1, *options)


def get_warnings(project, data, dataset=None, **keys):
    return {notice.kind: notice.text for notice in project.prepare(data, dataset, **keys).warnings}


def test_last_row_resolves_the_notation_of_earlier_chunks(project, monkeypatch):
    random = np.random.default_rng(0)
    days, x = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(366, size=99), "D"), random.random(99)
    data = pd.DataFrame({"d": days.strftime("%m/%d/%Y"), "x": x, "y": days.month + x})
    project.fit(data, base_models=["linear_regression"])
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 20_000)
    rows = "d,x\n" + '03/11/2020,"1,500"\n' * 6000
    for last_line, expected in (('25/11/2020,"1,5"\n', 12.5), ("03/25/2020,1500.0\n", 1503)):
        np.testing.assert_allclose(
            predict_file(project, rows + last_line).parse_csv().y.astype(float), expected, rtol=1e-4
        )
    assert predict_file(project, "d,x\n11/25/2020,1\n" + "03/11/2020,1\n" * 9000 + "25/11/2020,1\n").assert_failed(
        "line 9003"
    )
    assert predict_file(project, "d,x\n" + "03/25/2020,1.5\n" * 9000 + '03/25/2020,"1,5"\n').assert_failed("line 9002")


def test_every_row_gets_a_prediction_or_an_error(project):
    project.fit(make_table().assign(shop=["Total", "New Oil", "Esso", "Esso"] * 50)[["shop", "x0", "x1", "y"]])
    head = "shop,x0,x1\nNew Oil,1,1\nEsso,2,2\n"
    for last_line in ("Total,1,5", "-,-,-", "x^,1,1"):
        assert len(predict_file(project, head + last_line).parse_csv()) == 3
    for last_line in ("New O", "Total,3,3"):
        assert predict_file(project, head + last_line).assert_failed("line 4", "dataset.footer")
        assert len(predict_file(project, head + last_line, "--set", "footer=1").parse_csv()) == 2
    assert len(predict_file(project, head + "Total,3,3", "--set", "footer=0").parse_csv()) == 3
    output = predict_file(project, "Sales\n" + head + "\nMade in May\n")
    assert len(output.parse_csv()) == 2
    assert all(text in output.err for text in ("line 6", "dataset.footer", "dataset.header_line"))


def test_header_line_is_configurable(project):
    source = project.read("y,about,this\nx,z,y\n1,2,a\n3,4,b\n", header_line=2)
    assert [column.name for column in source.schema.feature_columns] == ["x", "z"]


def test_the_visible_sheet_with_the_data_is_read_exactly(project):
    tiny = (np.arange(1, 31) / 3 * 1e-10).tolist()
    with xlsxwriter.Workbook("book.xlsx") as workbook:
        old, fields, data = (workbook.add_worksheet(name) for name in ("old", "fields", "data"))
        for sheet, size in ((old, 20), (data, 30)):
            sheet.write_row(0, 0, ["tiny", "area", "y"])
            sheet.write_column(1, 0, tiny[:size])
            sheet.write_column(1, 2, ["a", "b"] * (size // 2))
        fields.write_column(0, 0, ["field", "tiny", "area", "y"])
        data.write(1, 0, "-")
        data.write(2, 0, "#SPILL!")
        data.merge_range(1, 1, 10, 1, "north")
        data.merge_range(11, 1, 30, 1, "south")
        data.activate()
        old.hide()
    source = project.read(None, "book.xlsx")
    values = source.dataset.task.rows.values
    np.testing.assert_allclose(
        np.ldexp(values[:, 0], -source.schema.feature_columns[0].exponent), [np.nan] * 2 + tiny[2:], 1e-15
    )
    assert values[:, 1].tolist() == [0] * 10 + [1] * 20
    output = project.run_cli("check", project.write_config(dataset={"path": "book.xlsx"}))
    assert "Sheet: data" in output.out
    assert "dataset.sheet" in output.err


def test_check_shows_a_raw_and_a_parsed_cell(project):
    data = make_table().assign(day=["03/04/2020", "25/04/2020"] * 100, size=[f"{i}.5k" for i in range(200)])
    lines = [line.split() for line in project.run_cli("check", project.write_config(data)).out.splitlines()]
    assert ["day", "date", "03/04/2020", "2020-04-03"] in lines
    assert ["size", "number", "0.5k", "500"] in lines


@pytest.mark.parametrize("training_encoding", ["cp949", "utf-8"])
def test_known_words_select_the_encoding_of_new_data(project, training_encoding):
    words = ["남", "여", "책"]
    data = pd.DataFrame({"v": words * 20, "y": [1.5, 2.5, 3.5] * 20})
    project.fit(data.to_csv(index=False).encode(training_encoding))
    for word, value in zip(words[:2], data.y, strict=False):
        assert predict_file(project, f"v\n{word}\n".encode("cp949")).parse_csv().y.tolist() == [str(value)]
    ambiguous = "v\n책\n".encode("cp949")  # these bytes are also valid UTF-8
    assert "unseen" in predict_file(project, ambiguous).err
    assert predict_file(project, ambiguous, "--set", "dataset.encoding=cp949").parse_csv().y.tolist() == ["3.5"]


def test_parquet_with_uuids_and_pattern_like_column_names(project):
    ids = [uuid.UUID(int=2**127 + index) for index in range(40)]
    ends = [datetime(9999, 12, 31), datetime(2020, 1, 1)] * 20
    columns = {"^i$": [row_id.bytes for row_id in ids], "^a$": [None, 1.5] * 20, "*": [1, 2] * 20, "end": ends}
    pl.DataFrame(columns | {"^y$": ["a", "b"] * 20}).write_parquet("a.parquet")
    project.fit(dataset={"path": "a.parquet", "id": "^i$", "target": "^y$", "weight": "*"})
    predicted = project.run_cli("predict", "latest", "a.parquet").parse_csv()
    assert stackrun.load().export("out")
    assert (list(predicted["^i$"]), list(predicted["^y$"])) == (list(map(str, ids)), ["a", "b"] * 20)


def test_parquet_time_zone_with_a_fixed_offset():
    # Written by pyarrow, as polars cannot: the Unix times 0 and 3600, in the zone +05:30.
    (frame,) = parquet.iter_parquet_frames(Path(__file__).with_name("offset_zone.parquet"))
    assert [datetime.fromisoformat(cell).isoformat() for cell in frame["tz"]] == [
        "1970-01-01T05:30:00+05:30",
        "1970-01-01T06:30:00+05:30",
    ]


def test_predictive_id_is_kept_or_gives_a_warning(project):
    data = make_table("regression")
    measured = (data.y.rank(method="first") * 977).astype(int)
    assert project.prepare(data.assign(price_index=measured)).source.schema.feature_columns[-1].name == "price_index"
    assert "'order_id'" in get_warnings(project, data.assign(order_id=measured))["telling_id"]
    assert "telling_id" not in get_warnings(project, data.assign(order_id=range(200)))


@pytest.mark.parametrize(("column", "code"), [("y", -200), ("x0", 9999), ("x1", -99)])
def test_missing_value_sentinel_gives_a_warning(project, column, code):
    data = make_table("regression")
    assert "likely_missing" not in get_warnings(project, data.assign(x2=data.x2.clip(0) * 50))
    data.loc[::6, column] = code
    assert f"{code} in {column!r}" in get_warnings(project, data)["likely_missing"]
    assert "likely_missing" not in get_warnings(project, data, {"missing": [code]})


def test_rows_discarded_by_time_and_group_are_counted(project):
    data = make_table(rows=600).assign(t=range(600), g=np.random.default_rng(0).integers(300, size=600))
    prepared = project.prepare(data, {"time": "t", "group": "g"})
    discarded_count = data.g[:480].isin(data.g[480:]).sum()
    assert [
        f"{discarded_count} of 600" in notice.text for notice in prepared.warnings if notice.kind == "discarded_rows"
    ] == [
        True,
        False,
    ]


@pytest.mark.filterwarnings("ignore:The default load_merged_cells")  # as pandas calls calamine
def test_out_writes_the_format_of_its_suffix_and_never_overwrites_data(project):
    data = make_table().assign(id=[f"=A{i}" for i in range(200)], y=lambda frame: (frame.y == "a").astype(int))
    project.fit(data, {"id": "id"})
    expected = predict_file(project, data).parse_csv().astype({"y": int}).to_dict("list")
    readers = {
        "o.parquet": lambda name: pl.read_parquet(name).to_dict(as_series=False),
        "o.tsv": lambda name: pd.read_csv(name, sep="\t").to_dict("list"),
        "o.csv.gz": lambda name: pd.read_csv(gzip.open(name)).to_dict("list"),  # noqa: SIM115
        "o.zip": lambda name: pd.read_csv(name).to_dict("list"),
        "o.json": lambda name: pd.read_json(name).to_dict("list"),
        "o.jsonl": lambda name: pd.read_json(name, lines=True).to_dict("list"),
        "o.xlsx": lambda name: pd.read_excel(name, engine="calamine").to_dict("list"),
    }
    for name, read in readers.items():
        assert predict_file(project, data, "--out", name).status == 0
        assert read(name) == expected, name
    assert predict_file(project, data, "--out", "o.xlsx").status == 0
    assert predict_file(project, data, "--out", "o.ods").assert_failed(".xlsx")
    shutil.copy("train.csv", "moved.csv")
    for name in ("train.csv", "moved.csv", stackrun.load().folder / "schema.json"):
        before = Path(name).read_bytes()
        assert predict_file(project, data, "--out", name).assert_failed("overwrite")
        assert Path(name).read_bytes() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_standard_output_gives_a_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "models"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write the output: No space left on device.\n")


@pytest.mark.parametrize(("task", "metric"), [("binary", "roc_auc"), ("multiclass", "log_loss"), ("binary", "f1")])
def test_predict_reproduces_the_stored_submission(project, task, metric):
    project.write("test.csv", make_table(task, 30, seed=1).drop(columns="y").assign(id=range(30)))
    dataset = {"id": "id", "test_path": "test.csv"}
    run = project.fit(make_table(task).assign(id=range(200)), dataset, base_models=["knn"], metric=metric)
    assert project.run_cli("predict", "latest", "test.csv", "--submission", "--out", "s.csv").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("s.csv"), pd.read_csv(run.folder / "submission.csv"))


@pytest.mark.parametrize(("target", "id_name"), [("fold", None), ("y", "fold"), ("row", None)])
def test_exported_files_round_trip_with_reserved_column_names(project, target, id_name):
    data = make_table().rename(columns={"y": target}).assign(**{id_name or "x3": range(200)})
    dataset = {"target": target, "id": id_name}
    first = project.fit(data, dataset, base_models=["knn"])
    first.export("out")
    second = project.fit(
        data, dataset, base_models=[{"name": "m", "oof": "out/knn_oof.csv", "test": "out/knn_test.csv"}, "ridge"]
    )
    assert first.out_of_fold["prediction:knn"].to_list() == second.out_of_fold["prediction:m"].to_list()


def test_format_1_schema_keeps_its_parsing_rules(project):
    run_directory = Path(shutil.copytree(ROOT / "tests" / "format1" / "run", "old"))
    stored = json.loads((run_directory / "schema.json").read_bytes())
    roles = {"at": ("date", ["year", "hour"]), "size": ("category", []), "flag": ("number", [])}
    stored["columns"] = [
        {"name": name, "role": role, "reason": "", "levels": ["1 kg", "2 kg"] * (role == "category"), "parts": parts}
        for name, (role, parts) in roles.items()
    ]
    (run_directory / "schema.json").write_text(json.dumps(stored))
    reader = RowReader.from_schema(Schema.from_run(run_directory, runs.read_report(run_directory)))
    rows = {"at": ["05/20/55 09:00+02:00", "05/20/69 09:00"], "size": ["2 kg", "1 kg"], "flag": [True, False]}
    assert reader.read(convert_to_table(rows)).values.tolist() == [[2055, 7, 1, 1], [1969, 9, 0, 0]]
    (run_directory / "schema.json").write_text("[]")
    with pytest.raises(InputError, match="damaged"):
        stackrun.load(run_directory).export("out")


def test_footer_is_skipped_in_every_format(project):
    frame = pl.DataFrame({"k": ["u", "v", "u", "Total"], "x": [1, 2, 3, 6], "y": [1.5, 2.5, 3.5, 7.5]})
    for name, write in (("a.csv", frame.write_csv), ("a.parquet", frame.write_parquet), ("a.xlsx", frame.write_excel)):
        write(name)
        with pytest.raises(InputError, match="totals"):
            project.read(None, name)
        assert project.read(None, name, footer=1).dataset.task.targets.values.tolist() == [1.5, 2.5, 3.5]


def test_dash_row_and_false_total_give_warnings(project):
    source = project.read("k,x,y\nu,1,1.5\n-,-,-\nv,2,2.5\nTotal,9,0.5\n")
    assert source.dataset.task.targets.values.tolist() == [1.5, 2.5, 0.5]
    assert {notice.kind for notice in source.dataset.notices} == {"skipped_lines", "likely_total"}


def test_configured_labels_select_the_encoding(project):
    content = "x,y\n" + "".join(f"{i}.5,{'남여'[i % 2]}\n" for i in range(40))
    assert project.read(content.encode("cp949"), positive="여").schema.classes == ["남", "여"]


def test_pandas_parquet_keeps_categoricals_and_excludes_its_index(project):
    frame = pl.DataFrame({"code": [5, 70, 9] * 10, "n": [5, 70, 9] * 10, "y": range(30)})
    frame = frame.with_columns(__index_level_0__=pl.col("y") % 20 * 7)
    pandas_types = {"code": "categorical", "n": "int64", "gone": "categorical"}
    pandas_metadata = {
        "columns": [{"name": name, "field_name": name, "pandas_type": kind} for name, kind in pandas_types.items()]
    }
    for metadata, role in ((json.dumps(pandas_metadata), "category"), ("{", "number")):
        frame.write_parquet("a.parquet", metadata={"pandas": metadata})
        assert [column.role for column in project.read(None, "a.parquet").schema.columns] == [
            role,
            "number",
            "target",
            "id",
        ]


def test_only_text_output_is_compressed_and_it_keeps_its_name(project):
    project.fit()
    for name in ("a.parquet.gz", "a.xlsx.zip"):
        assert project.run_cli("predict", "latest", "train.csv", "--out", name).assert_failed(
            "only text can be compressed"
        )
        assert not Path(name).exists()
    project.run_cli("predict", "latest", "train.csv", "--out", "a.csv.gz")
    assert Path("a.csv.gz").read_bytes()[10:16] == b"a.csv\0"


def test_index_of_concatenated_frames_is_an_id(project):
    concatenated = pd.concat([pd.DataFrame({"x": [1.5, 2.5] * 15, "y": ["a", "b"] * 15})] * 2)
    assert [column.role for column in project.read(concatenated.to_csv()).schema.columns] == ["id", "number", "target"]


def test_json_file_and_single_row_give_specific_errors(project):
    with pytest.raises(InputError, match=r"cannot read a \.json file"):
        project.read('[{"x":1,"y":2}]', "a.json")
    for row in ({"x": 1.5}, pd.Series({"x": "word"})):
        with pytest.raises(InputError, match="'x' holds a single value"):
            convert_to_table(row)


def test_date_target_is_rejected_unless_declared_as_classes(project):
    data = make_table(rows=120).assign(y=(19_000 + np.arange(120) % 30).astype("datetime64[D]"))
    assert project.try_fit(data).assert_failed("holds dates")
    assert len(project.prepare(data, {"task": "classification"}).source.schema.classes) == 30
