"""Load the training rows, the test rows and the schema that the `dataset` section of a config specifies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from stackrun.config.specs import Config, DatasetSpec
from stackrun.core.duplicates import infer_groups
from stackrun.core.folds import split_off_test
from stackrun.core.task import Dataset, Feature, Targets, Task
from stackrun.errors import InputError, Notice, format_count, format_list
from stackrun.io.files import ReadHints, read_table
from stackrun.io.frames import build_typed_table
from stackrun.io.holdout import add_test_table
from stackrun.schema.cells import NULL_MARKERS, FactorizedColumn, as_text, sort_labels
from stackrun.schema.column_inference import get_reserved_roles, infer_columns
from stackrun.schema.conventions import Conventions, ParsedColumn
from stackrun.schema.definition import FEATURE_ROLES, Column, Schema
from stackrun.schema.examples import CellExample, build_example
from stackrun.schema.metadata import read_group_codes, read_group_names, read_targets, restrict_to_training_classes
from stackrun.schema.notices import get_id_sort_keys, iter_column_notices, iter_file_notices, warn_about_predictive_ids
from stackrun.schema.row_reader import FeatureColumns, RowReader
from stackrun.schema.table import Table
from stackrun.schema.target import Target, read_target
from stackrun.user_code.functions import FeatureFunction

_STORED_DATASET_KEYS = {"target", "id", "missing", "separator", "header", "sheet", "dates"}


@dataclass(frozen=True)
class DataSource:
    """A dataset, with the schema that parses new data and the ids of its rows."""

    dataset: Dataset
    schema: Schema
    train_ids: pl.Series  # dataset.id as text, or else each row's zero-based index in its file
    test_ids: pl.Series | None
    missing_target_count: int
    train_groups: pl.Series | None  # dataset.group as text
    sheet: str | None = None
    examples: dict[str, CellExample] = field(default_factory=dict)  # by column
    unused_columns: dict[str, pl.Series] = field(default_factory=dict)  # the training rows' ids and dropped keys


@dataclass(frozen=True)
class _ParsedTable:
    """Every row of the training table, before any split."""

    schema: Schema
    conventions: Conventions
    features: FeatureColumns
    target: Target
    metadata: Table  # only the id, group, weight, fold and time columns, to save memory
    id_sort_keys: dict[str, np.ndarray]
    examples: dict[str, CellExample]
    notices: list[Notice]
    unused_columns: dict[str, pl.Series]


def load_data_source(
    config: Config,
    table: Table | None = None,
    stored: Schema | None = None,
    functions: Sequence[FeatureFunction] = (),
    test_table: Table | None = None,
) -> DataSource:
    """`table` and `test_table` replace the config's files. With `stored`, a run's schema, no role is inferred."""
    spec = config.dataset
    _check_keys(spec, table is not None)
    parsed = _parse_table(config, read_training_table(config, stored) if table is None else table, stored, functions)
    schema, notices = parsed.schema, parsed.notices
    labeled = _find_labeled_rows(parsed.target, parsed.metadata, spec, notices)
    ids, missing_count = _read_ids(parsed.metadata, spec), len(parsed.metadata) - len(labeled)
    metadata = parsed.metadata.take(labeled)
    targets, train, test = _split_rows(config, parsed, metadata, labeled)
    train_rows = labeled[train]
    schema.classes = list(targets.classes)
    notices += warn_about_predictive_ids(parsed.id_sort_keys, train_rows, targets[train])

    fold_codes = read_group_codes(metadata, config.folds.column, spec)[train] if config.folds.column else None
    names = tuple(column.name for column in schema.columns if column.role in (*FEATURE_ROLES, "constant"))
    task = Task(parsed.features.take_rows(train_rows), schema.features, targets[train], names, schema.column_types)
    dataset, test_ids = Dataset(task, fold_labels=fold_codes, notices=notices, shuffled_from=train_rows), None
    if test is not None:
        test_rows, test_ids = parsed.features.take_rows(labeled[test]), ids.gather(labeled[test])
        dataset = replace(
            dataset, test_rows=test_rows, test_targets=targets[test], labeled_test_rows=np.arange(len(test))
        )
    elif test_table is not None and not len(test_table):
        raise InputError(f"There are no rows in {test_table.source}.")
    elif spec.test_path or test_table is not None:
        apply_functions = make_function_runner(functions, schema)
        test_table = apply_functions(_read_test_table(spec, schema) if test_table is None else test_table)
        dataset, test_ids = add_test_table(dataset, schema, spec, metadata, test_table), _read_ids(test_table, spec)
    notices += _warn_about_unseen_classes(dataset.test_targets)
    groups = read_group_names(metadata, spec)
    groups = None if groups is None else groups.gather(train)
    unused = {name: column.gather(train_rows) for name, column in parsed.unused_columns.items()}
    return DataSource(
        dataset,
        schema,
        ids.gather(train_rows),
        test_ids,
        missing_count,
        groups,
        metadata.sheet,
        parsed.examples,
        unused,
    )


def make_function_runner(functions: Sequence[FeatureFunction], schema: Schema) -> Callable[[Table], Table]:
    if not functions:
        return lambda table: table
    from stackrun.io.functions.runner import FunctionRunner  # it imports pandas

    return FunctionRunner(functions, schema)


def _check_keys(spec: DatasetSpec, has_table: bool) -> None:
    if not has_table and bool(spec.builtin) == bool(spec.path):
        raise spec.make_error("give exactly one of `path` (your file) and `builtin` (an example data set).")
    if not spec.target and (has_table or spec.path):
        raise spec.make_error("the key 'target' is missing: name the column to predict.")


def read_training_table(config: Config, stored: Schema | None) -> Table:
    spec = config.dataset
    if spec.builtin:
        return _load_builtin_table(spec.builtin)
    expected_names = [name for name in (spec.target, spec.id, spec.group, spec.time, spec.weight) if name]
    text_names = [*expected_names, *spec.categories, *spec.texts, config.folds.column or ""]
    text_names += stored.text_column_names if stored else []
    return _read_file(spec, "path", ReadHints(expected_names, text_column_names=text_names))


def _load_builtin_table(name: str) -> Table:
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    frame = pl.DataFrame(bunch.data, list(map(str, bunch.feature_names)), orient="row")
    return build_typed_table(frame.with_columns(target=bunch.target), name, 1)


def _read_test_table(spec: DatasetSpec, schema: Schema) -> Table:
    overrides = {"encoding": schema.reading["encoding"], "header_line": None, "footer": None}
    expected_names = [column.name for column in schema.required_columns]
    hints = ReadHints(expected_names, True, [*schema.text_column_names, spec.time or ""], schema.known_words)
    return _read_file(spec.model_copy(update=overrides), "test_path", hints)


def _read_file(spec: DatasetSpec, key: str, hints: ReadHints) -> Table:
    path = Path(getattr(spec, key))
    try:
        return read_table(path, spec, hints)
    except InputError as error:
        raise (error if path.is_file() else spec.make_error(str(error), key)) from None


def _parse_table(
    config: Config, table: Table, stored: Schema | None, functions: Sequence[FeatureFunction]
) -> _ParsedTable:
    spec, conventions, checker = config.dataset, Conventions(config.dataset.model_copy()), None
    if stored:
        table = make_function_runner(functions, stored)(table)
    elif functions:
        from stackrun.io.functions.checks import FunctionChecker  # it imports pandas

        checker = FunctionChecker(config, functions, table)
        table = checker.table
    reserved_roles = get_reserved_roles(config, table, spec.target or "target")
    reserved_roles |= {
        name: "dropped" for name in (checker.dropped_by if checker else ()) if name not in reserved_roles
    }
    parsed_columns: dict[str, ParsedColumn] = {}
    if stored:
        columns = stored.columns
        if stored.classes == sort_labels(stored.classes):  # the stored order overrides that of a categorical dtype
            table = replace(table, categories={})
    else:
        columns, parsed_columns = infer_columns(config, table, reserved_roles, conventions)
    target_name = table.require_column(spec.target or "target", spec, "target")
    target = read_target(table, target_name, conventions, config.metric, stored)
    schema = replace(stored) if stored else _build_schema(spec, columns, target, table, conventions)
    notices = [*iter_file_notices(table, spec), *target.notices]
    notices += iter_column_notices(table, columns, parsed_columns, config)
    notices += checker.check_and_update_schema(schema) if checker else []
    examples = {
        column.name: build_example(column, table, parsed_columns.get(column.name), conventions) for column in columns
    }
    id_sort_keys, reader = get_id_sort_keys(columns, parsed_columns), RowReader(schema, conventions)
    features = reader.read_columns(table, parsed_columns)
    notices += reader.get_overflow_notices()
    metadata_names = [name for name, role in reserved_roles.items() if role in ("id", "group", "weight", "fold")]
    metadata_names += [table.require_column(spec.time, spec, "time")] if spec.time else []
    unused = {
        name: table.get_column(name)
        for column in columns
        if column.role in ("id", "dropped") and (name := table.find_column(column.name))
        if (dtype := table.frame[name].dtype).is_integer() or dtype == pl.String
    }
    metadata = table.select(dict.fromkeys(metadata_names))
    return _ParsedTable(schema, conventions, features, target, metadata, id_sort_keys, examples, notices, unused)


def _build_schema(
    spec: DatasetSpec, columns: list[Column], target: Target, table: Table, conventions: Conventions
) -> Schema:
    dataset_keys = spec.model_dump(include=_STORED_DATASET_KEYS) | {
        "encoding": spec.encoding or table.legacy_encoding,
        "decimal": conventions.decimal_mark,
        "day_first": conventions.day_first,
    }
    columns = [target.describe_column(column) if column.role == "target" else column for column in columns]
    schema = Schema(columns, spec.target or "target", [], dataset_keys, table.separator, target.label_type)
    if not schema.feature_columns:
        roles = format_list(f"{column.name} ({column.role})" for column in columns)
        raise InputError(f"{table.source}: no column is left to learn from. The columns were read as: {roles}.")
    return schema


def _find_labeled_rows(target: Target, table: Table, spec: DatasetSpec, notices: list[Notice]) -> np.ndarray:
    labeled = np.flatnonzero(~np.isnan(target.values))
    if missing_count := len(target.values) - len(labeled):
        notices.append(Notice("blank_targets", f"Left out {format_count(missing_count, 'row')} with a missing target."))
    if len(labeled) < 2:
        raise spec.make_error(
            f"{table.source} has {format_count(len(labeled), 'row')} with a target, which is too few.", "target"
        )
    return labeled


def _split_rows(
    config: Config, parsed: _ParsedTable, metadata: Table, labeled: np.ndarray
) -> tuple[Targets, np.ndarray, np.ndarray | None]:
    """Return the targets of the rows `labeled`, and the training and test indices into them."""
    spec, target = config.dataset, parsed.target
    values = target.values[labeled].astype(int) if target.labels else target.values[labeled]
    targets = read_targets(values, tuple(target.labels), metadata, parsed.conventions, parsed.schema.columns)
    id_codes = _encode_ids(metadata, spec) if spec.id else None

    def get_cells(feature: Feature) -> np.ndarray:
        return parsed.features.get_cells(feature)[labeled]

    targets = infer_groups(targets, config.folds, parsed.schema.features, get_cells, id_codes)
    train, test = np.arange(len(targets)), None
    if spec.test_size and not spec.test_path:
        train, test = split_off_test(spec, targets, config.seed)
        if discarded_count := len(targets) - len(train) - len(test):
            text = (
                f"Using dataset.time and dataset.group together leaves out {discarded_count:,} of {len(targets):,} "
                f"rows ({discarded_count / len(targets):.0%}). "
                "They are the earlier rows of groups that also have rows in the test period. "
                "If the same groups will come again in new rows, remove dataset.group."
            )
            parsed.notices.append(Notice("discarded_rows", text))
    return restrict_to_training_classes(targets, train, spec, target.is_ordered), train, test


def _read_ids(table: Table, spec: DatasetSpec) -> pl.Series:
    if spec.id:
        return as_text(table.get_column(table.require_column(spec.id, spec, "id")))
    return pl.int_range(len(table), eager=True)


def _encode_ids(table: Table, spec: DatasetSpec) -> np.ndarray:
    """Return a code for each row's `dataset.id`. Each missing id gets a unique code."""
    cells = FactorizedColumn.from_series(_read_ids(table, spec))
    return np.where(cells.match_spellings(NULL_MARKERS)[cells.codes], -1 - np.arange(len(table)), cells.codes)


def _warn_about_unseen_classes(test: Targets | None) -> Iterator[Notice]:
    if test and test.classes and (unseen_count := int((test.values < 0).sum())):
        text = (
            f"{format_count(unseen_count, 'test row')} will count as wrong, because no training row has the same class."
        )
        yield Notice("unseen_classes", text)
