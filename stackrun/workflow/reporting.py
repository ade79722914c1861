"""Render a stored run as an HTML page. Only permutation importance loads a pickle or runs user code."""

from pathlib import Path

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.config.loading import parse_config
from stackrun.config.specs import AUTO
from stackrun.core.machine import count_usable_cores
from stackrun.errors import InputError
from stackrun.inference.prediction_tables import (
    OUT_OF_FOLD_FILE,
    TEST_PREDICTIONS_FILE,
    extract_predictions,
    extract_targets,
    read_stored_table,
)
from stackrun.metrics.cost import build_cost_table
from stackrun.report.page.cases import Cases
from stackrun.report.page.overview import Overview
from stackrun.report.page.plots import OutOfFoldValues
from stackrun.report.page.rendering import render_page
from stackrun.runs.records import Drivers
from stackrun.schema.definition import Schema
from stackrun.schema.quantities import UNIT_NAMES


def render_run_page(directory: Path, report: runs.Report, with_importance: bool, use: str | None) -> str:
    importance = None
    if with_importance:
        from stackrun.evaluation.summary import to_json_value
        from stackrun.explanation.importance import compute_permutation_importance

        importance = to_json_value(compute_permutation_importance(directory, use, count_usable_cores(None)))
    classes, verdict = report["data"]["classes"], report["verdict"]
    stored = read_stored_table(directory / OUT_OF_FOLD_FILE).filter("scored")
    names = [report["best"], verdict["strategy"], verdict["baseline"]] if verdict else [report["best"]]
    values = {name: extract_predictions(stored, name, classes).values for name in dict.fromkeys(names)}
    split_indices = (stored["repeat"] * report["data"]["folds"] + stored["fold"]).to_numpy()
    out_of_fold = OutOfFoldValues(extract_targets(stored, classes), values, split_indices)
    return render_page(_build_overview(directory, report, stored, use), out_of_fold, importance)


def _build_overview(directory: Path, report: runs.Report, out_of_fold: pl.DataFrame, use: str | None) -> Overview:
    result, omitted = runs.get_result(report, use), list[str]()
    folds = None if result["leaky"] else _build_cases(out_of_fold.filter(repeat=0), result["name"], report)
    test, dataset = None, report["config"]["dataset"]
    if result["test"]:
        frame = read_stored_table(directory / TEST_PREDICTIONS_FILE)
        if "weight" not in frame.columns:  # format 1
            frame = frame.with_columns(weight=pl.when(pl.col("target").is_not_null()).then(1.0))
            omitted += ["This run stored no weights of its test rows, so they count equally."] * ("weight" in dataset)
        # A test row of a class that training lacked has a weight, but no target.
        is_labeled = frame["weight"].is_not_null() if report["data"]["classes"] else frame["target"].is_not_nan()
        test = _build_cases(frame.filter(is_labeled), result["name"], report)
    if not (folds or test):
        raise InputError(f"{result['name']} has no predictions of labelled rows to show. Choose another with --use.")
    if dataset.get("time") and any(cases and cases.times is None for cases in (folds, test)):
        omitted.append("This run stored no times for some of its rows, so they are not drawn over time.")
    return Overview(
        report,
        result,
        folds,
        test,
        _read_target_unit(directory, report),
        _build_cost_table(report),
        _load_drivers(directory, report, result["name"], omitted),
        omitted,
    )


def _read_target_unit(directory: Path, report: runs.Report) -> str | None:
    unit = Schema.from_run(directory, report).target_unit
    return UNIT_NAMES.get(unit, unit)


def _build_cost_table(report: runs.Report) -> np.ndarray | None:
    if not (costs := report["config"].get("costs")):
        return None
    config = parse_config({"dataset": {}, "base_models": AUTO, "costs": costs})
    return build_cost_table(config, tuple(report["data"]["classes"]))


def _build_cases(frame: pl.DataFrame, name: str, report: runs.Report) -> Cases:
    classes = report["data"]["classes"]
    baseline = runs.get_baseline_result(report)["name"]
    both = [extract_predictions(frame, result, classes) for result in (name, baseline)]
    predicted, constant = (predictions.labels if classes else predictions.values[:, 0] for predictions in both)
    times = frame["time"].to_numpy() if "time" in frame.columns else None
    return Cases(
        extract_targets(frame, classes), predicted, both[0].values, constant, frame["weight"].to_numpy(), times
    )


def _load_drivers(directory: Path, report: runs.Report, name: str, omitted: list[str]) -> Drivers | None:
    if (stored := report["drivers"]) and stored["result"] == name:
        return stored
    from stackrun.explanation.run_drivers import recompute_drivers  # which takes a second to load

    reason = ""
    try:
        if drivers := recompute_drivers(directory, report, name):
            return drivers
    except InputError as error:
        reason = f" {error}"
    substitute = f", so those of {stored['result']} are shown" if stored else ""
    omitted.append(f"This run did not record the drivers of {name}{substitute}.{reason}")
    return stored
