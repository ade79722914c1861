"""Decide whether a column that is not all plain numbers holds numbers or labels.

The decision counts distinct values, not rows, so that it does not depend on the share of unparsed cells. Unparsed
cells are counted by pattern, with their digits masked: all ranges such as `2100 - 2850` are one pattern.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from stackrun.errors import format_list
from stackrun.schema.cells import MISSING_MARKERS, FactorizedColumn
from stackrun.schema.numbers import CURRENCY, ParsedNumbers, parse_numbers
from stackrun.schema.quantities import DURATION_UNITS, NUMERIC_PREFIX, PREFIXED_AMOUNT, find_unit, parse_quantities

MAX_CLASS_COUNT = 10  # up to this many distinct integers may be class codes
_MIN_QUANTITY_COUNT = 5  # fewer, such as 3G and 4G, may be names
_MIN_AMOUNT_COUNT = 21
_SAMPLE_SIZE = 2000
_MAX_PATTERNS_PER_NUMBER = 4  # with more, the numbers are a few labels among many, as 1984 is among book titles
_PREFIXED_CODE = r"^\p{Lu}[\p{Lu}./ -]*\d"  # PC 17599
_CODE = rf"{_PREFIXED_CODE}|^\S*(?:\p{{L}}\d|\d\p{{L}})\S*$"  # also 4f2a and 85123A
# Never a mistyped amount: 165A; a postal code such as 78701-1234, which cannot be a range; a list such as 1, 5, 8.
_NUMERIC_CODE = r"^(?:\d+(?:\p{L}|\p{Lu}{2})|\d{5,}-\d{1,4}|\d{4}-\d{1,3}|\d+(?:(?:[;|] ?|, )\d+)+|\d+(?:,\d\d?){2,})$"


@dataclass(frozen=True)
class MixedNumbers:
    parsed: ParsedNumbers
    is_numeric: bool  # the column holds numbers, and any unparsed cell is an error
    is_ambiguous: bool = False  # it is read as labels, but most of its distinct values are numbers

    def format_unparsed(self) -> str:
        return format_list((f"{cell!r:.40}" for cell in self.parsed.unparsed_values), 5)


def parse_mixed_numbers(
    column: pl.Series, cells: FactorizedColumn, missing: Sequence[str], plain: ParsedNumbers | None = None
) -> MixedNumbers | None:
    """Return None if `column` is clearly not numeric. `plain` is its parse without a unit, if available."""
    if plain is None and not (column.dtype in (pl.Duration, pl.Time) or _can_have_numbers(cells)):
        return None
    candidates = [parse_quantities(column, missing, unit)] if (unit := find_unit(column)) else []
    if not candidates or candidates[0].unparsed_values:
        candidates.insert(0, plain or parse_numbers(column, missing))
    parsed = min(candidates, key=lambda candidate: candidate.unparsed_count)
    numbers = np.unique(parsed.values[~np.isnan(parsed.values)])
    is_label_like = parsed.unit is not None and len(numbers) < _MIN_QUANTITY_COUNT and not parsed.has_currency
    if not parsed.unparsed_values:
        return MixedNumbers(parsed, parsed.unit in DURATION_UNITS or not is_label_like)
    is_unparsed = np.bincount(cells.codes[np.isnan(parsed.values)], minlength=len(cells.values)) > 0
    unparsed = cells.values.filter(
        is_unparsed & ~cells.match_spellings([*MISSING_MARKERS, *missing, *parsed.missing_markers])
    )
    pattern_count = _count_patterns(unparsed)
    has_many_numbers = len(numbers) >= _MIN_AMOUNT_COUNT
    is_mostly_numbers = pattern_count <= len(numbers) * (_MAX_PATTERNS_PER_NUMBER if has_many_numbers else 0.5)
    is_amount = parsed.has_currency or (numbers % 1 != 0).any()
    has_diverse_codes = pattern_count > MAX_CLASS_COUNT and _are_mostly(unparsed, _CODE)
    has_numeric_codes = not parsed.has_currency and 2 * unparsed.str.contains(_NUMERIC_CODE).sum() > len(unparsed)
    has_codes = has_diverse_codes or has_numeric_codes or _are_mostly(unparsed, _PREFIXED_CODE)
    if 100 * parsed.unparsed_count < len(column):  # rare unparsed cells are errors, whatever their form
        is_numeric = is_amount or len(numbers) > MAX_CLASS_COUNT
    else:  # a few integers, such as the grades 1 to 12 beside K, are labels
        is_numeric = (is_amount or has_many_numbers) and is_mostly_numbers and not has_codes
    if is_numeric and not is_label_like:
        return MixedNumbers(parsed, True)
    return MixedNumbers(parsed, False, is_mostly_numbers and len(numbers) > 2 and not has_diverse_codes)


def are_formatted_numbers(cells: FactorizedColumn) -> bool:
    """Return whether there are many distinct values that are a few patterns of amounts: `from $5`, `2 - 3 acres`."""
    sample = _sample_values(cells)
    is_amount = sample.str.contains(rf"{CURRENCY} ?\d|\d ?{CURRENCY}|^\W*\d[\d.,]*(?: \D|$)|{PREFIXED_AMOUNT}")
    return bool(is_amount.sum() >= max(_MIN_AMOUNT_COUNT, len(sample) / 2, 5 * _count_patterns(sample)))


def are_names_or_codes(cells: FactorizedColumn) -> bool:
    """Return whether most values with letters are like `2008 Ford Focus`, `12 Main St` or `PC 17599`."""
    sample = _sample_values(cells)
    is_name = sample.str.contains(rf"\p{{Lu}}\p{{L}}{{2}}|{_PREFIXED_CODE}") & ~sample.str.contains(CURRENCY)
    return bool(2 * is_name.sum() > sample.str.contains(r"\p{L}").sum())


def _can_have_numbers(cells: FactorizedColumn) -> bool:
    """Test a sample, to avoid the full parse of a column of words or random identifiers."""
    sample = _sample_values(cells)
    has_numeric_prefix = sample.str.contains(f"{NUMERIC_PREFIX}|{PREFIXED_AMOUNT}").any()
    max_pattern_count = len(sample) * _MAX_PATTERNS_PER_NUMBER / (_MAX_PATTERNS_PER_NUMBER + 1)
    return has_numeric_prefix and _count_patterns(sample) <= max(_MIN_AMOUNT_COUNT, max_pattern_count)


def _are_mostly(values: pl.Series, pattern: str) -> bool:
    return bool(values.str.contains(pattern).sum() > max(MAX_CLASS_COUNT, len(values) / 2))


def _sample_values(cells: FactorizedColumn) -> pl.Series:
    return cells.values.gather_every(1 + len(cells.values) // _SAMPLE_SIZE)


def _count_patterns(values: pl.Series) -> int:
    return values.str.replace_all(r"\d[\d.,]*", "0").n_unique()
