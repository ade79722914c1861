"""A number minus its mean in the row's level of another column, for the pairs of columns that screen best."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Index, Rows
from stackrun.features.base import Block, InputNames, Transformer
from stackrun.features.group_keys import Key, Term, factorize_key
from stackrun.features.means import KeyTable, SplitGroups

if TYPE_CHECKING:
    from stackrun.features.tensor_rows import TensorRows
    from stackrun.features.training import TrainingSet

_MAX_KEY_COUNT = 12
_MAX_NUMBER_COUNT = 12
_MIN_ROWS_PER_LEVEL = 5
_MAX_LEVEL_COUNT = 5000
# The fraction of a number's variance that its difference keeps. Outside this, that is constant or equals the number.
_UNEXPLAINED_RANGE = (1e-6, 0.97)


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    if "aggregates" not in training.recipe.derive or not training.split_indices.any():
        return
    values, tables, parts = training.rows.values, [], []
    for key, columns in _select_aggregates(training).items():
        levels, codes = factorize_key(key, values)
        if len(levels) <= _MAX_LEVEL_COUNT:
            cells = values[:, columns].T
            means, encoded = _compute_means(training, cells, codes)
            tables.append(KeyTable(key, levels, means, ["less its mean"] * len(columns), tuple(columns)))
            parts.append(cells.T - encoded)
    if tables:
        yield training.build_derived_block(GroupDifferences(tables), np.hstack(parts))


def _select_aggregates(training: TrainingSet) -> dict[Key, list[int]]:
    """Return the columns of the numbers to aggregate by each key."""
    from stackrun.features.screening import score_candidates

    sample = training.residual_sample
    numbers = sample.numbers[:_MAX_NUMBER_COUNT]
    if not numbers:
        return {}
    cells = np.array([sample.cells[index] for index in numbers])
    all_codes = ((index, sample.factorize_term(Term(index))) for index in sample.importances)
    key_codes = (pair for pair in all_codes if 1 <= pair[1].max() < cells.shape[1] / _MIN_ROWS_PER_LEVEL)
    scores = {}
    for key_index, codes in islice(key_codes, _MAX_KEY_COUNT):
        differences = cells.T - _compute_means(training, cells, codes, sample.row_indices)[1]
        unexplained = np.ma.masked_invalid(differences).var(axis=0) / np.ma.masked_invalid(cells).var(axis=1)
        is_informative = ((unexplained > _UNEXPLAINED_RANGE[0]) & (unexplained < _UNEXPLAINED_RANGE[1])).filled(False)
        for number, score in compress(
            zip(numbers, score_candidates(differences.T, sample.residuals), strict=True), is_informative
        ):
            scores[key_index, number] = score
    best_pairs = sorted(scores, key=lambda pair: -scores[pair])[: training.recipe.count_aggregates(len(training.rows))]
    selected: dict[Key, list[int]] = {}
    for key_index, number in best_pairs:
        selected.setdefault((Term(key_index),), []).append(number)
    return selected


def _compute_means(
    training: TrainingSet, cells: np.ndarray, codes: np.ndarray, row_indices: Index = slice(None)
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted means of `cells`, of shape (numbers, rows): by level, and cross-fitted for each row."""
    groups = SplitGroups(codes, training.split_indices[row_indices])
    return groups.compute_means(np.nan_to_num(cells), ~np.isnan(cells) * training.weights[row_indices], 0)


@dataclass
class GroupDifferences(Transformer):
    """The outputs of `tables`. In ONNX, they share one lookup and one subtraction."""

    tables: list[KeyTable]

    def transform(self, rows: Rows) -> np.ndarray:
        return np.hstack([table.transform(rows) for table in self.tables])

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        return [name for table in self.tables for name in table.get_feature_names_out(names)]

    def to_onnx(self, rows: TensorRows) -> Any:
        from stackrun.onnx.matrices import to_dense

        means = to_dense([replace(table, subtracted_from=()).to_onnx(rows) for table in self.tables])
        return rows.values[:, [index for table in self.tables for index in table.subtracted_from]] - means
