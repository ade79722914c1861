"""Run a shipped file on a CSV file, with only onnxruntime and numpy. `shipping.py` runs this in such an environment.

It saves the predictions as answers.npy and the inputs as inputs.json beside the model, and prints its times as JSON.
"""

import csv
import gzip
import json
import statistics
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import onnxruntime

BATCH = 1000
TYPES = {"double": float, "string": object}


def parse_cell(text: str, role: str) -> object:
    if role in ("category", "text"):
        return text
    if text in ("", "NA"):
        return np.nan
    if role == "date":
        return (datetime.fromisoformat(text).replace(tzinfo=None) - datetime(1970, 1, 1)).total_seconds()
    return float(text)


def main(directory: Path, rows_file: str, row_count: int) -> None:
    with gzip.open(rows_file, "rt", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    cells = {
        model_input["name"]: np.array(
            [parse_cell(row[model_input["name"]], model_input["role"]) for row in rows], TYPES[model_input["type"]]
        )
        for model_input in json.loads((directory / "model.json").read_bytes())["inputs"]
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "model.onnx", options)

    def predict_timed(indices: np.ndarray) -> tuple[np.ndarray, float]:
        batch = {name: values[indices] for name, values in cells.items()}
        started = time.perf_counter()
        predictions = session.run(None, batch)[-1]
        return predictions, time.perf_counter() - started

    def predict_batches(indices: np.ndarray) -> list[tuple[np.ndarray, float]]:
        return [predict_timed(indices[start : start + BATCH]) for start in range(0, len(indices), BATCH)]

    np.save(
        directory / "answers.npy",
        np.concatenate([predictions for predictions, _ in predict_batches(np.arange(len(rows)))]),
    )
    json_inputs = {
        name: [None if value != value else value for value in values.tolist()] for name, values in cells.items()
    }
    (directory / "inputs.json").write_text(json.dumps(json_inputs))
    indices = np.random.default_rng(0).integers(len(rows), size=max(row_count, 300))
    single_row_seconds = statistics.median(predict_timed(indices[index : index + 1])[1] for index in range(300))
    print(
        json.dumps(
            {"one": single_row_seconds, "many": sum(seconds for _, seconds in predict_batches(indices[:row_count]))}
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
