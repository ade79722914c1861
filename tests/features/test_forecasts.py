"""Under `time`, the default models generalize beyond the training range."""

import numpy as np
import pandas as pd
import pytest
from support import get_results, get_scores, make_table

from stackrun.core.task import Rows
from stackrun.features.calendar import Calendar

DEFAULTS = ["lightgbm_quick", {"model": "random_forest_smooth", "params": {"n_estimators": 10}}, "ridge"]


def make_seasonal_frame(days, slope=0.0, rows_per_day=3):
    """Prices that peak in July and at weekends, from 1 July on."""
    random = np.random.default_rng(0)
    day = pd.Series(pd.date_range("2020-07-01", periods=days).repeat(rows_per_day))
    season = 40 * np.cos(2 * np.pi * (day.dt.day_of_year - 200) / 365) + 15 * (day.dt.day_of_week > 4)
    x = random.normal(size=len(day))
    return pd.DataFrame(
        {
            "day": day,
            "x": x,
            "y": 100 + season + 5 * x + slope * day.index / rows_per_day + random.normal(0, 3, len(day)),
        }
    )


@pytest.mark.parametrize("as_epoch", [False, True])
def test_under_two_years_of_history_the_season_is_not_taken_for_a_trend(project, as_epoch):
    data = make_seasonal_frame(440).assign(year=lambda d: d.day.dt.year)
    data["day"] = (data.day - pd.Timestamp(0)) // pd.Timedelta("1s") if as_epoch else data.day
    run = project.fit(data, {"time": "day"}, base_models=DEFAULTS, folds=5)
    results = get_results(run)
    assert all(
        results[name]["test"]["rmse"] < 0.35 * results["mean_target"]["test"]["rmse"]
        for name in ("lightgbm_quick", "ridge", run.best)
    )
    weights = list(results["cv_stacking"]["weights"].values())
    assert sum(weights) == pytest.approx(1)
    assert min(weights) >= 0
    assert run.predict(
        data[:30].assign(day=data.day[:30] + (1461 * 86_400 * 7 if as_epoch else pd.Timedelta(days=1461 * 7)))
    ) == pytest.approx(run.predict(data[:30]), abs=3)


@pytest.mark.slow
def test_with_years_of_history_models_keep_the_latest_level_or_follow_the_trend(project):
    models = [
        {"model": name, "name": f"{name} {trend}", "preprocess": {"trend": trend}}
        for name in ("lightgbm_steady", "ridge")
        for trend in ("none", "level", "linear")
    ]
    results = get_results(
        project.fit(make_seasonal_frame(1800, 0.05, 1), {"time": "day"}, base_models=models, strategies=[])
    )
    for name in ("lightgbm_steady", "ridge"):
        none, level, linear = (results[f"{name} {trend}"]["test"]["rmse"] for trend in ("none", "level", "linear"))
        assert linear < 0.5 * level < 0.3 * none, name


def test_a_half_life_favours_the_recent_rows(project):
    data = make_table("regression", 600).assign(step=range(600))
    data["y"] = np.where(data.step < 330, -1, 1) * data.x0
    models = ["ridge", {"model": "ridge", "name": "recent", "half_life": 0.05}]
    results = get_results(project.fit(data, {"time": "step"}, base_models=models, strategies=[]))
    assert results["ridge"]["test"]["r2"] < 0 < 0.9 < results["recent"]["test"]["r2"]
    assert project.try_fit(data, base_models=models).assert_failed("needs dataset.time")
    assert project.try_fit(data, preprocess={"trend": "linear"}).assert_failed("needs dataset.time")


def test_a_winner_of_the_forward_folds_is_chosen_only_when_clearly_ahead(project):
    data = make_table("regression", 900).assign(step=range(900), y=lambda d: d.x0 + d.x3 / 9).drop(columns="x3")
    similar_models = ["ridge", {"model": "ridge", "name": "firmer", "params": {"alpha": 1.2}}]
    noisy = data.assign(y=data.y + np.random.default_rng(1).normal(size=900))
    assert project.fit(noisy, {"time": "step"}, base_models=similar_models).best == "cv_stacking"
    run = project.fit(
        data,
        {"time": "step"},
        base_models=["ridge", {"model": "ridge", "name": "blunt", "params": {"alpha": 300}}],
        strategies=[{"strategy": "cv_stacking", "models": ["blunt"]}],
    )
    assert run.best == "ridge"


def test_a_test_score_far_from_the_cv_score_is_reported(project):
    data = make_table("regression", 600).assign(step=range(600))
    assert "far worse" not in project.try_fit(data, {"time": "step"}, base_models=["ridge"]).err
    data.loc[480:, "y"] += 4
    assert "far worse than the" in project.try_fit(data, {"time": "step"}, base_models=["ridge"]).err


def test_init_names_a_likely_time_column(project):
    data = make_seasonal_frame(100).assign(birth_date=lambda d: d.day - pd.Timedelta(days=9000))
    output = project.run_cli("init", project.write("train.csv", data.iloc[:, ::-1]), "--target", "y")
    assert "set dataset.time: day" in output.err
    assert "# time: day" in output.out
    assert (
        project.run_cli("check", project.write("made.yaml", output.out.replace("# time: day", "time: day"))).status == 0
    )
    assert "dataset.time" not in project.run_cli("init", "train.csv", "--target", "y", "--set", "dataset.time=day").err
    assert "dataset.time" not in project.run_cli("init", project.write("plain.csv", make_table()), "--target", "y").err


def test_the_calendar_matches_pandas():
    timestamps = pd.Series(
        pd.to_datetime(np.random.default_rng(0).integers(-(10**9), 3 * 10**9, 500) // 3600 * 3600, unit="s")
    )
    rows = Rows.from_numbers(((timestamps - pd.Timestamp(0)) / pd.Timedelta("1D")).to_numpy()[:, None])
    parts = Calendar(0, 1.0, ("hour", "weekday", "day of year"), use_basis_functions=False).transform(rows)
    np.testing.assert_allclose(
        parts, np.c_[timestamps.dt.hour / 2, timestamps.dt.day_of_week, timestamps.dt.day_of_year - 1], atol=1e-5
    )
    basis = Calendar(0, 1.0, ("weekday",), use_basis_functions=True).transform(rows)
    np.testing.assert_allclose(basis, 2 * np.eye(7)[timestamps.dt.day_of_week], atol=1e-5)


@pytest.mark.slow
def test_a_row_with_no_time_gets_the_latest_level(project):
    data = make_seasonal_frame(1500, 0.5, 1)
    models = [
        {"model": name, "name": f"{name} {trend}", "preprocess": {"trend": trend}}
        for name in ("lightgbm_quick", "ridge")
        for trend in ("level", "linear")
    ]
    run = project.fit(data, {"time": "day"}, base_models=models, strategies=[])
    for model in models:
        dated, undated = run.predict(pd.DataFrame({"day": [data.day[1199], pd.NaT], "x": 0.0}), use=model["name"])
        assert undated == pytest.approx(dated, rel=0.2), model


def test_a_trend_is_not_called_a_leak_but_a_copy_of_the_target_is(project):
    data = make_seasonal_frame(900, 2, 1).assign(week=lambda d: d.index // 7)
    assert "is a leak" not in project.try_fit(data, {"time": "day"}, base_models=["ridge"]).err
    data = make_seasonal_frame(900, 0.3, 1).assign(paid=lambda d: 2 * d.y)
    assert "most of the target: 'paid' (" in project.try_fit(data, {"time": "day"}, base_models=["ridge"]).err


def test_a_model_that_is_left_no_feature_predicts_the_mean(project):
    data = pd.DataFrame({"year": np.repeat(range(2010, 2020), 10), "y": np.random.default_rng(0).normal(size=100)})
    run = project.fit(data, {"time": "year"}, base_models=["ridge"], preprocess={"trend": "none"})
    assert run.predict(data[:3], use="ridge") == pytest.approx(data.y[:80].mean())


def test_an_early_fold_whose_rows_have_no_weight_fails_no_model(project):
    data = make_seasonal_frame(100).assign(w=lambda d: 1.0 * (d.index > 70))
    run = project.fit(data, {"time": "day", "weight": "w"}, base_models=DEFAULTS, folds=3)
    assert not run.report["failures"]
    assert any("counted equally" in warning for warning in run.report["warnings"])


def test_by_default_a_linear_model_follows_a_long_trend_however_the_date_is_written(project):
    data = make_seasonal_frame(1200, 0.05, 1)
    runs = [
        project.fit(data.assign(day=day), {"time": "day"}, base_models=["ridge", "lightgbm_steady"])
        for day in (data.day, data.day.dt.strftime("%Y%m%d"))
    ]
    errors = {name: row["test"]["rmse"] for name, row in get_results(runs[0]).items()}
    assert errors["ridge"] < 0.5 * errors["lightgbm_steady"]
    assert get_scores(runs[0]) == get_scores(runs[1])
