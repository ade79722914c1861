"""Write prediction tables, chunk by chunk, in the format of the output file's suffix."""

import gc
import gzip
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, cast

import polars as pl

from stackrun import runs
from stackrun.errors import InputError
from stackrun.inference.prediction_tables import (
    OUT_OF_FOLD_FILE,
    TEST_PREDICTIONS_FILE,
    has_json_safe_labels,
    translate_disk_errors,
)
from stackrun.inference.predictor import Predictor
from stackrun.io.decoding import OPENERS
from stackrun.io.files import PARQUET_SUFFIXES
from stackrun.schema.cells import as_text
from stackrun.schema.definition import Schema
from stackrun.schema.table import Table

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BINARY_SUFFIXES = (*PARQUET_SUFFIXES, ".xlsx")
_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsm", ".xlsb", ".ods"),
    *(".feather", ".arrow", ".orc", ".pkl", ".npy", ".zst", ".7z", ".tar"),
)
_MAX_SHEET_ROWS = 1_048_576
_SHEET_INTEGER_LIMIT = 10**15  # a numeric cell keeps 15 digits


def check_output_path(predictor: Predictor, out: Path, inputs: Iterable[Path]) -> None:
    """Raise InputError if `out` is one of `inputs`, other input data, or a file that the run needs."""
    if not out.is_file():
        return
    dataset = predictor.report["config"]["dataset"]
    sources = [*inputs, *(Path(dataset[key]) for key in ("path", "test_path") if dataset.get(key))]
    if any(source.exists() and out.samefile(source) for source in sources) or _contains_features(predictor, out):
        raise InputError(f"--out would overwrite {out}, which holds data for this run. Choose another name.")
    if out.resolve().is_relative_to(predictor.run_directory.resolve()) and not _is_replaceable_in_run(predictor, out):
        raise InputError(f"--out would overwrite {out}, which is part of the run. Choose another name.")


def _contains_features(predictor: Predictor, path: Path) -> bool:
    """Return whether `path` is input data, as the training file is even after it has been moved."""
    table = _read_first_chunk(predictor, path)
    if table is None or predictor.spec.header or _is_explanation(predictor, table):
        return False
    return all(table.find_column(column.name) for column in predictor.schema.required_columns)


def _read_first_chunk(predictor: Predictor, path: Path) -> Table | None:
    try:
        return next(predictor.iter_chunks(path))
    except InputError:
        return None


def _is_explanation(predictor: Predictor, table: Table) -> bool:
    """Return whether `table` has the layout of `explain`: an optional id, `base`, and then only numbers."""
    names, schema = table.frame.columns, predictor.schema
    start = int(names[0].rstrip("_") != "base" or names[0] == schema.reading["id"])
    if len(names) <= start or names[start].rstrip("_") != "base" or table.find_column(schema.target):
        return False
    if any(column.name == names[start] for column in schema.required_columns):
        return False
    return not any(as_text(table.get_column(name)).cast(pl.Float64, strict=False).has_nulls() for name in names[start:])


def _is_replaceable_in_run(predictor: Predictor, path: Path) -> bool:
    """Return whether `path`, in the run directory, is an earlier output rather than a file that the run needs."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        with path.open("rb") as file:
            return file.read(2) == b"[{"
    if suffix in PARQUET_SUFFIXES and path.resolve().name not in (OUT_OF_FOLD_FILE, TEST_PREDICTIONS_FILE):
        table = _read_first_chunk(predictor, path)
        return table is not None and bool(
            table.find_column(predictor.schema.target) or _is_explanation(predictor, table)
        )
    return suffix in (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".zip", *OPENERS)


def supports_label_type(path: Path | None, schema: Schema) -> bool:
    """Return whether the format of `path` can store the labels in their own type. None is standard output."""
    suffix = path.suffix.lower() if path else ""
    return has_json_safe_labels(schema) if suffix in _JSON_SUFFIXES else suffix in _BINARY_SUFFIXES


def write_tables(tables: Iterable[pl.DataFrame], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"Cannot write a {suffix} file. Name it .csv, .tsv, .parquet, .xlsx, .json or .jsonl.")
    if suffix in (*OPENERS, ".zip") and Path(path.stem).suffix.lower() in _BINARY_SUFFIXES + _UNSUPPORTED_SUFFIXES:
        raise InputError(f"Cannot write {path.name}: only text can be compressed, as in .csv{suffix}.")
    with runs.open_atomic(path) as file:
        if suffix == ".gz":  # gzip stores a file name, which would otherwise be the temporary file's
            with gzip.GzipFile(path.stem, "wb", fileobj=file) as gzip_file:
                _write_text(tables, cast(IO[bytes], gzip_file), Path(path.stem))
        elif suffix in OPENERS:
            with OPENERS[suffix](file, "wb") as stream:
                _write_text(tables, stream, Path(path.stem))
        elif suffix == ".zip":
            member_path = Path(path.stem if Path(path.stem).suffix else f"{path.stem}.csv")
            with (
                zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
                archive.open(member_path.name, "w", force_zip64=True) as stream,
            ):
                _write_text(tables, stream, member_path)
        elif suffix in PARQUET_SUFFIXES:
            _write_parquet(tables, file)
        elif suffix == ".xlsx":
            _write_sheet(tables, file)
        else:
            _write_text(tables, file, path)


def write_csv(tables: Iterable[pl.DataFrame], file: IO[bytes], separator: str = ",") -> None:
    for index, table in enumerate(tables):
        file.write(table.write_csv(include_header=index == 0, separator=separator).encode())


def _write_text(tables: Iterable[pl.DataFrame], file: IO[bytes], name: Path) -> None:
    suffix = name.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        file.writelines(table.write_ndjson().encode() for table in tables)
    elif suffix == ".json":
        for index, table in enumerate(tables):
            file.write((("," if index else "[") + table.write_json()[1:-1]).encode())
        file.write(b"]\n")
    else:
        write_csv(tables, file, "\t" if suffix in (".tsv", ".tab") else ",")


def _write_parquet(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """Write each chunk to a temporary file and then merge them, as polars cannot append to a Parquet file."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        part_paths = []
        for index, table in enumerate(tables):
            part_paths.append(Path(temporary_directory, f"{index}.parquet"))
            with translate_disk_errors():
                table.write_parquet(part_paths[-1], compression="lz4")
        with translate_disk_errors():
            pl.scan_parquet(part_paths, glob=False).sink_parquet(file)


def _write_sheet(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """After a failed write, xlsxwriter leaves its files open, and their finalizers would print the error again."""
    from xlsxwriter.exceptions import FileCreateError

    previous_hook = sys.unraisablehook
    try:
        _write_workbook(tables, file)
        return
    except (OSError, FileCreateError) as error:
        arguments = (error if isinstance(error, OSError) else error.args[0]).args
        sys.unraisablehook = lambda _: None
    gc.collect()
    sys.unraisablehook = previous_hook
    raise OSError(*arguments)


def _write_workbook(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    from xlsxwriter import Workbook

    with tempfile.TemporaryDirectory() as temporary_directory:
        options = {"constant_memory": True, "nan_inf_to_errors": True, "tmpdir": temporary_directory}
        with Workbook(file, options) as workbook:
            _write_cells(tables, workbook.add_worksheet("predictions"))


def _write_cells(tables: Iterable[pl.DataFrame], sheet: Any) -> None:
    row_index = 0
    for table in tables:
        if max(row_index, 1) + len(table) > _MAX_SHEET_ROWS:
            raise InputError(f"A sheet holds {_MAX_SHEET_ROWS:,} rows at most. Write a .csv or .parquet file.")
        for cells in [table.columns] * (row_index == 0) + table.rows():
            for column_index, cell in enumerate(cells):
                # Text stays text, even where it looks like a formula.
                if isinstance(cell, str) or (isinstance(cell, int) and abs(cell) >= _SHEET_INTEGER_LIMIT):
                    sheet.write_string(row_index, column_index, str(cell))
                else:
                    sheet.write(row_index, column_index, cell)
            row_index += 1
