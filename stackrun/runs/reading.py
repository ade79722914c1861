"""Read the JSON files of a run directory. Nothing here unpickles."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stackrun.errors import InputError, suggest
from stackrun.runs.migrations import migrate_fingerprint, migrate_report, migrate_schema
from stackrun.runs.records import Baseline, Report, ResultRecord

FORMAT = 3

UNFINISHED_SUFFIX = ".unfinished"
_INVALID_JSON_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    report: Report


@dataclass(frozen=True)
class UnreadableRun:
    directory: Path
    status: str  # completes the sentence "The run is ..."


def open_run(directory: Path) -> StoredRun | UnreadableRun:
    """Read and migrate the run's report, or return why it cannot be read."""
    if directory.name.endswith(UNFINISHED_SUFFIX):
        try:
            return UnreadableRun(directory, "unfinished: " + (directory / "status.txt").read_text("utf-8").strip())
        except OSError, ValueError:
            return UnreadableRun(directory, "unfinished: still running, or killed")
    try:
        report = json.loads((directory / "report.json").read_bytes())
        if report["format"] > FORMAT:
            return UnreadableRun(directory, f"written in format {report['format']}: upgrade stackrun to read it")
        migrate_report(report)
        report["run_dir"] = str(directory)
        has_results = all(result.keys() >= ResultRecord.__required_keys__ for result in report["results"])
        if has_results and report.keys() >= Report.__required_keys__:
            return StoredRun(directory, report)
    except OSError as error:
        return UnreadableRun(directory, f"damaged: cannot read report.json ({error.strerror})")
    except _INVALID_JSON_ERRORS:
        pass
    return UnreadableRun(directory, "damaged: report.json is incomplete or not valid")


def read_report(directory: Path) -> Report:
    run = open_run(directory)
    if isinstance(run, UnreadableRun):
        raise InputError(f"The run {directory} is {run.status}.")
    return run.report


def read_baseline(path: Path) -> Baseline:
    with suppress(OSError, *_INVALID_JSON_ERRORS):
        baseline = json.loads(path.read_bytes())
        migrate_fingerprint(baseline["fingerprint"], [baseline["metric"]])
        if baseline.keys() >= Baseline.__required_keys__:
            return baseline
    raise InputError(f"{path} is not a baseline. Copy the file baseline.json from a run's directory.")


def reject_format_1(report: Report, feature: str) -> None:
    """Raise InputError for a run of format 1, which lacks the data for `feature`, such as "`stackrun score`"."""
    if report["fitted_format"] == 1:
        raise InputError(
            f"The run {report['run_dir']} was fitted in format 1, which does not support {feature}. "
            "Fit its config.yaml again."
        )


@contextmanager
def wrap_load_errors(directory: Path, name: str | Path) -> Iterator[Path]:
    """Yield the path of the run's file `name`, and report any exception in the block as a damaged run."""
    try:
        yield directory / name
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"The run {directory} is damaged: cannot load {name} ({error}).") from None


def read_schema(directory: Path, report: Report) -> dict[str, Any]:
    """Return the contents of schema.json, migrated to the current format."""
    with wrap_load_errors(directory, "schema.json") as path:
        return migrate_schema(json.loads(path.read_bytes()), report["format"])


def get_result(report: Report, name: str | None) -> ResultRecord:
    """Return the result `name`, or the best one for None.

    "best" and "recommended" are aliases of the run's choices, unless a result has that name.
    """
    results = {result["name"]: result for result in report["results"]}
    results.setdefault("best", results[report["best"]])
    results.setdefault("recommended", results[report["recommended"]])
    name = report["best"] if name is None else name
    if name not in results:
        raise InputError(f"The run {report['run_dir']} has no result {name!r}. {suggest(name, results)}")
    return results[name]


def get_baseline_result(report: Report) -> ResultRecord:
    """Return the result that predicts a constant."""
    return next(result for result in report["results"] if result["kind"] == "baseline")
