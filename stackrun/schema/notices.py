"""Warn about each uncertain inference on the training data, and name the config key that overrides it."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

import numpy as np

from stackrun.config.names import normalize_name
from stackrun.config.specs import Config, DatasetSpec
from stackrun.core.task import Targets
from stackrun.errors import Notice, format_list
from stackrun.schema.cells import FactorizedColumn, as_text
from stackrun.schema.conventions import ParsedColumn
from stackrun.schema.dates import SERIAL_DATE_RANGE, ParsedDates, compute_date_part
from stackrun.schema.definition import Column
from stackrun.schema.long_codes import UNIX_SECONDS_RANGE
from stackrun.schema.mixed_numbers import are_formatted_numbers, are_names_or_codes, parse_mixed_numbers
from stackrun.schema.numbers import CURRENCY, ParsedNumbers, is_zero_padded
from stackrun.schema.roles import is_named_like_id
from stackrun.schema.table import Table

_DATE_NAME = re.compile(
    r"(?i)(?<!i)(?<!man)date|datum|fecha|timestamp|born|birth(?![\W_]*w)|日付|日期|날짜|일자"  # not candidate
    r"|(^|[\W_])(day|dob|dt|when|(at|on)$)($|[\W_])"
)
# Names that may describe an event, and generic names such as col1.
_POSSIBLE_DATE_NAME = re.compile(
    r"(?i)(^|[\W_])(start|end|from|to|until|since|due|last|first|period|week|month|time|expiry|signup|[a-z]{2,}[^e]ed)$"
    r"|^([a-z]|col(umn)?|var|field|feature|unnamed)?[\W_]*\d*$"
)
_RECENT_SERIAL_RANGE = (36_526, 49_310)  # the years 2000 to 2034
_UNIX_TIMES = "Unix times"
_BIN_COUNT = 8
_MAX_COMPARED_LEVEL_COUNT = 100  # among more levels, some are similar by chance


def iter_file_notices(table: Table, spec: DatasetSpec) -> Iterator[Notice]:
    yield from table.notices
    if not spec.encoding and table.legacy_encoding:
        text = f"{table.source} is not UTF-8, and was read as {table.encoding}. If that is wrong, set dataset.encoding."
        yield Notice("guessed_encoding", text)


def iter_column_notices(
    table: Table, columns: list[Column], parsed_columns: Mapping[str, ParsedColumn], config: Config
) -> Iterator[Notice]:
    spec = config.dataset
    for column in columns:
        name, parsed = column.name, parsed_columns.get(column.name)
        if parsed is None or column.is_among([*spec.numbers, *spec.categories, *spec.texts]):
            continue
        if column.role == "id" and not is_named_like_id(name):
            yield Notice("guessed_id", f"{name!r} is left out as an id: {column.reason}.")
        yield from _warn_about_similar_levels(column)
        if isinstance(parsed, ParsedDates):
            yield from _warn_about_dates(name, parsed)
        elif isinstance(parsed, ParsedNumbers) and column.role == "number":
            yield from _warn_about_numeric_dates(column, parsed, config)
            yield from _warn_about_mixed_currencies(table, name, parsed)
        elif isinstance(parsed, FactorizedColumn) and column.role != "constant":
            yield from _warn_about_numeric_labels(column, parsed, table, spec)


def _warn_about_similar_levels(column: Column) -> Iterator[Notice]:
    levels_by_key: dict[str, list[str]] = {}
    for level in column.levels if len(column.levels) <= _MAX_COMPARED_LEVEL_COUNT else ():
        levels_by_key.setdefault(normalize_name(unicodedata.normalize("NFKC", level)).removesuffix("."), []).append(
            level
        )
    similar = [" and ".join(map(repr, levels)) for key, levels in levels_by_key.items() if len(key) > 1 and levels[1:]]
    if similar:
        text = f"In {column.name!r}, these similar spellings count as separate categories: {format_list(similar, 3)}."
        yield Notice("alike_levels", text)


def _warn_about_dates(name: str, parsed: ParsedDates) -> Iterator[Notice]:
    if parsed.placeholders:
        cells = format_list(map(repr, parsed.placeholders))
        text = f"In {name!r}, these placeholders are far from the other dates, and are read as missing: {cells}."
        yield Notice("placeholder_dates", text)
    if parsed.is_century_guessed:
        years = compute_date_part(np.fmin(*parsed.by_day_first.values()), "year")
        yield Notice(
            "guessed_century",
            f"{name!r} has two-digit years, so the century is a guess. They are read as {np.nanmin(years):.0f} to "
            f"{np.nanmax(years):.0f}. To change that, set dataset.century_start to the earliest year that they could "
            "mean.",
        )


def _warn_about_mixed_currencies(table: Table, name: str, parsed: ParsedNumbers) -> Iterator[Notice]:
    if len(parsed.by_decimal_mark) == 1:  # plain numbers
        return
    currencies = as_text(table.get_column(name)).str.extract(f"({CURRENCY})").drop_nulls().unique().sort()
    if len(currencies) > 1:
        yield Notice(
            "mixed_currencies",
            f"{name!r} has amounts in {format_list(currencies)}. They are read as plain numbers, and are not "
            "converted. If these are different currencies, convert them to one.",
        )


def _warn_about_numeric_dates(column: Column, parsed: ParsedNumbers, config: Config) -> Iterator[Notice]:
    kind = _detect_numeric_dates(column.name, parsed)
    # A forecast derives calendar features from the Unix times in dataset.time.
    if not kind or (kind == _UNIX_TIMES and column.is_among([config.dataset.time or ""])):
        return
    if kind == _UNIX_TIMES and config.derives_features:
        effect = ". Only models that derive calendar features read it as dates. To read dates for all"
    else:
        effect = ", and is read as plain numbers. To read dates"
    yield Notice("likely_dates", f"{column.name!r} looks like dates saved as {kind}{effect}, list it in dataset.dates.")


def _detect_numeric_dates(name: str, parsed: ParsedNumbers) -> str | None:
    """Return a description of the date encoding that the numbers probably are, or None."""
    values = parsed.values

    def is_within(low: float, high: float, scale: float = 1) -> bool:
        return not any((part < low * scale).any() or (part > high * scale).any() for part in (values[:100], values))

    if parsed.unit:
        return None
    if not _DATE_NAME.search(name):
        is_serial = is_within(*_RECENT_SERIAL_RANGE) and _are_likely_serial_dates(name, values)
    elif not (is_serial := is_within(*SERIAL_DATE_RANGE)):  # seconds or milliseconds
        return _UNIX_TIMES if is_within(*UNIX_SECONDS_RANGE) or is_within(*UNIX_SECONDS_RANGE, 1000) else None
    return "a spreadsheet's day numbers" if is_serial else None


def _are_likely_serial_dates(name: str, values: np.ndarray) -> bool:
    """Test for evidence other than the range, because salaries and prices overlap with recent serial dates."""
    values = values[~np.isnan(values)]
    days, seconds = np.unique(np.floor(values)), values % 1 * 86_400
    if len(days) < 2 or not (days % 5).any():  # amounts are often round
        return False
    is_cents = np.allclose(values, values.round(2), rtol=0, atol=1e-7)
    if not is_cents and np.allclose(seconds, seconds.round(), rtol=0, atol=0.1):  # times of day
        return True
    steps = np.diff(values)
    is_sorted = len(days) >= 20 and ((steps >= 0).all() or (steps <= 0).all())
    skips_weekdays = len(days) >= 40 and len(np.unique(days % 7)) <= 5  # weekly, or business days
    return bool(is_sorted or skips_weekdays or _POSSIBLE_DATE_NAME.search(name))


def _warn_about_numeric_labels(
    column: Column, cells: FactorizedColumn, table: Table, spec: DatasetSpec
) -> Iterator[Notice]:
    """Warn about a column that is read as labels although its cells may be numbers."""
    values, name = table.get_column(column.name), column.name
    if is_zero_padded(values) or (column.role == "id" and is_named_like_id(name)):
        return
    mixed = parse_mixed_numbers(values, cells, spec.missing)
    if mixed and mixed.is_numeric:
        text = f"{name!r} is read as codes, because its integers are too long for a model's floats."
        yield Notice("long_codes", f"{text} If they are amounts, list it in dataset.numbers.")
        return
    if mixed and mixed.is_ambiguous:
        reason = f"it also holds {mixed.format_unparsed()}"
    elif are_formatted_numbers(cells) and not are_names_or_codes(cells):
        reason = f"cells such as {cells.values.filter(cells.values != '')[0]!r:.40} have no common unit"
    else:
        return
    yield Notice(
        "likely_numbers",
        f"{name!r} is not read as numbers, as {reason}. Correct such cells, or list them in dataset.missing. "
        "If the values are codes, list the column in dataset.categories.",
    )


def get_id_sort_keys(columns: list[Column], parsed_columns: Mapping[str, ParsedColumn]) -> dict[str, np.ndarray]:
    """Return a numeric sort key for each row of each inferred id column."""
    sort_keys = {}
    for name in (column.name for column in columns if column.role == "id"):
        parsed = parsed_columns.get(name)
        if isinstance(parsed, ParsedNumbers):
            sort_keys[name] = parsed.values
        elif isinstance(parsed, FactorizedColumn) and len(parsed.values) <= 100_000:
            sort_keys[name] = parsed.values.rank().to_numpy()[parsed.codes]
    return sort_keys


def warn_about_predictive_ids(
    sort_keys: Mapping[str, np.ndarray], rows: np.ndarray, targets: Targets
) -> Iterator[Notice]:
    """`rows` are the indices into each of `sort_keys` that correspond to `targets`."""
    step = max(1, len(rows) // 10_000)
    for name, values in sort_keys.items():
        if _are_associated(values[rows[::step]], targets.values[::step]):
            yield Notice(
                "telling_id",
                f"{name!r} is left out as an id, but it is related to the target. If it is a measurement, list it in "
                "dataset.numbers. If it shows the order in time, name it in dataset.time. "
                "If the file is only sorted by the target, you can ignore this.",
            )


def _are_associated(first: np.ndarray, second: np.ndarray) -> bool:
    """Run a chi-squared test on quantile bins, with a threshold of more than four standard deviations."""

    def bin_values(values: np.ndarray) -> np.ndarray:
        bins = np.searchsorted(np.sort(values), values) * _BIN_COUNT // len(values)
        return np.unique(values if len(np.unique(values)) <= _BIN_COUNT else bins, return_inverse=True)[1]

    rows, columns = bin_values(first), bin_values(second)
    observed = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(observed, (rows, columns), 1)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / len(first)
    degrees_of_freedom = (observed.shape[0] - 1) * (observed.shape[1] - 1)
    threshold = degrees_of_freedom + 4 * (2 * degrees_of_freedom) ** 0.5 + 5 + len(first) / 100
    return bool(((observed - expected) ** 2 / expected).sum() > threshold)
