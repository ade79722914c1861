"""The rows that an ONNX graph is checked on: real ones, and the same with missing, extreme and respelled values."""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from stackrun.core.task import Rows
from stackrun.inference.profile import Profile, extract_numeric_columns
from stackrun.io.frames import convert_to_table
from stackrun.schema.cells import MISSING_MARKERS
from stackrun.schema.definition import Column, Schema
from stackrun.schema.row_reader import RowReader

InputArrays = Mapping[str, np.ndarray]  # by column, as a shipped file takes them
MAX_SAMPLE_ROWS = 10_000
_SYNTHETIC_ROW_COUNT, _MIN_EDGE_CASE_ROWS = 500, 300
_UNSEEN_LEVEL = "a level that no row had"
_UNUSUAL_TEXTS = (
    "?!",
    "  Mixed CASE, 12 \u0130yi \u039f\u0394\u039f\u03a3 \u65e5\u672c\u8a9e \U0001f600|x;y ",
    "a long text " * 200,
    "\u0926\u093f\u0928 \u0e19\u0e49\u0e33 \u0645\u06cc\u200c\u0631\u0648\u0645 cafe\u0301 \u2764\ufe0f",
)
_EXTREME_DATES = (-2_208_988_800.0, -1.0, 951_868_799.0, 7_258_118_400.0)  # 1900, 1969, a leap day's end, 2200
_LAST_DATE = 253_402_214_400.0  # 9999-12-31
_BEYOND_FLOAT32 = 1e39
_RESPELLINGS = (
    str.upper,
    str.lower,
    str.title,
    lambda cell: f"  {cell}",
    lambda cell: f"{cell}\xa0\t   ",
    lambda cell: unicodedata.normalize("NFD", cell),
    lambda cell: cell.lstrip("0"),
    lambda cell: f"00{cell}" if cell.isdecimal() else cell,
    lambda cell: f"{cell}.0" if cell.isdecimal() else cell,
)


@dataclass(frozen=True)
class ParitySample:
    description: str  # also a key of `checked.rows` in model.json
    inputs: InputArrays  # for the ONNX file
    rows: Rows  # as `predict` reads the same cells

    @classmethod
    def from_inputs(cls, description: str, inputs: InputArrays, schema: Schema) -> Self:
        columns = []
        for column in schema.feature_columns:
            dtype = pl.Float64 if column.role in ("number", "date") else pl.String
            cells = pl.Series(column.name, inputs[column.name], dtype, nan_to_null=True)
            is_date = column.role == "date"
            columns.append((cells * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us")) if is_date else cells)
        # The ONNX file takes plain numbers, which `predict` rejects for a duration or for a very large percentage.
        plain_columns = [replace(column, unit=None, largest_percent=None) for column in schema.columns]
        reader = RowReader.from_schema(replace(schema, columns=plain_columns))
        return cls(description, inputs, reader.read(convert_to_table(pl.DataFrame(columns))))


def to_input_arrays(rows: Rows, schema: Schema) -> InputArrays:
    """Convert parsed `rows` to the inputs of an ONNX file."""
    numbers, inputs = extract_numeric_columns(schema, rows), {}
    texts = {feature.column: rows.get_cells(feature) for feature in schema.features if feature.kind == "text"}
    for column in schema.feature_columns:
        if column.name in texts:
            inputs[column.name] = texts[column.name]
        elif column.role == "category":
            inputs[column.name] = _decode_levels(column, numbers[column.name])
        else:  # Rows stores a date in days, so its seconds need rounding
            inputs[column.name] = numbers[column.name].round(3) if column.role == "date" else numbers[column.name]
    return inputs


def _decode_levels(column: Column, codes: np.ndarray) -> np.ndarray:
    return np.array([*column.levels, ""], object)[np.nan_to_num(codes, nan=-1).astype(int)]


def generate_synthetic_inputs(schema: Schema, profile: Profile | None) -> InputArrays:
    """Return independent columns. A number or date follows its training quantiles, if `profile` has any."""
    rng, inputs = np.random.default_rng(0), {}
    for column in schema.feature_columns:
        if column.role == "category":
            inputs[column.name] = _decode_levels(column, rng.integers(len(column.levels), size=_SYNTHETIC_ROW_COUNT))
        elif column.role == "text":
            inputs[column.name] = rng.choice(
                np.array(["a short text", *_UNUSUAL_TEXTS[:2]], object), _SYNTHETIC_ROW_COUNT
            )
        elif profile and (quantiles := profile.columns[column.name].values):
            positions = rng.random(_SYNTHETIC_ROW_COUNT) * (len(quantiles) - 1)
            inputs[column.name] = np.interp(positions, np.arange(len(quantiles)), quantiles).round(
                0 if column.role == "date" else 99
            )
        elif column.role == "date":
            inputs[column.name] = rng.integers(2 * 10**9, size=_SYNTHETIC_ROW_COUNT).astype(float)
        else:
            magnitudes = 10 ** rng.uniform(-1, 4, _SYNTHETIC_ROW_COUNT)
            inputs[column.name] = np.ldexp(rng.normal(1, 1, _SYNTHETIC_ROW_COUNT) * magnitudes, -column.exponent)
    return inputs


def generate_samples(description: str, inputs: InputArrays, schema: Schema) -> Iterator[ParitySample]:
    yield ParitySample.from_inputs(description, inputs, schema)
    rng, columns = np.random.default_rng(0), schema.feature_columns
    row_count = max(_MIN_EDGE_CASE_ROWS, min(2 * len(columns), MAX_SAMPLE_ROWS // 5))
    row_indices = rng.integers(len(inputs[columns[0].name]), size=row_count)
    for kind, list_values in (
        ("rows with blanks", _list_missing_values),
        ("rows with unseen or extreme values", _list_extreme_values),
    ):
        changed = {}
        for index, column in enumerate(columns):
            values = np.array(list_values(column, inputs[column.name]), inputs[column.name].dtype)
            is_replaced = np.arange(row_count) % len(columns) == index  # each column in turn
            if list_values is _list_missing_values:
                is_replaced |= rng.random(row_count) < 0.1
            changed[column.name] = np.where(
                is_replaced, rng.choice(values, row_count), inputs[column.name][row_indices]
            )
        yield ParitySample.from_inputs(kind, changed, schema)
    if string_columns := [column for column in columns if column.role in ("category", "text")]:
        changed = {column.name: inputs[column.name][row_indices] for column in columns}
        missing = [*sorted(MISSING_MARKERS), *(schema.reading.get("missing") or [])]
        for column in string_columns:
            changed[column.name] = _respell_cells(changed[column.name], [*missing, *column.spellings], rng)
        yield ParitySample.from_inputs("rows with other spellings", changed, schema)


def _respell_cells(cells: np.ndarray, replacements: list[str], rng: np.random.Generator) -> np.ndarray:
    """Replace a fifth of `cells` by `replacements`, and then respell each cell in a random way."""
    cells = np.where(rng.random(len(cells)) < 0.2, rng.choice(np.array(replacements, object), len(cells)), cells)
    indices = rng.integers(len(_RESPELLINGS), size=len(cells))
    return np.array([_RESPELLINGS[index](cell) for index, cell in zip(indices, cells, strict=True)], object)


def _list_missing_values(column: Column, _: np.ndarray) -> list[object]:
    if column.role in ("category", "text"):
        return ["", "", "NA"]
    return [np.nan] if column.role == "date" or column.exponent else [np.nan, np.nan, _BEYOND_FLOAT32]


def _list_extreme_values(column: Column, cells: np.ndarray) -> list[object]:
    if column.role == "date":
        return [*_EXTREME_DATES, *[_LAST_DATE] * bool(column.placeholder_days)]
    if column.role != "number":
        return [_UNSEEN_LEVEL] if column.role == "category" else list(_UNUSUAL_TEXTS)
    low, high = np.nan_to_num([np.fmin.reduce(cells), np.fmax.reduce(cells)])
    return [
        float(np.clip(0, low - 100 * (high - low), high + 100 * (high - low))),
        low,
        high,
        *(end + side * multiple * (high - low) for end, side in ((low, -1), (high, 1)) for multiple in (1, 100)),
    ]
