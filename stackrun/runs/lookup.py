"""Name run directories, and find one from a user's reference to it."""

import re
from pathlib import Path

from stackrun.errors import InputError, suggest
from stackrun.runs.reading import UNFINISHED_SUFFIX, StoredRun, open_run

_TIMESTAMP_PREFIX = re.compile(r"\d{4}-\d\d-\d\d_\d{6}_")


def make_slug(name: str) -> str:
    """Return `name` in a form that is safe as part of a file name."""
    return re.sub(r"[^\w.+-]+", "_", name).strip("._").encode()[:120].decode(errors="ignore") or "run"


def _is_run_directory(path: Path) -> bool:
    return bool(_get_timestamp_prefix(path)) or (path / "report.json").exists()


def list_run_directories(runs_dir: Path) -> list[Path]:
    """Return the run directories in `runs_dir`, oldest first."""
    if not runs_dir.is_dir():
        return []
    directories = [path for path in runs_dir.iterdir() if not path.name.startswith(".") and _is_run_directory(path)]
    return sorted(directories, key=lambda path: (_get_timestamp_prefix(path), _get_report_mtime(path)))


def _get_timestamp_prefix(directory: Path) -> str:
    match = _TIMESTAMP_PREFIX.match(directory.name)
    return match[0] if match else ""


def _get_report_mtime(directory: Path) -> float:
    try:
        return (directory / "report.json").stat().st_mtime
    except OSError:
        return 0


def _has_name(directory: Path, name: str) -> bool:
    if make_slug(name) not in directory.name:
        return False
    run = open_run(directory)
    return isinstance(run, StoredRun) and run.report["name"] == name


def find_run(reference: str | Path, runs_dir: Path) -> Path:
    """Find a run by its path, its directory's name, its config's name (the newest such run), or `latest`."""
    text = str(reference)
    for directory in (Path(text), runs_dir / text):
        if text != "latest" and directory.is_dir() and _is_run_directory(directory):
            return directory
    finished = [path for path in list_run_directories(runs_dir) if not path.name.endswith(UNFINISHED_SUFFIX)]
    for directory in reversed(finished):
        if text == "latest" or _has_name(directory, text):
            return directory
    if not finished:
        raise InputError(f"No run {text!r}: there is no finished run in {runs_dir}. Start with `stackrun fit`.")
    names = [_TIMESTAMP_PREFIX.sub("", directory.name) for directory in finished]
    raise InputError(f"No run {text!r} in {runs_dir}. {suggest(text, ['latest', *names])}")
