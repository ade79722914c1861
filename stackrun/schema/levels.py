"""Match cells to the levels of a categorical column, allowing for other spellings of the same value."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import polars as pl

from stackrun.config.names import BOOLEAN_WORDS, clean_text, normalize_name
from stackrun.schema.cells import MAX_SHORT_LENGTH, MISSING_MARKERS, FactorizedColumn, as_text, parse_match_keys
from stackrun.schema.quantities import parse_durations

# Dates, times and durations as libraries serialize them. Each library formats the same value differently.
_TIMESTAMP = r"^(?:\d{4}-\d\d-\d\d|(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d(?:\.\d+)?)$"
_DURATION = r"^-?PT?\d|^-?\d+ (?:milli|micro|nano)?seconds$|^-?\d+ days \+?\d\d:\d\d:\d\d"
_TEMPORAL = f"{_TIMESTAMP}|{_DURATION}"
_BYTES_LITERAL = r"^b'(.*)'$"  # how older runs spell a level that a frame held as bytes


def match_levels(cells: FactorizedColumn | pl.Series, levels: list[str], missing: list[str]) -> tuple[np.ndarray, int]:
    """Return each row's index into `levels`, with NaN for no match, and the number of rows with an unseen value."""
    if isinstance(cells, FactorizedColumn):
        return _match_spellings(cells, levels, missing)
    exact_codes = as_text(cells).fill_null("").cast(_make_enum(tuple(levels)), strict=False).to_physical()
    codes, unseen_count = exact_codes.cast(pl.Float32).to_numpy(writable=True), 0
    if exact_codes.null_count():
        unmatched = FactorizedColumn.from_series(cells.filter(exact_codes.is_null()))
        codes[np.isnan(codes)], unseen_count = _match_spellings(unmatched, levels, missing)
    return codes, unseen_count


class LevelMatcher:
    """`match_levels` for one column, with lookup tables that make repeated calls on short columns fast."""

    def __init__(self, levels: list[str], missing: list[str]) -> None:
        self._levels, self._missing = levels, missing

    @cached_property
    def _codes(self) -> dict[str, float]:
        return {"": 0 if "" in self._levels[:1] else np.nan} | {level: code for code, level in enumerate(self._levels)}

    @cached_property
    def _is_unseen(self) -> Callable[[str], bool]:
        return make_unseen_predicate(self._levels, self._missing)

    def match(self, cells: FactorizedColumn | pl.Series) -> tuple[np.ndarray, int]:
        if isinstance(cells, FactorizedColumn) or len(cells) > MAX_SHORT_LENGTH:
            return match_levels(cells, self._levels, self._missing)
        texts = [text or "" for text in as_text(cells).to_list()]
        codes = np.array([self._codes.get(text, np.nan) for text in texts], np.float32)
        unmatched = [row for row, text in enumerate(texts) if text not in self._codes]
        # New ids and names are common, and the search for another spelling takes milliseconds.
        if not (rows := [row for row in unmatched if not self._is_unseen(texts[row])]):
            return codes, len(unmatched)
        spellings = FactorizedColumn.from_series(pl.Series([texts[row] for row in rows]))
        codes[rows], unseen_count = _match_spellings(spellings, self._levels, self._missing)
        return codes, unseen_count + len(unmatched) - len(rows)


def _match_spellings(cells: FactorizedColumn, levels: list[str], missing: list[str]) -> tuple[np.ndarray, int]:
    values, level_text = cells.canonical, pl.Series(levels, dtype=pl.String)
    codes = _find_indices(values, level_text)
    if not np.isnan(codes).any():
        return codes.astype(np.float32)[cells.codes], 0
    is_missing = np.isnan(codes) & cells.match_spellings([*MISSING_MARKERS, *missing])
    by_lowercase = _find_indices(values.str.to_lowercase(), level_text.str.to_lowercase())
    for matches in (by_lowercase, _match_numbers(values, level_text)):
        codes = np.where(np.isnan(codes), matches, codes)
    normalizers: list[Callable[[pl.Series], pl.Series]] = []
    if level_text.str.contains(_BYTES_LITERAL).any():
        normalizers.append(lambda text: text.str.replace(_BYTES_LITERAL, "${1}"))
    if _normalize_booleans(level_text.filter(level_text != "")).is_not_null().all():
        normalizers.append(_normalize_booleans)
    if cells.values.str.contains(_TEMPORAL).any():
        normalizers += [_normalize_timestamps, _normalize_durations]
    for normalize in normalizers:
        codes = np.where(np.isnan(codes), _find_indices(normalize(values), normalize(level_text)), codes)
    codes[is_missing & np.isnan(codes)] = 0 if "" in levels[:1] else np.nan
    return codes.astype(np.float32)[cells.codes], int(cells.counts @ (np.isnan(codes) & ~is_missing))


def make_unseen_predicate(levels: Sequence[str], missing: Sequence[str]) -> Callable[[str], bool]:
    """Return a fast test for one cell, which is true only if `match_levels` would count the cell as unseen."""
    decoded = (match[1] for level in levels if (match := re.match(_BYTES_LITERAL, level)))
    keys = set(
        map(
            _make_match_key,
            (*levels, *decoded, *MISSING_MARKERS, *missing, *map(normalize_name, missing), *BOOLEAN_WORDS),
        )
    )
    return lambda text: _make_match_key(text) not in keys and not re.search(_TEMPORAL, clean_text(text))


def _make_match_key(text: str) -> str | float:
    text = clean_text(text).lower()
    try:
        return "nan" if math.isnan(number := float(text)) else number
    except ValueError:
        return text


def _normalize_booleans(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().replace_strict(BOOLEAN_WORDS, default=None, return_dtype=pl.Int8)


def _normalize_timestamps(text: pl.Series) -> pl.Series:
    """Strip trailing zeros, and the date that a spreadsheet adds to a time of day."""
    stripped = text.str.replace("T", " ").str.replace(r"(\.\d*[1-9])0*$|\.0+$", "${1}")
    stripped = stripped.str.strip_prefix("1899-12-31 ").str.strip_suffix(" 00:00:00")
    return stripped.set(~text.str.contains(_TIMESTAMP), None)


def _normalize_durations(text: pl.Series) -> pl.Series:
    seconds = parse_durations(text.set(~text.str.contains(_DURATION), ""))
    return pl.Series(seconds, nan_to_null=True).round(6)


@lru_cache(256)
def _make_enum(levels: tuple[str, ...]) -> pl.Enum:
    return pl.Enum(levels)


def _find_indices(values: pl.Series, levels: pl.Series) -> np.ndarray:
    """Return each value's index into `levels`, or NaN if it occurs there never or more than once."""
    is_key = levels.is_unique() & levels.is_not_null()
    indices = values.replace_strict(levels.filter(is_key), is_key.arg_true(), default=None, return_dtype=pl.Float64)
    return indices.to_numpy(writable=True)


def _match_numbers(values: pl.Series, levels: pl.Series) -> np.ndarray:
    """Return the index of the level that equals each value as a number. Long integers must agree in every digit."""
    by_value = _find_indices(parse_match_keys(values), levels.cast(pl.Float64, strict=False))
    by_digits = _find_indices(*(text.str.extract(r"^\+?0*([1-9]\d*)$") for text in (values, levels)))
    return np.where(np.isnan(by_value), by_digits, by_value)
