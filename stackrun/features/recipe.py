"""The unfitted preprocessing of a model, and estimates of the size of its output."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from stackrun.config.registry import DERIVED_FEATURES, GENERATED_FEATURES, Style
from stackrun.core.task import ColumnType, Feature, FeatureId, index_features

SPLINE_KNOT_COUNT = 6
MAX_PAIRED_NUMBERS = 10  # which give 45 pairs
BEST_NGRAM_COUNT = 100
TOPIC_COUNT = 16
MAX_OUTPUT_COUNT = 8  # classes for which features are derived
_MAX_FORMULA_COUNT, _MAX_SUBSET_COUNT, _MAX_AGGREGATE_COUNT = 60, 30, 15
_MAX_GENERATED_CELLS = 20_000_000  # of one kind
_MAX_ONE_HOT_LEVELS = {"tree": 10, "linear": 100, "spline": 100, "sparse": 0, "scaled": 32, "smooth": 32}
_MAX_ONE_HOT_CELLS = 100_000_000  # above this, the categories with the most levels are target-encoded instead
_MAX_FLOAT64_CELLS = 20_000_000  # larger matrices are float32


@dataclass(frozen=True)
class TimeFeatureSpec:
    """A feature that holds times, and the calendar features to derive from it."""

    feature: Feature
    days_per_unit: float
    cycles: tuple[str, ...]
    # level: a time index that is clipped at the end of training. linear: one that extrapolates.
    trend: Literal["none", "level", "linear"] = "none"
    replaces: tuple[Feature, ...] = ()  # in a forecast, the features that would leave their training range


@dataclass(frozen=True)
class Recipe:
    """Unfitted preprocessing. Models with equal recipes share one encoding of a fold."""

    style: Style
    features: tuple[Feature, ...]
    scaler: str = "auto"
    select: int | None = None
    steps: tuple[Any, ...] = ()
    seed: int = 0
    max_native_levels: int = 0  # a booster takes the codes of categories with up to this many levels
    pairs: bool = False
    constrained: tuple[Feature, ...] = ()  # nothing is derived from these, because it would bypass their constraint
    derive: tuple[str, ...] = ()  # keys of FEATURE_KINDS
    time_features: tuple[TimeFeatureSpec, ...] = ()
    coordinate_pairs: tuple[tuple[Feature, Feature], ...] = ()  # (latitude, longitude)
    frame: tuple[tuple[str, ColumnType], ...] = ()  # for the style `frame`: each column's name and type

    @cached_property
    def feature_ids(self) -> tuple[FeatureId, ...]:
        return tuple(feature.id for feature in self.features)

    @cached_property
    def _indices(self) -> dict[FeatureId, int]:
        return index_features(self.features)

    def get_index(self, feature: Feature) -> int:
        """Return the column of `feature` in the values or the texts of `rows.select(feature_ids)`."""
        return self._indices[feature.id]

    def prepend_member_features(self, width: int, passthrough: bool) -> Self:
        """Return the recipe of a meta model, whose rows begin with `width` columns of its members' predictions."""
        members = tuple(_MemberFeature("", "number", index=index) for index in range(width))
        if passthrough:
            return replace(self, features=members + self.features)
        return replace(self, features=members, constrained=(), derive=(), time_features=(), coordinate_pairs=())

    @property
    def columns(self) -> list[str]:
        """The user's columns that it reads, in file order."""
        return list(dict.fromkeys(feature.column for feature in self.features if feature.column))

    @property
    def preserves_columns(self) -> bool:
        """Whether the encoded matrix has exactly the user's columns, in their order."""
        are_numbers = len(self.get_features("number")) == len(self.columns) == len(self.features)
        return are_numbers and not (self.pairs or self.select or self.steps or self.derive or self.time_features)

    @property
    def is_for_trees(self) -> bool:
        return self.style in ("native", "tree")

    @property
    def allows_nan(self) -> bool:
        return self.style in ("none", "native")

    @property
    def allows_sparse(self) -> bool:
        return self.style in ("linear", "spline", "sparse") and not self.steps

    @property
    def effective_scaler(self) -> str:
        if self.scaler != "auto":
            return self.scaler
        return "none" if self.allows_nan or self.style == "tree" else "standard"

    @property
    def keeps_codes(self) -> bool:
        """Whether category codes reach the estimator at known indices. `select` and `steps` reorder the columns."""
        return self.style == "native" and not self.select and not self.steps

    def get_features(self, kind: str) -> list[Feature]:
        """Return the features of `kind` that are encoded directly: neither optional nor replaced by a calendar."""
        replaced = {feature for spec in self.time_features for feature in spec.replaces}
        features = (feature for feature in self.features if feature.kind == kind)
        return [feature for feature in features if not feature.is_optional and feature not in replaced]

    def get_source_features(self, kind: str) -> list[Feature]:
        """Return the features of `kind` from which others may be derived."""
        optional = [feature for feature in self.features if feature.kind == kind and feature.is_optional]
        return [feature for feature in self.get_features(kind) + optional if feature not in self.constrained]

    def get_native_categories(self) -> list[Feature]:
        categories = self.get_features("category") if self.keeps_codes else []
        return [feature for feature in categories if feature.levels <= self.max_native_levels]

    def get_one_hot_categories(self, row_count: int) -> list[Feature]:
        if self.style in ("none", "frame") or self.keeps_codes:
            return []
        max_levels = _MAX_ONE_HOT_LEVELS.get(self.style, _MAX_ONE_HOT_LEVELS["tree"])
        features = [feature for feature in self.get_features("category") if feature.levels <= max_levels]
        features.sort(key=lambda feature: feature.levels)
        cell_counts = np.cumsum([feature.levels for feature in features]) * row_count
        return [
            feature
            for feature, cell_count in zip(features, cell_counts, strict=True)
            if cell_count <= _MAX_ONE_HOT_CELLS or feature.levels <= 2
        ]

    def count_formulas(self, row_count: int) -> int:
        """Return the maximum number of columns that `arithmetic` generates."""
        number_count = len(self.get_source_features("number")) * ("arithmetic" in self.derive)
        return _limit_width(min(2 * number_count * (number_count - 1), _MAX_FORMULA_COUNT), row_count)

    def count_subsets(self, row_count: int, class_count: int) -> int:
        """Return the maximum number of keys that `subsets` encodes. Each gives a column for each output."""
        width = _limit_width(_MAX_SUBSET_COUNT * ("subsets" in self.derive), row_count)
        return -(-width // _count_outputs(class_count))

    def count_aggregates(self, row_count: int) -> int:
        """Return the maximum number of columns that `aggregates` generates."""
        return _limit_width(_MAX_AGGREGATE_COUNT * ("aggregates" in self.derive), row_count)

    def estimate_width(self, row_count: int, class_count: int) -> int:
        """Return the approximate number of columns of the encoded matrix."""
        category_count = len(self.get_features("category"))
        one_hot = self.get_one_hot_categories(row_count)
        native_count = len(self.get_native_categories())
        target_encoded_count = category_count - len(one_hot) - native_count
        category_width = native_count + sum(feature.levels for feature in one_hot)
        category_width += target_encoded_count * (class_count if class_count > 2 else 1)
        number_width = len(self.get_features("number")) * (SPLINE_KNOT_COUNT + 3 if self.style == "spline" else 1)
        number_width += min(number_width, MAX_PAIRED_NUMBERS) ** 2 * 2 // 3 * self.pairs
        number_width += sum(len(spec.cycles) * (1 if self.is_for_trees else 12) for spec in self.time_features)
        text_width = len(self.get_features("text")) * (BEST_NGRAM_COUNT + TOPIC_COUNT)
        number_width += self.count_formulas(row_count) + self.count_aggregates(row_count)
        number_width += self.count_subsets(row_count, class_count) * _count_outputs(class_count)
        if DERIVED_FEATURES.keys() & self.derive:  # a few columns for each category and for the best pairs
            number_width += min(3 * category_count + 4, 30) * (2 if class_count < 3 else 3)
            text_width //= 10 if "linear" in self.derive else 1
        return number_width + category_width + text_width

    def estimate_seconds(self, row_count: int, class_count: int) -> float:
        """Return the time to encode texts and derived features. Other encodings are a negligible part of a fit."""
        text_cost = len(self.get_features("text")) + 0.15 * sum(feature.is_optional for feature in self.features)
        output_factor = _count_outputs(class_count) ** 0.5
        # Screening has a bounded sample, so its cost is nearly constant.
        kind_seconds = 0.04 + 0.003 * min(len(self.features), 80) + row_count / 10_000 * 0.007
        seconds = len(GENERATED_FEATURES.keys() & self.derive) * kind_seconds * output_factor
        if not DERIVED_FEATURES.keys() & self.derive:
            return seconds + row_count / 10_000 * 0.8 * text_cost
        cost = 0.05 + 0.006 * min(len(self.features), 100) + 0.8 * text_cost
        return seconds + row_count / 10_000 * cost * output_factor

    def choose_dtype(self, row_count: int, class_count: int) -> str:
        is_large = self.style != "none" and row_count * self.estimate_width(row_count, class_count) > _MAX_FLOAT64_CELLS
        return "float32" if is_large or self.style == "smooth" else "float64"

    def estimate_encoded_bytes(self, row_count: int, class_count: int) -> int:
        item_size = np.dtype(self.choose_dtype(row_count, class_count)).itemsize
        return row_count * self.estimate_width(row_count, class_count) * item_size


def _count_outputs(class_count: int) -> int:
    return min(class_count, MAX_OUTPUT_COUNT) if class_count > 2 else 1


def _limit_width(width: int, row_count: int) -> int:
    return min(width, _MAX_GENERATED_CELLS // max(row_count, 1))


@dataclass(frozen=True, kw_only=True)
class _MemberFeature(Feature):
    """A column of the members' predictions. It has no source column."""

    index: int

    @property
    def id(self) -> FeatureId:
        return "", f"member {self.index}"
