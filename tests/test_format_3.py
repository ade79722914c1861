"""Runs of every registry model, from `.ci/upgrades.py fit` under scikit-learn 1.9.1. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, TASKS

import stackrun

FIXTURES = ROOT / "tests/format3"
pytestmark = [pytest.mark.parametrize("task", TASKS), pytest.mark.filterwarnings("ignore:Some category values")]


def test_format_3_run_predicts_the_same_under_the_installed_libraries(task):
    run, rows = stackrun.load(FIXTURES / task / "run"), FIXTURES / task / "rows.csv"
    assert run.report["libraries"]["sklearn"] == "1.9.1"
    for name, expected in json.loads((FIXTURES / task / "expected.json").read_text()).items():
        if name == "catboost":
            pytest.importorskip("catboost")
        np.testing.assert_allclose((run.predict_proba if run.classes else run.predict)(rows, name), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The run's training file")
def test_format_3_run_supports_later_commands(project, task):
    pytest.importorskip("onnxruntime")
    run, rows = stackrun.load(shutil.copytree(FIXTURES / task / "run", "stored")), FIXTURES / task / "rows.csv"
    assert len(project.run_cli("predict", "stored", rows, "--interval", 0.8).parse_csv()) == 12
    for command in (["compare", "stored", "--baseline", "stored"], ["report", "stored"], ["export", "stored"]):
        assert project.run_cli(*command).status == 0
    assert run.ship("model", use="nnls")["result"] == "nnls"
