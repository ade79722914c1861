"""Times as calendar cycles, a time index if the recipe has a trend, and the difference between two dates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Rows
from stackrun.features.base import Block, InputNames, Transformer

if TYPE_CHECKING:
    from stackrun.features.training import TrainingSet

DAYS_PER_YEAR = 365.2425
# Each cycle's length in days, and its number of triangular basis functions.
_CYCLES = {"hour": (1.0, 12), "weekday": (7.0, 7), "day of year": (DAYS_PER_YEAR, 18)}
_MAX_SPAN_COUNT = 20


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    recipe, values = training.recipe, training.rows.values
    for spec in recipe.time_features:
        primary = recipe.time_features[0]
        index = recipe.get_index(spec.feature)
        cycles = spec.cycles
        if spec.feature.part and not spec.replaces and recipe.is_for_trees:  # its date parts lack only this cycle
            cycles = tuple(cycle for cycle in cycles if cycle == "day of year")
        calendar = Calendar(index, spec.days_per_unit, cycles, use_basis_functions=not recipe.is_for_trees)
        if spec.trend != "none":
            calendar.time_range = _compute_range(values[:, index])
            calendar.extrapolates = spec.trend == "linear"
            years = np.ptp(calendar.time_range) * spec.days_per_unit / DAYS_PER_YEAR if "day of year" in cycles else 0
            calendar.span_count = _choose_span_count(float(years), recipe.is_for_trees)
        elif spec is not primary and spec.days_per_unit == primary.days_per_unit:
            calendar.origin_index = recipe.get_index(primary.feature)
            calendar.time_range = _compute_range(values[:, index] - values[:, calendar.origin_index])
        if calendar.cycles or calendar.time_range:
            is_scaled = recipe.scaler == "minmax"
            encoded = calendar.transform(training.rows)
            yield training.build_derived_block(calendar, encoded) if is_scaled else Block(None, calendar, encoded)


def _choose_span_count(years: float, is_for_trees: bool) -> float:
    """With seasons, each span is a whole year. Otherwise the season of the last weeks would be taken for the level."""
    if is_for_trees:
        return years if years > 1 else 0
    return years if 1 < years < _MAX_SPAN_COUNT else _MAX_SPAN_COUNT


def _compute_range(times: np.ndarray) -> tuple[float, float]:
    return float(np.nan_to_num(np.fmin.reduce(times))), float(np.nan_to_num(np.fmax.reduce(times)))


@dataclass
class Calendar(Transformer):
    column_index: int
    days_per_unit: float
    cycles: tuple[str, ...]
    use_basis_functions: bool  # for models other than trees. One that is zero in all training rows has no effect.
    time_range: tuple[float, float] | None = None  # the first and last training times, whose time index is -1 and 1
    extrapolates: bool = False  # otherwise the time index is clipped to `time_range`
    span_count: float = 0.0  # the time index is discretized into this many spans, counted back from its end
    origin_index: int | None = None  # the column of another date, which is subtracted for the time index

    def transform(self, rows: Rows) -> np.ndarray:
        times = rows.values[:, [self.column_index]]
        columns = [self._encode_cycle(times * self.days_per_unit, cycle) for cycle in self.cycles]
        if self.time_range:
            first, last = self.time_range
            if self.origin_index is not None:
                times = times - rows.values[:, [self.origin_index]]
            time_index = 2 * (times - first) / (last - first or 1) - 1
            if self.origin_index is None:  # a missing time is more likely to be recent than older than all others
                time_index = np.where(np.isnan(time_index), 1, time_index)
            columns.append(self._encode_time_index(time_index if self.extrapolates else time_index.clip(-1, 1)))
        return np.nan_to_num(np.hstack(columns), nan=0 if self.use_basis_functions else -2)

    def _encode_time_index(self, time_index: np.ndarray) -> np.ndarray:
        if not self.span_count or (self.use_basis_functions and self.extrapolates):
            return time_index
        age = (1 - time_index) / 2 * self.span_count
        if not self.use_basis_functions:
            return -np.floor(age + 1e-9)
        # One ramp between each two spans, so that a penalty keeps adjacent spans similar. The latest span is flat.
        return (age - np.arange(self._time_index_width) - 0.5).clip(0, 1) * 2

    @property
    def _time_index_width(self) -> int:
        has_ramps = self.use_basis_functions and self.span_count and not self.extrapolates
        return max(1, round(self.span_count) - 1) if has_ramps else 1

    def _encode_cycle(self, days: np.ndarray, cycle: str) -> np.ndarray:
        if cycle == "day of year" and not self.use_basis_functions:
            whole_days = np.nan_to_num(np.floor(days + 1e-9)).clip(-1e6, 3e6)
            return whole_days - compute_year_start(compute_year(whole_days)) + 0 * days  # the last term restores NaN
        length, basis_count = _CYCLES[cycle]
        # Weeks begin on Monday. Rounding makes the same hour of two days equal.
        phase = (days if cycle == "hour" else np.floor(days + 1e-9) + 3 * (cycle == "weekday")) % length
        phase = np.rint(phase / length * 1e7) / 1e7 % 1
        if not self.use_basis_functions:
            return phase * basis_count
        distances = np.abs(phase * basis_count - np.arange(basis_count))
        return 2 * (1 - np.minimum(distances, basis_count - distances)).clip(0)

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        name = names.values[self.column_index]
        output_names = [f"{name}: {cycle}" for cycle in self.cycles]
        if self.use_basis_functions:
            output_names = [f"{name}: {cycle} {i + 1}" for cycle in self.cycles for i in range(_CYCLES[cycle][1])]
        if self.time_range:
            suffix = ": time index" if self.origin_index is None else f" - {names.values[self.origin_index]}"
            output_names += [name + suffix] * self._time_index_width
        return output_names


def compute_year(days: Any) -> Any:
    """Return the year of whole `days` since 1970. This uses only arithmetic, because ONNX has no dates."""
    estimate = np.floor((days + 3) / DAYS_PER_YEAR) + 1970  # exact, or too large by one
    return estimate - (days < compute_year_start(estimate)).astype(float)


def compute_year_start(year: Any) -> Any:
    """Return the first day of `year`, in days since 1970."""
    elapsed = year - 1
    return 365 * elapsed + np.floor(elapsed / 4) - np.floor(elapsed / 100) + np.floor(elapsed / 400) - 719_162
