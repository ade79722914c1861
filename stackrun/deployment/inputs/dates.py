"""The parts of a date, computed by arithmetic, because ONNX has no dates."""

from typing import Any

import numpy as np

from stackrun.features.calendar import compute_year, compute_year_start
from stackrun.schema import dates


def compute_date_part(seconds: Any, part: str) -> Any:
    if part in ("days", "hour"):
        return dates.compute_date_part(seconds, part)
    days = np.floor(seconds / 86400)
    if part == "weekday":
        return (days + 3) % 7 + 1
    year = compute_year(days)
    if part == "year":
        return year
    # Counted from March, the months have a regular pattern of lengths, and the leap day comes last.
    march_start = compute_year_start(year + 1) - 306
    days_since_march = np.where(days < march_start, days - compute_year_start(year) + 306, days - march_start)
    month = np.floor((5 * days_since_march + 2) / 153)
    return (month + 2) % 12 + 1 if part == "month" else days_since_march - np.floor((153 * month + 2) / 5) + 1
