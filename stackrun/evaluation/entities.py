"""Find a key, such as a person's id, whose rows resemble one another although no `dataset.group` keeps them together.

Only the user knows whether new rows will have new keys, so the key is proposed and never applied.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from stackrun.core.predictions import make_perfect_values
from stackrun.core.task import Feature, Targets
from stackrun.errors import Notice
from stackrun.io.dataset import DataSource
from stackrun.schema.cells import NULL_MARKERS, FactorizedColumn
from stackrun.schema.roles import is_named_like_id

_SAMPLE_ROWS, _MAX_COMPARED_COLUMNS = 20_000, 30
_MIN_KEY_COUNT, _MAX_ROWS_PER_KEY = 8, 100  # fewer keys, or more rows for each, make an ordinary category
_MIN_UNNAMED_FEATURE_KEYS = 20  # so that months and ratings are no keys
_MAX_KEY_SHARE = 0.9  # of the rows; with more distinct keys, few rows have another of their key
# Intraclass correlations that show an entity: of a target that is nearly constant within it; or else of the target,
# together with the median one of the features.
_CONSTANT_TARGET, _SIMILAR_TARGET, _SIMILAR_FEATURES = 0.8, 0.2, 0.3
_ENTITY_NAME = re.compile(
    r"(?i)^(subject|patient|user|customer|client|person|participant|student|speaker|device|session|account|group|"
    r"household|member|driver|store|site)[\W_]*(no|nr|num|number|code|name)?\W*$"
)
_TOKEN = r"([\W_]+[^\W_]+|[^\W\d_]+\d*)"  # a part after a separator, or one such as V3


@dataclass(frozen=True)
class EntityKey:
    column: str
    key_count: int
    row_count: int
    part: str | None = None  # an example of the key, if it is only the start or the end of the column's values

    def to_notice(self) -> Notice:
        counts = f"{self.key_count:,} values in {self.row_count:,} rows"
        if self.part is None:
            finding = f"{self.column!r} looks like a repeated id: {counts}."
            remedy = f"set dataset.group: {self.column}"
        else:
            finding = f"Part of {self.column!r}, such as {self.part!r}, looks like a repeated id: {counts}."
            remedy = "put that part in a column of its own, and name it in dataset.group."
        risk = "A model can score well just by recognizing the rows of one id."
        return Notice("likely_group", f"{finding} {risk} If new rows will have new ids, {remedy}")


def find_entity_keys(source: DataSource) -> list[EntityKey]:
    """Search the features, the unused columns and the parts of ids. Return at most one key for each column."""
    targets = source.dataset.task.targets
    if targets.groups is not None and targets.inferred_groups != "duplicates":
        return []
    search = _KeySearch(source)
    return [*search.search_unused_columns(), *search.search_features()]


class _KeySearch:
    def __init__(self, source: DataSource) -> None:
        self.source, self.task = source, source.dataset.task
        targets = self.task.targets
        # Copies of a row agree in everything, which says nothing about a key.
        indices = np.arange(len(targets)) if targets.groups is None else np.unique(targets.groups, True)[1]
        self.sample = np.random.default_rng(0).permutation(indices)[:_SAMPLE_ROWS]
        self.outputs = _encode_target(targets[self.sample])
        self.features = [
            feature for feature in self.task.features if feature.kind != "text" and not feature.is_optional
        ]
        # With dataset.time, the same entities usually recur in the future.
        self.uses_evidence = targets.times is None

    def search_features(self) -> Iterator[EntityKey]:
        for feature in self.features:
            cells = self.task.rows.get_cells(feature)
            sampled = cells[self.sample]
            if feature.part or np.nansum(sampled % 1) or len(np.unique(sampled)) < _MIN_KEY_COUNT:
                continue
            is_named = self._is_named_like_entity(feature.column)
            if is_named or self._is_entity(sampled, feature):
                yield from self._make_key(feature.column, len(np.unique(cells)), is_named)

    def search_unused_columns(self) -> Iterator[EntityKey]:
        for name, column in self.source.unused_columns.items():
            cells = FactorizedColumn.from_series(column)
            is_missing = cells.match_spellings(NULL_MARKERS)[cells.codes]
            key_count, is_named = len(np.unique(cells.codes[~is_missing])), self._is_named_like_entity(name)
            if key_count > _MAX_KEY_SHARE * np.count_nonzero(~is_missing):
                yield from self._search_id_parts(name, cells.values.gather(cells.codes), is_missing)
            elif is_named or self._is_entity(np.where(is_missing, np.nan, cells.codes)[self.sample]):
                yield from self._make_key(name, key_count, is_named)

    def _search_id_parts(self, name: str, ids: pl.Series, is_missing: np.ndarray) -> Iterator[EntityKey]:
        """Yield the longest start or end of the ids that identifies an entity."""
        sampled = ids.gather(self.sample)
        for pattern in _list_removable_parts(ids.filter(~is_missing)):
            codes = FactorizedColumn.from_series(sampled.str.replace(pattern, "")).codes
            if self._is_entity(np.where(is_missing[self.sample], np.nan, codes)):
                parts = ids.filter(~is_missing).str.replace(pattern, "")
                yield from self._make_key(name, parts.n_unique(), False, parts[0])
                return

    def _make_key(self, name: str, key_count: int, is_named: bool, part: str | None = None) -> Iterator[EntityKey]:
        row_count = len(self.task.rows)
        is_fine_grained = is_named or row_count <= _MAX_ROWS_PER_KEY * key_count
        if is_fine_grained and _MIN_KEY_COUNT <= key_count <= _MAX_KEY_SHARE * row_count:
            yield EntityKey(name, key_count, row_count, part)

    def _is_named_like_entity(self, name: str) -> bool:
        """Return whether its name, or levels such as P001 and P002, say that it identifies a person or a thing."""
        all_levels = next(column.levels for column in self.source.schema.columns if column.name == name)
        levels = all_levels[1:200]
        is_varied = len(levels) >= 20 and len(self.task.rows) <= _MAX_ROWS_PER_KEY * len(all_levels)
        is_coded = is_varied and levels[0][0].isalpha() and len({re.sub(r"\d+", "0", level) for level in levels}) == 1
        return is_coded or is_named_like_id(name) or bool(_ENTITY_NAME.match(name))

    def _is_entity(self, keys: np.ndarray, feature: Feature | None = None) -> bool:
        """Return whether the sampled rows of one key resemble one another. `feature` is the key, if models get it."""
        distinct, codes = np.unique(keys, return_inverse=True, equal_nan=False)
        repeated_count = np.count_nonzero(np.bincount(codes) > 1)
        if not self.uses_evidence or repeated_count < (_MIN_UNNAMED_FEATURE_KEYS if feature else _MIN_KEY_COUNT):
            return False
        is_number = feature is not None and feature.kind == "number"

        def compute_correlation(values: np.ndarray) -> float:
            # An ordinary number explains other columns by its size, so the means of its ranges are removed first.
            ranges = codes * (len(distinct) // 5) // len(distinct)
            residuals = _subtract_group_means(values, ranges) if is_number else values
            return _compute_intraclass_correlation(codes, residuals, values)

        correlation = compute_correlation(self.outputs)
        if correlation < max(_SIMILAR_TARGET, 2 / repeated_count**0.5):
            return False
        if feature and correlation >= (0.6 if is_number else _CONSTANT_TARGET):
            return True
        numbers = [other for other in self.features if other != feature and other.kind == "number"]
        others = (numbers or [other for other in self.features if other != feature])[:_MAX_COMPARED_COLUMNS]
        correlations = [compute_correlation(_rank(self.task.rows.get_cells(other)[self.sample])) for other in others]
        # A few columns that are constant within a key, such as age and height, are enough to recognize it.
        is_recognizable = sum(value > 0.95 for value in correlations) >= 2
        return bool(correlations and (is_recognizable or np.median(correlations) >= _SIMILAR_FEATURES))


def _list_removable_parts(ids: pl.Series) -> list[str]:
    """Return patterns for the parts of an id that may number an entity's rows, shortest first."""
    if ids.str.contains(r"^\D*\d+$").all():
        # The last digits of a counter take every value, and those of a visit's number only a few.
        suffix_counts = {count: ids.str.tail(count).n_unique() for count in (1, 2, 3)}
        return [
            rf"\d{{{count}}}$" for count, size in suffix_counts.items() if size <= min(0.8 * 10**count, len(ids) / 4)
        ]
    ends = [rf"{_TOKEN}{{{count}}}$" for count in (1, 2, 3, 4)]
    return [*ends, *(rf"^([^\W_]+[\W_]+){{{count}}}" for count in (1, 2))]


def _encode_target(targets: Targets) -> np.ndarray:
    if not targets.classes:
        return _rank(targets.values)
    indicators = make_perfect_values(targets)[:, np.argsort(-np.bincount(targets.values))[:10]]
    return indicators - indicators.mean(axis=0)


def _rank(values: np.ndarray) -> np.ndarray:
    """Return centered ranks of shape (rows, 1)."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes, None] - len(values) / 2


def _subtract_group_means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    sums = np.column_stack([np.bincount(codes, column) for column in values.T])
    return values - sums[codes] / np.bincount(codes)[codes, None]


def _compute_intraclass_correlation(codes: np.ndarray, values: np.ndarray, reference: np.ndarray) -> float:
    """Return the covariance of two rows of one key in `values`, over the variance of `reference`. Both are centered."""
    sizes = np.bincount(codes)[codes, None]
    has_partner = sizes[:, 0] > 1
    sums_of_others = sizes * (values - _subtract_group_means(values, codes)) - values
    covariance = (values * sums_of_others / np.maximum(sizes - 1, 1))[has_partner].sum()
    return float(covariance / ((reference[has_partner] ** 2).sum() or 1))
