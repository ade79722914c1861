"""Every split of rows: the test split, the folds, and the splits inside one fit.

Prediction intervals use `Folds`, so only the functions that split import scikit-learn.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stackrun import limits
from stackrun.config.specs import DatasetSpec, FoldsSpec
from stackrun.core.task import FoldTargets, Targets
from stackrun.errors import InputError, format_count

Split = tuple[np.ndarray, np.ndarray]  # training rows, validation rows
_MAX_STRATIFIED_GROUPS = 500  # stratifying more groups is slow, and a random split balances them


@dataclass(frozen=True)
class Folds:
    """Fixed splits of the training rows.

    Out-of-fold predictions are indexed by *position*: one for each scored row of each repeat, in row order.
    """

    splits: tuple[Split, ...]
    repeats: int = 1
    is_forward: bool = False  # each split trains on the past

    @property
    def count(self) -> int:
        return len(self.splits) // self.repeats

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([valid for _, valid in self.splits])
        split_indices = np.repeat(np.arange(len(self.splits)), [len(valid) for _, valid in self.splits])
        order = np.lexsort((rows, split_indices // self.count))
        return rows[order], split_indices[order]

    @property
    def rows(self) -> np.ndarray:
        """The row at each position."""
        return self._layout[0]

    @property
    def split_indices(self) -> np.ndarray:
        """The split that scores each position."""
        return self._layout[1]

    @cached_property
    def positions(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.split_indices == split) for split in range(len(self.splits))]

    @cached_property
    def scored_positions(self) -> np.ndarray | slice:
        """The positions that rank results. The first forward split is excluded, as no combiner can precede it."""
        return np.flatnonzero(self.split_indices > 0) if self.is_forward else slice(None)

    def select_targets(self, targets: Targets) -> FoldTargets:
        """Return the training `targets` by position."""
        return FoldTargets(**vars(targets[self.rows]), split_indices=self.split_indices)

    def has_single_class_folds(self, targets: Targets) -> bool:
        """Return whether most rows of every class are in folds with no other class, as under leave-one-out."""
        if not targets.classes:
            return False
        classes, split_indices = (
            targets.values[self.rows][self.scored_positions],
            self.split_indices[self.scored_positions],
        )
        counts = np.zeros((len(self.splits), len(targets.classes)))
        np.add.at(counts, (split_indices, classes), 1)
        mixed = counts[(counts > 0).sum(axis=1) > 1]
        return bool((2 * mixed.sum(axis=0) <= counts.sum(axis=0)).all())

    def get_training_folds(self, split: int) -> list[int]:
        """Return the splits on whose predictions a combiner may be trained, if it is scored on `split`."""
        if self.is_forward:
            return list(range(split)) or [0]  # the first split trains on itself, and is never scored
        first = split - split % self.count
        return [first + (split - first + step) % self.count for step in range(1, self.count)]

    def find_positions(self, splits: list[int]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.split_indices, splits))


def make_folds(spec: FoldsSpec, targets: Targets, seed: int, fold_labels: np.ndarray | None = None) -> Folds:
    if fold_labels is not None:
        return _make_labeled_folds(spec, targets, fold_labels)
    if spec.count * spec.repeats > limits.FOLDS:
        raise spec.make_error(f"count times repeats is more than the limit of {limits.FOLDS:,} folds.")
    if spec.repeats > 1 and (targets.times is not None or not spec.shuffle):
        raise spec.make_error("these folds are not shuffled, so every repeat would be the same.", "repeats")
    if targets.times is not None:
        return _make_forward_folds(spec, targets)
    unit_count, noun = targets.count_units(), "sample" if targets.groups is None else "group"
    if unit_count < spec.count:
        raise spec.make_error(
            f"{spec.count} folds need at least as many training {noun}s, not {format_count(unit_count, noun)}."
        )
    random_state = np.random.RandomState(seed) if spec.shuffle else None  # as scikit-learn's repeated folds use it
    splits = [
        split for _ in range(spec.repeats) for split in _partition(targets, spec.count, spec.stratify, random_state)
    ]
    return Folds(tuple(splits), spec.repeats)


def _partition(targets: Targets, count: int, stratify: bool, random_state: np.random.RandomState | None) -> list[Split]:
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    if targets.inferred_groups:
        units, unit_indices = _collapse_groups(targets)
        return [_expand_split(split, unit_indices) for split in _partition(units, count, stratify, random_state)]
    stratify = stratify and bool(targets.classes) and int(np.bincount(targets.values).max()) >= count
    if targets.groups is None:
        splitter = StratifiedKFold if stratify else KFold
    else:
        splitter = StratifiedGroupKFold if stratify and targets.count_units() <= _MAX_STRATIFIED_GROUPS else GroupKFold
    options = {"n_splits": count, "shuffle": random_state is not None, "random_state": random_state}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # the run reports rare classes itself
        splits = list(splitter(**options).split(targets.values, targets.values, targets.groups))
    if not all(len(valid) for _, valid in splits):  # stratifying a few uneven groups can leave a fold empty
        return list(GroupKFold(**options).split(targets.values, groups=targets.groups))
    return splits


def _collapse_groups(targets: Targets) -> tuple[Targets, np.ndarray]:
    """Return one row for each group, of its rarest class so that splits can be stratified, and each row's group."""
    assert targets.groups is not None
    unit_indices = np.unique(targets.groups, return_inverse=True)[1]
    order = np.argsort(np.bincount(targets.values)[targets.values] if targets.classes else unit_indices, kind="stable")
    representatives = order[np.unique(unit_indices[order], return_index=True)[1]]
    return replace(targets[representatives], groups=None, inferred_groups=None), unit_indices


def _expand_split(split: Split, unit_indices: np.ndarray) -> Split:
    is_training = np.isin(unit_indices, split[0])
    return np.flatnonzero(is_training), np.flatnonzero(~is_training)


def _make_labeled_folds(spec: FoldsSpec, targets: Targets, fold_labels: np.ndarray) -> Folds:
    labels = np.unique(fold_labels)
    if not 2 <= len(labels) <= limits.FOLDS:
        raise spec.make_error(
            f"this gives {format_count(len(labels), 'fold')}, and 2 to {limits.FOLDS:,} are needed.", "column"
        )
    if targets.times is not None:
        raise spec.make_error(
            "dataset.time makes its own folds, so you cannot also give folds. Remove one of them.", "column"
        )
    splits = tuple((np.flatnonzero(fold_labels != label), np.flatnonzero(fold_labels == label)) for label in labels)
    if has_split_groups(splits, targets):
        raise spec.make_error("these folds put rows of one group (dataset.group) on both sides of a split.", "column")
    return Folds(splits)


def has_split_groups(splits: Sequence[Split], targets: Targets) -> bool:
    """Return whether a split separates rows of a `dataset.group`. Inferred groups do not constrain a user's folds."""
    groups = None if targets.inferred_groups else targets.groups
    return groups is not None and any(np.isin(groups[valid], groups[train]).any() for train, valid in splits)


def assign_time_blocks(times: np.ndarray, count: int) -> np.ndarray:
    """Return each row's index among up to `count` time spans of about equal size. Equal times share a span."""
    distinct, time_indices, sizes = np.unique(times, return_inverse=True, return_counts=True)
    count = min(count, len(distinct))
    steps = np.arange(1, count)
    starts = np.searchsorted(np.cumsum(sizes) - sizes / 2, steps * len(times) / count)
    # Each span gets at least one time, however unequal their sizes.
    starts = np.maximum.accumulate(np.clip(starts - steps, 0, len(distinct) - count)) + steps
    return np.searchsorted(starts, time_indices, side="right")


def _make_forward_split(targets: Targets, is_past: np.ndarray, is_future: np.ndarray) -> Split:
    """A group with any row in `is_future` is removed from the training rows."""
    if targets.groups is not None:
        is_past = is_past & ~np.isin(targets.groups, targets.groups[is_future])
    if not is_past.any() or not is_future.any():
        raise InputError(
            "Splitting by dataset.time leaves one side with no rows. Either there are too few distinct times, "
            "or every group of dataset.group also has rows in the later period."
        )
    return np.flatnonzero(is_past), np.flatnonzero(is_future)


def _make_forward_folds(spec: FoldsSpec, targets: Targets) -> Folds:
    assert targets.times is not None
    blocks = assign_time_blocks(targets.times, spec.count + 1)
    if blocks.max() < spec.count:
        raise spec.make_error(
            f"{spec.count} folds by time need {spec.count + 1} distinct times, not {blocks.max() + 1}."
        )
    splits = tuple(_make_forward_split(targets, blocks < step, blocks == step) for step in range(1, spec.count + 1))
    return Folds(splits, is_forward=True)


def split_by_time(targets: Targets, fraction: float) -> Split:
    """Hold out the latest `fraction` of the rows."""
    assert targets.times is not None
    cutoff = np.sort(targets.times)[-int(np.ceil(fraction * len(targets)))]
    is_future = targets.times >= cutoff if cutoff > targets.times.min() else targets.times > cutoff
    return _make_forward_split(targets, ~is_future, is_future)


def split_off_test(spec: DatasetSpec, targets: Targets, seed: int) -> Split:
    """Return (training rows, test rows), in the order of scikit-learn's train_test_split."""
    from sklearn.model_selection import GroupShuffleSplit, train_test_split

    rows = np.arange(len(targets))
    if targets.times is not None:
        return split_by_time(targets, spec.test_size)
    if targets.inferred_groups:
        collapsed, unit_indices = _collapse_groups(targets)
        return _expand_split(split_off_test(spec, collapsed, seed), unit_indices)
    unit_count = targets.count_units()
    test_count = int(np.ceil(spec.test_size * unit_count))
    if test_count >= unit_count:
        raise spec.make_error(
            f"there are too few rows or groups ({unit_count}) to keep any for the test. Set test_size: 0.", "test_size"
        )
    if targets.groups is not None:
        return next(GroupShuffleSplit(1, test_size=spec.test_size, random_state=seed).split(rows, None, targets.groups))
    if targets.classes and spec.stratify:
        # A class of one row cannot be on both sides: it stays in training.
        sizes = np.bincount(targets.values)
        is_singleton = sizes[targets.values] == 1
        stratified_rows = rows[~is_singleton]
        test_count = int(np.ceil(spec.test_size * len(stratified_rows)))
        if 0 < (sizes > 1).sum() <= min(test_count, len(stratified_rows) - test_count):
            train, test = train_test_split(
                stratified_rows, test_size=spec.test_size, random_state=seed, stratify=targets.values[stratified_rows]
            )
            return np.concatenate([train, rows[is_singleton]]), test
    train, test = train_test_split(rows, test_size=spec.test_size, random_state=seed)
    return train, test


def make_inner_splits(targets: Targets, count: int, seed: int) -> list[Split]:
    """Return up to `count` splits that cover the rows of one fit, and keep groups and equal times together."""
    if targets.groups is None and targets.times is not None:
        blocks = assign_time_blocks(targets.times, count)
        parts = range(blocks.max() + 1) if blocks.any() else []
        return [(np.flatnonzero(blocks != part), np.flatnonzero(blocks == part)) for part in parts]
    count = min(count, targets.count_units())
    return _partition(targets, count, False, np.random.RandomState(seed)) if count > 1 else []
