"""Categories that the model cannot take natively: one-hot encoded, or target-encoded if their cardinality is high."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.features.base import Block, Transformer
from stackrun.features.group_keys import Term, find_level_indices, to_levels
from stackrun.features.steps import Chain

if TYPE_CHECKING:
    from stackrun.core.folds import Split
    from stackrun.features.training import TrainingSet


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    from sklearn.preprocessing import OneHotEncoder

    recipe = training.recipe
    one_hot = recipe.get_one_hot_categories(len(training.rows))
    if one_hot:
        yield training.fit_block(sorted(map(recipe.get_index, one_hot)), OneHotEncoder(handle_unknown="ignore"))
    handled = {*one_hot, *recipe.get_native_categories()}
    columns = [recipe.get_index(feature) for feature in recipe.get_features("category") if feature not in handled]
    if columns and "means" in recipe.derive and training.make_splits(2):  # `means` already encodes most of them
        encoded_keys = {scored.key for scored in training.keys.select_for_means(len(training.outputs))}
        columns = [index for index in columns if (Term(index),) not in encoded_keys]
    if not columns or recipe.style == "sparse":
        return
    if splits := training.make_splits(5):
        lookup, encoded = fit_target_encoding(training, columns, splits)
        scalers, encoded = training.fit_steps(encoded, training.create_scalers())
        yield Block(columns, Chain([lookup, *scalers]), encoded)
    else:  # with one group or one time, nothing can be cross-fitted
        yield training.fit_block(columns, OneHotEncoder(handle_unknown="ignore", max_categories=10))


@dataclass
class Lookup(Transformer):
    """Replaces each cell by a row of its column's table. The last row of a table is for unseen levels."""

    description: str
    levels: list[np.ndarray]
    tables: list[np.ndarray]

    def transform(self, cells: np.ndarray) -> np.ndarray:
        columns = zip(to_levels(cells.T), self.levels, self.tables, strict=True)
        return np.hstack([table[find_level_indices(levels, column)] for column, levels, table in columns])

    def get_feature_names_out(self, names: Sequence[str]) -> list[str]:
        return [
            f"{self.description} by {name}" + (f" ({index + 1})" if table.shape[1] > 1 else "")
            for name, table in zip(names, self.tables, strict=True)
            for index in range(table.shape[1])
        ]

    def to_onnx(self, cells: Any) -> Any:
        from stackrun.onnx.tensors import look_up, take

        cells = to_levels(cells)
        columns = enumerate(zip(self.levels, self.tables, strict=True))
        parts = [take(table, look_up(cells[:, index], levels)) for index, (levels, table) in columns]
        return np.hstack(parts).astype(float)


def fit_target_encoding(
    training: TrainingSet, columns: list[int], splits: Sequence[Split]
) -> tuple[Lookup, np.ndarray]:
    """Return the encoding for new rows, and the training rows, each encoded without the rows of its split.

    This is scikit-learn's TargetEncoder with `smooth="auto"`, which accepts no row weights.
    """
    targets, cells = training.targets, training.rows.values[:, columns]
    classes = np.unique(targets.values) if targets.classes else np.empty(0)
    outputs = targets.values == classes[:, None] if len(classes) > 2 else targets.values[None]
    outputs = training.remove_drift(outputs.astype(float))
    weights = targets.row_weights
    lookup = Lookup("mean target", [], [])
    encoded = np.empty((len(cells), len(columns), len(outputs)))
    for index, column in enumerate(cells.T):
        levels, codes = np.unique(to_levels(column), return_inverse=True)
        for train, valid in splits:
            table = _compute_shrunk_means(codes[train], len(levels), outputs[:, train], weights[train])
            encoded[valid, index] = table[codes[valid]]
        lookup.levels.append(levels)
        lookup.tables.append(_compute_shrunk_means(codes, len(levels), outputs, weights))
    return lookup, encoded.reshape(len(cells), -1)


def _compute_shrunk_means(codes: np.ndarray, level_count: int, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a table of shape (level_count + 1, outputs), whose last row is for unseen levels."""

    def sum_levels(values: np.ndarray) -> np.ndarray:
        return np.bincount(codes, values, level_count + 1)

    weights = weights / weights.max() if weights.any() else np.ones(len(weights))
    weight_sums = sum_levels(weights)
    columns = []
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = weight_sums**2 / sum_levels(weights**2)  # Kish's effective sample size
        for output in outputs:
            overall_mean = np.average(output, weights=weights)
            variance = np.average((output - overall_mean) ** 2, weights=weights)
            means = sum_levels(weights * output) / weight_sums
            level_variances = sum_levels(weights * (output - means[codes]) ** 2) / weight_sums
            factors = variance * sizes / (variance * sizes + level_variances)
            columns.append(np.where(np.isnan(factors), overall_mean, factors * means + (1 - factors) * overall_mean))
    return np.column_stack(columns)
