"""Read an external model's file of predictions, and match its rows by id."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from stackrun.config.names import find_label
from stackrun.config.specs import DatasetSpec
from stackrun.core.predictions import Predictions, encode_one_hot
from stackrun.errors import InputError, format_count, format_list
from stackrun.inference.prediction_tables import get_export_column_names
from stackrun.io.files import ReadHints, read_table
from stackrun.schema.cells import as_text, normalize_cells
from stackrun.schema.conventions import Conventions
from stackrun.schema.definition import Schema
from stackrun.schema.numbers import parse_numbers
from stackrun.schema.table import Table
from stackrun.schema.target import read_target_values


def match_ids(requested_ids: pl.Series, available_ids: pl.Series, source: str, noun: str = "row") -> np.ndarray:
    """Return the index in `available_ids` of each of `requested_ids`. `source` and `noun` are for error messages."""
    requested_ids, available_ids = (normalize_cells(as_text(ids)) for ids in (requested_ids, available_ids))
    if requested_ids.equals(available_ids):
        return np.arange(len(requested_ids))
    if len(duplicates := available_ids.filter(available_ids.is_duplicated())):
        raise InputError(f"{source} has the id {duplicates[0]!r} more than once.")
    indices = requested_ids.replace_strict(
        available_ids, pl.int_range(len(available_ids), eager=True), default=None, return_dtype=pl.Int64
    )
    if indices.null_count():
        missing_ids = requested_ids.filter(indices.is_null())
        raise InputError(
            f"{source} is missing {format_count(len(missing_ids), noun)}, "
            f"with the ids {format_list(missing_ids.head(5))}."
        )
    return indices.to_numpy()


class PredictionFile:
    """Ids, with `proba_<label>` columns or one column of labels, numbers, or the positive class's probability."""

    def __init__(self, path: Path, schema: Schema, positive: int) -> None:
        self.schema, self.conventions = schema, Conventions(DatasetSpec.model_validate({}))
        id_name, target = get_export_column_names(schema)
        self.table = read_table(path, self.conventions.spec, ReadHints([id_name, target], is_new_data=True))
        if (id_column := self.table.find_column(id_name)) is None:
            raise InputError(f"{path} has no column {id_name!r} to match its rows by.")
        self.ids = self.table.get_column(id_column)
        other_columns = [
            name for name in self.table.frame.columns if name not in (id_column, self.table.find_column("fold"))
        ]
        probability_columns = [name for name in other_columns if name.lower().startswith("proba_")]
        value_column = self.table.find_column(target) or (
            other_columns[0] if len(other_columns) == 1 and not probability_columns else None
        )
        if not value_column and not (probability_columns and schema.classes):
            raise InputError(f"{path} needs a column named {target!r}, or proba_<label> columns.")
        self.predictions = self._read_predictions(value_column, probability_columns, positive)

    def find_row_indices(self, ids: pl.Series) -> np.ndarray:
        return match_ids(ids, self.ids, self.table.source)

    def find_unknown_ids(self, ids: pl.Series) -> pl.Series:
        """Return the indices of the `ids` that the file lacks."""
        return (~normalize_cells(as_text(ids)).is_in(normalize_cells(as_text(self.ids)).implode())).arg_true()

    def get_predictions(self, ids: pl.Series) -> Predictions:
        return self.predictions[self.find_row_indices(ids)]

    def _read_numbers(self, name: str) -> np.ndarray:
        numbers = self.conventions.resolve_values(parse_numbers(self.table.get_column(name), []), self.table, name)
        self._reject_rows(np.isnan(numbers), name, "there is no prediction")
        return numbers

    def _reject_rows(self, is_invalid: np.ndarray, name: str, problem: str) -> None:
        if is_invalid.any():
            raise InputError(f"{self.table.format_location(int(is_invalid.argmax()), name)}: {problem}.")

    def _read_labels(self, name: str) -> np.ndarray:
        table: Table = replace(self.table, frame=self.table.get_column(name).to_frame(self.schema.target))
        codes = read_target_values(table, self.schema, self.conventions)
        assert codes is not None
        is_unknown = ~(codes >= 0)
        label = self.table.get_column(name)[int(is_unknown.argmax())]
        self._reject_rows(
            is_unknown, name, f"unknown class {label!r}; the classes are {format_list(self.schema.classes)}"
        )
        return codes.astype(int)

    def _read_predictions(self, value_column: str | None, probability_columns: list[str], positive: int) -> Predictions:
        classes = self.schema.classes
        if not classes:
            return Predictions(self._read_numbers(str(value_column))[:, None], "numbers")
        columns = {}
        for name in probability_columns:
            if (code := find_label(name[len("proba_") :], classes)) is None:
                raise InputError(
                    f"{self.table.source}: {name} is for an unknown class; the classes are {format_list(classes)}."
                )
            columns[code] = name
        if value_column and not columns:
            numbers = parse_numbers(self.table.get_column(value_column), []).values
            if len(classes) > 2 or not ((numbers > 0) & (numbers < 1)).any():
                return Predictions(encode_one_hot(self._read_labels(value_column), len(classes)), "probabilities")
            columns, value_column = {positive: value_column}, None
        values = np.zeros((len(self.table), len(classes)))
        for code, name in columns.items():
            values[:, code] = self._read_numbers(name)
            self._reject_rows((values[:, code] < 0) | (values[:, code] > 1), name, "a probability lies between 0 and 1")
        missing_codes = [code for code in range(len(classes)) if code not in columns]
        if len(classes) == 2 and missing_codes:
            values[:, missing_codes[0]] = 1 - values.sum(axis=1)
        elif missing_codes:
            raise InputError(f"{self.table.source} lacks the column proba_{classes[missing_codes[0]]}.")
        self._reject_rows(np.abs(values.sum(axis=1) - 1) > 0.02, name, "the row's probabilities do not sum to 1")
        return Predictions(values, "probabilities", self._read_labels(value_column) if value_column else None)
