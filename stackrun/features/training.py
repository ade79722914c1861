"""The training rows of one fit, and the operations on them that several feature kinds share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.feature_selection import SelectKBest, f_classif, f_regression

from stackrun.core.folds import Split, assign_time_blocks, make_inner_splits
from stackrun.core.task import Rows, Targets
from stackrun.features.base import Block, Standardized, Transformer
from stackrun.features.key_selection import RankedKeys, rank_keys
from stackrun.features.quantiles import Quantiles
from stackrun.features.recipe import MAX_OUTPUT_COUNT, Recipe
from stackrun.features.reduction import reduce_transformer
from stackrun.features.screening import ResidualSample, fit_residual_sample
from stackrun.features.steps import Chain
from stackrun.model.fit import Encoder

_SCALERS = {"standard": "StandardScaler", "robust": "RobustScaler", "minmax": "MinMaxScaler"}
_TIME_BLOCKS_PER_SPLIT = 12
_DRIFT_BLOCK_COUNT = 20
_GROUP_SPLIT_COUNT = 10


@dataclass(frozen=True)
class TrainingSet:
    recipe: Recipe
    rows: Rows  # exactly `recipe.features`, so `recipe.get_index` gives a feature's column
    targets: Targets

    def fit_block(self, columns: list[int], *steps: Any) -> Block:
        """Fit `steps` on `columns`, as `fit_steps` does. With no step, the columns pass through."""
        transformers, encoded = self.fit_steps(Encoder.select_columns(self.rows, columns), steps)
        return Block(columns, Chain(transformers) if transformers else None, encoded)

    def fit_steps(self, matrix: np.ndarray, steps: Sequence[Any]) -> tuple[list[Transformer], np.ndarray]:
        """Fit each of `steps` on the output of the one before. Return the transformers and the last output.

        A step is a scikit-learn transformer that has a reduction, or a function from a matrix to a `Transformer`.
        """
        transformers = []
        for step in steps:
            transformer = step(matrix) if callable(step) else reduce_transformer(step.fit(matrix, self.targets.values))
            assert transformer
            if isinstance(transformer, Quantiles) and transformer.is_normal:
                transformer = transformer.approximate()
            transformers.append(transformer)
            matrix = transformer.transform(matrix)
        return transformers, matrix

    def build_derived_block(self, transformer: Transformer, encoded: np.ndarray | None = None) -> Block:
        """Return a block for a `transformer` of `Rows`, standardized unless the model accepts raw numbers and NaN.

        `encoded` replaces its output for the training rows. One that uses the target must pass cross-fitted values.
        """
        encoded = transformer.transform(self.rows) if encoded is None else encoded
        if self.recipe.allows_nan:
            return Block(None, transformer, encoded)
        finite = np.ma.masked_invalid(encoded)
        if self.recipe.scaler == "minmax":  # chosen for models that reject negative numbers
            center, scale = finite.min(axis=0).filled(0), finite.ptp(axis=0).filled(1)
        else:
            center, scale = finite.mean(axis=0).filled(0), finite.std(axis=0).filled(1)
        standardized = Standardized(transformer, center, np.where(scale > 1e-12, scale, 1))
        return Block(None, standardized, standardized.standardize(encoded))

    def make_splits(self, count: int) -> list[Split]:
        """Return splits for cross-fitting that never divide a group or a time. Empty if there is only one of those."""
        targets = self.targets
        if targets.times is not None and targets.groups is None:
            # Short blocks, assigned round-robin. A value that differs between long blocks would reveal the season.
            targets = replace(targets, groups=assign_time_blocks(targets.times, _TIME_BLOCKS_PER_SPLIT * count) % count)
        return make_inner_splits(targets, count, self.recipe.seed)

    @cached_property
    def split_indices(self) -> np.ndarray:
        """Each row's split for cross-fitting group statistics. All are 0 if the rows cannot be split."""
        indices = np.zeros(len(self.rows), int)
        for index, (_, valid) in enumerate(self.make_splits(_GROUP_SPLIT_COUNT)):
            indices[valid] = index
        return indices

    def create_scalers(self) -> list[Any]:
        """Return the recipe's scaler as a list of zero or one pipeline steps."""
        name = self.recipe.effective_scaler
        if name == "quantile":
            return [self.create_quantile_transformer("normal")]
        return [] if name == "none" else [getattr(preprocessing, _SCALERS[name])()]

    def create_quantile_transformer(self, distribution: str) -> Any:
        return preprocessing.QuantileTransformer(
            n_quantiles=min(len(self.rows), 200), output_distribution=distribution, random_state=self.recipe.seed
        )

    def create_selector(self, column_count: int) -> SelectKBest:
        return SelectKBest(f_classif if self.targets.classes else f_regression, k=column_count)

    @cached_property
    def outputs(self) -> np.ndarray:
        """Shape (outputs, rows): the centered target, or a centered indicator for each of the most frequent classes."""
        values = self.targets.values
        outputs = values[None]
        if len(self.targets.classes) > 2:
            frequent_classes = np.argsort(-np.bincount(values), kind="stable")[:MAX_OUTPUT_COUNT]
            outputs = values == frequent_classes[:, None]
        outputs = self.remove_drift(outputs.astype(float))
        return outputs - np.average(outputs, axis=1, weights=self.weights, keepdims=True)

    def remove_drift(self, outputs: np.ndarray) -> np.ndarray:
        """With `dataset.time`, subtract the mean of each time block from `outputs`, of shape (outputs, rows).

        The remainder is how a level differs from the others at the same time, which is what generalizes to the future.
        """
        if self.targets.times is None:
            return outputs
        blocks = assign_time_blocks(self.targets.times, _DRIFT_BLOCK_COUNT)
        weights = self.targets.row_weights
        weight_sums = np.maximum(np.bincount(blocks, weights), 1e-300)
        return np.array([output - (np.bincount(blocks, weights * output) / weight_sums)[blocks] for output in outputs])

    @cached_property
    def weights(self) -> np.ndarray:
        weights = self.targets.row_weights
        return weights / weights[weights > 0].mean() if weights.any() else np.ones(len(weights))

    @cached_property
    def keys(self) -> RankedKeys:
        return rank_keys(self.recipe, self.rows, self.outputs, self.weights)

    @cached_property
    def residual_sample(self) -> ResidualSample:
        return fit_residual_sample(self)
