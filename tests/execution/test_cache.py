import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import diskcache
import numpy as np
import polars as pl
import pytest
import sklearn
from support import COMMAND, FOREST, get_scores, make_table, read_stored_values

import stackrun
from stackrun.execution import cache, keys, runner, scheduler
from stackrun.execution.backends.local import InProcessBackend
from stackrun.execution.members import plan_jobs
from stackrun.execution.runner import JobRunner


def get_first_key(project, data, dataset=None, **changes):
    plan = project.prepare(
        data, {"test_size": 0, "weight": "w"} | (dataset or {}), **{"base_models": [FOREST]} | changes
    ).plan
    return keys.KeyBuilder(plan.dataset).get_cache_key(plan_jobs(plan.candidates[0], plan.scope, False)[0])


@pytest.mark.parametrize("seed", range(3))
def test_a_change_to_any_input_changes_the_key(project, monkeypatch, seed):
    data = make_table("regression", 60, seed, mixed=True).assign(w=1.0, y=lambda frame: frame.y.abs())
    row = int(np.random.default_rng(seed).integers(60))

    def replace_cell(column, value):
        changed = data.copy()
        changed.loc[row, column] = value
        return changed

    cache_keys = [get_first_key(project, data)]
    cache_keys += [
        get_first_key(project, replace_cell(*cell))
        for cell in (("x1", 0.123), ("colour", "teal"), ("y", 9.5), ("w", 2.0))
    ]
    cache_keys += [get_first_key(project, variant) for variant in (data[::-1], data[1:], data.drop(columns="x2"))]
    cache_keys += [
        get_first_key(project, data, variant)
        for variant in ({"categories": ["x2"]}, {"group": "x2"}, {"test_size": 0.2})
    ]
    cache_keys += [
        get_first_key(project, data, **variant)
        for variant in ({"seed": 1}, {"folds": 4}, {"preprocess": {"scaler": "robust"}})
    ]
    models = [
        {"model": "extra_trees"},
        {"params": {"n_estimators": 9}},
        {"params": {"n_estimators": 8, "random_state": 3}},
        {"target_transform": "log"},
        {"preprocess": {"select": 2}},
        {"preprocess": {"columns": ["x0"]}},
        {"preprocess": {"steps": ["sklearn.decomposition.PCA"]}},
        {"preprocess": {"steps": [{"transformer": "sklearn.decomposition.PCA", "params": {"whiten": True}}]}},
        {"model": "lightgbm"},
        {"model": "lightgbm", "params": {"n_estimators": 8, "max_bin": 15}},
        {"model": "lightgbm", "early_stopping": 5},
    ]
    cache_keys += [get_first_key(project, data, base_models=[FOREST | variant]) for variant in models]
    for owner, name, value in ((sklearn, "__version__", "0.0"), (keys, "compute_source_digest", lambda: "edited")):
        monkeypatch.setattr(owner, name, value)
        cache_keys.append(get_first_key(project, data))
    assert len(set(cache_keys)) == len(cache_keys)


def test_changes_that_cannot_affect_a_fit_keep_its_key(project):
    data = make_table().assign(w=1.0)
    original = get_first_key(project, data)
    assert original == get_first_key(project, data.rename(columns={"x0": "renamed"}), name="other", metric="f1")
    assert original == get_first_key(project, data, base_models=[FOREST | {"name": "z"}, "ridge"], strategies=["nnls"])


def test_a_config_change_computes_only_new_fits(project):
    def count_fits(**changes):
        return tuple(project.fit(**{"base_models": [FOREST, "ridge"]} | changes).report["fits"].values())

    assert count_fits() == (6, 0)
    assert count_fits(meta_model="knn") == (0, 6)
    assert count_fits(base_models=[FOREST, "ridge", "knn"]) == (3, 6)
    assert count_fits(strategies=["naive_stacking"]) == (2, 6)
    assert count_fits(refit=True) == (0, 8)


def test_a_new_test_file_is_predicted_with_no_fit(project):
    project.fit(None, {"test_path": project.write("test.csv", make_table(seed=1))})
    run = project.fit(None, {"test_path": project.write("test.csv", make_table(seed=2))})
    assert run.report["fits"]["computed"] == 0
    assert get_scores(run)["decision_tree"][1]["accuracy"] == np.mean(
        run.predict("test.csv", "decision_tree") == make_table(seed=2).y
    )


@pytest.mark.parametrize("pattern", ["*.val", "cache.db"])
def test_a_damaged_cache_is_refitted_and_harms_no_run(project, pattern):
    first = project.fit(base_models=[FOREST])
    expected = first.predict("train.csv")
    shutil.move(first.folder, "moved")
    for path in (project.directory / "runs" / ".cache").rglob(pattern):
        path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
    second = project.fit(base_models=[FOREST])
    assert (second.report["fits"]["computed"], get_scores(second)) == (3, get_scores(first))
    assert list(project.run_cli("predict", "moved", "train.csv").parse_csv().y) == list(expected)


def test_reruns_share_their_files_and_clearing_harms_none(project):
    runs = [project.fit(base_models=[FOREST]) for _ in range(3)]
    large = [path for run in runs for path in (*run.folder.glob("models/fits/*"), *run.folder.glob("*.parquet"))]
    assert len({path.stat().st_ino for path in large}) == len(large) / 3
    assert "3 fits" in project.run_cli("cache").out
    assert "0 fits" in project.run_cli("cache", "--clear").out
    shutil.rmtree(runs[0].folder)
    assert len(runs[1].predict("train.csv")) == 200


def test_the_cache_uses_no_shared_memory_which_nfs_lacks(tmp_path):
    with diskcache.Cache(tmp_path / cache.CACHE_DIRECTORY_NAME) as old:  # with a write-ahead log
        old["other"] = 1
    with closing(cache.Cache(tmp_path)) as store:
        store.put("key", 5)
        assert store.get("key") == 5
        assert not [path for path in store.directory.iterdir() if path.name.endswith(("-wal", "-shm"))]
        with closing(sqlite3.connect(store.directory / "cache.db")) as database:
            assert database.execute("PRAGMA journal_mode").fetchone() != ("wal",)


def test_the_cache_stays_under_its_size_limit(project):
    project.run_cli("cache", "--max-gb", 0.001)
    project.fit(make_table(rows=1000), base_models=[FOREST | {"params": {"n_estimators": 40}}])
    assert sum(path.stat().st_size for path in (project.directory / "runs" / ".cache").rglob("*.val")) < 1e6


@pytest.mark.slow
def test_concurrent_runs_share_the_cache(project):
    config = project.write_config(base_models=[FOREST, "ridge"])
    processes = [
        subprocess.Popen([*COMMAND, "fit", config], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(3)
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    rows = project.run_cli("compare", "--format", "csv").parse_csv()
    assert (rows.run.nunique(), rows.groupby("name").cv.nunique().max()) == (3, 1)


def test_the_longest_fits_go_first_and_share_their_preprocessing(project, monkeypatch):
    order, encodings, original_function = [], [], runner.fit_encoder
    monkeypatch.setattr(runner, "fit_encoder", lambda *a: encodings.append(1) or original_function(*a))
    monkeypatch.setattr(
        InProcessBackend,
        "submit",
        lambda self, job_id, job: order.append(job.candidate.name) or self.waiting.update({job_id: job}),
    )
    project.fit(make_table(mixed=True), base_models=["decision_tree", "random_forest"])
    assert (order[0], len(order), len(encodings)) == ("random_forest", 6, 3)


@pytest.mark.parametrize(("memory", "expected_concurrency"), [(1, 1), (10**12, 2)])
def test_fewer_fits_run_at_once_where_memory_is_short(project, monkeypatch, memory, expected_concurrency):
    busy, original_function = [], scheduler.ProcessPoolBackend.wait
    monkeypatch.setattr(scheduler, "get_available_memory", lambda: memory)
    monkeypatch.setattr(
        scheduler.ProcessPoolBackend,
        "wait",
        lambda self, s: busy.append(len(self.busy)) or original_function(self, s),
    )
    plan = project.prepare(base_models=["random_forest"]).plan
    with closing(scheduler.Scheduler(plan.dataset, scheduler.Resources(2))) as job_scheduler:
        job_scheduler.deadline = float("inf")  # so that it has workers
        job_scheduler.run(plan_jobs(plan.candidates[0], plan.scope, False))
    assert max(busy) == expected_concurrency


def test_the_thread_count_does_not_change_predictions(project):
    plan = project.prepare(base_models=[FOREST]).plan
    job, job_runner = plan_jobs(plan.candidates[0], plan.scope, False)[0], JobRunner(plan.dataset)
    np.testing.assert_array_equal(
        *(job_runner.run(replace(job, threads=n)).predictions["valid"].values for n in (1, 3))
    )


SLOW_STEP = """
import os, pathlib, time, uuid
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

class Shuffle(TransformerMixin, BaseEstimator):
    '''Slow, and different at each fit.'''
    def __init__(self, directory=""):
        self.directory = directory

    def fit(self, X, y=None):
        pathlib.Path(self.directory, f"fitted.{os.getpid()}.{uuid.uuid4()}").touch()
        self.order_ = np.random.default_rng().permutation(X.shape[1])
        return self

    def transform(self, X):
        time.sleep(0.05)
        return X[:, self.order_]
"""


@pytest.mark.parametrize("cores", [1, 2])
def test_slow_preprocessing_is_shared_by_all_workers_and_all_lists_of_fits(project, monkeypatch, cores):
    project.write("slow_step.py", SLOW_STEP)
    started, original_function = [], scheduler.ProcessPoolBackend._start_worker
    monkeypatch.setattr(
        scheduler.ProcessPoolBackend, "_start_worker", lambda self: started.append(1) or original_function(self)
    )
    steps = [{"transformer": "slow_step.Shuffle", "params": {"directory": str(project.directory)}}]
    models = ["logistic_regression", {"model": "ridge", "tune": {"alpha": [1, 2, 3]}}]
    config = project.write_config(base_models=models, preprocess={"steps": steps}, folds=4)
    run = stackrun.load(project.run_cli("fit", config, "--json", "--jobs", cores).parse_json()["run_dir"])
    assert (run.report["fits"]["computed"], len(list(project.directory.glob("fitted.*")))) == (16, 4)
    assert len(started) <= cores
    assert {path.suffix for path in (run.folder / "models/fits").iterdir()} == {".pkl"}
    np.testing.assert_allclose(
        run.predict_proba("train.csv", "ridge_2")[pl.read_parquet(run.folder / "test_predictions.parquet")["id"]],
        read_stored_values(run, "ridge_2", "test_predictions"),
    )


def test_a_step_that_edits_its_input_harms_no_other_model(project):
    steps = [{"transformer": "sklearn.preprocessing.StandardScaler", "params": {"copy": False}}]
    mutating_model = {"model": "knn", "preprocess": {"encode": "none", "steps": steps}}
    data = make_table().assign(x0=lambda frame: frame.x0 * 9 + 50)
    keys = {"preprocess": "none", "strategies": ["soft_voting"]}
    run = project.fit(data, base_models=[mutating_model, "decision_tree"], **keys)
    steps[0]["params"]["copy"] = True
    reference = project.fit(data, base_models=[mutating_model, "decision_tree"], **keys)
    assert get_scores(run) == get_scores(reference)
    np.testing.assert_array_equal(*(fitted_run.predict_proba(data, "soft_voting") for fitted_run in (run, reference)))


@pytest.mark.slow
def test_a_worker_that_dies_while_idle_fails_no_model(project):
    plan = project.prepare(base_models=["random_forest", "extra_trees"]).plan
    with closing(scheduler.Scheduler(plan.dataset, scheduler.Resources(2))) as job_scheduler:
        job_scheduler.deadline = float("inf")  # so that it has workers
        for candidate in plan.candidates:
            assert all(job_scheduler.run(plan_jobs(candidate, plan.scope, False)))
            idle = job_scheduler._backend.idle[-1].process
            idle.terminate()
            idle.join()
