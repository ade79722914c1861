"""Scores compare only comparable rows, and their intervals are based on independent units."""

import json
import logging
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import ROOT, get_results, make_table, read_stored_values

from stackrun.core.task import Targets
from stackrun.errors import InputError
from stackrun.metrics.scorer import ScorerMetric
from stackrun.user_code.code_identity import describe_code

NO_TEST_SPLIT = {"test_size": 0}
SCORERS = """
import numpy as np
from sklearn import metrics
from sklearn.metrics import make_scorer

def squares(actual, predicted):
    return np.sqrt(np.mean((actual - predicted) ** 2))

def area(actual, scores):
    order = np.sign(scores[actual == "b", None] - scores[actual != "b"])
    return (1 + order.mean()) / 2

def pinball(actual, predicted):
    return np.maximum(0.9 * (actual - predicted), 0.1 * (predicted - actual)).mean()

rmse = make_scorer(squares, greater_is_better=False)
auc = make_scorer(area, response_method="predict_proba")
quantile = make_scorer(pinball, greater_is_better=False)
recall = make_scorer(lambda actual, predicted: np.mean(predicted[actual == "b"] == "b"))
correlation = make_scorer(lambda actual, scores: np.corrcoef(actual, scores)[0, 1] if np.ptp(scores) > 0.5 else np.nan)
"""
LOG_LOSS = metrics.make_scorer(metrics.log_loss, greater_is_better=False, response_method="predict_proba")
AUC, F1, ACCURACY = map(metrics.get_scorer, ("roc_auc", "f1_macro", "accuracy"))


@pytest.fixture(autouse=True)
def scoring_module(project):
    project.write("scoring.py", SCORERS)
    yield
    sys.modules.pop("scoring", None)


def make_noise_frame(row_count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 3)), columns=["x0", "x1", "x2"])


def make_drifting_frame(row_count=1500):
    rate = np.linspace(0.02, 0.98, row_count) ** 0.5
    return make_noise_frame(row_count).assign(
        day=range(row_count), y=np.where(np.random.default_rng(1).random(row_count) < rate, "b", "a")
    )


def get_baseline(run):
    (row,) = (row for row in run.report["results"] if row["kind"] == "baseline")
    return row


@pytest.mark.parametrize("metric", ["roc_auc", "scoring.auc"])
def test_a_drifting_base_rate_does_not_raise_the_score(project, metric):
    uninformed = {"model": "naive_bayes", "preprocess": {"columns": ["x0", "x1"]}}
    run = project.fit(
        make_drifting_frame(), {"time": "day"}, base_models=[uninformed], strategies=["greedy"], metric=metric, folds=9
    )
    constant, model = get_baseline(run)["cv"], get_results(run)["naive_bayes"]["cv"]
    assert (constant[metric], constant["balanced_accuracy"], constant["mcc"]) == (0.5, 0.5, 0)
    assert constant["quadratic_kappa"] == 0
    assert model[metric] == pytest.approx(0.5, abs=0.04)
    assert not run.verdict["beats_constant"]


def test_r2_under_time_gives_no_credit_for_the_trend_between_periods(project):
    data = make_noise_frame(400).assign(day=range(400), trend=np.arange(400) // 100 * 50.0)
    data = data.assign(y=data.trend + data.pop("x2"))
    run = project.fit(
        data, NO_TEST_SPLIT | {"time": "day"}, base_models=["linear_regression"], metric="r2", strategies=[]
    )
    assert get_results(run)["linear_regression"]["cv"]["r2"] == pytest.approx(0, abs=0.15)


@pytest.mark.parametrize(
    ("metric", "oracle"), [("roc_auc", metrics.roc_auc_score), ("average_precision", metrics.average_precision_score)]
)
def test_a_ranking_score_is_the_weighted_mean_over_the_folds_that_hold_two_classes(project, metric, oracle):
    data = make_table(rows=240).assign(w=np.arange(240) % 5 + 1.0, part=np.arange(240) % 4)
    data.loc[data.part == 3, "y"] = "a"
    run = project.fit(
        data, NO_TEST_SPLIT | {"weight": "w"}, base_models=["naive_bayes"], metric=metric, folds={"column": "part"}
    )
    scores, fold_masks = read_stored_values(run, "naive_bayes")[:, 1], [data.part == fold for fold in range(3)]
    expected = [oracle(data.y[mask] == "b", scores[mask], sample_weight=data.w[mask]) for mask in fold_masks]
    expected = np.average(expected, weights=[data.w[mask].sum() for mask in fold_masks])
    assert get_results(run)["naive_bayes"]["cv"][metric] == pytest.approx(expected)


@pytest.mark.parametrize("folds", [15, 30])
def test_tiny_folds_and_leave_one_out_can_be_ranked(project, folds):
    data = make_noise_frame(30).assign(y=["a", "b"] * 15)
    data.x0 += 2 * (data.y == "b")
    tuned = {"model": "naive_bayes", "tune": {"var_smoothing": [1e-9]}}
    run = project.fit(data, NO_TEST_SPLIT, base_models=[tuned], metric="roc_auc", folds=folds, strategies=["greedy"])
    row = get_results(run)["naive_bayes_1"]
    assert get_baseline(run)["cv"]["roc_auc"] == 0.5
    assert 0.5 > row["cv"]["roc_auc"] - row["cv_interval"]["roc_auc"][0] > 0.1
    assert row["cv"]["roc_auc"] > 0.7
    assert ("rows of different folds" in str(run.report["warnings"])) == (folds == 30)


def test_noise_does_not_beat_a_constant_by_the_average_precision_of_small_folds(project):
    data = make_noise_frame(400).assign(y=["a", "b"] * 200)
    run = project.fit(
        data, NO_TEST_SPLIT, base_models=["naive_bayes"], metric="average_precision", folds=50, strategies=["nnls"]
    )
    assert (
        get_results(run)["naive_bayes"]["cv"]["average_precision"] > get_baseline(run)["cv"]["average_precision"] + 0.05
    )
    assert not run.verdict["beats_constant"]


def test_periods_of_one_class_each_cannot_be_ranked(project):
    data = make_noise_frame(80).assign(day=range(80), y=["a", "b"] * 20 + ["a"] * 20 + ["b"] * 20)
    assert project.try_fit(data, NO_TEST_SPLIT | {"time": "day"}, metric="roc_auc").assert_failed("no scored period")


@pytest.mark.parametrize("seed", range(3))
def test_five_positives_give_a_tie_and_wide_intervals(project, seed):
    data = make_noise_frame(2000, seed).assign(y=[1] * 5 + [0] * 1995)
    run = project.fit(data, base_models=["logistic_regression", "naive_bayes"], metric="roc_auc", folds=5)
    assert (run.verdict["outcome"], get_baseline(run)["cv"]["roc_auc"]) == ("tie", 0.5)
    assert all(np.ptp(row["cv_interval"]["roc_auc"]) > 0.5 for row in run.report["results"])


@pytest.mark.parametrize(("metric", "dataset"), [("rmse", {}), ("scoring.rmse", {}), ("rmse", {"time": "day"})])
def test_a_few_rows_never_decide_a_verdict(project, metric, dataset):
    data = make_noise_frame(400).assign(y=lambda frame: 100 * frame.x0, day=range(400))
    accurate, is_outlier = data.y + np.random.default_rng(1).normal(size=400), np.isin(range(400), range(220, 400, 40))
    for name, error in (("over", 200), ("under", -200)):
        project.write(f"{name}.csv", pd.DataFrame({"row": range(400), "y": accurate + error * is_outlier}))
    members = [{"oof": "over.csv"}, {"oof": "under.csv"}]
    verdict = project.fit(
        data, NO_TEST_SPLIT | dataset, base_models=members, metric=metric, strategies=["soft_voting"]
    ).verdict
    assert verdict["difference"] > 20
    assert (verdict["outcome"], verdict["beats_constant"]) == ("tie", True)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("rmse", np.mean),
        ("mae", np.median),
        ("rmsle", lambda y: np.expm1(np.log1p(y).mean())),
        ("scoring.quantile", lambda y: np.quantile(y, 0.9)),
    ],
)
def test_the_baseline_is_the_metrics_best_constant_on_the_training_rows(project, metric, expected):
    data = make_noise_frame(603).assign(y=np.random.default_rng(1).lognormal(size=603))
    run = project.fit(data, NO_TEST_SPLIT, metric=metric, strategies=["nnls"])
    name, in_first_fold = get_baseline(run)["name"], (run.out_of_fold["fold"] == 0).to_numpy()
    assert name == ("mean_target" if metric == "rmse" else "best_constant")
    assert run.predict(data[:1], name) == pytest.approx(expected(data.y), rel=0.03)
    assert read_stored_values(run, name)[in_first_fold] == pytest.approx(expected(data.y[~in_first_fold]), rel=0.03)
    assert not run.verdict["beats_constant"]


@pytest.mark.parametrize(("metric", "score"), [("f1", 0.4), ("scoring.recall", 1)])
def test_the_best_constant_may_be_the_rare_class(project, metric, score):
    run = project.fit(make_noise_frame(300).assign(y=list("aaab") * 75), metric=metric, strategies=["cv_stacking"])
    assert get_baseline(run)["cv"][metric] == pytest.approx(score)
    assert set(run.predict(make_noise_frame(5), "best_constant")) == {"b"}
    assert not run.verdict["beats_constant"]


def test_a_score_undefined_for_a_constant_is_compared_with_permuted_predictions(project):
    run = project.fit(
        make_table("regression"), base_models=["ridge"], metric="scoring.correlation", strategies=["nnls"]
    )
    assert get_baseline(run)["cv"]["scoring.correlation"] is None
    assert run.verdict["beats_constant"]


@pytest.mark.parametrize(
    ("task", "scorer_name", "metric_name"), [("regression", "rmse", "rmse"), ("binary", "auc", "roc_auc")]
)
@pytest.mark.parametrize("dataset", [{}, {"group": "shop"}])
def test_a_users_scorer_gets_the_built_in_interval_under_repeats(project, task, scorer_name, metric_name, dataset):
    data = make_table(task, 300).assign(shop=np.arange(300) // 3)
    folds, scorer_name = {"count": 3, "repeats": 4}, f"scoring.{scorer_name}"
    row = get_results(project.fit(data, dataset, base_models=["knn"], metric=scorer_name, folds=folds, strategies=[]))[
        "knn"
    ]
    assert row["cv"][scorer_name] == pytest.approx(row["cv"][metric_name])
    assert np.ptp(row["cv_interval"][scorer_name]) == pytest.approx(np.ptp(row["cv_interval"][metric_name]), rel=0.25)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LOG_LOSS", ("probabilities", False, "always")),
        ("AUC", ("probabilities", True, "never")),
        ("F1", ("labels", True, "without_time")),
        ("ACCURACY", ("labels", True, "always")),
    ],
)
def test_a_scorers_attributes_are_inferred_by_probing(name, expected):
    """This also checks that the sign is parsed from a scorer's repr."""
    metric = ScorerMetric(f"{__name__}.{name}", Targets(np.arange(60) % 2, ("a", "b")), InputError)
    assert (metric.needs, metric.greater_is_better, metric.pooling) == expected


@pytest.mark.parametrize(
    ("edit", "is_same"),
    [
        (("limit=1e9", "limit=1e8"), False),
        (("FLOOR = -1", "FLOOR = -2"), False),
        (("max(error, FLOOR)", "max(error, FLOOR, -3)"), False),
        (("def loss", "# A comment.\nOTHER = 1\ndef loss"), True),
    ],
)
def test_an_edited_scorer_is_never_ranked_or_gated_with_the_old_one(project, edit, is_same):
    code = (
        "from sklearn.metrics import make_scorer\nFLOOR = -1\n"
        "def helper(error):\n    return max(error, FLOOR)\n"
        "def loss(a, b, limit):\n    return min(helper(abs(a - b).mean()), limit)\n"
        "mine = make_scorer(loss, greater_is_better=False, limit=1e9)\n"
    )
    run_directories = []
    for text in (code, code.replace(*edit) + "\n"):
        project.write("scoring.py", text)
        sys.modules.pop("scoring", None)
        run_directories.append(project.fit(make_table("regression"), metric="scoring.mine", strategies=[]).folder)
    assert len({row["group"] for row in project.run_cli("compare", "--format", "json").parse_json()}) == 2 - is_same
    gate = project.run_cli("compare", run_directories[1], "--baseline", run_directories[0], "--fail-on-regression")
    assert gate.status == 0 if is_same else gate.assert_failed("edited scorer")


def test_code_is_described_with_its_closures_and_without_addresses():
    def make_scaler(factor):
        return lambda value: factor * value

    assert describe_code(make_scaler(2)) == describe_code(make_scaler(2)) != describe_code(make_scaler(3))
    assert describe_code(make_scaler(logging.getLogger("a"))) == describe_code(make_scaler(logging.getLogger("b")))
    assert "0x" not in describe_code([AUC, make_scaler(object()), np.random.default_rng(0)])


@pytest.mark.parametrize(("metric", "groups"), [("accuracy", 1), ("roc_auc", 2)])
def test_runs_that_pooled_every_metric_are_ranked_separately_only_if_the_method_differs(project, metric, groups):
    new = project.fit(metric=metric).folder
    old = shutil.copytree(new, new.with_name("2020-01-01_000000_old"))
    recorded = json.loads((ROOT / "tests/format1/run/baseline.json").read_text())["fingerprint"]
    for path in (old / "report.json", old / "baseline.json"):
        values = json.loads(path.read_text())
        path.write_text(json.dumps(values | {"fingerprint": {key: values["fingerprint"][key] for key in recorded}}))
    assert len({row["group"] for row in project.run_cli("compare", "--format", "json").parse_json()}) == groups
    assert project.run_cli("compare", new, "--baseline", old).status == 2 * (groups - 1)
    assert "Ranked apart: another way" in project.run_cli("compare", "--metric", "average_precision").out


def test_rmsle_clips_both_scored_and_new_predictions_at_zero(project):
    data = make_table("regression").assign(y=lambda frame: frame.y.clip(0))
    run = project.fit(data, base_models=["ridge", "knn"], metric="rmsle", strategies=["cv_stacking", "naive_stacking"])
    for name, row in get_results(run).items():
        assert run.predict(data, name).min() >= 0
        predicted = read_stored_values(run, name)
        assert row["cv"]["rmsle"] == pytest.approx(
            metrics.root_mean_squared_log_error(run.out_of_fold["target"], predicted)
        )
    assert run.predict(data, "ridge").min() == 0
