"""Texts as hashed n-grams, for the kinds `linear` and `lists`.

All steps are vectorized over one array of code points. That is about ten times faster than scikit-learn's vectorizers,
which loop in Python, and each fold must encode its texts again.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stackrun.core.hashing import hash_characters, mix_bits
from stackrun.core.task import ITEM_PADDING, ITEM_SEPARATORS, Rows
from stackrun.features.base import InputNames, Transformer
from stackrun.features.characters import evaluate_predicates, is_word_character, to_code_points, to_tensor_characters

if TYPE_CHECKING:
    from scipy import sparse

    from stackrun.features.tensor_rows import TensorRows
    from stackrun.onnx.characters import Characters

Unit = Literal["characters", "words", "items"]
Grams = list[tuple[Any, Any]]  # pairs of vectors: the row of each n-gram, and its hash
_BUCKET_COUNT = 2**20
_MAX_TEXT_LENGTH = 2000  # later characters give no n-grams
_BATCH_CHARACTER_COUNT = 1_000_000
_FIRST_WIDE_POINT = 0x2E80  # from this code point on, a character is about a syllable or a word
_HASH_BASE = np.uint64(1_114_129)  # a prime above every code point
_MIN_NORM = 1e-9


@dataclass
class Ngrams(Transformer):
    """The weight of each n-gram in `buckets` that a text contains."""

    column_index: int  # in Rows.texts
    unit: Unit
    buckets: np.ndarray
    weights: np.ndarray
    scale: float  # the norm of each row; 0 disables normalization

    def transform(self, rows: Rows) -> sparse.csr_matrix:
        # A tree may split on a sum of these, and in float32 that sum would differ between engines.
        return self.apply_weights(hash_ngrams(rows.texts[:, self.column_index], self.unit), float)

    def multiply(self, rows: Rows, coefficients: np.ndarray) -> np.ndarray:
        return self.transform(rows) @ coefficients

    @property
    def width(self) -> int:
        return len(self.buckets)

    def apply_weights(self, hashed: sparse.csr_matrix, dtype: Any = np.float32) -> sparse.csr_matrix:
        matrix = hashed[:, self.buckets]
        weights = self.weights.astype(dtype)
        matrix.data = weights[matrix.indices]
        if self.scale:
            norms = np.sqrt(matrix @ weights)
            matrix.data *= np.repeat(self.scale / np.maximum(norms, _MIN_NORM), np.diff(matrix.indptr))
        return matrix

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        return [f"{names.texts[self.column_index]}: {self.unit} #{bucket}" for bucket in self.buckets]

    def to_onnx(self, rows: TensorRows) -> Any:
        from stackrun.onnx.characters import concatenate_grams, count_distinct
        from stackrun.onnx.matrices import SparseBlock
        from stackrun.onnx.tensors import look_up, take

        characters = to_tensor_characters(rows.texts[:, self.column_index]).truncate(_MAX_TEXT_LENGTH).lower()
        if self.unit == "characters":
            grams = _convert_character_grams(characters)
        elif self.unit == "words":
            grams = convert_word_grams(*characters.hash_runs(characters.get_property(is_word_character)))
        else:
            characters = characters.select(~characters.is_among(ITEM_PADDING))
            grams = [characters.hash_runs(~characters.is_among(ITEM_SEPARATORS))]
        row_indices, hashes = concatenate_grams(grams)
        cells, _ = count_distinct(row_indices * _BUCKET_COUNT + _to_buckets(hashes).astype(np.int64))
        columns = look_up(cells % _BUCKET_COUNT, self.buckets)
        weights = take(np.append(self.weights, np.float32(0))[:, None], columns).astype(float)
        matrix = SparseBlock(cells / _BUCKET_COUNT, columns, weights, len(self.buckets), characters.row_count)
        return matrix.normalize_rows(self.scale, _MIN_NORM) if self.scale else matrix


def hash_ngrams(texts: np.ndarray, unit: Unit) -> sparse.csr_matrix:
    """Return a binary matrix of shape (texts, buckets): whether each text has an n-gram in each bucket."""
    from scipy import sparse

    text_indices: dict[str, int] = {}
    inverse = [text_indices.setdefault(text, len(text_indices)) for text in texts]
    distinct = [f" {text[:_MAX_TEXT_LENGTH].lower()} " for text in text_indices]
    batch_indices = np.cumsum([len(text) for text in distinct]) // _BATCH_CHARACTER_COUNT
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1))
    batches = [_hash_batch(distinct[start:end], unit) for start, end in zip(starts, [*starts[1:], None], strict=True)]
    return sparse.vstack(batches, format="csr")[inverse]


def _hash_batch(texts: list[str], unit: Unit) -> sparse.csr_matrix:
    from scipy import sparse

    points, rows = to_code_points(texts)
    grams = _hash_character_grams(points, rows) if unit == "characters" else _hash_token_grams(points, rows, unit)
    cells = np.concatenate([(row.astype(np.uint64) << np.uint64(20)) | _to_buckets(hashes) for row, hashes in grams])
    cells = np.sort(cells).view(np.int64)
    cells = cells[np.diff(cells, prepend=-1) > 0]
    row_starts = np.searchsorted(cells, np.arange(len(texts) + 1) * _BUCKET_COUNT)
    data = np.ones(len(cells), np.float32)
    return sparse.csr_matrix((data, cells % _BUCKET_COUNT, row_starts), (len(texts), _BUCKET_COUNT))


def _to_buckets(hashes: np.ndarray) -> np.ndarray:
    return mix_bits(hashes) >> np.uint64(44)


def _hash_character_grams(points: np.ndarray, rows: np.ndarray) -> Grams:
    """Hash the n-grams of two to four characters, or of one or two in scripts such as Han."""
    hashes = points.astype(np.uint64)
    is_wide = points >= _FIRST_WIDE_POINT
    grams = [(rows[is_wide], hashes[is_wide])]
    for offset in (1, 2, 3):
        hashes = hashes[:-1] * _HASH_BASE + points[offset:]
        is_kept = rows[offset:] == rows[:-offset]
        is_kept &= True if offset == 1 else ~is_wide[:-offset]
        grams.append((rows[offset:][is_kept], hashes[is_kept]))
    return grams


def _hash_token_grams(points: np.ndarray, rows: np.ndarray, unit: Unit) -> Grams:
    """Hash the words and word bigrams, or the items of a list."""
    if unit == "words":
        (is_inside,) = evaluate_predicates(points, [is_word_character])
    else:
        (is_padding,) = evaluate_predicates(points, [ITEM_PADDING.__contains__])
        points, rows = points[~is_padding], rows[~is_padding]
        is_inside = ~np.isin(points, list(map(ord, ITEM_SEPARATORS)))
    is_start = (is_inside & ~np.r_[False, is_inside[:-1] & (rows[1:] == rows[:-1])])[is_inside]
    starts = np.flatnonzero(is_start)
    offsets = (np.arange(len(is_start)) - starts[np.cumsum(is_start) - 1]).astype(np.uint64)
    tokens = np.add.reduceat(hash_characters(points[is_inside], offsets), starts)
    rows = rows[is_inside][starts]
    has_previous = (rows[1:] == rows[:-1]) & (unit == "words")
    return [(rows, tokens), (rows[1:][has_previous], (mix_bits(tokens[:-1]) + tokens[1:])[has_previous])]


def _convert_character_grams(characters: Characters) -> Grams:
    """The ONNX form of `_hash_character_grams`."""
    from stackrun.onnx.segments import shift_vector

    points, rows = characters.points.astype(np.uint64), characters.rows
    is_wide = characters.points >= _FIRST_WIDE_POINT
    hashes = points
    grams = [(rows.compress(is_wide), points.compress(is_wide))]
    for offset in (1, 2, 3):
        hashes = hashes * _HASH_BASE + shift_vector(points, -offset, 0)
        is_kept = rows == shift_vector(rows, -offset)
        is_kept = is_kept if offset == 1 else is_kept & ~is_wide
        grams.append((rows.compress(is_kept), hashes.compress(is_kept)))
    return grams


def convert_word_grams(rows: Any, tokens: Any) -> Grams:
    """Return the unigrams and bigrams for the tensor of hashed `tokens`."""
    from stackrun.onnx.segments import shift_vector

    has_previous = rows == shift_vector(rows, 1)
    bigrams = mix_bits(shift_vector(tokens, 1, 0)) + tokens
    return [(rows, tokens), (rows.compress(has_previous), bigrams.compress(has_previous))]
