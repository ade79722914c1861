"""`score`: a stored run on a later file."""

import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import ROOT, make_table

LINEAR, STUMP = ["logistic_regression"], [{"model": "decision_tree", "params": {"max_depth": 1}}]
SIMULATION = runpy.run_path(str(ROOT / "benchmarks" / "monitoring.py"))
pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")


def score(project, run, frame, *options):
    return project.run_cli("score", run.folder, project.write("later.csv", frame), *options)


def join_warnings(report):
    return " ".join(report["warnings"])


def test_scores_are_scikit_learns_with_weights_costs_and_missing_labels(project):
    train, later = (make_table(rows=300, seed=seed).assign(w=np.arange(300) % 3 + 1) for seed in (0, 1))
    costs = {"a": {"b": 5}, "b": {"a": 1}}
    run = project.fit(train, {"weight": "w", "positive": "a"}, base_models=LINEAR, metric="cost", costs=costs)
    later.loc[::10, "y"] = None
    report, labeled = score(project, run, later, "--json").parse_json(), later.dropna()
    labels, probabilities = run.predict(labeled), run.predict_proba(labeled)[:, 0]
    assert report["scores"]["cost"] == pytest.approx(
        np.average((labels != labeled.y) * np.where(labeled.y == "a", 5, 1), weights=labeled.w)
    )
    assert report["scores"]["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(labeled.y == "a", probabilities, sample_weight=labeled.w)
    )
    assert report["scores"]["f1"] == pytest.approx(
        metrics.f1_score(labeled.y, labels, pos_label="a", sample_weight=labeled.w)
    )
    assert all(low <= report["scores"][name] <= high for name, (low, high) in report["intervals"].items())
    assert (report["scored_rows"], report["drift"], report["outcome"], report["promise"]) == (270, [], None, "tie")
    assert "30 rows with a missing target" in join_warnings(report)
    assert run.score(later)["scores"] == pytest.approx(report["scores"])
    assert "the rows count equally" in join_warnings(run.score(later.drop(columns="w")))
    score(project, run, later.assign(y="maybe")).assert_failed("no label is one of a, b")


def test_drift_is_ranked_by_dependence_and_needs_no_labels(project):
    days = pd.date_range("2024-01-01", periods=1000).astype(str)
    train, later = (
        make_table("regression", 500, seed, mixed=True).assign(day=days[500 * seed :][:500]) for seed in (0, 1)
    )
    run = project.fit(train, base_models=["ridge"])
    assert run.score(later)["drift"] == []
    later = later.drop(columns="y").assign(x3=np.nan, x0=later.x0 + 1, colour=later.colour.replace("red", "pink"))
    report = score(project, run, later, "--json").parse_json()
    assert report["scores"] is None
    assert [(drift["column"], drift["kind"]) for drift in report["drift"]] == [
        ("x0", "shift"),
        ("colour", "new_values"),
        ("x3", "blank"),
    ]
    assert report["follow_time"] == ["day"]
    assert report["averages"]["predicted"] == pytest.approx([run.predict(later).mean()])
    assert f"is higher: its median is {later.x0.median():.4g}" in score(project, run, later).out
    score(project, run, later, "--fail-on-regression").assert_failed("cannot judge")
    assert run.score(later.assign(day=None))["drift"][0]["column"] == "x0"


def test_dependence_is_that_of_the_chosen_result_even_through_an_interaction(project):
    train, later = (make_table(rows=600, seed=seed) for seed in (0, 1))
    train["y"] = np.where(train.x0 * train.x1 + 0.2 * train.x3 > 0, "a", "b")
    run = project.fit(train, base_models=["knn", {"model": "ridge", "preprocess": {"columns": ["x3"]}}])
    for use, order in (("knn", ["x0", "x3"]), ("ridge", ["x3", "x0"])):
        drift = run.score(later.assign(x0=np.nan, x3=np.nan), use=use)["drift"]
        assert [entry["column"] for entry in drift] == order
        assert drift[0]["dependence"] > 0.6 > drift[1]["dependence"]
    assert drift[1]["dependence"] == 0


@pytest.mark.slow
def test_the_verdict_and_the_gates(project):
    good = project.fit(make_table(rows=400), base_models=LINEAR, name="good")
    poor = project.fit(make_table(rows=400, seed=1).drop(columns="x0"), base_models=STUMP, metric="f1", name="poor")
    later = make_table(rows=500, seed=2)
    report = score(project, good, later, "--against", "poor", "--json", "--fail-on-regression").parse_json()
    accuracies = [np.mean(run.predict(later) == later.y) for run in (good, poor)]
    assert (report["outcome"], report["against"]["difference"]) == (
        "better",
        pytest.approx(accuracies[0] - accuracies[1]),
    )
    assert "was chosen by f1" in join_warnings(report)
    output = score(project, poor, later, "--against", "good", "--fail-on-regression")
    assert output.assert_failed("has regressed", status=3)
    assert "is worse than" in output.out
    assert good.score(later, good)["outcome"] == "tie"
    assert good.score(later, "good", against_use="majority_class")["outcome"] == "better"
    assert score(project, good, later, "--fail-on-regression").status == 0
    score(project, good, later.assign(x0=-later.x0), "--fail-on-regression").assert_failed(
        "its expected score", status=3
    )
    other = project.fit(make_table("regression"), name="numbers")
    score(project, good, later, "--against", other.folder).assert_failed("one predicts classes")


@pytest.mark.parametrize("has_ids", [False, True])
def test_rows_that_either_run_trained_on_do_not_decide(project, has_ids):
    old, month, new_rows = (
        make_table(rows=rows, seed=seed).assign(id=np.arange(rows) + 1000 * seed)
        for seed, rows in enumerate((400, 900, 60))
    )
    dataset = {"test_size": 0} | ({"id": "id"} if has_ids else {"drop": ["id"]})
    first = project.fit(old, dataset, base_models=LINEAR)
    overfitted = project.fit(pd.concat([old, month]), dataset)  # an unpruned tree, correct on every training row
    report = overfitted.score(pd.concat([month, new_rows]).sample(frac=1, random_state=0), first)
    assert (report["trained_rows"], report["scored_rows"]) == (900, 60)
    assert report["outcome"] != "better"
    assert report["scores"]["accuracy"] == pytest.approx(np.mean(overfitted.predict(new_rows) == new_rows.y))
    assert first.score(pd.concat([month, new_rows]), overfitted)["scored_rows"] == 60
    assert overfitted.score(month, first)["outcome"] is None
    score(project, overfitted, month, "--against", first.folder, "--fail-on-regression").assert_failed(
        "trained on 900 rows"
    )
    assert first.score(old.assign(x0=old.x0 + 0.01))["trained_rows"] == 0  # the same customers, a month later


def test_rows_that_are_equal_by_chance_are_scored(project):
    train, later = (make_table(rows=400, seed=seed).round() for seed in (0, 1))
    report = project.fit(train, base_models=LINEAR).score(later)
    assert (report["trained_rows"], report["scored_rows"]) == (0, 400)
    assert "equal values by chance" in join_warnings(report)


def test_runs_with_other_classes_are_judged_on_all_of_them(project):
    train, later = make_table("multiclass", 400), make_table("multiclass", 400, 1)
    narrow, wide = (project.fit(frame, base_models=LINEAR) for frame in (train[train.y != "a"], train))
    for primary, other, outcome in ((narrow, wide, "worse"), (wide, narrow, "better")):
        report = primary.score(later, other)
        assert report["outcome"] == outcome
        for part, run in ((report, primary), (report["against"], other)):
            assert part["scores"]["f1"] == pytest.approx(metrics.f1_score(later.y, run.predict(later), average="macro"))
    assert narrow.score(later)["scores"]["accuracy"] == pytest.approx(np.mean(narrow.predict(later) == later.y))


def test_copies_within_a_group_do_not_narrow_the_interval(project):
    run = project.fit(make_table("regression").assign(g=np.arange(200) // 4), {"group": "g"}, base_models=["ridge"])
    later = make_table("regression", 100, 1).assign(g=np.arange(100) + 40)
    once, tenfold = run.score(later), run.score(pd.concat([later] * 10))
    assert tenfold["intervals"]["rmse"] == pytest.approx(once["intervals"]["rmse"])
    assert "trained on the group of" in join_warnings(once)


def test_a_negative_target_under_rmsle_is_reported(project):
    data = make_table("regression").assign(y=lambda frame: frame.y.abs())
    project.fit(data, base_models=["ridge"], metric="rmsle")
    later = make_table("regression", seed=1).assign(y=lambda frame: frame.y.abs().mask(frame.index == 7, -2))
    later.to_csv(project.directory / "later.csv", index=False)
    alone = project.run_cli("score", "latest", "later.csv")
    assert alone.status == 0 and "line 9" in alone.err and "RMSLE needs targets of 0 or more" in alone.err
    assert project.run_cli("score", "latest", "later.csv", "--against", "latest").assert_failed("line 9", "--metric")


def test_a_forecast_on_later_days(project):
    frame = make_table("regression", 700).assign(
        day=pd.date_range("2023-01-01", periods=700).astype(str), n=range(5, 705)
    )
    run, later = project.fit(frame[:500], {"time": "day"}, base_models=["ridge"]), frame[500:]
    report = run.score(later)
    assert (report["drift"], report["follow_time"], report["warnings"]) == ([], ["day", "n"], [])
    assert run.score(later.assign(day="2025-01-01"))["intervals"]["rmse"]
    without_dates = run.score(later.assign(day=None))
    assert [drift["column"] for drift in without_dates["drift"]] == ["day"]
    assert without_dates["scores"]["rmse"]


@pytest.mark.slow
def test_a_users_scorer_and_features(project):
    code = """from sklearn.metrics import make_scorer, median_absolute_error
error = make_scorer(median_absolute_error, greater_is_better=False)
def add(frame):
    return frame.assign(both=frame.x1 * (frame.x2 > 0))
"""
    project.write("later_code.py", code)
    train, later = make_table("regression", 400), make_table("regression", 400, 1)
    plain = project.fit(train, base_models=["ridge"])
    run = project.fit(train, base_models=["ridge"], metric="later_code.error", features=["later_code.add"])
    report = run.score(pd.concat([later, train[:50]]), plain, metric="rmse")
    assert (report["outcome"], report["drift"]) == ("better", [])
    assert 30 < report["trained_rows"] < 50
    assert run.score(later)["scores"]["later_code.error"] == pytest.approx(np.median(abs(run.predict(later) - later.y)))
    assert {drift["column"] for drift in run.score(later.assign(x1=later.x1 * 100))["drift"]} == {"x1", "both"}


@pytest.mark.slow
def test_the_scorer_is_the_copy_that_the_run_stored(project):
    code = """from sklearn.metrics import make_scorer
def gap(actual, predicted):
    import later_unit
    return abs(actual - predicted).mean() * later_unit.UNIT
error = make_scorer(gap, greater_is_better=False)
"""
    project.write("later_scorer.py", code)
    project.write("later_unit.py", "UNIT = 2")
    run = project.fit(make_table("regression", 400), base_models=["ridge"], metric="later_scorer.error")
    later = make_table("regression", 400, 1)
    project.write("later_unit.py", "UNIT = 0.5")
    report = run.score(later)
    assert report["scores"]["later_scorer.error"] == pytest.approx(2 * report["scores"]["mae"])
    assert (report["promise"], report["warnings"]) == ("tie", [])
    (project.directory / "later_scorer.py").rename("away.py")
    assert (
        project.run_process("score", run.folder, project.write("later.csv", later), "--json").parse_json()["promise"]
        == "tie"
    )
    assert project.run_cli("report", run.folder, "--importance").status == 0
    (run.folder / "models" / "own" / "scorer.pkl").unlink()  # so it must be imported again
    assert "is left out" in join_warnings(run.score(later))
    (project.directory / "away.py").rename("later_scorer.py")
    assert "not comparable with the cross-validated score" in join_warnings(run.score(later))


def test_trained_rows_are_known_under_other_ids_and_with_other_last_digits(project):
    data = make_table("regression", 400).assign(
        key=[f"k{index}" for index in range(400)], x0=lambda frame: frame.x0 / 7
    )
    data.iloc[1:10, :4] = data.iloc[0, :4]
    run = project.fit(data, {"id": "key", "test_size": 0}, base_models=["ridge"])
    new = make_table("regression", 300, 1).assign(key=[f"n{index}" for index in range(300)])
    new.iloc[:2, :4] = data.iloc[0, :4]  # by chance
    assert run.score(new)["trained_rows"] == 0
    for old in (data.assign(key=range(400)), data.round(13), data.astype({"x0": "float32"})):
        assert run.score(pd.concat([old[200:], new[2:]]))["trained_rows"] == 200
    common = pd.concat([data, data[:80].assign(key=lambda frame: frame.key + "b")])
    run = project.fit(common, {"id": "key", "test_size": 0}, base_models=["ridge"])
    assert "training rows with other ids" in join_warnings(run.score(data.assign(key=range(400))))


def test_a_column_that_only_an_included_run_reads_is_checked(project):
    inner = project.fit(make_table(), base_models=LINEAR)
    outer = project.fit(make_table(), {"drop": ["x0"]}, base_models=["knn", {"run": str(inner.folder)}])
    report = outer.score(make_table(seed=1).assign(x0=np.nan), use="soft_voting")
    assert [(drift["column"], drift["kind"]) for drift in report["drift"]] == [("x0", "blank")]


def test_scoring_the_training_file_gives_the_test_scores(project):
    run = project.fit(make_table(rows=300), base_models=LINEAR)
    assert run.score("train.csv")["scores"] == pytest.approx(run.report["results"][0]["test"])


@pytest.mark.parametrize("kind", SIMULATION["KINDS"])
def test_false_alarms_are_rare_and_real_changes_are_found(kind):
    rng, changes = np.random.default_rng(0), ("blanked", "x1000", "/100")
    trials = [SIMULATION["run_drift_trial"](rng, kind, 1000, rows, changes) for rows in (100, 400, 3000) * 20]
    drift, broken, *detection_rates = np.mean(trials, axis=0)
    assert max(drift, broken) <= 0.05
    assert detection_rates == [1, 1, 1]
    outcomes = [SIMULATION["run_verdict_trial"](rng, kind, 300, metric) for metric in ("roc_auc", "rmse") * 200]
    assert outcomes.count("tie") >= 0.95 * len(outcomes)
