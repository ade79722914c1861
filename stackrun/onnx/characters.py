"""Texts as one vector of character codes. A code holds a code point, and in its higher bits the character's kind."""

import unicodedata
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import onnx

from stackrun.core.hashing import hash_characters
from stackrun.onnx.normalization import Normalizer
from stackrun.onnx.segments import shift_vector, sum_segments
from stackrun.onnx.subgraphs import build_function, call_function, run_while
from stackrun.onnx.tensors import Node, Tensor, apply_op, count_rows, look_up, make_constant, take, where

_SIGMA, _SMALL_SIGMA, _FINAL_SIGMA, _DOTTED_I, _DOT = "\u03a3\u03c3\u03c2\u0130\u0307"
_POINT_BITS = 21
_UNKNOWN = "\U0010ffff"  # replaces a character that is not in the alphabet
_SYMBOLS = range(0x1F000, 0x1FB00)  # includes emoji that are newer than this Python
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\x1c\x1d\x1e\x1f", "")  # as in polars
WHITESPACE_PATTERN = r"[\s\v\x85\p{Z}]*"
Property = Callable[[str], int]  # of a character; a predicate, or a function with few distinct results


def _is_whitespace(character: str) -> bool:
    return character in _WHITESPACE


def _is_cased(character: str) -> bool:
    """Python exposes this property and the next only through the lowercase form of a preceding sigma."""
    return f"a{_SIGMA}{character}".lower()[1] == _SMALL_SIGMA


def _is_case_ignorable(character: str) -> bool:
    return f"a{_SIGMA}{character}a".lower()[1] != f"a{_SIGMA}{character}".lower()[1]


@dataclass(frozen=True)
class Alphabet:
    codes: dict[str, int]
    properties: dict[Property, np.ndarray]  # each property's value for each kind
    lowercase_codes: dict[int, int]  # by code point

    @classmethod
    def build(cls, characters: Iterable[str], properties: Sequence[Property] = ()) -> Self:
        properties = (_is_whitespace, _is_cased, _is_case_ignorable, *properties)
        kinds: dict[tuple[int, ...], int] = {}
        codes = {}
        for character in sorted({*characters, *_WHITESPACE, _UNKNOWN}):
            values = tuple([compute_property(character) for compute_property in properties])
            codes[character] = ord(character) + (kinds.setdefault(values, len(kinds)) << _POINT_BITS)
        tables = dict(zip(properties, map(np.array, zip(*kinds, strict=True)), strict=True))
        return cls(codes, tables, {ord(key): codes[key.lower()[0]] for key in codes if key.lower() != key})

    def get_property(self, codes: Any, key: Property) -> Any:
        return take(self.properties[key], codes / 2**_POINT_BITS)

    def encode(self, texts: Any) -> tuple[Any, Any]:
        """Return the codes of the normalized `texts`, each with a space at both ends, and the row of each code."""
        characters, is_boundary = _split_characters(texts)
        table = self.codes | {"\xa0": self.codes[" "]}
        codes = look_up(characters, np.array(list(table), object), np.array([*table.values()]), self.codes[_UNKNOWN])
        codes = Normalizer(self.codes).normalize(where(is_boundary, -1, codes))
        is_boundary = codes < 0
        codes, rows = where(is_boundary, self.codes[" "], codes), (is_boundary.astype(np.int64).cumsum() - 1) / 2
        is_visible = (~self.get_property(codes, _is_whitespace)).astype(np.int64)
        visible_counts = is_visible.cumsum()
        bounds = visible_counts.compress(is_boundary).reshape(-1, 2)
        is_inside = (visible_counts > take(bounds[:, 0], rows)) & (
            visible_counts - is_visible < take(bounds[:, 1], rows)
        )
        is_kept = (is_boundary | is_inside) & (rows < count_rows(texts))
        return codes.compress(is_kept), rows.compress(is_kept)


def _split_characters(texts: Any) -> tuple[Any, Any]:
    """Return the characters of all `texts`, with a boundary marker at each end of each text, and the markers' mask.

    Tokenizer pads every row to the longest, so the texts are concatenated first. They are concatenated twice, with
    different markers. A marker is where the two results differ, whatever characters the texts contain.
    """
    # Tokenizer drops a dimension for zero rows, so those are replaced by one empty text.
    texts = apply_op("Slice", apply_op("Concat", texts, [""], axis=0), [0], count_rows(texts).clip(1))
    markers = np.array([["("], [")"]], object)
    pieces = apply_op("StringConcat", apply_op("StringConcat", markers, texts), markers)
    (joined,) = run_while("join", count_rows(texts).reshape() > 1, _concatenate_pairs, pieces)
    options: dict[str, Any] = {"mark": 0, "mincharnum": 1, "pad_value": "", "separators": [""]}
    both = apply_op("Tokenizer", apply_op("Reshape", joined, [2]), domain="com.microsoft", **options)
    characters = apply_op("Gather", both, 0)
    return characters, characters != apply_op("Gather", both, 1)


def _concatenate_pairs(pieces: Any) -> tuple[Any, Any]:
    padded, end = apply_op("Concat", pieces, [[""], [""]], axis=1), [np.iinfo(np.int64).max]
    pairs = apply_op(
        "StringConcat", apply_op("Slice", pieces, [0], end, [1], [2]), apply_op("Slice", padded, [1], end, [1], [2])
    )
    return apply_op("Size", pairs, dtype=np.int64) > 2, pairs


@cache
def _list_characters() -> list[str]:
    return [
        chr(point)
        for point in (*range(0x32400), *range(0xE0000, 0xE0200))
        if unicodedata.category(chr(point)) not in ("Cs", "Cn") or point in _SYMBOLS
    ]


@cache
def _build_text_encoder(properties: tuple[Property, ...]) -> tuple[Alphabet, onnx.FunctionProto]:
    alphabet = Alphabet.build(_list_characters(), properties)
    checksum = zlib.crc32(np.array(list(alphabet.codes.values())).tobytes())  # different codes need different names
    return alphabet, build_function(f"CodePoints{checksum:x}", alphabet.encode, object)


def _get_base_characters(text: str) -> set[str]:
    return set(unicodedata.normalize("NFD", text.lower()).replace(_FINAL_SIGMA, _SMALL_SIGMA))


@cache
def _list_derived_characters() -> list[tuple[str, set[str]]]:
    """Return each character that changes in lowercase or in NFD, with the characters that it changes to."""
    return [
        (character, _get_base_characters(character))
        for character in _list_characters()
        if character.lower() != character
        or character == _FINAL_SIGMA
        or not unicodedata.is_normalized("NFD", character)
    ]


def build_matching_alphabet(texts: Iterable[str]) -> Alphabet:
    """Return an alphabet that can spell `texts` in any letter case and any normalization form."""
    bases = _get_base_characters("".join(texts) + _WHITESPACE)
    return Alphabet.build([*bases, *(character for character, parts in _list_derived_characters() if parts <= bases)])


def clear_missing_values(cells: Any, spellings: Iterable[str]) -> Any:
    """Return the empty string for each cell that is one of `spellings`, in any letter case."""
    forms = sorted({unicodedata.normalize(form, spelling) for spelling in spellings for form in ("NFC", "NFD")})
    escaped = ("".join(r"[ \xa0]" if char == " " else f"\\x{{{ord(char):x}}}" for char in form) for form in forms)
    pattern = f"(?i){WHITESPACE_PATTERN}({'|'.join(escaped)}){WHITESPACE_PATTERN}"
    return where(apply_op("RegexFullMatch", cells, pattern=pattern, dtype=bool), "", cells)


@dataclass(frozen=True)
class Characters:
    alphabet: Alphabet
    codes: Any  # of all the texts, concatenated
    rows: Any  # the index of each code's text
    row_count: Any

    @classmethod
    def from_texts(cls, texts: Any, properties: tuple[Property, ...] = ()) -> Self:
        """Normalize and trim each text, and add a space at each end. `get_property` accepts any of `properties`."""
        alphabet, function = _build_text_encoder(properties)
        codes, rows = call_function(function, np.int64, texts)
        return cls(alphabet, codes, rows, count_rows(texts))

    @property
    def points(self) -> Any:
        return self.codes % 2**_POINT_BITS

    @property
    def is_first(self) -> Any:
        return self.rows != shift_vector(self.rows, 1)

    @property
    def is_last(self) -> Any:
        return self.rows != shift_vector(self.rows, -1)

    def get_property(self, key: Property) -> Any:
        return self.alphabet.get_property(self.codes, key)

    def is_among(self, characters: str) -> Any:
        return look_up(self.points, sorted(map(ord, characters))) >= 0

    def accumulate(self, values: Any) -> Any:
        """Return the cumulative sum of the integers or booleans `values` within each text. No text may be empty."""
        values = values.astype(np.int64)
        return values.cumsum() - take((values.cumsum() - values).compress(self.is_first), self.rows)

    def sum_by_text(self, values: Any) -> Any:
        return self.accumulate(values).compress(self.is_last)

    def select(self, mask: Any) -> Self:
        return replace(self, codes=self.codes.compress(mask), rows=self.rows.compress(mask))

    def truncate(self, max_length: int) -> Self:
        """`max_length` does not count the space at each end."""
        return self.select((self.accumulate(~self.is_first) <= max_length) | self.is_last)

    def hash_tokens(self, is_inside: Any, is_start: Any) -> tuple[Any, Any]:
        """Return the row and the hash of each token. A token is the `is_inside` characters from one `is_start` on."""
        characters = self.select(is_inside)
        is_start = is_start.compress(is_inside)
        indices = apply_op("Range", 0, count_rows(is_start).reshape(), 1)
        starts = indices.compress(is_start)
        token_indices = is_start.astype(np.int64).cumsum() - 1
        offsets = indices - take(starts, token_indices)
        terms = hash_characters(characters.points.astype(np.uint64), offsets.astype(np.uint64))
        hashes = sum_segments(token_indices, terms.astype(np.int64)[:, None], count_rows(starts))
        return characters.rows.compress(is_start), hashes.reshape(-1).astype(np.uint64)

    def hash_runs(self, is_inside: Any, is_standalone: Any = None) -> tuple[Any, Any]:
        """Hash each run of `is_inside` characters as a token. An `is_standalone` character is a token by itself."""
        is_joining = is_inside if is_standalone is None else is_inside & ~is_standalone
        return self.hash_tokens(is_inside, ~(is_joining & shift_vector(is_joining, 1, 0) & ~self.is_first))

    def lower(self) -> Self:
        """As `str.lower`: a sigma at the end of a word has its own form, and a dotted I becomes two characters."""
        table, lowercase, points = self.alphabet.codes, self.alphabet.lowercase_codes, self.points
        codes = look_up(points, list(lowercase), np.array([*lowercase.values()], int))
        codes = where(codes < 0, self.codes, codes)
        if _SIGMA in table:
            is_counted = ~self.get_property(_is_case_ignorable)
            is_cased = apply_op("Pad", self.get_property(_is_cased).compress(is_counted), [1, 1])
            indices = is_counted.astype(np.int64).cumsum()
            is_final = (points == ord(_SIGMA)) & take(is_cased, indices - 1) & ~take(is_cased, indices + 1)
            codes = where(is_final, table[_FINAL_SIGMA], codes)
        if _DOTTED_I not in table:
            return replace(self, codes=codes)
        dots = where(points == ord(_DOTTED_I), table[_DOT], make_constant(-1))
        pairs, rows = (apply_op("Concat", a[:, None], b[:, None], axis=1) for a, b in ((codes, dots), (self.rows,) * 2))
        return replace(self, codes=pairs, rows=rows).select(pairs >= 0)


def concatenate_grams(grams: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Concatenate pairs of row indices and hashes into one pair."""
    rows, hashes = zip(*grams, strict=True)
    return apply_op("Concat", *rows, axis=0), apply_op("Concat", *hashes, axis=0)


def count_distinct(vector: Any) -> tuple[Any, Any]:
    """Return the sorted distinct values of `vector`, and the count of each."""
    node = Node("Unique", [vector], {"sorted": 1}, outputs=4)
    return Tensor(node, np.int64), Tensor(node, np.int64, index=3)
