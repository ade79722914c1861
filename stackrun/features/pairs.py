"""Ratios, sums and differences of the most predictive numbers that have many distinct values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Self

import numpy as np

from stackrun.features.base import Block, Transformer

if TYPE_CHECKING:
    from stackrun.features.training import TrainingSet


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    from sklearn.impute import SimpleImputer

    from stackrun.features.recipe import MAX_PAIRED_NUMBERS

    recipe = training.recipe
    if not recipe.pairs:
        return
    stride = -(-len(training.rows) // 20_000)
    sample = training.rows.values[::stride]
    features = [feature for feature in recipe.get_features("number") if feature not in recipe.constrained]
    columns = [index for index in map(recipe.get_index, features) if len(np.unique(sample[:, index])) > 10]
    if len(columns) > MAX_PAIRED_NUMBERS:
        imputed = SimpleImputer(keep_empty_features=True).fit_transform(sample[:, columns])
        selector = training.create_selector(MAX_PAIRED_NUMBERS).fit(imputed, training.targets.values[::stride])
        columns = [columns[index] for index in selector.get_support(indices=True)]
    if len(columns) > 1:
        imputers = [] if recipe.allows_nan else [SimpleImputer(keep_empty_features=True)]
        yield training.fit_block(columns, *imputers, Pairs.from_numbers, *training.create_scalers())


@dataclass
class Pairs(Transformer):
    """Oblique splits for trees: the ratio of two non-negative columns, and the sum and difference of any other two."""

    is_amount: np.ndarray  # for each column, whether it had no negative value
    spread: np.ndarray
    angle_dtype: str = "float64"  # in float32, 1/3 equals 3/9, and no tree splits between their last digits

    @classmethod
    def from_numbers(cls, numbers: np.ndarray) -> Self:
        return cls((numbers < 0).sum(axis=0) == 0, np.nan_to_num(np.nanstd(numbers, axis=0)) + 1e-12, "float32")

    def transform(self, numbers: np.ndarray) -> np.ndarray:
        scaled = np.asfortranarray(numbers / self.spread, like=numbers)
        first, second = np.triu_indices(numbers.shape[1], 1)
        is_ratio = self.is_amount[first] & self.is_amount[second]
        ratios = np.arctan2(scaled[:, first[is_ratio]], scaled[:, second[is_ratio]])  # unlike a quotient, safe at zero
        left, right = scaled[:, first[~is_ratio]], scaled[:, second[~is_ratio]]
        return np.hstack([ratios.astype(self.angle_dtype).astype(float), left + right, left - right])

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [
            f"{names[first]} {operator} {names[second]}"
            for operator in "/+-"
            for first, second in combinations(range(len(names)), 2)
            if (operator == "/") == self.is_amount[[first, second]].all()
        ]
