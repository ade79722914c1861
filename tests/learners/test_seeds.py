import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from support import FOREST, LIGHTGBM, get_results, get_scores, make_table, read_parquet, read_stored_values

import stackrun
from stackrun.execution.scheduler import TIME_LIMIT_REASON, Scheduler

EARLY_STOPPING_MODEL = {
    "model": "lightgbm_quick",
    "params": {"n_estimators": 60, "learning_rate": 0.5},
    "early_stopping": 3,
}
PREDICTION_FILES = ("out_of_fold", "test_predictions")


def make_entry_per_seed(model, seeds):
    return [model | {"name": f"s{seed}", "params": model["params"] | {"random_state": seed}} for seed in seeds]


@pytest.mark.parametrize(
    ("task", "model", "keys"),
    [
        ("multiclass", FOREST, {}),
        ("binary", EARLY_STOPPING_MODEL, {"refit": True, "folds": {"count": 2, "repeats": 2}}),
        ("regression", EARLY_STOPPING_MODEL, {"evaluation": "nested"}),
        ("regression", FOREST, {"dataset": {"time": "x3"}}),
    ],
)
def test_the_result_is_the_mean_of_the_seeds_fitted_one_by_one(project, task, model, keys):
    data, keys = make_table(task), keys | {"seed": 7, "strategies": []}
    separate_run = project.fit(data, base_models=make_entry_per_seed(model, (7, 8, 9)), **keys)
    run = project.fit(base_models=[model | {"name": "mean", "seeds": 3}], **keys)
    assert (len(get_results(run)), run.report["fits"]["computed"], run.report["warnings"]) == (
        2,
        0,
        separate_run.report["warnings"],
    )
    for file_name in PREDICTION_FILES:
        seed_predictions = [read_stored_values(separate_run, f"s{seed}", file_name) for seed in (7, 8, 9)]
        assert not np.allclose(*seed_predictions[:2])
        assert read_stored_values(run, "mean", file_name) == pytest.approx(np.mean(seed_predictions, axis=0))
    predict = run.predict_proba if run.classes else run.predict
    test_rows = data.iloc[read_test_ids(run)]
    assert predict(test_rows) == pytest.approx(read_stored_values(run, "mean", PREDICTION_FILES[1]))


def read_test_ids(run):
    return read_parquet(run.folder / "test_predictions.parquet")["id"]


def test_one_more_seed_fits_only_that_seed(project):
    config = project.write_config(base_models=[FOREST | {"seeds": 3}])
    assert "9 " in project.run_cli("check", config).out
    fits = [project.fit(base_models=[FOREST | {"seeds": count}]).report["fits"] for count in (1, 2, 3)]
    assert fits == [{"computed": 3, "cached": count} for count in (0, 3, 6)]


def test_a_naive_stack_learns_from_the_mean_of_the_seeds(project):
    data, keys = make_table("regression"), {"refit": True, "strategies": []}
    mean = project.fit(data, base_models=[FOREST | {"seeds": 2}], **keys)
    train = data.iloc[mean.out_of_fold["id"].to_numpy()]
    meta = LinearRegression().fit(mean.predict(train)[:, None], train.y)
    stack = {"strategy": "naive_stacking", "meta_model": "linear_regression"}
    run = project.fit(base_models=[FOREST | {"seeds": 2}], strategies=[stack])
    expected = meta.predict(mean.predict(data)[:, None])
    assert run.predict(data, "naive_stacking") == pytest.approx(expected)
    assert read_stored_values(run, "naive_stacking", PREDICTION_FILES[1]) == pytest.approx(expected[read_test_ids(run)])
    assert get_results(run)["naive_stacking"]["fits"] == 2
    regressor = stackrun.StackRegressor([FOREST | {"seeds": 2}], strategies=[stack], use="naive_stacking", n_jobs=1)
    assert regressor.fit(train.drop(columns="y"), train.y).score(data.drop(columns="y"), data.y) > 0.5


def test_each_trial_is_averaged_and_the_stored_config_repeats_it(project):
    run = project.fit(base_models=[FOREST | {"seeds": 2, "tune": {"max_depth": [2, 4]}}], strategies=[])
    assert [get_results(run)[f"rf_{trial}"]["fits"] for trial in (1, 2)] == [6, 6]
    assert get_scores(stackrun.fit(run.folder / "config.yaml", jobs=1)) == get_scores(run)


@pytest.mark.parametrize("keys", [{}, {"evaluation": "nested"}])
@pytest.mark.slow
def test_a_time_limit_keeps_the_seeds_that_finished(project, monkeypatch, keys):
    original_run = Scheduler.run

    def run_past_deadline(self, jobs):
        self.skipped |= {job.candidate.name: TIME_LIMIT_REASON for job in jobs if "seed 3" in job.candidate.name}
        return original_run(self, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "run", run_past_deadline)
        run = project.fit(base_models=[FOREST | {"seeds": 5}, "knn"], time_limit=500, strategies=["nnls"], **keys)
    assert list(run.report["skipped"]) == ["rf (seeds 3 to 5)"]
    assert run.report["config"]["base_models"][0]["seeds"] == 2
    assert get_scores(stackrun.fit(run.folder / "config.yaml", jobs=1)) == get_scores(run)


@pytest.mark.parametrize(
    ("model", "expected_words"),
    [
        ({"model": "knn"}, "knn takes no random seed"),
        ({"model": "lightgbm", "params": {"seed": 1}}, "has a fixed seed"),
        ({"model": "random_forest", "params": {"random_state": 1}}, "has a fixed random_state"),
        (FOREST | {"tune": {"random_state": [1, 2]}}, "cannot be tuned"),
    ],
)
def test_seeds_that_could_change_nothing_are_refused(project, model, expected_words):
    assert project.try_fit(base_models=[model | {"seeds": 2}]).assert_failed(expected_words)


def test_a_model_that_ignores_its_seed_is_named_and_a_random_step_counts(project):
    sampled = {"model": "knn", "seeds": 2, "preprocess": {"steps": ["sklearn.kernel_approximation.RBFSampler"]}}
    (warning,) = project.fit(base_models=[LIGHTGBM | {"seeds": 2}, sampled], strategies=[]).report["warnings"]
    assert warning.startswith("lightgbm: every seed gave the same predictions")


def test_a_failure_is_reported_once_under_the_models_name(project):
    broken = {"model": "bagging", "params": {"max_features": 99}, "seeds": 3}  # only 4 columns exist
    project.try_fit(base_models=[broken, "knn"], strategies=[]).assert_failed("bagging failed in fold", status=1)
    assert list(stackrun.load().report["failures"]) == ["bagging"]
