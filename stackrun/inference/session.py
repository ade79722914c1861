"""Read and predict one input: a file in chunks, a frame, or the records of one request."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows
from stackrun.errors import InputError, Notice, get_first_line
from stackrun.inference.input_checks import MIN_ROW_COUNT, FileSample, build_anomaly_notices, find_anomalies
from stackrun.inference.prediction_files import PredictionFile
from stackrun.inference.prediction_tables import build_prediction_table
from stackrun.schema.table import Table

if TYPE_CHECKING:
    from stackrun.inference.predictor import TablePredictor
    from stackrun.io.functions.runner import FunctionRunner

type ColumnBuilder = Callable[[Predictions, Rows], Sequence[pl.Series]]  # extra output columns, such as intervals


@dataclass(frozen=True)
class _Inputs:
    table: Table
    ids: pl.Series | None
    feature_table: Table
    rows: Rows
    external_predictions: dict[str, Predictions]
    included: dict[str, Chunk]  # the same rows in each included run


@dataclass(frozen=True)
class Chunk(_Inputs):
    """Consecutive rows of an input: as written, after the feature functions, as model input, and as predicted."""

    predictions: Predictions


def _prefetch(chunks: Iterator[_Inputs]) -> Iterator[_Inputs]:
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, chunks, None)
        while (chunk := future.result()) is not None:
            future = executor.submit(next, chunks, None)
            yield chunk


class PredictionSession:
    """The state of one input: its conventions, its row offset, and the counts and sample for its warnings."""

    def __init__(self, predictor: TablePredictor) -> None:
        self.predictor, self.reader = predictor, predictor.create_reader()
        self.sample, self._row_offset = FileSample(predictor.schema), 0
        self._included = {name: child.start_session() for name, child in predictor.included.items()}
        self._runner: FunctionRunner | None = None
        if predictor.functions:
            from stackrun.io.functions import runner  # it loads pandas

            self._runner = runner.FunctionRunner(predictor.functions, predictor.schema, predictor.reading)

    def list_included_sessions(self) -> list[PredictionSession]:
        """Return the sessions of the included runs, in the order of `list_included_predictors`."""
        children = list(self._included.values())
        return [*children, *(descendant for child in children for descendant in child.list_included_sessions())]

    def predict_chunks(self, data: Path | Table) -> Iterator[Chunk]:
        """Predict a whole file or table. With several cores, the next chunk is read while the models run."""
        if isinstance(data, Table):
            return map(self.predict_chunk, [data])
        inputs = map(self._prepare_inputs, self._iter_tables(data))
        return map(self._predict, _prefetch(inputs) if self.predictor.cores > 1 else inputs)

    def predict_chunk(self, table: Table) -> Chunk:
        """Predict `table`, which has the next rows of the input."""
        return self._predict(self._prepare_inputs(table))

    def iter_prediction_tables(
        self, data: Path | Table, proba: bool, typed: bool = False, extra_columns: ColumnBuilder | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield the columns of `stackrun predict`. `typed` gives labels their original type."""
        schema = self.predictor.schema
        if proba and not schema.classes:
            raise InputError("--proba needs classes, and this run is a regression.")
        for chunk in self.predict_chunks(data):
            columns = extra_columns(chunk.predictions, chunk.rows) if extra_columns else ()
            yield build_prediction_table(chunk.predictions, schema, chunk.ids, proba, typed, columns)

    def read_rows(self, table: Table) -> tuple[Table, Rows]:
        """Return the next raw rows `table` with the columns of the feature functions, and as model input."""
        predictor = self.predictor
        if table.has_independent_rows and table.separator != predictor.schema.separator:
            table = replace(table, separator=predictor.schema.separator)  # records follow each run's training file
        with predictor.input_lock:
            feature_table = self._runner(table) if self._runner else table
            self.sample.add(rows := self.reader.read(feature_table))
            return feature_table, predictor.embeddings.append_columns(rows, predictor.cores)

    def collect_notices(self) -> list[Notice]:
        """Return the warnings about the run and the rows so far."""
        anomalies: dict[str, str] = {}
        merged = copy(self.reader)
        for session in (self, *self.list_included_sessions()):  # an included run may read other columns
            reader, sample = session.reader, session.sample
            if sample.row_count >= MIN_ROW_COUNT and (profile := session.predictor.profile):
                anomalies = find_anomalies(profile, sample, reader.unseen_counts) | anomalies
            if session is not self:
                merged.unseen_counts = merged.unseen_counts | reader.unseen_counts
                merged.overflow_counts = merged.overflow_counts | reader.overflow_counts
                merged.percent_columns = merged.percent_columns | reader.percent_columns
        return self.predictor.get_run_notices() + merged.get_notices() + build_anomaly_notices(anomalies)

    def _iter_tables(self, path: Path) -> Iterator[Table]:
        for table in self.predictor.iter_chunks(path, include_empty=True):
            if len(table):
                yield table
            else:
                self.reader.record_skipped_rows(table)

    def _prepare_inputs(self, table: Table) -> _Inputs:
        ids = self.predictor.get_ids(table)
        included = {name: session.predict_chunk(table) for name, session in self._included.items()}
        external = {name: chunk.predictions for name, chunk in included.items()}
        for name, file in self.predictor.prediction_files.items():
            external[name] = self._look_up_predictions(name, file, table, ids)
        self._row_offset += len(table)
        return _Inputs(table, ids, *self.read_rows(table), external, included)

    def _look_up_predictions(self, name: str, file: PredictionFile, table: Table, ids: pl.Series | None) -> Predictions:
        if ids is None:
            if id_name := self.predictor.schema.reading["id"]:
                raise InputError(f"{table.source} needs the column {id_name!r}, to match {name}'s file.")
            return file.get_predictions(pl.int_range(len(table), eager=True) + self._row_offset)
        try:
            return file.get_predictions(ids)
        except InputError:
            if not table.has_independent_rows or not len(rows := file.find_unknown_ids(ids)):
                raise
            raise table.make_error(rows[0], ids.name, f"{file.table.source} has no prediction for this id.") from None

    def _predict(self, inputs: _Inputs) -> Chunk:
        predictions = self._predict_rows(inputs.table, inputs.rows, inputs.external_predictions)
        return Chunk(**vars(inputs), predictions=predictions)

    def _predict_rows(
        self, table: Table, rows: Rows, external: Mapping[str, Predictions], first_row: int = 0
    ) -> Predictions:
        """Predict `rows`, which start at `first_row` of `table`. If a model rejects them, bisect to name one row."""
        try:
            return self.predictor.engine.predict(rows, self.predictor.cores, external)
        except InputError:
            raise
        except ValueError as error:  # such as a missing value for a model with `preprocess: none`
            reason = get_first_line(error)
        if len(rows) == 1:
            features = (feature for feature in self.predictor.schema.features if feature.kind != "text")
            missing_names = (feature.column for feature in features if np.isnan(rows.get_cells(feature)[0]))
            name = next(missing_names, None) if "NaN" in reason else None
            raise table.make_error(first_row, name, f"a model refused this row: {reason}")
        for half in (slice(0, len(rows) // 2), slice(len(rows) // 2, None)):
            half_external = {name: values[half] for name, values in external.items()}
            self._predict_rows(table, rows[half], half_external, first_row + half.start)
        raise InputError(f"{table.source}: a model refused these rows: {reason}")
