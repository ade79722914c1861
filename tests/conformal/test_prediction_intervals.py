"""Prediction intervals and label sets, checked on new rows from the same generator."""

import math

import numpy as np
import pandas as pd
import pytest
from support import make_table, read_stored_values

from stackrun.errors import InputError, Notice


def make_heteroscedastic_frame(rows, seed):
    """The noise grows with the mean, and is four times as large in the south, which has the same mean."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": rng.uniform(1, 5, rows), "other": rng.normal(size=rows)}).round(3)
    frame["region"] = rng.choice(["north", "south"], rows)
    noise = np.where(frame.region == "south", 1, 0.25) * frame["size"] * rng.normal(size=rows)
    return frame.assign(y=10 * frame["size"] - 20 + noise)


def is_covered(intervals, targets):
    return ((intervals["lower"].to_numpy() <= targets) & (targets <= intervals["upper"].to_numpy())).to_numpy()


def test_intervals_cover_each_kind_of_row_and_are_wider_for_hard_ones(project):
    run, new = (
        project.fit(make_heteroscedastic_frame(3000, 0), base_models=["ridge"], folds={"count": 3, "repeats": 2}),
        make_heteroscedastic_frame(8000, 1),
    )
    intervals = run.predict_interval(new, 0.9, "ridge")
    is_inside, width = is_covered(intervals, new.y), (intervals["upper"] - intervals["lower"]).to_numpy()
    assert is_inside.mean() == pytest.approx(0.9, abs=0.015)
    for rows in (new.region == "south", new.region == "north", new["size"] < 2, new["size"] > 4):
        assert is_inside[rows].mean() == pytest.approx(0.9, abs=0.04)
    ideal = 2 * 1.645 * np.where(new.region == "south", 1, 0.25) * new["size"]
    assert np.median(np.abs(np.log(width / ideal))) < 0.12
    assert is_covered(run.predict_interval(new, 0.5, "ridge"), new.y).mean() == pytest.approx(0.5, abs=0.03)
    for result in run.report["results"]:
        assert is_covered(run.predict_interval(new, 0.9, result["name"]), new.y).mean() == pytest.approx(0.9, abs=0.025)

    alone = run.predict_interval(new.iloc[7].to_dict(), 0.9, "ridge")
    assert alone.row(0) == pytest.approx(intervals.row(7))
    (project.directory / "train.csv").unlink()
    printed = project.run_cli(
        "predict", "latest", project.write("new.csv", new[:9]), "--interval", 0.9, "--use", "ridge"
    )
    assert list(printed.parse_csv()) == ["y", "lower", "upper"]
    assert np.allclose(printed.parse_csv().astype(float), intervals[:9].to_numpy())


@pytest.mark.parametrize(
    ("transform", "low", "high"),
    [(np.exp, 0, np.inf), (lambda y: (y + 3).clip(1, 5), 1, 5), (lambda y: 1 / (1 + np.exp(-3 * y)), 0, 1)],
)
def test_an_interval_stays_within_the_bounds_of_the_target(project, transform, low, high):
    data, new = (make_table("regression", 600, seed).assign(y=lambda frame: transform(frame.y)) for seed in (0, 1))
    run = project.fit(data, base_models=["ridge"])
    intervals = run.predict_interval(new, 0.95, "ridge")
    assert intervals["lower"].min() == low
    assert intervals["upper"].max() == high or high == np.inf
    assert is_covered(intervals, new.y).mean() > 0.91


def test_sets_follow_the_conformal_quantile_of_the_stored_probabilities(project):
    run = project.fit(make_table("multiclass", 500), base_models=["logistic_regression"])
    new = make_table("multiclass", 3000, 1)
    sets = [text.split("|") for text in run.predict_interval(new, 0.9, "logistic_regression")["set"]]
    assert np.mean([label in label_set for label, label_set in zip(new.y, sets, strict=True)]) == pytest.approx(
        0.9, abs=0.03
    )
    stored = read_stored_values(run, "logistic_regression")
    targets = [run.classes.index(label) for label in run.out_of_fold["target"]]
    scores = sorted(
        (1 if row.argmax() == code else row[code] for row, code in zip(stored, targets, strict=True)), reverse=True
    )
    rank = math.ceil(0.9 * (len(scores) + 1))
    for row, label_set in zip(run.predict_proba(new, "logistic_regression"), sets, strict=True):
        for label, probability in zip(run.classes, row, strict=True):
            if probability >= scores[rank - 1] or probability == row.max():
                assert label in label_set
            elif probability <= scores[rank]:
                assert label not in label_set


def test_coverage_is_by_weight(project):
    data = make_heteroscedastic_frame(2000, 0).assign(w=lambda frame: np.where(frame.region == "south", 1, 0.01))
    run, new = (
        project.fit(data, {"weight": "w", "drop": ["region"]}, base_models=["ridge"]),
        make_heteroscedastic_frame(4000, 1),
    )
    south = new[new.region == "south"]
    assert is_covered(run.predict_interval(south, 0.9, "ridge"), south.y).mean() == pytest.approx(0.9, abs=0.03)


def test_a_level_needs_enough_rows_or_groups(project):
    data = make_table("regression", 60).assign(g=np.arange(60) % 6)
    project.fit(data, {"test_size": 0}, base_models=["ridge"], folds={"count": 3, "repeats": 3})
    predict = ("predict", "latest", "train.csv", "--interval")
    assert project.run_cli(*predict, 0.99).assert_failed("at least 99 rows", "has 60.", "0.98 or less")
    assert project.run_cli(*predict, 0.98).status == 0
    assert project.run_cli(*predict, 90).assert_failed("between 0 and 1")
    assert project.run_cli(*predict, 0.9, "--submission").assert_failed("not both")
    project.fit(data, {"test_size": 0, "group": "g"}, base_models=["ridge"])
    assert project.run_cli(*predict, 0.9).assert_failed("at least 9 groups", "has 6.", "0.85 or less")
    assert project.run_cli(*predict, 0.85).status == 0


def test_a_forecast_learns_from_forward_errors_and_says_what_it_assumes(project):
    data = make_heteroscedastic_frame(1500, 0).assign(day=pd.date_range("2020-01-01", periods=1500))
    run = project.fit(data[:1000], {"time": "day", "test_size": 0}, base_models=["ridge"])
    with pytest.warns(Notice, match="forward folds"):
        assert is_covered(run.predict_interval(data[1000:], 0.9, "ridge"), data.y[1000:]).mean() == pytest.approx(
            0.9, abs=0.05
        )


def test_a_leaky_result_has_no_interval(project):
    leaky = {"strategy": "naive_stacking", "name": "leaky", "meta_rows": "test"}
    run = project.fit(base_models=["decision_tree", "knn"], strategies=[leaky])
    with pytest.raises(InputError, match="leaky"):
        run.predict_interval("train.csv", use="leaky")


def test_a_constant_error_gives_finite_intervals(project):
    data = make_table("regression").assign(x0=np.arange(200) % 4).assign(y=lambda frame: 1.5 * frame.x0 - 2)
    intervals = project.fit(data, {"task": "regression"}).predict_interval(data, use="decision_tree")
    assert is_covered(intervals, data.y).all()
    assert (intervals["upper"] - intervals["lower"]).max() < 1e-9


def test_a_forecast_does_not_expect_its_past_bias_to_last(project):
    """A tree lags behind a rise, so all its forward errors are positive. Then the target falls."""
    rng, days = np.random.default_rng(0), np.arange(700)
    level = 100 + np.where(days < 600, days / 10, 40)
    data = pd.DataFrame({"day": days, "x": rng.normal(size=700), "y": level + rng.normal(size=700)})
    run = project.fit(data[:600], {"time": "day", "test_size": 0})
    with pytest.warns(Notice, match="forward folds"):
        intervals = run.predict_interval(data[600:], use="decision_tree")
    assert np.allclose(intervals["upper"] - intervals["y"], intervals["y"] - intervals["lower"])


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_test_rows_change_no_interval_but_show_a_shortfall(project, task):
    outputs = []
    for test in (make_table(task, 300, 1), make_table(task, 300, 1).assign(y=make_table(task, 300, 2).y)):
        project.fit(make_table(task, 600), {"test_path": project.write("test.csv", test)}, base_models=["ridge"])
        outputs.append(project.run_cli("predict", "latest", "test.csv", "--interval", 0.9))
    assert outputs[0].parse_csv().equals(outputs[1].parse_csv())
    assert ["of the run's test rows" in output.err for output in outputs] == [False, True]
