import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import get_results, make_table, read_stored_values

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.evaluation.intervals import Estimate, IntervalEstimator
from stackrun.metrics import get_metric_class

LINEAR_AND_TREE_MODELS = ["ridge", {"model": "decision_tree", "params": {"max_depth": 2}}]


def make_linear_and_step_frame(rows=800):
    data = make_table("regression", rows)
    return data.assign(
        y=data.x0 + data.x1 + 4 * (abs(data.x2) < 0.7) + 0.5 * np.random.default_rng(1).normal(size=rows)
    )


def test_members_that_complement_each_other_are_better(project):
    run = project.fit(make_linear_and_step_frame(), base_models=LINEAR_AND_TREE_MODELS)
    verdict, results = run.verdict, get_results(run)
    assert verdict["outcome"] == "better"
    assert verdict["difference"] == pytest.approx(
        results[verdict["baseline"]]["cv"]["rmse"] - results[run.best]["cv"]["rmse"]
    )
    assert 0 < verdict["interval"][0] < verdict["difference"] < verdict["interval"][1]
    assert all(change < 0 for change in run.report["diversity"]["change_without"].values())
    errors = [
        read_stored_values(run, name) - run.out_of_fold["target"].to_numpy() for name in ("ridge", "decision_tree")
    ]
    assert run.report["diversity"]["mean_correlation"] == pytest.approx(np.corrcoef(errors)[0, 1])
    assert "is better than" in project.run_cli("fit", "config.yaml").out


def test_a_vote_with_a_poor_member_is_worse(project):
    data = make_table("regression", 500).assign(y=lambda frame: frame.x0 + 0.1 * frame.x3).drop(columns="x3")
    poor = {"model": "decision_tree", "preprocess": {"columns": ["x1"]}}
    verdict = project.fit(data, base_models=["ridge", poor], strategies=["soft_voting"]).verdict
    assert (verdict["outcome"], verdict["baseline"]) == ("worse", "ridge")
    assert verdict["interval"][1] < 0


def test_a_tie_names_the_cheapest_and_a_next_step(project):
    verdict = project.fit(make_table("regression"), base_models=["ridge", "linear_regression"]).verdict
    assert verdict["outcome"] == "tie"
    assert verdict["choice"]["recommended"] in ("ridge", "linear_regression")
    assert "other kinds of model" in verdict["sentence"]


def test_shrinking_toward_the_mean_of_noise_is_no_gain(project):
    data = make_table("regression", 400).assign(y=np.random.default_rng(5).normal(size=400))
    verdict = project.fit(data, base_models=["decision_tree", "knn"]).verdict
    assert (verdict["outcome"], verdict["beats_constant"]) == ("tie", False)


def test_a_paired_interval_on_test_rows_is_students():
    rng = np.random.default_rng(0)
    targets = Targets(rng.normal(size=150))
    first, second = rng.normal(size=(2, 150, 1))
    estimator, mae = IntervalEstimator.from_test_rows(targets), get_metric_class("mae")()
    difference = estimator.estimate(mae, Predictions(first, "numbers")) - estimator.estimate(
        mae, Predictions(second, "numbers")
    )
    expected = stats.ttest_rel(
        abs(first[:, 0] - targets.values), abs(second[:, 0] - targets.values)
    ).confidence_interval()
    low, high = estimator.compute_paired_interval(difference)
    assert (low, high) == pytest.approx(tuple(expected), abs=0.02 * (high - low))  # up to a small skew correction


def test_a_perfect_score_gets_a_wilson_interval():
    targets = Targets(np.arange(50) % 2, ("a", "b"))
    estimator, accuracy = IntervalEstimator.from_test_rows(targets), get_metric_class("accuracy")()
    interval = estimator.compute_interval(
        accuracy, estimator.estimate(accuracy, Predictions(np.eye(2)[targets.values], "probabilities"))
    )
    assert interval == pytest.approx(tuple(stats.binomtest(50, 50).proportion_ci(method="wilson")), abs=0.01)


def test_copies_within_a_group_add_no_confidence():
    errors, mae = np.random.default_rng(0).normal(size=30), get_metric_class("mae")()
    estimators = [
        IntervalEstimator.from_test_rows(Targets(errors)),
        IntervalEstimator.from_test_rows(Targets(errors.repeat(20), groups=np.arange(30).repeat(20))),
    ]
    ungrouped, grouped = (
        estimator.compute_interval(
            mae, estimator.estimate(mae, Predictions(np.zeros((len(estimator.targets), 1)), "numbers"))
        )
        for estimator in estimators
    )
    assert grouped == pytest.approx(ungrouped)


def test_independent_strategies_widen_the_interval_by_the_sidak_correction():
    rng, estimator = np.random.default_rng(0), IntervalEstimator.from_test_rows(Targets(np.zeros(200)))
    differences = [Estimate(0, rng.normal(size=200)) for _ in range(5)]
    assert estimator.compute_joint_tail(differences) == pytest.approx((1 - 0.95**0.2) / 2, rel=0.25)
    assert estimator.compute_joint_tail(differences[:1] * 5) == pytest.approx(0.025, rel=0.15)


def test_the_winner_among_useless_models_is_corrected_to_chance():
    rng, accuracy = np.random.default_rng(0), get_metric_class("accuracy")()
    estimator = IntervalEstimator.from_test_rows(Targets(np.arange(200) % 2, ("a", "b")))
    raw, corrected = [], []
    for _ in range(60):
        scores = [estimator.estimate(accuracy, Predictions(rng.random((200, 2)), "probabilities")) for _ in range(20)]
        raw.append(max(score.value for score in scores))
        corrected.append(estimator.estimate_selected_score(scores))
    assert np.mean(raw) > 0.55
    assert np.mean(corrected) == pytest.approx(0.5, abs=0.01)


def test_importance_finds_the_columns_that_matter(project):
    data = make_table("regression", 400).assign(y=lambda frame: 3 * frame.x1 + frame.x0)
    page = project.fit(data, base_models=["ridge"]).write_html(importance=True).read_text("utf-8")
    section = page[page.index("loss when shuffled") :]
    assert section.index(">x1<") < section.index(">x0<") < section.index(">x3<")
    project.write("train.csv", data[::-1])
    assert project.run_cli("report", "latest", "--importance").assert_failed("has changed")


def test_a_passthrough_stack_that_can_infer_held_out_targets_is_unranked(project):
    rng = np.random.default_rng(0)
    data = make_table("regression", 400).assign(
        user=rng.choice([f"u{i}" for i in range(60)], 400), y=rng.normal(size=400)
    )
    stacks = [
        {"strategy": "cv_stacking", "passthrough": True},
        {"strategy": "soft_voting", "models": ["cv_stacking", "ridge"]},
        "nnls",
    ]
    run = project.fit(data, base_models=["ridge"], strategies=stacks, folds=5)
    assert get_results(run)["cv_stacking"]["cv"]["r2"] > 0.1
    assert [name for name, row in get_results(run).items() if row["ranked"]] == ["ridge", "nnls"]
    nested = project.fit(data, base_models=["ridge"], strategies=stacks, folds=5, evaluation="nested")
    assert get_results(nested)["cv_stacking"]["ranked"]
    assert get_results(nested)["cv_stacking"]["cv"]["r2"] < 0


@pytest.mark.parametrize(("model_count", "prefers_blend"), [(7, False), (8, True)])
def test_among_many_models_a_blend_is_preferred_to_a_narrow_leader(project, model_count, prefers_blend):
    random = np.random.default_rng(1)
    columns = {f"x{index}": random.normal(size=80) for index in range(8)}
    data = pd.DataFrame(columns | {"y": columns["x0"] + random.normal(size=80)})
    models = [{"model": "ridge", "name": name, "preprocess": {"columns": [name]}} for name in columns][:model_count]
    run = project.fit(data, base_models=models, strategies=["nnls"])
    leader = run.table["name"][0]
    assert leader in columns
    assert run.best == ("nnls" if prefers_blend else leader)
    assert run.verdict["choice"].get("outscored_by") == (leader if prefers_blend else None)
    assert ("partly luck" in (run.folder / "report.txt").read_text()) == prefers_blend


def test_among_many_models_one_that_clearly_leads_is_best(project):
    """`shrunk_weights` gives the useless models some weight."""
    data = make_table("regression", 400).assign(y=lambda frame: frame.x0 + 0.01 * frame.x1)
    useless = [{"model": "ridge", "name": f"useless{index}", "preprocess": {"columns": ["x3"]}} for index in range(7)]
    assert project.fit(data, base_models=["ridge", *useless], strategies=["shrunk_weights"]).best == "ridge"
