"""Generate a config for a data file, as `stackrun init` prints it."""

import os
import re
from pathlib import Path

import numpy as np

from stackrun.config.document import to_yaml
from stackrun.config.loading import parse_config
from stackrun.config.names import normalize_name
from stackrun.errors import InputError, Notice
from stackrun.evaluation.entities import find_entity_keys
from stackrun.features.time_columns import find_time_features
from stackrun.metrics.selection import suggest_metric
from stackrun.report.tables import wrap_paragraph
from stackrun.schema.roles import is_named_like_id
from stackrun.workflow.experiment import PreparedExperiment, prepare_experiment
from stackrun.workflow.positive_class import select_positive_class

_TIME_WORDS, _BIRTH_WORDS = re.compile(r"(?i)time|date|epoch|(^|_)(ts|at)$"), re.compile(r"(?i)birth|born|^dob$")
# The generated config sets the keys that these warnings ask for.
_RESOLVED_WARNING_KINDS = ("unequal_classes", "guessed_task", "guessed_id", "guessed_sheet")


def generate_config_template(path: Path, target: str, settings: dict[str, object]) -> tuple[str, list[Notice]]:
    """Return the config's text, and the warnings about the data. `settings` are further dataset keys."""
    dataset = {"path": str(path), "target": target} | settings
    try:
        prepared = prepare_experiment(parse_config({"dataset": dataset, "base_models": ["decision_tree"]}), Path())
    except InputError as error:
        message = str(error).removeprefix("config: ")
        names_a_key = "dataset." in message.removeprefix("dataset.")
        raise InputError(message + " To set a key with init, add --set dataset.KEY=VALUE." * names_a_key) from None
    targets, columns = prepared.plan.targets, prepared.source.schema.columns
    ids = [column.name for column in columns if column.role == "id"]
    ids.sort(key=lambda name: not is_named_like_id(name))
    # The path is absolute, because the config may be saved in any directory.
    dataset |= {"path": os.path.abspath(path), "task": "classification" if targets.classes else "regression"}  # noqa: PTH100
    if any(warning.kind == "guessed_sheet" for warning in prepared.warnings):
        dataset["sheet"] = prepared.source.sheet
    if ids and "id" not in dataset:
        dataset["id"] = ids[0]
    if targets.kind == "binary":
        positive = select_positive_class(targets, prepared.plan.config.dataset, prefer_minority=True)
        dataset["positive"] = targets.classes[positive]
    comments = {
        "positive": "the class that thresholds, f1 and average_precision refer to",
        "id": "never a feature; copied to predictions",
        "task": "or " + ("regression" if targets.classes else "classification"),
    }
    warnings = list(prepared.warnings)
    time = None if "time" in dataset else _guess_time_column(prepared)
    if time:
        text = (
            f"{time!r} looks like the time of each row. If you will predict later rows, set dataset.time: {time}. "
            "Otherwise the rows are split at random, so models learn from later rows and score too well."
        )
        warnings.append(Notice("likely_time", text))
    group = next((key.column for key in find_entity_keys(prepared.source) if key.part is None), None)
    lines = ["dataset:", *(_format_line(key, value, comments.get(key), "  ") for key, value in dataset.items())]
    lines += [
        "  # test_path: test.csv     # instead of a test split; with no target column, it gives submission.csv",
        "  # drop: [COLUMN]          # columns that are not known at the time of prediction",
        f"  # {_format_line('group', group or 'COLUMN'):<22}  # keep rows with one value on one side of each split",
        f"  # {_format_line('time', time or 'COLUMN'):<22}  # train on the past, and score on the future",
    ]
    metric, reason = suggest_metric(targets)
    linear = "logistic_regression" if targets.classes else "ridge"
    lines += [
        _format_line("metric", metric, reason),
        "folds: 5",
        "# For the best score, write `base_models: auto`, with a budget such as `time_limit: 60`.",
        f"base_models: [lightgbm_quick, random_forest_smooth, {linear}]",
    ]
    checks = [warning for warning in warnings if warning.kind not in _RESOLVED_WARNING_KINDS]
    lines += [wrap_paragraph(f"# Check: {warning}", 100).replace("\n  ", "\n#   ") for warning in checks]
    return "\n".join(lines), warnings


def _guess_time_column(prepared: PreparedExperiment) -> str | None:
    """Among the time columns without missing values, return one that the file is sorted by, or else the latest."""
    task, order = prepared.plan.dataset.task, prepared.source.train_ids.arg_sort().to_numpy()
    sort_keys = {}
    for spec in find_time_features(task, task.features):
        days, name = task.rows.get_cells(spec.feature)[order] * spec.days_per_unit, spec.feature.column
        is_named = spec.feature.part or _TIME_WORDS.search(name)
        if is_named and not np.isnan(days).any() and not _BIRTH_WORDS.search(name):
            sort_keys[name] = bool((np.diff(days) >= 0).all()), float(np.median(days))
    years = [
        feature.column
        for feature in task.features
        if feature.kind == "number" and normalize_name(feature.column) in ("year", "date")
    ]
    return max(sort_keys, key=sort_keys.__getitem__, default=next(iter(years), None))


def _format_line(key: str, value: object, comment: str | None = None, indent: str = "") -> str:
    line = indent + to_yaml({key: value}, inline=True, width=10_000).strip()[1:-1]
    return f"{line:<26}  # {comment}" if comment else line
