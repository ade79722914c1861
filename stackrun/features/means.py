"""Group statistics: the size of a row's group, its mean target, and the row's numbers minus their group means.

A training row gets these from the rows of the other splits, just as a new row gets them from rows other than itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Rows
from stackrun.features.base import Block, InputNames
from stackrun.features.group_keys import Key, KeyedTransformer, factorize_key, sum_by_level

if TYPE_CHECKING:
    from stackrun.features.tensor_rows import TensorRows
    from stackrun.features.training import TrainingSet

_DIFFERENCE_KEY_COUNT = 3
_DIFFERENCE_COLUMN_COUNT = 4


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    derive, values = training.recipe.derive, training.rows.values
    if not {"means", "counts", "differences"} & set(derive) or not training.split_indices.any():
        return
    split_count = training.split_indices.max() + 1
    for rank, scored in enumerate(training.keys.select_for_means(len(training.outputs))):
        key = scored.key
        levels, codes = factorize_key(key, values)
        groups = SplitGroups(codes, training.split_indices)
        if "counts" in derive:
            sizes, encoded = groups.compute_sums(np.ones((1, len(codes))))
            # A new row is not among the counted rows, nor is any row of a new `dataset.group`.
            encoded = sizes[codes] - 1 if training.targets.groups is None else encoded * split_count / (split_count - 1)
            yield training.build_derived_block(KeyTable(key, levels, np.log1p(sizes), ["log count"]), np.log1p(encoded))
        if "means" in derive:
            yield build_mean_block(training, key, levels, groups, scored.prior_rows)
        if "differences" in derive and rank < _DIFFERENCE_KEY_COUNT and (columns := _select_numbers(training, key)):
            cells = values[:, columns].T
            means, encoded = groups.compute_means(np.nan_to_num(cells), ~np.isnan(cells), 0)
            table = KeyTable(key, levels, means, ["less its mean"] * len(columns), columns)
            yield training.build_derived_block(table, cells.T - encoded)


def build_mean_block(
    training: TrainingSet, key: Key, levels: np.ndarray, groups: SplitGroups, prior_rows: float
) -> Block:
    """Return the cross-fitted target encoding of `key`."""
    means, encoded = groups.compute_means(training.outputs, training.weights[None], prior_rows)
    width = means.shape[1]
    names = [f"mean target {index + 1}" for index in range(width)] if width > 1 else ["mean target"]
    return training.build_derived_block(KeyTable(key, levels, means, names), encoded)


def _select_numbers(training: TrainingSet, key: Key) -> tuple[int, ...]:
    """Return the columns of the most predictive numbers that are neither ids nor part of `key`."""
    recipe, keys = training.recipe, training.keys
    id_terms = [scored.key[0] for scored in keys.singles[:_DIFFERENCE_KEY_COUNT] if not scored.key[0].step]
    excluded = {term.column_index for term in (*key, *id_terms)}
    columns = [recipe.get_index(spec.feature) for spec in recipe.time_features if not spec.replaces]
    columns += [scored.key[0].column_index for scored in keys.bins if scored.key[0].edges]
    return tuple(index for index in dict.fromkeys(columns) if index not in excluded)[:_DIFFERENCE_COLUMN_COUNT]


class SplitGroups:
    """Each method returns a table by level, whose last row is for unseen levels, and each row's out-of-split value."""

    def __init__(self, codes: np.ndarray, split_indices: np.ndarray) -> None:
        split_count = split_indices.max() + 1
        self._cell_indices = codes * split_count + split_indices
        self._shape = (codes.max() + 2, split_count)

    def compute_sums(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cell_sums = sum_by_level(self._cell_indices, values, int(np.prod(self._shape))).reshape(-1, *self._shape)
        totals = cell_sums.sum(axis=2)
        return totals.T, (totals[:, :, None] - cell_sums).reshape(len(values), -1)[:, self._cell_indices].T

    def compute_means(
        self, values: np.ndarray, weights: np.ndarray, prior_rows: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shrink the means toward zero by `prior_rows`. If that is 0, the mean of an empty level is NaN."""
        pairs = zip(self.compute_sums(values * weights), self.compute_sums(weights.astype(float)), strict=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            table, encoded = (
                np.where(sizes + prior_rows > 1e-9, sums / (sizes + prior_rows), np.nan) for sums, sizes in pairs
            )
        return table.astype(np.float32), encoded  # the tables are a large part of a shipped file


@dataclass
class KeyTable(KeyedTransformer):
    table: np.ndarray  # a row for each level, and a last row for unseen levels
    descriptions: list[str]  # of the table's columns
    subtracted_from: tuple[int, ...] = ()  # if not empty, the output is these input columns minus the table's

    def transform(self, rows: Rows) -> np.ndarray:
        statistics = self.table[self.find_indices(rows.values)]
        return rows.values[:, self.subtracted_from] - statistics if self.subtracted_from else statistics

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        prefixes = [f"{names.values[index]} " for index in self.subtracted_from] or [""] * len(self.descriptions)
        pairs = zip(prefixes, self.descriptions, strict=True)
        return [f"{prefix}{description} by {self.describe_key(names.values)}" for prefix, description in pairs]

    def to_onnx(self, rows: TensorRows) -> Any:
        from stackrun.onnx.matrices import KeyColumns, to_dense
        from stackrun.onnx.tensors import tile_row

        if not self.key:
            return tile_row(self.table[-1], rows.count_rows())
        statistics = KeyColumns(rows.keys, self.key, self.table[rows.keys.map_levels(self)].astype(float))
        return rows.values[:, self.subtracted_from] - to_dense([statistics]) if self.subtracted_from else statistics
