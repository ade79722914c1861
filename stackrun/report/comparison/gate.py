"""Quality gates for CI: a required score, and a paired comparison with a baseline run."""

from dataclasses import dataclass
from pathlib import Path

from stackrun import runs
from stackrun.errors import GateError, InputError
from stackrun.report.comparison.pairing import compute_gain
from stackrun.report.comparison.ranking import GROUP_KEYS
from stackrun.report.wording import OUTCOMES, describe_gain, format_number


def require_score(report: runs.Report, limit: float) -> None:
    """Raise GateError if the best cross-validated score is under `limit`, or over it for a loss."""
    value = runs.get_score(runs.get_result(report, None), "cv", report["metric"])
    greater_is_better = report["greater_is_better"]
    if value is None or (value < limit if greater_is_better else value > limit):
        raise GateError(
            f"The best result, {report['best']}, has a cross-validated {report['metric']} of {format_number(value)}, "
            f"{'under' if greater_is_better else 'over'} the required {limit:g}."
        )


@dataclass(frozen=True)
class BaselineComparison:
    sentence: str
    is_regression: bool


def compare_with_baseline(directories: list[Path], baseline: str, runs_dir: Path) -> BaselineComparison:
    """Compare the last of `directories`, other than the baseline, with a run or a copy of its baseline.json."""
    path = Path(baseline) if Path(baseline).is_file() else runs.find_run(baseline, runs_dir) / "baseline.json"
    if not directories:
        raise InputError("There is no run to compare with the baseline.")
    candidates = [directory for directory in directories if directory.resolve() != path.parent.resolve()]
    directory = (candidates or directories)[-1]
    if runs.read_report(directory)["failures"]:
        raise InputError(f"The run {directory} is incomplete, so it cannot pass a gate.")
    new, old = runs.read_baseline(directory / "baseline.json"), runs.read_baseline(path)
    reasons = [GROUP_KEYS[key] for key in ("rows", "folds") if new["fingerprint"][key] != old["fingerprint"][key]]
    reasons += [f"another {key}" for key in ("metric", "evaluation") if new[key] != old[key]]
    if not reasons and new["fingerprint"]["metrics"][new["metric"]] != old["fingerprint"]["metrics"][old["metric"]]:
        reasons = [f"{GROUP_KEYS['method']}. Fit the baseline's config again to renew it"]
    if reasons:
        raise InputError(f"{directory.name} cannot be paired with the baseline {path}: it has {', '.join(reasons)}.")
    gain = compute_gain(new, old)
    return BaselineComparison(
        f"{new['best']} of {directory.name} {OUTCOMES[gain.outcome]} the baseline's {old['best']}. "
        + describe_gain(gain.value, gain.interval, new["metric"]),
        gain.outcome == "worse",
    )
