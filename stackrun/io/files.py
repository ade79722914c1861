"""Read a file of any supported format as one table or in chunks."""

import codecs
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from stackrun.config.names import normalize_name, parse_finite_float
from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, Notice, format_count, get_first_line, suggest_nearest
from stackrun.io.decoding import guess_encoding
from stackrun.io.delimited import DelimitedReader
from stackrun.io.frames import build_typed_table, set_column_names
from stackrun.io.parquet import iter_parquet_frames, keep_period_ordinals, read_pandas_categoricals
from stackrun.schema.numbers import parse_numbers
from stackrun.schema.table import UNNAMED_PREFIX, Table

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TOTAL_LABELS = ("total", "totals", "grand total", "sum", "subtotal", "summe", "gesamt", "합계", "총계")


@dataclass(frozen=True)
class ReadHints:
    """What is known about a file before it is opened."""

    expected_names: Sequence[str] = ()  # column names that identify its sheet and its header
    is_new_data: bool = False  # its encoding, separator and sheet may differ from the training file's
    text_column_names: Sequence[str] | None = None  # other columns may be read as numbers; None keeps all as text
    known_words: Sequence[str] = ()  # the training file's names and labels, which limit the candidate encodings


def read_table(path: Path, spec: DatasetSpec, hints: ReadHints) -> Table:
    chunks: list[Table] = []
    for chunk in read_chunks(path, spec, hints):
        if chunks and chunk.frame.dtypes != chunks[0].frame.dtypes:  # the earlier chunks are needed as text too
            chunks.clear()
            return read_table(path, spec, replace(hints, text_column_names=None))
        chunks.append(chunk)
    return replace(
        chunks[-1],
        frame=pl.concat([chunk.frame for chunk in chunks]),
        line_numbers=pl.concat([chunk.line_numbers for chunk in chunks]),
        empty_row_count=sum(chunk.empty_row_count for chunk in chunks),
        notices=tuple(notice for chunk in chunks for notice in chunk.notices),
        reread=None,
    )


def read_chunks(path: Path, spec: DatasetSpec, hints: ReadHints) -> Iterator[Table]:
    """Yield the file in chunks. The last chunk may have notices but no rows."""
    reread = partial(_iter_chunks, path, spec, hints)
    last = None
    for chunk in reread():
        is_entire_file = chunk.sheet is not None
        if len(chunk) or (last and (chunk.notices or chunk.empty_row_count)):
            last = chunk if len(chunk) else last
            yield chunk if is_entire_file else replace(chunk, reread=reread)
    if last is None:
        raise InputError(f"{path}: there are no rows of data below the header.")
    if spec.footer is None and (notice := _check_totals(last, partial(iter, [last]) if last.sheet else reread)):
        yield replace(last.take(np.empty(0, int)), notices=(notice,), empty_row_count=0)


def _iter_chunks(path: Path, spec: DatasetSpec, hints: ReadHints) -> Iterator[Table]:
    if not path.is_file():
        sibling_names = [sibling.name for sibling in path.parent.glob("*") if sibling.is_file()][:1000]
        raise InputError(f"{path}: no such file. {suggest_nearest(path.name, sibling_names)}".strip())
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: cannot read a {suffix} file. Save it as CSV, Parquet or xlsx.")
    # A row of dashes is a divider in a training file, but a row to predict in new data.
    empty_markers = [""] if hints.known_words else ["", "-"]
    try:
        if suffix in PARQUET_SUFFIXES:  # it has no visual layout, so every row is data
            yield from _read_parquet(path, spec, hints)
        else:
            for chunk in (_read_workbook if suffix in WORKBOOK_SUFFIXES else _read_text)(path, spec, hints):
                yield _drop_repeated_headers(_drop_empty_rows(chunk, empty_markers))
    except UnicodeError as error:
        raise InputError(f"{path}: cannot decode the text ({error}). Set dataset.encoding.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pl.exceptions.PolarsError) as error:
        raise InputError(f"{path}: cannot read the file: {get_first_line(error)}") from None


def _read_text(path: Path, spec: DatasetSpec, hints: ReadHints) -> Iterator[Table]:
    try:
        declared = spec.encoding and codecs.lookup(spec.encoding).name
        "".encode(declared or "ascii")  # rejects codecs that are not text encodings
    except LookupError:
        raise spec.make_error(f"unknown encoding {spec.encoding!r}. Try utf-8, cp1252 or cp949.", "encoding") from None
    words = [*hints.known_words, *hints.expected_names, spec.positive or "", *spec.order, *spec.missing]
    encoding = declared if declared and not hints.is_new_data else guess_encoding(path, declared, words)
    reader = DelimitedReader(path, spec, encoding, hints.expected_names, hints.is_new_data)
    for frame, line_numbers in reader.iter_blocks(hints.text_column_names):
        names = set_column_names(frame, reader.names).columns
        point_names = frozenset(names[index] for index in reader.decimal_point_indices)
        notices, reader.notices = tuple(reader.notices), []
        yield Table(
            frame,
            line_numbers,
            str(path),
            reader.separator,
            encoding,
            decimal_point_columns=point_names,
            notices=notices,
        )


def _read_parquet(path: Path, spec: DatasetSpec, hints: ReadHints) -> Iterator[Table]:
    offset, categoricals = 0, read_pandas_categoricals(path)
    for frame in iter_parquet_frames(path, spec.footer):
        if hints.known_words and hints.text_column_names is not None:  # a run's schema identifies the numeric columns
            frame = keep_period_ordinals(frame, hints.text_column_names)
        dtypes = frame.schema
        unordered = [name for name in categoricals if name in dtypes and dtypes[name] != pl.Enum]
        yield build_typed_table(frame, str(path), offset + 1, dict.fromkeys(unordered))
        offset += len(frame)


def _read_workbook(path: Path, spec: DatasetSpec, hints: ReadHints) -> Iterator[Table]:
    from stackrun.io.sheets import read_sheet

    if len(table := read_sheet(path, spec, hints.expected_names, hints.is_new_data)):
        yield table


def _drop_rows(table: Table, rows: pl.Series) -> Table:
    return table.take(np.delete(np.arange(len(table)), rows.to_numpy()))


def _add_skipped_notice(table: Table, rows: pl.Series, description: str) -> Table:
    first_location = table.format_line(rows[0])
    text = f"{table.source}: left out {format_count(len(rows), 'row')} {description}. The first is on {first_location}."
    return replace(table, notices=(*table.notices, Notice("skipped_lines", text)))


def _drop_empty_rows(table: Table, empty_markers: list[str]) -> Table:
    if table.frame.width < 2:
        return table
    rows = pl.int_range(len(table), eager=True)
    for column in map(table.get_column, table.frame.columns):
        cells = column if len(rows) == len(table) else column.gather(rows)
        is_text = cells.dtype == pl.String
        rows = rows.filter(cells.str.strip_chars().fill_null("").is_in(empty_markers) if is_text else cells.is_null())
        if not len(rows):
            return table
    has_dash = table.take(rows).frame.select(pl.any_horizontal(pl.all().cast(pl.String).str.contains("-"))).to_series()
    if has_dash.any():
        table = _add_skipped_notice(table, rows.filter(has_dash), "of nothing but dashes")
    return replace(_drop_rows(table, rows), empty_row_count=len(rows))


def _drop_repeated_headers(table: Table) -> Table:
    """Drop the header lines that remain when files are concatenated."""
    dtypes = {name: dtype for name, dtype in table.frame.schema.items() if not name.startswith(UNNAMED_PREFIX)}
    names = list(dtypes)
    if len(names) < 2 or set(dtypes.values()) != {pl.String}:
        return table

    def match_name(name: str, rows: pl.Series | None = None) -> pl.Series:
        cells = table.get_column(name) if rows is None else table.get_column(name).gather(rows)
        return cells.str.strip_chars(' \xa0\ufeff"') == name

    rows = match_name(names[0]).arg_true()
    for name in names[1:]:
        if not len(rows := rows.filter(match_name(name, rows))):
            return table
    # Names can be values too: 0, 1, 2, or the items in a table of shopping baskets.
    if len(rows) == len(table) or all(
        parse_finite_float(name) is not None or match_name(name).sum() > len(rows) for name in names
    ):
        return table
    return _drop_rows(_add_skipped_notice(table, rows, "in which the header is repeated"), rows)


def _check_totals(last: Table, iter_chunks: Callable[[], Iterator[Table]]) -> Notice | None:
    """Reject a last row that is labeled as a total and sums the rows above. Warn if it only has the label."""
    name = next((name for name in last.frame.columns if last.get_column(name).tail(1).count()), None)
    if name is None:
        return None
    labels = last.get_column(name)
    if labels.dtype != pl.String or normalize_name(labels[-1]).rstrip(":") not in _TOTAL_LABELS:
        return None

    def sum_columns(table: Table) -> np.ndarray:
        columns = map(table.get_column, table.frame.columns)
        return np.array(
            [0 if column.dtype.is_nested() else np.nansum(parse_numbers(column, []).values) for column in columns]
        )

    row_counts, sums = zip(*((len(chunk), sum_columns(chunk)) for chunk in iter_chunks()), strict=True)
    totals = sum_columns(last.take(np.array([len(last) - 1])))
    location = last.format_location(-1, name)
    if sum(row_counts) > 2 and ((totals != 0) & np.isclose(sum(sums) - totals, totals, rtol=1e-3, atol=0)).any():
        raise InputError(
            f"{location}: this is a row of totals, not data. Delete it, or set dataset.footer to 1 to leave it out, "
            "or to 0 to keep it."
        )
    text = (
        f"{location}: this row is called a total, but is not the sum of the rows above. It is read as data. "
        "To leave it out, set dataset.footer to 1."
    )
    return Notice("likely_total", text) if (labels == labels[-1]).sum() == 1 else None
