"""Estimate from a row's features how large its regression error will be.

A row's difficulty is a factor on the size of its error: the product of a few lookups, each by one column's bin. It is
fitted with the run, from the out-of-fold errors of the best result, because a run stores no rows.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from stackrun import runs
from stackrun.core.task import Feature, Rows, Task

DIFFICULTY_FILE = "difficulty.json"
DIFFICULTY_COLUMN = "difficulty"  # in the tables of stored predictions
_CROSS_FITTING_PARTS = 4
_SAMPLE_CELL_COUNT = 500_000
_SAMPLE_SIZE_RANGE = (1000, 20_000)
_BIN_COUNT = 8
_MAX_LEVELS = 255
_MAX_TERMS = 12
_MAX_CANDIDATES = 20
_PRIOR_ROWS = 25  # each bin's factor is shrunk towards 1, as if by this many rows with an average error


def assign_cross_fitting_parts(split_indices: np.ndarray, repeats: int) -> np.ndarray:
    """Return each position's part. Parts are whole folds of the first repeat, so no row, group or time is split."""
    _, fold_indices = np.unique(split_indices[: len(split_indices) // repeats], return_inverse=True)
    units = fold_indices if fold_indices.any() else np.arange(len(fold_indices))
    return np.tile(units % _CROSS_FITTING_PARTS, repeats)


def _assign_bins(edges: Sequence[float] | np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return each cell's bin index. The last bin is for missing values."""
    return np.where(np.isnan(cells), len(edges) + 1, np.searchsorted(edges, cells))


@dataclass(frozen=True)
class DifficultyModel:
    terms: list[tuple[int, list[float], list[float]]]  # a column index in Rows.values, its bin edges and factors

    def predict(self, rows: Rows, row_indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        product = np.ones(len(rows))[row_indices]
        for column_index, edges, factors in self.terms:
            product *= np.take(factors, _assign_bins(edges, rows.values[row_indices, column_index]))
        return product

    def save(self, run_directory: Path) -> None:
        runs.write_text(run_directory / DIFFICULTY_FILE, json.dumps(self.terms))

    @classmethod
    def load(cls, run_directory: Path) -> Self:
        with runs.wrap_load_errors(run_directory, DIFFICULTY_FILE) as path:
            return cls([(int(index), edges, factors) for index, edges, factors in json.loads(path.read_bytes())])


def fit_difficulty(
    task: Task, rows: np.ndarray, predicted: np.ndarray, parts: np.ndarray, seed: int
) -> tuple[DifficultyModel, np.ndarray]:
    """Return the model, and the cross-fitted difficulty of each position.

    `rows`, `predicted` and `parts` have the row index, the prediction and the cross-fitting part of each position.
    """
    features = [feature for feature in task.features if feature.kind != "text" and not feature.is_optional]
    features = [feature for feature in features if feature.levels <= _MAX_LEVELS]
    sample_size = int(np.clip(_SAMPLE_CELL_COUNT // max(len(features), 1), *_SAMPLE_SIZE_RANGE))
    _, first_positions = np.unique(rows, return_index=True)  # repeats of a row are not independent evidence
    weights = task.targets.row_weights[rows]
    eligible = first_positions[weights[first_positions] > 0]
    sample = np.random.default_rng(seed).permutation(eligible)[:sample_size]
    sample_rows = rows[sample]
    errors = task.targets.values[sample_rows] - predicted[sample]
    magnitudes = np.abs(errors)
    columns = [predicted[sample], *(task.rows.get_cells(feature)[sample_rows] for feature in features)]
    edges = [_compute_edges(cells, feature) for cells, feature in zip(columns, [None, *features], strict=True)]
    bins = np.array([_assign_bins(*pair) for pair in zip(edges, columns, strict=True)])
    bin_counts = [len(column_edges) + 2 for column_edges in edges]

    def fit(selection: np.ndarray | slice) -> DifficultyModel:
        terms = []
        for index, factors in _fit_factors(bins[:, selection], bin_counts, magnitudes[selection]):
            if index:  # column 0 is the prediction, whose term each result's ResidualModel fits separately
                terms.append((task.rows.get_index(features[index - 1]), edges[index].tolist(), factors.tolist()))
        return DifficultyModel(terms)

    out_of_fold = np.ones(len(rows))
    for part in np.unique(parts):
        out_of_fold[parts == part] = fit(parts[sample] != part).predict(task.rows, rows[parts == part])
    return fit(slice(None)), out_of_fold


def _compute_edges(cells: np.ndarray, feature: Feature | None) -> np.ndarray:
    if feature and feature.levels:
        return np.arange(feature.levels - 1) + 0.5
    ordered = np.sort(cells[np.isfinite(cells)])
    return np.unique(ordered[np.arange(1, _BIN_COUNT) * len(ordered) // _BIN_COUNT]) if len(ordered) else ordered


def _fit_factors(bins: np.ndarray, bin_counts: list[int], magnitudes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Forward selection: add the column that best explains the error `magnitudes`, while it exceeds chance.

    `bins` has shape (columns, rows). Column 0 is added first, so that the others explain only the remainder.
    """
    terms: dict[int, np.ndarray] = {}
    if len(magnitudes) < 2 * _PRIOR_ROWS or not magnitudes.any():
        return []
    candidates, min_evidence = [0], np.log(len(bins)) + 2
    for step in range(_MAX_TERMS + 1):
        magnitudes = magnitudes / magnitudes.mean()
        ratios = magnitudes.clip(max=8)  # so that one outlier cannot create a term
        ratios /= ratios.mean()
        variance = ratios.var() + 1e-9
        trials = {column: _evaluate_term(bins[column], bin_counts[column], ratios, variance) for column in candidates}
        ranked = sorted(trials, key=lambda column: -trials[column][0])
        evidence, factors = trials[best := ranked[0]]
        if step and evidence < min_evidence:
            break
        terms[best], magnitudes = terms.get(best, 1) * factors, magnitudes / factors[bins[best]]
        candidates = ranked[:_MAX_CANDIDATES] if step else list(range(len(bins)))
    return list(terms.items())


def _evaluate_term(bins: np.ndarray, bin_count: int, ratios: np.ndarray, variance: float) -> tuple[float, np.ndarray]:
    """Return the log Bayes factor of a column's term against no term, and the term's factors."""
    counts, excess = np.bincount(bins, minlength=bin_count), np.bincount(bins, ratios - 1, bin_count)
    shifts = excess / (counts + _PRIOR_ROWS)
    return float((shifts * excess / variance - np.log1p(counts / _PRIOR_ROWS)).sum() / 2), 1 + shifts
