"""Commands that help to write a config."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stackrun import runs
from stackrun.cli import console
from stackrun.cli.console import DEFAULT_RUNS_DIR, ConfigFile, Overrides, RunsDir
from stackrun.config.registry import METRICS, MODELS, STRATEGIES
from stackrun.errors import InputError
from stackrun.report.tables import Column, format_table, wrap_paragraph


def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A delimited text, Parquet or xlsx file.")],
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")],
    overrides: Overrides = None,
) -> None:
    """Print a first config for a data file, with comments.

    \b
    Examples:
      stackrun init train.csv --target Survived > titanic.yaml
      stackrun init visits.xlsx --target cost --set dataset.group=patient > visits.yaml
    """
    from stackrun.config.loading import parse_dataset_overrides
    from stackrun.workflow.config_template import generate_config_template

    config, warnings = generate_config_template(file, target, parse_dataset_overrides(overrides or ()))
    for warning in warnings:
        console.warn(warning)
    print(config)


def check(config: ConfigFile, overrides: Overrides = None, runs_dir: RunsDir = DEFAULT_RUNS_DIR) -> None:
    """Check a config and its data, and show what fit would do.

    \b
    Example:
      stackrun check titanic.yaml
    """
    from stackrun.config.loading import load_config

    parsed_config = load_config(config, overrides or ())
    from stackrun.user_code.importing import enable_user_imports
    from stackrun.workflow.experiment import prepare_experiment
    from stackrun.workflow.plan_description import describe_plan

    with enable_user_imports(config.parent):
        prepared = prepare_experiment(parsed_config, runs_dir)
    print(describe_plan(prepared, console.get_terminal_width()))
    for warning in prepared.warnings:
        console.warn(warning)


def models() -> None:
    """List the models, presets, strategies and metrics.

    \b
    Example:
      stackrun models
    """
    width = console.get_terminal_width()
    titles = [Column("model", True), Column("classification", True, 1), Column("regression", True, 2)]
    classes = [
        [name, entry.classifier or "-", entry.regressor or "-"] for name, entry in MODELS.items() if not entry.about
    ]
    print(format_table(titles, [[cell.rpartition(".")[2] for cell in row] for row in classes], width))
    for title, entries in (("preset", MODELS), ("strategy", STRATEGIES)):
        rows = [[name, entry.about] for name, entry in entries.items() if entry.about]
        print("\n" + format_table([Column(title, True), Column("what it is", True, 1)], rows, width))
    print("\n" + wrap_paragraph(f"Metrics: {', '.join(METRICS)}", width))
    print(wrap_paragraph("A model can also be the import path of any scikit-learn-compatible class.", width))


def examples(directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("configs")) -> None:
    """Write the example configs into a directory.

    \b
    Example:
      stackrun examples && stackrun fit configs/cancer_cv7.yaml
    """
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    sources = sorted(package.glob("configs/*.yaml")) or sorted(package.parent.glob("configs/*.yaml"))
    for source in sources:
        if (copy := directory / source.name).exists() and copy.read_bytes() != source.read_bytes():
            raise InputError(f"{copy} already exists, and its content is different. Choose another directory.")
    for source in sources:
        with runs.open_atomic(directory / source.name, create_parents=True) as file:
            file.write(source.read_bytes())
        print(directory / source.name)


def schema() -> None:
    """Print the config's JSON Schema, for completion in editors.

    \b
    Example:
      stackrun schema > stackrun.schema.json
    """
    from stackrun.config.specs import Config

    print(json.dumps(Config.model_json_schema(), indent=1))
