"""Unicode normalization to NFC, on a vector of character codes."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from stackrun.onnx.segments import shift_vector
from stackrun.onnx.subgraphs import is_any_true, run_while
from stackrun.onnx.tensors import Node, Tensor, apply_op, count_rows, look_up, take, where

_REMOVED = -2
_CODE_LIMIT = 2**31
_MAX_DECOMPOSITION_LENGTH = 4


class Normalizer:
    """`codes` maps each character to its code. Any other code, such as -1, is a starter that never composes."""

    def __init__(self, codes: Mapping[str, int]) -> None:
        self._combining_classes: dict[int, int] = {}
        self._decompositions: dict[int, list[int]] = {}
        self._composites: dict[int, int] = {}
        self._unstable_codes: set[int] = set()  # a text with none of these is in NFC
        for character, code in codes.items():
            if combining_class := unicodedata.combining(character):
                self._combining_classes[code] = combining_class
                self._unstable_codes.add(code)
            if (parts := unicodedata.normalize("NFD", character)) == character:
                continue
            if not "\uac00" <= character <= "\ud7a3":  # a Hangul syllable has no marks to reorder
                self._decompositions[code] = [codes[part] for part in parts]
            if not unicodedata.is_normalized("NFC", character):
                self._unstable_codes.add(code)
            elif (base := unicodedata.normalize("NFC", parts[:-1])) in codes:
                self._composites[codes[base] * _CODE_LIMIT + codes[parts[-1]]] = code
                self._unstable_codes.add(codes[parts[-1]])

    def normalize(self, codes: Any) -> Any:
        if not self._unstable_codes:
            return codes
        is_unstable = look_up(codes, sorted(self._unstable_codes)) >= 0
        return run_while("nfc", is_any_true(is_unstable), self._apply_nfc, codes)[0]

    def _apply_nfc(self, codes: Any) -> tuple[bool, Any]:
        return False, run_while(
            "compose", True, self._merge_pairs, self._sort_marks(self._apply_decompositions(codes))
        )[0]

    def _apply_decompositions(self, codes: Any) -> Any:
        table = np.full((len(self._decompositions) + 1, _MAX_DECOMPOSITION_LENGTH), _REMOVED)
        for row, parts in zip(table, self._decompositions.values(), strict=False):
            row[: len(parts)] = parts
        indices = look_up(codes, list(self._decompositions))
        first_parts = where(indices < 0, codes, take(table[:, 0], indices))
        all_parts = apply_op("Concat", first_parts[:, None], take(table[:, 1:], indices), axis=1)
        return all_parts.compress(all_parts != _REMOVED)

    def _get_combining_classes(self, codes: Any) -> Any:
        return look_up(codes, list(self._combining_classes), np.array([*self._combining_classes.values()], int), 0)

    def _sort_marks(self, codes: Any) -> Any:
        """Sort the marks after each starter by combining class. TopK keeps the order of equal keys."""
        classes = self._get_combining_classes(codes)
        keys = (classes == 0).astype(np.int64).cumsum() * 256 + classes
        node = Node("TopK", [keys, count_rows(keys)], {"largest": 0}, outputs=2)
        return take(codes, Tensor(node, np.int64, index=1))

    def _merge_pairs(self, codes: Any) -> tuple[Any, Any]:
        """Compose each starter with the first unblocked character that forms a composite with it."""
        classes = self._get_combining_classes(codes)
        indices = apply_op("Range", 0, count_rows(codes).reshape(), 1)
        # The index of the last starter up to each character, and strictly before it.
        last_starters = take(indices.compress(classes == 0), (classes == 0).astype(np.int64).cumsum() - 1)
        starters, previous_classes = shift_vector(last_starters, 1, 0), shift_vector(classes, 1, 0)
        pairs = take(codes, starters) * _CODE_LIMIT + codes
        composites = look_up(pairs, list(self._composites), np.array([*self._composites.values()], int))
        is_candidate = (composites >= 0) & ((previous_classes == 0) | (previous_classes < classes))
        is_first = starters.compress(is_candidate) != shift_vector(last_starters.compress(is_candidate), 1)
        starters, indices, composites = (
            vector.compress(is_candidate).compress(is_first) for vector in (starters, indices, composites)
        )
        codes = apply_op(
            "ScatterElements", apply_op("ScatterElements", codes, starters, composites), indices, 0 * indices + _REMOVED
        )
        return is_any_true(is_candidate), codes.compress(codes != _REMOVED)
