"""Score candidate features cheaply, by how much they explain of the residuals of a small booster on a sample."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from stackrun.features.group_keys import Term, factorize_key
from stackrun.features.key_selection import sample_weighted_rows

if TYPE_CHECKING:
    from stackrun.features.training import TrainingSet

_INDEX_BITS = 13
MAX_SAMPLE_SIZE = 2**_INDEX_BITS
_MAX_PRESCREENED_CELLS = 10_000_000
_MAX_COLUMN_COUNT = 80
_MAX_OUTPUT_COUNT = 3
_BIN_COUNT = 16
_MAX_RESIDUAL = 4.0  # in standard deviations
_ROUND_COUNT = 30
_BOOSTER_PARAMS = {
    **{"num_leaves": 8, "learning_rate": 0.15, "max_bin": 63, "min_data_in_leaf": 10, "feature_fraction": 0.7},
    **{"num_threads": 1, "force_col_wise": True, "verbosity": -1},
}


@dataclass(frozen=True)
class ResidualSample:
    """Shuffled training rows, so that any prefix is a random sample too."""

    row_indices: np.ndarray
    residuals: np.ndarray  # shape (outputs, rows)
    # By column, in descending order of importance: its fraction of the booster's gain. Only these columns are sources.
    importances: dict[int, float] = field(default_factory=dict)
    cells: dict[int, np.ndarray] = field(default_factory=dict)  # by column
    categories: frozenset[int] = frozenset()

    @property
    def numbers(self) -> list[int]:
        return [index for index in self.importances if index not in self.categories]

    def factorize_term(self, term: Term) -> np.ndarray:
        """Return consecutive codes for the levels of `term`."""
        return factorize_key((replace(term, column_index=0),), self.cells[term.column_index][:, None])[1]


def fit_residual_sample(training: TrainingSet) -> ResidualSample:
    import lightgbm

    recipe = training.recipe
    row_indices = sample_weighted_rows(training.weights, recipe.seed)[:MAX_SAMPLE_SIZE]
    weights = np.maximum(training.weights[row_indices], 1)  # the sampling has applied the smaller weights
    outputs = training.outputs[:_MAX_OUTPUT_COUNT, row_indices]
    numbers, categories = (
        [recipe.get_index(feature) for feature in recipe.get_source_features(kind)] for kind in ("number", "category")
    )
    columns = np.array(numbers + categories, int)
    if len(row_indices) < 4 * _BIN_COUNT or not len(columns):
        return ResidualSample(row_indices, outputs)
    if len(columns) > _MAX_COLUMN_COUNT:
        prefix = row_indices[: max(_MAX_PRESCREENED_CELLS // len(columns), 4 * _BIN_COUNT)]
        scores = score_candidates(training.rows.values[np.ix_(prefix, columns)].T, _normalize(outputs * weights))
        columns = columns[np.argsort(-scores, kind="stable")[:_MAX_COLUMN_COUNT]]
    values = training.rows.values[np.ix_(row_indices, columns)]
    params = _BOOSTER_PARAMS | {"seed": recipe.seed}
    dataset = lightgbm.Dataset(values, outputs[0], weight=weights, params=params)
    dataset.set_categorical_feature(np.flatnonzero(np.isin(columns, categories)).tolist())
    gains, residuals = np.full(len(columns), 1e-12), []
    for output in outputs:
        booster = lightgbm.train(params, dataset.set_label(output), _ROUND_COUNT, keep_training_booster=True)
        gains += booster.feature_importance("gain")
        residuals.append(output - booster.predict(values, num_threads=1))
    order = np.argsort(-gains, kind="stable")
    return ResidualSample(
        row_indices,
        _normalize(np.array(residuals) * weights),
        {int(columns[index]): float(gains[index] / gains.sum()) for index in order},
        dict(zip(columns.tolist(), np.ascontiguousarray(values.T), strict=True)),
        frozenset(categories),
    )


def _normalize(residuals: np.ndarray) -> np.ndarray:
    """Return `residuals` with outliers clipped, a mean of 0 for each output, and a total variance of 1."""
    limits = _MAX_RESIDUAL * residuals.std(axis=1, keepdims=True)
    residuals = residuals.clip(-limits, limits)
    residuals -= residuals.mean(axis=1, keepdims=True)
    return (residuals / (np.sqrt(residuals.var(axis=1).sum()) or 1)).astype(np.float32)


def sort_rows(candidates: np.ndarray) -> np.ndarray:
    """Return an approximate argsort of each row of `candidates`, which has at most `MAX_SAMPLE_SIZE` columns.

    The index replaces the lowest bits of each float32, because a sort of integers is several times faster than an
    argsort. Values within 0.1% of each other keep their order, and NaN is first or last.
    """
    with np.errstate(over="ignore"):
        bits = candidates.astype(np.float32, order="C").view(np.int32)
    bits ^= (bits >> 31) & 0x7FFFFFFF  # the bits of negative floats are in descending order
    bits += MAX_SAMPLE_SIZE // 2  # round, so that values on both sides of an integer stay equal
    bits &= -MAX_SAMPLE_SIZE
    bits |= np.arange(bits.shape[1], dtype=np.int32)
    bits.sort(axis=1)
    bits &= MAX_SAMPLE_SIZE - 1
    return bits


def score_candidates(candidates: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the variance between the quantile bins of each candidate, relative to its expected value for noise.

    `candidates` has shape (candidates, rows), and its rows are the first of `residuals`, of shape (outputs, rows).
    """
    row_count = candidates.shape[1] // _BIN_COUNT * _BIN_COUNT
    order, scores = sort_rows(candidates[:, :row_count]), np.zeros(len(candidates))
    for output in residuals[:, :row_count]:
        sums = (output - output.mean()).take(order).reshape(len(order), _BIN_COUNT, -1).sum(axis=2)
        scores += (sums**2).sum(axis=1)
    return scores / row_count * _BIN_COUNT / (_BIN_COUNT - 1)
