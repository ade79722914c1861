"""Format rows of cells as a terminal table, Markdown or CSV, escaping user text for each."""

import csv
import io
import re
import sys
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Column:
    title: str
    is_text: bool = False  # aligned left
    drop_priority: int = 0  # in a narrow terminal, the highest is dropped first; 0 is never dropped


def replace_control_characters(text: str) -> str:
    """Replace control characters by spaces, so that user text cannot send escape sequences or line breaks."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def format_table(columns: Sequence[Column], rows: Sequence[Sequence[str]], max_width: int) -> str:
    cells = [
        [column.title for column in columns],
        *([replace_control_characters(cell) for cell in row] for row in rows),
    ]
    widths = [max(map(_measure_width, column_cells)) for column_cells in zip(*cells, strict=True)]
    indices = list(range(len(columns)))
    while sum(widths[index] + 2 for index in indices) - 2 > max_width and any(
        columns[index].drop_priority for index in indices
    ):
        indices.remove(max(indices, key=lambda index: columns[index].drop_priority))

    def pad(cell: str, index: int) -> str:
        padding = " " * (widths[index] - _measure_width(cell))
        return cell + padding if columns[index].is_text else padding + cell

    return "\n".join("  ".join(pad(row[index], index) for index in indices).rstrip() for row in cells)


def is_within_width(columns: Sequence[Column], rows: Sequence[Sequence[str]], max_width: int) -> bool:
    """Return whether the table fits in `max_width` without dropping a column."""
    return max(map(_measure_width, format_table(columns, rows, sys.maxsize).splitlines())) <= max_width


def wrap_paragraph(text: str, max_width: int) -> str:
    return textwrap.fill(
        replace_control_characters(text),
        max_width,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def escape_markdown(text: str) -> str:
    text = replace_control_characters(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore inside a word is not emphasis, so names keep theirs unescaped.
    return re.sub(r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def format_markdown_table(columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> str:
    lines = [
        [escape_markdown(column.title) for column in columns],
        [":--" if column.is_text else "--:" for column in columns],
    ]
    lines += [[escape_markdown(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_csv(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format as CSV. A cell that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    for row in (titles, *rows):
        cells = [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
            for cell in row
        ]
        csv.writer(buffer, lineterminator="\n").writerow(cells)
    return buffer.getvalue().removesuffix("\n")
