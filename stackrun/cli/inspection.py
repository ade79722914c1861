"""Commands that read stored runs."""

import warnings
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from stackrun import runs
from stackrun.cli import console
from stackrun.cli.console import DEFAULT_RUNS_DIR, RunName, RunsDir, Use
from stackrun.errors import GateError, InputError, Notice, format_count


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def compare(
    references: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="The runs to compare. [default: all]")
    ] = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
    output_format: Annotated[Format, typer.Option("--format", help="How to print the table.")] = Format.table,
    name: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Show only runs whose name contains this.")
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="Rank by this metric.")] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every result of every run.")] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="Test the newest run against this run, or a baseline.json.")
    ] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with status 3 if it is clearly worse than the baseline.")
    ] = False,
) -> None:
    """Rank runs, and show what differs between them.

    Each run gets one line. Name a single run to see all its models and strategies.

    \b
    Examples:
      stackrun compare
      stackrun compare latest
      stackrun compare --name 'cancer*' --metric roc_auc --format markdown
      stackrun compare latest --baseline baseline.json --fail-on-regression
    """
    from stackrun.report.comparison import gate, ranking, rendering

    if fail_on_regression and not baseline:
        raise InputError("--fail-on-regression needs --baseline RUN.")
    directories = (
        list(dict.fromkeys(runs.find_run(reference, runs_dir) for reference in references))
        if references
        else runs.list_run_directories(runs_dir)
    )
    stored = [runs.open_run(directory) for directory in directories if fnmatchcase(directory.name, f"*{name or ''}*")]
    if not stored:
        console.warn(f"No run in {runs_dir} matches {name!r}." if directories else f"There are no runs in {runs_dir}.")
    groups = ranking.group_runs([run for run in stored if isinstance(run, runs.StoredRun)], metric)
    unreadable = [run for run in stored if isinstance(run, runs.UnreadableRun)]
    width = console.get_terminal_width() if output_format == Format.table else None
    renderer = rendering.ComparisonRenderer(
        width, shows_all_results=show_all, is_truncated=not (show_all or references)
    )
    if output_format in (Format.json, Format.csv):
        print((rendering.render_json if output_format == Format.json else rendering.render_csv)(groups, unreadable))
    elif stored:
        print(renderer.render(groups, unreadable))
    if not baseline:
        return
    comparison = gate.compare_with_baseline([run.directory for run in stored], baseline, runs_dir)
    if output_format in (Format.json, Format.csv):
        typer.echo(comparison.sentence, err=True)
    else:
        print("\n" + renderer.format_paragraph(comparison.sentence))
    if fail_on_regression and comparison.is_regression:
        raise GateError("The run has regressed: it is worse than the baseline by more than chance explains.")


def report(
    run: RunName,
    importance: Annotated[
        bool, typer.Option("--importance", help="Add each column's permutation importance on the test rows.")
    ] = False,
    use: Use = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Write report.html, a page that works offline, into a run.

    It opens with what is predicted, how well, and what drives it, in plain words. --use chooses
    the result that this part describes.

    \b
    Examples:
      stackrun report latest
      stackrun report latest --importance --use nnls
    """
    from stackrun.api import load

    print(load(run, runs_dir=runs_dir).write_html(importance, use))


def export(
    run: RunName,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The directory to write in. [default: export]")
    ] = None,
    mlflow: Annotated[
        bool, typer.Option("--mlflow", help="Log the run to the MLflow store in MLFLOW_TRACKING_URI instead.")
    ] = False,
    use: Annotated[
        str | None, typer.Option(metavar="NAME", help="The result that MLflow gets as a model. [default: recommended]")
    ] = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Write a run's folds and predictions as CSV files, or log the run to MLflow.

    \b
    Examples:
      stackrun export latest --out shared
      stackrun export latest --mlflow
    """
    from stackrun.api import load

    if use and not mlflow:
        raise InputError("--use needs --mlflow, since the CSV files cover every result.")
    stored = load(run, runs_dir=runs_dir)
    if out or not mlflow:
        out = out or Path("export")
        print(f"Wrote {format_count(len(stored.export(out)), 'file')} in {out}")
    if mlflow:
        with console.redirect_stdout_to_stderr(), warnings.catch_warnings(action="ignore", category=Notice):
            logged = stored.export_mlflow(use or "recommended")
        for notice in logged.notices:
            console.warn(notice)
        print(f"MLflow run: {logged.run_id}\nModel: {logged.model_uri}")
