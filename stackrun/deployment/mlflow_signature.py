"""The MLflow signature of a result.

MLflow parses a CSV column as text only if its type is `string`, and it refuses a frame whose dtype differs from the
declared type: int64 for `double`, and int64 or category for `string`. So a column that frames store in several dtypes
is `AnyType`, unless type inference would change its values. stackrun validates each value itself.
"""

import io
import re

import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from stackrun.config.names import parse_finite_float
from stackrun.errors import Notice, format_list
from stackrun.inference.prediction_tables import OUT_OF_FOLD_FILE, read_stored_table
from stackrun.inference.predictor import Predictor
from stackrun.schema.definition import Column

_CANONICAL_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d*[1-9])?"
_FLOAT64_DIGITS = 15  # pandas infers float64 for an integer column that has a missing value


def build_signature(predictor: Predictor) -> ModelSignature:
    schema = predictor.schema
    inputs = [
        ColSpec("string" if _is_string_column(column) else AnyType(), column.name) for column in predictor.input_columns
    ]
    if (id_name := schema.reading["id"]) and id_name not in (spec.name for spec in inputs):
        ids = read_stored_table(predictor.run_directory / OUT_OF_FOLD_FILE)["id"].cast(str)
        has_numeric_ids = ids.str.contains(f"^{_CANONICAL_NUMBER}$").all()
        inputs.append(ColSpec(AnyType() if has_numeric_ids else "string", id_name, required=False))
    label_type = {"text": "string", "integer": "long", "boolean": "boolean"}.get(schema.label_type, "double")
    outputs = [ColSpec(label_type if schema.classes else "double", schema.target)]
    outputs += [ColSpec("double", f"proba_{label}") for label in schema.classes]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]))


def check_csv_levels(predictor: Predictor) -> list[Notice]:
    """Return a warning for each category level that MLflow's CSV parser replaces with NaN under any signature."""
    notices = []
    for column in (
        column
        for run in (predictor, *predictor.list_included_predictors())
        for column in run.schema.feature_columns
        if column.levels
    ):
        levels = pd.Series(column.levels, dtype=str)
        parsed = pd.read_csv(io.StringIO(levels.to_csv()), dtype=str).iloc[:, 1]
        if not column.made_by and len(lost_levels := levels[parsed.isna() & (levels != "")]):
            text = (
                f"MLflow's CSV parser reads the level {format_list(map(repr, lost_levels))} of {column.name!r} as a "
                "missing value. Send JSON or a data frame to this model, not CSV."
            )
            notices.append(Notice("mlflow_csv_missing", text))
    return notices


def _is_string_column(column: Column) -> bool:
    if column.role != "category" and not column.categorical:
        return column.role == "text"
    numeric_levels = [level for level in column.levels if parse_finite_float(level) is not None]
    if any(len(level) > _FLOAT64_DIGITS or not re.fullmatch(_CANONICAL_NUMBER, level) for level in numeric_levels):
        return True
    return not column.categorical and not {*column.levels} <= {"", "false", "true", *numeric_levels}
