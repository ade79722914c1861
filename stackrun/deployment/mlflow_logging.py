"""Log a run to MLflow, from the extra `mlflow`: its config, scores and reports, and one result as a model."""

import io
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stackrun import runs
from stackrun.config.names import make_unique_name
from stackrun.core.extras import import_extra
from stackrun.errors import Notice, StackrunError, get_first_line
from stackrun.inference.loading import get_node_path
from stackrun.inference.predictor import Predictor
from stackrun.inference.profile import PROFILE_FILE
from stackrun.runs.requirements import deduplicate_pins, list_installed_pins, read_pins
from stackrun.runs.wheel import build_wheel, read_dependencies
from stackrun.user_code.importing import get_pickle_path

_TAG_KEYS = ("best", "recommended", "metric", "status")
_REPORT_FILES = ("report.html", "report.txt", "report.json", "config.yaml")
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 120, 6000  # MLflow allows 250 characters, and a score's key has two names


@dataclass(frozen=True)
class LoggedModel:
    run_id: str
    model_uri: str
    notices: tuple[Notice, ...]


def log_run(predictor: Predictor, render_page: Callable[[], str]) -> LoggedModel:
    runs.reject_format_1(predictor.report, "logging to MLflow")
    import_extra("mlflow", ("mlflow",), "logging to MLflow")
    import mlflow

    from stackrun.deployment.mlflow_signature import check_csv_levels

    directory, report, name = predictor.run_directory.resolve(), predictor.report, predictor.result["name"]
    tags = {f"stackrun.{key}": value for key, value in report.items() if key in _TAG_KEYS}
    tags |= {"stackrun.run": directory.name, "stackrun.result": name}
    params = dict(_flatten_config(report["config"]))
    try:
        with tempfile.TemporaryDirectory() as staging_directory:
            model_arguments = _prepare_model(predictor, Path(staging_directory))
            page = None if (directory / "report.html").exists() else render_page()
            with mlflow.start_run(
                run_name=directory.name, tags=tags, nested=mlflow.active_run() is not None
            ) as active_run:
                mlflow.log_params(dict(zip(_to_mlflow_keys(params), params.values(), strict=True)))
                mlflow.log_metrics(_collect_scores(report, name))
                for path in filter(Path.exists, (directory / file_name for file_name in _REPORT_FILES)):
                    mlflow.log_artifact(str(path), "reports")
                if page:
                    mlflow.log_text(page, "reports/report.html")
                model_uri = mlflow.pyfunc.log_model(name="model", **model_arguments).model_uri
                return LoggedModel(active_run.info.run_id, model_uri, tuple(check_csv_levels(predictor)))
    except Exception as error:  # each kind of store raises its own library's errors
        if isinstance(error, StackrunError):
            raise
        reason = re.sub(r"://[^/\s]*@", "://", get_first_line(error))  # the URI may contain a password
        raise StackrunError(f"Cannot log to MLflow: {reason} Check MLFLOW_TRACKING_URI.") from None


def _flatten_config(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield each value under the dotted key that `--set` takes."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_config(item, f"{path}.{key}" if path else str(key))
    elif value is not None and value != []:
        yield path, (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_MAX_VALUE_LENGTH]


def _to_mlflow_keys(names: Iterable[str]) -> list[str]:
    """Return distinct keys that have only the characters that MLflow allows."""
    keys: dict[str, None] = {}
    for name in names:
        key = re.sub(r"[^\w. -]|^\.+", "_", name)[:_MAX_NAME_LENGTH]
        keys[make_unique_name(key, keys)] = None
    return list(keys)


def _collect_scores(report: runs.Report, logged_name: str) -> dict[str, float]:
    """Return each result's scores under its name. The logged result's also have no prefix, to compare runs by."""
    scores = {}
    for key, result in zip(
        _to_mlflow_keys(result["name"] for result in report["results"]), report["results"], strict=True
    ):
        for part in ("cv", "test"):
            values = {metric: value for metric, value in (result[part] or {}).items() if value is not None}
            for metric, value in zip(_to_mlflow_keys(values), values.values(), strict=True):
                scores[f"{key}/{part}_{metric}"] = value
                if result["name"] == logged_name:
                    scores[f"{part}_{metric}"] = value
    return scores


def _prepare_model(predictor: Predictor, staging_directory: Path) -> dict[str, Any]:
    """Copy the model's data and code to `staging_directory`, and return the arguments of `log_model`."""
    from stackrun.deployment import mlflow_model
    from stackrun.deployment.mlflow_signature import build_signature

    run_directory, code_directory = staging_directory / "run", staging_directory / "code"
    _copy_model_files(predictor, run_directory)
    runs.write_json(run_directory / mlflow_model.RESULT_NAME_FILE, predictor.result["name"])
    # The package is logged as code, because MLflow runs pip in different working directories, so no relative wheel
    # path always resolves. It is the running version, because the run's own wheel can predate the loader module.
    with zipfile.ZipFile(io.BytesIO(build_wheel())) as wheel:
        wheel.extractall(code_directory)
    distributions = ["mlflow", *(re.split(r"[^\w.-]", requirement)[0] for requirement in read_dependencies()[""])]
    run_pins = [
        pin for run in (predictor, *predictor.list_included_predictors()) for pin in read_pins(run.run_directory)
    ]
    return {
        "loader_module": mlflow_model.__name__,
        "data_path": str(run_directory),
        "code_paths": [str(code_directory / "stackrun")],
        "signature": build_signature(predictor),
        "pip_requirements": deduplicate_pins([*run_pins, *list_installed_pins(distributions)]),
    }


def _copy_model_files(predictor: Predictor, output_directory: Path) -> None:
    """Copy only the files that `predictor` loads, including those of its embedding models and included runs."""
    paths: list[str | Path] = ["report.json", "schema.json"]
    paths += [get_node_path(predictor.report, source) for source in predictor.graph.nodes]
    paths += [get_pickle_path(function.path) for function in predictor.functions]
    paths += [PROFILE_FILE] if predictor.profile else []
    for path in paths:
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(predictor.run_directory / path, output_directory / path)
    for name in predictor.embeddings.model_locations:
        predictor.embeddings.get_model(name).copy_to(output_directory / predictor.report["embeddings"][name])
    for included_run in predictor.included.values():
        _copy_model_files(
            included_run, output_directory / included_run.run_directory.relative_to(predictor.run_directory)
        )
