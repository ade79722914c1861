"""Load external base models: a result of another run, or prediction files matched by id."""

from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.config.specs import ModelSpec
from stackrun.core.footprint import UNKNOWN_FOOTPRINT, Footprint
from stackrun.ensembling.cross_fitting import ExternalModel
from stackrun.ensembling.strategies.nnls import compute_weighted_errors
from stackrun.errors import InputError, Notice, format_count, format_list
from stackrun.evaluation.outcome import Outcome
from stackrun.inference import prediction_tables as tables
from stackrun.inference.prediction_files import PredictionFile, match_ids
from stackrun.io.dataset import DataSource
from stackrun.learners.candidates import get_model_name
from stackrun.model.ensemble import Ensemble
from stackrun.schema.cells import FactorizedColumn
from stackrun.search.plan import Plan

_LEAK_ERROR_RATIO = 0.25  # to the error of the best model that this run fitted
_LEAK_BASELINE_RATIO = 0.02  # to the baseline's error, if this run fitted no model


def load_external_model(spec: ModelSpec, plan: Plan, source: DataSource) -> ExternalModel:
    try:
        return (_load_from_run if spec.run else _load_from_files)(spec, plan, source)
    except InputError as error:
        raise spec.make_error(str(error)) from None


def _load_from_run(spec: ModelSpec, plan: Plan, source: DataSource) -> ExternalModel:
    directory = Path(str(spec.run))
    report, classes = runs.read_report(directory), source.schema.classes
    result = runs.get_result(report, spec.result)
    if report["data"]["classes"] != classes:
        raise InputError(
            f"that run has the classes {format_list(report['data']['classes'])}, not {format_list(classes)}."
        )
    stored = _align_positions(
        tables.read_stored_table(directory / tables.OUT_OF_FOLD_FILE), plan, source, str(directory)
    )
    targets = plan.targets.values[plan.folds.rows]
    if not stored["target"].equals(tables.decode_values(targets, classes, "target")):
        raise InputError(f"{directory} has other targets for the same rows.")
    test = None
    if source.test_ids is not None:
        if not (directory / tables.TEST_PREDICTIONS_FILE).exists():
            raise InputError(f"{directory} has no test rows, but this run needs predictions for its test rows.")
        frame = tables.read_stored_table(directory / tables.TEST_PREDICTIONS_FILE)
        frame = frame[match_ids(source.test_ids, frame["id"], str(directory), "test row")]
        test = tables.extract_predictions(frame, result["name"], classes)
    out_of_fold = tables.extract_predictions(stored, result["name"], classes)
    ensemble = Ensemble(get_model_name(spec), external_source=result["name"])
    kind: Literal["model", "strategy"] = "strategy" if result["kind"] == "strategy" else "model"
    footprint = Footprint(**result["footprint"]) if result["footprint"] else UNKNOWN_FOOTPRINT
    return ExternalModel(ensemble, out_of_fold, test, kind, result["level"], result["fit_seconds"], footprint)


def _align_positions(stored: pl.DataFrame, plan: Plan, source: DataSource, origin: str) -> pl.DataFrame:
    """Reorder another run's `stored` rows to this run's fold positions, and drop any further repeats."""
    folds, parts = plan.folds, []
    if (repeat_count := stored["repeat"].n_unique()) < folds.repeats:
        raise InputError(
            f"{origin} has {format_count(repeat_count, 'repeat')} of its folds, and this run has {folds.repeats}."
        )
    for repeat in range(folds.repeats):
        mask, part = folds.split_indices // folds.count == repeat, stored.filter(pl.col("repeat") == repeat)
        parts.append(part[match_ids(source.train_ids.gather(folds.rows[mask]), part["id"], origin, "training row")])
        _check_folds(parts[-1]["fold"].to_numpy(), folds.split_indices[mask], origin)
    return pl.concat(parts)


def _load_from_files(spec: ModelSpec, plan: Plan, source: DataSource) -> ExternalModel:
    if plan.folds.repeats > 1:
        raise InputError("a file gives one prediction for each row, so the folds cannot be repeated.")
    positive = plan.targets.positive
    file = PredictionFile(Path(str(spec.oof)), source.schema, positive)
    ids = source.train_ids.gather(plan.folds.rows)
    if fold := file.table.find_column("fold"):
        _check_folds(
            FactorizedColumn.from_series(file.table.frame[fold]).codes[file.find_row_indices(ids)],
            plan.folds.split_indices,
            file.table.source,
        )
    else:
        plan.dataset.notices.append(
            Notice("unchecked_folds", f"{file.table.source} has no `fold` column, so its folds could not be checked.")
        )
    test = None
    if source.test_ids is not None:
        if not spec.test:
            raise InputError("this run has test rows, so give their predictions too, in `test`.")
        test = PredictionFile(Path(spec.test), source.schema, positive).get_predictions(source.test_ids)
    return ExternalModel(Ensemble(get_model_name(spec), external_source=""), file.get_predictions(ids), test)


def _check_folds(external_folds: np.ndarray, folds: np.ndarray, source: str) -> None:
    """Raise InputError unless both arrays define the same partition, whatever the fold numbers."""
    pairs = np.unique(np.c_[folds, external_folds], axis=0)
    if not len(pairs) == len(np.unique(folds)) == len(np.unique(external_folds)):
        raise InputError(
            f"{source} was made on other folds than this run's. To share a run's folds, use `stackrun export`."
        )


def check_external_models(outcome: Outcome) -> list[Notice]:
    """Warn about prediction files whose error is so low that they are probably not out-of-fold."""
    targets = outcome.cross_fitter.targets

    errors = {
        name: float(np.mean(compute_weighted_errors([result.out_of_fold], targets) ** 2))
        for name, result in outcome.results.items()
        if result.out_of_fold and not result.members
    }
    file_models = [name for name in errors if outcome.results[name].ensemble.external_source == ""]
    trusted_errors = [value for name, value in errors.items() if not name.startswith(tuple(file_models))]
    min_error = min(trusted_errors, default=0) * (
        _LEAK_ERROR_RATIO if len(trusted_errors) > 1 else _LEAK_BASELINE_RATIO
    )
    return [
        Notice(
            "likely_leak",
            f"{name}: its predictions look too good to be out-of-fold. Its error is only "
            f"{errors[name] / min(trusted_errors):.0%} of the next best model's. If it was trained on these rows, "
            "every stack that uses it will score too well.",
        )
        for name in file_models
        if errors[name] < min_error
    ]
