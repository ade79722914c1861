"""Estimate how much a result's predictions depend on each drifted column."""

import numpy as np

from stackrun.core.task import Rows
from stackrun.inference.predictor import Predictor
from stackrun.inference.profile import QUANTILES, Profile
from stackrun.schema.dates import compute_date_part
from stackrun.schema.definition import Column, Schema

_ROW_COUNT = 200
_MAX_COLUMNS = 60
_COLUMNS_PER_BATCH = 10


def estimate_dependence(predictor: Predictor, sample: Rows, profile: Profile, names: list[str]) -> dict[str, float]:
    """Return the mean change in predictions when one column is resampled, relative to their change between rows.

    The values in `sample` may be missing or extreme, so all the columns `names` are first resampled from `profile`.
    Text columns, which a profile cannot generate, are omitted. The result is empty if the model has external members.
    """
    candidates = {column.name: column for column in predictor.schema.feature_columns if column.role != "text"}
    columns = [candidates[name] for name in names if name in candidates and profile.columns[name].values]
    if predictor.external_models or not columns:
        return {}
    rng = np.random.default_rng(0)
    base_rows = sample[np.resize(rng.permutation(len(sample)), _ROW_COUNT)]
    base_rows = predictor.embeddings.append_columns(base_rows, predictor.cores)

    def resample(rows: Rows, column: Column) -> Rows:
        trained = profile.columns[column.name]
        shares = np.array(trained.shares) if trained.role == "category" else np.gradient(QUANTILES)
        _set_column(rows, predictor.schema, column, rng.choice(trained.values, _ROW_COUNT, p=shares / shares.sum()))
        return rows

    def predict(copies: list[Rows]) -> np.ndarray:
        values = predictor.graph.predict(Rows.concatenate(copies), predictor.cores).values
        return values.reshape(len(copies), _ROW_COUNT, -1)

    for column in columns:
        resample(base_rows, column)
    dependence = {}
    try:
        base_values = predict([base_rows])[0]
        spread = np.abs(base_values - np.roll(base_values, 1, axis=0)).mean() or 1
        for start in range(0, min(len(columns), _MAX_COLUMNS), _COLUMNS_PER_BATCH):
            batch = columns[start : start + _COLUMNS_PER_BATCH]
            values = predict([resample(base_rows[np.arange(_ROW_COUNT)], column) for column in batch])
            for column, change in zip(batch, np.abs(values - base_values).mean(axis=(1, 2)), strict=True):
                dependence[column.name] = min(float(change / spread), 1.0)
    except ValueError:  # a model rejects these synthetic rows
        return {}
    return dependence


def _set_column(rows: Rows, schema: Schema, column: Column, cells: np.ndarray) -> None:
    """Write `cells`, in the units of `extract_numeric_columns`, to every feature of `column`."""
    for feature in (feature for feature in schema.features if feature.column == column.name):
        if feature.kind == "text":
            values = np.array(column.levels, object)[cells.astype(int)]
        else:
            values = compute_date_part(cells, feature.part) if feature.part else np.ldexp(cells, column.exponent)
        rows.get_cells(feature)[:] = values
