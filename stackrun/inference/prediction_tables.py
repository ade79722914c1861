"""Convert predictions to tables: the output format, and the format that a run stores."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from stackrun.config.names import normalize_name
from stackrun.core.predictions import Predictions, to_durations
from stackrun.errors import InputError
from stackrun.runs import Report
from stackrun.schema.definition import Schema

OUT_OF_FOLD_FILE, TEST_PREDICTIONS_FILE = "out_of_fold.parquet", "test_predictions.parquet"


def decode_values(values: np.ndarray, classes: list[str], name: str) -> pl.Series:
    """Return numbers unchanged, or class codes as labels. The code -1 becomes null."""
    return (pl.Series([*classes, None], dtype=pl.String).gather(values) if classes else pl.Series(values)).alias(name)


def to_target_type(predictions: Predictions, schema: Schema) -> np.ndarray:
    """Return the predicted labels or numbers, in the type that the target had in training."""
    if not schema.classes:
        numbers = predictions.values[:, 0]
        return to_durations(numbers) if schema.label_type == "duration" else numbers
    types: dict[str, Callable[[str], object]] = {
        "text": str,
        "integer": int,
        "float": float,
        "boolean": lambda label: label.lower() == "true",
    }
    return np.array([types[schema.label_type](label) for label in schema.classes])[predictions.labels]


def has_json_safe_labels(schema: Schema) -> bool:
    """Return False for integer labels that a JSON parser with float64 numbers, such as JavaScript's, would merge."""
    return schema.label_type != "integer" or all(abs(int(label)) < 2**53 for label in schema.classes)


def build_prediction_table(
    predictions: Predictions,
    schema: Schema,
    ids: pl.Series | None,
    proba: bool,
    typed: bool = False,
    extra_columns: Sequence[pl.Series] = (),
) -> pl.DataFrame:
    """`typed` gives labels their original type instead of text. `extra_columns` come last."""
    if typed and schema.classes:
        columns = [pl.Series(schema.target, to_target_type(predictions, schema))]
    else:
        values = predictions.labels if schema.classes else predictions.values[:, 0]
        columns = [decode_values(values, schema.classes, schema.target)]
    if proba:
        columns += [
            pl.Series(f"proba_{label}", predictions.values[:, code]) for code, label in enumerate(schema.classes)
        ]
    return build_table([*columns, *extra_columns], ids)


def build_submission_table(
    predictions: Predictions, schema: Schema, ids: pl.Series | None, needs: str, positive: int, typed: bool = False
) -> pl.DataFrame:
    """Return labels, or probabilities if the metric `needs` them, in the layout that competitions use."""
    if needs in ("labels", "numbers") or not schema.classes:
        return build_prediction_table(predictions, schema, ids, proba=False, typed=typed)
    names = {positive: schema.target} if len(schema.classes) == 2 else dict(enumerate(schema.classes))
    return build_table([pl.Series(name, predictions.values[:, code]) for code, name in names.items()], ids)


def build_table(columns: list[pl.Series], ids: pl.Series | None) -> pl.DataFrame:
    columns = columns if ids is None else [ids, *columns]
    if duplicates := [name for name, count in Counter(column.name for column in columns).items() if count > 1]:
        raise InputError(f"Two columns of the predictions would be named {duplicates[0]!r}. Rename one in the data.")
    return pl.DataFrame(columns)


def get_export_column_names(schema: Schema) -> tuple[str, str]:
    """Return the id and target column names of prediction files, which also have `fold` and `repeat` columns."""
    id_name, reserved_names = schema.reading["id"] or "row", {"fold", "repeat"}
    id_name = "row_id" if normalize_name(id_name) in reserved_names else id_name
    reserved_names.add(normalize_name(id_name))
    return id_name, "prediction" if normalize_name(schema.target) in reserved_names else schema.target


def build_stored_columns(name: str, predictions: Predictions, classes: list[str]) -> list[pl.Series]:
    columns = [
        decode_values(predictions.labels if classes else predictions.values[:, 0], classes, f"prediction:{name}")
    ]
    by_class = np.ascontiguousarray(predictions.values.T)
    return columns + [pl.Series(f"proba:{name}:{label}", by_class[code]) for code, label in enumerate(classes)]


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Raise a failed Parquet write as an OSError. polars gives its errno only in the text of the message."""
    try:
        yield
    except (OSError, pl.exceptions.PolarsError) as error:
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from None
        raise OSError(*error.args) from None


def read_stored_table(path: Path) -> pl.DataFrame:
    try:
        with path.open("rb") as file:
            return pl.read_parquet(file)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"The run is damaged: cannot read {path} ({error}).") from None


def extract_predictions(frame: pl.DataFrame, name: str, classes: list[str]) -> Predictions:
    if f"prediction:{name}" not in frame.columns:
        raise InputError(f"{name} is leaky, so it has no out-of-fold predictions.")
    predicted = frame[f"prediction:{name}"]
    if not classes:
        return Predictions(predicted.to_numpy()[:, None], "numbers")
    values = np.column_stack([frame[f"proba:{name}:{label}"].to_numpy() for label in classes])
    return Predictions(values, "probabilities", _encode_labels(predicted, classes))


def extract_targets(frame: pl.DataFrame, classes: list[str]) -> np.ndarray:
    return _encode_labels(frame["target"], classes) if classes else frame["target"].to_numpy()


def _encode_labels(labels: pl.Series, classes: list[str]) -> np.ndarray:
    return labels.replace_strict(classes, range(len(classes)), default=-1, return_dtype=pl.Int64).to_numpy()


def build_export_tables(run_directory: Path, report: Report) -> dict[str, pl.DataFrame]:
    """Return a run's folds and predictions by file name, in the format that the keys `oof` and `test` read."""
    schema = Schema.from_run(run_directory, report)
    id_name, target = get_export_column_names(schema)
    schema = replace(schema, target=target)
    frames = {"oof": read_stored_table(run_directory / OUT_OF_FOLD_FILE)}
    if (run_directory / TEST_PREDICTIONS_FILE).exists():
        frames["test"] = read_stored_table(run_directory / TEST_PREDICTIONS_FILE)
    ids = {part: frame["id"].alias(id_name) for part, frame in frames.items()}
    fold_columns = (
        frames["oof"].select("repeat", "fold") if frames["oof"]["repeat"].max() else frames["oof"].select("fold")
    )
    tables = {"folds.csv": pl.DataFrame([ids["oof"], *fold_columns])}
    if "test" in frames:
        tables["test_rows.csv"] = ids["test"].to_frame()
    for result in (result for result in report["results"] if not result["leaky"]):
        for part, frame in frames.items():
            table = build_prediction_table(
                extract_predictions(frame, result["name"], schema.classes), schema, ids[part], proba=True
            )
            tables[f"{Path(result['file']).stem}_{part}.csv"] = table.hstack(fold_columns) if part == "oof" else table
    return tables
