"""`serve`, against real servers. The command `predict` is the oracle."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pandas as pd
import pytest
from servers import run_server
from support import LIGHTGBM, make_table

import stackrun
from stackrun import limits
from stackrun.core.predictions import Predictions
from stackrun.deployment.compiled_graph import CompiledGraph
from stackrun.deployment.serving.engine import ServingEngine
from stackrun.deployment.serving.service import Service
from stackrun.inference.predictor import Predictor

DATA = make_table(mixed=True).assign(key=range(200), y=lambda frame: (frame.y == "b").astype(int))
RECORDS = DATA.drop(columns="y").to_dict("records")  # with NaN, as Python writes it


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = {"dataset": {"target": "y", "id": "key"}, "base_models": [LIGHTGBM, "ridge"], "folds": 3}
    return stackrun.fit(config, DATA, runs_dir=tmp_path_factory.mktemp("runs"), jobs=1)


@pytest.fixture(scope="module")
def server(run):
    with run_server(run.folder, run.folder) as server:
        yield server


def assert_same_predictions(response, expected):
    actual = pd.DataFrame(response["predictions"])
    assert list(actual) == list(expected)
    for name in actual:
        if actual[name].dtype == float:
            np.testing.assert_allclose(actual[name], expected[name].astype(float), atol=1e-4)
        else:
            assert actual[name].astype(str).tolist() == expected[name].tolist()


@pytest.mark.slow
def test_it_gives_the_columns_of_predict_for_the_recommended_result(project, run, server):
    expected = project.run_cli("predict", run.folder, project.write("new.csv", DATA), "--proba", "--use", "recommended")
    status, response = server.request(RECORDS)
    assert (status, response["warnings"]) == (200, [])
    assert_same_predictions(response, expected.parse_csv())
    assert {type(row["y"]) for row in response["predictions"]} == {int}
    health = server.request(path="/health")[1]
    assert (health["result"], health["engine"]) == (run.recommended, "onnx")
    body = json.dumps(RECORDS).encode()
    assert server.request(body[start : start + 999] for start in range(0, len(body), 999)) == (200, response)
    assert server.request([]) == (200, {"predictions": [], "warnings": []})


@pytest.mark.slow
def test_missing_values_extremes_and_other_columns_are_read_as_in_a_file(server):
    template = '[{"x0": %s, "x1": 1, "X2": "0.5", "x3": 0, "colour": "red", "other": {"a": [1]}}]'
    expected = server.request(template % "null")[1]["predictions"]
    for spelling in ("NaN", "-Infinity", "1e999", "1e300", "9" * 400, '""', '"n/a"'):
        assert server.request(template % spelling)[1]["predictions"] == expected, spelling
    assert "1 in 'x0'" in server.request(template % "1e300")[1]["warnings"][0]


@pytest.mark.slow
def test_warnings_are_about_their_own_request(server):
    assert "1 in 'colour'" in server.request([RECORDS[1] | {"colour": "mauve"}])[1]["warnings"][0]
    assert "looks broken" in server.request([record | {"x0": None} for record in RECORDS])[1]["warnings"][0]
    assert server.request(RECORDS[:1])[1]["warnings"] == []


BAD_VALUES = ["abc", True, [1], {"a": 1}, "\ud800"]
BAD_BODIES = {b"": 400, b"[{": 400, b"\xff\xfe\xfd": 400, b"[" * 100_000: 400, b"[" + b"9" * 5000 + b"]": 400}
BAD_BODIES |= {b"null": 422, b"[5]": 422, b"[[]]": 422, b"[{}]": 422, json.dumps(RECORDS[1]).encode(): 422}


@pytest.mark.slow
def test_a_bad_record_is_named(server):
    incomplete = {name: value for name, value in RECORDS[2].items() if name != "x1"}
    for record in (incomplete, *(RECORDS[2] | {"x1": value} for value in BAD_VALUES)):
        status, response = server.request([*RECORDS[:2], record, RECORDS[3]])
        assert (status, response["row"], response["column"]) == (422, 2, "x1")
        assert "row 2, column 'x1'" in response["detail"]
    assert {body: server.request(body)[0] for body in BAD_BODIES} == BAD_BODIES


@pytest.mark.slow
def test_a_large_body_is_refused_before_it_is_fully_received(server):
    assert server.request(b"[", headers={"Content-Length": str(limits.REQUEST_BYTES + 1)})[0] == 413
    with server.connect() as connection:
        connection.putrequest("POST", "/predict")
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"%x\r\n" % (2 * limits.REQUEST_BYTES) + b" " * (limits.REQUEST_BYTES + 1))
        assert connection.getresponse().status == 413
    with server.connect() as connection:  # a client that disconnects
        connection.request("POST", "/predict", b"[", {"Content-Length": "100"})
    assert server.request(b"[]".ljust(limits.REQUEST_BYTES))[0] == 200


@pytest.mark.slow
@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_a_client_that_sends_an_oversized_body_receives_the_response(server, connection):
    body, headers = b"[]".ljust(limits.REQUEST_BYTES + 1), {"Connection": connection}
    assert server.request(body, headers=headers)[0] == 413
    assert server.request(iter([body, body]), headers=headers)[0] == 413
    assert server.request(body, "/unknown", headers)[0] == 404


@pytest.mark.slow
def test_the_interval_parameter_adds_label_sets(run, server):
    levels = [0.6, 0.95] * 4
    with ThreadPoolExecutor(4) as clients:
        responses = list(clients.map(lambda level: server.request(RECORDS, f"/predict?interval={level}")[1], levels))
    expected = {level: run.predict_interval(DATA, level, "recommended")["set"].to_list() for level in set(levels)}
    assert expected[0.6] != expected[0.95]
    for level, response in zip(levels, responses, strict=True):
        assert [row["set"] for row in response["predictions"]] == expected[level]


def test_the_interval_level_adds_regression_bounds(project):
    data = make_table("regression")
    run = project.fit(data, base_models=["ridge"])
    with Service(Predictor(run.folder)) as service:
        response = json.loads(service.handle_request(data.to_json(orient="records").encode(), 0.9))
    expected = run.predict_interval(data, 0.9).select("y", "lower", "upper")
    np.testing.assert_allclose(pd.DataFrame(response["predictions"])[expected.columns], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("intervall=0.9", "'intervall'"),
        ("interval=0.9&use=best", "'use'"),
        ("interval=high", "'high'"),
        ("interval=nan", "'nan'"),
        ("interval", "must be one number"),
        ("interval=0.8&interval=0.9", "must be one number"),
        ("interval=90", "between 0 and 1"),
        ("interval=0.9999", "needs the out-of-fold errors"),
    ],
)
def test_an_invalid_query_is_refused(server, query, message):
    status, response = server.request(RECORDS[:1], f"/predict?{query}")
    assert status == 422 and message in response["detail"]


@pytest.mark.slow
def test_concurrent_clients_get_the_same_responses_as_sequential_ones(server):
    bodies = [[RECORDS[index]] if index % 3 else [RECORDS[index] | {"x0": f"bad {index}"}] for index in range(60)]
    sequential = list(map(server.request, bodies))
    with ThreadPoolExecutor(20) as clients:
        assert list(clients.map(server.request, bodies)) == sequential


@pytest.mark.slow
def test_the_openapi_description_fits_the_server(server):
    operation = server.request(path="/openapi.json")[1]["paths"]["/predict"]["post"]
    request = operation["requestBody"]["content"]["application/json"]
    assert request["schema"]["items"]["required"] == ["x0", "x1", "x2", "x3", "colour"]
    jsonschema.validate(request["example"], request["schema"])
    for body, expected in ((request["example"], 200), (RECORDS[:2], 200), ([{}], 422)):
        status, response = server.request(body)
        assert status == expected
        jsonschema.validate(response, operation["responses"][str(status)]["content"]["application/json"]["schema"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_docs_page_shows_the_columns_with_no_internet(server, tmp_path):
    options = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    options += [f"--user-data-dir={tmp_path}", "--virtual-time-budget=5000", "--dump-dom"]
    command = ["chromium", *options, f"http://127.0.0.1:{server.port}/docs"]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert "colour" in page and "Execute" in page


SLOW_MODEL_SOURCE = """
import pathlib, time
from sklearn.linear_model import Ridge

class Slow(Ridge):
    def predict(self, X):
        if X[0, 0] == 77:
            pathlib.Path("busy").touch()
            time.sleep(1)
        return super().predict(X) if X[0, 0] != 13 else 1 / 0
"""


@pytest.mark.slow
def test_sigterm_lets_a_request_finish_and_a_failure_affects_no_other_request(project):
    project.write("custom.py", SLOW_MODEL_SOURCE)
    run = project.fit(
        make_table("regression"), base_models=[{"model": "custom.Slow", "preprocess": "none"}], refit=True
    )
    record = {"x0": 77, "x1": 0, "x2": 0, "x3": 0}
    program = "import asyncio, stackrun\nasync def cell(): stackrun.load().serve(port=0)\nasyncio.run(cell())"
    with (
        run_server(project.directory, command=[sys.executable, "-c", program]) as server,
        ThreadPoolExecutor(1) as client,
    ):
        assert server.request(path="/health")[1]["engine"] == "python" and "Slow" in server.startup_log
        assert server.request([record | {"x0": 13}])[0] == 500
        assert server.request([record | {"x1": None, "x0": 1}])[1]["column"] == "x1"
        future = client.submit(server.request, [record])
        while not (project.directory / "busy").exists() and not future.done():
            time.sleep(0.01)
        server.process.send_signal(signal.SIGTERM)
        assert future.result()[1]["predictions"] == [{"y": pytest.approx(run.predict(record, "recommended")[0])}]
        assert server.process.wait(60) == 0


def test_a_graph_that_predicts_differently_is_not_used(run, monkeypatch):
    predictor, exact = Predictor(run.folder), CompiledGraph.predict
    assert ServingEngine(predictor).name == "onnx"
    monkeypatch.setattr(
        CompiledGraph, "predict", lambda *arguments: Predictions(exact(*arguments).values + 2e-4, "numbers")
    )
    engine = ServingEngine(predictor)
    assert engine.name == "python" and "differs from the Python prediction" in engine.description


def test_a_graph_that_differs_only_at_a_training_value_is_not_used(project, monkeypatch):
    data, exact = make_table("regression"), CompiledGraph.predict
    run = project.fit(data, {"test_size": 0}, base_models=["ridge"])

    def predict(graph, rows):
        is_seen = np.isclose(rows.values[:, :2], data.iloc[:1][["x0", "x1"]], 0, 1e-9).all(axis=1)
        return Predictions(exact(graph, rows).values + is_seen[:, None], "numbers")

    monkeypatch.setattr(CompiledGraph, "predict", predict)
    assert "1 of 200 real rows" in ServingEngine(Predictor(run.folder)).description
    (project.directory / "train.csv").unlink()
    assert ServingEngine(Predictor(run.folder)).name == "onnx"


def test_a_graph_rejects_missing_values_that_its_model_rejects(project):
    run = project.fit(make_table("regression"), base_models=[{"model": "ridge", "preprocess": "none"}])
    with Service(Predictor(run.folder)) as service, pytest.raises(stackrun.InputError, match="row 0, column 'x1'"):
        service.handle_request(b'[{"x0": 1, "x1": null, "x2": 0, "x3": 0}]')
    assert service.engine.name == "onnx", service.engine.description


def test_a_port_in_use_and_a_missing_extra_are_explained(project, run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        assert project.run_cli("serve", run.folder, "--port", occupied.getsockname()[1]).assert_failed(
            "Cannot listen", "--port"
        )
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert project.run_cli("serve", run.folder).assert_failed("extra `serve`", "pip install fastapi")


@pytest.mark.slow
def test_feature_functions_other_runs_and_files_of_predictions_are_served(project):
    project.write("custom.py", "def add(frame):\n    return frame.assign(ratio=frame.x0 / (1 + frame.x1**2))\n")
    inner = project.fit(DATA, {"id": "key"}, features=["custom.add"], base_models=[LIGHTGBM])
    inner.export("shared")
    external = {"name": "theirs", "oof": "shared/lightgbm_oof.csv", "test": "shared/lightgbm_test.csv"}
    models = ["ridge", {"run": str(inner.folder), "name": "inner"}, external]
    outer = project.fit(DATA, {"id": "key", "drop": ["x3"]}, base_models=models, strategies=["soft_voting"])
    project.write("theirs.csv", inner.predict_frame(DATA))
    for run, options in ((inner, []), (outer, ["--use", "soft_voting", "--member", "theirs=theirs.csv"])):
        expected = project.run_cli("predict", run.folder, "train.csv", "--proba", *options).parse_csv()
        with run_server(project.directory, run.folder, *options) as server:
            assert_same_predictions(server.request(RECORDS[::-1])[1], expected[::-1])
            request = server.request(path="/openapi.json")[1]["paths"]["/predict"]["post"]["requestBody"]
            required = request["content"]["application/json"]["schema"]["items"]["required"]
            assert sorted(required) == ["colour", *["key"] * bool(options), "x0", "x1", "x2", "x3"]
            if options:
                assert server.request([RECORDS[0], RECORDS[1] | {"key": 999}])[1]["row"] == 1
