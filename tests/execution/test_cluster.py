"""Fits on a Dask cluster that runs in the threads of this process."""

import threading
import time

import distributed
import pytest
from support import FOREST, make_table

from stackrun.execution.backends import cluster

SLOW_MODEL = """
import time
from sklearn.dummy import DummyClassifier

class SlowModel(DummyClassifier):
    def fit(self, X, y):
        time.sleep(1.5)
        return super().fit(X, y)
"""
PIPELINE = """
from sklearn import compose, linear_model, pipeline as pipelines, preprocessing

def pipeline():
    columns = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["colour"]), ("passthrough", ["x1"]))
    return pipelines.make_pipeline(columns, linear_model.LogisticRegression())
"""


@pytest.fixture
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", protocol="tcp://", **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.slow
def test_only_running_time_counts_toward_a_fits_limit(project, client):
    project.write("slow_model.py", SLOW_MODEL)
    config = project.write_config(base_models=[FOREST | {"time_limit": 2}], folds=2)
    other_task = client.submit(time.sleep, 3)  # another user's, on the only thread
    assert (
        project.run_cli("fit", config, "--scheduler", client.scheduler.address, "--json").parse_json()["status"]
        == "complete"
    )
    assert other_task.done()
    config = project.write_config(base_models=[{"model": "slow_model.SlowModel", "time_limit": 0.2}], folds=2)
    assert project.run_cli("fit", config, "--scheduler", client.scheduler.address).assert_failed(
        "time_limit of 0.2 s", status=1
    )


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_worker_with_other_code_is_refused(project, client, monkeypatch, joins_late):
    digests = ["ours"] * joins_late

    def compute_digest():
        on_worker = threading.current_thread() is not threading.main_thread()
        return "other" if on_worker and not (digests and digests.pop()) else "ours"

    monkeypatch.setattr(cluster, "compute_source_digest", compute_digest)
    output = project.run_cli("fit", project.write_config(), "--scheduler", client.scheduler.address)
    assert output.assert_failed("The Dask worker", "(code other), where this machine has", "(code ours)")


def test_a_frame_pipeline_is_cached_after_another_column_is_dropped(project, client):
    project.write("my.py", PIPELINE)
    keys = {"base_models": [{"model": "my.pipeline", "preprocess": {"encode": "frame", "columns": ["x1", "colour"]}}]}
    data = make_table(mixed=True)
    reports = [
        project.run_cli(
            "fit", project.write_config(frame, folds=2, **keys), "--scheduler", client.scheduler.address, "--json"
        ).parse_json()
        for frame in (data, data.drop(columns="x0"))
    ]
    assert [report["fits"]["computed"] for report in reports] == [2, 0]
    first, second = (
        project.run_cli("predict", report["run_dir"], project.write("new.csv", data), "--proba") for report in reports
    )
    assert first.parse_csv().equals(second.parse_csv())
