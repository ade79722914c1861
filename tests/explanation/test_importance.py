"""Reading a run's data again, and the importance of its columns."""

import numpy as np
import pandas as pd
import pytest
from support import make_table

import stackrun
from stackrun.errors import InputError
from stackrun.evaluation.training_data import read_training_data
from stackrun.explanation.importance import MAX_SCORED_COLUMNS, compute_permutation_importance
from stackrun.report.text import iter_sections


def test_data_is_read_again_only_while_it_is_the_same(project):
    data = make_table(mixed=True).assign(
        day=pd.date_range("2020-01-01", periods=200), price=[f"${i}.50" for i in range(200)]
    )
    project.write("test.csv", data[150:])
    run_directory = project.fit(data[:150], {"test_path": "test.csv"}).folder
    assert np.array_equal(read_training_data(run_directory).dataset.test_rows.values[:, 0], data.x0[150:])
    project.write("test.csv", data[150:].assign(x0=0.5))
    with pytest.raises(InputError, match=r"test\.csv has changed"):
        read_training_data(run_directory)
    (project.directory / "test.csv").unlink()
    with pytest.raises(InputError, match="test file is no longer at"):
        read_training_data(run_directory)
    assert len(read_training_data(run_directory, include_test_file=False).dataset.task.rows) == 150
    (project.directory / "train.csv").unlink()
    with pytest.raises(InputError, match="training file is no longer at"):
        read_training_data(run_directory)
    with pytest.raises(InputError, match="fitted on a data frame"):
        read_training_data(
            stackrun.fit({"dataset": {"target": "y"}, "base_models": ["ridge"]}, make_table(), jobs=1).folder
        )


@pytest.mark.slow
def test_importance_of_a_wide_table_finds_a_rare_flag_with_few_predictions(project, predicted_rows):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(1500, 400)).round(2)).add_prefix("x")
    data["x399"] = (rng.random(1500) < 0.02).astype(int)
    data["y"] = 3 * data.x250 + data.x7 + 12 * data.x399
    run = project.fit(data, base_models=["ridge"])
    importance = compute_permutation_importance(run.folder, "ridge", 1)
    columns = importance["columns"]
    titles = [section[0] for section in iter_sections(run.report, importance)]
    assert "Importance for ridge: only the 60 of 400 columns that move its predictions most" in titles
    assert len(columns) == MAX_SCORED_COLUMNS
    assert list(columns)[:3] == ["x250", "x399", "x7"]
    assert sum(predicted_rows) < 400 * 3 * 300 / 2  # half of what scoring each column would predict
