"""All levels and n-grams as one sparse matrix: the input of a linear model, or a ridge score for other models."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Rows
from stackrun.features.base import Block, InputNames, Transformer
from stackrun.features.group_keys import KeyedTransformer, factorize_key
from stackrun.features.ngrams import Ngrams, Unit, hash_ngrams

if TYPE_CHECKING:
    from scipy import sparse

    from stackrun.core.folds import Split
    from stackrun.features.tensor_rows import TensorRows
    from stackrun.features.training import TrainingSet

_SPLIT_COUNT = 5
_MAX_ITERATIONS = 20
_MAX_CROSS_COUNT = 20
_MAX_NGRAM_COUNT = 60_000
# By `Feature.part` of a text: its n-gram units, and the norm of a row's vector of each. The ridge penalty is 1.
_UNIT_NORMS: dict[str, dict[Unit, float]] = {
    "": {"words": 0.6, "characters": 0.6},
    "words": {"words": 0.2, "characters": 0.2},
    "items": {"items": 0.2},
}


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    from scipy import sparse

    is_sparse_model = training.recipe.style == "sparse"
    if not (is_sparse_model or "linear" in training.recipe.derive):
        return
    # Effects on the log-odds scale are several times those on the probability scale.
    factor = 3.0 if is_sparse_model and training.targets.classes else 1.0
    blocks = [*_fit_levels(training, factor), *_fit_ngrams(training, factor)]
    blocks = [block for block in blocks if block.encoded.shape[1]]
    if is_sparse_model:
        yield from blocks
    elif blocks and (splits := training.make_splits(_SPLIT_COUNT)):
        transformers: list[Any] = [block.transformer for block in blocks]
        matrix = sparse.hstack([block.encoded for block in blocks], format="csr")
        blocks.clear()
        coefficients, scores = cross_fit_ridge(matrix, training.outputs.T, training.weights, splits)
        yield training.build_derived_block(LinearScore(transformers, coefficients), scores)


def _fit_levels(training: TrainingSet, factor: float) -> Iterator[Block]:
    keys = training.keys
    for scored in (*keys.singles, *keys.bins, *keys.crosses[:_MAX_CROSS_COUNT]):
        levels, codes = factorize_key(scored.key, training.rows.values)
        # A random effect: under a penalty of 1, this scale shrinks a level's effect toward zero by `prior_rows`.
        one_hot = KeyOneHot(scored.key, levels, factor * scored.prior_rows**-0.5)
        yield Block(None, one_hot, one_hot.encode_indices(codes))


def _fit_ngrams(training: TrainingSet, factor: float) -> Iterator[Block]:
    for feature in training.recipe.get_source_features("text"):
        index = training.recipe.get_index(feature)
        for unit, norm in _UNIT_NORMS[feature.part].items():
            hashed = hash_ngrams(training.rows.texts[:, index], unit)
            row_counts = np.bincount(hashed.indices, minlength=1)
            buckets = np.flatnonzero(row_counts > 1)
            buckets = buckets[np.argsort(-row_counts[buckets], kind="stable")[:_MAX_NGRAM_COUNT]]
            buckets = np.sort(buckets).astype(np.int32)
            idf = (np.log(len(training.rows) / row_counts[buckets]) + 1).astype(np.float32)
            ngrams = Ngrams(index, unit, buckets, idf, factor * norm)
            yield Block(None, ngrams, ngrams.apply_weights(hashed))


def cross_fit_ridge(
    matrix: sparse.csr_matrix, outputs: np.ndarray, weights: np.ndarray, splits: list[Split]
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a ridge model on each split. Return their mean coefficients, and the out-of-fold scores.

    `outputs` has shape (rows, outputs). All splits and outputs are one linear system, so they share each pass over
    `matrix`.
    """
    from scipy.sparse.linalg import LinearOperator, cg

    split_weights = np.zeros((len(outputs), len(splits), 1), np.float32)
    for index, (train, _) in enumerate(splits):
        split_weights[train, index, 0] = weights[train]
    shape = matrix.shape[1], len(splits) * outputs.shape[1]
    output_scale = float(np.abs(outputs).max()) or 1.0

    def apply_transpose(row_values: np.ndarray) -> np.ndarray:
        return (matrix.T @ (split_weights * row_values).reshape(len(outputs), -1)).ravel()

    def compute_scores(coefficients: np.ndarray) -> np.ndarray:
        return (matrix @ coefficients.reshape(shape)).reshape(len(outputs), len(splits), -1)

    system_shape = (shape[0] * shape[1],) * 2
    diagonal = np.repeat(matrix.power(2).T @ split_weights[:, :, 0] + 1, outputs.shape[1], axis=1).ravel()
    solution, _ = cg(
        LinearOperator(system_shape, lambda vector: apply_transpose(compute_scores(vector)) + vector, dtype=np.float32),
        apply_transpose((outputs / output_scale).astype(np.float32)[:, None]),
        M=LinearOperator(system_shape, lambda vector: vector / diagonal, dtype=np.float32),
        rtol=1e-4,
        maxiter=_MAX_ITERATIONS,
    )
    split_scores = compute_scores(solution)
    out_of_fold = np.empty(outputs.shape)
    for index, (_, valid) in enumerate(splits):
        out_of_fold[valid] = split_scores[valid, index]
    return solution.reshape(shape[0], len(splits), -1).mean(axis=1), out_of_fold


@dataclass
class KeyOneHot(KeyedTransformer):
    scale: float  # the nonzero value. A larger one lets a penalized model give the levels larger effects.

    def transform(self, rows: Rows) -> sparse.csr_matrix:
        return self.encode_indices(self.find_indices(rows.values))

    def multiply(self, rows: Rows, coefficients: np.ndarray) -> np.ndarray:
        """Return `transform(rows) @ coefficients` by a lookup, which needs no sparse matrix."""
        indices = self.find_indices(rows.values)
        return coefficients[indices] * np.where(indices >= 0, float(np.float32(self.scale)), 0)[:, None]

    @property
    def width(self) -> int:
        return len(self.levels)

    def encode_indices(self, indices: np.ndarray) -> sparse.csr_matrix:
        from scipy import sparse

        is_seen = indices >= 0
        data = np.full(is_seen.sum(), self.scale, np.float32)
        row_starts = np.r_[0, np.cumsum(is_seen)]
        return sparse.csr_matrix((data, indices[is_seen], row_starts), (len(indices), len(self.levels)))

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        description = self.describe_key(names.values)
        return [f"{description}: level {index + 1}" for index in range(len(self.levels))]

    def to_onnx(self, rows: TensorRows) -> Any:
        from stackrun.onnx.matrices import OneHot

        return OneHot(rows.keys, self.key, rows.keys.map_levels(self), float(np.float32(self.scale)), len(self.levels))


@dataclass
class LinearScore(Transformer):
    parts: list[KeyOneHot | Ngrams]
    coefficients: np.ndarray  # shape (columns of all `parts`, outputs)

    def transform(self, rows: Rows) -> np.ndarray:
        tables = np.split(self.coefficients, np.cumsum([part.width for part in self.parts])[:-1])
        scores = np.zeros((len(rows), self.coefficients.shape[1]))
        for part, table in zip(self.parts, tables, strict=True):
            scores += part.multiply(rows, table)
        return scores

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        terms = [term for part in self.parts if isinstance(part, KeyOneHot) for term in part.key]
        sources = [names.texts[part.column_index] for part in self.parts if isinstance(part, Ngrams)]
        sources += [names.values[term.column_index] for term in terms]
        description = ", ".join(dict.fromkeys(sources))
        return [f"linear score {index + 1} of {description}" for index in range(self.coefficients.shape[1])]

    def to_onnx(self, rows: TensorRows) -> Any:
        from stackrun.onnx.matrices import multiply_blocks

        return multiply_blocks([part.to_onnx(rows) for part in self.parts], self.coefficients)
