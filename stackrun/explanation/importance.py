"""Permutation importance of the input columns, on the test rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stackrun.config.loading import load_config
from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_scale
from stackrun.core.task import Feature, Rows
from stackrun.errors import InputError
from stackrun.evaluation.training_data import read_training_data
from stackrun.inference.predictor import Predictor
from stackrun.metrics.selection import choose_metric
from stackrun.runs.records import Importance
from stackrun.user_code.loading import register_stored_scorer

_MAX_ROWS, _SHUFFLE_COUNT = 3000, 3
_BATCH_CELL_COUNT = 2_000_000
# Each shuffle predicts whole rows, so scoring every column would take time quadratic in the number of columns.
MAX_SCORED_COLUMNS = 60
_SCREENING_CELL_COUNT, _SCREENING_ROW_RANGE = 40_000_000, (8, 200)  # in total; rows per column


def compute_permutation_importance(run_directory: Path, use: str | None, cores: int) -> Importance:
    """Return the loss in score when each column is shuffled, greatest first. This reads the run's data again.

    Of a wide table, only the MAX_SCORED_COLUMNS that change the predictions most are scored.
    """
    predictor, config = Predictor(run_directory, use, cores), load_config(run_directory / "config.yaml")
    if predictor.external_models:
        raise InputError("Importance cannot be computed for an external model. Choose another result with --use.")
    dataset = read_training_data(run_directory).dataset
    if dataset.test_rows is None or dataset.test_targets is None or dataset.labeled_test_rows is None:
        raise InputError("Importance needs labelled test rows, and this run kept none. Set dataset.test_size.")
    rng = np.random.default_rng(config.seed)
    sample = rng.permutation(len(dataset.labeled_test_rows))[:_MAX_ROWS]
    rows, targets = dataset.test_rows[dataset.labeled_test_rows[sample]], dataset.test_targets[sample]
    rows = predictor.embeddings.append_columns(rows, cores)
    columns: dict[str, list[Feature]] = {}
    for feature in dataset.task.features + predictor.embeddings.features:
        columns.setdefault(feature.column, []).append(feature)
    with register_stored_scorer(run_directory, predictor.report):
        metric = choose_metric(config, dataset.task.targets)

    original = predictor.graph.predict(rows, cores)
    if (column_count := len(columns)) > MAX_SCORED_COLUMNS:
        changes = _screen_columns(predictor, rows, original, list(columns.values()), rng)
        selected = set(np.argsort(-changes, kind="stable")[:MAX_SCORED_COLUMNS])
        columns = {name: features for index, (name, features) in enumerate(columns.items()) if index in selected}
    all_rows = np.arange(len(rows))
    copies = (
        _replace_features(rows, features, all_rows, rng.permutation(len(rows)))
        for features in columns.values()
        for _ in range(_SHUFFLE_COUNT)
    )
    scores = [metric.compute_signed_score(targets, predictions) for predictions in _predict_batched(predictor, copies)]
    decreases = metric.compute_signed_score(targets, original) - np.reshape(scores, (-1, _SHUFFLE_COUNT))
    losses = dict(zip(columns, decreases.mean(axis=1).tolist(), strict=True))
    losses = dict(sorted(losses.items(), key=lambda item: -item[1]))
    return {"result": predictor.result["name"], "columns": losses, "unscored": column_count - len(losses)}


def _screen_columns(
    predictor: Predictor, rows: Rows, original: Predictions, columns: list[list[Feature]], rng: np.random.Generator
) -> np.ndarray:
    """Return the mean squared change in predictions when each column is shuffled. A few rows suffice for that."""
    width = rows.values.shape[1] + rows.texts.shape[1]
    row_count = int(np.clip(_SCREENING_CELL_COUNT // (len(columns) * width), *_SCREENING_ROW_RANGE))
    order, selections, change_rates = rng.permutation(len(rows)), [], []
    for features in columns:  # use only rows whose value changes, or a rare value would never be tested
        cells = rows.get_cells(features[0])
        shuffled = cells[order]
        has_value = (cells == cells) | (shuffled == shuffled)
        changed = np.flatnonzero((cells != shuffled) & has_value)
        selections.append(changed[:row_count] if len(changed) else np.zeros(1, int))
        change_rates.append(len(changed) / len(rows))
    copies = (
        _replace_features(rows, features, row_indices, order[row_indices])
        for features, row_indices in zip(columns, selections, strict=True)
    )
    outputs = zip(_predict_batched(predictor, copies), selections, strict=True)
    scale = compute_scale(original.values)
    return np.multiply(
        change_rates,
        [np.mean(((output.values - original.values[row_indices]) / scale) ** 2) for output, row_indices in outputs],
    )


def _replace_features(rows: Rows, features: list[Feature], row_indices: np.ndarray, source_indices: np.ndarray) -> Rows:
    """Return the rows `row_indices`, with `features` taken from the rows `source_indices`."""
    copy = rows[row_indices]
    for feature in features:
        copy.get_cells(feature)[:] = rows.get_cells(feature)[source_indices]
    return copy


def _predict_batched(predictor: Predictor, copies: Iterable[Rows]) -> Iterator[Predictions]:
    """Yield the predictions of each of `copies`. They are batched, because each call has an overhead per model."""
    copies = iter(copies)
    for first in copies:
        batch, cell_count = [first], first.values.size + first.texts.size
        while cell_count < _BATCH_CELL_COUNT and (following := next(copies, None)) is not None:
            batch.append(following)
            cell_count += following.values.size + following.texts.size
        predictions, start = predictor.graph.predict(Rows.concatenate(batch), predictor.cores), 0
        for rows in batch:
            yield predictions[start : (start := start + len(rows))]
