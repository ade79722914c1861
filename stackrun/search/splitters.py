"""Build folds from a scikit-learn splitter, if its splits allow cross-fitting and respect groups and time."""

import copy
import warnings
from itertools import batched, islice
from typing import Any

import numpy as np

from stackrun import limits
from stackrun.config.specs import FoldsSpec
from stackrun.core.folds import Folds, Split, has_split_groups
from stackrun.core.task import Targets
from stackrun.errors import InputError, get_first_line
from stackrun.user_code.importing import import_object


def make_splitter_folds(
    spec: FoldsSpec, targets: Targets, seed: int, source_row_indices: np.ndarray, first_repeat_only: bool = False
) -> Folds:
    """Split `targets` with `spec.splitter`, which receives the rows in file order, given by `source_row_indices`."""
    for key in sorted(spec.model_fields_set - {"splitter", "group_duplicates"}):
        raise spec.make_error("the splitter decides this. Remove one of them.", key)
    splitter = _load_splitter(spec, seed)

    def make_error(message: str) -> InputError:
        return spec.make_error(f"{type(splitter).__name__} {message}")

    # With times, the units are the distinct times, so that rows of one time stay together.
    sort_keys = source_row_indices if targets.times is None else targets.times
    _, first_rows, unit_indices = np.unique(sort_keys, return_index=True, return_inverse=True)
    try:
        unit_splits = _run_splitter(splitter, targets[first_rows])
        splits = [(_find_rows(train, unit_indices), _find_rows(valid, unit_indices)) for train, valid in unit_splits]
    except Exception as error:  # the splitter can raise anything
        reason = get_first_line(error)
        hint = " Name the groups in dataset.group." if "groups" in reason and targets.groups is None else ""
        raise make_error(f"cannot split the {len(targets):,} training rows: {reason}{hint}") from None
    if not 2 <= len(splits) <= limits.FOLDS:
        raise make_error(f"must make 2 to {limits.FOLDS:,} splits.")
    if not all(len(train) and len(valid) and not np.isin(valid, train).any() for train, valid in splits):
        raise make_error("makes a split with an empty side, or with a row on both sides.")
    if has_split_groups(splits, targets):
        message = "puts rows of one group on both sides of a split. Use one that takes groups, such as GroupKFold."
        raise make_error(message)
    if targets.times is not None:
        if problem := _find_time_order_problem(splits, targets.times):
            raise make_error(problem)
        return Folds(tuple(splits), is_forward=True)
    if problem := _find_partition_problem(splits, source_row_indices):
        raise make_error(problem)
    repeats = sum(len(valid) for _, valid in splits) // len(targets)
    return Folds(tuple(splits[: len(splits) // repeats])) if first_repeat_only else Folds(tuple(splits), repeats)


def _load_splitter(spec: FoldsSpec, seed: int) -> Any:
    """Return a copy of the splitter, with `seed` if it shuffles and has no `random_state`."""
    splitter = import_object(str(spec.splitter), lambda message: spec.make_error(message, "splitter"))
    if isinstance(splitter, type | str) or not callable(getattr(splitter, "split", None)):
        raise spec.make_error(f"{spec.splitter} is not a splitter object, such as KFold(5).", "splitter")
    splitter = copy.deepcopy(splitter)
    if getattr(splitter, "random_state", 0) is None and getattr(splitter, "shuffle", True):
        splitter.random_state = seed
    return splitter


def _run_splitter(splitter: Any, units: Targets) -> list[Split]:
    with warnings.catch_warnings(action="ignore"):  # about unused groups and rare classes, which the run reports
        return list(islice(splitter.split(np.zeros((len(units), 1)), units.values, units.groups), limits.FOLDS + 1))


def _find_rows(units: np.ndarray, unit_indices: np.ndarray) -> np.ndarray:
    is_selected = np.zeros(unit_indices.max() + 1, bool)
    is_selected[units] = True
    return np.flatnonzero(is_selected[unit_indices])


def _find_time_order_problem(splits: list[Split], times: np.ndarray) -> str | None:
    """A combiner trains on the rows that earlier splits scored, so those must be valid training rows too."""
    last_scored_time = -np.inf
    for train, valid in splits:
        if times[train].max() >= times[valid].min():
            return "trains on rows that are later than those it scores. With dataset.time, use TimeSeriesSplit."
        if times[train].max() < last_scored_time:
            return (
                "leaves a gap before the rows that it scores, or scores periods that overlap. Strategies learn from "
                "the rows of the split before, so they would not keep that gap. Remove it."
            )
        last_scored_time = times[valid].max()
    if any(len(train) < np.count_nonzero(times <= times[train].max()) for train, _ in splits):
        return (
            "trains on only some of the earlier rows, but the saved model learns from all of them, so the scores "
            "would describe another model. To favor recent rows, give the model a half_life instead."
        )
    return None


def _find_partition_problem(splits: list[Split], source_row_indices: np.ndarray) -> str | None:
    """Each repeat must score every row once, with a model trained on all the other rows."""
    if all(source_row_indices[train].max() < source_row_indices[valid].min() for train, valid in splits):
        return "splits by time. Name the column of times in dataset.time, so that every other split follows it too."
    row_count = len(source_row_indices)
    repeats = max(sum(len(valid) for _, valid in splits) // row_count, 1)
    fold_count, remainder = divmod(len(splits), repeats)
    scored_rows = map(np.concatenate, batched((valid for _, valid in splits), fold_count, strict=False))
    if remainder or not all(np.array_equal(np.sort(rows), np.arange(row_count)) for rows in scored_rows):
        return (
            f"does not score each of the {row_count:,} training rows exactly once, and strategies need one "
            "out-of-fold prediction of every row. Use KFold or one of its variants, or folds.column."
        )
    if any(len(train) + len(valid) < row_count for train, valid in splits):
        return "leaves some rows out of a split. Strategies would still learn from them, so their scores would leak."
    return None
