"""model.json, which describes an ONNX file and how to prepare its inputs."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stackrun import __version__, runs
from stackrun.core.thresholds import to_threshold
from stackrun.deployment.parity import ParityResult, iter_models_by_result
from stackrun.deployment.shipping.cell_formats import infer_formats, list_missing_spellings
from stackrun.deployment.shipping.shipper import Shipment, Shipper
from stackrun.errors import InputError, Notice
from stackrun.evaluation.training_data import load_stored_config
from stackrun.inference.predictor import Predictor
from stackrun.learners.registry import get_adapter
from stackrun.model.fit import Model
from stackrun.model.form import Form
from stackrun.schema.definition import Column
from stackrun.schema.quantities import UNIT_NAMES
from stackrun.schema.table import Table

_TYPES_BY_ROLE = {"number": "double", "date": "double", "category": "string", "text": "string"}
MINIMUM_ONNXRUNTIME = "1.23"


def build_card(shipper: Shipper, shipment: Shipment, parity: ParityResult, data: Path | Table | None) -> dict[str, Any]:
    """`data` has sample rows that show the cell formats. The default is the training file."""
    report, file = shipper.report, shipment.file
    columns = {column.name: column for column in shipper.schema.feature_columns}
    best, classes = shipper.results[report["best"]], shipper.schema.classes
    reading, table = shipper.schema.reading, _read_sample_table(shipper, data)
    class_factors = getattr(file.graph.nodes[file.graph.name], "class_factors", None) if len(classes) == 2 else None
    members = shipper.map_members(file.graph)
    return {
        "result": shipment.result,
        "members": shipper.list_members(file.graph),
        "refitted": list(shipment.refitted),
        "target": shipper.schema.target,
        "classes": classes,
        "positive": classes[report["data"]["positive"]] if len(classes) == 2 else None,
        "threshold": None if class_factors is None else to_threshold(class_factors, report["data"]["positive"]),
        "inputs": [_describe_input(shipper, columns[name], table) for name in file.input_names],
        "file": {
            "encoding": reading.get("encoding") or "utf-8",
            "separator": shipper.schema.separator or ",",
            "header": reading.get("header") or None,
            "missing": list_missing_spellings(shipper.schema),
        },
        "takes_blanks": parity.allows_nan,
        "metric": report["metric"],
        "cv": shipment.cv,
        "test": shipment.test,
        "best": {"name": best["name"], "cv": best["cv"], "test": best["test"]},
        "training_rows_in": sorted(
            {
                members.get(name, name)
                for name, model in iter_models_by_result(file.graph)
                if _contains_training_rows(model)
            }
        ),
        "bytes": len(file.content),
        "ms_per_row": float(f"{file.measure_latency_ms(shipper.samples[0].inputs):.3g}"),
        "checked": {"rows": parity.row_counts, "largest_difference": parity.largest_difference},
        "run": shipper.run_directory.resolve().name,
        "minimum_onnxruntime": MINIMUM_ONNXRUNTIME,
        "stackrun": __version__,
    }


def _contains_training_rows(model: Model) -> bool:
    """Return whether the estimator, a preprocessing step or anything that they wrap stores training rows."""
    parts = [model.estimator, *model.encoder.steps]
    parts += [inner for part in parts if hasattr(part, "get_params") for inner in part.get_params().values()]
    return any(
        part.stores_training_rows if isinstance(part, Form) else get_adapter(part).stores_training_rows(part)
        for part in parts
    )


def _read_sample_table(shipper: Shipper, data: Path | Table | None) -> Table | None:
    """Return the first chunk of `data` or of the unchanged training file, or None if there is neither."""
    with suppress(InputError):
        if data is None and not isinstance(shipper.dataset, InputError):
            path = load_stored_config(shipper.run_directory).dataset.path
            data = Path(path) if path else None
        if not isinstance(data, Path):
            return data
        return next(
            Predictor(shipper.run_directory, runs.get_baseline_result(shipper.report)["name"]).iter_chunks(data), None
        )
    return None


def _describe_input(shipper: Shipper, column: Column, table: Table | None) -> dict[str, Any]:
    unit = "a fraction, so 12% is 0.12" if column.largest_percent else UNIT_NAMES.get(column.unit, column.unit)
    if column.role == "date":
        unit = f"seconds since 1970, {'in UTC' if column.utc else 'by the clock as written'}"
    extras = {"unit": unit, "levels": [level for level in column.levels if level]}
    description: dict[str, Any] = {"name": column.name, "role": column.role, "type": _TYPES_BY_ROLE[column.role]}
    description |= {key: value for key, value in extras.items() if value}
    description["example"] = _compute_typical_value(column, shipper.samples[0].inputs[column.name])
    if column.role not in ("number", "date"):
        return description
    format_keys, unsupported_cell = infer_formats(column, shipper.schema, table)
    if unsupported_cell is not None:
        text = (
            f"example.py refuses cells such as {unsupported_cell!r:.60} in {column.name!r}, because no format in the "
            "card can describe them. Convert that column to the card's unit yourself, or use `stackrun serve`."
        )
        shipper.notices.append(Notice("unsupported_format", text))
    return description | format_keys


def _compute_typical_value(column: Column, cells: np.ndarray) -> float | str:
    """Return the rounded median or the mode, so that the example row reveals no training row."""
    if column.role == "text":
        return "a short text"
    if column.role == "category":
        levels, counts = np.unique(cells, return_counts=True)
        return levels[counts.argmax()]
    median = float(np.median(values)) if len(values := cells[~np.isnan(cells)]) else 0.0
    return median // 86400 * 86400 if column.role == "date" else float(f"{median:.3g}")
