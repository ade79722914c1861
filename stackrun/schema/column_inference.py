"""Assign a role to every training column: from the config where it names the column, and otherwise by inference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from stackrun.config.specs import Config, DatasetSpec
from stackrun.core.task import CELLS
from stackrun.errors import suggest
from stackrun.schema import roles
from stackrun.schema.cells import FactorizedColumn, as_text
from stackrun.schema.conventions import Conventions, ParsedColumn, reject_unparsed_values
from stackrun.schema.dates import DateStyle, parse_dates
from stackrun.schema.definition import Column, Role
from stackrun.schema.long_codes import are_long_codes
from stackrun.schema.numbers import ParsedNumbers
from stackrun.schema.quantities import parse_declared_numbers
from stackrun.schema.table import Table
from stackrun.schema.text_views import infer_text_view

_EXCLUSION_REASONS: dict[Role, str] = {
    "target": "it is the target",
    "id": "it is dataset.id",
    "group": "it is dataset.group",
    "weight": "it is dataset.weight",
    "fold": "it is folds.column",
    "dropped": "it is in dataset.drop",
}


def get_reserved_roles(config: Config, table: Table, target: str) -> dict[str, Role]:
    """Return the role of each column that `config` excludes from the features."""
    spec = config.dataset
    reserved: dict[str, Role] = {table.require_column(name, spec, "drop"): "dropped" for name in spec.drop}
    keys: tuple[Role, ...] = ("id", "group", "weight")
    reserved |= {table.require_column(getattr(spec, key), spec, key): key for key in keys if getattr(spec, key)}
    if name := config.folds.column:
        if (fold_name := table.find_column(name)) is None:
            raise config.folds.make_error(
                f"there is no column {name!r}. {suggest(name, table.frame.columns)}", "column"
            )
        reserved[fold_name] = "fold"
    target_name = table.require_column(target, spec, "target")
    if target_name in reserved:
        raise spec.make_error(
            f"{target!r} cannot be the target, as {_EXCLUSION_REASONS[reserved[target_name]]}.", "target"
        )
    return reserved | {target_name: "target"}


def infer_columns(
    config: Config, table: Table, reserved_roles: dict[str, Role], conventions: Conventions, keep_all: bool = False
) -> tuple[list[Column], dict[str, ParsedColumn]]:
    """Return every column's schema entry, and the parsed cells of those that are not in `reserved_roles`.

    With `keep_all`, ids and constant columns are features too.
    """
    declared_roles = _get_declared_roles(config.dataset, table)
    names = [name for name in table.frame.columns if name not in reserved_roles]
    table.reject_nested_columns(names)

    def parse_column(name: str) -> ParsedColumn:
        cells = table.get_column(name)
        parsed = parse_as_role(cells, declared_roles.get(name), config.dataset)
        is_code = name not in declared_roles and isinstance(parsed, ParsedNumbers) and are_long_codes(cells, parsed)
        return FactorizedColumn.from_series(cells) if is_code else parsed

    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        parsed_columns = dict(zip(names, executor.map(parse_column, names), strict=True))
    conventions.update(table, parsed_columns)
    reject_unparsed_values(table, parsed_columns)

    def describe_column(name: str) -> Column:
        if name in reserved_roles:
            return Column(name, reserved_roles[name], _EXCLUSION_REASONS[reserved_roles[name]])
        parsed = parsed_columns[name]
        column = roles.describe_column(name, parsed, table, conventions, declared_roles.get(name))
        is_constant = column.role == "constant"
        is_constant_number = is_constant and isinstance(parsed, ParsedNumbers) and not np.isnan(parsed.values).any()
        is_required = is_constant_number and config.preprocess.encode == "none"  # estimators then get every number
        if is_required or (keep_all and column.role in ("id", "constant")):
            column = roles.describe_as_feature(name, parsed, table, conventions)
        if config.derives_features and isinstance(parsed, FactorizedColumn) and column.role != "constant":
            view = infer_text_view(parsed, column.role)
            if view and column.role == "id":  # lists that all differ are not ids
                column = roles.describe_as_feature(name, parsed, table, conventions)
            column.view = view
        if declared_roles.get(name) == "category":
            column.categorical = "ordered" if table.categories.get(name) else "category"
        if config.uses_frames and column.type.kind == "words":
            column.view = column.view or CELLS
        if column.role == "category":
            column.spellings = _find_level_spellings(column, table.get_column(name), conventions.spec.missing)
        return column

    return list(map(describe_column, table.frame.columns)), parsed_columns


def _find_level_spellings(column: Column, cells: pl.Series, missing: list[str]) -> list[str]:
    distinct = as_text(cells.unique()).drop_nulls()
    spellings = distinct.filter(~distinct.is_in(column.levels)).sort()
    is_level = ~np.isnan(column.encode_levels(spellings, missing)[0])
    return spellings.filter(is_level).head(roles.MAX_LEVEL_COUNT).to_list()


def _get_declared_roles(spec: DatasetSpec, table: Table) -> dict[str, str]:
    """Return the roles that `spec` or a categorical dtype declares. `spec` takes precedence."""
    declared = {name: "category" for name in table.categories if not table.get_column(name).dtype.is_temporal()}
    declared |= {table.require_column(spec.time, spec, "time"): "time"} if spec.time else {}
    roles_by_key = {"categories": "category", "numbers": "number", "texts": "text", "dates": "date"}
    return declared | {
        table.require_column(name, spec, key): role for key, role in roles_by_key.items() for name in getattr(spec, key)
    }


def parse_as_role(cells: pl.Series, declared_role: str | None, spec: DatasetSpec) -> ParsedColumn:
    """Parse `cells` with the parser for `declared_role`, or infer the type if it is None or "time"."""
    style = DateStyle(spec.century_start, spec.year_first, allows_numbers=declared_role == "date")
    if declared_role in ("category", "text"):
        return FactorizedColumn.from_series(cells)
    if declared_role == "date":
        return parse_dates(cells, spec.missing, style)
    if declared_role == "number":
        return parse_declared_numbers(cells, spec.missing)
    parse = roles.parse_time_column if declared_role == "time" else roles.parse_feature_column
    return parse(cells, spec.missing, style)
