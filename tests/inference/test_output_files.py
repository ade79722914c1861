"""Files that `--out` writes: failed writes, repeated commands and long integers."""

import json
import resource
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import polars as pl
import pytest
from python_calamine import CalamineWorkbook
from support import make_table

from stackrun.deployment.serving.openapi import describe_operation
from stackrun.deployment.serving.service import Service
from stackrun.inference.predictor import Predictor


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "row_count"), [("csv.gz", 2000), ("parquet", 2000), ("xlsx", 2000), ("xlsx", 5)])
def test_failed_write_prints_one_message_and_keeps_the_earlier_file(project, suffix, row_count):
    project.fit(make_table("regression"), base_models=["ridge"])
    project.write("new.csv", make_table("regression", row_count))
    output_path = Path(project.write(f"out.{suffix}", "earlier"))
    paths_before = set(project.directory.iterdir())

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    arguments = ("predict", "latest", "new.csv", "--jobs", 1, "--out", output_path)
    output = project.run_process(*arguments, preexec_fn=limit_file_size)
    assert (output.status, output.err) == (1, f"Error: Cannot write {output_path}: File too large.\n")
    assert output_path.read_text() == "earlier"
    assert set(project.directory.iterdir()) == paths_before


@pytest.mark.parametrize("dataset", [{}, {"id": "key"}, {"id": "base"}, {"drop": ["base"]}])
def test_commands_replace_their_output_but_no_data(project, dataset):
    data = make_table("regression", 60).assign(key=np.arange(60) * 7, base=np.arange(60) / 7)
    run = project.fit(data, dataset, base_models=["ridge"])
    project.write("new.csv", data[:2])
    for name in ("out.csv", "out.parquet", "out.xlsx", run.folder / "out.parquet", run.folder / "out.json"):
        for command in ("explain", "explain", "predict", "predict"):
            assert project.run_cli(command, "latest", "new.csv", "--jobs", 1, "--out", name).status == 0
    shutil.copy("train.csv", "copy.csv")
    project.write("unlabelled.csv", data[["base", "key", "x0", "x1", "x2", "x3"]].drop(columns=dataset.get("drop", [])))
    for name in ("copy.csv", "unlabelled.csv", *run.folder.glob("*_*.parquet"), run.folder / "report.json"):
        assert project.run_cli("explain", "latest", "new.csv", "--out", name).assert_failed("overwrite")


def read_columns(path):
    """Return the first two columns of an output file, without a conversion to float."""
    if path.endswith(".xlsx"):
        rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()[1:]
    elif path.endswith(".json"):
        rows = [list(record.values()) for record in json.loads(Path(path).read_text())]
    elif path.endswith(".jsonl"):
        rows = [list(json.loads(line).values()) for line in Path(path).read_text().splitlines()]
    else:
        rows = (pl.read_parquet(path) if path.endswith(".parquet") else pl.read_csv(path, infer_schema=False)).rows()
    return [[str(row[index]) for row in rows] for index in range(2)]


@pytest.mark.parametrize("first_code", [310 * 10**15, 2**63 - 1, 10**21, 10**40])
def test_long_integer_ids_and_labels_stay_distinct(project, first_code):
    ids, labels = ([str(first_code + index % count) for index in range(60)] for count in (60, 3))
    data = pd.DataFrame({"key": ids, "x": np.arange(60) % 3, "y": labels})
    run = project.fit(data, {"id": "key", "task": "classification"})
    for name in ("out.csv", "out.parquet", "out.xlsx", "out.json", "out.jsonl"):
        assert project.run_cli("predict", "latest", "train.csv", "--jobs", 1, "--out", name).status == 0
        assert read_columns(name) == [ids, labels], name
    assert list(map(str, run.predict("train.csv"))) == labels


@pytest.mark.parametrize(("largest_label", "expected_type"), [(2**53 - 1, int), (2**53 + 1, str)])
def test_json_labels_are_strings_if_float64_would_merge_them(project, largest_label, expected_type):
    data = pd.DataFrame({"x": np.arange(60) % 2, "y": [7, largest_label] * 30})
    run = project.fit(data, {"task": "classification"})
    expected = [expected_type(label) for label in data.y]
    for command in (["predict"], ["explain", "--top", 1]):
        assert project.run_cli(*command, "latest", "train.csv", "--out", "out.json").status == 0
        assert [row["y"] for row in json.loads(Path("out.json").read_text())] == expected
    with Service(Predictor(run.folder)) as service:
        response = json.loads(service.handle_request(data[["x"]].to_json(orient="records").encode()))
    assert [row["y"] for row in response["predictions"]] == expected
    description = describe_operation(service.predictor, needs_ids=False)["responses"]["200"]
    jsonschema.validate(response, description["content"]["application/json"]["schema"])
