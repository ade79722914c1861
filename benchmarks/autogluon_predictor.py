"""Fit AutoGluon and keep its predictor, or time that predictor on one thread and print the figures as JSON.

`shipping.py` runs this file with the Python of AutoGluon's own environment.
"""

import json
import statistics
import sys
import time

import pandas as pd
from autogluon.tabular import TabularPredictor
from autogluon_peer import METRICS


def fit(models: str, directory: str, target: str, task: str, preset: str, time_limit: str) -> None:
    predictor = TabularPredictor(target, task, METRICS[task], path=models, verbosity=0)
    predictor.fit(pd.read_csv(f"{directory}/train.csv.gz"), presets=preset, time_limit=float(time_limit))


def measure(models: str, directory: str, rows: str) -> None:
    """Print the median seconds of 15 calls for one row, or of one call for more rows, with the models in memory."""
    predictor, test = TabularPredictor.load(models, verbosity=0), pd.read_csv(f"{directory}/test.csv.gz")
    predictor.persist()
    predict = predictor.predict if predictor.problem_type == "regression" else predictor.predict_proba
    predict(test[:1])
    seconds = []
    for seed in range(15 if rows == "1" else 1):
        batch = test.sample(int(rows), replace=True, random_state=seed, ignore_index=True)
        started = time.perf_counter()
        predict(batch)
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": statistics.median(seconds)}))


if __name__ == "__main__":
    {"fit": fit, "measure": measure}[sys.argv[1]](*sys.argv[2:])
