"""Rank the group keys that predict the target: categories, ids, time bins, coordinate cells, and pairs of those.

A key is scored by a one-way analysis of variance: whether two rows of one level have more similar residuals than any
two rows.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from stackrun.core.task import Rows
from stackrun.features.calendar import DAYS_PER_YEAR
from stackrun.features.group_keys import Key, Term, factorize_key, sum_by_level
from stackrun.features.recipe import Recipe

_SAMPLE_SIZE = 60_000  # rows on which keys are scored, plus twice this for each million rows
_BIN_COUNT = 12
_MAX_COLUMN_COUNT = 60
_MAX_CROSSED_KEYS = 14
_MIN_Z_SCORE = 3.5
_MIN_GAIN = 3e-4
_PRIOR_ROWS_RANGE = (0.5, 2000.0)
_GRID_SIZES = (8, 32, 128)  # cells across the range of a coordinate pair
_MAX_UNENCODED_LEVELS = 8  # group statistics do not improve on a category with so few levels
_MAX_ENCODED_SINGLES = 24
_MAX_ENCODED_CROSS_COLUMNS = 20


@dataclass(frozen=True)
class ScoredGroupKey:
    key: Key
    prior_rows: float  # the level size at which a level's mean and the overall mean have equal weight
    gain: float  # the fraction of the residual variance that its levels would explain in new rows
    z_score: float
    level_count: int

    @property
    def is_useful(self) -> bool:
        return self.z_score > _MIN_Z_SCORE and self.gain > _MIN_GAIN


@dataclass(frozen=True)
class RankedKeys:
    """Each list is in descending order of gain."""

    singles: list[ScoredGroupKey]  # categories, numbers that act as ids, time bins and coordinate cells
    bins: list[ScoredGroupKey]  # quantile bins of numbers, and calendar cycles
    crosses: list[ScoredGroupKey]

    def select_for_means(self, output_count: int) -> list[ScoredGroupKey]:
        """Return the keys that get group statistics."""
        singles = [scored for scored in self.singles if scored.level_count > _MAX_UNENCODED_LEVELS]
        return singles[:_MAX_ENCODED_SINGLES] + self.crosses[: _MAX_ENCODED_CROSS_COLUMNS // output_count]


def rank_keys(recipe: Recipe, rows: Rows, outputs: np.ndarray, weights: np.ndarray) -> RankedKeys:
    """`outputs` has shape (outputs, rows)."""
    sample_size = int(_SAMPLE_SIZE * (1 + 2 * len(rows) / 1e6))
    sample = sample_weighted_rows(weights, recipe.seed)[:sample_size]
    values = np.asfortranarray(rows.values[sample])
    outputs = outputs[:, sample]
    residuals = outputs - outputs.mean(axis=1, keepdims=True)
    codes: dict[Key, np.ndarray] = {}

    def score_keys(keys: list[Key], residuals: np.ndarray) -> list[ScoredGroupKey]:
        codes.update({key: factorize_key(key, values)[1] for key in keys if key not in codes})
        return _sort_by_gain([score_key(key, codes[key], residuals) for key in keys])

    numeric_columns = [recipe.get_index(source) for source in recipe.get_source_features("number") if not source.part]
    category_keys: list[Key] = [(Term(recipe.get_index(source)),) for source in recipe.get_source_features("category")]
    categories = score_keys(category_keys, residuals)[:_MAX_COLUMN_COUNT]
    bins = score_keys(_list_bin_keys(numeric_columns, values) + _list_cycle_keys(recipe), residuals)[:_MAX_COLUMN_COUNT]
    # A number is an id if its individual values explain more than its bins do.
    binned_columns = {scored.key[0].column_index for scored in bins}
    id_keys: list[Key] = [(Term(index),) for index in numeric_columns if index in binned_columns]
    ids = score_keys(id_keys + _list_grid_keys(recipe, values), _compute_residuals(residuals, bins, codes))
    singles = _sort_by_gain(categories + [key for key in ids if key.is_useful and key.level_count > _BIN_COUNT])
    if "crosses" not in recipe.derive:
        return RankedKeys(singles, bins, [])
    residuals = _compute_residuals(residuals, singles + bins, codes)
    crossed = [scored for scored in singles if scored.level_count < len(values) / 3][:_MAX_CROSSED_KEYS]
    pairs = list(combinations(crossed, 2))
    pairs += [(first, second) for first in crossed[:8] if first.level_count > _BIN_COUNT for second in bins[:6]]
    crosses = []
    for first, second in pairs:
        if {term.column_index for term in first.key} & {term.column_index for term in second.key}:
            continue
        levels, pair_codes = np.unique(codes[first.key] * second.level_count + codes[second.key], return_inverse=True)
        if len(levels) > 1.2 * max(first.level_count, second.level_count):  # otherwise one nearly determines the other
            crosses.append(score_key(first.key + second.key, pair_codes, residuals))
    return RankedKeys(singles, bins, _sort_by_gain([scored for scored in crosses if scored.is_useful]))


def sample_weighted_rows(weights: np.ndarray, seed: int) -> np.ndarray:
    """Return shuffled row indices. A row with a weight below 1 is included with that probability."""
    rng = np.random.default_rng(seed)
    sample = rng.permutation(np.flatnonzero(weights > 0))
    return sample[rng.random(len(sample)) < weights[sample]]


def _sort_by_gain(keys: list[ScoredGroupKey]) -> list[ScoredGroupKey]:
    return sorted(keys, key=lambda scored: -scored.gain)


def _list_bin_keys(columns: list[int], values: np.ndarray) -> list[Key]:
    keys: list[Key] = []
    for index in columns:
        cells = values[:, index][~np.isnan(values[:, index])]
        if len(cells):
            edges = np.unique(np.quantile(cells, np.arange(1, _BIN_COUNT) / _BIN_COUNT, method="lower"))
            keys.append((Term(index, edges=tuple(map(float, edges))),))
    return keys


def _list_cycle_keys(recipe: Recipe) -> list[Key]:
    cycles = (("hour", 1 / 24, 24), ("weekday", 1, 7), ("day of year", DAYS_PER_YEAR / 12, 12))
    return [
        (Term(recipe.get_index(spec.feature), step_days / spec.days_per_unit, period=period),)
        for spec in recipe.time_features
        for cycle, step_days, period in cycles
        if cycle in spec.cycles
    ]


def _list_grid_keys(recipe: Recipe, values: np.ndarray) -> list[Key]:
    """Return keys for the hour, day, week and month of each time, and for the grid cells of each coordinate pair."""
    keys: list[Key] = []
    for spec in recipe.time_features:
        if not spec.replaces:  # the days of a forecast never recur
            steps = [1 / 24] * ("hour" in spec.cycles) + [1, 7, 30]
            keys += [(Term(recipe.get_index(spec.feature), step / spec.days_per_unit),) for step in steps]
    for pair in recipe.coordinate_pairs:
        columns = [recipe.get_index(feature) for feature in pair]
        cells = values[:, columns]
        cells = cells[~np.isnan(cells).any(axis=1)]
        extent = np.diff(np.quantile(cells, [0.02, 0.98], axis=0), axis=0).max() if len(cells) else 0
        if extent:
            keys += [tuple(Term(index, float(extent / size)) for index in columns) for size in _GRID_SIZES]
    return keys


def score_key(key: Key, codes: np.ndarray, residuals: np.ndarray) -> ScoredGroupKey:
    sizes = np.bincount(codes).astype(float)
    variances = (residuals**2).mean(axis=1)
    weights = 1 / (sizes + 5)  # without these, the few largest levels would dominate
    pair_counts = sizes * (sizes - 1)
    squares = sum_by_level(codes, residuals**2)
    products = (sum_by_level(codes, residuals) ** 2 - squares).sum(axis=0)
    if not pair_counts.any() or not variances.any():
        return ScoredGroupKey(key, _PRIOR_ROWS_RANGE[1], 0.0, 0.0, len(sizes))
    correlation = max(weights @ products / (weights @ pair_counts) / variances.sum(), 1e-9)  # intraclass
    prior_rows = float(np.clip(1 / correlation - 1, *_PRIOR_ROWS_RANGE))
    gain = min(correlation, 1) * (pair_counts / (sizes - 1 + prior_rows)).sum() / len(codes)
    # The null variance uses each level's residuals. Otherwise a few outliers would appear significant.
    level_variances = (squares**2 - sum_by_level(codes, (residuals**2) ** 2)).sum(axis=0)
    null_variances = np.maximum(level_variances, (variances**2).sum() * pair_counts)
    z_score = weights @ products / np.sqrt(2 * (weights**2 @ null_variances))
    return ScoredGroupKey(key, prior_rows, float(gain), float(z_score), len(sizes))


def _compute_residuals(residuals: np.ndarray, keys: list[ScoredGroupKey], codes: dict[Key, np.ndarray]) -> np.ndarray:
    """Return `residuals` minus an additive model of `keys`, after two rounds of backfitting."""
    residuals = residuals.copy()
    effects = {scored.key: np.zeros((1, 1)) for scored in keys}
    for scored in keys * 2:
        key_codes = codes[scored.key]
        residuals += effects[scored.key].take(key_codes, axis=1, mode="clip")
        effects[scored.key] = sum_by_level(key_codes, residuals) / (np.bincount(key_codes) + scored.prior_rows)
        residuals -= effects[scored.key].take(key_codes, axis=1)
    return residuals
