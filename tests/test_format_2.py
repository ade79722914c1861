"""Runs that commit a9078e7 stored from generated data, with its predictions of `rows.csv`. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, load_stored_run

FIXTURES = ROOT / "tests/format2"
pytestmark = [
    pytest.mark.parametrize("name", ["binary", "multiclass", "regression", "forecast", "combined"]),
    pytest.mark.filterwarnings("ignore:Some category values were unseen"),
]


def test_format_2_run_opens_without_its_libraries(project, name):
    shutil.copytree(FIXTURES / name / "run", "stored")
    for command in (["compare", "stored", "--baseline", "stored"], ["report", "stored"], ["export", "stored"]):
        assert project.run_cli(*command).status == 0


def test_format_2_run_predicts_as_released(name):
    run, rows = load_stored_run(FIXTURES / name / "run"), FIXTURES / name / "rows.csv"
    expected_results = json.loads((FIXTURES / name / "expected.json").read_text())
    assert set(expected_results) == set(run.table["name"])
    for result, expected in expected_results.items():
        if run.classes:
            assert run.predict(rows, result).tolist() == expected["predictions"]
            np.testing.assert_allclose(run.predict_proba(rows, result), expected["probabilities"], atol=1e-6)
        else:
            np.testing.assert_allclose(run.predict(rows, result), expected["predictions"], atol=1e-6)


@pytest.mark.slow
def test_format_2_run_supports_later_commands(project, name):
    run, rows = load_stored_run(shutil.copytree(FIXTURES / name / "run", "stored")), FIXTURES / name / "rows.csv"
    assert len(project.run_cli("predict", "stored", rows, "--interval", 0.8).parse_csv()) == 24
    assert len(project.run_cli("explain", "stored", rows, "--background", rows).parse_csv()) == 24
    assert run.report["metric"] in project.run_cli("score", "stored", rows, "--json").parse_json()["scores"]
    if name not in ("regression", "combined"):  # user code and included runs have no ONNX form
        assert run.ship("model", use="best")["result"] == run.best
