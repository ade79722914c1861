"""Summarize an outcome as the data of report.json, from which every view of a run is rendered."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.threads import map_in_threads
from stackrun.core.thresholds import to_threshold
from stackrun.ensembling.cross_fitting import Result
from stackrun.errors import Notice
from stackrun.evaluation.diagnostics import compute_diversity, compute_error_details, get_member_weights
from stackrun.evaluation.intervals import IntervalEstimator
from stackrun.evaluation.outcome import Outcome
from stackrun.evaluation.recommendation import choose_recommendation, compute_total_footprint, find_onnx_obstacle
from stackrun.evaluation.verdict import Comparison, compute_inference_cost
from stackrun.metrics.base import Metric
from stackrun.metrics.selection import list_reported_metrics
from stackrun.report.wording import build_choice, describe_verdict, format_interval, format_metric_name, format_number
from stackrun.runs.records import (
    ErrorDetails,
    MetricIntervals,
    MetricScores,
    ResultRecord,
    ScorePart,
    Summary,
    Verdict,
    get_interval,
    get_score,
)
from stackrun.search.plan import Plan


def summarize_outcome(outcome: Outcome, comparison: Comparison, made_by: Mapping[str, str]) -> Summary:
    """Return the summary, and add the warnings about scores to `outcome.warnings`.

    `made_by` maps a column to the feature function that made it.
    """
    plan, scheduler, best = outcome.plan, outcome.scheduler, comparison.best
    dataset, metric = plan.dataset, plan.metric
    metrics = list_reported_metrics(plan.config, plan.metric, plan.targets)
    test = IntervalEstimator.from_test_rows(dataset.test_targets) if dataset.test_targets else None
    recommended = choose_recommendation(comparison, made_by)
    order = sorted(outcome.results.values(), key=lambda result: _compute_sort_key(result, comparison))
    diversity = compute_diversity(outcome)
    assert best.out_of_fold is not None
    details: dict[ScorePart, ErrorDetails] = {
        "cv": compute_error_details(
            comparison.interval_estimator.targets, best.out_of_fold[plan.folds.scored_positions]
        )
    }
    if test and best.new_predictions is not None and dataset.labeled_test_rows is not None:
        details["test"] = compute_error_details(test.targets, best.new_predictions[dataset.labeled_test_rows])
    if not comparison.has_signal:
        outcome.warnings.append(
            Notice("no_signal", f"No result is clearly better than a constant prediction, by {metric.name}.")
        )
    records = map_in_threads(
        lambda result: _summarize_result(result, comparison, test, metrics), order, outcome.cross_fitter.cores
    )
    for record, result in zip(records, order, strict=True):
        record["onnx_obstacle"] = find_onnx_obstacle(result, outcome, made_by)
    by_name = {record["name"]: record for record in records}
    outcome.warnings += _check_test_score(by_name[best.name], plan)
    verdict: Verdict | None = None
    if finding := comparison.build_verdict(diversity["mean_correlation"] if diversity else None):
        choice = build_choice(by_name[best.name], by_name[recommended.name], best is comparison.forecast_blend)
        if order[0] is not best and not plan.folds.is_forward and order[0].kind == "model":
            choice["outscored_by"] = order[0].name
        verdict = {**finding, "choice": choice, "sentence": ""}
        verdict["sentence"] = " ".join(describe_verdict(verdict, metric.name))
    return to_json_value(
        Summary(
            {
                "status": "incomplete" if scheduler.failures else "complete",
                "task": plan.targets.kind,
                "metric": metric.name,
                "metric_needs": metric.needs,
                "greater_is_better": metric.greater_is_better,
                "evaluation": plan.config.evaluation,
                "best": best.name,
                "recommended": recommended.name,
                "threshold": _get_threshold(best, plan),
                "expected_score": comparison.estimate_expected_score(),
                "fits": {"computed": scheduler.computed, "cached": scheduler.cached},
                "results": records,
                "verdict": verdict,
                "diversity": diversity,
                "details": details,
                "failures": scheduler.failures,
                "skipped": scheduler.skipped,
                "warnings": list(map(str, outcome.warnings)),
            }
        )
    )


def _get_threshold(result: Result, plan: Plan) -> float | None:
    """Return None if no probability threshold gives the labels, as for an SVM, which decides by its margin."""
    if plan.targets.kind != "binary" or result.out_of_fold is None or result.ensemble.decision_costs is not None:
        return None
    if result.ensemble.class_factors is not None:
        return to_threshold(result.ensemble.class_factors, plan.targets.positive)
    return 0.5 if np.array_equal(result.out_of_fold.labels, result.out_of_fold.values.argmax(axis=1)) else None


def _compute_sort_key(result: Result, comparison: Comparison) -> tuple[bool, float]:
    """Sort ranked results first, by descending score. A slimmed blend never precedes the best result."""
    ceiling = comparison.get_sort_key(comparison.best) if result.is_slimmed else np.inf
    return bool(result.unranked_reason), -min(comparison.get_sort_key(result), ceiling)


def _check_test_score(record: ResultRecord, plan: Plan) -> list[Notice]:
    """Warn if the test score is clearly worse than the whole cross-validated interval."""
    name, sign = plan.metric.name, plan.metric.sign
    cv_interval, test_interval = get_interval(record, "cv", name), get_interval(record, "test", name)
    test_score = get_score(record, "test", name)
    if cv_interval is None or test_interval is None or test_score is None:
        return []
    worst_cv_bound = min(sign * bound for bound in cv_interval)
    # One future period has few independent spans, so its own interval can be too wide to show anything.
    is_far = plan.folds.is_forward and sign * test_score < worst_cv_bound - np.ptp(cv_interval) / 2
    if not (is_far or max(sign * bound for bound in test_interval) < worst_cv_bound):
        return []
    cause = "period differs from the past" if plan.folds.is_forward else "rows differ from the training rows"
    text = (
        f"{record['name']} has a test {format_metric_name(name)} of {format_number(test_score)}, far worse than the "
        f"cross-validated {format_interval(cv_interval)}. The test {cause}, so expect the test score on new data."
    )
    return [Notice("low_test_score", text)]


def _summarize_result(
    result: Result, comparison: Comparison, test_estimator: IntervalEstimator | None, metrics: list[Metric]
) -> ResultRecord:
    outcome = comparison.outcome
    plan, folds, out_of_fold = outcome.plan, outcome.plan.folds, result.out_of_fold
    cv = cv_interval = test = test_interval = None
    if out_of_fold is not None:
        scored = out_of_fold[folds.scored_positions]
        cv, cv_interval = compute_scores_with_intervals(comparison.interval_estimator, scored, metrics)
    if test_estimator and result.new_predictions is not None and plan.dataset.labeled_test_rows is not None:
        scored = result.new_predictions[plan.dataset.labeled_test_rows]
        test, test_interval = compute_scores_with_intervals(test_estimator, scored, metrics)
    cost = compute_inference_cost(outcome, result.name)
    size = compute_total_footprint(result, outcome.cross_fitter)
    record: ResultRecord = {
        "name": result.name,
        "kind": result.kind,
        "level": result.level,
        "cv": cv,
        "cv_interval": cv_interval,
        "test": test,
        "test_interval": test_interval,
        "ranked": not (result.unranked_reason or result.is_slimmed or result.kind == "baseline"),
        "leaky": result.is_leaky,
        "note": result.unranked_reason,
        "fit_seconds": sum(outcome.results[name].seconds for name in _collect_dependencies(result, outcome)),
        "fits": cost.fits,
        "bytes": cost.bytes,
        "predict_ms": cost.predict_ms,
        "footprint": {"bytes": round(size.bytes), "nanoseconds": round(size.nanoseconds)} if size.is_known else None,
        "onnx_obstacle": None,  # set by the caller, outside the thread pool
    }
    if out_of_fold is not None:
        targets, scored_folds = outcome.cross_fitter.targets, folds.positions[int(folds.is_forward) :]
        record["fold_scores"] = [plan.metric(targets[positions], out_of_fold[positions]) for positions in scored_folds]
        record["difference"] = comparison.compute_difference(result.name).value
        record["difference_interval"] = comparison.compute_interval(result.name)
    member = outcome.cross_fitter.members.get(result.name)
    for model in plan.candidates:
        if member and model.spec.tune and model.name == member.candidate.family:
            record["tuned_from"] = model.name
            record["tuned"] = {key: member.candidate.spec.params[key] for key in model.spec.tune}
    if result.members:
        record["members"] = result.members
        record["weights"] = get_member_weights(result)
    if (factors := result.ensemble.class_factors) is not None and len(factors) == 2:
        record["threshold"] = to_threshold(factors, plan.targets.positive)
    return record


def _collect_dependencies(result: Result, outcome: Outcome) -> dict[str, None]:
    """Return the names of `result` and of its transitive members, as an ordered set."""
    names = {result.name: None}
    pending = list(result.members)
    while pending:
        if (name := pending.pop()) not in names:
            names[name] = None
            pending += outcome.results[name].members
    return names


def compute_scores_with_intervals(
    estimator: IntervalEstimator, predictions: Predictions, metrics: list[Metric]
) -> tuple[MetricScores, MetricIntervals]:
    predictions = Predictions(predictions.values, predictions.kind, predictions.labels)  # compute the labels once
    scores: MetricScores = {}
    intervals: MetricIntervals = {}
    for metric in metrics:
        estimate = estimator.estimate(metric, predictions)
        bounds = estimator.compute_interval(metric, estimate)
        scores[metric.name] = estimate.value
        intervals[metric.name] = None if np.isnan([estimate.value, *bounds]).any() else bounds
    return scores, intervals


def to_json_value[T](value: T) -> T:
    """Convert `value` recursively to JSON types. NaN and infinity become None."""
    converted: Any = value.item() if isinstance(value, np.generic) else value
    if isinstance(converted, dict):
        converted = {key: to_json_value(item) for key, item in converted.items()}
    elif isinstance(converted, list | tuple):
        converted = [to_json_value(item) for item in converted]
    elif isinstance(converted, float) and not math.isfinite(converted):
        converted = None
    return converted
