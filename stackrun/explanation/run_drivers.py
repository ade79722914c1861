"""The drivers of a run's results: recorded for the best result at fit time, and recomputed for others on request."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from stackrun import runs
from stackrun.ensembling.cross_fitting import Result
from stackrun.errors import InputError
from stackrun.evaluation.outcome import Outcome
from stackrun.evaluation.training_data import read_plain_training_data
from stackrun.explanation.drivers import compute_drivers
from stackrun.inference.out_of_fold import StoredOutOfFold
from stackrun.inference.prediction_files import match_ids
from stackrun.inference.prediction_tables import extract_predictions
from stackrun.model.ensemble import Ensemble
from stackrun.runs.records import Drivers
from stackrun.schema.definition import Schema

_FORECAST_SAMPLE_SIZE = 1500


def describe_drivers(outcome: Outcome, schema: Schema, result: Result) -> Drivers | None:
    task, folds = outcome.plan.dataset.task, outcome.plan.folds
    values: np.ndarray | None
    # Forward fold models have different training periods, and their differences would look like an effect of the date.
    if folds.is_forward:
        row_indices = np.random.default_rng(0).permutation(len(task.rows))[:_FORECAST_SAMPLE_SIZE]
        values = _predict_rows(outcome, result, row_indices)
    else:
        assert result.out_of_fold is not None
        is_first_repeat = folds.split_indices < folds.count
        row_indices, values = folds.rows[is_first_repeat], result.out_of_fold.values[is_first_repeat]
    return None if values is None else compute_drivers(result.name, schema, task, row_indices, values)


def _predict_rows(outcome: Outcome, result: Result, row_indices: np.ndarray) -> np.ndarray | None:
    """Predict with `result` as it is saved. Return None if that needs an external model, or fails."""
    try:
        graph = outcome.load_graph(result.name)
        if any(isinstance(node, Ensemble) and node.external_source is not None for node in graph.nodes.values()):
            return None
        values = graph.predict(outcome.plan.dataset.task.rows[row_indices], outcome.cross_fitter.cores).values
    except Exception:  # a user's model can raise anything, and the run is complete without its drivers
        return None
    return values if np.isfinite(values).all() else None


def recompute_drivers(run_directory: Path, report: runs.Report, name: str) -> Drivers | None:
    """Return the drivers of the result `name`, or None if it is a forecast or leaky. This loads no pickle.

    Raise InputError if the training data cannot be read.
    """
    if report["config"]["dataset"].get("time"):  # a forecast's drivers need its saved model
        return None
    source = read_plain_training_data(run_directory, report)
    with suppress(InputError):  # a leaky result has no out-of-fold predictions
        scored = StoredOutOfFold(run_directory, report).frame.filter("scored", repeat=0)
        row_indices = match_ids(scored["id"], source.train_ids, report["data"]["source"])
        values = extract_predictions(scored, name, report["data"]["classes"]).values
        return compute_drivers(name, source.schema, source.dataset.task, row_indices, values)
    return None
