"""Format the output of `stackrun score` as text, and apply its quality gate."""

from typing import Any

from stackrun.errors import GateError, InputError, format_count, format_list
from stackrun.report.formatting import format_amount, format_percent
from stackrun.report.tables import Column, format_table, wrap_paragraph
from stackrun.report.wording import OUTCOMES, describe_gain, format_interval, format_metric_name, format_number

ScoreReport = dict[str, Any]
VERDICT_LEVEL = 0.98  # at 95%, equal models were called different a little more often than 5% in simulation
_MAX_COLUMNS, _MAX_CLASSES = 20, 6
_EXPECTATION_PHRASES = {
    "better": "better than expected",
    "tie": "in line with the expected score",
    "worse": "clearly worse than expected",
}
_ADVICE = {
    "better": "Use {name}.",
    "tie": "These rows cannot tell them apart, so they give no reason to switch.",
    "worse": "Use {other_name}.",
}


def format_score_report(report: ScoreReport, width: int) -> str:
    used = f", of which {report['scored_rows']:,} are scored" * (0 < report["scored_rows"] < report["rows"])
    title = f"{report['result']} of {report['run']} on {report['file']}: {format_count(report['rows'], 'row')}{used}."
    blocks, results = _format_result(report, title, width), _list_results(report)
    for recommended in results[1:]:
        if recommended["result"] != report["result"]:
            title = f"{recommended['result']}, the recommended result, which `ship` and `serve` use, on the same rows:"
            blocks += _format_result(recommended, title, width)
    blocks.append(_describe_drift(report, width))
    for result, label in zip(results, ("Verdict", "Verdict on the recommended result"), strict=False):
        if result["outcome"]:
            blocks.append("\n".join(wrap_paragraph(line, width) for line in _describe_verdict(result, label)))
    return "\n\n".join(blocks)


def _list_results(report: ScoreReport) -> list[ScoreReport]:
    """Return `report`, and a copy with the keys of the recommended result if that was also scored."""
    return [report, report | report["recommended"]] if report["recommended"] else [report]


def _format_result(report: ScoreReport, title: str, width: int) -> list[str]:
    """Return the text blocks for one result: `title`, its scores and its averages."""
    tables = [format_table(*_build_score_table(report), width)] if report["scores"] else []
    lines = (_describe_expectation(report), *_describe_averages(report["averages"]))
    return [wrap_paragraph(title, width), *tables, "\n".join(wrap_paragraph(line, width) for line in lines if line)]


def _build_score_table(report: ScoreReport) -> tuple[list[Column], list[list[str]]]:
    expected, against, names = report["promised"], report["against"], list(report["scores"])
    cells = {
        Column("metric", True): names,
        Column("this file"): [format_number(report["scores"][name]) for name in names],
        Column("95% interval"): [format_interval(report["intervals"][name]) for name in names],
    }
    for column, part in ((Column("expected"), "cv"), (Column("on its test rows", drop_priority=1), "test")):
        if scores := expected[part]:
            cells[column] = [format_number(scores.get(name)) for name in names]
    if against:
        cells[Column("other run")] = [format_number(against["scores"][name]) for name in names]
    return list(cells), [list(row) for row in zip(*cells.values(), strict=True)]


def _describe_expectation(report: ScoreReport) -> str:
    if not report["scores"]:
        return f"The file has no values of {report['averages']['target']!r}, so there are no scores."
    return (
        f"The {format_metric_name(report['metric'])} is {_EXPECTATION_PHRASES[report['promise']]}."
        if report["promise"]
        else ""
    )


def _describe_averages(averages: dict[str, Any]) -> list[str]:
    format_value = format_percent if averages["classes"] else format_amount
    subjects = [f"Share of {label!r}" for label in averages["classes"]] or [f"Mean of {averages['target']!r}"]
    parts = {"predicted": "predicted", "actual": "actual", "training": "in training"}
    by_change = sorted(
        range(len(subjects)), key=lambda index: -abs(averages["predicted"][index] - averages["training"][index])
    )
    lines = []
    for index in sorted(by_change[:_MAX_CLASSES]):
        values = [f"{format_value(averages[key][index])} {words}" for key, words in parts.items() if averages[key]]
        lines.append(f"{subjects[index]}: {', '.join(values)}.")
    return lines


def _describe_drift(report: ScoreReport, width: int) -> str:
    drift = report["drift"]
    lines = ["No column has clearly moved."]
    if drift:
        order = " Those that the model depends on most come first." * (len(drift) > 1)
        columns = [Column("column", True), Column("dependence"), Column("change", True)]
        rows = [
            [entry["column"], format_percent(entry["dependence"]), entry["change"]] for entry in drift[:_MAX_COLUMNS]
        ]
        lines = [f"{format_count(len(drift), 'column')} {'has' if len(drift) == 1 else 'have'} moved.{order}"]
        lines.append(format_table(columns, rows, width))
        lines += [f"--json lists the other {len(drift) - _MAX_COLUMNS:,}."] * (len(drift) > _MAX_COLUMNS)
    if names := report["follow_time"]:
        lines.append(
            wrap_paragraph(
                f"These columns move with time, so new values in them are expected: {format_list(map(repr, names))}.",
                width,
            )
        )
    return "\n".join(lines)


def _describe_verdict(report: ScoreReport, label: str) -> list[str]:
    against, outcome = report["against"], report["outcome"]
    name, other_name = f"{report['result']} of {report['run']}", f"{against['result']} of {against['run']}"
    return [
        f"{label}: {name} {OUTCOMES[outcome]} {other_name}. "
        + describe_gain(against["difference"], against["interval"], report["metric"], VERDICT_LEVEL),
        _ADVICE[outcome].format(name=name, other_name=other_name),
    ]


def require_no_regression(report: ScoreReport, has_other_run: bool) -> None:
    """Raise GateError if a scored result is worse than the other run's or, without one, than its expected score.

    Raise InputError if the file allows no judgement, so that such a gate does not pass.
    """
    key, results = "outcome" if has_other_run else "promise", _list_results(report)
    for result in (result for result in results if result[key] == "worse"):
        against = result["against"]
        reference = f"{against['result']} of {against['run']}" if has_other_run else "its expected score"
        raise GateError(
            f"{report['run']} has regressed: {result['result']} is worse than {reference} by more than chance explains."
        )
    if report[key] is None:
        raise InputError(
            f"--fail-on-regression cannot judge {report['file']}. It needs labelled rows that no run trained on, and "
            f"enough of them to judge {format_metric_name(report['metric'])}."
        )
