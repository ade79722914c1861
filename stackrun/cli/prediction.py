"""Commands that apply a stored run to new data."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stackrun import runs
from stackrun.cli import console
from stackrun.cli.console import DEFAULT_RUNS_DIR, Jobs, Members, Overrides, RunName, RunsDir, Use
from stackrun.errors import InputError

if TYPE_CHECKING:
    import polars as pl

Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write to this file. Its extension sets the format. [default: standard output]"),
]


def predict(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to predict.")],
    out: Out = None,
    use: Use = None,
    proba: Annotated[bool, typer.Option("--proba", help="Add each class's probability.")] = False,
    submission: Annotated[
        bool, typer.Option("--submission", help="Write a competition entry, with what the metric needs.")
    ] = False,
    interval: Annotated[
        float | None,
        typer.Option(
            metavar="LEVEL",
            help="Add a range, or a set of labels, that holds the true value for this share of rows, such as 0.9.",
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="Predict the positive class when its probability is at least X.")
    ] = None,
    member: Members = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Predict a file's rows with a stored run.

    \b
    Examples:
      stackrun predict latest test.csv --submission --out submission.csv
      stackrun predict cancer_cv7 new.xlsx --use soft_voting --proba
      stackrun predict latest new.csv --interval 0.9
      stackrun predict latest new.csv --threshold 0.1
      stackrun predict latest new.csv --set dataset.day_first=true
    """
    console.limit_cores(jobs)
    run_directory = runs.find_run(run, runs_dir)
    if submission and (proba or interval is not None):
        raise InputError(f"Give --submission or {'--proba' if proba else '--interval'}, not both.")
    files = console.parse_member_files(member)
    from stackrun.core.machine import count_usable_cores
    from stackrun.inference import output
    from stackrun.inference.predictor import Predictor

    predictor = Predictor(
        run_directory, use, count_usable_cores(jobs), files, _parse_dataset_overrides(overrides)
    ).apply_threshold(threshold)
    if out:
        output.check_output_path(predictor, out, [file, *files.values()])
    typed = output.supports_label_type(out, predictor.schema)
    intervals = None
    if interval is not None:
        from stackrun.conformal.calibration import ConformalPredictor

        intervals = ConformalPredictor(predictor.run_directory, predictor.report, predictor.result, interval)
    session = predictor.start_session()
    _write_output(
        predictor.iter_submission_tables(session.predict_chunks(file), typed)
        if submission
        else session.iter_prediction_tables(file, proba, typed, intervals.predict_columns if intervals else None),
        out,
    )
    for notice in session.collect_notices() + (intervals.notices if intervals else []):
        console.warn(notice)


def explain(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to explain.")],
    out: Out = None,
    use: Use = None,
    top: Annotated[int | None, typer.Option(metavar="N", min=1, help="Give the N main reasons in words.")] = None,
    background: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Typical rows to compare with. [default: the training file]")
    ] = None,
    effort: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=1000, help="Work N times as long for more exact values. 4 halves the error."
        ),
    ] = 1,
    overrides: Overrides = None,
    jobs: Jobs = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Give the reasons for each row's prediction: how much each column adds to it or takes away.

    \b
    Examples:
      stackrun explain latest new.csv --top 3
      stackrun explain latest new.csv --background moved/train.csv --out reasons.csv
    """
    console.limit_cores(jobs)
    run_directory = runs.find_run(run, runs_dir)
    from stackrun.core.machine import count_usable_cores
    from stackrun.explanation.background import choose_background
    from stackrun.explanation.explainer import Explainer, reject_prediction_files
    from stackrun.inference import output
    from stackrun.inference.predictor import Predictor

    with reject_prediction_files():
        predictor = Predictor(run_directory, use, count_usable_cores(jobs), None, _parse_dataset_overrides(overrides))
    if out:
        output.check_output_path(predictor, out, filter(None, [file, background]))
    session, typed = predictor.start_session(), output.supports_label_type(out, predictor.schema)
    with console.show_row_counter("Explained") as progress:
        with console.redirect_stdout_to_stderr():
            explainer = Explainer(predictor, choose_background(predictor, background), effort, progress)
        _write_output(explainer.iter_tables(session.predict_chunks(file), top, typed), out)
    for notice in session.collect_notices():
        console.warn(notice)


def score(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Later rows, with or without their labels.")],
    against: Annotated[
        str | None, typer.Option(metavar="RUN", help="Compare it with this run, on the same rows.")
    ] = None,
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression",
            help="Exit with status 3 if a scored result is clearly worse than the other run. Without --against, it is "
            "compared with its own cross-validated score.",
        ),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    use: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score only this result. [default: best and recommended]")
    ] = None,
    against_use: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The other run's result. [default: best, and recommended for recommended]"),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Judge by this metric. [default: the run's metric]")
    ] = None,
    member: Members = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Score a stored run on a later file, and show which columns have changed since training.

    \b
    Examples:
      stackrun score latest march.csv
      stackrun score retrained march.csv --against in_use --fail-on-regression
    """
    console.limit_cores(jobs)
    run_directory, other_directory = runs.find_run(run, runs_dir), runs.find_run(against, runs_dir) if against else None
    members = console.parse_member_files(member)
    from stackrun.core.machine import count_usable_cores
    from stackrun.monitoring.scoring import ScoreRequest, score_run
    from stackrun.report.monitoring import format_score_report, require_no_regression

    request = ScoreRequest(
        run_directory, file, use, other_directory, against_use, metric, members, _parse_dataset_overrides(overrides)
    )
    with console.redirect_stdout_to_stderr():
        scores, notices = score_run(request, count_usable_cores(jobs))
    for notice in notices:
        console.warn(notice)
    print(
        json.dumps(scores, indent=1, ensure_ascii=False)
        if as_json
        else format_score_report(scores, console.get_terminal_width())
    )
    if fail_on_regression:
        require_no_regression(scores, bool(other_directory))


def _parse_dataset_overrides(overrides: list[str] | None) -> dict[str, Any] | None:
    if not overrides:
        return None
    from stackrun.config.loading import parse_dataset_overrides

    return parse_dataset_overrides(overrides)


def _write_output(tables: Iterable[pl.DataFrame], out: Path | None) -> None:
    from stackrun.inference import output

    with console.redirect_stdout_to_stderr() as results:
        if out and out != Path("/dev/stdout"):
            output.write_tables(tables, out)
        else:
            output.write_csv(tables, results)
