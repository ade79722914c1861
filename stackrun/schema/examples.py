"""One cell of each column, raw and parsed, for `check` to show."""

from dataclasses import dataclass

import numpy as np

from stackrun.schema.cells import MISSING_MARKERS, as_text, normalize_cells
from stackrun.schema.conventions import Conventions, ParsedColumn
from stackrun.schema.dates import ParsedDates
from stackrun.schema.definition import Column
from stackrun.schema.numbers import ParsedNumbers
from stackrun.schema.quantities import UNIT_NAMES
from stackrun.schema.table import Table

_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class CellExample:
    raw: str
    parsed: str


def build_example(column: Column, table: Table, parsed: ParsedColumn | None, conventions: Conventions) -> CellExample:
    """Return the column's first ambiguous cell, or else its first cell that is not missing."""
    cells = table.get_column(column.name)
    if cells.dtype.is_nested():
        return CellExample("", "")
    if not isinstance(parsed, ParsedNumbers | ParsedDates):
        sample = normalize_cells(as_text(cells.head(_SAMPLE_SIZE)))
        raw = next((cell for cell in sample if cell.lower() not in MISSING_MARKERS), "")
        descriptions = {"category": f"one of {len(column.levels):,} levels", "text": "words"}
        return CellExample(raw, descriptions.get(column.role, ""))
    values = conventions.resolve_values(parsed, table, column.name, column.day_first, column)
    row = parsed.ambiguous_cell[0] if parsed.ambiguous_cell else int(np.isnan(values[:_SAMPLE_SIZE]).argmin())
    raw, value = as_text(cells.slice(row, 1))[0] or "", values[row]
    if np.isnan(value):
        return CellExample(raw, "missing")
    if isinstance(parsed, ParsedDates):
        return CellExample(raw, str(np.datetime64(int(value), "s")).replace("T", " ").removesuffix(" 00:00:00"))
    return CellExample(raw, f"{value:.15g} {UNIT_NAMES.get(parsed.unit, parsed.unit)}".strip())
