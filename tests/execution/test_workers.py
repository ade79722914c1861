"""Worker processes and threads."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from support import Project, get_scores, make_table
from threadpoolctl import threadpool_info, threadpool_limits

import stackrun
from stackrun.core import machine
from stackrun.core.threads import get_threadpool_controller, map_in_threads
from stackrun.execution import timeout
from stackrun.execution.backends import processes
from stackrun.workflow import training


def test_thread_limits_apply_in_threads_and_are_restored_after_an_error(request):
    started, released, others = threading.Event(), threading.Event(), []

    def get_thread_counts():
        return {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}

    def run_task(should_fail):
        if should_fail:
            started.wait(30)
            raise ValueError("expected failure")
        others.append((threading.current_thread(), get_thread_counts()))
        started.set()
        released.wait(30)

    get_threadpool_controller.cache_clear()
    request.addfinalizer(threadpool_limits(2).restore_original_limits)  # `with` would shield them from other threads
    before = get_thread_counts()
    with pytest.raises(ValueError, match="expected failure"):
        map_in_threads(run_task, [True, False], 2)
    released.set()
    thread, inside = others[0]
    thread.join()
    assert (set(inside.values()), get_thread_counts()) == ({1}, before)


MODELS = """
import os, time
from sklearn.dummy import DummyRegressor

class FileConstant(DummyRegressor):
    '''Predicts the number in a file of the working directory, and records its process id in another file.'''
    def fit(self, X, y, sample_weight=None):
        open(f"pid.{os.getpid()}", "w").close()
        return super().fit(X, y * 0 + float(open("number").read()))

class InfiniteLoop(DummyRegressor):
    def fit(self, X, y):
        open(f"looping.{os.getpid()}", "w").close()
        while True:
            pass
"""


def test_workers_are_reused_between_calls_and_keep_no_state(project, monkeypatch):
    (temporary := project.directory / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(os, "fork", None, raising=False)
    pids = []
    for number in (2, 3):
        (directory := project.directory / str(number)).mkdir()
        monkeypatch.chdir(directory)
        inner = Project(directory)
        inner.write("models.py", MODELS)
        inner.write("number", str(number))
        data = make_table("regression", 40 * number)
        run = stackrun.fit(inner.write_config(data, base_models=["models.FileConstant"], strategies=[]), jobs=1)
        assert (set(run.predict(data, "FileConstant")), len(run.out_of_fold)) == ({number}, 32 * number)
        pids += [int(path.suffix[1:]) for path in directory.glob("pid.*")]
        assert not list(temporary.iterdir())
    assert pids == [pids[0]] * 2 != [os.getpid()] * 2
    monkeypatch.setattr(processes, "_IDLE_TIMEOUT_SECONDS", 0)
    processes.idle_workers.release_worker(worker := processes.idle_workers.acquire_worker(None))
    assert worker.process.pid == pids[0]
    for _ in range(3000):
        if not psutil.pid_exists(pids[0]):
            break
        time.sleep(0.01)
    assert not psutil.pid_exists(pids[0])


@pytest.mark.slow
def test_a_stack_fits_after_lightgbm_has_started_its_threads_and_python_then_exits(tmp_path):
    script = """
import numpy as np, psutil, stackrun
from lightgbm import LGBMClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
X = np.random.default_rng(0).normal(size=(2000, 5))
LGBMClassifier(n_estimators=5, n_jobs=2, verbose=-1).fit(X, X[:, 0] > 0)
model = make_pipeline(StandardScaler(), LGBMClassifier(n_estimators=5, n_jobs=2, verbose=-1))
stack = stackrun.StackClassifier([model], folds=2, n_jobs=1, time_limit=80).fit(X, X[:, 0] > 0)
print(stack.score(X, X[:, 0] > 0), *(p.pid for p in psutil.Process().children() if "--pipe" in p.cmdline()))
"""
    environment = {key: value for key, value in os.environ.items() if "THREADS" not in key}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    score, worker = done.stdout.split()
    assert float(score) > 0.95
    assert not psutil.pid_exists(int(worker))


@pytest.mark.parametrize("evaluation", ["cross_fit", "nested"])
@pytest.mark.slow
def test_a_slow_meta_model_is_stopped_and_the_run_is_saved(project, monkeypatch, evaluation):
    def call_with_early_deadline(deadline, run_task, meta, is_self_contained):
        monkeypatch.setattr(timeout, "time", SimpleNamespace(monotonic=lambda: deadline + len(list_looping_pids())))
        return timeout.call_with_deadline(deadline, run_task, meta, is_self_contained)

    def list_looping_pids():
        return [int(path.suffix[1:]) for path in project.directory.glob("looping.*")]

    project.write("models.py", MODELS)
    quick = {"strategy": "cv_stacking", "meta_model": "ridge"}
    slow = {"strategy": "cv_stacking", "name": "slow", "meta_model": "models.InfiniteLoop"}
    keys = {"base_models": ["ridge", "knn"], "evaluation": evaluation}
    unlimited = project.fit(make_table("regression"), strategies=[quick, "nnls"], **keys)
    monkeypatch.setattr(training, "call_with_deadline", call_with_early_deadline)
    run = project.fit(make_table("regression"), strategies=[quick, slow, "nnls"], time_limit=600, **keys)
    assert (list(run.report["skipped"]), run.report["status"]) == (["slow"], "complete")
    assert get_scores(run) == get_scores(unlimited)
    assert [psutil.pid_exists(pid) for pid in list_looping_pids()] == [False]


@pytest.mark.slow
def test_a_meta_model_that_fails_in_its_worker_is_named(project):
    too_many = {"model": "knn", "params": {"n_neighbors": 5000}}
    assert project.try_fit(meta_model=too_many, time_limit=600).assert_failed(
        "cv_stacking failed: ValueError", status=1
    )


def test_only_the_cli_process_can_fork(monkeypatch):
    assert not machine.can_fork()
    monkeypatch.setattr(machine, "_cli_pid", None)
    machine.mark_cli_process()
    assert machine.can_fork() == (sys.platform == "linux")


@pytest.mark.parametrize(
    ("line", "mount", "limit_file", "used", "unlimited"),
    [
        ("0::/box/job/step", "cgroup2 cgroup2 rw", "memory.max", "anon", "max"),
        ("4:cpu,memory:/box/job/step", "cgroup cgroup rw,cpu,memory", "memory.limit_in_bytes", "total_rss", 2**63),
    ],
)
@pytest.mark.parametrize("root", ["/", "/box"])
def test_the_tightest_cgroup_above_the_process_counts(
    tmp_path, monkeypatch, line, mount, limit_file, used, unlimited, root
):
    (tmp_path / "cgroup").write_text(f"7:pids:/elsewhere\n{line}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path / 'fs'} rw shared:9 - {mount}\n")
    mount_directory = tmp_path / "fs" / ("box" if root == "/" else "")
    for cgroup, limit in (("", 9000), ("job", 5000), ("job/step", unlimited), ("other", 1500)):
        (mount_directory / cgroup).mkdir(parents=True)
        (mount_directory / cgroup / limit_file).write_text(f"{limit}\n")
        (mount_directory / cgroup / "memory.stat").write_text(f"file 3000\n{used} 1000\n")
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    assert machine.get_available_memory() == 4000


@pytest.mark.parametrize("uses_workers", [False, True])
def test_a_verbose_model_prints_to_stderr(project, monkeypatch, uses_workers):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    model = {"model": "extra_trees", "params": {"n_estimators": 2, "verbose": 3}}
    if uses_workers:
        output = project.run_process("fit", project.write_config(base_models=[model | {"time_limit": 60}]), "--json")
    else:
        output = project.try_fit(base_models=[model])
    assert output.parse_json()["status"] == "complete"
    assert output.err.count("building tree 2 of 2") == 3
