"""Detect properties of the data that would make a score misleading."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stackrun.config.names import find_name
from stackrun.core.duplicates import find_copies
from stackrun.core.folds import has_split_groups
from stackrun.core.task import Feature, Targets
from stackrun.errors import Notice, format_count, format_list
from stackrun.evaluation.entities import find_entity_keys
from stackrun.io.dataset import DataSource
from stackrun.schema.definition import Schema
from stackrun.search.plan import Plan

_SAMPLE_ROWS = 10_000
_LEAK_THRESHOLD = 0.85  # the fraction of the target's variance from which one column is reported


def check_data(plan: Plan, source: DataSource) -> list[Notice]:
    task, schema = plan.dataset.task, source.schema
    sample = np.random.default_rng(0).permutation(len(task.targets))[:_SAMPLE_ROWS]
    rows, targets = task.rows[sample], task.targets[sample]
    columns = {
        feature: rows.get_cells(feature)
        for feature in task.features
        if feature.kind != "text" and not feature.is_optional
    }
    return [
        *_find_rare_classes(plan),
        *_find_sentinel_values(columns, targets, schema),
        *_find_discarded_rows(plan),
        *_find_leaking_columns(columns, targets, plan.config.dataset.time),
        *_describe_inferred_groups(plan),
        *_find_copies_across_splits(plan),
        *(key.to_notice() for key in find_entity_keys(source)),
        *plan.metric.check_targets(plan.targets),
    ]


def _find_rare_classes(plan: Plan) -> Iterator[Notice]:
    targets = plan.targets
    sizes = np.bincount(targets.values, minlength=len(targets.classes)) if targets.classes else np.empty(0, int)
    rare = [
        f"{targets.classes[code]!r} ({format_count(int(size), 'row')})"
        for code, size in enumerate(sizes)
        if size < plan.folds.count
    ]
    if rare:
        yield Notice(
            "rare_classes",
            f"Some classes have fewer training rows than there are folds ({plan.folds.count}), "
            f"so some folds will not have them: {format_list(rare)}.",
        )


def _find_sentinel_values(columns: dict[Feature, np.ndarray], targets: Targets, schema: Schema) -> Iterator[Notice]:
    numeric_names = {
        column.name for column in schema.feature_columns if column.role == "number" and not column.exponent
    }
    numbers = {feature.column: values for feature, values in columns.items() if feature.column in numeric_names}
    numbers = numbers if targets.classes else {schema.target: targets.values} | numbers
    descriptions = [
        f"{code:.15g} in {name!r} ({np.mean(values == code):.0%} of rows)"
        for name, values in numbers.items()
        for code in _iter_sentinels(values)
    ]
    if descriptions:
        yield Notice(
            "likely_missing",
            f"These values lie far outside the rest of their column, and may be codes for missing: "
            f"{format_list(descriptions)}. They are used as ordinary numbers. If one means missing, list it in "
            "dataset.missing.",
        )


def _iter_sentinels(values: np.ndarray) -> Iterator[float]:
    """Yield repeated integers at either extreme that are isolated, or typical codes: -200 among positives, or 999."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for ordered, sizes in ((distinct, counts), (distinct[::-1], counts[::-1])):
        for code_count in (2, 1):  # surveys have codes in pairs, such as 98 and 99
            codes, others = ordered[:code_count], ordered[code_count:]
            if (
                len(others) < 5
                or sizes[:code_count].min() < max(3, len(values) / 200)
                or not codes.all()
                or (codes % 1).any()
            ):
                continue
            gap, spread = abs(others[0] - codes[-1]), abs(others[-1] - others[0])
            is_only_negative = codes[0] < -1 and codes[-1] < 0 <= others.min() and gap > spread / 100
            is_nines = re.fullmatch(r"-?9{2,}", f"{codes[0]:.0f}") and gap > spread / 4
            if gap > 2 * spread or ((is_only_negative or is_nines) and gap > 5 * np.median(np.abs(np.diff(others)))):
                yield from codes
                break


def _find_discarded_rows(plan: Plan) -> Iterator[Notice]:
    times = plan.targets.times
    if times is None or plan.targets.groups is None:
        return
    earlier_count = sum(int((times < times[valid].min()).sum()) for _, valid in plan.folds.splits)
    if discarded_count := earlier_count - sum(len(train) for train, _ in plan.folds.splits):
        yield Notice(
            "discarded_rows",
            f"With dataset.time and dataset.group, the folds leave out {discarded_count:,} of the {earlier_count:,} "
            f"earlier rows ({discarded_count / earlier_count:.0%}) that they could train on. "
            "Their groups also have rows in the scored period.",
        )


def _find_leaking_columns(
    columns: dict[Feature, np.ndarray], targets: Targets, time_column: str | None
) -> list[Notice]:
    """The time is no leak. If the target follows it, so does every drifting column, so the threshold is raised."""
    if len(targets) < 40:
        return []
    fractions: dict[str, float] = {}
    for feature, values in columns.items():
        fractions[feature.column] = max(
            _compute_explained_variance(feature, values, targets), fractions.get(feature.column, 0)
        )
    threshold = _LEAK_THRESHOLD
    if time_column and targets.times is not None:
        fractions.pop(find_name(time_column, list(fractions)) or "", None)
        threshold = max(
            threshold, (1 + _compute_explained_variance(Feature(time_column, "number"), targets.times, targets)) / 2
        )
    descriptions = [f"{name!r} ({fraction:.0%})" for name, fraction in fractions.items() if fraction >= threshold]
    if not descriptions:
        return []
    return [
        Notice(
            "likely_leak",
            f"One column alone explains most of the target: {format_list(descriptions)}. If you will not know it "
            "when you predict, it is a leak. In that case, list it in dataset.drop.",
        )
    ]


def _compute_explained_variance(feature: Feature, values: np.ndarray, targets: Targets) -> float:
    """Return the fraction of the target's variance that a leave-one-out lookup table on `values` explains."""
    distinct, bins = np.unique(values, return_inverse=True)
    max_bin_count = max(int(len(values) ** 0.5), 2 * len(targets.classes))
    if feature.kind == "number" and len(distinct) > max_bin_count:
        bins = (np.cumsum(np.bincount(bins)) * max_bin_count // (len(values) + 1))[bins]
    other_counts = np.bincount(bins)[bins] - 1
    if targets.classes:  # the probability that a row in the same bin has the same class, relative to any row
        _, cells, cell_sizes = np.unique(
            bins * len(targets.classes) + targets.values, return_inverse=True, return_counts=True
        )
        chance = np.sum((np.bincount(targets.values) / len(targets)) ** 2)
        agreement = np.where(other_counts > 0, (cell_sizes[cells] - 1) / np.maximum(other_counts, 1), chance)
        return float((agreement.mean() - chance) / (1 - chance or 1))
    scaled = targets.values / (np.abs(targets.values).max() or 1)  # so that no square overflows or underflows
    centered = scaled - scaled.mean()
    predicted = (np.bincount(bins, centered)[bins] - centered) / np.maximum(other_counts, 1)
    return float(1 - np.sum((centered - predicted) ** 2) / (np.sum(centered**2) or 1))


def _describe_inferred_groups(plan: Plan) -> Iterator[Notice]:
    targets = plan.targets
    if not targets.inferred_groups:
        return
    is_id, folds = targets.inferred_groups == "id", plan.config.folds
    relation = f"repeat the id ({plan.config.dataset.id!r})" if is_id else "are duplicates"
    finding = f"{len(targets) - targets.count_units():,} of {len(targets):,} training rows {relation} of another."
    has_user_folds = folds.column or folds.splitter
    if not (has_user_folds and has_split_groups(plan.folds.splits, replace(targets, inferred_groups=None))):
        yield Notice(
            "grouped_rows",
            f"{finding} They stay on the same side of every random split, so the scores are those to expect of new "
            f"{'ids' if is_id else 'rows'}. If new data will repeat them too, set folds.group_duplicates: false.",
        )
    elif is_id:  # _find_copies_across_splits reports separated copies
        yield Notice(
            "repeated_rows",
            f"{finding} Your folds put rows of one id on both sides of a split, so the scores are too good for new "
            "ids. Use folds that keep groups whole, such as GroupKFold.",
        )


def _find_copies_across_splits(plan: Plan) -> Iterator[Notice]:
    """Report copies of a row that the user's folds or test file separate."""
    dataset, config = plan.dataset, plan.config
    has_test_file = dataset.test_targets and (config.dataset.test_path or not config.dataset.test_size)
    has_user_splits = has_test_file or config.folds.column or config.folds.splitter or config.dataset.group
    if config.folds.group_duplicates and not (has_user_splits or plan.folds.is_forward):
        return
    row_count, values = len(plan.targets), plan.targets.values
    if dataset.test_targets:
        values = np.r_[values, dataset.test_targets.values.clip(0 if plan.targets.classes else -np.inf)]

    def get_cells(feature: Feature) -> np.ndarray:
        cells = dataset.task.rows.get_cells(feature)
        if not (dataset.test_rows and dataset.test_targets):
            return cells
        return np.concatenate([cells, dataset.test_rows.get_cells(feature)[dataset.labeled_test_rows]])

    codes = find_copies(Targets(values, plan.targets.classes), dataset.task.features, get_cells)
    if codes is None:
        return
    splits = plan.folds.splits[: plan.folds.count]
    counts = {
        "cross-validated": (sum(np.isin(codes[valid], codes[train]).sum() for train, valid in splits), row_count),
        "test": (np.isin(codes[row_count:], codes[:row_count]).sum(), len(codes) - row_count),
    }
    parts = [
        f"{count:,} of {total:,} {name} rows" for name, (count, total) in counts.items() if count > max(1, total / 100)
    ]
    if parts:
        yield Notice(
            "repeated_rows",
            f"Rows are repeated across the split: {' and '.join(parts)} have a duplicate among the training rows. "
            "A model can score well by memorizing them. Remove the duplicates, or keep them on one side of the split.",
        )
