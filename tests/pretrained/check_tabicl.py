"""The real tabicl package, with a tiny untrained checkpoint. `.ci/release` runs this file, since torch is large."""

import pickletools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tabicl
import torch
from support import make_table
from tabicl._model.tabicl import TabICL

import stackrun

SIZES = {"embed_dim": 16, "col_num_inds": 4, "row_num_cls": 2, "num_quantiles": 9, "zero_init": False}
SIZES |= {f"{part}_{key}": count for part in ("col", "row", "icl") for key, count in (("num_blocks", 1), ("nhead", 2))}


def write_checkpoint(path, task, seed=0):
    torch.manual_seed(seed)
    config = SIZES | {"max_classes": 0 if task == "regression" else 10}
    torch.save({"config": config, "state_dict": TabICL(**config).state_dict()}, path)


def make_entry(task, **params):
    write_checkpoint("tiny.ckpt", task)
    params = {"model_path": "tiny.ckpt", "allow_auto_download": False, "n_estimators": 2, "device": "cpu"} | params
    return {"model": "tabicl", "params": params}


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_it_predicts_as_the_library_does_from_a_frame(project, task):
    training, later = make_table(task, 90, mixed=True), make_table(task, 20, seed=1, mixed=True).drop(columns="y")
    training["colour"], later["colour"] = training.colour.fillna("red"), later.colour.fillna("red")
    entry = make_entry(task)
    run = project.fit(training, {"test_size": 0}, base_models=[entry, "ridge"], seed=3)
    estimator_class = tabicl.TabICLRegressor if task == "regression" else tabicl.TabICLClassifier
    oracle = estimator_class(**entry["params"], random_state=3).fit(training.drop(columns="y"), training.y)
    method = "predict" if task == "regression" else "predict_proba"
    actual = getattr(run, method)(later, "tabicl")
    assert np.ptp(actual, axis=0).max() > 1e-3
    np.testing.assert_allclose(actual, getattr(oracle, method)(later), atol=1e-4)
    np.testing.assert_allclose(getattr(run, method)(later[4:5], "tabicl"), actual[4:5], atol=1e-5)


def test_a_run_holds_no_weights_and_needs_the_same_ones(project):
    project.write_config(make_table(rows=90, mixed=True), base_models=[make_entry("binary"), "ridge"])
    assert project.run_process("fit", "config.yaml", "--jobs", 2).status == 0
    run = stackrun.load()
    words = [word for path in run.folder.rglob("*.pkl") for _, word, _ in pickletools.genops(path.read_bytes())]
    assert "colour" in words
    assert not [word for word in words if isinstance(word, str) and word.startswith(("torch", "tabicl.", "sklearn"))]
    assert "tabicl==" in (run.folder / "requirements.txt").read_text()
    predict = ["predict", "latest", "train.csv", "--use", "tabicl"]
    assert len(project.run_cli(*predict).parse_csv()) == 90
    assert project.run_cli("ship", "latest", "--use", "tabicl", "--out", "out").assert_failed("pretrained model tabicl")
    script = f"import sys, stackrun.cli; sys.modules['tabicl'] = None; sys.exit(stackrun.cli.run_command({predict}))"
    assert "pip install tabicl" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    write_checkpoint("tiny.ckpt", "binary", seed=1)
    assert project.run_cli(*predict).assert_failed("is not the file of weights")
    (project.directory / "tiny.ckpt").unlink()
    assert project.run_cli(*predict).assert_failed("cannot load its weights", "params.model_path")


def test_it_takes_text_dates_a_frame_and_the_role_of_a_meta_model(project):
    data = make_table(rows=90, mixed=True).assign(day=pd.date_range("2024-01-01", periods=90))
    data["note"] = [f"some {index % 7} words about row {index} of many" for index in range(90)]
    entry = make_entry("binary")
    on_frame = entry | {"name": "on_frame", "preprocess": {"encode": "frame", "drop": ["day", "note"]}}
    run = project.fit(data, base_models=[entry, on_frame], meta_model=entry, strategies=["cv_stacking"])
    assert run.predict_proba(data, "cv_stacking").shape == (90, 2)


def test_the_device_reaches_the_library(project):
    assert project.try_fit(base_models=[make_entry("binary", device="abacus")]).assert_failed("abacus", status=1)


def test_check_loads_no_weights_and_applies_the_limits(project):
    entry = {"model": "tabicl", "params": {"model_path": "absent.ckpt", "allow_auto_download": False}}
    assert project.run_cli("check", project.write_config(base_models=[entry])).status == 0
    many_classes = make_table(rows=1010).assign(y=[f"class {index % 101}" for index in range(1010)])
    assert project.try_fit(many_classes, base_models=[entry]).assert_failed("101 classes", "limit is 100")
    assert project.try_fit(make_table(rows=130_000), base_models=[entry]).assert_failed("limit is 100,000")
