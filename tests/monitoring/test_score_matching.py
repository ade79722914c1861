"""`score`: training rows that were exported with fewer digits, and the recommended result."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import make_table

import stackrun

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
TRAINED_ROW_COUNT = 200


def make_frame(seed, row_count=300):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)) * [1, 1000, 3, 1e-4], columns=list("abcd"))
    frame["amount"] = rng.integers(10**6, 10**9, row_count)
    frame["sparse"] = rng.lognormal(size=row_count) * (rng.random(row_count) < 0.3)
    frame["level"] = rng.choice(["low", "high"], row_count)
    frame.loc[::7, "c"] = np.nan
    return frame.assign(id=np.arange(row_count) + 10_000 * seed, y=rng.integers(0, 2, row_count))


def fit_tree(frame, features=(), **dataset):
    config = {"dataset": {"target": "y", "test_size": 0} | dataset, "base_models": "decision_tree", "folds": 2}
    return stackrun.fit(config | {"strategies": [], "features": list(features)}, frame, jobs=1)


def round_numbers(frame, number_format):
    names = frame.select_dtypes("number").columns.difference(["id", "y"])
    return frame.assign(**{name: frame[name].map(lambda value: float(number_format % value)) for name in names})


def cast_to_float32(frame):
    return frame.astype(dict.fromkeys(["a", "b", "c", "d", "amount", "sparse"], "float32"))


EXPORTS = {
    **{spec: lambda frame, spec=spec: round_numbers(frame, spec) for spec in ("%.15g", "%.9g", "%.7g", "%.6g", "%.4g")},
    **{spec: lambda frame, spec=spec: round_numbers(frame, spec) for spec in ("%.6f", "%.4f", "%.2f")},
    "float32": cast_to_float32,
    "float32, then 6 digits": lambda frame: round_numbers(cast_to_float32(frame), "%.6g"),
    "by column": lambda frame: frame.round({"a": 3, "b": 0, "d": 8}),
}


@pytest.mark.parametrize("dataset", [{"id": "id"}, {"drop": ["id"]}])
def test_rounded_training_rows_are_recognised_and_new_rows_are_not(project, dataset):
    training_rows, new_rows = make_frame(0), make_frame(1)
    run = fit_tree(training_rows, **dataset)
    for name, export in EXPORTS.items():
        later_rows = export(pd.concat([training_rows[:TRAINED_ROW_COUNT], new_rows]))
        result = run.score(project.write("later.csv", later_rows))
        assert (name, result["trained_rows"]) == (name, TRAINED_ROW_COUNT)
        expected_accuracy = np.mean(run.predict(later_rows[TRAINED_ROW_COUNT:]) == new_rows.y)
        assert result["scores"]["accuracy"] == pytest.approx(expected_accuracy)
    rounded_rows = round_numbers(training_rows, "%.6g")
    assert run.score(pd.concat([rounded_rows[:1], new_rows]))["trained_rows"] == 1
    assert run.score(round_numbers(training_rows.assign(a=training_rows.a + 0.01), "%.6g"))["trained_rows"] == 0


@pytest.mark.usefixtures("project")
def test_rounded_rows_are_recognised_beside_new_rows_with_more_decimals():
    training_rows, new_rows = make_table(seed=0), make_table(seed=1)
    assert fit_tree(training_rows).score(pd.concat([training_rows[:50].round(2), new_rows]))["trained_rows"] == 50


@pytest.mark.usefixtures("project")
def test_coarse_rounding_matches_only_by_id():
    training_rows, new_rows = (make_frame(seed)[["id", "a", "y"]] for seed in (0, 1))
    with_id, without_id = fit_tree(training_rows, id="id"), fit_tree(training_rows, drop=["id"])
    for decimals in (2, 3, 4):
        assert with_id.score(pd.concat([training_rows, new_rows]).round(decimals))["trained_rows"] >= 300
        assert [run.score(new_rows.round(decimals))["trained_rows"] for run in (with_id, without_id)] == [0, 0]
    result = without_id.score(training_rows.round(3))
    assert result["trained_rows"] == 0
    assert "Export the file with more digits" in " ".join(result["warnings"])


@pytest.mark.usefixtures("project")
def test_rounded_rows_that_are_equal_by_chance_are_scored():
    training_rows, new_rows = ((make_frame(seed)[["a", "c"]].round() / 7).assign(y=[0, 1] * 150) for seed in (0, 1))
    assert fit_tree(training_rows).score(new_rows.round(5))["trained_rows"] == 0


@pytest.mark.usefixtures("project")
@pytest.mark.slow
def test_rounded_rows_are_recognised_through_a_feature_function():
    training_rows = make_frame(0)
    run = fit_tree(training_rows, [lambda frame: frame.assign(b=frame.a * frame.b)], drop=["id"])
    for number_format in ("%.7g", "%.4g"):
        later_rows = round_numbers(pd.concat([training_rows, make_frame(1)]), number_format)
        assert run.score(later_rows)["trained_rows"] == 300
    assert run.score(training_rows.assign(b=training_rows.b + 1000))["trained_rows"] < 10


def test_a_run_without_sketches_reads_its_data_again_or_matches_exact_rows(project):
    training_rows = make_frame(0)
    run = project.fit(training_rows, {"id": "id", "test_size": 0})
    path = run.folder / "row_digests.parquet"
    released_columns = pl.read_parquet(path).select("row", "id", "test")
    path.unlink()
    released_columns.write_parquet(path)
    assert run.score(training_rows.round(4))["trained_rows"] == 300
    (project.directory / "train.csv").unlink()
    assert run.score(training_rows)["trained_rows"] == 300


@pytest.mark.usefixtures("project")
def test_a_run_stores_only_digests_of_its_rows():
    stored = pl.read_parquet(fit_tree(make_frame(0), drop=["id"]).folder / "row_digests.parquet")
    expected_types = {"row": pl.UInt64, "test": pl.Boolean, "cell_digests": pl.Array(pl.UInt64, 6)}
    assert dict(stored.drop("sketch_spec").schema) == expected_types


def fit_with_recommended(project, name, recommended):
    """Return a run whose best result is logistic_regression, and whose recommended result is `recommended`."""
    stump = {"model": "decision_tree", "params": {"max_depth": 1}, "preprocess": {"columns": ["x1"]}}
    run = project.fit(make_table(rows=400), base_models=["logistic_regression", stump], strategies=[], name=name)
    assert run.best == "logistic_regression"
    report_path = run.folder / "report.json"
    report_path.write_text(json.dumps(json.loads(report_path.read_text()) | {"recommended": recommended}))
    return stackrun.load(run.folder)


def test_score_shows_best_and_recommended_where_they_differ(project):
    differing = fit_with_recommended(project, "differing", "decision_tree")
    same = fit_with_recommended(project, "same", "logistic_regression")
    later_rows = make_table(rows=600, seed=1)
    path = project.write("later.csv", later_rows)

    result, selected = differing.score(path), differing.score(path, use="recommended")
    assert (result["result"], result["recommended"]["result"]) == ("logistic_regression", "decision_tree")
    assert result["recommended"] == {key: selected[key] for key in result["recommended"]}
    assert result | {"recommended": None} == differing.score(path, use="best")
    assert selected["recommended"] is same.score(path)["recommended"] is None
    assert project.run_cli("score", "differing", path, "--json").parse_json()["recommended"] == result["recommended"]
    text = project.run_cli("score", "differing", path).out
    assert "decision_tree, the recommended result" in text
    assert text.count("95% interval") == 2

    for first, second, expected_outcome in ((differing, same, "worse"), (same, differing, "better")):
        result = first.score(path, second)
        assert (result["outcome"], result["recommended"]["outcome"]) == ("tie", expected_outcome)
        assert result["recommended"]["against"]["result"] == second.recommended
    assert same.score(path, differing, against_use="best")["recommended"] is None

    gate = ("score", "differing", path, "--against", "same", "--fail-on-regression")
    output = project.run_cli(*gate)
    assert output.assert_failed("decision_tree is worse", status=3)
    assert "Verdict on the recommended result" in output.out
    assert project.run_cli(*gate, "--use", "best").status == 0
