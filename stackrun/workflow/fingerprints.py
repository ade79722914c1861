"""Digests by which `compare` tells whether two runs were scored on the same rows."""

from collections import defaultdict
from pathlib import Path

from stackrun.config.specs import DatasetSpec
from stackrun.core.task import Dataset, Rows
from stackrun.evaluation.outcome import Outcome
from stackrun.execution.cache import hash_file
from stackrun.execution.keys import compute_digest, hash_rows, hash_targets
from stackrun.metrics.selection import list_reported_metrics
from stackrun.runs.records import Fingerprint

_COLUMN_DIGITS = 12  # a table can have thousands of columns


def compute_fingerprint(outcome: Outcome) -> Fingerprint:
    plan, dataset = outcome.plan, outcome.plan.dataset
    return {
        "data": outcome.scheduler.keys.hash_dataset(),
        "rows": hash_rows(plan.targets),
        "files": _hash_data_files(plan.config.dataset, dataset),
        "folds": compute_digest(plan.folds.rows, plan.folds.split_indices, plan.folds.is_forward),
        "metrics": {
            metric.name: metric.get_fingerprint(outcome.cross_fitter.targets)
            for metric in list_reported_metrics(plan.config, plan.metric, plan.targets)
        },
    }


def compute_column_digests(dataset: Dataset) -> dict[str, str]:
    """Hash each column's values in all scored rows. The digest is independent of its name and position."""
    parts: list[Rows] = [dataset.task.rows]
    if dataset.test_rows is not None and dataset.test_targets:
        parts.append(dataset.test_rows)
    by_column, test_digest = defaultdict(list), _hash_test_targets(dataset)
    for feature in (feature for feature in dataset.task.features if not feature.is_optional):
        cells = [rows.get_cells(feature) for rows in parts]
        by_column[feature.column].append(compute_digest(*cells))
    return {name: compute_digest(digests, test_digest)[:_COLUMN_DIGITS] for name, digests in by_column.items()}


def _hash_test_targets(dataset: Dataset) -> str | None:
    return hash_targets(dataset.test_targets) if dataset.test_targets else None


def _hash_data_files(spec: DatasetSpec, dataset: Dataset) -> str | None:
    """Return None for a data frame, and for a file that cannot be read a second time."""
    paths = [] if spec.builtin else [spec.path]
    if dataset.test_targets and (spec.test_path or not spec.test_size):  # the test rows are not from the training file
        paths.append(spec.test_path)
    if not all(path and Path(path).is_file() for path in paths):
        return None
    return compute_digest(
        spec.builtin, [hash_file(Path(str(path))) for path in paths], spec.sheet, _hash_test_targets(dataset)
    )
