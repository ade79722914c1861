"""Write a run's models, and record the libraries that loading them requires."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from stackrun import runs
from stackrun.core.versions import get_distribution_name
from stackrun.evaluation.outcome import Outcome
from stackrun.execution.cache import Cache, hash_file
from stackrun.execution.user_models import pickle_models, trace_candidates
from stackrun.features.embeddings import text_model
from stackrun.learners.candidates import get_model_name
from stackrun.runs.requirements import list_installed_pins, read_pins
from stackrun.runs.wheel import WHEEL
from stackrun.user_code.pickling import pickle_by_value
from stackrun.user_code.provenance import get_library_versions

FITS_DIRECTORY = Path("models", "fits")


def save_models(directory: Path, outcome: Outcome, report: runs.Report) -> dict[Path, str]:
    """Pickle each result and set its `file`, and delete the fits that none needs. Return the other fits' digests."""
    _save_results(directory, outcome, report)

    required = {source for result in outcome.results.values() for source in result.ensemble.required_sources}
    averages = [average for key, average in outcome.cross_fitter.averages.items() if key in required]
    required |= {source for average in averages for source in average.required_sources}
    digests = {
        directory / FITS_DIRECTORY / f"{key}.pkl": fit.digest
        for key, fit in outcome.cross_fitter.fits.items()
        if key in required
    }
    for path in set((directory / FITS_DIRECTORY).iterdir()) - set(digests):
        path.unlink()
    for average in averages:
        (directory / FITS_DIRECTORY / f"{average.name}.pkl").write_bytes(pickle_by_value(average))
    return digests


def _save_results(directory: Path, outcome: Outcome, report: runs.Report) -> None:
    meta_models = {strategy.name: strategy.meta for strategy in outcome.strategies if strategy.meta}
    used_stems: set[str] = set()
    for result in report["results"]:
        name, stem = result["name"], runs.make_slug(result["name"])
        while stem.casefold() in used_stems:
            stem += "_"
        used_stems.add(stem.casefold())
        result["file"] = f"models/{stem}.pkl"
        module_bundle = (
            trace_candidates([meta_models[name]]).module_bundle.prune_to_imported() if name in meta_models else None
        )
        (directory / result["file"]).write_bytes(pickle_models(outcome.results[name].ensemble, module_bundle))


def copy_included_runs(directory: Path, outcome: Outcome) -> dict[str, str]:
    """Copy the runs that supply base models into `directory`. Return each copy's relative path, by model name."""
    paths = {}
    ignored = shutil.ignore_patterns("*.parquet", "*.html", "*.csv", "*.whl")
    for index, spec in enumerate((spec for spec in outcome.plan.external_models if spec.run), 1):
        path = paths[get_model_name(spec)] = f"included/{index}"
        shutil.copytree(str(spec.run), directory / path, ignore=ignored, copy_function=_link_or_copy)
    return paths


def _link_or_copy(source: str, destination: str) -> None:
    with suppress(OSError):
        if source.endswith(".pkl"):
            return os.link(source, destination)
    shutil.copyfile(source, destination)


def deduplicate_files(cache: Cache, digests: dict[Path, str], paths: list[Path], staging: Path, final: Path) -> None:
    """Replace large files by hard links to identical files of earlier runs, and register them for later runs."""
    for path, digest in (digests | {path: hash_file(path) for path in (*paths, staging / WHEEL)}).items():
        if path.stat().st_nlink == 1:
            cache.hardlink_duplicate(digest, path)
        cache.register_run_file(digest, Path(final.name, path.relative_to(staging)))


def collect_library_versions(outcome: Outcome, user_libraries: set[str]) -> dict[str, str]:
    """Return the versions of the libraries that the run's pickles refer to, by import name."""
    candidates = [member.candidate for member in outcome.cross_fitter.members.values()]
    candidates += [strategy.meta for strategy in outcome.strategies if strategy.meta]
    names = {name for fit in outcome.cross_fitter.fits.values() for name in fit.libraries}
    return get_library_versions(names.union(user_libraries, trace_candidates(candidates).libraries))


def list_run_pins(directory: Path, report: runs.Report) -> list[str]:
    """Return the requirements of the run's pickles and text models, and those of its included runs."""
    pins = [f"{get_distribution_name(name)}=={version}" for name, version in report["libraries"].items()]
    pins += list_installed_pins(text_model.LIBRARIES if report["embeddings"] else ())
    return pins + [pin for path in report["included"].values() for pin in read_pins(directory / path)]
