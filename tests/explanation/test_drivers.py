"""The drivers that a run records for its best result."""

import time

import numpy as np
import pandas as pd
import pytest
from support import FOREST, make_table

from stackrun.execution.scheduler import Resources
from stackrun.explanation.run_drivers import describe_drivers
from stackrun.workflow.training import train


def get_drivers_by_name(run):
    return {driver["name"]: driver for driver in run.report["drivers"]["columns"]}


def test_a_linear_models_drivers_are_its_coefficients(project):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(800, 3)), columns=["up", "down", "noise"])
    frame["echo"] = frame.up + 0.5 * rng.normal(size=800)  # correlated with the target, but redundant
    frame["colour"] = rng.choice(["red", "blue"], 800)
    frame["y"] = 3 * frame.up - frame.down + 4 * (frame.colour == "red") + 0.1 * rng.normal(size=800)
    run = project.fit(frame, base_models=["ridge"])
    drivers = get_drivers_by_name(run)
    assert list(drivers)[:3] == ["up", "colour", "down"]
    assert sum(drivers[name]["share"] for name in ("up", "colour", "down")) > 0.95
    assert run.report["drivers"]["explained"] > 0.97
    for name, slope in (("up", 3), ("down", -1)):
        assert np.polyfit(drivers[name]["points"], drivers[name]["effects"][""], 1)[0] == pytest.approx(slope, rel=0.1)
    steps = dict(zip(drivers["colour"]["points"], drivers["colour"]["effects"][""], strict=True))
    assert steps["red"] - steps["blue"] == pytest.approx(4, rel=0.05)


def test_drivers_name_words_and_follow_the_positive_class(project):
    frame = make_table(rows=400)
    frame["note"] = [f"the stay was {'awful' if y == 'a' else 'lovely'} in room {i}" for i, y in enumerate(frame.y)]
    note = get_drivers_by_name(project.fit(frame, {"positive": "a"}, base_models=["logistic_regression"]))["note"]
    effects = dict(zip(note["points"], note["effects"]["a"], strict=True))
    assert effects["awful"] > 0.2 > -0.2 > effects["lovely"]


def test_a_forecasts_drivers_are_those_of_the_saved_model(project):
    """The fold models, which have not yet seen the peak, would put it later or miss it."""
    frame = make_table("regression", 600).assign(day=pd.date_range("2023-01-01", periods=600).astype(str))
    frame["y"] += 20 * np.exp(-(((np.arange(600) - 200) / 50) ** 2))
    day = project.fit(frame, {"time": "day"}).report["drivers"]["columns"][0]
    peak = pd.Timestamp(day["points"][np.argmax(day["effects"][""])], unit="s")
    assert day["name"] == "day"
    assert abs((peak - pd.Timestamp(frame.day[200])).days) < 25


def test_a_forecast_that_stacks_the_mean_of_several_seeds_has_drivers(project):
    data = make_table("regression").assign(day=range(200))
    prepared = project.prepare(
        data, {"time": "day"}, base_models=[FOREST | {"seeds": 2}], strategies=["naive_stacking"]
    )
    outcome = train(prepared.plan, Resources(), time.monotonic())
    drivers = describe_drivers(outcome, prepared.source.schema, outcome.results["naive_stacking"])
    assert drivers["columns"][0]["name"] == "x0"
