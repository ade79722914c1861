"""Parse dates by their structure, as seconds since 1970, and compute their calendar parts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date

import numpy as np
import polars as pl

from stackrun.config.names import normalize_name
from stackrun.schema.cells import MAX_EXAMPLE_COUNT, MAX_SHORT_LENGTH, MISSING_MARKERS, FactorizedColumn
from stackrun.schema.month_names import (
    MONTH_ABBREVIATIONS,
    find_month_locales,
    has_unknown_words,
    translate_month_names,
)
from stackrun.schema.placeholder_dates import find_placeholder_days, mask_placeholder_dates

DATE_PARTS = ("days", "year", "month", "day", "weekday", "hour")
SERIAL_DATE_RANGE = (3_000, 80_000)  # a spreadsheet's day numbers for the years 1908 to 2119
_SERIAL_OF_1970 = 25_569
_LAST_LIKELY_YEAR = 2045  # a column of two-digit years is assumed to end by this year
_MONTH = f"(?:{'|'.join(MONTH_ABBREVIATIONS)})"  # other names are translated to these
_SHORT_MONTH = rf"^({_MONTH})\.? ?[-/'\u2019]? ?(\d\d)$"  # Nov-20, as spreadsheets show a month
# Patterns that may contain a month name in any language. The names are loaded only for these.
_WORDS = r"\D*(?:[a-zA-Z]{2}[a-zA-Z.]|[\p{L}--\p{ASCII}])\D*"
_NAMED_DAY = (
    rf"^\D*(?:\d\d?{_WORDS}(?:\d\d?\D+)?|\p{{L}}\D*\d\d?\D+)\d{{4}}(?:\D|$)"
    rf"|^\D*(?:[12]\d{{3}}|9999|0001){_WORDS}\d\d?(?:\D|$)"
)
_NAMED_DATE = (
    rf"{_NAMED_DAY}|^\D*\d{{4}}\D+\d\d?{_WORDS}|^\D*\d\d?{_WORDS}\d\d?(?:\D|$)|^{_WORDS}\d\d?\D+\d\d(?:\D|$)"
    rf"|^{_WORDS}(?:19|20)?\d\d(?: ?\P{{ASCII}}+\.?)?$|^(?:19|20)\d\d{_WORDS}$"
)
# Values that no calendar has, which databases and spreadsheets write for a missing date.
_NULL_DATE = (
    r"(?i)^(?:0+(?:[-/.: T]+0+)*Z?|[-+]?infinity"
    r"|(?:0{4}[-/.]00[-/.]00|00[-/.]00[-/.]0{4}|9{4}[-/.]?99[-/.]?99|99[-/.]99[-/.]9{4}"
    r"|1900-01-00|0?0[-/.]0?1[-/.]1900|0?1/0?0/1900)(?:[ T].*)?)$"
)
_BUDDHIST_ERA_OFFSET = 543  # Thai dates have years such as 2565
_MAX_SERIAL, _MAX_UNIX_DAY = 2_958_465, 2_932_896  # 9999-12-31
# Each rewrites one date notation towards the form of `_DATE_FIELDS`: three fields, a time, and a time zone.
_REWRITES = (
    (r"\s+(?:de |of |at )?", " "),
    (r"\p{Cf}|^\p{Thai}+ |พ\.ศ\. ?", ""),  # a direction mark; a Thai weekday or era
    (r"(\d{4}) ?\p{Cyrillic}\.", "${1}"),  # the abbreviation of "year"
    (r" ?[(\[].*[)\]]", ""),  # a weekday, or a zone's name
    (r"(\d)(?:st|nd|rd|th|er)\b", "${1}"),
    (r"[年년月월] ?", "-"),
    (r"[日일] ?|[秒초]", " "),
    (r"[時时시分분] ?", ":"),
    (r"(?:午前|上午|오전) ?([\d:]+)", "${1}am"),
    (r"(?:午後|下午|오후) ?([\d:]+)", "${1}pm"),
    (r"^(.*[a-z].* \d\d?)( \d\d?:\d\d.*) (\d{4})$", "${1} ${3}${2}"),  # the year after the time
    (r"^(\d+)\.0$", "${1}"),
    (r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", "${1}"),  # a range, as pandas writes a week, is its first day
    (r"^10101$", "00010101"),  # as an integer
    (rf"^(\d{{4}})[-., ]+(\d\d?)[-. ]+({_MONTH})", "${1}-${3}-${2}"),  # the day between the year and the month
    (r"^(\d{4})(\d\d)(\d\d)[t _]?(\d\d)(\d\d)(\d\d)?([-+z].*|\.\d+z?)?$", "${1}-${2}-${3} ${4}:${5}:${6}${7}"),
    (r"^(\d{4})(\d\d)(\d\d)($|[t ])", "${1}-${2}-${3}${4}"),
    (rf"^(\d{{4}})[-/., ]+({_MONTH})$", "${1}-${2}-1"),  # a month is its first day
    (r"^(\d{4})[-/ ](\d\d)$|^(\d{4})-(\d\d?)-$", "${1}${3}-${2}${4}-1"),
    (rf"^(?:(\d\d?)/|(\d\d)-|({_MONTH})[-/., ]*)((?:19|20)\d\d)$", "${4}-${1}${2}${3}-1"),
    (_SHORT_MONTH, "1-${1}-${2}"),
    *((rf"^(\d{{4}})[- ]?q{n + 1}$|^q{n + 1}[- /]?(\d{{4}})$", f"${{1}}${{2}}-{3 * n + 1}-1") for n in range(4)),
    (rf"(\d)({_MONTH})(\d)", "${1}-${2}-${3}"),
)
_DATE_FIELDS = (
    rf"^(?:[a-zà-ÿ]+\.?,? )??(?<a>\d{{4}}|\d\d?|{_MONTH})(?<gap>[-/., ]+)(?<b>\d\d?|{_MONTH})"
    r"[-/., ]+(?<c>\d{4}|\d\d?)\.?"
    r"(?:[-t_:, ]+(?<hour>\d\d?)(?:[:.h](?<minute>\d\d?))?(?:[:.](?<second>\d\d?(?:[.,]\d+)?))?:? ?"
    r"(?:(?<half>[ap])\.?m\.?)? ?(?:z|utc|gmt|[a-z]{1,3}t)? ?"
    r"(?:(?<zone>[-+]\d\d?):?(?<zone_minute>\d\d)?)?(?: [a-z]+)?)? ?$"
)
_WEEK = r"^\d{4}-?W\d\d$"
_ISO_FORMATS = {10: "%Y-%m-%d", 16: "%Y-%m-%d %H:%M", 19: "%Y-%m-%d %H:%M:%S"}  # by length
_ISO_TIMESTAMP = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[T ]([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d{1,9})?))?(?:Z|([-+]\d\d:\d\d))?)?", re.ASCII
)
_EPOCH = date(1970, 1, 1)


@dataclass(frozen=True)
class DateStyle:
    """The parsing options of a date column. An option that is None is inferred from the cells."""

    century_start: int | None = None  # two-digit years are in [century_start, century_start + 100)
    year_first: bool | None = None  # 24/01/31 is in 2024
    utc: bool = False  # convert to UTC instead of keeping the local time
    allows_numbers: bool = False  # numbers are spreadsheet serial dates or Unix times
    placeholder_days: tuple[int, ...] | None = None  # days since 1970 that mean a missing value
    month_locales: tuple[str, ...] | None = None  # the languages of the month names


@dataclass
class ParsedDates:
    """A column parsed with the day first and with the month first. NaN is a missing or unparsed cell."""

    by_day_first: dict[bool, np.ndarray]  # seconds since 1970
    style: DateStyle
    day_first: bool | None = None  # None unless the column's own cells determine it
    ambiguous_cell: tuple[int, str] | None = None  # the row and text of a cell whose value depends on the order
    unparsed_values: dict[str, int] = field(default_factory=dict)
    unparsed_count: int = 0
    is_dotted: bool = False  # as in 31.01.2024, where the day comes first unless a cell shows otherwise
    is_century_guessed: bool = False
    placeholders: dict[str, int] = field(default_factory=dict)  # dates that were read as missing, by first row
    ambiguous_month: tuple[int, str] | None = None  # the row and text of a cell whose month depends on the locale

    @property
    def values(self) -> np.ndarray:
        """The seconds under `day_first`, or with the month first if the order is undetermined."""
        return self.by_day_first[bool(self.day_first)]


def is_likely_date(column: pl.Series) -> bool:
    """Return whether most of a sample of `column` looks like dates."""
    if column.dtype != pl.String:
        return column.dtype in (pl.Date, pl.Datetime)
    column = column.drop_nulls()
    if column.gather_every(max(1, len(column) // 100)).str.contains(_NULL_DATE).any():
        column = column.filter(~column.str.contains(_NULL_DATE))  # they can be nearly all rows
    sample = FactorizedColumn.from_series(column.gather_every(max(1, len(column) // 100)))
    counts = sample.counts * ~sample.match_spellings(MISSING_MARKERS)
    text = sample.values.filter(counts > 0)
    counts = counts[counts > 0]

    def is_majority(is_match: pl.Series) -> bool:
        return bool(2 * (counts @ is_match.fill_null(False).to_numpy()) > counts.sum())

    if len(text) and text.str.contains(r"^[\p{L}\p{M}]+\.?(?:[-/]| ?['\u2019])?\d\d$").all():
        return _are_short_months(text)
    if _are_seasons(text) or not is_majority(text.str.contains(r"\d.*\d\d")):
        return False
    fields, locales = _parse_fields(text, None, translate=is_majority(text.str.contains(_NAMED_DATE)))
    # Versions such as 1.2.10, and sizes such as 10 12 14, have three fields too.
    is_short = pl.col("is_short") & pl.col("gap").is_in([".", " ", ",", ", "])
    has_days = pl.col("is_padded") | (pl.col("a").n_unique() > 12)
    is_date = (pl.col("a").is_not_null() & (~is_short | (has_days & (pl.col("gap") == ".")))) | pl.col("is_ambiguous")
    is_decimal = text.cast(pl.Float64, strict=False).is_not_null()
    matches = fields.select(is_date.fill_null(False)).to_series() & ~is_decimal
    matches &= ~_find_false_month_names(text, fields, locales)
    return is_majority(matches | text.str.contains(_WEEK))


def _find_false_month_names(text: pl.Series, fields: pl.DataFrame, locales: tuple[str, ...]) -> pl.Series:
    """Return a mask of values such as `iPad Pro 11 2016`, since many short words are a month in some language.

    The fewer distinct months `text` has, the closer a translated value must be to a standard date.
    """
    months = fields.filter("is_translated").select(pl.when("starts_with_name").then("a").otherwise("b")).to_series()
    month_count = months.drop_nulls().n_unique()
    is_false = pl.repeat(False, len(text), eager=True)
    if len(months) and month_count < 6:
        is_false |= has_unknown_words(text.str.to_lowercase().set(~fields["is_translated"], ""), locales)
    if month_count < 3 and (locales or fields["is_ambiguous"].any()):  # require the name between the day and the year
        is_false |= ~(text.str.contains(_NAMED_DAY) & text.str.contains(r"\d\D*\p{L}\D*\d"))
    return is_false & fields["is_translated"]


def _are_short_months(text: pl.Series) -> bool:
    """Return whether values such as Nov-20 are months: not codes such as set-12, and not days of a month."""
    numbers = text.str.tail(2).cast(pl.Float64, strict=False).to_numpy()
    word_count = text.str.replace_all(r"\P{L}", "").n_unique()
    if word_count <= 3 or (numbers.min() >= 1 and numbers.max() <= 31 and np.ptp(numbers) >= 25):
        return False
    months = _parse_fields(text, None)[0]["b"]
    return not months.has_nulls() and months.n_unique() > 3


def _are_seasons(text: pl.Series) -> bool:
    """Return whether `text` holds consecutive years such as 2012/13, of which some cannot be a year and a month."""
    years = text.str.extract_groups(r"^\d\d(\d\d)[-/](\d\d)$").struct.unnest().cast(pl.Int32, strict=False)
    return ((years["2"] - years["1"]) % 100).eq_missing(1).all() and not years["2"].is_between(1, 12).all()


def parse_dates(column: pl.Series, missing: Sequence[str], style: DateStyle | None = None) -> ParsedDates:
    style = style or DateStyle()
    if column.dtype in (pl.Date, pl.Datetime):
        timestamps = column.dt.replace_time_zone(None) if column.dtype == pl.Datetime and not style.utc else column
        seconds = timestamps.dt.epoch("ms").cast(pl.Float64).to_numpy() / 1000
        parsed = ParsedDates({True: seconds, False: seconds}, style)
    elif (iso_seconds := _parse_short_iso_column(column, missing, style.utc)) is not None:
        parsed = ParsedDates({True: iso_seconds, False: iso_seconds}, style)
    else:
        parsed = _parse_text(FactorizedColumn.from_series(column), missing, style)
    seconds = parsed.values
    placeholder_days = find_placeholder_days(seconds) if style.placeholder_days is None else style.placeholder_days
    parsed.by_day_first = {
        key: mask_placeholder_dates(value, placeholder_days) for key, value in parsed.by_day_first.items()
    }
    masked = parsed.values
    if len(rows := np.flatnonzero(np.isnan(masked) & ~np.isnan(seconds))):
        first_rows = rows[np.unique(seconds[rows] // 86400, return_index=True)[1][:MAX_EXAMPLE_COUNT]]
        parsed.placeholders = {str(column[row]): row for row in first_rows.tolist()}
    parsed.style = replace(parsed.style, placeholder_days=placeholder_days)
    if parsed.style.century_start is None:
        parsed.style = _infer_century(parsed.style, _get_year_range(masked))
    return parsed


def _parse_short_iso_column(column: pl.Series, missing: Sequence[str], utc: bool) -> np.ndarray | None:
    """Fast path for a few cells that are all ISO 8601 or empty. Return None if `column` needs the full parser."""
    if len(column) > MAX_SHORT_LENGTH or column.dtype not in (pl.String, pl.Null):
        return None
    seconds, markers = np.full(len(column), np.nan), set(map(normalize_name, missing))
    for row, cell in enumerate(column.to_list()):
        if not cell:
            continue
        if not (match := _ISO_TIMESTAMP.fullmatch(cell)) or (utc and match[5]) or cell.lower() in markers:
            return None
        day, hour, minute, second, _ = match.groups("0")
        try:
            days = (date.fromisoformat(day) - _EPOCH).days
        except ValueError:
            return None
        seconds[row] = days * 86400.0 + ((int(hour) * 60 + int(minute)) * 60 + float(second))
    return seconds


def _parse_text(cells: FactorizedColumn, missing: Sequence[str], style: DateStyle) -> ParsedDates:
    is_missing = cells.match_spellings([*MISSING_MARKERS, *missing])
    fast_seconds = np.fmin(_parse_iso(cells.values, style.utc), _parse_iso_weeks(cells.values))
    if style.allows_numbers:
        fast_seconds = np.where(np.isnan(fast_seconds), _parse_numeric_dates(cells.values), fast_seconds)
    remaining = np.flatnonzero(np.isnan(fast_seconds) & ~is_missing)
    is_missing[remaining] = cells.values.gather(remaining).str.contains(_NULL_DATE).to_numpy()
    fast_seconds[is_missing], remaining = np.nan, remaining[~is_missing[remaining]]
    day_first, month_first, parsed = fast_seconds, fast_seconds.copy(), ParsedDates({}, style)
    if len(remaining):
        fields, locales = _parse_fields(cells.values.gather(remaining), style.month_locales)
        if style.placeholder_days != ():  # earlier run formats have none, and read 01/01/0001 as 2001
            fields = fields.with_columns(has_short_year=pl.col("has_short_year") & ~pl.col("has_padded_year"))
        parsed = _infer_year_style(fields, fast_seconds, replace(style, month_locales=locales))
        day_first[remaining] = month_first[remaining] = _compute_seconds(fields, True, parsed.style)
        if fields["is_order_ambiguous"].any():
            month_first[remaining] = _compute_seconds(fields, False, parsed.style)
        parsed.is_dotted = bool(fields.filter("is_order_ambiguous")["gap"].str.starts_with(".").any())
        if len(ambiguous := remaining[fields["is_ambiguous"].to_numpy()]):
            parsed.ambiguous_month = cells.find_first_cell(np.isin(np.arange(len(fast_seconds)), ambiguous))
    parsed.by_day_first = {True: day_first[cells.codes], False: month_first[cells.codes]}
    day_only_count = (~np.isnan(day_first) & np.isnan(month_first)).sum()
    month_only_count = (~np.isnan(month_first) & np.isnan(day_first)).sum()
    if day_only_count or month_only_count:
        parsed.day_first = bool(day_only_count > month_only_count)
    elif (is_ambiguous := ~np.isnan(day_first) & (day_first != month_first)).any():
        parsed.ambiguous_cell = cells.find_first_cell(is_ambiguous)
    is_unparsed = np.isnan(day_first if parsed.day_first else month_first) & ~is_missing
    parsed.unparsed_count, parsed.unparsed_values = int(cells.counts @ is_unparsed), cells.find_examples(is_unparsed)
    return parsed


def _parse_iso(text: pl.Series, utc: bool) -> np.ndarray:
    """Fast path: parse ISO 8601 dates with one call. Other values are NaN."""
    zone = "Z?" if utc else r"(?:Z|[-+]\d\d:\d\d)?"
    is_iso = text.str.contains(rf"^\d{{4}}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d{zone})?)?$")
    seconds = np.full(len(text), np.nan)
    local_times = text.filter(is_iso).str.head(19).str.replace("T", " ", literal=True)
    if len(local_times) and (time_format := _ISO_FORMATS.get(len(local_times[0]))):
        timestamps = local_times.str.to_datetime(time_format, time_unit="ms", strict=False, cache=False)
        seconds[is_iso.to_numpy()] = timestamps.dt.epoch("s").cast(pl.Float64).to_numpy()
    return seconds


def _parse_iso_weeks(text: pl.Series) -> np.ndarray:
    """Parse a week such as 2024-W05 as its Monday."""
    if not text.str.contains("W", literal=True).any():
        return np.full(len(text), np.nan)
    mondays = (text.str.replace("-", "", literal=True) + "1").str.to_date("%GW%V%u", strict=False)
    return mondays.dt.epoch("s").cast(pl.Float64).to_numpy()


def _parse_numeric_dates(text: pl.Series) -> np.ndarray:
    """Parse serial dates, Unix seconds and Unix milliseconds, which are distinguished by their disjoint ranges."""
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
    ranges = [
        (low <= numbers) & (numbers <= high) for low, high in ((61, SERIAL_DATE_RANGE[1]), (1e8, 1e10), (1e11, 1e13))
    ]
    seconds = np.select(ranges, [np.round((numbers - _SERIAL_OF_1970) * 86400), numbers, numbers / 1000], np.nan)
    # The common placeholders are outside those ranges: the first days of a spreadsheet, and 9999-12-31.
    is_serial = np.isin(np.floor(numbers), (1, 2, _MAX_SERIAL))
    is_max_time = (numbers // 86400 == _MAX_UNIX_DAY) | (numbers // 86_400_000 == _MAX_UNIX_DAY)
    return np.select([is_serial, is_max_time], [(numbers - _SERIAL_OF_1970) * 86400, _MAX_UNIX_DAY * 86400], seconds)


def _match_fields(text: pl.Series) -> pl.DataFrame:
    """Return the groups of `_DATE_FIELDS`, which are null for a value that is not a date."""
    groups = text.str.extract_groups(_DATE_FIELDS).struct.unnest()
    if not len(unmatched := (groups["a"].is_null() & text.is_not_null()).arg_true()):
        return groups
    rewritten = text.gather(unmatched).str.normalize("NFKC")
    for pattern, replacement in _REWRITES:
        rewritten = rewritten.str.replace_all(pattern, replacement)
    return _scatter_rows(groups, unmatched, rewritten.str.extract_groups(_DATE_FIELDS).struct.unnest())


def _scatter_rows(frame: pl.DataFrame, indices: pl.Series, rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column.scatter(indices, rows[column.name]) for column in frame])


def _parse_fields(
    text: pl.Series, locales: tuple[str, ...] | None, translate: bool = True
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return each date's three fields as the numbers a, b and c, with its time and zone in seconds, and the locales.

    If `locales` is None, they are inferred from the month names in `text`. Without `translate`, only English
    abbreviations are month names.
    """
    text = text.str.to_lowercase()
    groups = _match_fields(text).with_columns(is_ambiguous=False, is_translated=False)
    unmatched = groups["a"].is_null().arg_true()
    if translate and len(unmatched := unmatched.filter(text.gather(unmatched).str.contains(_NAMED_DATE))):
        named = text.gather(unmatched)
        locales = find_month_locales(named) if locales is None else locales
        translated, is_ambiguous = translate_month_names(named, locales)
        translated_groups = _match_fields(translated).with_columns(is_ambiguous=is_ambiguous, is_translated=True)
        groups = _scatter_rows(groups, unmatched, translated_groups)

    def parse_field(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)

    def is_name(name: str) -> pl.Expr:
        return pl.col(name).str.contains(r"^\D")

    def parse_month_or_number(name: str) -> pl.Expr:
        return pl.col(name).replace_strict(
            MONTH_ABBREVIATIONS, range(1, 13), default=parse_field(name), return_dtype=pl.Float64
        )

    hour, minute, second, zone, zone_minute = (
        parse_field(name).fill_null(0) for name in ("hour", "minute", "second", "zone", "zone_minute")
    )
    hour_24 = pl.when(pl.col("half").is_null()).then(hour).otherwise(hour % 12 + 12 * (pl.col("half") == "p"))
    a, b, c = (pl.col(name).str.len_bytes() for name in "abc")
    starts_with_year, has_name = (a == 4) & ~is_name("a"), is_name("a") | is_name("b")
    fields = groups.select(
        "gap",
        "is_ambiguous",
        "is_translated",
        a=pl.when((c > 1) | starts_with_year).then(parse_month_or_number("a")),
        b=parse_month_or_number("b"),
        c=parse_field("c") - _BUDDHIST_ERA_OFFSET * (text.str.contains(r"\p{Thai}") & (parse_field("c") > 2400)),
        starts_with_year=starts_with_year,
        starts_with_name=is_name("a"),
        is_order_ambiguous=~starts_with_year & ~has_name,  # the day could be the first field or the second
        is_short=~starts_with_year & ~has_name & (c < 4),
        has_short_year=~starts_with_year & (parse_field("c") < 100),
        has_padded_year=c == 4,
        is_padded=(a == 2) & (b == 2),
        clock=pl.when((hour <= 24) & (minute < 60) & (second < 61)).then((hour_24 * 60 + minute) * 60 + second),
        zone=(zone * 60 + zone_minute * (1 - 2 * pl.col("zone").str.starts_with("-").fill_null(False))) * 60,
    )
    return fields, locales or ()


def _get_year_range(seconds: np.ndarray) -> np.ndarray:
    bounds = np.array([np.fmin.reduce(seconds, initial=np.inf), np.fmax.reduce(seconds, initial=-np.inf)])
    return compute_date_part(bounds, "year") if np.isfinite(bounds).all() else np.empty(0)


def _infer_century(style: DateStyle, years: np.ndarray) -> DateStyle:
    """Unless `style` has a century, center one on `years`, ignoring placeholders such as 0001 and 9999."""
    years = years[(years > 1000) & (years < 3000)]
    if style.century_start is not None or not len(years):
        return style
    return replace(style, century_start=int(max((years.min() + years.max()) // 2 - 49, years.max() - 99)))


def _infer_year_style(fields: pl.DataFrame, other_seconds: np.ndarray, style: DateStyle) -> ParsedDates:
    """Return a result with no values, whose style has the position and the century of two-digit years."""
    if style.year_first is None:
        style = replace(style, year_first=_is_year_first(fields.filter("is_short")))
    year_field = fields.select(pl.when(_has_year_first(style)).then("a").otherwise("c")).to_series()
    short_years = year_field.filter(fields["has_short_year"]).drop_nulls().unique().sort().to_numpy()
    if len(short_years):  # January 1, December 30 and December 31 may be placeholders, so they are no evidence
        day_times_month = pl.col("b") * pl.when(_has_year_first(style)).then("c").otherwise("a")
        is_evidence = ~fields.select(day_times_month.is_in([1.0, 360.0, 372.0])).to_series()
        is_other_evidence = ~np.isin(
            compute_date_part(other_seconds, "day") * compute_date_part(other_seconds, "month"), (1, 360, 372)
        )
        years = year_field.filter(is_evidence).drop_nulls().to_numpy()
        style = _infer_century(style, np.r_[_get_year_range(other_seconds[is_other_evidence]), years])
    if style.century_start is not None or not len(short_years):
        return ParsedDates({}, style)
    # Assume that the years are one range, which starts after the largest gap between them.
    largest_gap = int(np.diff(short_years, append=short_years[0] + 100).argmax())
    last = _LAST_LIKELY_YEAR - (_LAST_LIKELY_YEAR - short_years[largest_gap]) % 100
    first = last - (short_years[largest_gap] - short_years[(largest_gap + 1) % len(short_years)]) % 100
    return ParsedDates({}, _infer_century(style, np.array([first, last])), is_century_guessed=True)


def _is_year_first(short_dates: pl.DataFrame) -> bool:
    """Return whether the first field is too large for a day, or has a narrow range while the last has most days."""
    first, last = (short_dates[name].drop_nulls().unique().to_numpy() for name in "ac")
    if not len(first) or last.max() > 31 or last.min() < 1 or (short_dates["b"] > 12).any():
        return False
    return bool(first.max() > 31 or (first.max() > 12 and np.ptp(first) < 15 and len(last) > 20))


def _has_year_first(style: DateStyle) -> pl.Expr:
    return pl.col("starts_with_year") | (pl.col("is_short") & bool(style.year_first))


def _compute_seconds(fields: pl.DataFrame, day_first: bool, style: DateStyle) -> np.ndarray:
    year_first = _has_year_first(style)
    month_first = ~year_first & (pl.col("starts_with_name") | (pl.col("is_order_ambiguous") & (not day_first)))
    year, start = pl.when(year_first).then("a").otherwise("c"), style.century_start or _LAST_LIKELY_YEAR - 99
    year = pl.when("has_short_year").then(start + (year - start) % 100).otherwise(year)
    month = pl.when(month_first).then("a").otherwise("b")
    day = pl.when(year_first).then("c").when(month_first).then("b").otherwise("a")
    text = pl.concat_str([part.cast(pl.Int32) for part in (year, month, day)], separator="-")
    days = text.str.to_date("%Y-%m-%d", strict=False).dt.epoch("d")
    return fields.select(days * 86400.0 + pl.col("clock") - pl.col("zone") * style.utc).to_series().to_numpy()


def compute_date_part(seconds: np.ndarray, part: str) -> np.ndarray:
    if part in ("days", "hour"):
        return seconds / 86400 if part == "days" else seconds % 86400 / 3600
    days = np.floor(seconds / 86400)
    if part == "weekday":
        return (days + 3) % 7 + 1
    is_missing = np.isnan(days)
    dates = np.where(is_missing, 0, days).astype(np.int64).view("datetime64[D]")
    months = dates.astype("datetime64[M]")
    if part == "day":
        values = (dates - months).view(np.int64) + 1
    else:
        values = months.view(np.int64) % 12 + 1 if part == "month" else months.view(np.int64) // 12 + 1970
    return np.where(is_missing, np.nan, values)
