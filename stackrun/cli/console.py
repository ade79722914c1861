"""Options and terminal output that the commands share."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, Annotated

import typer

from stackrun.errors import InputError, Notice, format_count
from stackrun.report.tables import replace_control_characters, wrap_paragraph

_LOG_SECONDS = 5  # between progress lines where there is no terminal

RunsDir = Annotated[Path, typer.Option("--runs-dir", metavar="DIR", help="The directory that holds the runs.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's directory, its config's name, or the word latest.")
]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key.")]
Use = Annotated[str | None, typer.Option(metavar="NAME", help="A result's name, or recommended. [default: best]")]
Jobs = Annotated[int | None, typer.Option("--jobs", "-j", metavar="N", help="Cores to use. [default: all]")]
Members = Annotated[list[str] | None, typer.Option(metavar="NAME=FILE", help="Predictions of a model made elsewhere.")]
DEFAULT_RUNS_DIR = Path("runs")


def get_terminal_width() -> int:
    """Return the terminal's width, or a huge one for a pipe, so that nothing is dropped or wrapped."""
    return shutil.get_terminal_size((100_000, 24)).columns


def limit_cores(jobs: int | None) -> None:
    """Apply `--jobs` to polars, which reads its thread count at import."""
    if jobs == 0:
        raise InputError("--jobs must be 1 or more.")
    if jobs and 0 < jobs < (os.cpu_count() or 1) and "polars" not in sys.modules:
        os.environ["POLARS_MAX_THREADS"] = str(jobs)


def parse_member_files(members: list[str] | None) -> dict[str, Path]:
    if any("=" not in member for member in members or ()):
        raise InputError("--member takes NAME=FILE.")
    return {name: Path(path) for name, _, path in (member.partition("=") for member in members or ())}


def warn(message: Notice | str) -> None:
    is_terminal = sys.stderr.isatty()
    print(
        "\r\033[K" * is_terminal
        + wrap_paragraph(f"Warning: {message}", get_terminal_width() if is_terminal else 100_000),
        file=sys.stderr,
    )


@contextmanager
def show_progress_bar(start_time: float) -> Iterator[Callable[[int, int, str], None]]:
    """Yield a callback that redraws a bar on a terminal, and otherwise prints a line every `_LOG_SECONDS`."""
    is_terminal, last_print_time = sys.stderr.isatty(), -float("inf")

    def show(done: int, planned: int, latest: str) -> None:
        nonlocal last_print_time
        filled = 20 * done // max(planned, done)
        seconds = time.monotonic() - start_time
        line = f"[{'#' * filled:<20}] {done}/{planned} fits, {seconds:.0f} s: {replace_control_characters(latest)}"
        if is_terminal:
            print(f"\r\033[K{line[: get_terminal_width() - 1]}", end="", file=sys.stderr, flush=True)
        elif done == planned or time.monotonic() - last_print_time > _LOG_SECONDS:
            last_print_time = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    try:
        yield show
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to continue: finished fits are in the cache.", file=sys.stderr)
        raise
    finally:
        print("\r\033[K" * is_terminal, end="", file=sys.stderr)


@contextmanager
def show_row_counter(verb: str) -> Iterator[Callable[[int], None]]:
    """Yield a callback that counts rows, for work of unknown size. It prints nothing before `_LOG_SECONDS`."""
    start_time = last_print_time = time.monotonic()
    clear, done = "\r\033[K" * sys.stderr.isatty(), 0

    def add(rows: int) -> None:
        nonlocal done, last_print_time
        done += rows
        if time.monotonic() - last_print_time > _LOG_SECONDS:
            last_print_time = time.monotonic()
            line = f"{clear}{verb} {format_count(done, 'row')} in {last_print_time - start_time:.0f} s"
            print(line, end="\r" if clear else "\n", file=sys.stderr, flush=True)

    try:
        yield add
    finally:
        print(clear, end="", file=sys.stderr)


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[IO[bytes]]:
    """Redirect file descriptor 1 to stderr, so that no model's output mixes with results. Yield the real stdout."""
    stdout = sys.stdout
    stdout.flush()
    with os.fdopen(os.dup(1), "wb") as results, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield results
        finally:
            stdout.flush()
            os.dup2(results.fileno(), 1)
