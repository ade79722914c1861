"""Parse numbers with a unit (74 bhp, 19M). Durations and times of day (2h 50m, 22:20) become seconds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from stackrun.schema.cells import MISSING_MARKERS, FactorizedColumn, cast_flags_to_numbers
from stackrun.schema.numbers import CURRENCY, ParsedNumbers, parse_formatted_numbers, parse_numbers

DURATION = "duration"  # 1:30 is an hour and a half
RACE_TIME = "race time"  # 1:30 is a minute and a half, as the column also has times such as 1:02:10
DURATION_UNITS = (DURATION, RACE_TIME)
COUNT = "count"  # no unit, but multipliers such as k and M
UNIT_NAMES = {None: "", COUNT: ""} | dict.fromkeys(
    DURATION_UNITS, "seconds"
)  # where they differ from the unit as written
_MULTIPLIERS = {"k": 1e3, "m": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "lakh": 1e5, "crore": 1e7, "+": 1.0}
_MULTIPLIERS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "万": 1e4, "만": 1e4, "億": 1e8, "亿": 1e8, "억": 1e8}
_PREFIXES = {"": 1.0, "n": 1e-9, "μ": 1e-6, "m": 1e-3, "c": 1e-2, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_SI_UNITS = ("g", "m", "l", "b", "w", "wh", "hz", "v", "j", "pa", "bps")
_TIME_UNITS = {
    604800: "w|wks?|weeks?",
    86400: "d|days?",
    3600: "h|hrs?|hours?|時間|小时|시간",
    60: "m|mins?|minutes?|分钟?|분",
    1: "s|secs?|seconds?|秒|초",
    1e-3: "ms|milliseconds?",
    1e-6: "microseconds?",
    1e-9: "nanoseconds?",
}
_INCHES = dict.fromkeys(("in", "inch", "inche", '"'), 1.0) | dict.fromkeys(("ft", "foot", "feet", "'"), 12.0)
_FEET_AND_INCHES = (
    r"(?i)^(?<feet>\d+) ?(?:['\u2019\u2032]|ft\.?|feet|foot)[- ,]*(?<inches>(?:1[01]|0?\d)(?:\.\d+)?) ?"
    r"(?:[\"\u201d]|['\u2019\u2032]{2}|in\.?|inch|inches)?$"
)
_OFFSET = r"(?:0\d|1[0-4]):?(?:00|30|45)"
# The zone of a time of day is ignored. A negative offset requires seconds, because 09:00-12:00 is a range.
_ZONE = (
    rf"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|(?:utc|gmt)(?:[-+][\d:]+)?|[a-z]{{1,2}}[sde]t|[ecmp]t|\+{_OFFSET})$"
    rf"|(:\d\d:\d\d(?:\.\d+)?) ?-{_OFFSET}$"
)
_DURATION_FIELDS = (
    r"^(?<sign>-)?p?"
    + "".join(
        rf"(?:t?(?<unit{i}>\d+(?:[.,]\d+)?) ?(?:{names})\.?,? ?(?:and )?)?"
        for i, names in enumerate(_TIME_UNITS.values())
    )
    + r"(?:(?<plus>\+)?(?<first>\d+)[:h](?<second>[0-5]\d)(?::(?<third>[0-5]\d))?(?<fraction>\.\d+)?"
    + r" ?(?:(?<half>[ap])\.?m\.?)?)?$"
)
# A unit has any length. It has digits only after a letter, as in "l/100 km", so that 120/80 has no unit.
_NUMBER_WITH_UNIT = (
    rf"^(?<number>{CURRENCY}?[^\p{{L}}:]*\d(?:[eE][-+]?\d+)?) ?"
    + r"(?<unit>(?:(?:[°\"'+/(]|[%\p{Sc}]\D)\D*?[23]?|(?:[°\"'+/(%\p{Sc}][^\d\p{L}]*)?\p{L}.*)?)$"
)
NUMERIC_PREFIX = rf"^\W*(?:{CURRENCY}|PT?)?\W*\d"
PREFIXED_AMOUNT = r"^(\p{L}{1,3}\.?) (-?\d[\d.,]*)$"  # kr 1.024 or INR 850; but Lot 12 is a label


def find_unit(column: pl.Series) -> str | None:
    """Return the unit of most of the cells that have a digit, or None. Cells without a digit do not count."""
    if column.dtype != pl.String:
        return DURATION if column.dtype in (pl.Duration, pl.Time) else None
    column = column.filter(column.str.contains(r"\d"))
    sample = column.gather_every(max(1, len(column) // 200))
    is_numeric = sample.str.contains(NUMERIC_PREFIX)
    if _are_amounts(sample.filter(is_prefixed := sample.str.contains(PREFIXED_AMOUNT))):
        is_numeric |= is_prefixed
    if 2 * is_numeric.sum() <= len(sample):
        return None
    return _find_most_common_unit(sample) and _find_most_common_unit(column)


def _are_amounts(prefixed: pl.Series) -> bool:
    """Return whether cells such as `INR 850` have a thousands mark, cents or an ISO currency code, as no label does."""
    if prefixed.is_empty():
        return False
    from babel.numbers import is_currency

    prefixes = prefixed.str.extract(PREFIXED_AMOUNT).unique()
    return prefixed.str.contains(r"\d[.,]\d\d").any() or all(map(is_currency, prefixes))


def _find_most_common_unit(column: pl.Series) -> str | None:
    cells = FactorizedColumn.from_series(column)
    counts = cells.counts * ~cells.match_spellings(MISSING_MARKERS)
    unit_counts = _split_units(cells.values).select("unit", rows=counts).drop_nulls().group_by("unit").sum()
    row_counts = dict(unit_counts.filter(pl.col("rows") > 0).sort("rows", "unit", descending=True).rows())
    most_common = next(filter(None, row_counts), None)
    # A lone m is metres or minutes, and a lone g is grams, unless other multipliers occur in the column.
    units = [most_common, COUNT] if most_common in ("m", "g") else [COUNT, most_common]
    match_counts = {
        unit: sum(count for source_unit, count in row_counts.items() if _get_conversion_factor(source_unit, unit))
        for unit in units
        if unit and most_common
    }
    durations = _match_durations(cells.values)
    is_duration = False if _are_units_ambiguous(cells.values) else ~np.isnan(_compute_seconds(durations, DURATION))
    match_counts[RACE_TIME if _are_race_times(durations) else DURATION] = int((counts * is_duration).sum())
    best = max(match_counts, key=lambda unit: match_counts[unit])
    # Small counts have no multiplier. Other units must be on most cells, as 12A is not 12 among house numbers.
    min_suffixed_count = 0 if best == COUNT else counts.sum() / 2
    has_unit = best in DURATION_UNITS or match_counts[best] - row_counts.get("", 0) > min_suffixed_count
    return best if has_unit and 2 * match_counts[best] > counts.sum() else None


def _are_units_ambiguous(text: pl.Series) -> bool:
    """Return whether values such as 3M occur with 1D or 2W but no hours, so that M is more likely months."""
    patterns = (r"^\d+ ?[ms]$", r"^\d+ ?[dw]$", r"\d ?[h:]")
    has_minutes, has_days, has_hours = (text.str.contains(f"(?i){pattern}").any() for pattern in patterns)
    return has_minutes and has_days and not has_hours


def parse_durations(text: pl.Series) -> np.ndarray:
    """Return seconds, with NaN for a cell that is not a duration."""
    return _compute_seconds(_match_durations(text), DURATION)


def parse_declared_numbers(column: pl.Series, missing: Sequence[str]) -> ParsedNumbers:
    """Parse a column that the config declares numeric: plain numbers, booleans or quantities."""
    numbers = parse_numbers(cast_flags_to_numbers(column), missing)
    return parse_quantities(column, missing, find_unit(column)) if numbers.unparsed_values else numbers


def parse_quantities(column: pl.Series, missing: Sequence[str], unit: str | None) -> ParsedNumbers:
    """Parse `column` in `unit`. A cell whose unit does not convert to `unit` is unparsed."""
    is_duration = unit in DURATION_UNITS
    if unit is None or (column.dtype.is_numeric() and not is_duration):  # the float 1.234 has no ambiguous mark
        return parse_numbers(column, missing)
    if is_duration and column.dtype in (pl.Duration, pl.Time):
        return ParsedNumbers({".": column.cast(pl.Duration("us")).to_physical().to_numpy() / 1e6}, unit=unit)
    cells = FactorizedColumn.from_series(column)
    markers = [*MISSING_MARKERS, *missing]
    is_missing = cells.match_spellings([*markers, *(f"{marker} {unit}" for marker in markers)])  # such as "null bhp"
    if is_duration:
        factors = _compute_seconds(_match_durations(cells.values), unit)
        numbers = pl.repeat("1", len(cells.values), eager=True)
    else:
        parts = _split_units(cells.values)
        factors_by_unit = {name: _get_conversion_factor(name, unit) for name in parts["unit"].drop_nulls().unique()}
        factors = np.array([factors_by_unit.get(name) or np.nan for name in parts["unit"]])
        numbers = parts["number"].fill_null("")
    is_unparsed = np.isnan(factors) & ~is_missing
    numbers = numbers.set(pl.Series(is_missing | is_unparsed), "")
    parsed = parse_formatted_numbers(FactorizedColumn(numbers, cells.codes), missing)
    by_decimal_mark = {mark: values * factors[cells.codes] for mark, values in parsed.by_decimal_mark.items()}
    return replace(
        parsed,
        by_decimal_mark=by_decimal_mark,
        unit=unit,
        unparsed_values=cells.find_examples(is_unparsed) | parsed.unparsed_values,
        unparsed_count=parsed.unparsed_count + int(cells.counts @ is_unparsed),
        missing_markers=set(cells.values.filter(is_missing).str.to_lowercase()),
    )


def _split_units(text: pl.Series) -> pl.DataFrame:
    text = text.str.normalize("NFKC")
    text = text.zip_with(text.str.contains(f"^{CURRENCY}"), text.str.replace(PREFIXED_AMOUNT, "${2} ${1}"))
    feet, inches = text.str.extract_groups(_FEET_AND_INCHES).struct.unnest().cast(pl.Float64, strict=False)
    text = ((12 * feet + inches).cast(pl.String) + " in").fill_null(text)
    return text.str.extract_groups(_NUMBER_WITH_UNIT).struct.unnest()


def _get_conversion_factor(source_unit: str, unit: str) -> float | None:
    """Return the factor that converts `source_unit` to `unit`, or None if they are incompatible."""
    if unit == COUNT:
        return _MULTIPLIERS.get(source_unit.lower()) if source_unit else 1.0
    if _normalize_unit(source_unit) in _INCHES and _normalize_unit(unit) in _INCHES:
        return _INCHES[_normalize_unit(source_unit)] / _INCHES[_normalize_unit(unit)]
    target, source = _split_si_prefix(unit), _split_si_prefix(source_unit)
    if target and source and target[1] == source[1]:
        return source[0] / target[0]
    return 1.0 if not source_unit or _normalize_unit(source_unit) == _normalize_unit(unit) else None


def _split_si_prefix(unit: str) -> tuple[float, str] | None:
    """Split kg into (1000, "g"). The prefix ignores case for bytes, bit rates, hertz, grams, metres and litres."""
    for base in _SI_UNITS:
        if unit.lower().endswith(base):
            prefix = unit[: -len(base)]
            prefix = prefix.upper() if base in ("b", "bps", "hz") else prefix.lower() if base in "gml" else prefix
            if prefix in _PREFIXES:
                return _PREFIXES[prefix], base
    return None


def _normalize_unit(unit: str) -> str:
    normalized = unit.lower().replace(".", "").replace(" ", "")
    return normalized.removesuffix("s") if len(normalized) > 2 else normalized


def _match_durations(text: pl.Series) -> pl.DataFrame:
    text = text.str.to_lowercase().str.replace(_ZONE, "${1}${2}")
    fields = text.str.replace(r"^0$", "0s").str.extract_groups(_DURATION_FIELDS).struct.unnest()
    numbers = pl.exclude("sign", "plus", "half").str.replace(",", ".", literal=True).cast(pl.Float64)
    return fields.with_columns(numbers)


def _are_race_times(durations: pl.DataFrame) -> bool:
    has_seconds = durations["third"].is_not_null()
    short, long = (durations["first"].filter(mask).drop_nulls() for mask in (~has_seconds, has_seconds))
    return bool(len(short) and len(long) and 24 < short.to_numpy().max() < 60 and long.to_numpy().max() < 24)


def _compute_seconds(durations: pl.DataFrame, unit: str) -> np.ndarray:
    first, half = pl.col("first"), pl.col("half")
    first = pl.when(half.is_null()).then(first).otherwise(first % 12 + 12 * (half == "p"))
    is_minutes = pl.col("third").is_null() & (pl.col("fraction").is_not_null() | (unit == RACE_TIME))
    clock_seconds = (first * 60 + pl.col("second")) * pl.when(is_minutes).then(1).otherwise(60)
    clock_seconds += pl.col("third").fill_null(0) + pl.col("fraction").fill_null(0)
    unit_seconds = [pl.col(f"unit{index}") * size for index, size in enumerate(_TIME_UNITS)]
    sign = pl.when(pl.col("sign").is_null()).then(1).otherwise(-1)
    clock_seconds *= pl.when(pl.col("plus").is_null()).then(sign).otherwise(1)  # pandas writes -1 days +23:00:00
    is_duration = pl.coalesce(*unit_seconds, clock_seconds).is_not_null()
    total = pl.when(is_duration).then(sign * pl.sum_horizontal(unit_seconds) + clock_seconds.fill_null(0))
    return durations.select(total).to_series().to_numpy()
