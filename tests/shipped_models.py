"""Run a shipped model as its users would: with onnxruntime alone, on values that stackrun has not parsed."""

import json

import numpy as np
import onnxruntime
import pandas as pd


def run_shipped_model(directory, frame):
    card = json.loads((directory / "model.json").read_text("utf-8"))
    inputs = {}
    for spec in card["inputs"]:
        column = frame[spec["name"]]
        if spec["role"] == "date":
            column = (column - pd.Timestamp(0)).dt.total_seconds()
        is_number = spec["type"] == "double"
        inputs[spec["name"]] = column.to_numpy(float) if is_number else column.fillna("").to_numpy(object)
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_ships(project, run, name, frame):
    run.ship(project.directory / "out", use=name)
    actual = run_shipped_model(project.directory / "out", frame)
    if not run.classes:
        expected = run.predict(frame, name)
        np.testing.assert_allclose(actual["prediction"], expected, 1e-14, 1e-4 * frame.y.std(), err_msg=name)
        return
    expected = run.predict_proba(frame, name)
    np.testing.assert_allclose(actual["probabilities"], expected, 0, 1e-4, err_msg=name)
    has_no_tie = np.diff(np.sort(expected)[:, -2:]).ravel() > 1e-9
    expected_labels = run.predict(frame, name).astype(str)
    np.testing.assert_array_equal(actual["prediction"][has_no_tie], expected_labels[has_no_tie], name)
