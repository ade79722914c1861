"""The digests of a run's training rows, by which `score` recognizes those rows in a new file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.core.hashing import hash_texts
from stackrun.core.task import Rows
from stackrun.errors import InputError
from stackrun.evaluation.training_data import read_plain_training_data
from stackrun.inference.prediction_tables import read_stored_table
from stackrun.io.dataset import DataSource
from stackrun.monitoring.row_sketches import GRIDS, Grid, SketchSpec
from stackrun.schema.definition import Schema

ROW_DIGESTS_FILE = "row_digests.parquet"
_BLOCK_CELL_COUNT = 100_000  # a block fits in the CPU cache
_MAX_FLOAT32_INTEGER = 2**24  # float32 is exact for integers up to this
_HALF_WIDTH = np.uint64(32)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> _HALF_WIDTH)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> _HALF_WIDTH)


def compute_row_digests(rows: Rows, schema: Schema, masked_indices: Sequence[int] = ()) -> np.ndarray:
    """Return a digest of each row's features. Runs store them, so they use no hash that a library may change.

    Of the columns `masked_indices` of `rows.values`, a digest covers only whether the value is missing.
    """
    is_rounded = np.array(
        [not feature.part for feature in schema.features if feature.kind != "text"], bool
    )  # not dates
    width = len(is_rounded)  # embeddings come after these
    factors = _mix_bits(_mix_bits(np.arange(1, width + rows.texts.shape[1] + 1, dtype=np.uint64))) | np.uint64(1)
    digests, step = hash_texts(rows.texts) @ factors[width:], 1 + _BLOCK_CELL_COUNT // (width + 1)
    for start in range(0, len(rows), step):
        values = rows.values[start : start + step, :width].astype(float)
        values[:, masked_indices] *= 0
        # A spreadsheet, a float32 column or pandas' read_csv changes the last digits of a number.
        with np.errstate(over="ignore"):
            np.copyto(values, values.astype(np.float32), where=is_rounded & (np.abs(values) < _MAX_FLOAT32_INTEGER))
        values += 0.0  # -0.0 becomes 0.0
        values[np.isnan(values)] = np.inf
        digests[start : start + step] += _mix_bits(values.view(np.uint64)) @ factors[:width]
    return digests


def compute_cell_digests(
    keys: np.ndarray, projections: np.ndarray, tolerances: np.ndarray, grid: Grid
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the digest of each cell of `grid` that is within `tolerances` of a row's `projections`.

    A digest includes the row's item of `keys`. `tolerances` must be below half of `grid.step`.
    """
    row_indices, digests = np.arange(len(keys)), keys
    for projection, tolerance in zip(projections.T[grid.projections], tolerances.T[grid.projections], strict=True):
        # Adding 0.5 puts 0, a common value, in the middle of a cell.
        low, high = (np.floor((projection + sign * tolerance)[row_indices] / grid.step + 0.5) for sign in (-1, 1))
        has_two_cells = low != high
        cells = np.concatenate([low, high[has_two_cells]])
        row_indices = np.concatenate([row_indices, row_indices[has_two_cells]])
        digests = _mix_bits(np.concatenate([digests, digests[has_two_cells]]) + _mix_bits(cells.view(np.uint64)))
    return row_indices, digests


def compute_group_digests(names: pl.Series) -> np.ndarray:
    return hash_texts(names.to_numpy())


def build_digest_table(source: DataSource, with_test: bool) -> pl.DataFrame:
    """Return the contents of ROW_DIGESTS_FILE. `with_test` adds the test rows, on which a leaky result is trained."""
    dataset, schema = source.dataset, source.schema
    spec = SketchSpec.fit(dataset.task.rows, schema)

    def describe_rows(rows: Rows, ids: pl.Series | None, is_test: bool) -> pl.DataFrame:
        columns: dict[str, Any] = {"row": compute_row_digests(rows, schema), "id": ids, "test": is_test}
        if spec.columns:
            keys, projections = compute_row_digests(rows, schema, spec.positions), spec.compute_projections(rows)
            tolerances = np.zeros_like(projections)
            digests = [compute_cell_digests(keys, projections, tolerances, grid)[1] for grid in GRIDS]
            columns["cell_digests"] = np.column_stack(digests)
        return pl.DataFrame(columns)

    frame = describe_rows(dataset.task.rows, source.train_ids, is_test=False)
    if source.train_groups is not None:
        frame = frame.with_columns(group=compute_group_digests(source.train_groups))
    if with_test and dataset.test_rows is not None:
        frame = pl.concat([frame, describe_rows(dataset.test_rows, source.test_ids, is_test=True)], how="diagonal")
    # Only the first row has the spec, which describes all of them.
    frame = frame.with_columns(sketch_spec=pl.Series([spec.format_json()]).extend_constant(None, len(frame) - 1))
    return frame if schema.reading["id"] else frame.drop("id")


def load_digest_table(run_directory: Path, report: runs.Report, with_test: bool) -> pl.DataFrame:
    table = read_stored_table(run_directory / ROW_DIGESTS_FILE)
    if with_test:
        return table
    if "sketch_spec" not in table.columns:  # release 0.2.0 stored no sketches
        with suppress(InputError):
            return build_digest_table(read_plain_training_data(run_directory, report), with_test=False)
    return table.filter(~pl.col("test"))


def read_sketch_spec(table: pl.DataFrame) -> SketchSpec | None:
    """Return None if the digest `table` has no sketches, as when rounding cannot change any column."""
    return SketchSpec.parse_json(table["sketch_spec"][0]) if "cell_digests" in table.columns else None
