"""Reject a mix of `47%` and `47` in one column: the first is read as 0.47, so they differ by a factor of 100."""

from dataclasses import replace

import numpy as np

from stackrun.schema.definition import Column
from stackrun.schema.numbers import ParsedNumbers
from stackrun.schema.table import Table

_RANGE_MARGIN = 1.5


def describe_percentages(column: Column, parsed: ParsedNumbers, values: np.ndarray, table: Table) -> Column:
    """Return `column` with the limits for new data, and check the training `values` against them."""
    magnitudes = np.abs(values)
    if parsed.is_percent is None:
        return replace(column, is_above_fractions=bool((magnitudes[:: 1 + len(values) // 1000] > 2).mean() > 0.5))
    signed = magnitudes[parsed.is_percent]
    largest, smallest = float(np.fmax.reduce(signed, initial=0)), float(np.fmin.reduce(signed, initial=1))
    # A value without the sign is a fraction if it is near the training range, or far too small to be a percentage.
    limit = max(_RANGE_MARGIN * largest, min(1.0, 50 * smallest))
    if largest < 1:  # 1 is then more likely 1% than 100%
        limit = min(limit, float(np.nextafter(1, 0)))
    column = replace(column, largest_percent=float(np.fmax.reduce(magnitudes, initial=0)), max_unsigned_percent=limit)
    check_percent_signs(column, parsed, values, table, column.name)
    return column


def _get_max_unsigned(column: Column) -> float:
    """Return the largest magnitude that `column` accepts without a percent sign."""
    if not column.largest_percent:
        return np.inf
    if column.max_unsigned_percent is None:  # the run was stored without this field
        return max(1, 10 * column.largest_percent)
    return column.max_unsigned_percent


def check_percent_signs(column: Column, parsed: ParsedNumbers, values: np.ndarray, table: Table, name: str) -> None:
    """Reject the first cell of the column `name` whose percent sign, or lack of one, changes its scale."""
    if parsed.is_percent is not None and column.is_above_fractions and column.decimal is not None:
        row = int(parsed.is_percent.argmax())
        raise table.make_error(
            row,
            name,
            f"{table.get_column(name)[row]!r} would mean {values[row]:g}, but "
            "the training file had larger numbers with no percent sign in this column. "
            "Write the number as the training file would.",
        )
    if not column.largest_percent or (parsed.has_percent and column.max_unsigned_percent is None):
        return
    is_too_large = np.abs(values) > _get_max_unsigned(column)
    if parsed.is_percent is not None:
        is_too_large &= ~parsed.is_percent
    if is_too_large.any():
        row = int(is_too_large.argmax())
        raise table.make_error(
            row,
            name,
            f"{values[row]:g} would mean {values[row]:.0%}, because the training "
            "file has percent signs in this column. Add the sign, or divide the number by 100.",
        )
