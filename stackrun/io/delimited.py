"""Read delimited text in blocks, so that memory does not grow with the file."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from stackrun import limits
from stackrun.config.names import normalize_name
from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, Notice
from stackrun.io.decoding import open_bytes
from stackrun.io.layout import SAMPLE_ROWS, choose_separator, find_layout, read_sample_grid
from stackrun.schema.numbers import is_zero_padded, parse_plain_numbers

_BLOCK_CHARACTERS = 16_000_000
_FOOTNOTE_PATTERNS = (r"\w \S", ":", r"^\W+$")


def _find_footer_line(path: Path, encoding: str, line_count: int) -> int:
    """Return the number of the first of the last `line_count` non-empty lines."""
    with io.TextIOWrapper(open_bytes(path), encoding) as stream:
        line_numbers = (number for number, line in enumerate(stream, 1) if line.strip(" \t\n,;|"))
        return min(deque(line_numbers, line_count), default=1)


class DelimitedReader:
    """An open text file, with its separator and column names inferred."""

    def __init__(
        self, path: Path, spec: DatasetSpec, encoding: str, expected_names: Sequence[str], is_new_data: bool
    ) -> None:
        self.source, self.footer = str(path), spec.footer
        self.footer_line = _find_footer_line(path, encoding, spec.footer) if spec.footer else None
        self.stream = io.TextIOWrapper(open_bytes(path), encoding)  # also translates every line ending to "\n"
        try:
            lines = self._read_block(2**16).removeprefix("\ufeff").split("\n")
            while len(lines) < SAMPLE_ROWS // 4 and (block := self._read_block(2**16)):
                lines[-1:] = block.split("\n")
            lines = [line + "\n" for line in lines]
            if "\0\0" in lines[0] or lines[0].startswith(("PK\x03", "PAR1")):
                raise InputError(
                    f"{path}: this is not a text file. "
                    "If it is a workbook or Parquet, end its name in .xlsx or .parquet."
                )
            excel_directive = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])
            lines[0] = "\n" if excel_directive else lines[0]
            declared = (None if is_new_data else spec.separator) or (excel_directive and excel_directive[1])
            self.separator = declared or choose_separator(lines, expected_names, spec.separator)
            grid = read_sample_grid(lines, self.separator)
            layout = find_layout(grid, spec, expected_names, self.source)
        except BaseException:
            self.stream.close()
            raise
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        for _ in range(layout.first_row):
            next(reader)
        self.names, self.next_line = layout.names, reader.line_num + 1
        self.text_dtypes: dict[str, Any] = {str(index): pl.String for index in range(len(self.names))}
        self.decimal_point_indices: set[int] = set()  # columns parsed as numbers, whose text had a decimal point
        self.buffer = "".join(lines[reader.line_num :])[:-1]
        self.notices = list(layout.notices)  # not yet attached to a chunk
        self.first_column_sample = [row[0] for row in grid[layout.first_row : -1] if len(row) > 1]
        self.is_after_empty_line = False
        self.footnote_line: int | None = None  # a data row after this line is an error

    def _read_block(self, character_count: int) -> str:
        """Read `character_count` characters and the rest of the last line."""
        block, rest = self.stream.read(character_count), self.stream.readline(limits.LINE_CHARACTERS)
        if len(rest) == limits.LINE_CHARACTERS:
            raise InputError(
                f"{self.source}: a line is longer than the limit of {limits.LINE_CHARACTERS:,} characters."
            )
        return block + rest

    def iter_blocks(self, text_names: Sequence[str] | None) -> Iterator[tuple[pl.DataFrame, pl.Series]]:
        """Yield each block's cells as text, and the line number of each row.

        Unless `text_names` is None, other columns whose first full block is all plain numbers are parsed as numbers,
        which is much faster. If a later block has any other cell, the column is text from that block on.
        """
        numeric_dtypes: dict[str, Any] = {}
        block_size = _BLOCK_CHARACTERS // 4  # the first block is smaller, because it is all read as text
        with self.stream:
            while block := self.buffer + self._read_block(block_size):
                self.buffer = ""
                typed_block = self._parse_with_polars(block, numeric_dtypes) if numeric_dtypes else None
                frame, lines = typed_block or self._parse_with_polars(block, {}) or self._parse_with_csv(block)
                if self.footer_line:
                    frame, lines = frame.filter(lines < self.footer_line), lines.filter(lines < self.footer_line)
                if text_names is not None and len(block) >= block_size:
                    text_keys = set(map(normalize_name, text_names))
                    pairs = zip(self.names, frame, strict=True)
                    numeric_dtypes = self._infer_dtypes(
                        column for name, column in pairs if normalize_name(name) not in text_keys
                    )
                elif not typed_block:
                    numeric_dtypes = self._infer_dtypes(frame[name] for name in numeric_dtypes)
                text_names, block_size = None, _BLOCK_CHARACTERS
                yield frame.cast(dict.fromkeys(numeric_dtypes, pl.Float64)) if numeric_dtypes else frame, lines

    def _infer_dtypes(self, columns: Iterable[pl.Series]) -> dict[str, Any]:
        """Return dtypes for the plain numeric `columns`: Int64 until the mark is known, since 1.234 may be 1234."""
        dtypes: dict[str, Any] = {}
        for column in columns:
            parsed = parse_plain_numbers(column, [])
            if not parsed or parsed.missing_markers:
                continue
            if parsed.decimal_mark:
                dtypes[column.name] = pl.Float64
                self.decimal_point_indices.add(int(column.name))
            elif not _can_be_codes(column):
                dtypes[column.name] = pl.Int64
        return dtypes

    def _parse_with_polars(self, block: str, numeric_dtypes: dict[str, Any]) -> tuple[pl.DataFrame, pl.Series] | None:
        """Fast path. Return None unless every line of `block` is one complete row."""
        separator, quote_count = self.separator, block.count('"') if '"' in block else 0
        if quote_count % 2 or (quote_count and f'{separator} "' in block) or separator == " " or self.footnote_line:
            return None
        with suppress(pl.exceptions.PolarsError):
            is_padded = block.startswith("x")  # polars would interpret x^ as a zlib header
            data, dtypes = ("\n" + block if is_padded else block).encode(), self.text_dtypes | numeric_dtypes
            frame = pl.read_csv(data, has_header=False, separator=separator, schema=dtypes, skip_lines=int(is_padded))
            if quote_count and len(frame) != block.count("\n") + (not block.endswith("\n")):
                return None
            if frame[:, -1].null_count():  # polars silently pads a short row
                quotable = frame.select(pl.col(pl.String)) if quote_count else ()
                quoted_count = sum(column.str.count_matches(separator, literal=True).sum() for column in quotable)
                if block.count(separator) - quoted_count != len(frame) * (frame.width - 1):
                    return None
            self.next_line += len(frame)
            return frame, pl.int_range(self.next_line - len(frame), self.next_line, eager=True)
        return None

    def _parse_with_csv(self, block: str) -> tuple[pl.DataFrame, pl.Series]:
        """Parse with the `csv` module, which follows quotes across lines and gives the line of a malformed row."""
        lines = block.removesuffix("\n").split("\n")
        reached_end: list[bool] = []
        text = chain((line + "\n" for line in lines), self.stream, iter(lambda: reached_end.append(True), None))
        reader = csv.reader(text, delimiter=self.separator, skipinitialspace=True)
        rows: list[list[str | None]] = []
        line_numbers, width = [], len(self.names)
        min_width = max(index for index, name in enumerate(self.names) if name) + 1
        while reader.line_num < len(lines):
            line = self.next_line + reader.line_num
            if self.footer_line and line >= self.footer_line:
                break
            try:
                row = next(reader)
            except csv.Error:
                reached_end.append(True)
            if reached_end:
                raise InputError(f"{self.source}, line {line}: a quote is opened and never closed.")
            if not any(map(str.strip, row)) and (len(row) != width or not row or self.footnote_line):
                self.is_after_empty_line = True
                continue
            if len(row) == 1 < min_width and self._is_footnote(row[0], rows):
                self._skip_footnote(line, row[0])
                continue
            if self.footnote_line or len(row) < min_width or any(map(str.strip, row[width:])):
                line, cell_count = (self.footnote_line, 1) if self.footnote_line else (line, len(row))
                raise InputError(
                    f"{self.source}, line {line}: the row has {cell_count} cells, and the header has {min_width}. "
                    f"Quote any cell that holds {self.separator!r}, or set dataset.separator if that is not the "
                    "separator. If the file ends in notes, set dataset.footer to their number of lines."
                )
            self.is_after_empty_line = False
            rows.append([cell or None for cell in row[:width]] + [None] * (width - len(row)))
            line_numbers.append(line)
        self.next_line += reader.line_num
        return pl.DataFrame(rows, self.text_dtypes, orient="row"), pl.Series(line_numbers, dtype=pl.Int64)

    def _is_footnote(self, cell: str, rows: list[list[str | None]]) -> bool:
        """Distinguish a footnote from a truncated row: it follows an empty line, or is unlike the first column."""
        patterns = [pattern for pattern in _FOOTNOTE_PATTERNS if re.search(pattern, cell)]
        if self.footer is not None or not patterns:
            return False
        first_column = [row[0] or "" for row in rows[-1000:]] + self.first_column_sample
        is_unlike = any(not any(re.search(pattern, value) for value in first_column) for pattern in patterns)
        return self.is_after_empty_line or bool(self.footnote_line) or is_unlike

    def _skip_footnote(self, line: int, cell: str) -> None:
        if not self.footnote_line:
            self.footnote_line = line
            text = (
                f"{self.source}, line {line}: {cell!r:.60} was taken for a note, so the table ends above it. "
                "If that is wrong, set dataset.footer to the number of lines of notes at the end."
            )
            self.notices.append(Notice("skipped_lines", text))


def _can_be_codes(column: pl.Series) -> bool:
    """Return whether the integers are too long for a float, zero-padded, or of fixed width like postal codes."""
    widths = column.str.len_bytes().drop_nulls().unique()
    return (widths >= 16).any() or (len(widths) == 1 and widths[0] > 4) or is_zero_padded(column)
