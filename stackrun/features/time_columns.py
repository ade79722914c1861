"""Detect the features that hold times or coordinates, and choose the time features of a forecast.

These rules read the features of the training rows, and never their targets.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stackrun.core.task import Feature, Task
from stackrun.features.recipe import TimeFeatureSpec

_EPOCH_SECONDS_RANGE = (3e8, 2.6e9)  # from 1979 to 2052
_DAYS_PER_EPOCH_UNIT = (1 / 86_400, 1 / 86_400_000)  # seconds and milliseconds
_MIN_SEASONAL_DAYS = 200  # with less history, the coming season is unseen, and the latest level predicts best
_MIN_TREND_DAYS = 700  # with less, a tree would take the time index for the season, and no forward fold would show it
_MIN_DISTINCT_TIMES = 6
_SAMPLE_SIZE = 50_000


def _sample_evenly(cells: np.ndarray) -> np.ndarray:
    return cells[:: -(-len(cells) // _SAMPLE_SIZE)]


def _sample_feature(task: Task, feature: Feature) -> np.ndarray:
    return _sample_evenly(task.rows.get_cells(feature))


def infer_epoch_unit(values: np.ndarray) -> float | None:
    """Return the days per unit if `values` could be seconds or milliseconds since 1970, and otherwise None."""
    values = values[~np.isnan(values)]
    for unit in _DAYS_PER_EPOCH_UNIT if len(values) else ():
        first, last = values.min() * unit * 86_400, values.max() * unit * 86_400
        if _EPOCH_SECONDS_RANGE[0] < first < last - 86_400 and last < _EPOCH_SECONDS_RANGE[1]:
            return unit
    return None


def _infer_cycles(days: np.ndarray) -> tuple[str, ...]:
    """Return the cycles that the resolution of `days` can show."""
    distinct = np.unique(days[~np.isnan(days)])
    gap = np.median(np.diff(distinct)) if distinct[1:].any() else np.inf
    has_hours = len(np.unique(np.round(distinct % 1 * 24))) > 2
    return ("hour",) * has_hours + ("weekday",) * bool(gap < 6.5) + ("day of year",) * bool(gap < 200)


def _can_hold_times(feature: Feature) -> bool:
    return feature.kind == "number" and feature.part in ("", "days")


def find_time_features(task: Task, features: Sequence[Feature]) -> list[TimeFeatureSpec]:
    """Return a spec for each date, and for each number that could be a timestamp."""
    specs = []
    for feature in filter(_can_hold_times, features):
        values = _sample_feature(task, feature)
        unit = 1.0 if feature.part else infer_epoch_unit(values)
        if unit:
            specs.append(TimeFeatureSpec(feature, unit, _infer_cycles(values * unit)))
    return specs


def find_forecast_time_features(task: Task, features: Sequence[Feature], trend: Any) -> list[TimeFeatureSpec]:
    """Return a spec that replaces each column that correlates with `dataset.time`. `trend` is `preprocess.trend`."""
    assert task.targets.times is not None
    times = _sample_evenly(task.targets.times)

    def compute_correlation(reference: np.ndarray, feature: Feature) -> float:
        return _compute_correlation(reference, _sample_feature(task, feature))

    correlations = {feature: compute_correlation(times, feature) for feature in filter(_can_hold_times, features)}
    specs = [
        replace(spec, replaces=tuple(feature for feature in features if feature.column == spec.feature.column))
        for spec in find_time_features(task, features)
        if correlations[spec.feature] > 0.8
    ]
    if not specs:  # a year or a week number has no calendar, so it gives only a time index
        return [
            TimeFeatureSpec(feature, 1.0, (), "level" if trend == "auto" else trend, (feature,))
            for feature, correlation in correlations.items()
            if correlation > 0.9999
        ]
    primary, *others = sorted(specs, key=lambda spec: -correlations[spec.feature])
    days = _sample_feature(task, primary.feature) * primary.days_per_unit
    history_days = np.nanmax(days) - np.nanmin(days)
    if history_days < _MIN_SEASONAL_DAYS:
        primary = _remove_yearly_cycle(primary)
    if trend == "auto":
        trend = "none" if "day of year" in primary.cycles and history_days < _MIN_TREND_DAYS else "level"
    years = np.nan_to_num(np.floor(days)).astype("datetime64[D]").astype("datetime64[Y]").astype(float)
    redundant = [
        feature
        for feature, correlation in correlations.items()
        if not feature.part
        and feature != primary.feature
        and (correlation > 0.9999 or compute_correlation(years, feature) > 0.9999)
    ]
    primary = replace(primary, trend=trend, replaces=(*primary.replaces, *redundant))
    return [primary, *map(_remove_yearly_cycle, others)]


def _remove_yearly_cycle(spec: TimeFeatureSpec) -> TimeFeatureSpec:
    return replace(spec, cycles=tuple(cycle for cycle in spec.cycles if cycle != "day of year"))


def supports_trend(task: Task) -> bool:
    """Return whether the history is long enough to distinguish a trend from a season."""
    specs = find_forecast_time_features(task, task.features, "auto")
    if not specs:
        return False
    primary = specs[0]
    times = np.unique(_sample_feature(task, primary.feature))
    if len(times) < _MIN_DISTINCT_TIMES:
        return False
    is_date = bool(primary.feature.part or primary.cycles)
    return not is_date or np.ptp(times[~np.isnan(times)]) * primary.days_per_unit >= _MIN_TREND_DAYS


def _compute_correlation(reference: np.ndarray, values: np.ndarray) -> float:
    is_present = ~np.isnan(values)
    reference, values = reference[is_present], values[is_present]
    if len(values) < 3 or not (np.ptp(reference) and np.ptp(values)):
        return 0.0
    return float(np.corrcoef(reference, values / np.abs(values).max())[0, 1])


def find_coordinate_pairs(task: Task, features: Sequence[Feature]) -> tuple[tuple[Feature, Feature], ...]:
    """Return pairs such as pickup_lat and pickup_lon. Only their names distinguish them from other numbers."""

    def find_by_stem(words: str, max_degrees: int) -> dict[str, Feature]:
        pattern = re.compile(rf"(?i:(?<![a-z])(?:{words})(?![a-z]))|(?<=[a-z])(?:{words.title()})(?![a-z])")
        return {
            pattern.sub("", feature.column): feature
            for feature in features
            if feature.kind == "number"
            and pattern.search(feature.column)
            and not (np.abs(_sample_feature(task, feature)) > max_degrees).any()
        }

    latitudes = find_by_stem("latitude|lat", 90)
    longitudes = find_by_stem("longitude|long|lon|lng", 360)
    return tuple((latitude, longitudes[stem]) for stem, latitude in latitudes.items() if stem in longitudes)
