"""Describe a prepared experiment, as `stackrun check` prints it."""

from collections.abc import Iterator

import numpy as np

from stackrun.errors import format_count, format_list
from stackrun.report.tables import Column, format_table, wrap_paragraph
from stackrun.workflow.experiment import PreparedExperiment

_COLUMNS = (
    Column("column", True),
    Column("role", True),
    Column("in the file", True, 2),
    Column("read as", True, 1),
    Column("left out because", True),
)


def describe_plan(prepared: PreparedExperiment, width: int) -> str:
    rows = []
    for column in prepared.source.schema.columns:
        example = prepared.source.examples[column.name]
        raw = example.raw if len(example.raw) <= 32 else example.raw[:29] + "..."
        rows.append([column.name, column.role, raw, example.parsed, column.reason or ""])
    lines = [wrap_paragraph(line, width) for line in _iter_plan_lines(prepared)]
    return "\n".join([format_table(_COLUMNS, rows, width), "", *lines])


def _iter_plan_lines(prepared: PreparedExperiment) -> Iterator[str]:
    plan, schema = prepared.plan, prepared.source.schema
    targets, folds = plan.targets, plan.folds
    if prepared.source.sheet:
        yield f"Sheet: {prepared.source.sheet}"
    yield f"Task: {targets.kind}, on {schema.target}, ranked by {plan.metric.name}"
    if targets.classes:
        counts = zip(targets.classes, np.bincount(targets.values).tolist(), strict=True)
        yield "Classes: " + format_list((f"{label} ({format_count(count, 'row')})" for label, count in counts), 30)
    if targets.kind == "binary":
        yield f"Positive class: {targets.classes[targets.positive]}"
    for function in reversed({column.made_by: None for column in reversed(schema.columns) if column.made_by}):
        names = (column.name for column in schema.columns if column.made_by == function)
        yield f"Features: {function} makes or changes {format_list(names, 40)}"
    yield f"Rows: {len(targets):,} for training, {len(plan.dataset.test_rows or ()):,} for the test"
    kind = "forward in time" if folds.is_forward else "of whole groups" if targets.groups is not None else "of rows"
    sizes = [len(validation_rows) for _, validation_rows in folds.splits]
    yield f"Folds: {len(sizes)} {kind}, each scoring {min(sizes):,} to {max(sizes):,} rows"
    models = [model.name for model in plan.candidates] + [model.name for model in prepared.external_models]
    yield f"Models: {format_list(models, 40)}"
    yield f"Strategies: {format_list([strategy.name for strategy in plan.strategies], 40) or 'none'}"
    is_search = plan.config.has_auto_search or any(candidate.spec.tune for candidate in plan.candidates)
    yield f"Fits: {'up to ' * is_search}{plan.count_fits():,}"
