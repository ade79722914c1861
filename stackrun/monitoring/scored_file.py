"""A new file as one run reads it: its predictions, targets, weights, groups, times and row digests."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.core.predictions import concatenate
from stackrun.core.task import Targets
from stackrun.errors import InputError, Notice
from stackrun.inference.out_of_fold import StoredOutOfFold
from stackrun.inference.predictor import MemberFileError, Predictor
from stackrun.monitoring.row_digests import compute_row_digests, load_digest_table, read_sketch_spec
from stackrun.monitoring.sketch_matching import Sketches
from stackrun.schema.conventions import Conventions
from stackrun.schema.metadata import read_group_names, read_targets
from stackrun.schema.table import Table
from stackrun.schema.target import read_target_values

# Each dataset key for row metadata, and the consequence of lacking its column.
_METADATA_KEYS = {
    "weight": "the rows count equally",
    "group": "the rows are treated as independent",
    "time": "the rows are treated as independent",
}


class ScoredFile:
    def __init__(
        self,
        run_directory: Path,
        data: Path | Table,
        use: str | None,
        cores: int,
        members: Mapping[str, Path],
        reading: dict[str, Any] | None,
        with_recommended: bool,
    ) -> None:
        """`with_recommended` also predicts the run's recommended result, in the same pass over `data`."""
        runs.reject_format_1(runs.read_report(run_directory), "`stackrun score`")
        self.predictor = predictor = Predictor(run_directory, use, cores, members, reading)
        self.name, self.report, self.schema = run_directory.resolve().name, predictor.report, predictor.schema
        self.result, self.session = predictor.result, predictor.start_session()
        self.training_targets = StoredOutOfFold(run_directory, self.report).targets
        self.training_digests = load_digest_table(run_directory, self.report, with_test=self.result["leaky"])
        dataset = self.report["config"]["dataset"]
        self.metadata_columns = {key: dataset[key] for key in _METADATA_KEYS if dataset.get(key)}
        self.notices: list[Notice] = []
        recommended = None
        if with_recommended and self.report["recommended"] != self.result["name"]:
            try:
                recommended = Predictor(run_directory, self.report["recommended"], cores, members, reading)
            except MemberFileError as error:
                self.notices.append(Notice("no_recommended", f"The recommended result is not scored: {error}"))
        recommended_session = recommended.start_session() if recommended else None
        kept_names = [self.schema.target, self.schema.reading["id"] or "", *self.metadata_columns.values()]
        sketch_spec = read_sketch_spec(self.training_digests)
        tables, predictions, recommended_predictions, digests, sketches = [], [], [], [], []
        for chunk in self.session.predict_chunks(data):
            table = chunk.feature_table
            tables.append(table.select(dict.fromkeys(filter(None, map(table.find_column, kept_names)))))
            predictions.append(chunk.predictions)
            digests.append(compute_row_digests(chunk.rows, self.schema))
            if recommended_session:
                recommended_predictions.append(recommended_session.predict_chunk(chunk.table).predictions)
            if sketch_spec:
                sketches.append(Sketches.compute(chunk.rows, self.schema, sketch_spec))
        if not tables:
            raise InputError(f"{data} has no rows to score.")
        frame = pl.concat([table.frame for table in tables], how="vertical_relaxed")
        self.table = replace(tables[0], frame=frame, line_numbers=pl.concat([table.line_numbers for table in tables]))
        self.predictions, self.digests = concatenate(predictions), np.concatenate(digests)
        self.sketches = Sketches.concatenate(sketches) if sketches else None
        self._recommended = (recommended.result, concatenate(recommended_predictions)) if recommended else None

    def select_recommended(self) -> Self:
        """Return a copy with the recommended result and its predictions, or `self` if that was not also predicted."""
        if not self._recommended:
            return self
        selected = copy(self)
        selected.result, selected.predictions = self._recommended
        return selected

    def read_target(self, classes: list[str]) -> np.ndarray | None:
        """Return numbers, or codes of `classes` with -1 for other labels. NaN is missing; None means all are."""
        values = read_target_values(self.table, replace(self.schema, classes=classes), self._configure_conventions())
        return None if values is None or np.isnan(values).all() else values

    def read_groups(self) -> pl.Series | None:
        return read_group_names(self.table, self._configure_conventions("group").spec)

    def add_metadata(self, targets: Targets, row_indices: np.ndarray, keys: Iterable[str] = _METADATA_KEYS) -> Targets:
        """Return `targets` with the weights, groups and times of `row_indices`, where the file has them."""
        table = self.table.take(row_indices)
        for key in (key for key in keys if key in self.metadata_columns):
            name = self.metadata_columns[key]
            try:
                if not table.find_column(name):
                    raise InputError(f"{table.source} has no column {name!r}.")
                parsed = read_targets(targets.values, (), table, self._configure_conventions(key), self.schema.columns)
                targets = replace(targets, **{f"{key}s": getattr(parsed, f"{key}s")})
            except InputError as error:
                if key == "weight" and table.find_column(name):
                    raise
                text = f"{error} So dataset.{key} is not used, and {_METADATA_KEYS[key]}."
                self.notices.append(Notice(f"no_{key}s", text))
        return targets

    def _configure_conventions(self, enabled_key: str | None = None) -> Conventions:
        """Return the file's number and date conventions, with every metadata key but `enabled_key` unset."""
        conventions = self.session.reader.conventions
        update = {key: self.metadata_columns.get(key) if key == enabled_key else None for key in _METADATA_KEYS}
        conventions.spec = conventions.spec.model_copy(update=update)
        return conventions
