"""The command line. Each command only calls the library, which it imports when it runs."""

import errno
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from stackrun import __version__
from stackrun.cli import configuration, deployment, inspection, prediction, training
from stackrun.core.machine import mark_cli_process
from stackrun.errors import StackrunError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    configuration.init,
    configuration.check,
    training.fit,
    inspection.compare,
    prediction.predict,
    prediction.explain,
    prediction.score,
    inspection.report,
    deployment.ship,
    deployment.serve,
    inspection.export,
    training.migrate,
    configuration.models,
    configuration.examples,
    configuration.schema,
    training.cache,
):
    app.command()(_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"stackrun {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Stack and vote tabular models from one YAML file, and learn whether it really helped.

    \b
    Example:
      stackrun init train.csv --target Survived > titanic.yaml
      stackrun fit titanic.yaml
      stackrun predict latest test.csv --submission --out submission.csv
      stackrun ship latest --out model

    Exit status: 0 success, 1 the run failed, 2 bad config, data or usage, 3 a quality gate failed.
    """


def _raise_interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def run_command(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, and return its exit status."""
    try:
        try:
            app(list(arguments), prog_name="stackrun")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EPIPE):
            raise
        if error.errno != errno.EPIPE:  # EPIPE means that a reader such as `head` has exited
            print(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        return StackrunError.exit_status
    except StackrunError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def main() -> None:
    mark_cli_process()
    signal.signal(signal.SIGTERM, _raise_interrupt)
    signal.signal(signal.SIGINT, _raise_interrupt)
    gc.set_threshold(1_000_000)  # importing scikit-learn makes many objects, and no garbage
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    status = run_command(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # already reported, and Python would report it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gc.freeze()  # skips the garbage collection at exit
    sys.exit(status)
