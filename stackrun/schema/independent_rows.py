"""Group the cells of independent rows, such as a request's records, so that no row's notation affects another row.

Each row is parsed like a one-row file. Cells that imply the same conventions get the same values together as alone,
so a column takes a few calls of its parser, however many rows it has.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stackrun.schema.cells import FactorizedColumn, group_indices, split_by_type
from stackrun.schema.conventions import Conventions
from stackrun.schema.dates import ParsedDates
from stackrun.schema.definition import Column
from stackrun.schema.numbers import CURRENCY, ParsedNumbers, parse_formatted_numbers
from stackrun.schema.table import Table

type CellParser = Callable[[Column, pl.Series], ParsedNumbers | ParsedDates]
_SYMBOL_PATTERNS = (r"^\D*\d+\.", r"\.", ",", "%", CURRENCY)


@dataclass(frozen=True)
class CellGroup:
    """Some rows of one numeric or date column."""

    column: Column
    name: str  # of the column in `table`
    rows: np.ndarray  # indices in the whole table
    table: Table  # only these rows
    parsed: ParsedNumbers | ParsedDates

    def take(self, indices: np.ndarray, parse: CellParser) -> CellGroup:
        if len(indices) == len(self.rows):
            return self
        table = self.table.select([self.name]).take(indices)
        parsed = parse(self.column, table.get_column(self.name))
        return CellGroup(self.column, self.name, self.rows[indices], table, parsed)


def iter_cell_groups(
    table: Table, columns: Iterable[tuple[Column, str]], conventions: Conventions, parse: CellParser
) -> Iterator[tuple[CellGroup, Conventions]]:
    """Partition each of `columns`, given with its name in `table`. Yield each group with the conventions to read it.

    An ambiguous cell follows the other cells of its row, and else `conventions`, which is not modified.
    """
    spec = conventions.spec
    groups = [
        group.take(indices, parse)
        for column, name in columns
        for group in _iter_type_groups(table, column, name, parse)
        for indices in _split_by_notation(group, spec.missing)
    ]
    by_row = _infer_row_conventions(groups, conventions)
    for group in groups:
        if not group.parsed.ambiguous_cell:
            yield group, conventions
            continue
        keys = ((by_row[row].decimal_mark, by_row[row].day_first) for row in group.rows.tolist())
        for (mark, day_first), indices in group_indices(keys).items():
            row_spec = spec.model_copy(update={"decimal": mark, "day_first": day_first})
            yield group.take(indices, parse), Conventions(row_spec, conventions.decimal_override)


def _iter_type_groups(table: Table, column: Column, name: str, parse: CellParser) -> Iterator[CellGroup]:
    for rows, cells in split_by_type(table.get_column(name)):
        part = table
        if len(rows) < len(table):
            part = replace(table, frame=cells.to_frame(name), line_numbers=table.line_numbers.gather(rows))
        yield CellGroup(column, name, rows, part, parse(column, cells))


def _split_by_notation(group: CellGroup, missing: Sequence[str]) -> Iterable[np.ndarray]:
    """Group the cells by the decimal marks or date orders that parse them, and by the symbols that they have."""
    text, parsed = group.table.get_column(group.name), group.parsed
    is_uniform = isinstance(parsed, ParsedDates) and parsed.day_first is None and not parsed.ambiguous_cell
    if is_uniform or text.dtype != pl.String or len(text) == 1:
        return [np.arange(len(text))]
    if group.column.role == "number" and not group.column.unit:  # the fast paths of `parse_numbers` try only one mark
        parsed = parse_formatted_numbers(FactorizedColumn.from_series(text), missing)
    first, second = (parsed.by_day_first if isinstance(parsed, ParsedDates) else parsed.by_decimal_mark).values()
    flags: list[list[Hashable]] = [flag.tolist() for flag in (np.isnan(first), np.isnan(second), first == second)]
    flags += [text.str.contains(pattern).to_list() for pattern in _SYMBOL_PATTERNS]
    return group_indices(zip(*flags, strict=True)).values()


def _infer_row_conventions(groups: Sequence[CellGroup], conventions: Conventions) -> dict[int, Conventions]:
    """Return what the cells of each row determine, for the rows that have an ambiguous cell."""
    by_row: dict[int, Conventions] = defaultdict(lambda: Conventions(conventions.spec))
    ambiguous_rows = {row for group in groups if group.parsed.ambiguous_cell for row in group.rows.tolist()}
    for group in groups if ambiguous_rows else ():
        evidence = Conventions(conventions.spec)
        evidence.update(group.table, {group.name: group.parsed})
        for row in ambiguous_rows.intersection(group.rows.tolist()):
            by_row[row].decimal_marks |= evidence.decimal_marks
            by_row[row].day_first_by_column |= evidence.day_first_by_column
            by_row[row].dotted_columns |= evidence.dotted_columns
    return by_row
