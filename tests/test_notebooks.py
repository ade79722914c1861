"""Data frames of predictions, and the example notebook in a real kernel."""

import nbformat
import numpy as np
import pandas as pd
import polars as pl
import pytest
from nbclient import NotebookClient
from support import ROOT, make_table

import stackrun


def fit_run(data, model):
    return stackrun.fit({"dataset": {"target": "y", "id": "key"}, "base_models": [model], "folds": 3}, data, jobs=1)


@pytest.mark.parametrize("labels", [[False, True], [3, 10], ["no", "yes"]], ids=str)
def test_a_frame_of_predictions_has_the_commands_columns_with_the_callers_types(project, labels):
    data = make_table(mixed=True).assign(key=range(200), y=lambda frame: np.array(labels)[(frame.y == "b").astype(int)])
    run = fit_run(data, "logistic_regression")
    new = data[::-3].set_axis(pd.Index(["twice"] * 2 + list(range(65)), name="mine"))
    printed = project.run_cli(
        "predict", "latest", project.write("new.csv", new), "--proba", "--interval", 0.8
    ).parse_csv()
    frame = run.predict_frame(new, interval=0.8)
    assert list(frame) == list(printed) and frame.index.identical(new.index)
    assert frame["key"].equals(new["key"]) and frame["y"].dtype == new["y"].dtype
    assert frame["y"].tolist() == run.predict(new).tolist() and frame["set"].tolist() == printed["set"].tolist()
    np.testing.assert_allclose(frame.iloc[:, 2:4], printed.iloc[:, 2:4].astype(float), atol=1e-12)
    for rows in (new, new.to_dict("records")):
        eager = run.predict_frame(rows, threshold=0.1)
        assert [label == labels[1] for label in eager["y"]] == (frame.iloc[:, 3] >= 0.1).tolist()
    in_polars = pl.read_csv("new.csv")
    assert run.predict_frame(in_polars)["key"].equals(in_polars["key"], check_dtypes=True)
    for rows in (in_polars, "new.csv", new.to_dict("records")):
        other = run.predict_frame(rows, interval=0.8)
        assert isinstance(other, pl.DataFrame) and other.columns == list(frame)
        assert other["y"].to_list() == frame["y"].tolist() and other["set"].to_list() == frame["set"].tolist()


def test_a_target_of_durations_comes_back_as_durations_with_its_interval(project):
    data = make_table("regression").assign(key=range(200), y=lambda frame: pd.to_timedelta(frame.y + 9, unit="h"))
    run = fit_run(data, "ridge")
    frame = run.predict_frame(data.drop(columns="key"), interval=0.9)
    assert list(frame) == ["y", "lower", "upper"] and (frame["y"] == run.predict(data)).all()
    assert 0.8 < data["y"].between(frame["lower"], frame["upper"]).mean() < 1


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_its_progress(project):
    notebook = nbformat.read(ROOT / "docs" / "example.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": project.directory}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    bars = [page for page in pages if "<progress" in page]
    assert len(bars) == 2 and all(bar.endswith("done") and 'value="0"' not in bar for bar in bars)
    assert any("proba_" in page for page in pages)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
