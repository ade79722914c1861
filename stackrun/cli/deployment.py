"""Commands that deploy a run."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from stackrun import runs
from stackrun.cli import console
from stackrun.cli.console import DEFAULT_RUNS_DIR, Jobs, Members, RunName, RunsDir
from stackrun.report.shipment import describe_shipment
from stackrun.report.tables import wrap_paragraph


def ship(
    run: RunName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to write in.")],
    use: Annotated[str | None, typer.Option(metavar="NAME", help="The result to ship. [default: recommended]")] = None,
    max_ms: Annotated[
        float | None, typer.Option(metavar="X", help="Ship the best blend that predicts a row in X milliseconds.")
    ] = None,
    max_mb: Annotated[float | None, typer.Option(metavar="X", help="Ship the best blend that fits in X MB.")] = None,
    convertible: Annotated[
        bool, typer.Option("--convertible", help="Leave out the models that cannot be converted to ONNX.")
    ] = False,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Rows on which to check the ONNX file. [default: the run's data]"),
    ] = None,
    jobs: Jobs = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Write a run's model as one ONNX file, which needs only onnxruntime.

    \b
    Examples:
      stackrun ship latest --out model
      stackrun ship churn --out model --max-ms 0.2 --max-mb 5
    """
    console.limit_cores(jobs)
    from stackrun.deployment import shipping

    run_directory = runs.find_run(run, runs_dir)
    with console.redirect_stdout_to_stderr():
        card, notices = shipping.ship(run_directory, out, use, max_ms, max_mb, convertible, data, jobs)
    for notice in notices:
        console.warn(notice)
    for line in describe_shipment(card, out):
        print(wrap_paragraph(line, console.get_terminal_width()))


def serve(
    run: RunName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="The port to listen on. 0 picks a free one.")] = 8000,
    use: Annotated[str, typer.Option(metavar="NAME", help="The result to serve.")] = "recommended",
    member: Members = None,
    jobs: Jobs = None,
    runs_dir: RunsDir = DEFAULT_RUNS_DIR,
) -> None:
    """Answer HTTP requests with a run's predictions.

    POST a JSON list of records to /predict. The page /docs lists the columns, and lets you try a request.

    \b
    Examples:
      stackrun serve latest
      stackrun serve churn --use best --port 9000
    """
    console.limit_cores(jobs)
    from stackrun.api import load

    gc.set_threshold(10_000)  # `main` all but disables collection, which suits only short commands
    load(run, runs_dir=runs_dir).serve(host, port, use, console.parse_member_files(member), jobs)
