"""Load the `features` functions and the scorer that a run stores."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stackrun import runs
from stackrun.core.run_pickles import load_run_pickle
from stackrun.errors import InputError
from stackrun.user_code.functions import FeatureFunction
from stackrun.user_code.importing import (
    SCORER_NAME,
    enable_user_imports,
    get_pickle_path,
    load_stored_object,
    register_objects,
)


def load_feature_functions(run_directory: Path, report: runs.Report) -> list[FeatureFunction]:
    return [
        FeatureFunction(path, load_run_pickle(run_directory, report, get_pickle_path(path)))
        for path in report["config"].get("features", [])
    ]


@contextmanager
def register_stored_scorer(run_directory: Path, report: runs.Report) -> Iterator[bool]:
    """Resolve the run's metric to its stored scorer. Yield False if the scorer must be imported instead."""
    scorer = None
    with suppress(InputError):  # it may use a library that predicting does not need
        scorer = load_stored_object(run_directory, SCORER_NAME, InputError)
    with enable_user_imports(run_directory), register_objects({} if scorer is None else {report["metric"]: scorer}):
        yield scorer is not None
