import sys

import numpy as np
import pandas as pd
import pytest
from support import FOREST, TASKS, get_results, get_scores, make_table

import stackrun
from stackrun.learners.candidates import Candidate
from stackrun.search.auto import MEMORY_REASON
from stackrun.search.racing import CONVERGED_REASON, DROPPED_REASON

RANGES = {"max_depth": {"low": 1, "high": 12}, "min_impurity_decrease": {"low": 1e-4, "high": 0.1, "log": True}}


def run_stored_config(project, run, *options):
    return stackrun.load(
        project.run_cli("fit", run.folder / "config.yaml", "--json", "--no-cache", *options).parse_json()["run_dir"]
    )


def test_a_small_grid_needs_no_optuna_and_each_trial_is_a_member(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    tuned = {"model": "knn", "tune": {"n_neighbors": [1, 25]}}
    run = project.fit(base_models=[tuned, "ridge"], strategies=[{"strategy": "nnls", "models": ["knn"]}])
    assert get_results(run)["nnls"]["members"] == ["knn_1", "knn_2"]
    assert run.report["fits"] == {"computed": 9, "cached": 0}
    plain = project.fit(base_models=[{"model": "knn", "params": {"n_neighbors": 25}}])
    assert get_scores(plain)["knn"] == get_scores(run)["knn_2"]
    assert project.try_fit(base_models=[{"model": "decision_tree", "tune": RANGES}]).assert_failed("pip install optuna")


@pytest.mark.slow
def test_tuning_drops_poor_trials_and_repeats_on_any_cores(project):
    config = project.write_config(base_models=[{"model": "decision_tree", "tune": RANGES, "trials": 12}], folds=5)
    serial, parallel = (
        stackrun.load(project.run_cli("fit", config, "--json", "--no-cache", "--jobs", jobs).parse_json()["run_dir"])
        for jobs in (1, 2)
    )
    assert get_scores(serial) == get_scores(parallel) == get_scores(run_stored_config(project, serial))
    assert 2 * 12 < serial.report["fits"]["computed"] < 5 * 12
    assert serial.report["expected_score"] < get_results(serial)[serial.best]["cv"]["accuracy"]


@pytest.mark.parametrize(
    ("space", "word"),
    [({"max_dept": [1]}, "'max_depth'"), ({"max_depth": [-3]}, "-3"), ({"max_depth": 3}, "list of choices")],
)
def test_an_invalid_search_space_is_rejected(project, space, word):
    assert project.try_fit(base_models=[{"model": "decision_tree", "tune": space}]).assert_failed("tune", word)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_auto_writes_the_plain_config_that_reproduces_it(project, task):
    run = project.fit(make_table(task, 150, mixed=True), base_models="auto", folds=2)
    assert len(run.report["config"]["base_models"]) > 3
    assert run.report["warnings"] == []
    assert get_scores(run_stored_config(project, run)) == get_scores(run)


@pytest.mark.slow
def test_auto_without_a_time_limit_repeats_on_any_cores_and_reports_what_it_dropped(project, monkeypatch):
    monkeypatch.setattr("stackrun.search.racing._MIN_GAIN", 1)
    config = project.write_config(make_table("regression", 150), base_models="auto", folds=2)
    serial, parallel = (
        project.run_cli("fit", config, "--json", "--no-cache", "--jobs", jobs).parse_json() for jobs in (1, 2)
    )
    assert get_scores(stackrun.load(serial["run_dir"])) == get_scores(stackrun.load(parallel["run_dir"]))
    assert serial["skipped"] == parallel["skipped"]
    assert set(serial["skipped"].values()) == {DROPPED_REASON, CONVERGED_REASON}
    assert not serial["skipped"].keys() & {result["name"] for result in serial["results"]}


@pytest.mark.slow
def test_the_stored_config_reproduces_a_race_under_a_time_limit(project, monkeypatch):
    monkeypatch.setattr("stackrun.search.auto.sort_contenders", lambda contenders: contenders[:6])
    config = project.write_config(make_table("binary", 150), base_models="auto", folds=3, time_limit=1000)
    run = stackrun.load(project.run_cli("fit", config, "--json", "--jobs", 2).parse_json()["run_dir"])
    assert len(get_results(run)["cv_stacking"]["members"]) > 1
    assert get_scores(run_stored_config(project, run)) == get_scores(run)


@pytest.mark.slow
def test_auto_skips_the_models_whose_features_would_take_too_much_memory(project, monkeypatch):
    monkeypatch.setattr(Candidate, "estimate_bytes", lambda self, *_: 1 if self.name == "lightgbm_quick" else 2**40)
    report = project.fit(base_models="auto").report
    assert [model["name"] for model in report["config"]["base_models"]] == ["lightgbm_quick"]
    assert set(report["skipped"].values()) == {MEMORY_REASON}


@pytest.mark.slow
def test_auto_falls_back_to_a_fast_model_if_the_first_batch_would_time_out(project, monkeypatch):
    monkeypatch.setattr(Candidate, "estimate_seconds", lambda self, *_: 0.01 if "coarse" in self.name else 1e6)
    run = project.fit(base_models="auto", time_limit=50)
    assert [row["name"] for row in run.report["results"] if row["kind"] == "model"] == ["lightgbm_coarse"]
    assert "lightgbm_quick" in run.report["skipped"]


@pytest.mark.slow
def test_a_time_limit_keeps_what_finished_and_names_the_rest(project):
    endless = FOREST | {"name": "endless", "params": {"n_estimators": 10**6, "max_depth": 1}}
    run = project.fit(
        base_models=[endless, "ridge"], strategies=[{"strategy": "soft_voting", "weights": [1, 2]}], time_limit=3
    )
    assert (list(run.report["skipped"]), run.report["status"]) == (["endless"], "complete")
    assert "Skipped endless" in repr(run)
    assert get_scores(run_stored_config(project, run)) == get_scores(run)
    assert project.try_fit(base_models=[endless], time_limit=1).assert_failed(
        "No model could finish", "time_limit", status=1
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_the_portfolio_gives_valid_models_whose_names_no_tuning_trial_has(project, task):
    tuned = {"model": "lightgbm", "tune": {"max_depth": list(range(1, 50))}, "trials": 50}
    plan = project.prepare(make_table(task, mixed=True), base_models=[tuned, "auto"]).plan
    assert len(plan.options) > 20


@pytest.mark.slow
def test_auto_fits_the_list_for_forecasts_without_racing(project):
    data = make_table("regression", 150).assign(day=range(150))
    run = project.fit(data, {"time": "day"}, base_models="auto", folds=2)
    assert run.report["config"]["base_models"][0]["name"] == "lightgbm_steady"
    assert {"lightgbm_small_leaves", "extra_trees_full"} < get_results(run).keys()
    assert run.report["skipped"] == {}


def test_a_generated_name_cannot_be_used_by_another_entry(project):
    tuned = {"model": "knn", "tune": {"n_neighbors": [1, 25]}}
    assert project.try_fit(base_models=[tuned, {"model": "ridge", "name": "knn_2"}]).assert_failed("a trial of knn")
    vote = {"strategy": "soft_voting", "name": "knn_1+threshold"}
    assert project.try_fit(base_models=[tuned], strategies=[vote], metric="f1").assert_failed(
        "knn_1 with a tuned threshold"
    )
    run = project.fit(base_models=[tuned, {"model": "ridge", "name": "knn_3"}], strategies=[vote])
    assert len({str(get_scores(run)[f"knn_{n}"]) for n in (1, 2, 3)}) == 3


@pytest.mark.parametrize("dataset", [{}, {"time": "day"}])
@pytest.mark.parametrize("meta", ["net", {"model": "lightgbm_shallow", "params": {"learning_rate": 0.005}}])
def test_a_meta_model_that_stops_early_is_trained_until_it_stops(project, meta, dataset):
    data = make_table("regression", 900).assign(day=range(900))
    run = project.fit(data, dataset, base_models=["ridge"], meta_model=meta, strategies=["cv_stacking"])
    errors = {name: test["rmse"] for name, (_, test) in get_scores(run).items()}
    assert errors["cv_stacking"] < 1.1 * errors["ridge"] < errors["mean_target"]


@pytest.mark.slow
def test_auto_on_very_many_columns_starts_with_models_that_are_sure_to_finish(project, monkeypatch):
    monkeypatch.setattr("stackrun.search.racing._MIN_GAIN", 1)  # two batches are enough here
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 600)).round(3)).add_prefix("x")
    run = project.fit(data.assign(y=data.x7 > 0), base_models="auto", folds=2)
    assert get_results(run)["nnls"]["members"][0] in ("lightgbm_coarse", "lightgbm_selected", "spline_linear_selected")
    assert get_results(run)[run.best]["test"]["accuracy"] > 0.9
