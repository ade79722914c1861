"""The TF-IDF of the words and word bigrams of a text, as scikit-learn computes it with `sublinear_tf`."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from stackrun.core.hashing import hash_characters, mix_bits
from stackrun.features import characters as classes
from stackrun.features.base import Blocks, Transformer

if TYPE_CHECKING:
    from scipy import sparse

    from stackrun.onnx.characters import Characters

# The values of `token_pattern` in runs of formats 1 and 2.
_SPACED_PATTERN = r"\w+|^"
_UNSPACED_PATTERN = rf"[{classes.LEGACY_UNSPACED}]|[^\W{classes.LEGACY_UNSPACED}]+|^"
_BATCH_SIZE = 5000


@dataclass
class Tfidf(Transformer):
    """Transforms a vector of texts into a sparse matrix, whose rows have a norm of 1."""

    vocabulary: dict[str, int]  # each term's column, in the order of the columns
    idf: np.ndarray  # its dtype is that of the output
    token_pattern: str | None = None  # None tokenizes by `split_words`

    @classmethod
    def from_terms(cls, terms: Iterable[str], idf: np.ndarray, token_pattern: str | None = None) -> Self:
        return cls({term: index for index, term in enumerate(terms)}, idf, token_pattern)

    def transform(self, texts: np.ndarray) -> sparse.csr_matrix:
        from scipy import sparse

        starts = range(0, len(texts), _BATCH_SIZE) or [0]
        batches = [self.apply_weights(self._count_terms(texts[start : start + _BATCH_SIZE])) for start in starts]
        return batches[0] if len(batches) == 1 else sparse.vstack(batches, format="csr")

    def _count_terms(self, texts: np.ndarray) -> sparse.csr_matrix:
        from scipy import sparse

        tokenize = re.compile(self.token_pattern).findall if self.token_pattern else classes.split_words
        columns, row_starts = array("i"), [0]
        for text in texts:
            words = tokenize(text.lower())
            columns.extend(map(self.vocabulary.get, [*words, *map(" ".join, pairwise(words))], repeat(-1)))
            row_starts.append(len(columns))
        is_known = np.asarray(columns) >= 0
        known_counts = np.concatenate([[0], np.cumsum(is_known)])
        data = np.ones(known_counts[-1], self.idf.dtype), np.asarray(columns)[is_known], known_counts[row_starts]
        return sparse.csr_matrix(data, (len(texts), len(self.idf)))

    def apply_weights(self, counts: sparse.csr_matrix) -> sparse.csr_matrix:
        """Replace the term `counts`, which have the dtype of `idf`, by their weights in place, and return them."""
        counts.sum_duplicates()  # it also sorts each row, which fixes the order of every later sum
        counts.data = (np.log(counts.data) + 1) * self.idf[counts.indices]
        rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        counts.data /= np.sqrt(np.bincount(rows, counts.data * counts.data))[rows]
        return counts

    def get_feature_names_out(self, names: Sequence[str] | None) -> list[str]:
        return list(self.vocabulary)

    def convert_blocks(self, blocks: Blocks) -> Blocks:
        """The only item of `blocks` is the vector of texts. ONNX looks up each term by its hash."""
        from stackrun.features.ngrams import convert_word_grams
        from stackrun.onnx.characters import concatenate_grams, count_distinct
        from stackrun.onnx.matrices import SparseBlock
        from stackrun.onnx.tensors import look_up, take

        characters = classes.to_tensor_characters(blocks[0]).lower()
        pattern = self.token_pattern
        tokens = _hash_pattern_matches(characters, pattern) if pattern else _hash_words(characters)
        rows, hashes = concatenate_grams(convert_word_grams(*tokens))
        vocabulary = np.array([_hash_term(term) for term in self.vocabulary])
        width = len(vocabulary) + 1
        cells, counts = count_distinct(rows * width + look_up(hashes.astype(np.int64), vocabulary.view(np.int64)) + 1)
        columns = cells % width - 1
        values = (np.log(counts.astype(float)) + 1) * take(np.r_[self.idf, 0].astype(float), columns)
        matrix = SparseBlock(cells / width, columns, values[:, None], len(vocabulary), characters.row_count)
        return [matrix.normalize_rows(1, 1e-300)]


def _hash_term(term: str) -> np.uint64:
    hashes = []
    for word in term.split(" "):
        points = np.array(list(map(ord, word or " ")), np.uint64)
        hashes.append(hash_characters(points, np.arange(len(points), dtype=np.uint64)).sum(keepdims=True))
    return (mix_bits(hashes[0]) + hashes[1] if len(hashes) == 2 else hashes[0])[0]


def _hash_words(characters: Characters) -> tuple[Any, Any]:
    """The ONNX form of `split_words`. The space at the end of a text represents its empty token."""
    from stackrun.onnx.segments import shift_vector
    from stackrun.onnx.tensors import take

    characters = characters.select(characters.get_property(classes.classify_character) != ord(classes.IGNORED))
    class_codes = characters.get_property(classes.classify_character)
    is_base = class_codes != ord(classes.MARK)
    base_classes = take(class_codes.compress(is_base), is_base.astype(np.int64).cumsum() - 1)  # a mark has its base's
    is_letter = base_classes == ord(classes.LETTER)
    is_inside = is_letter | (base_classes == ord(classes.STANDALONE))
    is_empty_token = characters.is_last & (characters.accumulate(is_inside) == 0)
    return characters.hash_tokens(is_inside | is_empty_token, is_base & ~(is_letter & shift_vector(is_letter, 1, 0)))


def _hash_pattern_matches(characters: Characters, pattern: str) -> tuple[Any, Any]:
    """A text that does not start with a word starts with an empty token, which its leading space represents."""
    from stackrun.onnx import NotConvertibleError
    from stackrun.onnx.segments import shift_vector

    if pattern not in (_SPACED_PATTERN, _UNSPACED_PATTERN):
        raise NotConvertibleError("a TfidfVectorizer with another token_pattern")
    is_standalone = characters.codes < 0
    if pattern == _UNSPACED_PATTERN:
        is_standalone = characters.get_property(classes.is_legacy_unspaced)
    is_inside = characters.get_property(classes.is_regex_word_character) | is_standalone
    is_empty_token = characters.is_first & ~shift_vector(is_inside, -1, 0)
    return characters.hash_runs(is_inside | is_empty_token, is_standalone)
