"""The learning problem: encoded rows, their targets, and the constraints on their splits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import count
from typing import Literal, Self

import numpy as np

from stackrun.errors import Notice

Index = np.ndarray | slice
ITEM_SEPARATORS, ITEM_PADDING = "|;,", " '\"[]{}"  # of a list in a cell
CELLS = "cells"  # the view of a category that only `preprocess: frame` reads
FeatureId = tuple[str, str]  # the name of the column, and `Feature.part` or "text"
_TEXT = "text"


@dataclass(frozen=True)
class Feature:
    column: str  # the source column; a date gives several features
    kind: Literal["number", "category", "text"]
    _: KW_ONLY
    levels: int = 0
    # The view of the column: a date's "days" or "month", or a category's "words" or list of "items".
    part: str = ""
    is_optional: bool = False  # only a model that requests this view receives it

    @property
    def id(self) -> FeatureId:
        return self.column, _TEXT if self.kind == "text" else self.part

    @property
    def is_derived_from(self) -> bool:
        """Whether it is a text or a view from which further features can be derived."""
        return self.kind == "text" and self.part != CELLS

    @property
    def name(self) -> str:
        return f"{self.column} ({self.part})" if self.part and self.kind == "number" else self.column


def make_numeric_features(feature_count: int) -> tuple[Feature, ...]:
    return tuple(Feature(f"x{index}", "number") for index in range(feature_count))


def index_features(features: Iterable[Feature]) -> dict[FeatureId, int]:
    """Return `Rows.feature_indices` for rows that hold `features` in this order."""
    value_indices, text_indices = count(), count()
    return {feature.id: next(text_indices if feature.kind == "text" else value_indices) for feature in features}


def find_feature_indices(indices: Mapping[FeatureId, int], ids: Sequence[FeatureId]) -> tuple[list[int], list[int]]:
    """Return the columns of `ids` in `Rows.values`, and those in `Rows.texts`."""
    return [indices[key] for key in ids if key[1] != _TEXT], [indices[key] for key in ids if key[1] == _TEXT]


def take_columns(matrix: np.ndarray, indices: list[int]) -> np.ndarray:
    """Return a view if `indices` are consecutive, and otherwise a copy."""
    start = indices[0] if indices else 0
    if indices == list(range(start, start + len(indices))):
        return matrix[:, start : start + len(indices)]
    return matrix.take(indices, axis=1)


@dataclass(frozen=True)
class ColumnType:
    """The information needed to reconstruct the user's column from its features."""

    kind: Literal["number", "date", "flag", "words", "category", "ordered", "text"] = "number"
    levels: tuple[str, ...] = ()
    exponent: int = 0


def to_datetimes(days: np.ndarray) -> np.ndarray:
    """Convert `days` since 1970 to datetimes, rounded to the millisecond."""
    return np.round(days * 86_400_000).astype("datetime64[ms]").astype("datetime64[us]")


@dataclass(frozen=True)
class Rows:
    values: np.ndarray  # (rows, features) floats: numbers and category codes; NaN is missing or unseen
    texts: np.ndarray  # (rows, text features) of str
    feature_indices: Mapping[FeatureId, int]  # each feature's column in `values` or in `texts`

    @classmethod
    def from_numbers(cls, values: np.ndarray, features: Sequence[Feature] = ()) -> Self:
        """`features` name the columns of `values`. By default those are x0, x1 and so on."""
        features = features or make_numeric_features(values.shape[1])
        return cls(values, np.empty((len(values), 0), object), index_features(features))

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Self:
        values, texts = np.vstack([part.values for part in parts]), np.vstack([part.texts for part in parts])
        return cls(values, texts, parts[0].feature_indices)

    def get_index(self, feature: Feature) -> int:
        return self.feature_indices[feature.id]

    def get_cells(self, feature: Feature) -> np.ndarray:
        """Return a view, not a copy."""
        return (self.texts if feature.kind == "text" else self.values)[:, self.get_index(feature)]

    def select(self, feature_ids: Sequence[FeatureId] | None) -> Self:
        """Return the input of a fit: these features in this order, or all for None. The result has no names."""
        if feature_ids is None:
            return self
        value_indices, text_indices = find_feature_indices(self.feature_indices, feature_ids)
        return type(self)(take_columns(self.values, value_indices), take_columns(self.texts, text_indices), {})

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Index) -> Self:
        values = self.values[index] if isinstance(index, slice) else self.values.take(index, axis=0)
        return type(self)(values, self.texts[index], self.feature_indices)


@dataclass(frozen=True)
class Targets:
    """The targets of some rows, with the weights, groups and times that scoring and splitting need."""

    values: np.ndarray  # class codes (-1: not seen in training), or numbers
    classes: tuple[str, ...] = ()  # empty for regression
    positive: int = 1
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # codes
    times: np.ndarray | None = None
    is_ordered: bool = True  # the class order is meaningful, not only alphabetical
    inferred_groups: Literal["duplicates", "id"] | None = None  # the source of `groups`, if the user gave none

    @property
    def kind(self) -> str:
        return {0: "regression", 2: "binary"}.get(len(self.classes), "multiclass")

    @property
    def is_constrained(self) -> bool:
        """Whether groups or times rule out a random split of the rows."""
        return self.groups is not None or self.times is not None

    def count_units(self) -> int:
        """Return the number of groups, or of rows if there are no groups."""
        return len(self) if self.groups is None else len(np.unique(self.groups))

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def normalize_weights(self) -> Self:
        """Scale the positive weights to a mean of 1, because regularization is relative to the sum of the weights."""
        if self.weights is None or not self.weights.any():
            return self
        weights = self.weights / self.weights.max()
        mantissas, exponents = np.frexp(weights / weights[weights > 0].mean())
        # Rounding to 32 bits removes the division's error, which could break a tie between a tree's splits.
        return replace(self, weights=np.ldexp(np.round(mantissas * 2**32), exponents - 32))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Index) -> Self:
        arrays = {name: value[index] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]


@dataclass(frozen=True)
class FoldTargets(Targets):
    """The targets of out-of-fold predictions, with the index of the split that scores each one."""

    split_indices: np.ndarray = field(kw_only=True)


@dataclass(frozen=True)
class Task:
    rows: Rows
    features: tuple[Feature, ...]
    targets: Targets
    counted_columns: tuple[str, ...] = ()  # for a user's column indices: includes dropped constant columns
    column_types: dict[str, ColumnType] = field(default_factory=dict)  # by name; any other is a number

    @property
    def columns(self) -> list[str]:
        """The user's columns that the features come from, in the file's order."""
        return list(dict.fromkeys(feature.column for feature in self.features))


@dataclass(frozen=True)
class Dataset:
    """The training task, and the held-out test rows."""

    task: Task
    test_rows: Rows | None = None
    test_targets: Targets | None = None  # of the test rows that have a label
    labeled_test_rows: np.ndarray | None = None  # selects those rows
    fold_labels: np.ndarray | None = None
    notices: list[Notice] = field(default_factory=list)  # warnings from reading
    shuffled_from: np.ndarray | None = None  # None if the training rows are in file order

    @property
    def source_row_indices(self) -> np.ndarray:
        """Each training row's index in its file."""
        return np.arange(len(self.task.rows)) if self.shuffled_from is None else self.shuffled_from
