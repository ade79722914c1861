"""`stackrun score`: a stored run's scores and drift on a new file, and a verdict against another run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stackrun import runs
from stackrun.config.loading import parse_config
from stackrun.config.names import find_label, normalize_name
from stackrun.config.registry.metrics import METRICS
from stackrun.config.specs import AUTO
from stackrun.core.folds import assign_time_blocks
from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.errors import InputError, Notice, format_count, format_list
from stackrun.evaluation.intervals import IntervalEstimator
from stackrun.evaluation.summary import compute_scores_with_intervals, to_json_value
from stackrun.inference.input_checks import MIN_ROW_COUNT
from stackrun.metrics import get_metric_class
from stackrun.metrics.base import Metric
from stackrun.metrics.selection import choose_metric, list_reported_metrics, list_suitable_metrics
from stackrun.monitoring.drift import summarize_drift
from stackrun.monitoring.scored_file import ScoredFile
from stackrun.monitoring.training_overlap import find_training_rows
from stackrun.report.comparison.pairing import compute_difference
from stackrun.report.monitoring import VERDICT_LEVEL
from stackrun.report.wording import format_metric_name
from stackrun.runs.records import ScorePart, Scores
from stackrun.schema.table import Table
from stackrun.user_code.loading import register_stored_scorer

_MIN_TIME_BLOCKS = 5
_SHORT_SERIES_ROWS = 100  # with fewer rows, time blocks are too short to be independent, so there is one block less


@dataclass(frozen=True)
class ScoreRequest:
    run_directory: Path
    data: Path | Table
    use: str | None = None
    against: Path | None = None
    against_use: str | None = None
    metric: str | None = None
    members: Mapping[str, Path] = field(default_factory=dict)
    reading: dict[str, Any] | None = None  # dataset keys for this file


def score_run(request: ScoreRequest, cores: int) -> tuple[dict[str, Any], list[Notice]]:
    """Return the output of `score --json`, which docs/monitoring.md describes, and its warnings."""
    files = _read_files(request, cores)
    primary, notices = files[0], list[Notice]()
    training_masks = [find_training_rows(file) for file in files]
    output: dict[str, Any] = {
        "run": primary.name,
        "result": primary.result["name"],
        "file": primary.table.source,
        "metric": request.metric or primary.report["metric"],
        "rows": len(primary.digests),
        "trained_rows": int(np.any(training_masks, axis=0).sum()),
        **summarize_drift(primary.predictor, primary.session, primary.read_groups()),
        "recommended": None,
    }
    recommended_files = [file.select_recommended() for file in files]
    with register_stored_scorer(request.run_directory, primary.report) as has_stored_scorer:
        output |= _score_result(files, training_masks, request.metric, notices)
        if recommended_files != files and recommended_files[0].result["name"] == primary.report["recommended"]:
            output["recommended"] = _score_result(recommended_files, training_masks, request.metric, notices)
    metric_name = primary.report["metric"]
    if not has_stored_scorer and metric_name not in METRICS and metric_name in (output["scores"] or ()):
        text = (
            f"{primary.name} has no usable copy of {metric_name}. If you have edited it since the fit, its scores are "
            "not comparable with the cross-validated score."
        )
        notices.append(Notice("scorer_imported", text))
    notices[:0] = [notice for file in files for notice in (*file.session.collect_notices(), *file.notices)]
    notices = list({notice.text: notice for notice in notices}.values())
    return to_json_value(output | {"warnings": list(map(str, notices))}), notices


def _read_files(request: ScoreRequest, cores: int) -> list[ScoredFile]:
    """Return the file as the scored run reads it, followed by the run in `request.against`, if any."""
    if request.against_use and not request.against:
        raise InputError("--against-use needs --against RUN.")
    selections = [(request.run_directory, request.use)]
    selections += [(request.against, request.against_use)] if request.against else []
    member_files = [_select_member_files(directory, request.members) for directory, _ in selections]
    # The first run reports the names that neither run has.
    member_files[0] |= {name: path for name, path in request.members.items() if name not in member_files[-1]}
    files = [
        ScoredFile(directory, request.data, use, cores, members, request.reading, not (request.use or use))
        for (directory, use), members in zip(selections, member_files, strict=True)
    ]
    primary, other = files[0], files[-1]
    if normalize_name(primary.schema.target) != normalize_name(other.schema.target):
        raise InputError(
            f"{primary.name} predicts {primary.schema.target!r}, but {other.name} predicts {other.schema.target!r}."
        )
    if bool(primary.schema.classes) != bool(other.schema.classes):
        raise InputError(f"Of {primary.name} and {other.name}, one predicts classes and the other numbers.")
    if not primary.table.line_numbers.equals(other.table.line_numbers):
        raise InputError(f"{primary.name} and {other.name} read different rows of {primary.table.source}.")
    return files


def _select_member_files(run_directory: Path, members: Mapping[str, Path]) -> dict[str, Path]:
    """Return the entries of `members` that name a result of the run or of a run that it includes."""
    report = runs.read_report(run_directory)
    names = {result["name"] for result in report["results"]}
    for relative_path in report["included"].values():
        names |= _select_member_files(run_directory / relative_path, members).keys()
    return {name: path for name, path in members.items() if name in names}


def _score_result(
    files: list[ScoredFile], training_masks: list[np.ndarray], metric_name: str | None, notices: list[Notice]
) -> dict[str, Any]:
    """Return the keys of `score --json` that depend on which result of each run in `files` is scored."""
    return {
        "result": files[0].result["name"],
        "scored_rows": 0,
        **dict.fromkeys(("scores", "intervals", "promise", "outcome", "against")),
        "promised": _get_recorded_scores(files[0]),
        "averages": _compute_averages(files[0]),
        **_compute_scores(files, training_masks, metric_name, notices),
    }


def _get_recorded_scores(file: ScoredFile) -> Scores:
    """Return the result's scores at fit time. The best result's is corrected for selection, as `fit` reported it."""
    result, report, cv = file.result, file.report, file.result["cv"]
    if cv and result["name"] == report["best"]:
        cv = cv | {report["metric"]: report["expected_score"]}
    return Scores(cv=cv, cv_interval=result["cv_interval"], test=result["test"], test_interval=result["test_interval"])


def _compute_averages(file: ScoredFile) -> dict[str, Any]:
    """Return the mean target, or each class's share. They show a change even in a file without labels."""
    classes = file.schema.classes
    codes = [file.report["data"]["positive"]] if len(classes) == 2 else list(range(len(classes) or 1))

    def compute_means(values: np.ndarray) -> list[float]:
        return (values[:, None] == np.arange(len(classes)) if classes else values[:, None]).mean(axis=0)[codes].tolist()

    actual = file.read_target(classes)
    return {
        "target": file.schema.target,
        "classes": [classes[code] for code in codes if classes],
        "predicted": file.predictions.values.mean(axis=0)[codes].tolist(),
        "actual": None if actual is None else compute_means(actual[~np.isnan(actual)]),
        "training": compute_means(file.training_targets.values),
    }


def _compute_scores(
    files: list[ScoredFile], training_masks: list[np.ndarray], metric_name: str | None, notices: list[Notice]
) -> dict[str, Any]:
    primary, classes = files[0], _merge_classes(files, notices)
    if (values := primary.read_target(classes)) is None:
        text = f"{primary.table.source} has no values of {primary.schema.target!r}, so nothing can be scored."
        notices += [Notice("no_labels", text)] * (len(files) > 1)
        return {}
    row_indices, are_rows_new = _select_rows(files, training_masks, ~np.isnan(values), notices)
    training_targets, values = _recode_training_targets(primary, classes), values[row_indices]
    targets = Targets(values.astype(int) if classes else values, training_targets.classes, training_targets.positive)
    targets = primary.add_metadata(targets, row_indices)
    for other in files[1:]:  # either run may know how the rows are correlated
        keys = [key for key in ("group", "time") if key not in primary.metadata_columns]
        targets = other.add_metadata(targets, row_indices, keys)
    _check_targets(primary, targets, row_indices, notices)
    estimator = create_interval_estimator(targets)
    metric, metrics = _choose_metrics(files, training_targets, metric_name, notices)
    if metric and metric.floor is not None and len(invalid_rows := row_indices[targets.values < metric.floor]):
        location = primary.table.format_location(int(invalid_rows[0]), primary.schema.target)
        problem = f"{location}: {METRICS[metric.name].display_name} needs targets of {metric.floor:g} or more."
        if metric_name or len(files) > 1:
            raise InputError(f"{problem} Correct the file, or choose another metric with --metric.")
        notices.append(Notice("no_metric", f"{problem} So it is left out."))
    predictions = [_recode_predictions(file, classes)[row_indices] for file in files]
    scores: list[dict[str, Any]] = [
        dict(zip(("scores", "intervals"), compute_scores_with_intervals(estimator, predicted, metrics), strict=True))
        for predicted in predictions
    ]
    output: dict[str, Any] = scores[0] | {"scored_rows": len(row_indices)}
    if metric and are_rows_new and len(row_indices) >= MIN_ROW_COUNT and classes == primary.schema.classes:
        output["promise"] = _compare_with_recorded(metric, scores[0], _get_recorded_scores(primary))
    if metric and len(files) > 1:
        other = files[1]
        verdict = compute_paired_verdict(estimator, metric, *predictions) if are_rows_new else None
        if are_rows_new and verdict is None:
            text = f"these rows are too few, or too alike, to judge {format_metric_name(metric.name)}."
            notices.append(Notice("no_verdict", f"There is no verdict: {text}"))
        output["outcome"] = verdict and verdict.pop("outcome")
        output["against"] = {"run": other.name, "result": other.result["name"], **scores[1]}
        output["against"] |= verdict or {"difference": None, "interval": None}
        if not metric_name and other.report["metric"] != metric.name:
            text = f"{other.name} was chosen by {other.report['metric']}, but is judged here by {metric.name}."
            notices.append(Notice("other_metric", f"{text} To choose the metric, use --metric."))
    return output


def _select_rows(
    files: list[ScoredFile], training_masks: list[np.ndarray], is_labeled: np.ndarray, notices: list[Notice]
) -> tuple[np.ndarray, bool]:
    """Return the indices of the rows to score, and whether they are new to every run."""
    if unlabeled_count := int(np.sum(~is_labeled)):
        text = f"The scores leave out {format_count(unlabeled_count, 'row')} with a missing target."
        notices.append(Notice("blank_targets", text))
    is_trained = np.any(training_masks, axis=0)
    new_rows = np.flatnonzero(is_labeled & ~is_trained)
    counts = [(file.name, int(np.sum(mask & is_labeled))) for file, mask in zip(files, training_masks, strict=True)]
    if clauses := [f"{name} trained on {format_count(count, 'row')}" for name, count in dict.fromkeys(counts) if count]:
        first_line = files[0].table.format_line(int(np.argmax(is_labeled & is_trained)))
        effect = (
            f"They are left out, and the other {len(new_rows):,} are scored."
            if len(new_rows)
            else "No other row has a label, so the scores are optimistic, and there is no verdict."
        )
        text = f"{' and '.join(clauses)} of this file. The first is {first_line}. {effect}"
        notices.append(Notice("trained_rows", text))
    return (new_rows, True) if len(new_rows) else (np.flatnonzero(is_labeled), False)


def _check_targets(file: ScoredFile, targets: Targets, row_indices: np.ndarray, notices: list[Notice]) -> None:
    """Warn of unknown classes, and of rows from before the end of training."""
    if targets.classes and (unknown_count := int(np.sum(targets.values < 0))):
        if unknown_count == len(targets):
            location = file.table.format_location(int(row_indices[0]), file.schema.target)
            raise InputError(f"{location}: no label is one of {format_list(targets.classes)}.")
        text = f"{format_count(unknown_count, 'row')} of a class that training never had will count as wrong."
        text += " The cost leaves them out." * bool(file.report["config"].get("costs"))
        notices.append(Notice("unseen_classes", text))
    times, training_times = targets.times, file.training_targets.times
    if times is not None and training_times is not None and (early_count := int(np.sum(times < training_times.max()))):
        text = f"The scores include {format_count(early_count, 'row')} from before the end of training"
        notices.append(Notice("test_overlap", f"{text}, so they may be too good."))


def _merge_classes(files: list[ScoredFile], notices: list[Notice]) -> list[str]:
    """Return the classes of either run. A run gives probability 0 to a class that it never saw."""
    classes, other_classes = files[0].schema.classes, files[-1].schema.classes
    only_other = [label for label in other_classes if find_label(label, classes) is None]
    only_primary = [label for label in classes if find_label(label, other_classes) is None]
    for file, unseen in ((files[0], only_other), (files[-1], only_primary)):
        if unseen:
            text = f"{file.name} never saw the class {format_list(map(repr, unseen))}, so it gets every such row wrong."
            notices.append(Notice("other_classes", text))
    return other_classes if only_other and not only_primary else classes + only_other


def _map_class_codes(file: ScoredFile, classes: list[str]) -> np.ndarray:
    return np.array([find_label(label, classes) for label in file.schema.classes])


def _recode_predictions(file: ScoredFile, classes: list[str]) -> Predictions:
    if file.schema.classes == classes:
        return file.predictions
    codes, values = _map_class_codes(file, classes), np.zeros((len(file.predictions), len(classes)))
    values[:, codes] = file.predictions.values
    return Predictions(values, "probabilities", codes[file.predictions.labels])


def _recode_training_targets(file: ScoredFile, classes: list[str]) -> Targets:
    """Return the training targets as codes of `classes`. A user's scorer is validated on them."""
    stored = file.training_targets
    if not classes:
        return Targets(stored.values, weights=stored.weights)
    codes = _map_class_codes(file, classes)
    is_ordered = any(get_metric_class(name).is_ordinal for name in file.result["cv"] or file.result["test"] or ())
    positive = int(codes[stored.positive])
    return Targets(codes[stored.values], tuple(classes), positive, stored.weights, is_ordered=is_ordered)


def _choose_metrics(
    files: list[ScoredFile], targets: Targets, requested_name: str | None, notices: list[Notice]
) -> tuple[Metric | None, list[Metric]]:
    """Return the metric of the verdict, or None if it cannot be loaded, and all the metrics to report."""
    primary = files[0]
    name = requested_name or primary.report["metric"]
    # A cost table has no entry for a class that its run never saw.
    costs = next(
        (file.report["config"].get("costs") for file in files if tuple(file.schema.classes) == targets.classes), None
    )
    if "costs" in get_metric_class(name).config_keys and not costs:
        has_table = any(file.report["config"].get("costs") for file in files)
        problem = "No table of costs covers all the classes" if has_table else f"{primary.name} has no table of costs"
        raise InputError(f"{problem}, so name another metric with --metric.")
    config = parse_config({"dataset": {}, "base_models": AUTO, "metric": name, "costs": costs})
    try:
        metric = choose_metric(config, targets)
    except InputError as error:
        problem = str(error).removeprefix("config: metric: ").replace("beside the config", "in the working directory")
        if requested_name:
            raise InputError(f"--metric: {problem}") from None
        if len(files) > 1:
            raise InputError(f"{name}: {problem} To judge by another metric, use --metric.") from None
        notices.append(Notice("no_metric", f"The metric of {primary.name} is left out: {problem}"))
        return None, list_suitable_metrics(targets)
    return metric, list_reported_metrics(config, metric, targets)


def create_interval_estimator(targets: Targets) -> IntervalEstimator:
    """Ignore the times of a file that has too few distinct ones to form time blocks."""
    if targets.times is not None and len(np.unique(targets.times)) < _MIN_TIME_BLOCKS:
        targets = replace(targets, times=None)
    estimator = IntervalEstimator.from_test_rows(targets)
    if targets.times is not None and targets.groups is None and len(targets) < _SHORT_SERIES_ROWS:
        return replace(estimator, block_indices=assign_time_blocks(targets.times, _MIN_TIME_BLOCKS - 1))
    return estimator


def _compare_with_recorded(metric: Metric, new: dict[str, Any], recorded: Scores) -> str | None:
    """Return better, worse or tie. Both scores are estimates, so the difference must exceed their combined margins."""
    part: ScorePart = "cv" if recorded["cv"] else "test"
    score, bounds = new["scores"][metric.name], new["intervals"][metric.name]
    old_score, old_bounds = runs.get_score(recorded, part, metric.name), runs.get_interval(recorded, part, metric.name)
    if bounds is None or old_score is None or old_bounds is None:
        return None
    is_higher = bool(score > old_score)
    margin = math.hypot(bounds[not is_higher] - score, old_bounds[is_higher] - old_score)
    test_score = runs.get_score(recorded, "test", metric.name)
    is_between = test_score is not None and min(old_score, test_score) <= score <= max(old_score, test_score)
    if abs(score - old_score) <= margin or is_between:
        return "tie"
    return "better" if is_higher == metric.greater_is_better else "worse"


def compute_paired_verdict(
    estimator: IntervalEstimator, metric: Metric, predictions: Predictions, other: Predictions
) -> dict[str, Any] | None:
    """Return the gain of `predictions` over `other` on the same rows, signed so that greater is better."""
    first, second = (estimator.estimate(metric, side).apply_sign(metric.sign) for side in (predictions, other))
    gain = replace(first - second, value=compute_difference(first.value, second.value))
    low, high = estimator.compute_paired_interval(gain, (1 - VERDICT_LEVEL) / 2)
    if len(predictions) < MIN_ROW_COUNT or np.isnan([low, high]).any():
        return None
    outcome = "better" if low > 0 else "worse" if high < 0 else "tie"
    return {"outcome": outcome, "difference": gain.value, "interval": [low, high]}
