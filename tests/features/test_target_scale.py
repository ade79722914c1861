"""A target that is shifted or scaled gives the same relative errors, ranking and verdict."""

import time

import numpy as np
import pytest
from support import LIGHTGBM, XGBOOST, get_results, make_table

from stackrun.config.loading import parse_config
from stackrun.core.task import Dataset, Feature, Rows, Targets, Task
from stackrun.evaluation.summary import summarize_outcome
from stackrun.evaluation.verdict import Comparison
from stackrun.execution.scheduler import Resources
from stackrun.report.wording import format_number
from stackrun.search.plan import make_plan
from stackrun.workflow.training import train

MODELS = ["ridge", "knn", {"model": "decision_tree", "params": {"max_depth": 3}}, LIGHTGBM, XGBOOST]
CHANGES = [(1.7e9, 1), (0, 1e-300), (0, 1e-13), (0, 1e300), (-3e200, 1e195)]


def compute_report(data, shift, scale, metric):
    """Start from arrays, so that only fitting and scoring are tested."""
    rows, targets = Rows.from_numbers(data.drop(columns="y").to_numpy()), Targets(shift + scale * data.y.to_numpy())
    features = tuple(Feature(f"x{index}", "number") for index in range(4))
    dataset = Dataset(Task(rows[60:], features, targets[60:]), rows[:60], targets[:60], np.arange(60))
    config = parse_config({"dataset": {}, "base_models": MODELS, "metric": metric, "folds": 3})
    outcome = train(make_plan(config, dataset), Resources(), time.monotonic())
    return summarize_outcome(outcome, Comparison(outcome), {})


def extract_scores(report, scale):
    """Return all values that are in the target's units, divided by `scale`."""
    metric, scores = report["metric"], {}
    for row in report["results"]:
        numbers = [row["cv"][metric], row["test"]["mae"], row["difference"], *row["cv_interval"][metric]]
        scores[row["name"]] = [*np.divide([*numbers, *row["difference_interval"]], scale), row["cv"]["r2"]]
    others = report["expected_score"], report["details"]["cv"]["residuals"]["sd"]
    scores["others"] = np.divide([*others, *report["diversity"]["change_without"].values()], scale)
    return scores | {"correlation": report["diversity"]["mean_correlation"]}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(2))
def test_a_shifted_or_scaled_target_gives_the_same_report(seed):
    data, metric = make_table("regression", 300, seed), ["rmse", "mae"][seed % 2]
    reference = compute_report(data, 0, 1, metric)
    for shift, scale in CHANGES:
        report = compute_report(data, shift, scale, metric)
        scores = extract_scores(report, scale)
        assert list(scores) == list(extract_scores(reference, 1))  # the ranking
        for name, expected in extract_scores(
            reference, 1
        ).items():  # rounding can change a tree's choice between two equal splits
            np.testing.assert_allclose(scores[name], expected, atol=5e-3, err_msg=f"{name}, {shift} + {scale} y")
        for key in ("outcome", "strategy", "baseline", "beats_constant"):
            assert report["verdict"][key] == reference["verdict"][key]
        assert report["warnings"] == reference["warnings"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_compare_the_gate_and_the_page_work_at_any_scale(project, scale):
    data = make_table("regression").assign(y=lambda frame: frame.y * scale)
    run = project.fit(data, base_models=MODELS[:2])
    assert format_number(get_results(run)["ridge"]["cv"]["rmse"]) in run.write_html().read_text("utf-8")
    project.fit(data, base_models=[{"model": "ridge", "preprocess": {"columns": ["x3"]}}])
    errors = [row["cv"]["rmse"] / scale for row in project.run_cli("compare", "--format", "json").parse_json()]
    assert np.diff(errors).min() > -1e-9
    assert project.run_cli("compare", "latest", "--baseline", run.folder, "--fail-on-regression").status == 3


@pytest.mark.parametrize("shift", [0, 1.7e9])
def test_rounding_error_is_no_gain_over_an_exact_fit(project, shift):
    data = make_table("regression", 400).assign(y=lambda frame: shift + frame.x0 + frame.x1 / 3)
    verdict = project.fit(data, base_models=["linear_regression", "knn"]).verdict
    assert (verdict["outcome"], verdict["difference"]) == ("tie", 0)


@pytest.mark.parametrize("power", [-300, -13, -4, -3, 0, 3, 9, 300])
def test_a_printed_score_keeps_three_digits(power):
    assert float(format_number(1.2345 * 10.0**power)) == pytest.approx(1.2345 * 10.0**power, rel=0.004, abs=0)


@pytest.mark.parametrize(("shift", "scale", "has_log"), [(0, 1, True), (0, 1e300, True), (1.7e9, 1, False)])
def test_auto_tries_the_logarithm_only_where_it_lessens_skew(shift, scale, has_log):
    target = shift + scale * np.random.default_rng(0).lognormal(size=200)
    task = Task(Rows.from_numbers(np.zeros((200, 1))), (Feature("x0", "number"),), Targets(target))
    plan = make_plan(parse_config({"dataset": {}, "base_models": "auto"}), Dataset(task))
    assert any(name.endswith("_log") for name in plan.options) == has_log
