"""The codes of category cells, as `Column.encode_levels` gives them for any spelling.

A cell is first looked up as written. Only if that fails for some cell does the graph normalize it, and look up in turn
the hash of its text, of its lowercase text, and of its decimal value. `Column.encode_levels` fills all the tables.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from stackrun.config.names import BOOLEAN_WORDS, normalize_name
from stackrun.core.hashing import hash_characters
from stackrun.onnx.characters import WHITESPACE_PATTERN, Characters, build_matching_alphabet
from stackrun.onnx.subgraphs import build_function, call_function, is_any_negative, run_while
from stackrun.onnx.tensors import Node, Tensor, apply_op, column_stack, count_rows, look_up, take, where
from stackrun.schema.cells import MISSING_MARKERS, FactorizedColumn, as_text
from stackrun.schema.definition import Column
from stackrun.schema.quantities import parse_durations

_UNSEEN = -1
_MAX_EXPONENT_DIGITS = 9
_NUMBER = rf"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?0*[0-9]{{1,{_MAX_EXPONENT_DIGITS}}})?"
_INTEGER_WITH_ZERO_FRACTION = r"-?\p{Nd}+\.0+"
_INFINITIES = [sign + word for sign in ("", "+", "-") for word in ("inf", "infinity")]
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)?[ T]?(?:(\d\d:\d\d:\d\d)(?:\.(\d+))?)?")
_SPREADSHEET_EPOCH = "1899-12-31"


@dataclass(frozen=True)
class _Tables:
    """The codes of one column, by each kind of key."""

    written: dict[str, int]
    canonical: dict[str, int]
    lowercase: dict[str, int]
    numeric: dict[str, int]


class CategoryCodes:
    """All columns share one normalization subgraph, which is rebuilt when a model requires further columns."""

    def __init__(self, missing: list[str]) -> None:
        self._missing = missing
        self._cells: dict[str, Any] = {}
        self._tables: list[_Tables] = []
        self._codes = Tensor(Node("Identity"), float)  # (columns, rows)

    def add_columns(self, columns: Sequence[tuple[Column, Any]]) -> None:
        """`columns` has each column with its input tensor."""
        for column, cells in columns:
            self._cells[column.name] = cells
            self._tables.append(_build_tables(column, self._missing))
        if columns:
            self._codes.node.inputs = [_look_up_codes(list(self._cells.values()), list(self._tables))]
            self._codes.node.shape = (len(self._cells), -1)

    def get_codes(self, column: Column) -> Any:
        return apply_op("Gather", self._codes, list(self._cells).index(column.name))


def _build_tables(column: Column, missing: list[str]) -> _Tables:
    levels = set(column.levels)

    def find_codes(probes: dict[str, str]) -> dict[str, int]:
        """Return the code of each key's probe spelling, where it has one."""
        codes = column.encode_levels(pl.Series(list(probes.values()), dtype=pl.String), missing)[0]
        return {key: int(code) for key, code in zip(probes, codes.tolist(), strict=True) if not np.isnan(code)}

    words = _normalize_spellings(
        [*column.levels, *MISSING_MARKERS, *missing, *map(normalize_name, missing), *BOOLEAN_WORDS, *_INFINITIES]
    )
    # Levels that differ only in letter case match only as written, so their probe must be none of them.
    level_counts = Counter(level.lower() for level in levels)
    probes = {word.lower(): word for word in words if level_counts[word.lower()] < 2}
    for key in (key for key, count in level_counts.items() if count > 1):
        forms = (key, key.upper(), key.title(), key.title().swapcase())
        probes.update((key, form) for form in forms if form.lower() == key and form not in levels)
    lowercase = find_codes(probes)
    spellings = _normalize_spellings([*column.levels, *column.spellings, *_list_temporal_spellings(column.levels)])
    canonical = find_codes({spelling: spelling for spelling in spellings})
    numbers = (form for word in words if re.fullmatch(_NUMBER, word) for form in _list_number_formats(word))
    return _Tables(
        find_codes({spelling: spelling for spelling in (*column.levels, *column.spellings, *missing, "", "NA")}),
        {key: code for key, code in canonical.items() if lowercase.get(key.lower()) != code},
        lowercase,
        find_codes({number: _pad_with_zeros(number, levels) for number in numbers}),
    )


def _normalize_spellings(spellings: Iterable[str]) -> list[str]:
    return sorted(set(FactorizedColumn.from_series(pl.Series(list(spellings), dtype=pl.String)).canonical))


def _list_number_formats(number: str) -> list[str]:
    """C's `%.17g` and numpy's `%.18e` show the rounding error of a fraction."""
    value = float(number)
    return [number, f"{value:.17g}", f"{value:.18e}"] if value % 1 > 0 else [number]


def _pad_with_zeros(number: str, levels: set[str]) -> str:
    """Return a spelling of `number` that is not in `levels`."""
    number = re.sub(r"^[+-]?", r"\g<0>0", number)
    return _pad_with_zeros(number, levels) if number in levels else number


def _list_temporal_spellings(levels: list[str]) -> Iterator[str]:
    """Yield the levels that are dates, times or durations, as pandas, polars and spreadsheets write them."""
    for match in filter(None, map(_TIMESTAMP.fullmatch, filter(None, levels))):
        date, time, fraction = match[1] or _SPREADSHEET_EPOCH, match[2] or "00:00:00", (match[3] or "").rstrip("0")
        times_of_day = {f"{time}.{fraction.ljust(width, '0')}".rstrip(".") for width in range(10)}
        yield date
        yield from (prefix + time_of_day for prefix in ("", f"{date} ", f"{date}T") for time_of_day in times_of_day)
    texts = pl.Series(levels, dtype=pl.String)
    seconds = parse_durations(texts.filter(texts.str.contains(r"^-?P|second|days")))
    for duration in pd.to_timedelta((seconds[np.abs(seconds) < 1e9] * 1e6).round(), "us"):
        yield from (str(duration), duration.isoformat(), as_text(pl.Series([duration.to_pytimedelta()]))[0])
        for prefix, nanoseconds in (("", 10**9), ("milli", 10**6), ("micro", 10**3), ("nano", 1)):
            yield f"{duration.as_unit('ns').value // nanoseconds} {prefix}seconds"


def _look_up_codes(inputs: list[Any], tables: list[_Tables]) -> Any:
    """Return a matrix with a row of codes for each of `inputs`."""
    exact_codes = [
        look_up(cells, np.array(list(table.written), object), np.array([*table.written.values()], int))
        for cells, table in zip(inputs, tables, strict=True)
    ]

    def fill_unmatched(codes: Any, cells: Any) -> tuple[bool, Any, Any]:
        indices = apply_op("Range", 0, count_rows(codes).reshape(), 1).compress(codes == _UNSEEN)
        column_indices = indices / (count_rows(codes) / len(tables))
        matches = _match_spellings(take(cells, indices), column_indices, tables)
        return False, apply_op("ScatterElements", codes, indices, matches), cells

    def fill_if_unmatched(codes: Any, cells: Any) -> list[Any]:
        return run_while("respell", is_any_negative(codes), fill_unmatched, codes, cells)[:1]

    function = build_function("CategoryCodes", fill_if_unmatched, np.int64, object)
    (codes,) = call_function(
        function, np.int64, *(column_stack(vectors).transpose(1, 0).reshape(-1) for vectors in (exact_codes, inputs))
    )
    return where(codes == _UNSEEN, np.nan, codes.astype(float)).reshape(len(inputs), -1)


def _match_spellings(cells: Any, column_indices: Any, tables: list[_Tables]) -> Any:
    keys = (key for table in tables for key in (*table.canonical, *table.lowercase))
    alphabet = build_matching_alphabet([*keys, "0123456789+-.e"])
    characters = Characters(alphabet, *alphabet.encode(cells), count_rows(cells))
    is_zero_fraction = take(_match_pattern(cells, _INTEGER_WITH_ZERO_FRACTION), characters.rows)
    is_zero_fraction = is_zero_fraction & (characters.accumulate(characters.points == ord(".")) > 0)
    characters = characters.select(~is_zero_fraction | characters.is_last)
    lowercase = characters.lower()

    def look_up_hashes(hashes: Any, codes_by_column: list[dict[str, int]], hash_keys: Any) -> Any:
        """Adding the column's index to each hash lets all columns share one table."""
        known = [hash_keys(list(codes)) + index for index, codes in enumerate(codes_by_column)]
        known_hashes, firsts = np.unique(np.concatenate(known), return_index=True)
        values = np.array([code for codes in codes_by_column for code in codes.values()], int)
        return look_up(hashes + column_indices, known_hashes, values[firsts])

    numeric = look_up_hashes(_hash_number_cells(lowercase), [table.numeric for table in tables], _hash_numbers)
    candidates = [
        look_up_hashes(_hash_text_cells(characters), [table.canonical for table in tables], _hash_texts),
        look_up_hashes(_hash_text_cells(lowercase), [table.lowercase for table in tables], _hash_texts),
        where(_match_pattern(cells, _NUMBER), numeric, _UNSEEN),
    ]
    return reduce(lambda codes, fallback: where(codes == _UNSEEN, fallback, codes), candidates)


def _match_pattern(cells: Any, pattern: str) -> Any:
    return apply_op("RegexFullMatch", cells, pattern=WHITESPACE_PATTERN + pattern + WHITESPACE_PATTERN, dtype=bool)


def _hash_terms(values: Any, positions: Any) -> Any:
    return hash_characters(values.astype(np.uint64), positions.astype(np.uint64)).astype(np.int64)


def _sum_term_hashes(terms_by_key: list[list[tuple[int, int]]]) -> np.ndarray:
    values, positions = np.array([term for terms in terms_by_key for term in terms], int).reshape(-1, 2).T
    totals = np.r_[0, np.cumsum(_hash_terms(values, positions))]
    return np.diff(totals[np.cumsum([0, *map(len, terms_by_key)])])


def _hash_texts(texts: list[str]) -> np.ndarray:
    return _sum_term_hashes([[(ord(char), index) for index, char in enumerate(f" {text} ")] for text in texts])


def _hash_text_cells(characters: Characters) -> Any:
    """`_hash_texts`."""
    return characters.sum_by_text(_hash_terms(characters.points, characters.accumulate(~characters.is_first)))


def _hash_numbers(numbers: list[str]) -> np.ndarray:
    """Hash each nonzero digit with its sign and its power of ten, which all spellings of a number share."""
    return _sum_term_hashes(
        [
            [(digit + 10 * sign, power) for power, digit in enumerate(reversed(digits), int(exponent)) if digit]
            for sign, digits, exponent in (Decimal(number).as_tuple() for number in numbers)
        ]
    )


def _hash_number_cells(characters: Characters) -> Any:
    """`_hash_numbers`, for the cells that match `_NUMBER`."""

    def broadcast_sum(values: Any) -> Any:
        return take(characters.sum_by_text(values), characters.rows)

    points = characters.points
    digits, is_minus = points - ord("0"), points == ord("-")
    is_digit, is_exponent = (digits >= 0) & (digits <= 9), characters.accumulate(points == ord("e")) > 0
    is_mantissa_digit, is_exponent_digit = is_digit & ~is_exponent, is_digit & is_exponent
    exponent_powers = broadcast_sum(is_exponent_digit) - characters.accumulate(is_exponent_digit)
    factors = take(10 ** np.arange(_MAX_EXPONENT_DIGITS + 1), exponent_powers.clip(0, _MAX_EXPONENT_DIGITS))
    exponents = broadcast_sum(where(is_exponent_digit, digits * factors, 0))
    exponents = where(broadcast_sum(is_minus & is_exponent) > 0, -exponents, exponents)
    integer_lengths = broadcast_sum(is_mantissa_digit & (characters.accumulate(points == ord(".")) == 0))
    powers = exponents + integer_lengths - characters.accumulate(is_mantissa_digit)
    terms = _hash_terms(digits + 10 * broadcast_sum(is_minus & ~is_exponent), powers)
    return characters.sum_by_text(where(is_mantissa_digit & (digits > 0), terms, 0))
