"""Choose the sheet of a workbook that holds the data, and read it with its cell types."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from stackrun.config.names import find_name, normalize_name
from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, Notice, format_list, get_first_line, suggest
from stackrun.io.frames import build_typed_table, set_column_names
from stackrun.io.layout import SAMPLE_ROWS, Grid, find_layout
from stackrun.schema.table import Table

_DTYPES: list[tuple[set[type], Any]] = [
    ({str}, pl.String),
    ({int, float}, pl.Float64),
    ({bool}, pl.Boolean),
    ({date}, pl.Date),
    ({time}, pl.Time),
    ({timedelta}, pl.Duration("us")),
]
_MAX_SUMMARY_ROWS = 10  # such a short sheet is a summary or a legend, if a longer one has the same columns


def read_sheet(path: Path, spec: DatasetSpec, expected_names: Sequence[str], is_new_data: bool) -> Table:
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        name = find_name(spec.sheet, workbook.sheet_names) if spec.sheet else None
        if spec.sheet and not name and not is_new_data:
            hint = suggest(spec.sheet, workbook.sheet_names)
            raise spec.make_error(f"{path} has no sheet {spec.sheet!r}. {hint}", "sheet")
        has_merges = path.suffix.lower() != ".ods"  # calamine does not read the merged cells of an ods file
        names = [name] if name else _list_visible_sheets(workbook)
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names}
    except CalamineError as error:
        raise InputError(f"{path}: cannot read the workbook: {get_first_line(error)}") from None
    grids = {name: _read_sample_grid(sheet) for name, sheet in sheets.items() if sheet.height}
    if not grids:
        raise InputError(f"{path}: the file is empty.")
    name = _choose_sheet(grids, expected_names)
    layout = find_layout(grids[name], spec, expected_names, str(path))
    rows = _read_rows(sheets[name], layout.first_row, has_merges)
    rows = rows[: -spec.footer] if spec.footer else rows
    frame = pl.DataFrame([_build_column(str(index), cells) for index, cells in enumerate(zip(*rows, strict=True))])
    notices = layout.notices
    if others := [repr(other) for other in grids if other != name]:
        text = (
            f"{path}: the sheet {name!r} was read, and not {format_list(others)}. To choose another, set dataset.sheet."
        )
        notices += (Notice("guessed_sheet", text),)
    table = build_typed_table(set_column_names(frame, layout.names if rows else []), str(path), layout.first_row + 1)
    return replace(table, sheet=name, notices=notices)


def _list_visible_sheets(workbook: CalamineWorkbook) -> list[str]:
    """Return the names of the visible worksheets, or of all worksheets if none is visible."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    visible_sheets = [sheet for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    return [sheet.name for sheet in visible_sheets or sheets]


def _read_sample_grid(sheet: CalamineSheet) -> Grid:
    first_column = sheet.start[1] if sheet.start else 0
    rows = sheet.to_python(skip_empty_area=False, nrows=SAMPLE_ROWS)
    return [[_format_cell(cell).removesuffix(" 00:00:00") for cell in row[first_column:]] for row in rows]


def _choose_sheet(grids: dict[str, Grid], expected_names: Sequence[str]) -> str:
    """Return the first sheet with `expected_names` in one row, preferring one that is not a data dictionary."""
    expected = set(map(normalize_name, expected_names))
    rows = {name: [set(map(normalize_name, row)) - {""} for row in grid] or [set()] for name, grid in grids.items()}
    headers = {name: max(rows[name], key=lambda row: (len(expected & row), len(row))) for name in grids}

    def score_sheet(name: str) -> tuple[int, bool, bool]:
        columns = [set(map(normalize_name, column)) for column in zip(*grids[name], strict=True)]
        lists_other_header = any(
            len(header & column) > max(1, len(header) / 2)
            for other, header in headers.items()
            if other != name
            for column in columns
        )
        return len(expected & headers[name]), not lists_other_header, sum(map(bool, rows[name])) > _MAX_SUMMARY_ROWS

    return max(grids, key=score_sheet)


def _read_rows(sheet: CalamineSheet, first_row: int, has_merges: bool) -> list[list[Any]]:
    """Return the rows from `first_row` on. Errors such as #SPILL! are None, and vertical merges are filled down."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
        if first_row <= top < len(rows) and column < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]
    first_column = sheet.start[1] if sheet.start else 0
    return [row[first_column:] for row in rows[first_row:]] if first_column else rows[first_row:]


def _build_column(name: str, cells: Sequence[Any]) -> pl.Series:
    cells = [None if cell == "" else cell for cell in cells]
    cell_types = set(map(type, cells)) - {type(None)}
    for allowed_types, dtype in _DTYPES:
        if cell_types <= allowed_types:
            return pl.Series(name, cells, dtype, strict=False)
    if cell_types <= {date, datetime}:
        timestamps = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
        return pl.Series(name, timestamps, pl.Datetime("us"))
    return pl.Series(name, [None if cell is None else _format_unambiguously(cell) for cell in cells], pl.String)


def _format_cell(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _format_unambiguously(cell: Any) -> str:
    """Format the number 1.234 as 1.2340, so that its point cannot be parsed as a thousands mark."""
    text = _format_cell(cell)
    return text + "0" if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
