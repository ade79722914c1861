"""Compute the profile of a run's training columns."""

from dataclasses import replace

import numpy as np

from stackrun.core.folds import assign_time_blocks
from stackrun.core.task import Targets, Task
from stackrun.inference.profile import QUANTILES, ColumnProfile, Profile, compute_sample_size, extract_numeric_columns
from stackrun.schema.definition import Schema

_MAX_LEVELS = 50
_SHORT_SERIES_ROWS = 200  # a short series underestimates its autocorrelation; simulation chose this allowance
_BLOCK_COUNT_RANGE = (5, 20)
_ROWS_PER_BLOCK = 100  # a time block must be longer than the autocorrelation


def compute_profile(task: Task, schema: Schema, source_row_indices: np.ndarray) -> Profile:
    """`source_row_indices` has the index of each row of `task` in the training file."""
    targets = task.targets
    sort_key = targets.times if targets.times is not None else targets.groups
    order = np.argsort(source_row_indices)
    order = order if sort_key is None else order[np.argsort(sort_key[order], kind="stable")]
    indices = np.sort(np.random.default_rng(0).permutation(len(order))[: compute_sample_size(task.rows)])
    row_count, sample_size = len(order), len(indices)
    sample = extract_numeric_columns(schema, task.rows[order[indices]])
    next_rows = extract_numeric_columns(schema, task.rows[order[np.minimum(indices + 1, row_count - 1)]])
    clusterings = _list_clusterings(targets[order[indices]])
    columns = {}
    for column in schema.feature_columns:
        cells, next_cells = sample[column.name], next_rows[column.name]
        profile = _profile_column(column.role, cells, next_cells, clusterings)
        if targets.times is not None:
            # A few time blocks give a noisy estimate, so the lag-1 autocorrelation sets a lower bound.
            minimum = 1 + (_compute_serial_design_effect(profile, cells, next_cells) - 1) * sample_size / row_count
            effect = 1 + (max(profile.design_effect, minimum) - 1) * (1 + _SHORT_SERIES_ROWS / sample_size)
            profile = replace(profile, design_effect=min(effect, sample_size / 2 + 1))
        columns[column.name] = profile
    return Profile(row_count, sample_size, targets.times is not None, compute_mean_group_size(targets.groups), columns)


def compute_mean_group_size(groups: np.ndarray | None) -> float:
    return 1.0 if groups is None else float(np.sum(np.bincount(groups) ** 2.0) / len(groups))


def _list_clusterings(targets: Targets) -> list[np.ndarray]:
    """Return each row's cluster code, for each source of correlation: groups and time blocks."""
    block_count = int(np.clip(len(targets) // _ROWS_PER_BLOCK, *_BLOCK_COUNT_RANGE))
    blocks = None if targets.times is None else assign_time_blocks(targets.times, block_count)
    return [np.unique(codes, return_inverse=True)[1] for codes in (targets.groups, blocks) if codes is not None]


def _profile_column(
    role: str, cells: np.ndarray, next_cells: np.ndarray, clusterings: list[np.ndarray]
) -> ColumnProfile:
    is_missing = np.isnan(cells)
    present, missing_rate = cells[~is_missing], float(is_missing.mean())
    if not len(present):
        return ColumnProfile(role, missing_rate, [], [])
    if role == "category":
        codes = present.astype(int)
        counts = np.bincount(codes)
        values = np.sort(np.argsort(-counts, kind="stable")[: min(_MAX_LEVELS, np.count_nonzero(counts))])
        new_level_rate = max(
            _estimate_new_level_rate(codes, clusters[~is_missing]) for clusters in [np.arange(len(cells)), *clusterings]
        )
        profile = ColumnProfile(role, missing_rate, values.tolist(), [], new_level_rate)
    else:
        ordered = np.sort(present)
        values = ordered[np.round(QUANTILES * (len(ordered) - 1)).astype(int)]
        magnitudes = np.abs(ordered[ordered != 0])
        magnitude = float(np.median(magnitudes)) if len(magnitudes) else 0.0
        is_sorted = _is_sorted(present, ordered)
        profile = ColumnProfile(role, missing_rate, values.tolist(), [], magnitude=magnitude, is_sorted=is_sorted)
    change_count = np.count_nonzero((cells != next_cells) & ~is_missing & ~np.isnan(next_cells))
    missingness_change_count = np.count_nonzero(is_missing != np.isnan(next_cells))
    return replace(
        profile,
        shares=profile.compute_shares(present).round(6).tolist(),
        change_rate=max(change_count**0.5 - 1, 0) ** 2 / len(present),
        missing_design_effect=max(1.0, 4 * missing_rate * len(present) / (missingness_change_count + 1) - 1),
        design_effect=max((_compute_design_effect(profile, cells, clusters) for clusters in clusterings), default=1.0),
    )


def _estimate_new_level_rate(codes: np.ndarray, clusters: np.ndarray) -> float:
    """Return the Good-Turing estimate: the share of cells whose level occurs in no other cluster."""
    cluster_by_code = np.zeros(codes.max() + 1, int)
    cluster_by_code[codes] = clusters
    return float(np.mean(np.bincount(codes, clusters != cluster_by_code[codes])[codes] == 0))


def _compute_serial_design_effect(profile: ColumnProfile, cells: np.ndarray, next_cells: np.ndarray) -> float:
    """Return the design effect of a series in which each row depends only on the previous one."""
    if profile.role == "category":
        first, second = (np.nan_to_num(codes, nan=-1).astype(int) + 1 for codes in (cells, next_cells))
        change, independent_change = np.mean(first != second), 1 - np.sum((np.bincount(first) / len(first)) ** 2)
    else:
        is_present = ~np.isnan(cells + next_cells)
        first, second = (np.searchsorted(profile.values, values[is_present]) for values in (cells, next_cells))
        change, independent_change = (np.mean((first - second) ** 2), 2 * np.var(first)) if len(first) else np.ones(2)
    return float(2 * independent_change / max(change, 1e-9) - 1)


def _is_sorted(values: np.ndarray, ordered: np.ndarray) -> bool:
    """Return whether the last third of `values` lies almost entirely above or below the first third."""
    third = len(values) // 3
    if third < 5 or ordered[0] == ordered[-1]:
        return False
    first, last = np.sort(values[:third]), np.sort(values[-third:])
    trim = third // 20
    return bool(first[-1 - trim] < last[trim] or last[-1 - trim] < first[trim] or (values == ordered).all())


def _compute_design_effect(profile: ColumnProfile, cells: np.ndarray, clusters: np.ndarray) -> float:
    """Return Kish's design effect, for the share that varies most between `clusters`."""
    bin_count, cluster_count = len(profile.values) + 2, clusters.max() + 1
    bins = np.searchsorted(profile.values, cells)
    if profile.role == "category":
        bins[~np.isin(cells, profile.values)] = bin_count - 2
    bins[np.isnan(cells)] = bin_count - 1
    counts = np.bincount(clusters * bin_count + bins, minlength=cluster_count * bin_count).reshape(-1, bin_count)
    cluster_sizes = counts.sum(axis=1, keepdims=True)
    counts = counts if profile.role == "category" else counts.cumsum(axis=1)
    shares = counts.sum(axis=0) / len(cells)
    variances = shares * (1 - shares)
    if cluster_count < 2 or not variances.any():
        return 1.0
    is_usable = variances >= variances.max() / 4  # the estimate for a rare share is too noisy
    effects = ((counts - cluster_sizes * shares) ** 2).sum(axis=0)[is_usable] / (len(cells) * variances[is_usable])
    return max(1.0, float(effects.max() * cluster_count / (cluster_count - 1)))
