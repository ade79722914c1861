import numpy as np
import pandas as pd
import pytest
from support import FOREST, LIGHTGBM, XGBOOST, make_table

from stackrun.inference import graph, predictor
from stackrun.io import delimited


@pytest.fixture
def data(project):
    data = make_table(mixed=True).assign(id=[f"{i:03}" for i in range(200)], code=["1", "2", "x", "1"] * 50)
    data["y"] = data.y.map({"a": "None", "b": "=B1"})
    project.fit(data, {"id": "id"}, base_models=[FOREST, LIGHTGBM, XGBOOST, "svm"], strategies=["soft_voting"])
    return data


def predict(project, content, *options):
    return project.run_cli(
        "predict", "latest", project.write("new.csv", content), "--use", "soft_voting", "--proba", *options
    )


def assert_same(first, second):
    assert first.iloc[:, :2].to_numpy().tolist() == second.iloc[:, :2].to_numpy().tolist()
    np.testing.assert_allclose(first.iloc[:, 2:].astype(float), second.iloc[:, 2:].astype(float), atol=1e-12)


def test_later_files_are_read_by_the_training_schema(project, data, monkeypatch):
    expected = predict(project, data).parse_csv()
    assert list(expected.columns) == ["id", "y", "proba_=B1", "proba_None"]
    assert (list(expected.id), set(expected.y)) == (list(data.id), {"None", "=B1"})
    assert_same(predict(project, data.iloc[:, ::-1].assign(extra=1).rename(columns=str.upper)).parse_csv(), expected)
    assert_same(predict(project, data.to_csv(index=False, sep=";", decimal=",").encode("utf-16")).parse_csv(), expected)
    assert_same(predict(project, data[7:8]).parse_csv(), expected[7:8])
    assert_same(
        predict(project, data[data.code != "x"].astype({"code": float})).parse_csv(), expected[data.code != "x"]
    )
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 5000)
    assert_same(predict(project, pd.concat([data] * 12)).parse_csv(), pd.concat([expected] * 12))


def test_unseen_categories_and_new_missing_values_are_predicted_and_counted(project, data):
    output = predict(project, data[:5].assign(colour=["mauve", "teal", "RED", None, "red"], x0=None, code=None))
    assert len(output.parse_csv()) == 5
    assert "2 in 'colour'" in output.err


def test_errors_name_the_cause_and_leave_no_partial_file(project, data, monkeypatch):
    assert predict(project, data.rename(columns={"colour": "color"})).assert_failed("'colour'", "'color'")
    assert project.run_cli("predict", "latest", "train.csv", "--use", "soft").assert_failed("no result 'soft'")
    assert project.run_cli("predict", "latst", "train.csv").assert_failed("'latest'")
    assert project.run_cli("predict", "latest", "train.csv", "--out", "train.csv").assert_failed("overwrite")
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 5000)
    project.write("out.csv", "kept")
    long_frame = pd.concat([data] * 12 + [data[:1].assign(x1="oops")])
    assert predict(project, long_frame, "--out", "out.csv").assert_failed("line 2402", "'x1'", "'oops'")
    assert [path.read_text() for path in project.directory.glob("*out.csv*")] == ["kept"]


def test_a_declared_separator_is_the_default_for_later_files(project):
    project.fit(make_table().to_csv(index=False, sep=":"), {"separator": ":"})
    with_colons = project.run_cli("predict", "latest", "train.csv").parse_csv()
    assert with_colons.equals(project.run_cli("predict", "latest", project.write("new.csv", make_table())).parse_csv())


def test_empty_rows_are_left_out_and_counted(project):
    project.fit(make_table()[["x0", "x1", "y"]])
    output = project.run_cli("predict", "latest", project.write("new.csv", "x0,x1\n1,2\n,\n,4\n\n"))
    assert len(output.parse_csv()) == 2
    assert "1 row in which every cell is empty" in output.err


@pytest.mark.parametrize(
    ("task", "metric", "columns"),
    [
        ("binary", "accuracy", ["y"]),
        ("binary", "roc_auc", ["y"]),
        ("multiclass", "log_loss", ["a", "b", "c"]),
        ("regression", "rmse", ["y"]),
    ],
)
def test_an_unlabelled_test_file_gives_a_submission(project, task, metric, columns):
    test = make_table(task, 30, seed=1).drop(columns="y").assign(Id=range(900, 930))
    dataset = {"id": "Id", "test_path": project.write("test.csv", test)} | (
        {"positive": "a"} if task == "binary" else {}
    )
    run = project.fit(make_table(task).assign(Id=range(200)), dataset, base_models=["knn"], metric=metric)
    submission = pd.read_csv(run.folder / "submission.csv")
    assert (list(submission.columns), list(submission.Id)) == (["Id", *columns], list(test.Id))
    assert all(row["test"] is None for row in run.report["results"])
    if metric == "accuracy":
        assert list(submission.y) == list(run.predict(test))
    else:
        expected = run.predict(test)[:, None] if task == "regression" else run.predict_proba(test)[:, : len(columns)]
        np.testing.assert_allclose(submission[columns], expected)


@pytest.mark.slow
def test_init_gives_a_config_that_runs_unedited(project):
    data = make_table(mixed=True).assign(PassengerId=range(1, 201)).rename(columns={"y": "no: #1"})
    project.write("my data.csv", data)
    project.write("c.yaml", project.run_cli("init", "my data.csv", "--target", "no: #1").out)
    plan = project.run_cli("check", "c.yaml").out
    assert all(phrase in plan for phrase in ("Task: binary", "Classes: a (", "Folds: 5", "Fits: 16", "colour"))
    assert not (project.directory / "runs").exists()
    assert project.run_cli("fit", "c.yaml", "--json").parse_json()["fits"]["computed"] == 16
    assert list(project.run_cli("predict", "latest", "my data.csv").parse_csv().columns) == ["PassengerId", "no: #1"]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda d: d.assign(refund=(d.y == "a") * 5 + d.x3 / 10), "'refund'"),
        (lambda d: pd.concat([d, d[:60]]), "are duplicates"),
        (lambda d: d.assign(customer_id=np.arange(200) // 5), "dataset.group: customer_id"),
        (lambda d: d.assign(who=[f"P{i // 5:03}" for i in range(200)]), "dataset.group: who"),
        (lambda d: d.assign(y=["a"] * 188 + ["b"] * 12), "very unequal"),
        (lambda d: d.assign(y=[None] * 3 + list(d.y[3:])), "3 rows with a missing target"),
    ],
)
def test_init_check_and_fit_warn_of_data_that_inflates_scores(project, change, warning):
    assert project.run_cli("check", project.write_config(make_table(mixed=True))).err == ""
    config = project.write_config(change(make_table()))
    assert warning in project.run_cli("init", "train.csv", "--target", "y").err
    assert warning in project.run_cli("check", config).err
    output = project.run_cli("fit", config, "--json")
    assert warning in output.err
    assert warning in str(output.parse_json()["warnings"])


@pytest.mark.parametrize("late", ["1.5", "1.234", "NA", '"2,500"', " 7 ", "1e3", "$12"])
@pytest.mark.parametrize("other", ["3", '"3,5"'])
def test_a_cell_in_a_late_block_is_read_as_in_a_small_file(project, monkeypatch, late, other):
    numbers = np.random.default_rng(0).integers(3000, size=(200, 2))
    data = pd.DataFrame({"id": range(200), "a": numbers[:, 0], "b": numbers[:, 1], "y": numbers.sum(axis=1)})
    data["code"] = ["1", "01"] * 100
    project.fit(data, {"id": "id", "categories": ["code"]}, base_models=["ridge"], strategies=["soft_voting"])
    text = "id,a,b,code\n" + f"007,12,{other},01\n" * 6000 + f"008,{late},4,1\n" + "009,5,6,01\n" * 1000
    arguments = "predict", "latest", project.write("new.csv", text), "--set", "dataset.decimal=."
    expected = project.run_cli(*arguments)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 5000)
    for jobs in (1, 2):
        chunked = project.run_cli(*arguments, "--jobs", jobs)
        assert list(chunked.parse_csv().id) == list(expected.parse_csv().id)
        np.testing.assert_allclose(chunked.parse_csv().y.astype(float), expected.parse_csv().y.astype(float))


def test_predictions_are_the_same_to_the_last_digit_on_any_cores(project, monkeypatch):
    run = project.fit(make_table(mixed=True), base_models=[LIGHTGBM, "net", "logistic_regression"])
    monkeypatch.setattr(graph, "_MAX_SLICE_CELLS", 40_000)
    path = project.directory / project.write("new.csv", make_table(rows=7001, mixed=True))
    first, *others = (
        next(
            predictor.Predictor(run.folder, "soft_voting", cores)
            .start_session()
            .iter_prediction_tables(path, proba=True)
        )
        for cores in (1, 2, 5)
    )
    assert len(first) == 7001
    assert all(first.equals(other) for other in others)


@pytest.mark.parametrize(("b", "unused", "expected"), [("3", "0.5", 1.234), ("0.5", "3", 1234)])
def test_only_the_columns_in_use_determine_the_decimal_mark_in_a_large_file(project, monkeypatch, b, unused, expected):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 5000)
    clean = make_table("regression").assign(y=lambda frame: frame.x0)[["x0", "x1", "y"]]
    project.fit(clean.to_csv(index=False, sep=";", decimal=","), base_models=["linear_regression"])
    for rows in (10, 8000):
        text = "x0;x1;note;y\n" + f"1,234;{b};{unused};1\n1,234;7;7;2\n" * rows
        predicted = project.run_cli("predict", "latest", project.write("new.csv", text)).parse_csv()
        np.testing.assert_allclose(predicted.y.astype(float), expected)
        trained = project.read(text + "2,000;7;7;3\n", drop=["note"], decimal=",")
        assert trained.dataset.task.rows.values[0, 0] == 1.234  # the key takes precedence over other columns
