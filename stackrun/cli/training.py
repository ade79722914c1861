"""Commands that write a run, and manage the cache of fits."""

import json
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from stackrun import runs
from stackrun.cli import console
from stackrun.cli.console import DEFAULT_RUNS_DIR, ConfigFile, Jobs, Overrides, RunName, RunsDir
from stackrun.errors import StackrunError, format_count, format_list
from stackrun.report.wording import format_size


def fit(
    config: ConfigFile,
    overrides: Overrides = None,
    jobs: Jobs = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
    as_json: Annotated[bool, typer.Option("--json", help="Print report.json and nothing else.")] = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Fit everything again, and keep nothing in the cache.")
    ] = False,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Fit on this Dask cluster.")] = None,
    score_limit: Annotated[
        float | None,
        typer.Option(
            "--min-score",
            "--max-loss",
            metavar="X",
            help="Exit with status 3 if the best cross-validated score is worse than X.",
        ),
    ] = None,
) -> None:
    """Fit the models, combine them, and write a run directory.

    \b
    Examples:
      stackrun fit configs/cancer_cv7.yaml
      stackrun fit my.yaml --set folds=10 --set base_models.rf.params.max_depth=8
    """
    start_time = time.monotonic()
    from stackrun.config.loading import load_config

    console.limit_cores(jobs)
    parsed_config = load_config(config, overrides or ())  # before the heavy imports, to report errors quickly

    with console.redirect_stdout_to_stderr(), console.show_progress_bar(start_time) as progress:
        from stackrun.report import text
        from stackrun.report.comparison import gate
        from stackrun.user_code.importing import enable_user_imports
        from stackrun.workflow.experiment import Options, run_experiment

        with enable_user_imports(config.parent):
            options = Options(runs_dir, jobs, not no_cache, scheduler, progress, console.warn)
            report = run_experiment(parsed_config, options, start_time)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        print(text.format_summary(report, console.get_terminal_width()))
        if (Path(report["run_dir"]) / "submission.csv").exists():
            print(f"Submission: {Path(report['run_dir'], 'submission.csv')}")
        print(f"Run: {report['run_dir']}")
    if failures := report["failures"]:
        raise StackrunError(
            f"The run is incomplete: {format_list(f'{name} {reason}' for name, reason in failures.items())}"
        )
    if score_limit is not None:
        gate.require_score(report, score_limit)


def migrate(run: RunName, runs_dir: RunsDir = DEFAULT_RUNS_DIR) -> None:
    """Copy a run of an earlier format into the current one, which survives library upgrades, and print its path.

    \b
    Example:
      stackrun migrate runs/2026-11-30_101500_churn
    """
    from stackrun.deployment.migration import migrate_run

    with console.redirect_stdout_to_stderr():
        directory, notices = migrate_run(runs.find_run(run, runs_dir), runs_dir)
    for notice in notices:
        console.warn(notice)
    print(directory)


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty the cache. Stored runs are not affected.")] = False,
    max_gb: Annotated[float | None, typer.Option(metavar="GB", min=0, help="Set its maximum size.")] = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Show, limit or clear the cache of fitted models.

    \b
    Examples:
      stackrun cache
      stackrun cache --max-gb 2
    """
    from stackrun.execution.cache import Cache

    try:
        with closing(Cache(runs_dir)) as store:
            if clear:
                store.clear()
            if max_gb is not None:
                store.set_limit(int(max_gb * 1e9))
            fit_count, used_bytes, max_bytes = store.get_usage()
    except OSError as error:
        raise StackrunError(f"Cannot use the cache in {runs_dir}: {error}") from None
    print(f"{store.directory}: {format_count(fit_count, 'fit')}, {format_size(used_bytes)} of {format_size(max_bytes)}")
