"""The model that MLflow loads. Logged models name this module and contain RESULT_NAME_FILE, so keep both names."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from stackrun.core.machine import count_usable_cores
from stackrun.errors import InputError
from stackrun.inference.output_frames import to_input_frame_type
from stackrun.inference.predictor import Predictor

RESULT_NAME_FILE = "result.json"


class RunModel:
    def __init__(self, run_directory: Path) -> None:
        name = json.loads((run_directory / RESULT_NAME_FILE).read_bytes())
        self.predictor = Predictor(run_directory, name, count_usable_cores(None))

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Read the pandas frame `model_input` as records, because its rows may come from unrelated callers."""
        session, schema = self.predictor.start_session(), self.predictor.schema
        try:
            records = self.predictor.convert_records(model_input.to_dict("records"))
            (table,) = session.iter_prediction_tables(records, bool(schema.classes), typed=True)
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # its server then returns 400
        for notice in session.collect_notices():
            warnings.warn(notice, stacklevel=2)
        # Durations stay seconds, as JSON and the model's signature have no type for them.
        return to_input_frame_type(model_input, table, replace(schema, label_type="float"))


def _load_pyfunc(path: str) -> RunModel:
    """MLflow's loader protocol requires this name."""
    return RunModel(Path(path))
