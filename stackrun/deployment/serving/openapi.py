"""The OpenAPI description of /predict, from a run's columns."""

import html
import re
from typing import Any

from stackrun import limits
from stackrun.inference.prediction_tables import has_json_safe_labels
from stackrun.inference.predictor import Predictor
from stackrun.schema.definition import Column, Schema
from stackrun.schema.quantities import COUNT, DURATION_UNITS

Json = dict[str, Any]
_MAX_LISTED_LEVELS = 30
_LABEL_TYPES = {"text": "string", "integer": "integer", "boolean": "boolean"}
_INTERVAL_PARAMETER = {
    "name": "interval",
    "in": "query",
    "description": "The coverage level of a prediction interval or label set for each record, such as 0.9.",
    "schema": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
}


def _escape_markdown(text: str) -> str:
    """Escape `text`, which comes from the user's data, for a Markdown description."""
    return re.sub(r"([\\`*_\[\]()!|~:])", r"\\\1", html.escape(text, quote=False))


def describe_service(predictor: Predictor) -> str:
    names = predictor.schema.target, predictor.result["name"], predictor.run_directory.resolve().name
    return "Predicts {} with the result {} of the run {}.".format(*map(_escape_markdown, names))


def _describe_field(column: Column) -> tuple[Json, Any]:
    """Return the JSON Schema of `column`, and an example value."""
    if column.role == "date":
        return {"type": ["string", "null"], "description": "A date, with or without a time."}, "2024-01-31"
    if column.unit in DURATION_UNITS:
        return {"type": ["string", "null"], "description": "A duration, or a time of day."}, "1:30:00"
    if column.role == "number":
        unit = f", in {_escape_markdown(column.unit)}" if column.unit and column.unit != COUNT else ""
        unit = ", as a fraction: 12% is 0.12" if column.largest_percent else unit
        types = ["number", "string", *["boolean"] * column.is_flag, "null"]
        return {"type": types, "description": f"A number{unit}."}, 0
    if column.role == "text":
        return {"type": ["string", "null"], "description": "Free text."}, "some words"
    levels = [level for level in column.levels if level]
    # No enum, because unseen values are allowed. A long list of levels probably names people or entities.
    suffix = (
        f": {_escape_markdown(', '.join(levels))}"
        if 0 < len(levels) <= _MAX_LISTED_LEVELS
        else f" with {len(levels):,} known values"
    )
    field = {"type": ["string", "number", "boolean", "null"], "description": f"A category{suffix}."}
    return field, levels[0] if 0 < len(levels) <= _MAX_LISTED_LEVELS else None


def _describe_prediction(schema: Schema) -> Json:
    fields: Json = {schema.reading["id"]: {"type": ["string", "null"]}} if schema.reading["id"] else {}
    label_type = _LABEL_TYPES.get(schema.label_type, "number") if has_json_safe_labels(schema) else "string"
    fields[schema.target] = {"type": label_type if schema.classes else "number"}
    fields |= {f"proba_{label}": {"type": "number", "minimum": 0, "maximum": 1} for label in schema.classes}
    interval_types = {"set": "string"} if schema.classes else {"lower": "number", "upper": "number"}
    for name, json_type in interval_types.items():
        fields.setdefault(name, {"type": json_type, "description": "Present if the request sets `interval`."})
    return {"type": "object", "properties": fields}


def _describe_content(schema: Json, **extra_keys: Any) -> Json:
    return {"content": {"application/json": {"schema": schema, **extra_keys}}}


def describe_operation(predictor: Predictor, needs_ids: bool) -> Json:
    schema = predictor.schema
    # Feature functions get a category as text, but the run knows its levels.
    categories = {
        column.name: column for column in schema.feature_columns if column.role == "category" and not column.made_by
    }
    fields = {column.name: _describe_field(categories.get(column.name, column)) for column in predictor.input_columns}
    record: Json = {"type": "object", "properties": {name: field[0] for name, field in fields.items()}}
    record["required"] = list(fields)
    if name := schema.reading["id"]:
        record["properties"][name] = {"type": ["string", "number", "null"], "description": "It is sent back as text."}
        if needs_ids and name not in fields:
            record["required"].append(name)
    example = [{name: field[1] for name, field in fields.items()}]
    response_fields = {
        "predictions": {"type": "array", "items": _describe_prediction(schema)},
        "warnings": {"type": "array", "items": {"type": "string"}},
    }
    error_fields = {
        "detail": {"type": "string"},
        "row": {"type": ["integer", "null"]},
        "column": {"type": ["string", "null"]},
    }
    error_descriptions = {
        "400": "The body is not valid JSON.",
        "413": f"The body is larger than {limits.REQUEST_BYTES // 10**6} MB.",
        "422": "A query parameter is invalid, or a record cannot be predicted. Rows count from 0.",
    }
    responses = {
        "200": {
            "description": "A prediction for each record, in order.",
            **_describe_content({"type": "object", "properties": response_fields}),
        }
    }
    for status, text in error_descriptions.items():
        responses[status] = {"description": text, **_describe_content({"type": "object", "properties": error_fields})}
    return {
        "description": "Each record needs every column. Give null for a missing value. Other columns are ignored.",
        "parameters": [_INTERVAL_PARAMETER],
        "requestBody": {"required": True, **_describe_content({"type": "array", "items": record}, example=example)},
        "responses": responses,
    }
