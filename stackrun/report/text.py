"""One run as text: the ranking table that `fit` prints, and report.txt."""

import statistics
from collections.abc import Iterator

from stackrun.report.tables import Column, format_table, wrap_paragraph
from stackrun.report.wording import (
    format_interval,
    format_number,
    format_result_name,
    format_size,
    format_trial_settings,
    list_findings,
)
from stackrun.runs import Report, get_interval, get_score
from stackrun.runs.records import ErrorDetails, Importance, ScorePart

Section = tuple[str, list[Column], list[list[str]]]  # a titled table
_PART_TITLES: dict[ScorePart, str] = {"cv": "cross-validated", "test": "test rows"}
_TEXT_WIDTH = 120


def build_ranking_table(report: Report) -> tuple[list[Column], list[list[str]]]:
    metric = report["metric"]
    columns = [
        Column("result", True),
        Column("kind", True, 2),
        Column(f"cv {metric}"),
        Column("95% interval", False, 3),
    ]
    columns += [Column("test"), Column("gain over best model", False, 1), Column("seconds", False, 4)]
    rows = [
        [
            format_result_name(result),
            result["kind"],
            format_number(get_score(result, "cv", metric)),
            format_interval(get_interval(result, "cv", metric)),
            format_number(get_score(result, "test", metric)),
            format_number(result.get("difference"), True),
            f"{result['fit_seconds']:.1f}",
        ]
        for result in report["results"]
    ]
    thresholds = [result.get("threshold") for result in report["results"]]
    if any(value is not None for value in thresholds):
        columns.append(Column("threshold", False, 2))
        rows = [
            [*cells, "-" if value is None else f"{value:.4g}"] for cells, value in zip(rows, thresholds, strict=True)
        ]
    return columns, rows


def format_summary(report: Report, width: int) -> str:
    findings = [wrap_paragraph(line, width) for line in list_findings(report)]
    return "\n".join([format_table(*build_ranking_table(report), width), "", *findings])


def describe_run(report: Report) -> str:
    data = report["data"]
    return (
        f"Predicts {data['target']} ({report['task']}) from {data['training_rows']:,} training rows in "
        f"{data['folds']} folds, with {data['test_rows']:,} test rows. Results are ranked by {report['metric']}, "
        f"where {'higher' if report['greater_is_better'] else 'lower'} is better."
    )


def format_text_report(report: Report) -> str:
    blocks = [f"{report['name']}\n{describe_run(report)}", format_summary(report, _TEXT_WIDTH)]
    if report["warnings"]:
        items = [wrap_paragraph(f"- {warning}", _TEXT_WIDTH) for warning in report["warnings"]]
        blocks.append("\n".join(["Warnings", *items]))
    blocks += [f"{title}\n{format_table(columns, rows, _TEXT_WIDTH)}" for title, columns, rows in iter_sections(report)]
    return "\n\n".join(blocks) + "\n"


def iter_sections(report: Report, importance: Importance | None = None) -> Iterator[Section]:
    results, result_column = report["results"], Column("result", True)
    for part, title in _PART_TITLES.items():
        if scores := {format_result_name(result): values for result in results if (values := result[part])}:
            metrics = list(next(iter(scores.values())))
            rows = [[name, *(format_number(values[metric]) for metric in metrics)] for name, values in scores.items()]
            yield f"Scores, {title}", [result_column, *map(Column, metrics)], rows
    yield _build_fold_spread_section(report)
    if trials := [[result["name"], format_trial_settings(result)] for result in results if "tuned" in result]:
        yield "Tuned settings, best first", [Column("trial", True), Column("settings", True)], trials
    for part, details in report["details"].items():
        yield from _iter_error_sections(f"{report['best']}, {_PART_TITLES[part]}", details, report["data"]["classes"])
    yield from _iter_member_sections(report)
    if importance:
        yield _build_importance_section(importance)
    rows = [
        [format_result_name(row), f"{row['fit_seconds']:.2f}", f"{row['predict_ms']:.3g}", format_size(row["bytes"])]
        for row in results
    ]
    yield "Cost", [result_column, *map(Column, ("seconds to fit", "ms to predict 1,000 rows", "size"))], rows
    rows = [[column["name"], column["role"], column["reason"] or ""] for column in report["data"]["columns"]]
    yield "Columns", [Column(title, True) for title in ("column", "role", "left out because")], rows


def _build_fold_spread_section(report: Report) -> Section:
    rows = []
    for result in report["results"]:
        if scores := [score for score in result.get("fold_scores", []) if score is not None]:
            deviation = statistics.stdev(scores) if len(scores) > 1 else None
            values = statistics.fmean(scores), deviation, min(scores), max(scores)
            rows.append([format_result_name(result), *map(format_number, values)])
    columns = [Column("result", True), *map(Column, ("mean", "standard deviation", "lowest", "highest"))]
    return f"Spread of {report['metric']} over the folds", columns, rows


def _iter_error_sections(subject: str, details: ErrorDetails, classes: list[str]) -> Iterator[Section]:
    if not classes:
        rows = [list(map(format_number, details["residuals"].values()))]
        yield f"Residuals (actual - predicted) of {subject}", list(map(Column, details["residuals"])), rows
        return
    if details["confusion"]:
        rows = [[label, *map(str, counts)] for label, counts in zip(classes, details["confusion"], strict=True)]
        yield f"Confusion matrix of {subject}", [Column("actual \\ predicted", True), *map(Column, classes)], rows
    rows = [
        [label, *map(format_number, (scores["precision"], scores["recall"], scores["f1"])), str(scores["rows"])]
        for label, scores in zip(classes, details["classes"], strict=True)
    ]
    yield f"Classes of {subject}", [Column("class", True), *map(Column, ("precision", "recall", "f1", "rows"))], rows


def _iter_member_sections(report: Report) -> Iterator[Section]:
    blends = {format_result_name(result): weights for result in report["results"] if (weights := result.get("weights"))}
    if blends:
        members = dict.fromkeys(name for weights in blends.values() for name in weights)
        rows = [[name, *(format_number(weights.get(name)) for weights in blends.values())] for name in members]
        yield "Weights", [Column("member", True), *map(Column, blends)], rows
    if diversity := report["diversity"]:
        rows = []
        for index, name in enumerate(diversity["models"]):
            correlations = enumerate(diversity["error_correlation"][index])
            others = [value for other_index, value in correlations if other_index != index and value is not None]
            mean = statistics.fmean(others) if others else None
            change = diversity["change_without"][name]
            rows.append([name, format_number(mean), format_number(change and -change, True)])
        titles = "error correlation with the others", "score gained by including it"
        yield "What each model adds to a weighted average", [Column("model", True), *map(Column, titles)], rows


def _build_importance_section(importance: Importance) -> Section:
    rows = [[name, format_number(loss, True)] for name, loss in importance["columns"].items()]
    title = f"Importance for {importance['result']}"
    if unscored := importance["unscored"]:
        title += f": only the {len(rows)} of {len(rows) + unscored:,} columns that move its predictions most"
    return title, [Column("column", True), Column("loss when shuffled")], rows
