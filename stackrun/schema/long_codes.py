"""Detect integer codes that are too long to stay distinct as floats."""

import numpy as np
import polars as pl

from stackrun.schema.cells import FactorizedColumn
from stackrun.schema.numbers import ParsedNumbers

_MAX_EXACT_FLOAT32, _MAX_EXACT_FLOAT64 = 2**24, 2**53
_MIN_MERGED_SHARE = 0.02  # of distinct values; a few amounts are adjacent by chance
UNIX_SECONDS_RANGE = (6e8, 2.2e9)  # 1989 to 2039
_MIN_TIMESTAMP_SPAN_SECONDS = 600


def are_long_codes(column: pl.Series, parsed: ParsedNumbers) -> bool:
    """Return whether `column` holds integer codes that float64, or the float32 of tree models, could merge."""
    values = parsed.values
    if parsed.unit or parsed.has_currency or np.fmax.reduce(np.abs(values), initial=0) <= _MAX_EXACT_FLOAT32:
        return False
    is_present = ~np.isnan(values)
    distinct = np.unique(values[is_present])
    if (distinct % 1).any() or _are_timestamps(distinct):
        return False
    if np.abs(distinct).max() >= _MAX_EXACT_FLOAT64:
        text = FactorizedColumn.from_series(column.filter(is_present)).canonical.unique()
        if column.dtype.is_float() or not text.str.contains(r"^[-+]?[\d\s.,']+$").all():  # such as 1e20
            return False
        # Amounts of this size span many orders of magnitude.
        if len(distinct) < len(text) or np.ptp(np.quantile(text.str.len_bytes().to_numpy(), [0.25, 1])) <= 2:
            return True
    with np.errstate(over="ignore"):
        merged_count = len(distinct) - len(np.unique(distinct.astype(np.float32)))
    is_repeated = 2 * len(distinct) <= is_present.sum()
    return bool(is_repeated and merged_count >= _MIN_MERGED_SHARE * len(distinct) and distinct[-1] < 1e38)


def _are_timestamps(distinct: np.ndarray) -> bool:
    """Return whether the sorted values are Unix times in seconds, milliseconds, microseconds or nanoseconds."""
    return any(
        UNIX_SECONDS_RANGE[0] <= first and first + _MIN_TIMESTAMP_SPAN_SECONDS <= last <= UNIX_SECONDS_RANGE[1]
        for first, last in (distinct[[0, -1]] / scale for scale in (1, 1e3, 1e6, 1e9))
    )
