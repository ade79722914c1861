"""Read a stored run's data again. A run stores no raw rows, so this needs the files that it was fitted on."""

from pathlib import Path

import numpy as np

from stackrun import runs
from stackrun.config.loading import load_config
from stackrun.config.specs import Config
from stackrun.errors import InputError
from stackrun.execution.keys import KeyBuilder, hash_rows
from stackrun.io.dataset import DataSource, load_data_source
from stackrun.schema.definition import Schema
from stackrun.schema.roles import MAX_LEVEL_COUNT
from stackrun.schema.table import Table
from stackrun.user_code.loading import load_feature_functions


def load_stored_config(run_directory: Path) -> Config:
    """Return the run's config. Raise InputError unless its training data is still at the recorded path."""
    config = load_config(run_directory / "config.yaml")
    if not config.dataset.path and not config.dataset.builtin:
        raise InputError("The run was fitted on a data frame, so its training data cannot be read again.")
    _require_file(config.dataset.path, "training")
    return config


def read_training_data(run_directory: Path, table: Table | None = None, include_test_file: bool = True) -> DataSource:
    """Return the run's data under its stored schema. Raise InputError if a file is missing or has changed.

    `table` replaces the training file. Without `include_test_file`, dataset.test_path is not read.
    """
    report = runs.read_report(run_directory)
    config = load_stored_config(run_directory) if table is None else load_config(run_directory / "config.yaml")
    # A config that omits the key was stored by a version that inferred no groups.
    config.folds.group_duplicates &= "group_duplicates" in config.folds.model_fields_set
    spec, schema = config.dataset, Schema.from_run(run_directory, report)
    had_test_frame = report["data"]["test_rows"] and not (spec.test_path or spec.test_size)
    if had_test_frame and include_test_file:
        raise InputError("The run's test rows were a data frame, so they cannot be read again.")
    is_complete = include_test_file or not (spec.test_path or had_test_frame)
    if not is_complete:
        spec.test_path, spec.test_size = None, 0
    _require_file(spec.test_path, "test")
    source = load_data_source(config, table, schema, load_feature_functions(run_directory, report))
    fingerprint = report["fingerprint"]
    is_unchanged = (
        hash_rows(source.dataset.task.targets) == fingerprint["rows"]
        and source.schema.classes == schema.classes
        and not _has_new_levels(source)
    )
    if is_unchanged and is_complete and report["fitted_format"] > 1:  # format 1 computed this digest differently
        is_unchanged = KeyBuilder(source.dataset).hash_dataset() == fingerprint["data"]
    if not is_unchanged:
        files = " or ".join(filter(None, (spec.path or spec.builtin or "The data", spec.test_path)))
        raise InputError(f"{files} has changed since the run was fitted.")
    return source


def read_plain_training_data(run_directory: Path, report: runs.Report) -> DataSource:
    """Return the training data without loading a pickle. Raise InputError if that needs the user's code."""
    if report["config"].get("features"):
        raise InputError("Reading the data again would run the config's `features`.")
    return read_training_data(run_directory, include_test_file=False)


def _require_file(path: str | None, part: str) -> None:
    if path and not Path(path).is_file():
        raise InputError(f"The run's {part} file is no longer at {path}.")


def _has_new_levels(source: DataSource) -> bool:
    task = source.dataset.task
    categories = (feature for feature in task.features if 0 < feature.levels < MAX_LEVEL_COUNT)
    return any(np.isnan(task.rows.get_cells(feature)).any() for feature in categories)
