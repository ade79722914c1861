"""Explanations, compared with Shapley values that are computed by brute force through `predict`."""

from itertools import combinations
from math import factorial

import numpy as np
import pandas as pd
import pytest
from support import LIGHTGBM, make_table

import stackrun
from stackrun.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")


def compute_exact_shapley(predict, rows, background):
    """Return shape (rows, columns), by the definition of Shapley values."""
    names, count = list(rows), rows.shape[1]
    coalitions = [coalition for size in range(count + 1) for coalition in combinations(names, size)]
    repeated = rows.loc[rows.index.repeat(len(background))].reset_index(drop=True)
    background_rows = pd.concat([background[names]] * len(rows), ignore_index=True)
    mixed = pd.concat(
        [background_rows.assign(**repeated[list(coalition)]) for coalition in coalitions], ignore_index=True
    )
    values = dict(
        zip(
            map(frozenset, coalitions), predict(mixed).reshape(len(coalitions), len(rows), -1).mean(axis=2), strict=True
        )
    )
    weights = [factorial(size) * factorial(count - size - 1) / factorial(count) for size in range(count)]
    return np.transpose(
        [sum(weights[len(s)] * (values[s | {name}] - values[s]) for s in values if name not in s) for name in names]
    )


def get_contributions(explanation):
    return np.array(explanation[explanation.columns[explanation.columns.index("base") + 1 :]])


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_few_columns_are_exact(project, task):
    data = make_table(task, mixed=True).drop(columns=["x3", "x2"]).assign(day=pd.date_range("2020-01-01", periods=200))
    run = project.fit(data, base_models=[LIGHTGBM, "knn"], meta_model="decision_tree")
    rows, background = data[:3].drop(columns="y"), data[100:112]
    explanation = run.explain(rows, use="cv_stacking", background=background)
    assert explanation.columns == ["base", "x0", "x1", "colour", "day"]

    def predict(frame):
        if task == "regression":
            return run.predict(frame, "cv_stacking")
        return run.predict_proba(frame, "cv_stacking")[:, code]

    for index, label in enumerate(run.predict(rows, "cv_stacking")):
        code = run.classes.index(label) if task == "multiclass" else run.report["data"]["positive"]
        assert np.allclose(
            get_contributions(explanation)[index],
            compute_exact_shapley(predict, rows[index : index + 1], background)[0],
        )
        assert explanation["base"][index] == pytest.approx(predict(background).mean())


def test_sampling_is_near_the_exact_values_and_the_same_for_a_row_alone(project):
    data = make_table("binary", 500, mixed=True).assign(unused=np.arange(500) % 3)
    columns = {"preprocess": {"columns": ["x0", "x1", "x2", "x3", "colour"]}}
    models = [LIGHTGBM | columns, {"model": "logistic_regression"} | columns]
    run = project.fit(data, base_models=models, strategies=["soft_voting"])
    rows, options = data[:8].drop(columns="y"), {"use": "soft_voting", "background": data[100:150]}
    exact = compute_exact_shapley(lambda frame: run.predict_proba(frame, "soft_voting")[:, 1], rows, data[100:150])
    explanation = run.explain(rows, **options)
    errors = [
        np.linalg.norm(get_contributions(estimate) - exact)
        for estimate in (explanation, run.explain(rows, effort=12, **options))
    ]
    assert errors[0] < 0.08 * np.linalg.norm(exact)
    assert errors[1] < errors[0] / 2
    assert np.allclose(explanation.sum_horizontal(), run.predict_proba(rows, "soft_voting")[:, 1], atol=1e-12)
    assert np.abs(explanation["unused"].to_numpy()).max() < 1e-12
    assert run.explain(rows[5:6], **options).row(0) == pytest.approx(explanation.row(5))


def test_a_linear_model_has_a_closed_form(project, predicted_rows):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 8))).add_prefix("x")
    slopes = np.arange(8.0) - 3
    run = project.fit(data.assign(y=data @ slopes), base_models=["linear_regression"])
    explanation = run.explain(data, use="linear_regression", background=data[:30])
    assert np.allclose(get_contributions(explanation), (data - data[:30].mean()) * slopes, atol=1e-4)
    assert sum(predicted_rows) < 20 * len(data)


def test_the_background_is_the_training_file_or_an_explicit_one(project):
    data = make_table("regression", 1500, mixed=True).assign(key=[f"{index:05}" for index in range(1500)])
    data = data.rename(columns={"x3": "base"})
    run = project.fit(data, {"id": "key"}, base_models=[LIGHTGBM])
    explain = ("explain", "latest", project.write("new.csv", data[:4].drop(columns="y")))
    explanation = project.run_cli(*explain).parse_csv()
    assert list(explanation) == ["key", "base_", "x0", "x1", "x2", "base", "colour"]
    assert list(explanation.key) == ["00000", "00001", "00002", "00003"]
    assert np.allclose(explanation.drop(columns="key").astype(float).sum(axis=1), run.predict("new.csv"))
    assert float(explanation.base_[0]) == pytest.approx(run.predict(data).mean(), abs=0.1)
    assert project.run_cli(*explain, "--out", "train.csv").assert_failed("overwrite")
    (project.directory / "train.csv").rename(project.directory / "moved.csv")
    assert project.run_cli(*explain).assert_failed("no longer at", "--background")
    assert project.run_cli(*explain, "--background", "moved.csv").parse_csv().equals(explanation)
    project.write("train.csv", data[::-1])
    assert project.run_cli(*explain).assert_failed("has changed", "--background")

    run = stackrun.fit({"dataset": {"target": "y"}, "base_models": ["ridge"]}, data[:100], jobs=1)
    with pytest.raises(InputError, match=r"data frame.*background="):
        run.explain(data[:2])


def test_main_reasons_name_values_and_words(project):
    rng = np.random.default_rng(0)
    filler = [f"word{index}" for index in range(40)]
    mood = rng.choice(["Dreadful", "superb"], 400)
    review = [" ".join(rng.permutation([*rng.choice(filler, 7), keyword])) for keyword in mood]
    data = pd.DataFrame({"review": review, "price": [f"${dollars}.50" for dollars in rng.integers(1, 9, 400)]})
    data["y"] = 10 * (mood == "superb") - data.price.str[1:].astype(float) / 2
    project.fit(data, {"texts": ["review"]}, base_models=["ridge"])
    new = pd.DataFrame({"review": ["word1 Dreadful, word2 dreadful word3", "word4 superb word5", ""], "price": "$8.50"})
    explanation = project.run_cli(
        "explain", "latest", project.write("new.csv", new), "--top", 3, "--use", "ridge"
    ).parse_csv()
    assert list(explanation) == ["y", "reason_1", "reason_2"]
    assert explanation.reason_1[0].startswith("review lowers the prediction by ")
    assert 'through "dreadful"' in explanation.reason_1[0]
    assert 'through "superb"' in explanation.reason_1[1]
    assert explanation.reason_2[0].startswith("price is $8.50, which lowers the prediction by 1.")
    assert "review is blank" in explanation.reason_1[2] + explanation.reason_2[2]


def test_a_run_inside_a_run_is_explained_in_the_columns_of_both(project):
    data = make_table("regression", mixed=True).drop(columns="x3")
    inner = project.fit(data, {"drop": ["x0"]}, name="inner", base_models=[LIGHTGBM])
    models = ["knn", {"run": str(inner.folder), "name": "earlier"}]
    run = project.fit(data, {"drop": ["x1"]}, base_models=models, strategies=["soft_voting"])
    explanation = run.explain(data[:3], use="soft_voting", background=data[50:60])
    assert set(explanation.columns) == {"base", "x0", "x1", "x2", "colour"}
    exact = compute_exact_shapley(
        lambda frame: run.predict(frame, "soft_voting"), data[:3][explanation.columns[1:]], data[50:60]
    )
    assert np.allclose(get_contributions(explanation), exact)


def test_a_file_of_predictions_has_no_reasons(project):
    project.fit(base_models=["knn"]).export("shared")
    project.fit(base_models=["ridge", {"name": "theirs", "oof": "shared/knn_oof.csv", "test": "shared/knn_test.csv"}])
    assert project.run_cli("explain", "latest", "train.csv", "--use", "theirs").assert_failed(
        "only a file of predictions"
    )
    assert project.run_cli("explain", "latest", "train.csv", "--use", "ridge").status == 0


@pytest.mark.slow
def test_columns_that_a_function_makes_are_explained_separately(project):
    project.write(
        "made.py", "def add(frame):\n    return frame.assign(product=frame.x0 * frame.x1).drop(columns='x3')\n"
    )
    data = make_table("regression").assign(y=lambda frame: 5 * frame.x0 * frame.x1)
    run = project.fit(data, features=["made.add"], base_models=["linear_regression"])
    (project.directory / "made.py").unlink()
    explanation = run.explain(data[:5], use="linear_regression", background=data[:20])
    assert explanation.columns == ["base", "x0", "x1", "x2", "product"]
    assert np.allclose(explanation["product"], data.y[:5] - data.y[:20].mean(), atol=1e-4)
    row = {"x0": 2.0, "x1": 1.5, "x2": 0.0, "x3": 0.0}
    assert run.explain(row, 1, "linear_regression")["reason_1"][0].startswith("product is 3")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_size_of_the_target_does_not_matter(project):
    data, outputs = make_table("regression", mixed=True), []
    for unit in (1, 2.0**-600, 2.0**600):
        run = project.fit(data.assign(y=data.y * unit), base_models=["knn"])
        outputs.append(np.c_[run.explain(data[:2], use="knn"), run.predict_interval(data[:2], use="knn")] / unit)
    assert np.allclose(outputs[1:], outputs[0], atol=1e-5)


def test_each_record_is_read_alone_as_predict_reads_it(project):
    data = make_table("regression", mixed=True).assign(day=pd.date_range("2020-01-01", periods=200, freq="2D"))
    data["y"] += data.day.dt.month
    inner = project.fit(data, base_models=["ridge"])
    run = project.fit(data, {"drop": ["x0"]}, base_models=["knn", {"run": str(inner.folder)}])
    rows, options = data[1:3].drop(columns="y"), {"use": "soft_voting", "background": data}
    rows = rows.assign(day=pd.to_datetime(["2020-03-25", "2020-04-26"]), x0=[1.5, -2.5])
    first, second = rows.to_dict("records")
    records = [first | {"day": "25/03/2020", "x0": "1,5"}, second | {"day": "04/26/2020"}]
    records[1]["X1"] = records[1].pop("x1")
    explanation = run.explain(records, **options)
    assert np.array(explanation) == pytest.approx(np.array(run.explain(rows, **options)))
    assert np.array(explanation).sum(axis=1) == pytest.approx(run.predict(records, "soft_voting"))
    assert "x0 is 1,5, which raises" in " ".join(filter(None, run.explain(records[0], top=6, **options).row(0)[1:]))
    assert "x0 is 3.33333, which" in str(run.explain(records[0] | {"x0": 10 / 3}, top=6, **options).row(0))
    del records[1]["x2"]
    with pytest.raises(InputError, match="row 1, column 'x2': the record lacks it"):
        run.explain(records, **options)
