"""Load the results and fits of a stored run."""

from pathlib import Path

from stackrun import runs
from stackrun.core.run_pickles import load_run_pickle
from stackrun.model.ensemble import Ensemble
from stackrun.model.fit import Model


def get_node_path(report: runs.Report, source: str) -> str:
    """Return the path, relative to the run directory, of the result or fit `source`."""
    files = {result["name"]: result["file"] for result in report["results"]}
    return files.get(source, f"models/fits/{source}.pkl")


def load_node(run_directory: Path, report: runs.Report, source: str) -> Ensemble | Model:
    """Return the result or fit `source`.

    The library objects of an earlier format are reduced only for ONNX and by `migrate`, which both check the whole
    result: a meta model or a vote can amplify a difference in the last digit.
    """
    return load_run_pickle(run_directory, report, get_node_path(report, source))
