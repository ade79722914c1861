"""Turn a request body into a response body, independently of the HTTP framework."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Self

from stackrun.conformal.calibration import ConformalPredictor
from stackrun.deployment.serving.engine import ServingEngine
from stackrun.errors import InputError
from stackrun.inference.prediction_tables import has_json_safe_labels
from stackrun.inference.predictor import Predictor
from stackrun.io.records import as_records


class MalformedBodyError(InputError):
    """The body is not JSON."""


class Service:
    def __init__(self, predictor: Predictor) -> None:
        with_files = [run for run in (predictor, *predictor.list_included_predictors()) if run.prediction_files]
        self.needs_ids = bool(with_files)
        if not all(run.schema.reading["id"] for run in with_files):
            raise InputError(
                "This result needs a file of external predictions, and with no dataset.id they cannot be "
                "matched to a request's records. Choose another result with --use."
            )
        self._has_typed_labels = has_json_safe_labels(predictor.schema)
        self.engine = ServingEngine(predictor)
        self.predictor = predictor.replace_engine(self.engine)
        self._get_intervals = lru_cache(16)(
            partial(ConformalPredictor, predictor.run_directory, predictor.report, predictor.result)
        )
        # The predictor serializes the calls of Python models, so further threads would only wait.
        self.executor = ThreadPoolExecutor(1 if self.engine.name == "python" else predictor.cores)

    def __enter__(self) -> Self:
        empty_record = dict.fromkeys(column.name for column in self.predictor.input_columns)
        with suppress(Exception):  # a warm-up triggers the libraries' lazy loading, even if it fails
            self.predictor.predict(self.predictor.convert_records([empty_record]))
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown(cancel_futures=True)

    def get_health(self) -> dict[str, Any]:
        run, result = self.predictor.run_directory.resolve().name, self.predictor.result["name"]
        return {"status": "ok", "run": run, "result": result, "engine": self.engine.name}

    def handle_request(self, body: bytes, interval_level: float | None = None) -> bytes:
        intervals = None if interval_level is None else self._get_intervals(interval_level)
        try:
            data = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise MalformedBodyError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(data, list):
            raise InputError('The body must be a list of records, even for one row: [{"column": value}].')
        if not (records := as_records(data)):
            return b'{"predictions":[],"warnings":[]}'
        extra_columns = intervals.predict_columns if intervals else None
        session, proba = self.predictor.start_session(), bool(self.predictor.schema.classes)
        (table,) = session.iter_prediction_tables(
            self.predictor.convert_records(records), proba, self._has_typed_labels, extra_columns
        )
        notices = session.collect_notices() + (intervals.notices if intervals else [])
        return f'{{"predictions":{table.write_json()},"warnings":{json.dumps(list(map(str, notices)))}}}'.encode()
