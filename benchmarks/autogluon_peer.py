"""Fit AutoGluon on one data set and print its error and seconds as JSON.

`accuracy.py` runs this file with the Python of AutoGluon's own environment.
"""

import json
import sys
import tempfile
import time

import pandas as pd
from autogluon.tabular import TabularPredictor

METRICS = {"binary": "roc_auc", "multiclass": "log_loss", "regression": "root_mean_squared_error"}


def main(directory: str, target: str, task: str, preset: str, time_limit: str) -> None:
    train, test = (pd.read_csv(f"{directory}/{part}.csv.gz") for part in ("train", "test"))
    with tempfile.TemporaryDirectory() as models:
        predictor = TabularPredictor(target, task, METRICS[task], path=models, verbosity=0)
        started = time.perf_counter()
        predictor.fit(train, presets=preset, time_limit=float(time_limit))
        fitted = time.perf_counter()
        predict = predictor.predict if task == "regression" else predictor.predict_proba
        predict(test)
        predicted = time.perf_counter()
        score = predictor.evaluate(test)[METRICS[task]]  # AutoGluon negates losses
    error = 1 - score if task == "binary" else -score
    print(json.dumps({"error": error, "seconds": fitted - started, "predict_seconds": predicted - fitted}))


if __name__ == "__main__":
    main(*sys.argv[1:])
