"""Find the dates that stand for a missing value, such as 9999-12-31, and replace them with NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def _parse_days(dates: str) -> np.ndarray:
    return np.array(dates.split(), "datetime64[D]").astype(int)


# Every earlier or later date counts as one of these two. Stored runs depend on both values.
_MIN_DAY, _MAX_DAY = _parse_days("0001-12-31 4000-01-01").tolist()
# The epochs and the limits of common date types, and the dates that are entered for "always" and "never".
_CONVENTIONAL_DAYS = _parse_days(
    "0001-12-31 0100-01-01 1000-01-01 1601-01-01 1677-09-21 1753-01-01 1800-01-01 1899-12-30 1899-12-31 1900-01-01 "
    "1901-01-01 1904-01-01 1969-12-31 1970-01-01 2038-01-19 2079-06-06 2099-01-01 2099-12-31 2100-01-01 2100-12-31 "
    "2199-12-31 2200-01-01 2262-04-11 2999-01-01 2999-12-31 3000-01-01 3000-12-31 3999-12-31 4000-01-01"
)
_YEAR_DAYS = 366
_EDGE_DAY_COUNT = 10  # the distinct days at one end of a column, whose range shows how sparse it is there
_MAX_FREQUENCY_WEIGHT = 4


def compute_day_keys(seconds: Any) -> Any:
    """Return the values that `placeholder_days` are compared with. `seconds` is an array or an ONNX tensor."""
    return np.floor(seconds / 86400).clip(_MIN_DAY, _MAX_DAY)


def mask_placeholder_dates(seconds: Any, placeholder_days: Sequence[int]) -> Any:
    """Return `seconds` with NaN for every time on one of `placeholder_days`."""
    if not placeholder_days:
        return seconds
    keys, days = compute_day_keys(seconds), np.sort(placeholder_days)
    if not isinstance(keys, np.ndarray):  # an ONNX tensor
        return np.where(np.isin(keys, days), np.nan, seconds)
    return np.where(days.take(days.searchsorted(keys), mode="clip") == keys, np.nan, seconds)  # faster than np.isin


def find_placeholder_days(seconds: np.ndarray) -> tuple[int, ...]:
    """Return the days since 1970 that mean a missing value in the training column `seconds` and in new data.

    A placeholder is outside the range of the other dates, and further from them than they are from each other. The
    test uses distinct days, so it holds for any share of rows.
    """
    all_days, all_counts = np.unique(compute_day_keys(seconds[~np.isnan(seconds)]).astype(int), return_counts=True)
    is_ordinary = ~np.isin(all_days, _CONVENTIONAL_DAYS)
    days, counts = all_days[is_ordinary], all_counts[is_ordinary]
    if not len(days):  # such as times of day, which many programs put on their epoch
        return ()
    placeholder_days = []
    for _ in range(2):  # the earliest days, and then the latest
        while len(days) > _EDGE_DAY_COUNT and counts[0] > 1 and _is_isolated(days[0], days[1:], _get_min_gap(days[0])):
            placeholder_days.append(int(days[0]))
            days, counts = days[1:], counts[1:]
        days, counts = days[::-1], counts[::-1]
    row_counts, median_count = dict(zip(all_days.tolist(), all_counts.tolist(), strict=True)), np.median(counts)
    for day in _CONVENTIONAL_DAYS.tolist():
        # A frequent day needs less distance. One that is absent from training needs more: later dates may reach it.
        weight = np.clip(row_counts.get(day, 0) / median_count, 1, _MAX_FREQUENCY_WEIGHT)
        min_gap = _YEAR_DAYS * (1 if day in row_counts else 25)
        if not days[0] < day < days[-1] and _is_isolated(day, days if day < days[0] else days[::-1], min_gap, weight):
            placeholder_days.append(day)
    return tuple(sorted(placeholder_days))


def _get_min_gap(day: int) -> int:
    """Return the distance in days beyond which a repeated `day`, such as 2050-12-31 or 2222-02-22, is a placeholder."""
    is_year_boundary = str(np.datetime64(int(day), "D")).endswith(("-01-01", "-12-31"))
    return _YEAR_DAYS * (20 if is_year_boundary else 150)


def _is_isolated(day: int, other_days: np.ndarray, min_gap: int, weight: float = 1) -> bool:
    """`other_days` are all on one side of `day`, with the nearest first."""
    gap = abs(day - other_days[0])
    return bool(gap > min_gap and weight * gap > np.ptp(other_days[:_EDGE_DAY_COUNT]))
