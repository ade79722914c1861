"""Parse formatted numbers: decimal commas, thousands marks, currencies, and accounting notation for negatives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from stackrun.config.names import normalize_name, parse_finite_float
from stackrun.schema.cells import MISSING_MARKERS, FactorizedColumn, normalize_cells

_THOUSANDS_OR_FRACTION = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
CURRENCY = r"(?:[A-Z]{0,2}\$|\p{Sc}|USD|EUR|GBP|CHF|Rs\.?|원)"


@dataclass
class ParsedNumbers:
    """A column parsed under each decimal mark. NaN is a missing or unparsed cell."""

    by_decimal_mark: dict[str, np.ndarray]
    decimal_mark: str | None = None  # None unless the column's own cells determine it
    ambiguous_cell: tuple[int, str] | None = None  # the row and text of a cell whose value depends on the mark
    unparsed_values: dict[str, int] = field(default_factory=dict)  # the first few, each with its first row
    unparsed_count: int = 0  # of rows
    missing_markers: set[str] = field(default_factory=set)  # those that occur in the column
    unit: str | None = None
    is_percent: np.ndarray | None = None  # which rows have a percent sign; None if no row has one
    has_currency: bool = False

    @property
    def has_percent(self) -> bool:
        return self.is_percent is not None

    @property
    def values(self) -> np.ndarray:
        """The numbers under `decimal_mark`, or under a decimal point if the mark is undetermined."""
        return self.by_decimal_mark.get(self.decimal_mark or ".", self.by_decimal_mark["."])


def is_likely_numeric(column: pl.Series) -> bool:
    """Test a sample of `column`, to avoid the full parse of a column of labels."""
    if column.dtype != pl.String:
        return column.dtype.is_numeric()
    sample = normalize_cells(column.gather_every(max(1, len(column) // 500)))
    sample = sample.filter(~sample.str.to_lowercase().is_in(list(MISSING_MARKERS)))
    is_numeric = sample.str.contains(rf"^(?:{CURRENCY}|[^\p{{L}}]|[eE][-+]?\d)*$") & sample.str.contains(r"\d")
    return 3 * is_numeric.sum() >= len(sample) or (sample.n_unique() <= 3 and len(column) > 500 and len(sample) < 50)


def is_zero_padded(column: pl.Series) -> bool:
    """Return whether `column` holds codes such as 00501: only digits, with a leading zero in some cells."""
    if column.dtype != pl.String:
        return False
    text = column.str.strip_chars_start()
    padded = text.filter(text.str.starts_with("0") & (text.str.len_bytes() > 1))
    return bool(padded.str.contains(r"^0\d+\s*$").any() and not column.str.contains(r"\d[.,%]|[-+$]\d").any())


def parse_numbers(column: pl.Series, missing: Sequence[str]) -> ParsedNumbers:
    """Parse `column`. Infinities and the markers in `missing`, which is `dataset.missing`, become NaN."""
    parsed = (
        _parse_decimal_commas(column, missing)
        or parse_plain_numbers(column, missing)
        or parse_formatted_numbers(FactorizedColumn.from_series(column), missing)
    )
    parsed.by_decimal_mark = {mark: mask_sentinels(values, missing) for mark, values in parsed.by_decimal_mark.items()}
    return parsed


def mask_sentinels(numbers: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    """Return `numbers` with NaN for infinities and for the numbers in `missing`."""
    sentinels = [number for number in map(parse_finite_float, missing) if number is not None]
    if sentinels or np.isinf(numbers).any():
        return np.where(np.isinf(numbers) | np.isin(numbers, sentinels), np.nan, numbers)
    return numbers


def parse_plain_numbers(column: pl.Series, missing: Sequence[str]) -> ParsedNumbers | None:
    """Fast path: parse unformatted numbers with one cast. Return None if `column` needs the full parser."""
    if column.dtype.is_temporal() or column.dtype == pl.Boolean:  # a cast would change their meaning
        return None
    numbers = column.cast(pl.Float64, strict=False)
    parsed = ParsedNumbers({".": numbers.to_numpy()})
    if column.dtype != pl.String:
        return parsed
    if numbers.null_count() > column.null_count():
        parsed.missing_markers = set(normalize_cells(column.filter(numbers.is_null()).unique()).str.to_lowercase())
        if parsed.missing_markers - MISSING_MARKERS - set(map(normalize_name, missing)):
            return None
    for cells in (column.head(200), column):
        with_point = cells.filter(cells.str.contains(".", literal=True))
        if not with_point.str.contains(_THOUSANDS_OR_FRACTION + r"|^\.+$").all():
            parsed.decimal_mark = "."
            return parsed
    return None if with_point.str.contains(r"\d").any() else parsed


def _parse_decimal_commas(column: pl.Series, missing: Sequence[str]) -> ParsedNumbers | None:
    """Fast path for unformatted numbers in which some cell determines that the comma is the decimal mark."""
    if column.dtype != pl.String or not any("," in cell for cell in column.head(200).drop_nulls()):
        return None
    if "," in "".join(missing) or column.str.contains(".", literal=True).any():
        return None
    parsed = parse_plain_numbers(column.str.replace(",", ".", literal=True), missing)
    return replace(parsed, decimal_mark=",") if parsed and parsed.decimal_mark else None


def parse_formatted_numbers(cells: FactorizedColumn, missing: Sequence[str]) -> ParsedNumbers:
    is_missing = cells.match_spellings([*MISSING_MARKERS, *missing])
    text = (
        cells.values.str.normalize("NFKC")
        .str.replace_all("[\u2212\u2013]", "-")
        .str.replace(rf"^([-(]?) ?{CURRENCY} ?(.*)$", "${1}${2}")
        .str.replace(rf" ?{CURRENCY}(\)?)$", "${1}")
        .str.replace(r"^\((.+)\)$", "-${1}")
        .str.replace(r"^([^-].*)-$", "-${1}")
    )
    is_percent = text.str.ends_with("%").to_numpy()
    text = text.str.replace(" ?%$", "e-2")  # an exponent, so that 12% is exactly 0.12
    by_point, by_comma = _parse_with_marks(text, ".", ","), _parse_with_marks(text, ",", ".")
    by_point[is_missing] = by_comma[is_missing] = np.nan
    counts = cells.counts
    point_only_count = counts @ (~np.isnan(by_point) & np.isnan(by_comma))
    comma_only_count = counts @ (~np.isnan(by_comma) & np.isnan(by_point))
    parsed = ParsedNumbers({".": by_point[cells.codes], ",": by_comma[cells.codes]})
    parsed.is_percent = is_percent[cells.codes] if is_percent.any() else None
    parsed.has_currency = cells.values.str.contains(CURRENCY).any()
    parsed.missing_markers = set(cells.values.filter(is_missing).str.to_lowercase())
    if point_only_count or comma_only_count:
        parsed.decimal_mark = "." if point_only_count >= comma_only_count else ","
    elif (is_ambiguous := ~np.isnan(by_point) & (by_point != by_comma)).any():
        parsed.ambiguous_cell = cells.find_first_cell(is_ambiguous)
    is_unparsed = np.isnan(by_comma if parsed.decimal_mark == "," else by_point) & ~is_missing
    parsed.unparsed_count = int(counts @ is_unparsed)
    parsed.unparsed_values = cells.find_examples(is_unparsed)
    return parsed


def _parse_with_marks(text: pl.Series, decimal_mark: str, thousands_mark: str) -> np.ndarray:
    grouping, point = f"[{thousands_mark} '\u2019]", re.escape(decimal_mark)
    lakhs = rf"[1-9]\d?(?:{grouping}\d\d)+{grouping}\d{{3}}"
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+|{lakhs})"
    is_valid = text.str.contains(rf"(?i)^[-+]?(?:(?:{integer}(?:{point}\d*)?|{point}\d+)(?:e[-+]?\d+)?|inf|infinity)$")
    numbers = text.str.replace_all(grouping, "").str.replace(point, ".").cast(pl.Float64, strict=False)
    return np.where(is_valid.to_numpy(), numbers.to_numpy(), np.nan)
