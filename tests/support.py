"""Generated tables, and a project directory in which tests call stackrun as a user would."""

import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import yaml

import stackrun
from stackrun.cli import run_command
from stackrun.config.loading import load_config, parse_config
from stackrun.config.registry import MODELS
from stackrun.core.run_pickles import LibraryVersionError, load_run_pickle
from stackrun.io.dataset import load_data_source
from stackrun.workflow.experiment import prepare_experiment

ROOT = Path(__file__).parents[1]
TASKS = ("binary", "multiclass", "regression")
# The registry without tabicl, which needs torch. tests/pretrained covers that.
TRAINED_MODELS = {name: entry for name, entry in MODELS.items() if name != "tabicl"}
COMMAND = [sys.executable, "-m", "stackrun"]
FOREST = {"model": "random_forest", "name": "rf", "params": {"n_estimators": 8}}
LIGHTGBM = {"model": "lightgbm", "params": {"n_estimators": 15, "min_child_samples": 5}}
XGBOOST = {"model": "xgboost", "params": {"n_estimators": 8}}


def make_table(task="binary", rows=200, seed=0, mixed=False):
    """Return numbers x0 to x3 and the target y. `mixed` adds a category and missing values."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 4)).round(4), columns=["x0", "x1", "x2", "x3"])
    signal = frame.x0 + frame.x1 * (frame.x2 > 0) + 0.6 * random.normal(size=rows)
    if mixed:
        frame["colour"] = random.choice(["red", "green", "blue"], rows)
        signal += 1.5 * (frame.colour == "red") - 0.5
        frame.loc[::9, "x3"] = np.nan
        frame.loc[::11, "colour"] = None
    cuts = {"binary": [0], "multiclass": [-0.6, 0.6]}
    frame["y"] = np.array(["a", "b", "c"])[np.digitize(signal, cuts[task])] if task in cuts else signal.round(4)
    return frame


def get_linear_model(task):
    return "ridge" if task == "regression" else "logistic_regression"


def load_format_1_run():
    return load_stored_run(ROOT / "tests/format1/run")


def load_stored_run(run_directory):
    """Load a run, or skip the test if the installed libraries are too new for the run's pickles."""
    run = stackrun.load(run_directory)
    try:
        for path in run.folder.glob("models/**/*.pkl"):
            load_run_pickle(run.folder, run.report, path)
    except LibraryVersionError as error:
        pytest.skip(f"stored run needs its recorded libraries: {error}")
    return run


def get_results(run):
    return {row["name"]: row for row in run.report["results"]}


def get_scores(run):
    return {name: (row["cv"], row["test"]) for name, row in get_results(run).items()}


def read_stored_values(run, name, part="out_of_fold"):
    """Return a result's probabilities or numbers, as the run stores them."""
    frame = pd.DataFrame(read_parquet(run.folder / f"{part}.parquet"))
    columns = [f"proba:{name}:{label}" for label in run.classes]
    return frame[columns].to_numpy() if columns else frame[f"prediction:{name}"].to_numpy()


def read_parquet(path):
    return pl.read_parquet(path).to_dict(as_series=False)


@dataclass
class Output:
    status: int
    out: str
    err: str

    def parse_json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def parse_csv(self):
        assert self.status == 0, self.err
        return pd.read_csv(io.StringIO(self.out), dtype=str, keep_default_na=False)

    def assert_failed(self, *words, status=2):
        assert self.status == status, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert word in self.err, self.err
        return True


class Project:
    def __init__(self, directory, capture=None):
        self.directory, self.capture = directory, capture

    def write(self, name, content):
        path = self.directory / name
        if isinstance(content, pd.DataFrame):
            content.to_csv(path, index=False)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def write_config(self, data=None, dataset=None, file="config.yaml", **keys):
        if data is not None or not (self.directory / "train.csv").exists():
            self.write("train.csv", make_table() if data is None else data)
        keys = {"base_models": ["decision_tree"], "folds": 3} | keys
        keys["dataset"] = {"path": "train.csv", "target": "y"} | (dataset or {})
        return self.write(file, yaml.safe_dump(keys, allow_unicode=True, sort_keys=False))

    def run_cli(self, *arguments):
        """Run a command in this process."""
        self.capture.readouterr()
        status = run_command([str(argument) for argument in arguments])
        return Output(status, *self.capture.readouterr())

    def run_process(self, *arguments, **options):
        """Run a command in a subprocess."""
        command = [*COMMAND, *map(str, arguments)]
        process = subprocess.run(
            command, cwd=self.directory, capture_output=True, encoding="utf-8", timeout=120, **options
        )
        return Output(process.returncode, process.stdout, process.stderr)

    def try_fit(self, data=None, dataset=None, **keys):
        return self.run_cli("fit", self.write_config(data, dataset, **keys), "--json", "--jobs", 1)

    def fit(self, data=None, dataset=None, **keys):
        return stackrun.load(self.try_fit(data, dataset, **keys).parse_json()["run_dir"])

    def prepare(self, data=None, dataset=None, **keys):
        return prepare_experiment(
            load_config(self.directory / self.write_config(data, dataset, **keys)), self.directory / "runs"
        )

    def read(self, content, name="data.csv", **dataset):
        """Return the schema and the rows of a file, with no test split."""
        dataset = {"path": self.write(name, content) if content is not None else name, "target": "y"} | dataset
        return load_data_source(parse_config({"dataset": {"test_size": 0} | dataset, "base_models": "auto"}))
