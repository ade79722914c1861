"""Migrate the JSON of older runs to the current format, in memory. The run directory is never changed."""

from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]

_NEXT_STEPS = {  # stackrun 0.1.0 and 0.2.0 stored `next_step` only for a tie
    "better": "add other kinds of model, because combining models helps here",
    "worse": "drop the weakest models, or try a strategy that learns weights",
}


def migrate_schema(schema: Json, run_format: int) -> Json:
    """Add the fields that express the fixed parsing rules of format 1, which its models were trained with."""
    if run_format > 1:
        return schema
    classes = schema["classes"]
    are_integers = all(label.removeprefix("-").isdecimal() and str(int(label)) == label for label in classes)
    label_type = "float" if not classes else "integer" if are_integers else "text"
    return schema | {"columns": list(map(_migrate_column, schema["columns"])), "label_type": label_type}


def _migrate_column(column: Json) -> Json:
    if column["role"] == "number":  # every numeric column accepted booleans as 1 and 0
        return column | {"is_flag": True}
    if column["role"] == "date":  # a spreadsheet's times of day were parsed as dates on one fixed day
        day = "1899-12-31" if column["parts"] == ["days", "hour"] else None
        return column | {"utc": True, "century_start": 1969, "day_of_times": day}
    return column


def migrate_report(report: Json) -> None:
    """Add the keys of `records.Report` that an older run lacks, in place."""
    results = {result["name"]: result for result in report["results"]}
    verdict = report["verdict"]
    # Format 1 named the result to ship only in its verdict, and only for a tie.
    recommended = (verdict or {}).get("cheapest", report["best"])
    threshold = results[report["best"]].get("threshold")
    _set_defaults(report, recommended=recommended, threshold=threshold, metric_needs=None, drivers=None, embeddings={})
    _set_defaults(report, fitted_format=report["format"])
    for result in results.values():
        _set_defaults(result, level=_infer_level(result, results, report), footprint=None, onnx_obstacle=None)
    for column in report["data"]["columns"]:
        _set_defaults(column, made_by=None, digest=None)
    migrate_fingerprint(report["fingerprint"], results[report["best"]]["cv"])
    if verdict:
        winner = verdict["strategy" if (verdict["difference"] or 0) > 0 else "baseline"]
        choice = {"best": winner, "recommended": verdict.get("cheapest", winner), "is_steady": False}
        _set_defaults(verdict, choice=choice, relative_gain=None, next_step=_NEXT_STEPS.get(verdict["outcome"]))


def migrate_fingerprint(fingerprint: Json, metric_names: Iterable[str]) -> None:
    """Add the keys that format 1 lacks, in place. It computed every metric on the pooled folds."""
    _set_defaults(fingerprint, files=None, metrics=dict.fromkeys(metric_names, "pooled"))


def _infer_level(result: Json, results: dict[str, Json], report: Json) -> int:
    """Return the stacking level of `result`, from the config if the run did not record it."""
    if "level" in result or not result.get("members"):
        return result.get("level", 0)
    strategies = {spec.get("name", spec["strategy"]): spec["strategy"] for spec in report["config"]["strategies"]}
    adds_level = strategies[result["name"]] not in ("hard_voting", "soft_voting", "naive_stacking")
    return adds_level + max(_infer_level(results[name], results, report) for name in result["members"])


def _set_defaults(record: Json, **defaults: object) -> None:
    for key, value in defaults.items():
        record.setdefault(key, value)
