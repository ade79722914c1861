"""`export --mlflow`, against a real local store."""

import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from servers import Server
from support import FOREST, make_table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def mlflow(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.directory / 'store.db'}")
    return pytest.importorskip("mlflow")


def test_a_logged_run_has_its_scores_and_a_model_that_loads_and_serves(project, mlflow):
    data = make_table(mixed=True).assign(key=range(200), shop=[7, 8, 9, 10] * 50)
    models = [FOREST | {"name": "rf (small)"}, {"model": "ridge", "name": "plain"}]
    run = project.fit(data, {"id": "key", "categories": ["shop"]}, base_models=models)
    expected, report = run.predict_proba(data, "plain"), run.report
    output = project.run_cli("export", "latest", "--mlflow", "--use", "plain")
    assert output.status == 0, output.err
    run_id, uri = (line.split()[-1] for line in output.out.splitlines())
    shutil.rmtree("runs")

    logged, scores = mlflow.get_run(run_id), {row["name"]: row["cv"]["accuracy"] for row in report["results"]}
    assert logged.info.status == "FINISHED"
    assert logged.data.params["base_models.0.params.n_estimators"] == "8"
    assert logged.data.metrics["cv_accuracy"] == logged.data.metrics["plain/cv_accuracy"] == scores["plain"]
    assert logged.data.metrics["rf _small_/cv_accuracy"] == scores["rf (small)"]
    assert sum(name.endswith("/cv_accuracy") for name in logged.data.metrics) == len(scores)
    reports = {Path(artifact.path).name for artifact in mlflow.MlflowClient().list_artifacts(run_id, "reports")}
    assert reports == {"report.html", "report.txt", "report.json", "config.yaml"}

    model = Path(mlflow.artifacts.download_artifacts(uri))
    # pip resolves a relative path against its working directory, which differs between MLflow's environment managers.
    requirements = (model / "requirements.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==\S+", line) and "stackrun" not in line for line in requirements)
    assert {"polars", "scikit-learn", "mlflow"} <= {line.partition("==")[0] for line in requirements}
    script = "import sys, mlflow; mlflow.pyfunc.load_model(sys.argv[1]); print(sys.modules['stackrun'].__file__)"
    module_path = subprocess.run(
        [sys.executable, "-c", script, model], capture_output=True, text=True, check=True
    ).stdout
    assert Path(module_path.strip()) == model / "code/stackrun/__init__.py"
    assert not list(model.rglob("*.parquet")) and len(list(model.rglob("fits/*.pkl"))) <= 3
    frame = data.set_axis(data.index + 5)
    predictions = mlflow.pyfunc.load_model(uri).predict(frame)
    assert predictions.index.equals(frame.index) and list(predictions) == ["key", "y", "proba_a", "proba_b"]
    np.testing.assert_allclose(predictions[["proba_a", "proba_b"]], expected, atol=1e-12)

    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "-h", "127.0.0.1", "-p", str(port)]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(command, env=os.environ | {"PATH": path}, start_new_session=True) as process:
        try:
            records = data.astype(object).where(data.notna(), None).drop(columns=["y", "key"]).to_dict("records")
            status, served = request_when_ready(Server(process, port), records)
            assert status == 200, served
            np.testing.assert_allclose(pd.DataFrame(served["predictions"])["proba_b"], expected[:, 1], atol=1e-9)
            assert request_when_ready(Server(process, port), records[:1])[0] == 200  # whose colour and x3 are null
            status, served = request_when_ready(Server(process, port), [records[1] | {"x0": "abc"}])
            assert status == 400 and "row 0, column 'x0'" in served["message"]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def request_when_ready(server, records):
    deadline = time.monotonic() + 300
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            return server.request({"dataframe_records": records}, "/invocations", {"Content-Type": "application/json"})
        time.sleep(0.2)
    raise AssertionError("MLflow's server did not start")


def test_only_the_files_of_the_result_are_logged(project, mlflow):
    project.write("derived.py", "def add_ratio(frame):\n    return frame.assign(ratio=frame.x0 / (1 + frame.x1**2))\n")
    data = make_table(mixed=True)
    inner = project.fit(data, features=["derived.add_ratio"], base_models=["ridge"])
    models = ["decision_tree", {"run": str(inner.folder), "name": "inner"}]
    run = project.fit(data, base_models=models, strategies=["soft_voting"])
    for directory in (".", ".venv", "models", "models/fits", "included/1", "included/1/models/own"):
        (run.folder / directory).mkdir(exist_ok=True)
        (run.folder / directory / "unrelated.pkl").write_text("private")

    uri = run.export_mlflow("soft_voting").model_uri
    logged_run = Path(mlflow.artifacts.download_artifacts(uri), "data/run")
    names = {path.name for path in logged_run.rglob("*") if path.is_file()}
    assert "unrelated.pkl" not in names and {Path(name).suffix for name in names} == {".json", ".pkl"}
    predictions = mlflow.pyfunc.load_model(uri).predict(data)
    np.testing.assert_allclose(predictions[["proba_a", "proba_b"]], run.predict_proba(data, "soft_voting"))
    uri = run.export_mlflow("decision_tree").model_uri
    assert not Path(mlflow.artifacts.download_artifacts(uri), "data/run/included").exists()


@pytest.mark.parametrize("features", [[], ["derived.add_square"]])
def test_csv_input_keeps_the_spelling_of_codes_and_ids(project, mlflow, features):
    from mlflow.pyfunc.scoring_server import parse_csv_input

    project.write("derived.py", "def add_square(frame):\n    return frame.assign(square=frame.x0**2)\n")
    data = make_table("regression", mixed=True).assign(
        key=[f"{index:05}" for index in range(200)],
        code=["00007", "00012", "7", "12"] * 50,
        account=[f"10000000000000000{index}" for index in range(4)] * 49 + [None] * 4,
        shop=[7, 8, 9, 10, 11] * 40,
    )
    data["y"] += np.arange(200) % 4 * 10
    dataset = {"id": "key", "categories": ["account", "shop"]}
    run = project.fit(data, dataset, base_models=["ridge"], features=features)
    model = mlflow.pyfunc.load_model(run.export_mlflow("ridge").model_uri)
    schema = model.metadata.get_input_schema()
    string_names = {spec.name for spec in schema.inputs if spec.type == mlflow.types.DataType.string}
    assert string_names == {"key", "code", "account", "colour"}
    expected = run.predict("train.csv", "ridge")
    for frame in (parse_csv_input(io.StringIO(data.to_csv(index=False)), schema), data):
        predictions = model.predict(frame)
        assert predictions["key"].tolist() == data["key"].tolist()
        np.testing.assert_allclose(predictions["y"], expected)


def test_a_level_that_mlflow_parses_as_missing_gets_a_warning(project, mlflow):
    project.fit(make_table().assign(veneer=["None", "Brick", "Stone", "Brick"] * 50))
    output = project.run_cli("export", "latest", "--mlflow")
    assert output.status == 0 and output.err.count("reads the level 'None' of 'veneer' as a missing value") == 1


def test_a_store_that_cannot_be_used_is_explained_without_its_password(project, mlflow, monkeypatch):
    project.fit()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://me:secret@127.0.0.1/store")
    output = project.run_cli("export", "latest", "--mlflow")
    assert output.assert_failed("MLFLOW_TRACKING_URI", status=1) and "secret" not in output.err
    assert project.run_cli("export", "latest", "--use", "best").assert_failed("--mlflow")
