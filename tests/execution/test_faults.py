"""Failing models, signals, full disks and lost workers, through the real command."""

import json
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from support import COMMAND, FOREST, get_scores, make_table

import stackrun

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")

FAULTY = """
import os, pathlib, signal, time
from sklearn.tree import DecisionTreeClassifier

class Faulty(DecisionTreeClassifier):
    def __init__(self, fault="", directory="", random_state=None):
        super().__init__(random_state=random_state)
        self.fault, self.directory = fault, directory

    def fit(self, X, y):
        print("model output")
        if self.fault == "raises":
            raise RuntimeError("expected failure")
        if self.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hangs":
            time.sleep(600)
        if self.fault == "waits" and len(y) == 200:  # on all rows, until the file "go" exists
            pathlib.Path(self.directory, f"waiting.{os.getpid()}").touch()
            while not pathlib.Path(self.directory, "go").exists():
                time.sleep(0.02)
        return super().fit(X, y)
"""


def make_faulty_model(project, fault, **keys):
    project.write("faulty.py", FAULTY)
    return {
        "model": "faulty.Faulty",
        "name": "bad",
        "params": {"fault": fault, "directory": str(project.directory)},
    } | keys


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "cause"), [("raises", "expected failure"), ("dies", "SIGKILL"), ("hangs", "time_limit of 2 s")]
)
@pytest.mark.slow
def test_one_bad_model_is_named_and_the_others_finish(project, fault, cause):
    strategies = ["soft_voting", {"strategy": "nnls", "models": ["rf", "knn"]}]
    faulty_model = make_faulty_model(project, fault, time_limit=2 if fault == "hangs" else 60)
    config = project.write_config(base_models=[FOREST, faulty_model, "knn"], strategies=strategies)
    output = project.run_process("fit", config, "--json")
    assert output.assert_failed("bad failed in fold ", cause, status=1)
    report = json.loads(output.out)
    assert {row["name"] for row in report["results"]} == {"rf", "knn", "nnls", "majority_class"}
    assert "needs bad" in report["failures"]["soft_voting"]
    run = stackrun.load()
    views = [
        project.run_cli("compare", "--format", output_format).out
        for output_format in ("table", "json", "csv", "markdown")
    ]
    views += [repr(run), run.write_html().read_text("utf-8"), project.run_cli("predict", "latest", "train.csv").err]
    assert all("incomplete" in view.lower() for view in views)
    assert project.fit(base_models=[FOREST, "knn"]).report["fits"]["computed"] == 0


def test_with_no_model_left_there_is_no_run(project):
    too_many = {"model": "knn", "params": {"n_neighbors": 5000}}
    assert project.try_fit(base_models=[too_many]).assert_failed(
        "No model could finish", "knn: failed in fold", status=1
    )
    assert "unfinished: failed" in project.run_cli("compare").out


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_run_leaves_no_worker_and_resumes(project, stop_signal):
    earlier = project.fit(name="earlier")
    config = project.write_config(
        None, {"test_size": 0}, base_models=[make_faulty_model(project, "waits", refit=True)], strategies=[]
    )
    process = psutil.Popen(
        [*COMMAND, "fit", config, "--jobs", "2"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: any(project.directory.glob("waiting.*")) and "6 fits" in project.run_cli("cache").out)
    children = process.children(recursive=True)
    process.send_signal(stop_signal)
    assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode != 0
    wait_until(lambda: all(map(has_exited, children)), 10)
    assert ("killed" if stop_signal == signal.SIGKILL else "interrupted") in project.run_cli("compare").out
    assert stackrun.load("latest").folder == earlier.folder
    project.write("go", "")
    assert project.run_process("fit", config, "--json").parse_json()["fits"] == {"computed": 1, "cached": 3}


@pytest.mark.parametrize("limit", [2_000, 70_000, 150_000])
@pytest.mark.slow
def test_a_full_disk_leaves_no_finished_run(project, limit):
    import resource

    earlier = project.fit(name="earlier")
    config = project.write_config(
        make_table(rows=6000), base_models=[FOREST | {"params": {"n_estimators": 8, "max_depth": 5}}]
    )
    output = project.run_process(
        "fit", config, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert output.assert_failed("Cannot write", status=1)
    assert stackrun.load("latest").folder == earlier.folder
    assert len(earlier.predict("train.csv")) == 6000


def test_an_unwritable_runs_directory_is_named(project):
    assert project.run_cli("fit", project.write_config(), "--runs-dir", "train.csv/runs").assert_failed(
        "Cannot write in", status=1
    )
    if sys.platform == "linux":  # read-only even to root
        assert project.run_cli("fit", "config.yaml", "--runs-dir", "/sys").assert_failed(
            "Cannot write in /sys", status=1
        )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_a_cluster_gives_the_same_numbers_though_a_worker_is_killed(project, tmp_path_factory):
    address, cluster_directory = f"tcp://127.0.0.1:{find_free_port()}", tmp_path_factory.mktemp("cluster")
    scheduler = ["scheduler", "--host", address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [
        "worker",
        address,
        "--host",
        "127.0.0.1",
        "--nthreads",
        "1",
        "--no-nanny",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    models = [FOREST, "lightgbm_quick", make_faulty_model(project, "waits", refit=True)]
    config = project.write_config(None, {"test_size": 0}, base_models=models)
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *arguments], cwd=cluster_directory, stderr=subprocess.DEVNULL)
        for arguments in (scheduler, worker, worker)
    ]
    try:
        processes.append(
            subprocess.Popen([*COMMAND, "fit", config, "--scheduler", address, "--no-cache"], stderr=subprocess.PIPE)
        )
        waiting = wait_until(
            lambda: next(project.directory.glob("waiting.*"), None) or processes[-1].poll() is not None
        )
        assert processes[-1].poll() is None, processes[-1].stderr.read()
        next(process for process in processes[1:3] if process.pid == int(waiting.suffix[1:])).kill()
        project.write("go", "")
        assert processes[-1].wait(90) == 0, processes[-1].stderr.read()
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    remote = stackrun.load()
    local = stackrun.load(project.run_process("fit", config, "--json", "--no-cache").parse_json()["run_dir"])
    assert get_scores(remote) == get_scores(local)
    assert list(remote.predict("train.csv")) == list(local.predict("train.csv"))


def test_an_unreachable_cluster_is_named(project, monkeypatch):
    monkeypatch.setattr("stackrun.execution.backends.cluster._CONNECT_SECONDS", 0.5)
    assert project.run_cli("fit", project.write_config(), "--scheduler", f"127.0.0.1:{find_free_port()}").assert_failed(
        "Cannot reach"
    )
