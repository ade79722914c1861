"""Choose the background rows of an explanation: a few representative rows of the training file, or of another."""

from pathlib import Path

import numpy as np

from stackrun import runs
from stackrun.errors import InputError
from stackrun.evaluation.training_data import load_stored_config, read_training_data
from stackrun.explanation.column_mixing import ColumnMixer, RunRows
from stackrun.explanation.shapley import compute_background_size
from stackrun.inference.predictor import Predictor
from stackrun.io.dataset import read_training_table
from stackrun.schema.table import Table

_MAX_CANDIDATES = 1000


def choose_background(predictor: Predictor, data: Path | Table | None = None) -> RunRows:
    """Return one row from each stratum of the predictions, so that their mean is close to that of all rows."""
    runs.reject_format_1(predictor.report, "`stackrun explain`")
    size = compute_background_size(len(ColumnMixer(predictor).columns))
    if data is None:
        data = _read_unchanged_table(predictor)
        if predictor.reading:  # those keys are for the file to explain
            predictor = Predictor(predictor.run_directory, predictor.result["name"], predictor.cores)
    rows, values = _sample_rows(predictor, data)
    if len(rows) <= size:
        return rows
    is_multiclass = values.shape[1] > 2
    order = np.lexsort((values.max(axis=1), values.argmax(axis=1)) if is_multiclass else (values[:, -1],))
    strata = np.array_split(order, size)
    distances = [np.abs(values[stratum] - values[stratum].mean(axis=0)).sum(axis=1) for stratum in strata]
    return rows[np.array([stratum[distance.argmin()] for stratum, distance in zip(strata, distances, strict=True)])]


def _read_unchanged_table(predictor: Predictor) -> Table:
    try:
        table = read_training_table(load_stored_config(predictor.run_directory), predictor.schema)
        read_training_data(predictor.run_directory, table, include_test_file=False)
    except InputError as error:
        raise InputError(
            f"{error} Reasons are measured against rows like the training rows. "
            "Give some with --background FILE, or with background= in Python."
        ) from None
    return table


def _sample_rows(predictor: Predictor, data: Path | Table) -> tuple[RunRows, np.ndarray]:
    """Return the rows with the lowest random keys, and their predictions. Chunking does not affect the sample."""
    rng = np.random.default_rng(predictor.report["config"]["seed"])
    session = predictor.start_session()
    keys, rows, values = np.empty(0), [], []
    for table in predictor.iter_chunks(data) if isinstance(data, Path) else [data]:
        new_keys = rng.random(len(table))
        max_key = np.sort(np.r_[keys, new_keys])[:_MAX_CANDIDATES].max(initial=0)
        if len(indices := np.flatnonzero(new_keys <= max_key)):
            chunk = session.predict_chunk(table.take(indices))
            keys = np.r_[keys, new_keys[indices]]
            rows.append(RunRows.from_chunk(chunk))
            values.append(chunk.predictions.values)
    if not rows:
        raise InputError("The background has no rows.")
    selected = np.sort(np.argsort(keys)[:_MAX_CANDIDATES])
    return RunRows.concatenate(rows)[selected], np.vstack(values)[selected]
