"""Infer the role of one column from its name and its cells."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from stackrun.schema.cells import (
    AMBIGUOUS_MISSING_MARKERS,
    MISSING_MARKERS,
    NULL_MARKERS,
    FactorizedColumn,
    sort_labels,
)
from stackrun.schema.conventions import Conventions, ParsedColumn
from stackrun.schema.dates import DATE_PARTS, DateStyle, ParsedDates, compute_date_part, is_likely_date, parse_dates
from stackrun.schema.definition import Column
from stackrun.schema.mixed_numbers import parse_mixed_numbers
from stackrun.schema.numbers import ParsedNumbers, is_likely_numeric, is_zero_padded, parse_numbers
from stackrun.schema.percentages import describe_percentages
from stackrun.schema.table import UNNAMED_PREFIX, Table

MAX_LEVEL_COUNT = 50_000  # rarer values are treated as unknown
_MIN_ID_ROW_COUNT = 20  # in fewer rows, all values may differ by chance
_MIN_DATE_COUNT = 5  # fewer distinct values may be codes as well as dates
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|index|idx)([\W_]|$))|[a-z](Id|ID)$|(?i:^(row.?(name|number)s?|unnamed.*))$"
)
_MEASUREMENT_NAME = re.compile(r"(?i)[^\W_][\W_]+index|index[\W_]+[^\W_]|^key[\W_]+[^\W_]")  # price_index, key_rate
_PANDAS_INDEX_NAME = re.compile(r"__index_level_\d+__")  # an unnamed index, as Parquet stores it
# Scripts without spaces between words, each with the approximate number of letters in two words.
_UNSPACED_SCRIPTS = {r"[\p{Han}\p{Hiragana}\p{Katakana}]": 4, r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]": 8}
# Trees store features as float32, and scikit-learn's treat numbers within 1e-7 of each other as equal.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-5, 1e18


def is_named_like_id(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def parse_column(column: pl.Series, missing: Sequence[str], style: DateStyle | None = None) -> ParsedColumn:
    """Parse `column` as dates, numbers or labels. The result lists any unparsed cells, for the caller to reject."""
    # Most columns start with plain numbers, and need no sampling.
    looks_numeric = column.dtype == pl.String and column.head(20).cast(pl.Float64, strict=False).is_finite().sum() > 10
    numbers = None
    if not looks_numeric and is_likely_date(column):
        dates = parse_dates(column, missing, style)
        if 10 * dates.unparsed_count <= len(column) or len(dates.unparsed_values) == 1 or dates.ambiguous_month:
            return dates
    elif looks_numeric or is_likely_numeric(column):
        numbers = parse_numbers(column, missing)
        if not numbers.unparsed_values:
            return numbers
    cells = FactorizedColumn.from_series(column)
    mixed = parse_mixed_numbers(column, cells, missing, numbers)
    return mixed.parsed if mixed and mixed.is_numeric else cells


def parse_time_column(column: pl.Series, missing: Sequence[str], style: DateStyle) -> ParsedColumn:
    """Like `parse_column`, but also detect dates that consist only of digits."""
    parsed = parse_column(column, missing, style)
    if isinstance(parsed, ParsedNumbers) and not parsed.unit and _are_compact_dates(parsed.values):
        dates = parse_dates(column, missing, style)
        return parsed if dates.unparsed_values else dates
    return parsed


def parse_feature_column(column: pl.Series, missing: Sequence[str], style: DateStyle) -> ParsedColumn:
    """Like `parse_time_column`, but treat zero-padded numbers as labels."""
    parsed = parse_time_column(column, missing, style)
    is_plain = isinstance(parsed, ParsedNumbers) and not parsed.unit and not parsed.decimal_mark
    return FactorizedColumn.from_series(column) if is_plain and is_zero_padded(column) else parsed


def _are_compact_dates(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are dates such as 20240131, optionally followed by a time."""
    for sample in (numbers[:100], numbers):
        days = np.where(sample >= 1e13, sample / 1e6, np.where(sample >= 1e11, sample / 1e4, sample))
        is_outside = (days < 1900_01_01) | (days > 2100_12_31)
        if len(np.unique(sample[is_outside])) >= _MIN_DATE_COUNT:  # fewer may be placeholders, such as 99991231 and 0
            return False
    return len(np.unique(numbers[~np.isnan(numbers) & ~is_outside])) >= _MIN_DATE_COUNT


def describe_column(
    name: str, parsed: ParsedColumn, table: Table, conventions: Conventions, declared_role: str | None
) -> Column:
    """Return the schema entry of the column `name`. A column with a `declared_role` is never an id."""
    if isinstance(parsed, FactorizedColumn):
        return _describe_labels(name, parsed, conventions, declared_role, table.categories.get(name))
    values = conventions.resolve_values(parsed, table, name, conventions.spec.day_first)
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(minimum):
        return Column(name, "constant", "it is empty")
    if minimum == maximum and not declared_role and not np.isnan(values).any():
        return Column(name, "constant", "every row has the same value")
    if isinstance(parsed, ParsedDates):
        return _describe_dates(name, parsed, values, conventions)
    if not declared_role and _is_row_id(name, values, table):
        return Column(name, "id", "it numbers the rows; list it in dataset.numbers to use it")
    is_flag = bool(minimum >= 0 and maximum <= 1 and not (values[:100] % 1 > 0).any() and not np.nansum(values % 1))
    column = Column(name, "number", is_flag=is_flag, exponent=_choose_exponent(values, float(max(maximum, -minimum))))
    return describe_notation(column, parsed, values, table, conventions)


def describe_notation(
    column: Column, parsed: ParsedNumbers, values: np.ndarray, table: Table, conventions: Conventions
) -> Column:
    """Return `column` with the unit, decimal mark and use of percent signs of its training cells."""
    column = conventions.describe_decimal_mark(replace(column, unit=parsed.unit), parsed, table)
    return describe_percentages(column, parsed, values, table)


def describe_as_feature(name: str, parsed: ParsedColumn, table: Table, conventions: Conventions) -> Column:
    """Like `describe_column`, but give an id or a constant column a feature role."""
    column = describe_column(name, parsed, table, conventions, "feature")
    if column.role != "constant":
        return column
    if isinstance(parsed, FactorizedColumn):
        return Column(name, "category", levels=sort_labels(parsed.canonical))
    return Column(name, "date", parts=["days"]) if isinstance(parsed, ParsedDates) else Column(name, "number")


def _choose_exponent(values: np.ndarray, max_magnitude: float) -> int:
    """Return the power of two that scales very small or very large `values` to about 1, which is lossless."""
    if not max_magnitude or _MIN_MAGNITUDE <= max_magnitude <= _MAX_MAGNITUDE:
        return 0
    magnitudes = np.abs(values)
    median = np.quantile(magnitudes[magnitudes > 0], 0.5, method="lower")
    return 0 if _MIN_MAGNITUDE <= median <= _MAX_MAGNITUDE**0.5 else -int(np.frexp(median)[1])


def _describe_dates(name: str, parsed: ParsedDates, seconds: np.ndarray, conventions: Conventions) -> Column:
    distinct = np.unique(seconds[~np.isnan(seconds)])
    parts = [part for part in DATE_PARTS if np.ptp(compute_date_part(distinct, part)) > 0] or ["days"]
    day_first = conventions.spec.day_first if parsed.day_first is None else parsed.day_first
    is_order_fixed = conventions.spec.day_first is not None or day_first != (parsed.is_dotted or conventions.day_first)
    return Column(
        name,
        "date",
        parts=parts,
        day_first=day_first if is_order_fixed else None,
        year_first=bool(parsed.style.year_first),
        century_start=parsed.style.century_start,
        placeholder_days=list(parsed.style.placeholder_days or ()),
        month_locales=list(parsed.style.month_locales or ()),
    )


def _is_row_id(name: str, values: np.ndarray, table: Table) -> bool:
    if _PANDAS_INDEX_NAME.fullmatch(name) and (values % 1 == 0).all():  # it may have gaps and duplicates
        return True
    is_first = name == table.frame.to_series(0).name and table.frame.width > 2 and len(values) >= _MIN_ID_ROW_COUNT
    if is_first and values[0] in (0, 1) and (np.diff(values) == 1).all():
        return True
    if is_first and name.lower().startswith("unnamed") and (np.diff(values) == 1).mean() > 0.9:  # concatenated frames
        return True
    has_id_name = is_named_like_id(name) or name.startswith(UNNAMED_PREFIX)
    if not (has_id_name and (values % 1 == 0).all() and len(np.unique(values)) == len(values)):
        return False
    return not _MEASUREMENT_NAME.search(name) or bool(np.ptp(values) < 2 * len(values))


def get_missing_markers(cells: FactorizedColumn, conventions: Conventions) -> set[str]:
    """Return the missing-value markers for a column of labels. If it has empty cells, NA is a label."""
    markers = {*NULL_MARKERS, *conventions.missing_markers, *conventions.spec.missing} - {"unknown"}
    return markers if (cells.values == "").any() else markers | AMBIGUOUS_MISSING_MARKERS


def _describe_labels(
    name: str, cells: FactorizedColumn, conventions: Conventions, declared_role: str | None, order: Sequence[str] | None
) -> Column:
    if declared_role == "text":
        return Column(name, "text")
    labels = cells.canonical.set(pl.Series(cells.match_spellings(get_missing_markers(cells, conventions))), "")
    counts = pl.DataFrame({"label": labels, "rows": cells.counts}).group_by("label").sum()
    counts = counts.sort("rows", "label", descending=[True, False])
    present = counts.filter(~pl.col("label").str.to_lowercase().is_in(list(MISSING_MARKERS)))
    label_count, row_count = len(present), present["rows"].sum()
    if len(counts) == 1:
        return Column(name, "constant", "every row has the same value" if counts["label"][0] else "it is empty")
    if not declared_role and label_count:
        has_many_labels = label_count >= _MIN_ID_ROW_COUNT and label_count > min(row_count / 3, 1000)
        if has_many_labels and _compute_mean_word_breaks(present["label"].head(2000)) >= 1.5:
            return Column(name, "text")
        is_unique = label_count == row_count and 2 * row_count > len(cells.codes)
        if is_unique and (row_count >= _MIN_ID_ROW_COUNT or is_named_like_id(name)):
            return Column(name, "id", "all its values are distinct; list it in dataset.texts to use its words")
    return Column(name, "category", levels=_sort_levels(counts["label"].head(MAX_LEVEL_COUNT), order))


def _compute_mean_word_breaks(labels: pl.Series) -> float:
    return labels.str.count_matches(" ", literal=True).to_numpy().mean() + sum(
        labels.str.count_matches(script).to_numpy().mean() / length for script, length in _UNSPACED_SCRIPTS.items()
    )


def _sort_levels(labels: pl.Series, order: Sequence[str] | None) -> list[str]:
    levels = sort_labels(labels)
    if order:
        canonical_order = FactorizedColumn.from_series(pl.Series(order)).canonical
        ranks = {label: rank for rank, label in enumerate(canonical_order)} | {"": -1}
        return sorted(levels, key=lambda label: ranks.get(label, -1))
    # The order ignores case, so that a file saved in uppercase gives the same codes.
    return levels if levels != sorted(levels) else sorted(levels, key=str.casefold)
