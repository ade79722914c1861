"""Run an experiment: from a config to a run directory."""

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from stackrun import __version__, runs
from stackrun.config.loading import dump_config
from stackrun.config.specs import Config
from stackrun.core.machine import count_usable_cores
from stackrun.core.threads import apply_standard_settings
from stackrun.ensembling.cross_fitting import ExternalModel
from stackrun.errors import Notice
from stackrun.evaluation.data_checks import check_data
from stackrun.evaluation.outcome import Outcome
from stackrun.evaluation.summary import summarize_outcome
from stackrun.evaluation.verdict import Comparison
from stackrun.execution.cache import Cache
from stackrun.execution.scheduler import Progress, Resources
from stackrun.explanation.run_drivers import describe_drivers
from stackrun.features.embeddings.columns import Embeddings
from stackrun.io.dataset import DataSource, load_data_source
from stackrun.runs.requirements import write_requirements
from stackrun.schema.table import Table
from stackrun.search.plan import Plan, make_plan
from stackrun.user_code.functions import import_feature_functions
from stackrun.user_code.storage import PackedCode, pack_user_code
from stackrun.workflow import model_files, saving
from stackrun.workflow.embedding import add_embedding_columns, embed_rows, save_embeddings
from stackrun.workflow.external import check_external_models, load_external_model
from stackrun.workflow.fingerprints import compute_fingerprint
from stackrun.workflow.positive_class import assign_positive_class, check_positive_class
from stackrun.workflow.training import train


@dataclass(frozen=True)
class PreparedExperiment:
    """A config whose data is loaded, and whose checks have all passed."""

    source: DataSource
    plan: Plan
    external_models: list[ExternalModel]
    warnings: list[Notice]
    embeddings: Embeddings
    user_code: PackedCode


@dataclass(frozen=True)
class Options:
    """Execution options. None of them changes a score or a prediction."""

    runs_dir: Path = Path("runs")
    jobs: int | None = None
    use_cache: bool = True
    scheduler: str | None = None
    progress: Progress | None = None
    warn: Callable[[Notice], None] = lambda notice: None


def prepare_experiment(
    config: Config, runs_dir: Path, table: Table | None = None, test_table: Table | None = None
) -> PreparedExperiment:
    dump_config(config)  # a config that cannot be stored is rejected before any work
    functions = import_feature_functions(config)
    source = load_data_source(config, table, functions=functions, test_table=test_table)
    user_code = pack_user_code(config, functions)
    dataset, embeddings = add_embedding_columns(config, assign_positive_class(config, source.dataset))
    source, plan = replace(source, dataset=dataset), make_plan(config, dataset)
    check_positive_class(plan, source.schema)
    for spec in plan.external_models:
        if spec.run and not Path(spec.run).is_dir():
            spec.run = str(runs.find_run(Path(spec.run).name, runs_dir).resolve())
    external_models = [load_external_model(spec, plan, source) for spec in plan.external_models]
    warnings = source.dataset.notices + check_data(plan, source)
    return PreparedExperiment(source, plan, external_models, warnings, embeddings, user_code)


def run_experiment(
    config: Config, options: Options, start_time: float, table: Table | None = None, test_table: Table | None = None
) -> runs.Report:
    """Train, write the run directory, and return its report. The time limit counts from `start_time` (monotonic)."""
    with apply_standard_settings():
        prepared = prepare_experiment(config, options.runs_dir, table, test_table)
    for warning in prepared.warnings:
        options.warn(warning)
    with ExitStack() as stack:
        staging, final = stack.enter_context(runs.create_run(options.runs_dir, config.name))
        fits = (staging / model_files.FITS_DIRECTORY).absolute()  # workers have another working directory
        fits.mkdir(parents=True)
        cache = stack.enter_context(closing(Cache(options.runs_dir))) if options.use_cache else None
        resources = Resources(count_usable_cores(options.jobs), fits, cache, options.scheduler, options.progress)
        embed_rows(prepared.plan.dataset, prepared.embeddings, resources.cores, cache)
        outcome = train(prepared.plan, resources, start_time, prepared.external_models)
        stack.enter_context(apply_standard_settings())
        outcome.warnings += _iter_training_warnings(outcome, prepared, cache)
        comparison = Comparison(outcome)
        schema = prepared.source.schema
        summary = summarize_outcome(
            outcome, comparison, {column.name: column.made_by for column in schema.feature_columns}
        )
        for warning in outcome.warnings:
            options.warn(warning)
        report: runs.Report = {
            "format": runs.FORMAT,
            "fitted_format": runs.FORMAT,
            "name": config.name,
            "run_dir": str(final),
            "created": datetime.now().astimezone().isoformat(timespec="seconds"),
            **summary,
            "warnings": [*map(str, prepared.warnings), *summary["warnings"]],
            "data": saving.describe_data(outcome, prepared.source),
            "fingerprint": compute_fingerprint(outcome),
            "config": saving.resolve_config(outcome),
            "drivers": describe_drivers(outcome, schema, comparison.best),
            "embeddings": save_embeddings(staging, prepared.embeddings),
            "libraries": model_files.collect_library_versions(outcome, prepared.user_code.libraries),
            "versions": {"stackrun": __version__, "python": platform.python_version()},
            "included": model_files.copy_included_runs(staging, outcome),
            "seconds": 0,  # set last, to include the time of saving
        }
        prepared.user_code.save(staging)
        write_requirements(staging, model_files.list_run_pins(staging, report))
        digests = model_files.save_models(staging, outcome, report)
        tables = saving.save_predictions(staging, outcome, prepared.source, comparison.best)
        tables.append(saving.save_profile(staging, report, prepared.source))
        if cache:
            large_files = [*tables, *filter(Path.is_file, staging.glob("embeddings/**/*"))]
            model_files.deduplicate_files(cache, digests, large_files, staging, final)
        report["seconds"] = round(time.monotonic() - start_time, 2)
        saving.save_text_files(staging, report, prepared.source, comparison)
    return report


def _iter_training_warnings(outcome: Outcome, prepared: PreparedExperiment, cache: Cache | None) -> Iterator[Notice]:
    if prepared.external_models:
        yield from check_external_models(outcome)
    if cache and cache.last_error:
        yield Notice(
            "cache", f"The cache lost some fits ({cache.last_error}). To reset it, run `stackrun cache --clear`."
        )
