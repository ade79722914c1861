"""Write a run of an earlier format as a new run of the current one. The original is not changed."""

import shutil
from pathlib import Path

from stackrun import runs
from stackrun.deployment.model_migration import convert_models
from stackrun.errors import InputError, Notice
from stackrun.runs.requirements import write_requirements
from stackrun.workflow.model_files import list_run_pins


def migrate_run(run_directory: Path, runs_dir: Path) -> tuple[Path, list[Notice]]:
    """Return the new run's directory, or `run_directory` if it needs no migration, and the warnings."""
    report = runs.read_report(run_directory)
    if _is_current(run_directory, report):
        return run_directory, [Notice("current_format", f"The run is already in format {runs.FORMAT}.")]
    if runs_dir.resolve().is_relative_to(run_directory.resolve()):
        raise InputError(f"The runs directory {runs_dir} is inside the run. Choose another --runs-dir.")
    with runs.create_run(runs_dir, report["name"]) as (staging, final):
        notices = _write_run(run_directory, report, staging, final)
    return final, notices


def _is_current(run_directory: Path, report: runs.Report) -> bool:
    included = (run_directory / path for path in report["included"].values())
    return report["format"] == runs.FORMAT and all(_is_current(path, runs.read_report(path)) for path in included)


def _write_run(source: Path, report: runs.Report, staging: Path, final: Path) -> list[Notice]:
    _copy_files(source, staging)
    notices = convert_models(source, report, staging) if report["format"] < runs.FORMAT else []
    for path in report["included"].values():
        notices += _write_run(source / path, runs.read_report(source / path), staging / path, final / path)
    baseline = runs.read_baseline(source / "baseline.json")
    runs.write_json(staging / "baseline.json", baseline | {"format": runs.FORMAT})
    runs.write_json(staging / "schema.json", runs.read_schema(source, report))
    runs.write_json(staging / "report.json", report | {"format": runs.FORMAT, "run_dir": str(final)})
    write_requirements(staging, list_run_pins(staging, report))
    return notices


def _copy_files(source: Path, destination: Path) -> None:
    """Omit the wheel, the included runs, and any virtual environment that was built in the run."""
    for directory, subdirectories, names in source.walk(follow_symlinks=True):
        if "pyvenv.cfg" in names or directory == source / "included":
            subdirectories.clear()
            continue
        (target := destination / directory.relative_to(source)).mkdir(parents=True, exist_ok=True)
        for name in names:
            if not name.endswith(".whl"):
                shutil.copyfile(directory / name, target / name)
