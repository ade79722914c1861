"""The inputs of a graph, as the `TensorRows` that models get."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from stackrun.config.names import parse_finite_float
from stackrun.core.task import Feature, index_features
from stackrun.deployment.inputs.categories import CategoryCodes
from stackrun.deployment.inputs.dates import compute_date_part
from stackrun.features.tensor_rows import LazyMatrix, TensorRows
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.characters import clear_missing_values
from stackrun.onnx.tensors import column_stack, count_rows, make_input, where
from stackrun.schema.cells import MISSING_MARKERS
from stackrun.schema.definition import Column, Schema
from stackrun.schema.placeholder_dates import mask_placeholder_dates
from stackrun.schema.row_reader import MAX_FLOAT32


def make_parsed_inputs(features: Sequence[Feature]) -> TensorRows:
    """Return rows whose inputs `values` and `texts` are the fields of `Rows` that stackrun has already parsed."""
    text_count = sum(feature.kind == "text" for feature in features)
    values = make_input("values", float, len(features) - text_count)
    texts = make_input("texts", object, text_count)
    row_count = count_rows(values if values.width else texts)
    return TensorRows(values, texts, index_features(features), lambda: row_count, _get_max_level_count(features))


def make_raw_inputs(schema: Schema) -> TensorRows:
    """Return rows whose inputs are the user's columns, each under its name."""
    features = schema.features
    reader = _RawReader(schema)
    # Any other feature is a text embedding, which follows the schema's values.
    indices = defaultdict(lambda: len(features), index_features(features))
    values, texts = LazyMatrix(reader.read_values), LazyMatrix(reader.read_text)
    return TensorRows(values, texts, indices, reader.count_rows, _get_max_level_count(features))


def _get_max_level_count(features: Sequence[Feature]) -> int:
    return max((feature.levels for feature in features), default=0)


class _RawReader:
    """The ONNX form of `RowReader`, for cells that are already numbers or strings."""

    def __init__(self, schema: Schema) -> None:
        self._missing: list[str] = schema.reading.get("missing") or []
        self._columns = {column.name: column for column in schema.feature_columns}
        self._value_features = [feature for feature in schema.features if feature.kind != "text"]
        self._text_features = [feature for feature in schema.features if feature.kind == "text"]
        self._vectors: dict[int, Any] = {}
        self._categories = CategoryCodes(self._missing)

    def read_values(self, indices: int | list[int]) -> Any:
        if isinstance(indices, int):
            return self.read_values([indices])[:, 0]
        if max(indices) >= len(self._value_features):
            raise NotConvertibleError("a pretrained text model")
        new_features = {index: self._value_features[index] for index in sorted(set(indices) - self._vectors.keys())}
        categories = [self._columns[feature.column] for feature in new_features.values() if feature.kind == "category"]
        self._categories.add_columns([(column, _make_column_input(column)) for column in categories])
        for index, feature in new_features.items():
            self._vectors[index] = self._read_vector(self._columns[feature.column], feature.part)
        return column_stack([self._vectors[index] for index in indices])

    def _read_vector(self, column: Column, part: str) -> Any:
        if column.role == "category":
            return self._categories.get_codes(column)
        cells = _make_column_input(column)
        if column.role == "date":
            return compute_date_part(mask_placeholder_dates(_mask_overflows(cells), column.placeholder_days), part)
        for sentinel in sorted(set(map(parse_finite_float, self._missing)) - {None}):  # type: ignore[type-var]
            cells = where(cells == sentinel, np.nan, cells)
        if column.exponent:  # in two steps, because the whole power may overflow a float64
            cells = cells * 2.0 ** (column.exponent // 2) * 2.0 ** (column.exponent - column.exponent // 2)
        return _mask_overflows(cells)

    def read_text(self, index: int) -> Any:
        cells = _make_column_input(self._columns[self._text_features[index].column])
        return clear_missing_values(cells, [*MISSING_MARKERS, *self._missing])

    def count_rows(self) -> Any:
        return count_rows(_make_column_input(min(self._columns.values(), key=lambda column: bool(column.made_by))))


def _mask_overflows(values: Any) -> Any:
    return where(np.abs(values) <= MAX_FLOAT32, values, np.nan)


def _make_column_input(column: Column) -> Any:
    if column.made_by:
        raise NotConvertibleError(f"the column {column.name!r}, made by your function {column.made_by}")
    return make_input(column.name, float if column.role in ("number", "date") else object)
