"""Find copied rows and repeated ids, and group them so that no random split separates them.

Rows of a table with few distinct values also repeat by chance. Those repeat in new data too, so they stay ungrouped.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, groupby

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import pdtrc

from stackrun.config.specs import FoldsSpec
from stackrun.core.hashing import hash_texts, mix_bits, update_hashes
from stackrun.core.task import Feature, Targets

CellGetter = Callable[[Feature], np.ndarray]

_NEGLIGIBLE_SHARE = 0.01  # of a class's rows; fewer copies than this cannot change a score by more
_MIN_DISTINCT_ROWS, _MIN_DISTINCT_ROWS_PER_CLASS = 40, 4  # fewer list all cases, and are no sample of them
_MODE_SHARE = 0.1  # a row that fills more of the table, such as all zeros, is a common case and not a copy
_DEPENDENCE_FACTOR = 1.5  # by which correlated columns may exceed the estimated number of chance matches
_SIGNIFICANCE = 1e-4
_MAX_CHANCE_MATCHES = 5.0  # with more independent matches, memorizing a row's copies gains little
_MAX_CONFLICT_SHARE = 0.15  # of the conflicting targets that independent rows would have; copies have none
_MAX_GROUP_SHARE = 0.5


def infer_groups(
    targets: Targets,
    spec: FoldsSpec,
    features: Sequence[Feature],
    get_cells: CellGetter,
    id_codes: np.ndarray | None = None,
) -> Targets:
    """Return `targets` with groups that also join the rows with equal `id_codes`, and copies of a row."""
    has_user_groups = targets.groups is not None
    if not spec.group_duplicates or targets.times is not None or (has_user_groups and (spec.column or spec.splitter)):
        return targets
    for source, codes in (("id", id_codes), ("duplicates", find_copies(targets, features, get_cells))):
        groups = None if codes is None else _merge_groups(targets.groups, codes)
        # The test split and the folds need enough groups, and one group cannot hold most of the rows.
        if groups is not None and groups.max() + 1 >= 1.5 * spec.count and _has_no_dominant_group(groups):
            inferred_groups = None if has_user_groups else targets.inferred_groups or source
            targets = replace(targets, groups=groups, inferred_groups=inferred_groups)  # type: ignore[arg-type]
    return targets


def _has_no_dominant_group(groups: np.ndarray) -> bool:
    return bool(np.bincount(groups).max() <= _MAX_GROUP_SHARE * len(groups))


def _merge_groups(groups: np.ndarray | None, codes: np.ndarray) -> np.ndarray | None:
    """Join the groups that share a code, numbered by first row. Return None if that joins none."""
    groups = np.arange(len(codes)) if groups is None else groups
    _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
    neighbors = groups[first_rows][codes]
    if np.array_equal(groups, neighbors):
        return None
    links = coo_array((np.ones(len(groups)), (groups, neighbors)), shape=(groups.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][groups].astype(int)


def find_copies(targets: Targets, features: Sequence[Feature], get_cells: CellGetter) -> np.ndarray | None:
    """Return a code for each row that its copies share, or None if rows repeat no more than chance explains."""
    features = _drop_row_counters(features, get_cells)
    hashes = np.zeros(len(targets), np.uint64)
    for index, cells in enumerate(_hash_columns(features, get_cells)):
        hashes += cells
        if index in (1, 7) and np.diff(np.sort(hashes)).all():  # a few columns usually tell all rows apart
            return None
    target_hashes = _hash_cells(targets.values, 0)
    _, labeled_rows, labeled_counts = np.unique(hashes + target_hashes, return_index=True, return_counts=True)
    is_lookup_table = len(labeled_rows) < max(_MIN_DISTINCT_ROWS, _MIN_DISTINCT_ROWS_PER_CLASS * len(targets.classes))
    if is_lookup_table or not _has_many_repeats(targets, labeled_rows, labeled_counts):
        return None
    used_features = [feature for feature in features if not feature.is_optional]
    has_one_column = len({feature.column for feature in used_features}) == 1
    if has_one_column and used_features[0].kind != "text":  # its values are as likely as their counts say
        return None
    columns = _hash_columns(features, get_cells)
    # Rows with equal features would share a noisy, continuous target only as copies, so it counts as a column.
    is_noisy = len(targets) - len(labeled_rows) < 0.9 * (len(targets) - len(np.unique(hashes)))
    if is_noisy and len(labeled_rows) < 2 * len(np.unique(target_hashes)):
        hashes, columns = hashes + target_hashes, chain(columns, [target_hashes])
    row_hashes, first_rows, codes, counts = np.unique(hashes, True, True, True)
    chance = _estimate_chance_matches(row_hashes, counts, (cells[first_rows] for cells in columns))
    chance /= len(targets) if has_one_column else 1  # unlike a value, a whole text seldom repeats by chance
    is_mode = counts > _MODE_SHARE * len(targets)
    has_conflict = np.bincount(codes[labeled_rows]) > 1
    # The probability that this many independent rows would not all have one target.
    conflict_chance = 1 - (_sum_by_key(target_hashes, np.ones(len(targets)))[first_rows] / len(targets)) ** (counts - 1)
    is_copied = any(
        _exceeds_chance(counts[subset], chance[subset])
        and has_conflict[subset].sum() <= _MAX_CONFLICT_SHARE * conflict_chance[subset].sum()
        for subset in (~is_mode & (chance <= ceiling) for ceiling in (1e-3, 1e-2, 0.1, 0.5, 2))
    )
    if not (is_copied or _has_count_spike(labeled_counts)):
        return None
    is_common = is_mode | (chance > np.maximum(_MAX_CHANCE_MATCHES, counts / 4))
    return np.where(is_common[codes], len(codes) + np.arange(len(codes)), codes)


def _drop_row_counters(features: Sequence[Feature], get_cells: CellGetter) -> Sequence[Feature]:
    """Leave out a column that only numbers the rows, because it differs between the copies of a row."""

    def is_row_counter(feature: Feature) -> bool:
        if feature.kind != "number" or feature.part:
            return False
        cells = get_cells(feature)
        return bool(cells[0] % 1 == 0 and np.ptp(cells) == len(cells) - 1 and np.diff(np.sort(cells)).min() == 1)

    return (
        features if len(features) < 3 else [feature for feature in features if not is_row_counter(feature)] or features
    )


def _hash_columns(features: Sequence[Feature], get_cells: CellGetter) -> Iterator[np.ndarray]:
    """Yield a hash of each row for each of the user's columns. A date's parts are one column."""
    numbered = [(seed, feature) for seed, feature in enumerate(features, 1) if not feature.is_optional]
    for _, parts in groupby(numbered, lambda pair: pair[1].column):
        yield reduce(np.add, (_hash_cells(get_cells(feature), seed) for seed, feature in parts))


def _estimate_chance_matches(row_hashes: np.ndarray, counts: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return each distinct row's expected number of independent matches, as the greatest of several estimates."""
    row_count, prefixes = counts.sum(), np.zeros_like(row_hashes)
    estimate, log_probability = np.zeros(len(counts)), np.zeros(len(counts))

    def count_other_rows(keys: np.ndarray) -> np.ndarray:
        return _sum_by_key(keys, counts) - counts

    for cells in columns:
        match_count, prefixes = count_other_rows(cells), prefixes + cells
        log_probability += np.log((match_count + 1) / row_count)
        # This column is independent of the others; or the columns up to it are independent of those after it.
        by_column = count_other_rows(row_hashes - cells) * match_count / np.maximum(row_count - counts - match_count, 1)
        by_halves = count_other_rows(prefixes) * count_other_rows(row_hashes - prefixes) / row_count
        estimate = np.maximum.reduce([estimate, by_column, by_halves])
    return np.maximum(estimate, row_count * np.exp(log_probability.clip(-100)))  # all columns are independent


def _hash_cells(cells: np.ndarray, seed: int) -> np.ndarray:
    if cells.dtype == object:
        cells = hash_texts(cells)
    bits = np.nan_to_num(cells.astype(float) + 0.0, nan=np.inf).view(np.uint64)  # one pattern for NaN, and for zero
    return update_hashes(mix_bits(np.full(1, seed + 1, np.uint64)), bits)


def _sum_by_key(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each element, the sum of `values` over the elements with the same key."""
    inverse = np.unique(keys, return_inverse=True)[1]
    return np.bincount(inverse, values)[inverse]


def _has_many_repeats(targets: Targets, first_rows: np.ndarray, counts: np.ndarray) -> bool:
    classes = targets.values if targets.classes else np.zeros(len(targets), int)
    repeats_by_class = np.bincount(classes[first_rows], counts - 1)
    return bool((repeats_by_class > np.maximum(2, _NEGLIGIBLE_SHARE * np.bincount(classes))).any())


def _exceeds_chance(counts: np.ndarray, chance: np.ndarray) -> bool:
    """Poisson test of the number of distinct rows that repeat."""
    rates = _DEPENDENCE_FACTOR * chance
    expected_count = 0.25 + np.sum(1 - rates / np.expm1(rates))  # P(count > 1 | count > 0) for each row
    return bool(pdtrc(np.count_nonzero(counts > 1) - 1, expected_count) < _SIGNIFICANCE)


def _has_count_spike(counts: np.ndarray) -> bool:
    """Return whether too many distinct rows occur exactly r times, for some r, as when a file is appended to itself.

    Let N(r) be their number. For independent draws from any distribution, r! N(r) is log-convex in r.
    """
    roots = np.sqrt(np.bincount(counts, minlength=counts.max() + 2))  # each has a standard error of 0.5
    r, margin = np.arange(2, len(roots) - 1), 1.25
    ceilings = np.sqrt(np.sqrt((r + 1) / r) * (roots[r - 1] + margin) * (roots[r + 1] + margin))
    return bool((roots[r] - margin > ceilings).any())
