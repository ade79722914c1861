"""The decimal mark and date order of one file. Other columns can determine them for an ambiguous column."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, format_list
from stackrun.schema.cells import MAX_EXAMPLE_COUNT, FactorizedColumn, as_text
from stackrun.schema.dates import ParsedDates
from stackrun.schema.definition import Column
from stackrun.schema.numbers import ParsedNumbers
from stackrun.schema.quantities import COUNT
from stackrun.schema.table import RowError, Table

ParsedColumn = ParsedNumbers | ParsedDates | FactorizedColumn
_CATEGORY_OVERRIDE = "name the column in dataset.categories"


@dataclass
class Conventions:
    spec: DatasetSpec  # the user's keys for training data; the stored keys for new data
    decimal_override: str | None = None  # the `decimal` that the user set for new data
    decimal_marks: dict[str, str] = field(default_factory=dict)  # of the columns whose cells determine it
    day_first_by_column: dict[str, bool] = field(default_factory=dict)  # likewise
    dotted_columns: set[str] = field(default_factory=set)  # dates with dots, whose order is independent of the others
    missing_markers: set[str] = field(default_factory=set)  # those that occur in numeric columns
    # Columns with a currency or a cell such as 850, in which 1.024 is unlikely to have three decimals.
    likely_grouped: set[str] = field(default_factory=set)

    def update(self, table: Table, parsed_columns: Mapping[str, ParsedColumn]) -> None:
        """Record what the rows of `table` determine. Raise InputError if that conflicts with earlier rows."""
        self.decimal_marks |= dict.fromkeys(table.decimal_point_columns & parsed_columns.keys(), ".")
        for name, parsed in parsed_columns.items():
            if isinstance(parsed, ParsedNumbers):
                self.missing_markers |= parsed.missing_markers
                mark = parsed.decimal_mark
                if not mark and name not in self.likely_grouped and _is_likely_grouped(parsed):
                    self.likely_grouped.add(name)
                if mark and self.decimal_marks.setdefault(name, mark) != mark:
                    has_mark = as_text(table.get_column(name)).str.contains(mark, literal=True)
                    raise _make_conflict_error(has_mark.fill_null(False).to_numpy(), table, name, "decimal mark")
            elif isinstance(parsed, ParsedDates):
                if parsed.is_dotted:
                    self.dotted_columns.add(name)
                day_first = parsed.day_first
                if day_first is not None and self.day_first_by_column.setdefault(name, day_first) != day_first:
                    is_conflict = np.isnan(parsed.by_day_first[not day_first]) & ~np.isnan(parsed.values)
                    raise _make_conflict_error(is_conflict, table, name, "order of day and month")

    def is_unresolved(self, name: str, parsed: ParsedColumn) -> bool:
        """Return whether the column `name` has an ambiguous cell that none of its rows so far resolves."""
        is_ambiguous = not isinstance(parsed, FactorizedColumn) and bool(parsed.ambiguous_cell)
        return is_ambiguous and name not in self.decimal_marks | self.day_first_by_column

    @property
    def decimal_mark(self) -> str | None:
        marks = set(self.decimal_marks.values())
        return marks.pop() if len(marks) == 1 else self.spec.decimal

    @property
    def day_first(self) -> bool | None:
        orders = {order for name, order in self.day_first_by_column.items() if name not in self.dotted_columns}
        return orders.pop() if len(orders) == 1 else self.spec.day_first

    def resolve_values(
        self,
        parsed: ParsedNumbers | ParsedDates,
        table: Table,
        name: str,
        day_first: bool | None = None,
        trained: Column | None = None,
    ) -> np.ndarray:
        """Return the column's numbers, or its dates in seconds. Raise InputError for an unparsed or ambiguous cell.

        `day_first` takes precedence over the file's other columns. `trained` is the column as the schema stores it.
        """
        reject_unparsed_values(table, {name: parsed})
        cell = parsed.ambiguous_cell
        if isinstance(parsed, ParsedDates):
            file_order = parsed.is_dotted or self.day_first
            orders = (parsed.day_first, self.day_first_by_column.get(name), day_first, file_order)
            day_first = next((order for order in orders if order is not None), None)
            if cell and day_first is None:
                raise _make_ambiguity_error(
                    cell, table, name, "the day or the month first", "day_first to true or false"
                )
            return parsed.by_day_first[bool(day_first)]
        if not cell:
            return parsed.values
        if (mark := self.resolve_decimal_mark(parsed, table, name, trained)) is None:
            raise _make_ambiguity_error(
                cell, table, name, "a decimal mark or a thousands mark", 'decimal to "." or ","'
            )
        return parsed.by_decimal_mark[mark]

    def resolve_decimal_mark(
        self, parsed: ParsedNumbers, table: Table, name: str, trained: Column | None = None
    ) -> str | None:
        """Return the decimal mark of the column `name`, or None if nothing determines it."""
        fixed_mark = self.spec.decimal if trained is None else trained.decimal if trained.is_decimal_fixed else None
        mark = parsed.decimal_mark or self.decimal_marks.get(name) or self.decimal_override or fixed_mark
        if mark or not parsed.ambiguous_cell:
            return mark
        written_mark = "," if "," in parsed.ambiguous_cell[1] else "."
        default_mark = _get_default_mark(parsed, table)
        if trained and trained.decimal is None:  # a stored model keeps the rule that it was trained with
            return self.decimal_mark or default_mark
        trained_mark = (trained.decimal or None) if trained else None
        if name in self.likely_grouped or _is_likely_grouped(parsed):
            if trained is None and self.decimal_mark == default_mark == "." and _are_trimmed_decimals(parsed):
                return "."
            # Otherwise, other columns are no evidence: a file may have R$ 1.024 beside a latitude of -23.55.
            return self.decimal_mark if self.decimal_mark not in (None, written_mark) else trained_mark
        is_round = trained is None and not np.nansum(parsed.by_decimal_mark[","] % 10)  # 150.000 and 89.900
        if is_round or parsed.unit not in (None, COUNT):
            default_mark = default_mark if parsed.has_percent else None
        return self.decimal_mark or trained_mark or default_mark

    @staticmethod
    def adapt_decimal_mark(column: Column, parsed: ParsedColumn, table: Table, trained_separator: str | None) -> Column:
        """Return `column` without its decimal mark, if saving `table` in another format may have changed the mark."""
        if not column.decimal or table.separator == trained_separator or not isinstance(parsed, ParsedNumbers):
            return column
        is_separator_changed = bool(table.separator and trained_separator)
        # No program reformats text such as R$ 1.024.
        if parsed.has_currency or parsed.unit or (column.is_decimal_fixed and not is_separator_changed):
            return column
        is_default = column.decimal == "." == _get_default_mark(parsed, table)
        return replace(column, decimal="." if is_default else "", is_decimal_fixed=False)

    def describe_decimal_mark(self, column: Column, parsed: ParsedNumbers, table: Table) -> Column:
        """Return `column` with the decimal mark of its training cells."""
        mark = self.resolve_decimal_mark(parsed, table, column.name)
        if mark is None:
            return replace(column, decimal="")
        if self.spec.decimal not in (None, mark):
            _check_decimal_override(table, column.name, self.spec)
        grouping_mark = "," if mark == "." else "."
        is_grouped = (
            len(parsed.by_decimal_mark) > 1
            and as_text(table.get_column(column.name)).str.contains(rf"\d[{grouping_mark}]\d").any()
        )
        is_fixed = bool(self.spec.decimal or is_grouped or set(self.decimal_marks.values()) - {mark})
        return replace(column, decimal=mark, is_decimal_fixed=is_fixed)


def _get_default_mark(parsed: ParsedNumbers, table: Table) -> str | None:
    """Return "." for an ambiguous point, unless the separator is a semicolon, which suggests decimal commas."""
    return "." if parsed.ambiguous_cell and "," not in parsed.ambiguous_cell[1] and table.separator != ";" else None


def _is_likely_grouped(parsed: ParsedNumbers) -> bool:
    """Return whether three digits after a mark are unlikely to be decimals: a currency has two, and 850 has none."""
    if parsed.has_currency or parsed.has_percent:
        return parsed.has_currency
    numbers = parsed.by_decimal_mark["."]
    return bool(((numbers == parsed.by_decimal_mark.get(",", numbers)) & (numbers != 0)).any())


def _are_trimmed_decimals(parsed: ParsedNumbers) -> bool:
    """Return whether the cells are like 3.875 and 4: of similar magnitude, and with no trailing zero after a point."""
    as_decimals, as_thousands = np.abs(parsed.by_decimal_mark["."]), np.abs(parsed.by_decimal_mark[","])
    is_ambiguous = as_decimals < as_thousands
    if parsed.has_currency or not (as_thousands[is_ambiguous] % 10).all():
        return False
    return bool(np.nanmax(as_decimals) <= 10 * as_decimals.max(where=is_ambiguous, initial=0))


def _check_decimal_override(table: Table, name: str, spec: DatasetSpec) -> None:
    """Reject a column in which a minority of cells would override `spec.decimal` for the ambiguous cells."""
    if table.get_column(name).dtype != pl.String:
        return
    cells = table.get_column(name).fill_null("")
    other_mark = "," if spec.decimal == "." else "."
    has_other_mark = cells.str.contains(rf"\d[{other_mark}]\d")
    is_ambiguous = cells.str.contains(rf"^\D*[1-9]\d{{0,2}}[{other_mark}]\d{{3}}(?:[^\d.,]|$)")
    is_conflict = has_other_mark & ~is_ambiguous
    if 0 < is_conflict.sum() <= is_ambiguous.sum():
        row = is_conflict.arg_true()[0]
        raise InputError(
            f"{table.format_location(row, name)}: {cells[row]!r} is not a number under dataset.decimal "
            f"{spec.decimal!r}, which applies to {cells.filter(is_ambiguous)[0]!r} in the same column. "
            "Correct the cell or dataset.decimal."
        )


def reject_unparsed_values(
    table: Table, parsed_columns: Mapping[str, ParsedColumn], override: str = _CATEGORY_OVERRIDE
) -> None:
    """Raise one InputError that lists the unparsed cells of all `parsed_columns`. `override` is the last remedy."""
    problems, remedy = [], f"Correct such cells, list them in dataset.missing, or {override}."
    locations = []
    for name, parsed in parsed_columns.items():
        if isinstance(parsed, FactorizedColumn) or not parsed.unparsed_values:
            continue
        if isinstance(parsed, ParsedDates) and parsed.ambiguous_month:
            row, cell = parsed.ambiguous_month
            raise table.make_error(
                row,
                name,
                f"the month name in {cell!r:.60} is ambiguous: it means different "
                "months in different languages, and the training column does not determine the language. Write the "
                "month as a number, as in 2024-01-31. If the column has no dates, list it in dataset.categories or "
                "dataset.texts.",
            )
        kind = "date" if isinstance(parsed, ParsedDates) else "number"
        kind += f" in {parsed.unit!r}" if isinstance(parsed, ParsedNumbers) and parsed.unit else ""
        (cell, row), *other_cells = parsed.unparsed_values.items()
        has_valid_values = isinstance(parsed, ParsedNumbers) or not np.isnan([*parsed.by_day_first.values()]).all()
        contrast = ", but the column's other values are" if has_valid_values else " in any supported format"
        problem = f"{table.format_location(row, name)}: {cell!r:.60} is not a {kind}{contrast}."
        if other_cells:
            examples = (f"{value!r:.40} ({table.format_line(first_row)})" for value, first_row in other_cells)
            problem += f" Neither is {format_list(examples, MAX_EXAMPLE_COUNT)}."
        if kind == "date" and cell.replace(".", "", 1).isdecimal():
            problem += " If it is a spreadsheet's day number or a Unix time, name the column in dataset.dates."
        elif kind == "number" and table.get_column(name).dtype.is_temporal():
            problem += " If the training file held these dates as numbers, fit again with it in dataset.dates."
        problems.append(problem)
        locations.append((table.line_numbers[row], name))
    if problems:
        raise RowError(" ".join([*problems[:MAX_EXAMPLE_COUNT], remedy]), *locations[0])


def _make_ambiguity_error(cell: tuple[int, str], table: Table, name: str, choices: str, setting: str) -> InputError:
    row, text = cell
    return table.make_error(row, name, f"{text!r} could have {choices}. Set dataset.{setting}.")


def _make_conflict_error(is_conflict: np.ndarray, table: Table, name: str, convention: str) -> InputError:
    row = int(is_conflict.argmax())
    return table.make_error(
        row,
        name,
        f"{table.get_column(name)[row]!r} has a different {convention} from the "
        "rows above it. Write the whole column in the same way.",
    )
