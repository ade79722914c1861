"""Write a run's reports and predictions. docs/runs.md describes its format."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from stackrun import runs
from stackrun.config.document import to_yaml
from stackrun.config.loading import dump_config
from stackrun.config.specs import AUTO, Config, StrategySpec
from stackrun.conformal.difficulty import DIFFICULTY_COLUMN as DIFFICULTY
from stackrun.conformal.difficulty import assign_cross_fitting_parts, fit_difficulty
from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.ensembling.cross_fitting import Result
from stackrun.evaluation.outcome import Outcome
from stackrun.evaluation.verdict import Comparison
from stackrun.inference import prediction_tables as tables
from stackrun.io.dataset import DataSource
from stackrun.learners.candidates import get_model_name
from stackrun.monitoring.profiling import compute_profile
from stackrun.monitoring.row_digests import ROW_DIGESTS_FILE, build_digest_table
from stackrun.report.text import format_text_report
from stackrun.runs.records import Baseline, ConfigDump, DataRecord
from stackrun.workflow.fingerprints import compute_column_digests
from stackrun.workflow.submission import build_submission


def resolve_config(outcome: Outcome) -> ConfigDump:
    """Return the config that reproduces this run: defaults resolved, and no search or time limit."""
    plan, members = outcome.plan, outcome.cross_fitter.members
    config: Config = plan.config
    models = []
    for spec in config.base_models:
        name = get_model_name(spec)
        fitted_specs = [member.candidate.spec for member in members.values() if member.candidate.family == name]
        models += fitted_specs or ([] if name in outcome.scheduler.skipped or spec.model == AUTO else [spec])
    completed = {strategy.name: strategy for strategy in outcome.strategies}
    strategies = [
        completed.get(strategy.name, strategy).spec
        for strategy in plan.strategies
        if strategy.name not in outcome.scheduler.skipped
    ]
    model_names = [get_model_name(spec) for spec in models]
    meta = config.meta_model or next((spec.meta_model for spec in strategies if spec.meta_model), None)

    def omit_shared_keys(spec: StrategySpec) -> StrategySpec:
        """Clear the keys that equal the top-level ones, so that `--set` on those still applies."""
        has_shared_meta = meta and spec.meta_model and spec.meta_model.model_dump() == meta.model_dump()
        shared: dict[str, Any] = {"models": []} if spec.models == model_names else {}
        return spec.model_copy(update=shared | ({"meta_model": None} if has_shared_meta else {}))

    dataset_update = {"task": "classification" if plan.targets.classes else "regression"}
    # Without the key, the data of a stored run is read with its last class as positive.
    if plan.targets.kind == "binary" and plan.targets.positive == 0:
        dataset_update["positive"] = plan.targets.classes[0]
    update = {
        "meta_model": meta,
        "dataset": config.dataset.model_copy(update=dataset_update),
        "metric": plan.metric.name,
        "base_models": models,
        "strategies": [omit_shared_keys(spec) for spec in strategies],
        "time_limit": None,
    }
    return dump_config(config.model_copy(update=update))


def describe_data(outcome: Outcome, source: DataSource) -> DataRecord:
    plan, dataset, spec = outcome.plan, source.dataset, outcome.plan.config.dataset
    digests = compute_column_digests(dataset)
    return {
        "source": spec.builtin or spec.path or "a data frame",
        "target": source.schema.target,
        "classes": source.schema.classes,
        "positive": plan.targets.positive,
        "training_rows": len(plan.targets),
        "test_rows": len(dataset.test_rows or ()),
        "blank_targets": source.missing_target_count,
        "folds": len(plan.folds.splits),
        "columns": [
            {
                "name": column.name,
                "role": column.role,
                "reason": column.reason or None,
                "made_by": column.made_by or None,
                "digest": digests.get(column.name),
            }
            for column in source.schema.columns
        ],
    }


def save_predictions(directory: Path, outcome: Outcome, source: DataSource, best: Result) -> list[Path]:
    folds, dataset, classes = outcome.plan.folds, source.dataset, source.schema.classes
    targets = outcome.cross_fitter.targets
    columns = [
        source.train_ids.gather(folds.rows).alias("id"),
        pl.Series("repeat", folds.split_indices // folds.count),
        pl.Series("fold", folds.split_indices % folds.count),
        pl.Series("scored", folds.split_indices >= folds.is_forward),
        pl.Series("weight", targets.row_weights),
        tables.decode_values(targets.values, classes, "target"),
        *_list_split_columns(targets),
    ]
    difficulty = None
    if not classes and best.out_of_fold:
        predicted, parts = best.out_of_fold.values[:, 0], assign_cross_fitting_parts(folds.split_indices, folds.repeats)
        difficulty, factors = fit_difficulty(dataset.task, folds.rows, predicted, parts, outcome.plan.config.seed)
        difficulty.save(directory)
        columns.append(pl.Series(DIFFICULTY, factors, pl.Float32))
    predictions = {name: result.out_of_fold for name, result in outcome.results.items()}
    paths = [_write_parquet(directory / tables.OUT_OF_FOLD_FILE, columns, predictions, classes)]
    if source.test_ids is None or best.new_predictions is None:
        return paths
    target = np.full(len(source.test_ids), -1 if classes else np.nan)
    if dataset.test_targets:
        target[dataset.labeled_test_rows] = dataset.test_targets.values
    columns = [source.test_ids.alias("id"), tables.decode_values(target, classes, "target")]
    if dataset.test_targets:
        indices = pl.repeat(None, len(target), dtype=pl.Int64, eager=True)
        indices.scatter(pl.Series(dataset.labeled_test_rows), np.arange(len(dataset.test_targets)))
        labeled_columns = [
            pl.Series("weight", dataset.test_targets.row_weights),
            *_list_split_columns(dataset.test_targets),
        ]
        columns += [column.gather(indices) for column in labeled_columns]
        if difficulty and dataset.test_rows:
            columns.append(pl.Series(DIFFICULTY, difficulty.predict(dataset.test_rows), pl.Float32))
    predictions = {name: result.new_predictions for name, result in outcome.results.items()}
    paths.append(_write_parquet(directory / tables.TEST_PREDICTIONS_FILE, columns, predictions, classes))
    if dataset.test_targets is None:
        build_submission(outcome, source, best).write_csv(directory / "submission.csv")
    return paths


def _list_split_columns(targets: Targets) -> list[pl.Series]:
    values_by_name = {"group": targets.groups, "time": targets.times}
    return [pl.Series(name, values) for name, values in values_by_name.items() if values is not None]


def save_profile(directory: Path, report: runs.Report, source: DataSource) -> Path:
    """Write the column profile and the row digests that monitoring uses. Return the path of the digests."""
    compute_profile(source.dataset.task, source.schema, source.dataset.source_row_indices).save(directory)
    rows = build_digest_table(source, with_test=any(result["leaky"] for result in report["results"]))
    return _write_parquet(directory / ROW_DIGESTS_FILE, rows.get_columns(), {}, [])


def _write_parquet(
    path: Path, columns: list[pl.Series], results: dict[str, Predictions | None], classes: list[str]
) -> Path:
    for name, predictions in results.items():
        if predictions:
            columns += tables.build_stored_columns(name, predictions, classes)
    with path.open("wb") as file, tables.translate_disk_errors():
        pl.DataFrame(columns).write_parquet(file, compression="lz4", statistics=False)
    return path


def save_text_files(directory: Path, report: runs.Report, source: DataSource, comparison: Comparison) -> None:
    score, estimator = comparison.signed_scores[comparison.best.name], comparison.interval_estimator
    baseline: Baseline = {
        "format": report["format"],
        "name": report["name"],
        "status": report["status"],
        "metric": report["metric"],
        "evaluation": report["evaluation"],
        "best": report["best"],
        "fingerprint": report["fingerprint"],
        "merit": float(np.nan_to_num(score.value)),
        "multiplier": float(np.nan_to_num(estimator.compute_multiplier(score, estimator.overlap))),
        "blocks": [float(f"{block:.6g}") for block in score.blocks],
    }
    runs.write_text(directory / "config.yaml", to_yaml(report["config"]))
    runs.write_text(directory / "report.txt", format_text_report(report))
    runs.write_json(directory / "schema.json", source.schema.to_json())
    runs.write_json(directory / "baseline.json", baseline)
    runs.write_json(directory / "report.json", report)
