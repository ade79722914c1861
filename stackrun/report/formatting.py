"""Format numbers, dates and labels for non-specialist readers."""

import math
from datetime import date, timedelta

SECONDS_PER_DAY = 86_400


def format_percent(share: float | None) -> str:
    """Format `share` with enough decimals that only 0 gives 0%, and only 1 gives 100%."""
    if share is None:
        return "-"
    margin = min(share, 1 - share)
    return f"{share:.{min(1 - math.ceil(math.log10(margin * 100)), 4) if 0 < margin < 0.01 else 0}%}"


def format_amount(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, but never round its integer part."""
    if not 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:z.{digits}g}"
    return f"{value:.0f}" if 1900 <= value <= 2100 and value % 1 == 0 else f"{value:,.0f}"  # a year takes no comma


def to_date(seconds: float) -> date:
    return date(1970, 1, 1) + timedelta(min(max(seconds // SECONDS_PER_DAY, -719_162), 2_932_896))


def quote_label(label: str) -> str:
    return f"\u201c{label}\u201d" if label else "a blank"


def join_words(words: list[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)
