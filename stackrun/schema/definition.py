"""The role and notation of each training column. A run stores them as schema.json, and parses new data with them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.config.names import normalize_name
from stackrun.core.task import ColumnType, Feature
from stackrun.schema.cells import FactorizedColumn
from stackrun.schema.levels import match_levels

LabelType = Literal["text", "integer", "float", "boolean", "duration"]
Role = Literal["number", "category", "date", "text", "id", "constant", "dropped", "target", "group", "weight", "fold"]
FEATURE_ROLES = ("number", "category", "date", "text")


@dataclass
class Column:
    """One column of the training table. The field names are keys of schema.json."""

    name: str
    role: Role
    reason: str = ""  # why it is not a feature
    levels: list[str] = field(default_factory=list)  # of a category; "" is the missing value
    # Other training spellings of `levels`, such as 7.0 for 7. A shipped model cannot derive them.
    spellings: list[str] = field(default_factory=list, compare=False)
    parts: list[str] = field(default_factory=list)  # of a date: the names of its features
    view: str = ""  # "items" of a list or "words" of a label: the cells are also passed as text, for derived features
    unit: str | None = None  # of a number whose cells have one
    is_flag: bool = False  # a number that may also be written as true or false
    largest_percent: float | None = None  # of a number that was written with a percent sign, as a fraction
    max_unsigned_percent: float | None = None  # the largest value without a percent sign that is read as a fraction
    # The decimal mark in training; "" if no cell had one. None in runs that were stored without this field.
    decimal: str | None = None
    is_decimal_fixed: bool = False  # `decimal` takes precedence over the other columns of new data
    is_above_fractions: bool = False  # most training values were too large to be percentages written as fractions
    exponent: int = 0  # models get the number times 2**exponent
    day_first: bool | None = None  # of a date whose field order differed from that of its file
    year_first: bool = False  # 24/01/31 is in 2024
    century_start: int | None = None  # two-digit years are in [century_start, century_start + 100)
    placeholder_days: list[int] = field(default_factory=list)  # days since 1970 that mean a missing date
    month_locales: list[str] = field(default_factory=list)  # the languages of a date's month names
    utc: bool = False  # a date's parts are computed in UTC, not in local time
    day_of_times: str | None = None  # the date to add to a sheet's times of day
    categorical: Literal["", "category", "ordered"] = ""  # declared by the dtype or the config, not inferred
    made_by: str = ""  # the last function in `features` that creates or changes it

    def is_among(self, names: Iterable[str]) -> bool:
        return normalize_name(self.name) in map(normalize_name, names)

    @property
    def type(self) -> ColumnType:
        kind: Any = self.role
        if kind == "category":
            kind = self.categorical or ("flag" if {*self.levels} <= {"", "false", "true"} else "words")
        return ColumnType(kind, tuple(self.levels), self.exponent)

    def encode_levels(self, cells: FactorizedColumn | pl.Series, missing: list[str]) -> tuple[np.ndarray, int]:
        """Return each row's index into `levels`, with NaN for no match, and the number of rows with an unseen value."""
        return match_levels(cells, self.levels, missing)


@dataclass
class InputColumn(Column):
    """A raw column, as the functions in `features` receive it. `role` selects the parser of its cells."""

    dtype: str = "float64"  # a pandas dtype
    blanks: list[str] = field(default_factory=list)  # the missing-value markers of a text column


@dataclass
class Schema:
    columns: list[Column]
    target: str
    classes: list[str]  # as written in the training data; empty for regression
    reading: dict[str, Any]  # the `dataset` keys that apply to new data
    separator: str | None = None  # of the training file
    label_type: LabelType = "float"  # of the target, and so of predictions
    inputs: list[InputColumn] = field(default_factory=list)  # empty for a run with no `features`
    input_reading: dict[str, Any] = field(default_factory=dict)  # overrides of `reading` for `inputs`
    verify_batches: bool = False  # recompute `features` per row where the batch affects them; False in older runs

    @classmethod
    def from_run(cls, run_directory: Path, report: runs.Report) -> Self:
        values = runs.read_schema(run_directory, report)
        with runs.wrap_load_errors(run_directory, "schema.json"):
            inputs = [InputColumn(**column) for column in values.pop("inputs", [])]
            return cls([Column(**column) for column in values.pop("columns")], inputs=inputs, **values)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def feature_columns(self) -> list[Column]:
        return [column for column in self.columns if column.role in FEATURE_ROLES]

    @property
    def required_columns(self) -> list[Column]:
        """The raw columns that new data must have."""
        return [*self.inputs] or self.feature_columns

    @property
    def text_column_names(self) -> list[str]:
        """The columns that a file reader must not convert to numbers."""
        names = [column.name for column in (*self.columns, *self.inputs) if column.role != "number"]
        return [*names, self.reading.get("id") or ""]

    @property
    def known_words(self) -> list[str]:
        """The column names and labels that new data is likely to contain."""
        return [*self.classes, *(word for column in self.columns for word in (column.name, *column.levels))]

    @property
    def target_column(self) -> Column:
        return next((column for column in self.columns if column.role == "target"), Column(self.target, "target"))

    @property
    def target_unit(self) -> str | None:
        return self.target_column.unit

    @property
    def column_types(self) -> dict[str, ColumnType]:
        return {column.name: column.type for column in self.feature_columns}

    @property
    def features(self) -> tuple[Feature, ...]:
        features: list[Feature] = []
        for column in self.feature_columns:
            kind: Any = "number" if column.role == "date" else column.role
            features += [
                Feature(column.name, kind, levels=len(column.levels), part=part) for part in column.parts or [""]
            ]
        viewed = (column for column in self.feature_columns if column.view)
        return (*features, *(Feature(column.name, "text", part=column.view, is_optional=True) for column in viewed))
