"""Cross-fitted target encodings of subsets of one to three columns, in which numbers are exact or rounded."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from stackrun.features.base import Block
from stackrun.features.group_keys import Key, Term, factorize_key
from stackrun.features.key_selection import score_key
from stackrun.features.means import SplitGroups, build_mean_block
from stackrun.features.training import TrainingSet

_MAX_COLUMN_COUNT = 24
_CANDIDATE_COUNT = 200
_BIN_COUNTS = (16, 4)  # approximate, between a number's 5th and 95th percentiles
_MIN_ROWS_PER_LEVEL = 2
_MIN_Z_SCORE = 2.5
_PRIOR_ROWS = 5.0
_MAX_TABLE_CELLS = 40_000  # of all keys of one fit; the tables are a large part of a shipped file


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    if "subsets" not in training.recipe.derive or not training.split_indices.any():
        return
    remaining_level_count = _MAX_TABLE_CELLS // len(training.outputs)
    for key in _select_keys(training):
        levels, codes = factorize_key(key, training.rows.values)
        if len(levels) <= remaining_level_count:
            remaining_level_count -= len(levels)
            yield build_mean_block(training, key, levels, SplitGroups(codes, training.split_indices), _PRIOR_ROWS)


def _select_keys(training: TrainingSet) -> list[Key]:
    """Return the candidates whose levels share the most of the residuals, in descending order."""
    sample = training.residual_sample
    keys = _list_candidate_keys(training)
    if "means" in training.recipe.derive:
        encoded_keys = {scored.key for scored in training.keys.select_for_means(len(training.outputs))}
        keys = [key for key in keys if key not in encoded_keys]
    term_codes = {term: sample.factorize_term(term) for term in {term for key in keys for term in key}}
    residuals, z_scores = sample.residuals.astype(float), {}
    for key in keys:
        codes = reduce(_combine_codes, map(term_codes.__getitem__, key))
        if 2 <= codes.max() < len(codes) / _MIN_ROWS_PER_LEVEL:
            z_scores[key] = score_key(key, codes, residuals).z_score
    selected = sorted((key for key in z_scores if z_scores[key] > _MIN_Z_SCORE), key=lambda key: -z_scores[key])
    return selected[: training.recipe.count_subsets(len(training.rows), len(training.targets.classes))]


def _list_candidate_keys(training: TrainingSet) -> list[Key]:
    """Return each column's exact values, and random subsets in which important columns are more frequent."""
    sample = training.residual_sample
    columns = sorted(list(sample.importances)[:_MAX_COLUMN_COUNT])
    terms = [_list_terms(index, sample.cells[index], index in sample.categories) for index in columns]
    keys: list[Key] = [(column_terms[0],) for column_terms in terms]
    # Gumbel top-k sampling: the slightly different importances of another fold give mostly the same subsets.
    log_weights = 0.5 * np.log(np.array([sample.importances[index] for index in columns]) + 0.005)
    rng = np.random.default_rng(training.recipe.seed)
    noise = rng.gumbel(size=(_CANDIDATE_COUNT, training.rows.values.shape[1]))[:, columns]
    for draw, order in enumerate(np.argsort(-(log_weights + noise), axis=1) if columns else ()):
        size, resolution = 2 + draw % 2, draw // 2 % (len(_BIN_COUNTS) + 1)
        keys.append(tuple(terms[index][: resolution + 1][-1] for index in sorted(order[:size])))
    return list(dict.fromkeys(keys))


def _list_terms(column_index: int, cells: np.ndarray, is_category: bool) -> list[Term]:
    """Return the exact term of a column, then the rounded terms of a number from fine to coarse.

    A step is a power of two, so that most folds have the same terms, and a shipped file can share their lookups.
    """
    terms = [Term(column_index)]
    cells = cells[~np.isnan(cells)]
    if not is_category and len(cells) and (extent := np.ptp(np.quantile(cells, [0.05, 0.95]))):
        level_count = len(np.unique(cells))
        bin_counts = [count for count in _BIN_COUNTS if 2 * count < level_count]
        terms += [Term(column_index, float(2 ** np.round(np.log2(extent / count)))) for count in bin_counts]
    return terms


def _combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return consecutive codes for the pairs of `first` and `second`."""
    codes = first * (second.max() + 1) + second
    if codes.max() > 8 * len(codes):
        return np.unique(codes, return_inverse=True)[1]
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
