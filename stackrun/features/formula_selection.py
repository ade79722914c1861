"""Choose the formulas of `arithmetic`: screen all pairs of the most important numbers, then extend some to triples."""

from itertools import combinations

import numpy as np

from stackrun.features.arithmetic import ADD, DIVIDE, MULTIPLY, NO_OPERATOR, OPERATORS, SUBTRACT, evaluate_formulas
from stackrun.features.screening import score_candidates, sort_rows
from stackrun.features.training import TrainingSet

_MAX_COLUMN_COUNT = 64
_MAX_SCREENED_CELLS = 6_000_000  # of each round of screening
_MIN_SCREENED_ROWS = 512
_HALVING_FACTOR = 6
_CHUNK_CELLS = 100_000
_EXTENDED_PAIR_COUNT = 20
_CORRELATION_ROW_COUNT = 512
_MAX_CORRELATION = 0.98
_IDENTITY_ROW_COUNT = 48
_IDENTITY_TOLERANCE = 2e-3
_MIN_IDENTITY_FRACTION = 0.3


def select_formulas(training: TrainingSet) -> np.ndarray:
    """Return `Arithmetic.formulas`."""
    sample = training.residual_sample
    varied_columns = [index for index in sample.numbers if len(np.unique(sample.cells[index])) > 2]
    if len(varied_columns) < 2:
        return np.empty((0, 5), np.int32)
    columns = np.sort(varied_columns[:_MAX_COLUMN_COUNT])  # so that all folds write a formula the same way
    values = np.array([sample.cells[index] for index in columns]).T
    max_count = training.recipe.count_formulas(len(training.rows))
    pairs = np.array(
        [
            (first, operator, second, NO_OPERATOR, first)
            for first, second in combinations(range(len(columns)), 2)
            for operator in (ADD, SUBTRACT, MULTIPLY, DIVIDE)
        ]
    )
    best_pairs = _remove_redundant(_rank_formulas(pairs, values, sample.residuals, 2 * max_count), values)
    triples = _extend_pairs(best_pairs[:_EXTENDED_PAIR_COUNT], len(columns))
    best_triples = _rank_formulas(triples, values, sample.residuals, 2 * max_count)
    identities = _rank_formulas(_find_identities(pairs, values), values, sample.residuals, max_count // 2)
    ranked_lists = (identities, best_pairs, best_triples)
    ranks = np.concatenate([np.arange(len(formulas)) for formulas in ranked_lists])
    formulas = _remove_redundant(np.vstack(ranked_lists)[np.argsort(ranks, kind="stable")], values)[:max_count]
    formulas[:, ::2] = columns[formulas[:, ::2]]
    return formulas.astype(np.int32)


def _evaluate_unrounded(formulas: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return shape (formulas, rows). With `evaluate_formulas`, screening would take twice as long."""
    results, columns = np.empty((len(formulas), len(values))), values.T
    with np.errstate(all="ignore"):
        for result, (first, operator, second, last_operator, third) in zip(results, formulas.tolist(), strict=True):
            OPERATORS[operator](columns[first], columns[second], out=result)
            if last_operator != NO_OPERATOR:
                OPERATORS[last_operator](result, columns[third], out=result)
    return results


def _rank_formulas(formulas: np.ndarray, values: np.ndarray, residuals: np.ndarray, count: int) -> np.ndarray:
    """Return the best `count` of `formulas` in descending order, by successive halving over the rows."""
    while len(formulas):
        prefix = values[: max(_MAX_SCREENED_CELLS // len(formulas), _MIN_SCREENED_ROWS)]
        chunks = np.array_split(formulas, -(-len(formulas) * len(prefix) // _CHUNK_CELLS))
        scores = np.concatenate([score_candidates(_evaluate_unrounded(chunk, prefix), residuals) for chunk in chunks])
        formulas = formulas[np.argsort(-scores, kind="stable")]
        if len(prefix) == len(values):
            return formulas[:count]
        formulas = formulas[: len(formulas) // _HALVING_FACTOR]
    return formulas


def _extend_pairs(pairs: np.ndarray, column_count: int) -> np.ndarray:
    triples = [
        (first, operator, second, last_operator, third)
        for first, operator, second, *_ in pairs.tolist()
        for third in range(column_count)
        for last_operator in (ADD, SUBTRACT, MULTIPLY, DIVIDE)
        if third not in (first, second)
    ]
    return np.array(triples, int).reshape(-1, 5)


def _find_identities(pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the deviations from each identity `a + b = c` or `a * b = c` that holds in many rows, but not in all.

    The rows that break an identity can be informative although no pair of its columns is, so extension misses it.
    """
    pairs = pairs[np.isin(pairs[:, 1], (ADD, MULTIPLY))]
    prefix = values[:_IDENTITY_ROW_COUNT]
    results = evaluate_formulas(pairs, prefix)
    # An operand of 0 or 1 satisfies an identity trivially.
    for operand in (prefix[:, pairs[:, 0]], prefix[:, pairs[:, 2]]):
        results[np.abs(results - operand) <= 10 * _IDENTITY_TOLERANCE * np.abs(operand)] = np.nan
    triples = []
    for third, column in enumerate(prefix.T[:, :, None]):
        fractions = (np.abs(results - column) < _IDENTITY_TOLERANCE * np.abs(column)).mean(axis=0)
        for first, operator, second, *_ in pairs[fractions >= _MIN_IDENTITY_FRACTION].tolist():
            triples.append((first, operator, second, SUBTRACT if operator == ADD else DIVIDE, third))
    return np.array(triples, int).reshape(-1, 5)


def _remove_redundant(formulas: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Remove each formula whose rank correlation with a column or an earlier formula exceeds `_MAX_CORRELATION`."""
    prefix = values[:_CORRELATION_ROW_COUNT]
    order = sort_rows(np.vstack([prefix.T, _evaluate_unrounded(formulas, prefix)]))
    ranks = np.argsort(order, axis=1) - (len(prefix) - 1) / 2  # multiples of 0.5, so their products are exact
    is_similar = np.abs(ranks @ ranks.T) > _MAX_CORRELATION * (ranks[0] @ ranks[0])
    is_kept = np.arange(len(ranks)) < values.shape[1]
    for index in range(values.shape[1], len(ranks)):
        is_kept[index] = not (is_similar[index] & is_kept).any()
    return formulas[is_kept[values.shape[1] :]]
