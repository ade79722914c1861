"""`Rows` as ONNX tensors, which is the input of `Transformer.to_onnx`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from stackrun.core.hashing import update_hashes
from stackrun.core.task import FeatureId, find_feature_indices
from stackrun.features.base import iter_transformers
from stackrun.features.group_keys import Key, KeyedTransformer, Term, find_level_indices
from stackrun.model.fit import Encoder
from stackrun.onnx.tensors import count_rows, fill_nan, hstack, look_up, where
from stackrun.onnx.trees import count_edges_below


@dataclass(frozen=True)
class LazyMatrix:
    """Supports `[:, index]` and `[:, indices]`. A column becomes an input of the graph only if it is read."""

    get_columns: Callable[[Any], Any]  # of an int or a list

    def __getitem__(self, index: tuple[slice, Any]) -> Any:
        return self.get_columns(np.asarray(index[1]).tolist())


@dataclass(frozen=True)
class TensorRows:
    values: Any  # a `Tensor` or a `LazyMatrix`
    texts: Any
    feature_indices: Mapping[FeatureId, int]
    count_rows: Callable[[], Any]
    max_level_count: int  # of any category
    encoders: Sequence[Encoder] = field(default=(), kw_only=True)  # those that transform these rows, and share `keys`

    @cached_property
    def keys(self) -> KeyIndex:
        return KeyIndex(self.values, (transformer for encoder in self.encoders for _, transformer in encoder.blocks))

    def select(self, feature_ids: Sequence[FeatureId] | None) -> Self:
        """As `Rows.select`."""
        if feature_ids is None:
            return self
        value_indices, text_indices = find_feature_indices(self.feature_indices, feature_ids)
        values = LazyMatrix(lambda columns: self.values[:, np.take(value_indices, columns)])
        texts = LazyMatrix(lambda columns: self.texts[:, np.take(text_indices, columns)])
        return replace(self, values=values, texts=texts, feature_indices={})

    def prepend_values(self, matrix: Any) -> Self:
        """Return these rows with the columns of the tensor `matrix` before their values."""

        def get_columns(columns: Any) -> Any:
            indices = np.array(columns)
            is_shifted = indices >= matrix.width
            parts = [matrix, self.values[:, indices[is_shifted] - matrix.width]] if is_shifted.any() else [matrix]
            indices[is_shifted] = matrix.width + np.arange(is_shifted.sum())
            return hstack(parts)[:, indices]

        return replace(self, values=LazyMatrix(get_columns), feature_indices={}, count_rows=lambda: count_rows(matrix))


class KeyIndex:
    """Each row's level of each group key, computed once for all fold models.

    A key's indices count the levels that any of the `transformers` has, and one more index for all other levels.
    """

    def __init__(self, values: Any, transformers: Iterable[Any]) -> None:
        self._values = values
        levels: dict[Key, list[np.ndarray]] = {}
        for transformer in iter_transformers(list(transformers)):
            if isinstance(transformer, KeyedTransformer):
                levels.setdefault(transformer.key, []).append(transformer.levels)
        longest_first = sorted(filter(None, levels), key=len, reverse=True)
        self._levels = {key: np.unique(np.concatenate(levels[key])) for key in longest_first}

    def map_levels(self, transformer: KeyedTransformer) -> np.ndarray:
        """Return, for each index of the key of `transformer`, the index in `transformer.levels`, or -1."""
        return np.r_[find_level_indices(transformer.levels, self._levels[transformer.key]), -1]

    def get_indices(self, keys: Sequence[Any]) -> Any:
        """Return a tensor of shape (rows, keys)."""
        columns = {key: column for column, key in enumerate(self._levels)}
        return self._indices[:, [columns[key] for key in keys]]

    @cached_property
    def _indices(self) -> Any:
        """All keys share each operator, because for one row an operator costs far more than a column."""
        keys = list(self._levels)
        terms = sorted(dict.fromkeys(term for key in keys for term in key), key=lambda term: not term.edges)
        bits = compute_float_bits(self._compute_levels(terms))
        hashes: Any = None
        for depth in range(len(keys[0])):
            columns = [terms.index(key[depth]) for key in keys if len(key) > depth]
            updated = update_hashes(0 if hashes is None else hashes[:, : len(columns)], bits[:, columns])
            hashes = updated if len(columns) == len(keys) else hstack([updated, hashes[:, len(columns) :]])
        salts = np.arange(len(keys), dtype=np.uint64)
        sizes = [len(self._levels[key]) for key in keys]
        levels = np.concatenate([self._levels[key] + salt for key, salt in zip(keys, salts, strict=True)])
        indices = np.concatenate([np.arange(size) for size in sizes])
        return np.minimum(look_up((hashes + salts).astype(np.int64), levels.view(np.int64), indices, max(sizes)), sizes)

    def _compute_levels(self, terms: list[Term]) -> Any:
        """The ONNX form of `Term.compute_levels`, except that NaN stays NaN. The `terms` with edges must be first."""
        values = self._values[:, [term.column_index for term in terms]]
        edges = [np.array(term.edges) for term in terms if term.edges]
        if edges:
            binned = values[:, : len(edges)]
            bins = count_edges_below(binned, edges) + 0 * binned
            values = hstack([bins, values[:, len(edges) :]]) if len(terms) > len(edges) else bins
        steps, periods = np.array([[term.step, term.period] for term in terms]).T
        if steps.any():
            values = where(steps > 0, np.floor(values / np.where(steps, steps, 1) + 1e-6), values)
        return where(periods > 0, values % np.where(periods, periods, 1), values) if periods.any() else values


def compute_float_bits(values: Any) -> Any:
    """Return the 64 bits of each float64, with NaN as infinity. ONNX has no operator that reinterprets bits."""
    magnitudes = fill_nan(np.abs(values), 0)
    exponents = np.floor(np.log(magnitudes) / np.log(2) - 0.5).clip(-1022, 1022)  # exact, or too small by one
    exponents = exponents + (magnitudes >= 2 * 2.0**exponents).astype(float)
    bits = (exponents + 1022).astype(np.int64) * 2**52 + (magnitudes / 2.0**exponents * 2.0**52).astype(np.int64)
    bits = where(values < 0, bits + np.iinfo(np.int64).min, bits)
    return where(np.isnan(values), np.array(np.inf).view(np.int64), bits).astype(np.uint64)
