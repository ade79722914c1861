"""The stored summary of each training column, against which new data is checked. `monitoring.profiling` computes it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from stackrun import runs
from stackrun.core.task import Rows
from stackrun.report.formatting import SECONDS_PER_DAY
from stackrun.schema.definition import Schema

PROFILE_FILE = "profile.json"
QUANTILES = np.array([0, 1, *range(5, 100, 5), 99, 100]) / 100
_SAMPLE_CELL_COUNT = 2_000_000
_SAMPLE_SIZE_RANGE = (1_000, 10_000)
_FIELDS_BY_JSON_KEY = {
    "blank": "missing_rate",
    "novel": "new_level_rate",
    "size": "magnitude",
    "changes": "change_rate",
    "blank_run": "missing_design_effect",
    "rows": "row_count",
    "sampled": "sample_size",
}


def compute_sample_size(rows: Rows) -> int:
    return int(np.clip(_SAMPLE_CELL_COUNT // (rows.values.shape[1] + 1), *_SAMPLE_SIZE_RANGE))


def extract_numeric_columns(schema: Schema, rows: Rows) -> dict[str, np.ndarray]:
    """Return each feature column as one number per row, with NaN for a missing value.

    A number is in the file's units, a date is in seconds since 1970, a category is its level's code, and a text is
    its length in characters.
    """
    columns = {column.name: column for column in schema.feature_columns}
    values = np.ascontiguousarray(rows.values.T)
    arrays = {}
    for feature in schema.features:
        column = columns[feature.column]
        if column.role == "text":
            lengths = np.fromiter(map(len, rows.get_cells(feature)), float, len(rows))
            arrays[column.name] = np.where(lengths > 0, lengths, np.nan)
        elif feature.part == "days":
            arrays[column.name] = values[rows.get_index(feature)] * SECONDS_PER_DAY
        elif not feature.part:
            cells = np.ldexp(values[rows.get_index(feature)], -column.exponent)
            arrays[column.name] = np.where(cells == 0, np.nan, cells) if column.levels[:1] == [""] else cells
    return arrays


@dataclass(frozen=True)
class ColumnProfile:
    """In the units of `extract_numeric_columns`. `values` and `shares` are empty if every cell was missing."""

    role: str
    missing_rate: float
    values: list[float]  # at QUANTILES, or a category's most frequent codes
    shares: list[float]  # of the non-missing cells: at or below each quantile, or equal to each code
    new_level_rate: float = 0.0  # the expected share of a category's new cells that have an unseen level
    magnitude: float = 0.0  # the median of the nonzero absolute values
    change_rate: float = 1.0  # a lower bound on the share of rows that differ from the previous row
    missing_design_effect: float = 1.0  # rows per independent observation of missingness, which comes in runs
    is_sorted: bool = False  # it rises or falls with the row order, or with time
    design_effect: float = 1.0  # sampled rows per independent observation, given groups or time

    def compute_shares(self, values: np.ndarray) -> np.ndarray:
        """Return the equivalent of `shares` for the non-missing `values`."""
        ordered = np.sort(values)
        counts = np.searchsorted(ordered, self.values, "right")
        return (counts - np.searchsorted(ordered, self.values) if self.role == "category" else counts) / len(values)


@dataclass(frozen=True)
class Profile:
    row_count: int
    sample_size: int  # the number of rows that it was computed from
    has_time: bool
    group_size: float  # the mean, over training rows, of the size of the row's group
    columns: dict[str, ColumnProfile]

    @classmethod
    def load(cls, run_directory: Path) -> Self:
        def rename_keys(record: dict[str, Any]) -> dict[str, Any]:
            return {_FIELDS_BY_JSON_KEY.get(key, key): value for key, value in record.items()}

        with runs.wrap_load_errors(run_directory, PROFILE_FILE) as path:
            fields = rename_keys(json.loads(path.read_bytes()))
            columns = {name: ColumnProfile(**rename_keys(column)) for name, column in fields.pop("columns").items()}
            return cls(columns=columns, **fields)

    def save(self, run_directory: Path) -> None:
        json_keys = {field: key for key, field in _FIELDS_BY_JSON_KEY.items()}

        def to_record(profile: object) -> dict[str, Any]:
            return {json_keys.get(field, field): value for field, value in vars(profile).items()}

        text = json.dumps(self, default=to_record, ensure_ascii=False, allow_nan=False)
        runs.write_text(run_directory / PROFILE_FILE, text + "\n")
