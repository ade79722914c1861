"""Add the rows of `dataset.test_path` to a dataset, parsed with the training schema."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stackrun.config.specs import DatasetSpec
from stackrun.core.task import Dataset
from stackrun.errors import Notice, format_count
from stackrun.schema.definition import Schema
from stackrun.schema.metadata import read_group_names, read_targets
from stackrun.schema.row_reader import RowReader
from stackrun.schema.table import Table
from stackrun.schema.target import read_target_values


def add_test_table(dataset: Dataset, schema: Schema, spec: DatasetSpec, train: Table, test: Table) -> Dataset:
    reader = RowReader.from_schema(schema, {"weight": spec.weight, "group": spec.group, "time": spec.time})
    dataset = replace(dataset, test_rows=reader.read(test))
    notices = dataset.notices
    notices += [*reader.get_notices(), *_warn_about_shared_groups(spec, train, test)]
    if spec.test_size and "test_size" in spec.model_fields_set:
        notices.append(Notice("unused_key", "dataset.test_size is not used, as test_path gives the test rows."))
    values = read_target_values(test, schema, reader.conventions)
    if values is None or np.isnan(values).all():
        return dataset
    labeled, train_targets = np.flatnonzero(~np.isnan(values)), dataset.task.targets
    if missing_count := len(values) - len(labeled):
        text = f"Test scores leave out {format_count(missing_count, 'row')} with a missing target."
        notices.append(Notice("blank_targets", text))
    values = values[labeled].astype(int) if train_targets.classes else values[labeled]
    targets = read_targets(values, train_targets.classes, test.take(labeled), reader.conventions, schema.columns)
    if (
        targets.times is not None
        and train_targets.times is not None
        and targets.times.min() <= train_targets.times.max()
    ):
        text = "The times in test_path are not all after the training rows, so the test scores may be too good."
        notices.append(Notice("test_overlap", text))
    return replace(dataset, test_targets=replace(targets, positive=train_targets.positive), labeled_test_rows=labeled)


def _warn_about_shared_groups(spec: DatasetSpec, train: Table, test: Table) -> Iterator[Notice]:
    train_groups, test_groups = read_group_names(train, spec), read_group_names(test, spec)
    if train_groups is None or test_groups is None:
        return
    if shared_count := len(set(train_groups.unique()) & set(test_groups.unique())):
        shared = format_count(shared_count, "group")
        text = f"test_path shares {shared} with the training rows, so the test scores may be too good."
        yield Notice("test_overlap", text)
