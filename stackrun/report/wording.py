"""Format scores, and describe a run's verdict and recommendation in sentences."""

import json

from stackrun.config.registry import METRICS
from stackrun.errors import format_list
from stackrun.runs import Report, ResultRecord, get_result
from stackrun.runs.records import Bounds, Choice, Finding, Verdict

OUTCOMES = {"better": "is better than", "tie": "ties with", "worse": "is worse than"}


def format_metric_name(name: str) -> str:
    return METRICS[name].display_name if name in METRICS else name


def format_number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "-"
    magnitude, sign = abs(value), "+" if signed else ""
    if magnitude == 0:
        return "0"
    if magnitude >= 1e9:
        return f"{value:{sign}.3e}"
    if magnitude < 0.01:
        return f"{value:{sign}#.{2 if signed else 3}g}"
    return f"{value:{sign}z.{4 if magnitude < 10 else 2 if magnitude < 100 else 1 if magnitude < 1000 else 0}f}"


def format_interval(bounds: Bounds | None, signed: bool = False) -> str:
    return "-" if not bounds or None in bounds else " to ".join(format_number(bound, signed) for bound in bounds)


def format_size(byte_count: float) -> str:
    power = sum(byte_count >= 1000**exponent for exponent in (2, 3)) + 1
    return f"{byte_count / 1000**power:.3g} {'kMG'[power - 1]}B"


def format_result_name(result: ResultRecord) -> str:
    return result["name"] + (" (leaky)" if result["leaky"] else " (unranked)" if result["note"] else "")


def format_setting(key: str, value: object) -> str:
    """Format a config value in the syntax of `--set`."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def format_trial_settings(result: ResultRecord) -> str:
    return ", ".join(format_setting(key, value) for key, value in result["tuned"].items())


def describe_tuning(report: Report) -> list[str]:
    """Return one line for each tuned model, naming its best trial."""
    best = {result["tuned_from"]: result for result in reversed(report["results"]) if result.get("tuned")}
    return [
        f"The best trial of {name} is {result['name']}, with {format_trial_settings(result)}."
        for name, result in best.items()
    ]


def describe_thresholds(report: Report) -> list[str]:
    """Return one line each for the best and the recommended result, if it has a decision threshold."""
    results = [result for result in report["results"] if result["name"] in (report["best"], report["recommended"])]
    return [
        f"{result['name']} predicts {report['data']['classes'][report['data']['positive']]} when its probability "
        f"reaches the threshold of {result['threshold']:.4g}."
        for result in results
        if "threshold" in result
    ]


def describe_gain(gain: float | None, bounds: Bounds | None, metric: str, level: float = 0.95) -> str:
    """Describe `gain` and its interval. A positive `gain` is better, for every metric."""
    metric_name, interval = format_metric_name(metric), format_interval(bounds, True)
    if gain is None:
        return f"The difference in {metric_name} could not be measured."
    change = f"{'better' if gain > 0 else 'worse'} by {format_number(gain, True)[1:]}" if gain else "the same"
    return f"Its {metric_name} is {change} ({level:.0%} interval of the gain: {interval})."


def describe_verdict(verdict: Verdict, metric: str) -> tuple[str, str, str]:
    """Return three sentences: the finding, what to ship, and what to try next."""
    strategy, single, outcome = verdict["strategy"], verdict["baseline"], verdict["outcome"]
    reason, relation = _explain_tie(verdict), OUTCOMES[outcome]
    if reason:
        relation = f"scores {'above' if (verdict['difference'] or 0) > 0 else 'below'}"
    finding = f"{strategy} {relation} the best single model, {single}. "
    finding += describe_gain(verdict["difference"], verdict["interval"], metric)
    finding += f" That still counts as a tie, because {reason}." if reason else ""
    cost = ""
    if verdict["time_ratio"] and verdict["size_ratio"]:
        cost = (
            f" Compared with {single}, {strategy} takes {_format_ratio(verdict['time_ratio'])} the time to predict "
            f"and {_format_ratio(verdict['size_ratio'])} the disk space."
        )
    choice = verdict["choice"]
    if not verdict["beats_constant"]:
        advice = "Ship nothing yet: no result clearly beats a constant prediction."
    elif choice["recommended"] != choice["best"]:
        advice = describe_choice(choice)
    else:
        justification = "it has the top score, and no cheaper result is shown to be as good"
        if choice["is_steady"]:
            justification = "a blend is the safer choice for a forecast"
        elif "outscored_by" in choice:
            justification = "it has the best expected score, and no cheaper result is shown to be as good"
        advice = f"{_get_verb(choice)} {choice['best']}: {justification}.{_describe_obstacle(choice)}{cost}"
    return finding, advice, f"Next, {verdict['next_step']}."


def _explain_tie(verdict: Finding) -> str | None:
    """Return why the outcome is a tie, if the interval of the gain excludes zero."""
    low, high = (bound or 0 for bound in verdict["interval"])
    if verdict["outcome"] != "tie" or low <= 0 <= high:
        return None
    if low > 0 and not verdict["beats_constant"]:
        return "no result clearly beats a constant prediction, and a blend gains just by staying near one"
    return "the difference comes from only a few rows"


def _get_verb(choice: Choice) -> str:
    return "Serve" if choice.get("onnx_obstacle") else "Ship"


def _describe_obstacle(choice: Choice) -> str:
    obstacle = choice.get("onnx_obstacle")
    return f" Use `stackrun serve`, because stackrun has no ONNX converter for {obstacle}." if obstacle else ""


def build_choice(best: ResultRecord, recommended: ResultRecord, is_steady: bool = False) -> Choice:
    """Record which result to ship, and its footprint relative to that of `best`."""
    choice: Choice = {"best": best["name"], "recommended": recommended["name"], "is_steady": is_steady}
    if obstacle := recommended["onnx_obstacle"]:
        choice["onnx_obstacle"] = obstacle
    if not recommended["ranked"] and (weights := recommended.get("weights")):
        choice["members"] = [name for name, weight in weights.items() if weight]
    footprint, best_footprint = recommended["footprint"], best["footprint"]
    if footprint and best_footprint and all(best_footprint.values()):
        choice["time_share"] = footprint["nanoseconds"] / best_footprint["nanoseconds"]
        choice["size_share"] = footprint["bytes"] / best_footprint["bytes"]
    return choice


def describe_choice(choice: Choice) -> str:
    """Describe a choice whose recommended result is not the best one."""
    members = f", which is made of {format_list(choice['members'])}" if choice.get("members") else ""
    saving = "It is also cheaper to run."
    if "time_share" in choice:
        saving = (
            f"It needs about {_format_share(choice['time_share'])} of the time to predict, "
            f"and {_format_share(choice['size_share'])} of the space."
        )
    purpose = "the safest forecast" if choice["is_steady"] else "the top score"
    purpose = "the best expected score" if "outscored_by" in choice else purpose
    return (
        f"Use {choice['best']} for {purpose}. {_get_verb(choice)} {choice['recommended']}{members}. "
        f"Its score is nearly as good. {saving}{_describe_obstacle(choice)}"
    )


def _format_share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def format_verdict_lines(verdict: Verdict, metric: str) -> list[str]:
    finding, *advice = describe_verdict(verdict, metric)
    return [f"Verdict: {finding}", *advice]


def _format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


def list_findings(report: Report) -> list[str]:
    """Return the lines that follow a run's ranking table."""
    verdict = report["verdict"]
    return list_remarks(report) + (format_verdict_lines(verdict, report["metric"]) if verdict else [])


def list_remarks(report: Report) -> list[str]:
    """Return lines on what failed or was skipped, and on which result is best."""
    best, results = report["best"], report["results"]
    lines = [f"INCOMPLETE: {name} {reason}" for name, reason in report["failures"].items()]
    skipped_by_reason: dict[str, list[str]] = {}
    for name, reason in report["skipped"].items():
        skipped_by_reason.setdefault(reason, []).append(name)
    lines += [f"Skipped {', '.join(names)}: {reason}." for reason, names in skipped_by_reason.items()]
    lines += [f"{result['name']} is not ranked; {result['note']}." for result in results if result["note"]]
    lines += describe_tuning(report)
    ranked_names = [result["name"] for result in results if result["ranked"]]
    if report["verdict"] and (leader := report["verdict"]["choice"].get("outscored_by")):
        lines.append(
            f"{leader} scores a little better, but the top score of many models is partly luck. "
            f"So {best} is chosen, because a blend usually does better on new rows."
        )
    elif ranked_names and ranked_names[0] != best:
        lines.append(
            f"{ranked_names[0]} scores a little better on past periods, but the lead is not clear. "
            f"So {best} is chosen, because a blend is safer for a forecast."
        )
    if len(classes := report["data"]["classes"]) == 2:
        lines.append(f"Positive class: {classes[report['data']['positive']]}.")
    correction = f" (corrected for picking the best of {len(ranked_names)})" if len(ranked_names) > 1 else ""
    expected = f"{format_metric_name(report['metric'])} on new data: {format_number(report['expected_score'])}"
    lines.append(f"Best: {best}. Expected {expected}{correction}.")
    lines += describe_thresholds(report)
    if not report["verdict"] and report["recommended"] != best:
        lines.append(describe_choice(build_choice(get_result(report, best), get_result(report, report["recommended"]))))
    return lines
