"""Check that runs of every registry model predict the same after the libraries and Python are upgraded.

    python .ci/upgrades.py fit DIRECTORY      # under the old libraries
    python .ci/upgrades.py check DIRECTORY    # under the new ones

`fit` writes the layout of tests/format3: for each task, a run, later rows, and each result's predictions of them.
"""

import json
import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from released import make_table

import stackrun
from stackrun.config.registry import DERIVED_FEATURES, MODELS, STRATEGIES

TASKS = ("binary", "multiclass", "regression")
TOLERANCE = 1e-6
SMALL_PARAMS = {
    "n_estimators": 6,
    "iterations": 6,
    "max_iter": 20,
    "steps": 40,
    "layers": [8],
    "hidden_layer_sizes": [8],
}
SCALERS = ("auto", "quantile", "robust", "minmax")


def make_model_entry(name: str, index: int, task: str) -> dict:
    """Return a small model. The entries take turns with the derived features and the other preprocessing."""
    from stackrun.learners.construction import resolve_estimator_class
    from stackrun.learners.registry import get_adapter

    estimator_class = resolve_estimator_class(name, task == "regression", stackrun.InputError)
    declared = get_adapter(estimator_class).get_declared_params(estimator_class)
    params = {key: value for key, value in SMALL_PARAMS.items() if key in declared}
    if "iterations" in params:
        del params["n_estimators"]
    options = [{"derive": list(DERIVED_FEATURES)}, {"pairs": True}, {"scaler": SCALERS[index % 4], "select": 12}]
    return {"model": name, "params": params, "preprocess": options[(index + TASKS.index(task)) % 3]}


def make_config(task: str) -> dict:
    names = [name for name, entry in MODELS.items() if entry.get_class_path(task == "regression")]
    names = [name for name in names if name != "tabicl"]  # it needs its package and weights
    members = ["ridge", "lightgbm", "xgboost", "random_forest", "net"]
    strategies = [{"strategy": name, "models": members} for name, entry in STRATEGIES.items() if task in entry.tasks]
    meta_model = {"model": "xgboost", "params": {"n_estimators": 4}}
    strategies.append(strategies[0] | {"name": "by_booster", "meta_model": meta_model, "passthrough": True})
    return {
        "name": task,
        "dataset": {"path": "train.csv", "target": "y", "id": "key", "drop": ["person", "w"], "texts": ["note"]},
        "folds": 2,
        "refit": True,
        "base_models": [make_model_entry(name, index, task) for index, name in enumerate(names)],
        "strategies": strategies,
    }


def predict_result(run: stackrun.Run, name: str) -> np.ndarray:
    return (run.predict_proba if run.classes else run.predict)(run.folder.parent / "rows.csv", name)


def fit_task(directory: Path, task: str) -> None:
    directory.mkdir(parents=True)
    os.chdir(directory)
    make_table(task, 160, 0).write_csv("train.csv")
    make_table(task, 12, 1).drop("y").write_csv("rows.csv")
    report = stackrun.fit(make_config(task), runs_dir=".", cache=False).report
    assert report["status"] == "complete", report["failures"]
    run = stackrun.load(Path(report["run_dir"]).rename("run"))
    Path("expected.json").write_text(
        json.dumps({name: predict_result(run, name).tolist() for name in run.table["name"]})
    )
    Path("train.csv").unlink()
    print(f"Fitted {task} under {report['libraries']}.")


def check_task(directory: Path) -> None:
    run, expected = stackrun.load(directory / "run"), json.loads((directory / "expected.json").read_text())
    names = set(expected)
    if not find_spec("catboost"):  # it has no build for Python 3.15
        records = run.report["results"]
        names -= {record["name"] for record in records if "catboost" in (record["name"], *record.get("members", ()))}
    for name in names:
        np.testing.assert_allclose(predict_result(run, name), expected[name], rtol=0, atol=TOLERANCE, err_msg=name)
    print(f"{directory}: {len(names)} of {len(expected)} results agree on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    command, root = sys.argv[1], Path(sys.argv[2]).resolve()
    for task in TASKS:
        fit_task(root / task, task) if command == "fit" else check_task(root / task)
