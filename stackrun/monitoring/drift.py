"""Detect the columns whose distribution has changed since training. docs/monitoring.md describes the method."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl

from stackrun.inference.input_checks import (
    ColumnSample,
    compute_log_likelihood_ratio,
    describe_missing_rate,
    find_anomaly,
)
from stackrun.inference.predictor import Predictor
from stackrun.inference.profile import ColumnProfile, Profile
from stackrun.inference.session import PredictionSession
from stackrun.monitoring.dependence import estimate_dependence
from stackrun.monitoring.profiling import compute_mean_group_size
from stackrun.report.formatting import format_percent
from stackrun.schema.cells import FactorizedColumn
from stackrun.schema.roles import MAX_LEVEL_COUNT

_FALSE_ALARM_RATE = 0.05  # per unchanged file, at most
_MIN_EFFECT_SIZE = 0.2  # Cohen's h, as between 50% and 60%; in a large file, trivial changes are significant


@dataclass(frozen=True)
class ColumnDrift:
    column: str
    kind: str  # blank, constant, range, new_values or shift
    change: str  # a description that follows the column's name in a sentence


def summarize_drift(predictor: Predictor, session: PredictionSession, groups: pl.Series | None) -> dict[str, Any]:
    """Return the drift keys of `score --json` for the file that `session` read, whose rows have `groups`."""
    profile, row_count = Profile.load(predictor.run_directory), session.sample.row_count
    group_size = None if groups is None else compute_mean_group_size(FactorizedColumn.from_series(groups).codes)
    drifts = find_drift(profile, session.sample.iter_columns(session.reader.unseen_counts), row_count, group_size)
    drivers = predictor.report["drivers"]
    shares = {driver["name"]: driver["share"] for driver in drivers["columns"]} if drivers else {}
    drifts.sort(key=lambda drift: -shares.get(drift.column, 0))  # of very many columns, only the first are measured
    dependence = {drift.column: shares.get(drift.column, 0.0) if drivers else None for drift in drifts}
    dependence |= estimate_dependence(predictor, session.sample.get_rows(), profile, list(dependence))
    checked_names = set(profile.columns)
    for included in session.list_included_sessions():  # an included run may read other columns
        if included_profile := included.predictor.profile:
            samples = included.sample.iter_columns(included.reader.unseen_counts)
            unchecked = [sample for sample in samples if sample.column.name not in checked_names]
            drifts += find_drift(included_profile, unchecked, row_count, group_size)
            checked_names |= included_profile.columns.keys()
    drifts.sort(key=lambda drift: -(dependence.get(drift.column) or 0))
    return {
        "drift": [asdict(drift) | {"dependence": dependence.get(drift.column)} for drift in drifts],
        "drift_checked": True,
        "follow_time": [name for name in profile.columns if _is_time_dependent(profile, name)],
    }


def _is_time_dependent(profile: Profile, name: str) -> bool:
    """Return whether the column is expected to shift in every later file."""
    trained = profile.columns[name]
    return trained.role == "date" or (profile.has_time and trained.is_sorted)


def find_drift(
    profile: Profile, samples: Iterable[ColumnSample], row_count: int, group_size: float | None
) -> list[ColumnDrift]:
    """`row_count` and `group_size` describe the whole file."""
    drifts = []
    for sample in samples:
        trained = profile.columns[sample.column.name]
        # The excess design effect in training, rescaled to this file's sampling rate and group size.
        excess = (trained.design_effect - 1) * profile.row_count / profile.sample_size * sample.row_count / row_count
        if group_size and profile.group_size > 1 and not profile.has_time:
            excess *= (group_size - 1) / (profile.group_size - 1)
        sizes = profile.sample_size / trained.design_effect, max(sample.row_count / (1 + excess), 1)
        if change := find_anomaly(profile, sample) or _find_change(profile, trained, sample, sizes):
            drifts.append(ColumnDrift(sample.column.name, *change))
    return drifts


def _find_change(
    profile: Profile, trained: ColumnProfile, sample: ColumnSample, sizes: tuple[float, float]
) -> tuple[str, str] | None:
    """Return the kind and description of a significant change. `sizes` are the effective sizes of both samples."""
    # Each share has a two-sided test, with a Bonferroni correction over all shares of all columns.
    min_log_ratio = np.log(2 * (len(trained.values) + 2) * len(profile.columns) / _FALSE_ALARM_RATE)

    def is_changed(old: np.ndarray | float, new: np.ndarray | float, weights: tuple[float, float]) -> np.ndarray:
        effect_size = 2 * np.abs(np.arcsin(np.sqrt(old)) - np.arcsin(np.sqrt(new)))
        log_ratio = compute_log_likelihood_ratio(old, sizes[0] * weights[0], new, sizes[1] * weights[1])
        return (effect_size >= _MIN_EFFECT_SIZE) & (log_ratio > min_log_ratio)

    is_truncated = len(sample.column.levels) >= MAX_LEVEL_COUNT  # then training's rarest levels count as missing
    if not is_truncated and is_changed(trained.missing_rate, sample.missing_rate, (1, 1)):
        return "blank", describe_missing_rate(trained, sample)
    if _is_time_dependent(profile, sample.column.name) or not trained.values or sample.missing_rate == 1:
        return None
    present_rates = (1 - trained.missing_rate, 1 - sample.missing_rate)
    unseen_rate = min(sample.unseen_rate / (1 - sample.missing_rate), 1)
    expected_rate = min(trained.new_level_rate + is_truncated * trained.missing_rate, 1)
    if unseen_rate > expected_rate and is_changed(expected_rate, unseen_rate, present_rates):
        return "new_values", f"has a value that training never had in {format_percent(sample.unseen_rate)} of the rows"
    if not len(sample.values):
        return None
    old_shares = np.array(trained.shares)
    new_shares = trained.compute_shares(sample.values) * (1 if is_truncated else 1 - unseen_rate)
    if not (is_shifted := is_changed(old_shares, new_shares, present_rates)).any():
        return None
    index = int(np.where(is_shifted, np.abs(new_shares - old_shares), 0).argmax())
    return "shift", _describe_shift(trained, sample, trained.values[index], old_shares[index], new_shares[index])


def _describe_shift(trained: ColumnProfile, sample: ColumnSample, value: float, old: float, new: float) -> str:
    """`old` and `new` are the shares of rows that equal the level `value`, or are at most the number `value`."""
    text = sample.format_value(value)
    if trained.role == "category":
        return f"is {text} in {format_percent(new)} of the rows, against {format_percent(old)} in training"
    is_text, has_increased = trained.role == "text", bool(new < old)
    unit = " characters" * is_text
    new_median, old_median = float(np.median(sample.values)), trained.values[len(trained.values) // 2]
    new_text, old_text = sample.format_value(new_median), sample.format_value(old_median)
    if new_text != old_text and (new_median > old_median) == has_increased and 0.3 <= old <= 0.7:
        direction = (("lower", "higher"), ("shorter", "longer"))[is_text][has_increased]
        return f"is {direction}: its median is {new_text}{unit}, against {old_text} in training"
    return (
        f"is above {text}{unit} in {format_percent(1 - new)} of the rows, against {format_percent(1 - old)} in training"
    )
