"""The predictor behind files, frames, records, the estimators and the server. It is immutable and thread-safe."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self

import polars as pl

from stackrun import runs
from stackrun.config.registry import METRICS
from stackrun.core.predictions import Predictions, get_prediction_kind
from stackrun.core.task import Rows
from stackrun.core.threads import get_threadpool_controller
from stackrun.errors import InputError, Notice, suggest
from stackrun.features.embeddings.columns import Embeddings
from stackrun.inference.graph import PredictionGraph
from stackrun.inference.loading import load_node
from stackrun.inference.prediction_files import PredictionFile
from stackrun.inference.prediction_tables import build_submission_table
from stackrun.inference.profile import PROFILE_FILE, Profile
from stackrun.inference.session import Chunk, PredictionSession
from stackrun.io.files import ReadHints, read_chunks
from stackrun.io.records import Record, build_record_table
from stackrun.metrics import get_metric_class
from stackrun.model.ensemble import Ensemble
from stackrun.schema.cells import as_text
from stackrun.schema.definition import Column, Schema
from stackrun.schema.row_reader import RowReader
from stackrun.schema.table import Table
from stackrun.user_code.functions import FeatureFunction
from stackrun.user_code.loading import load_feature_functions


class MemberFileError(InputError):
    """The result needs a file with an external model's predictions."""


class Engine(Protocol):
    """Evaluates a result's graph. It must be thread-safe."""

    def predict(self, rows: Rows, cores: int, external: Mapping[str, Predictions]) -> Predictions: ...


class _LockedGraph:
    """The default engine. It serializes calls, because a user's or a library's model need not be thread-safe."""

    def __init__(self, graph: PredictionGraph, lock: threading.Lock) -> None:
        self._graph, self._lock = graph, lock

    def predict(self, rows: Rows, cores: int, external: Mapping[str, Predictions]) -> Predictions:
        with self._lock:
            return self._graph.predict(rows, cores, external)


class TablePredictor:
    """A schema and a graph in memory. All state of an input is in the `PredictionSession` that reads it."""

    def __init__(
        self,
        schema: Schema,
        graph: PredictionGraph,
        embeddings: Embeddings,
        cores: int = 1,
        reading: dict[str, Any] | None = None,
        functions: Sequence[FeatureFunction] = (),
        external_models: Mapping[str, Predictor | PredictionFile] | None = None,
    ) -> None:
        """`reading` has dataset keys, such as `decimal`, that override those in `schema`."""
        self.schema, self.graph, self.embeddings, self.cores = schema, graph, embeddings, cores
        self.reading, self.functions, self.external_models = reading or {}, functions, external_models or {}
        self.included = {name: model for name, model in self.external_models.items() if isinstance(model, Predictor)}
        self.prediction_files = {
            name: model for name, model in self.external_models.items() if isinstance(model, PredictionFile)
        }
        self._reader = RowReader.from_schema(schema, self.reading)
        self.spec = self._reader.conventions.spec
        self.input_lock, self._model_lock = threading.Lock(), threading.Lock()  # the first guards `functions`
        self.engine: Engine = _LockedGraph(graph, self._model_lock)

    @cached_property
    def profile(self) -> Profile | None:
        """The training data's summary. Without it, the input is not checked for anomalies."""
        return None

    def get_run_notices(self) -> list[Notice]:
        """Return the warnings that do not depend on the input rows."""
        return []

    def replace_engine(self, engine: Engine) -> Self:
        """Return a predictor that evaluates `graph` with `engine`."""
        predictor = copy(self)
        predictor.engine = engine
        return predictor

    def list_included_predictors(self) -> list[Predictor]:
        """Return the predictors of the included runs, at any depth."""
        children = list(self.included.values())
        return [*children, *(descendant for child in children for descendant in child.list_included_predictors())]

    @cached_property
    def input_columns(self) -> list[Column]:
        """The columns that this run and its included runs require."""
        schemas = [predictor.schema for predictor in (self, *self.list_included_predictors())]
        return list({column.name: column for schema in schemas for column in schema.required_columns}.values())

    def create_reader(self) -> RowReader:
        return self._reader.clone()

    def start_session(self) -> PredictionSession:
        """Return a session for one file, frame or request."""
        return PredictionSession(self)

    def predict(self, table: Table) -> Predictions:
        """Predict `table` as a whole input, and discard the warnings."""
        return self.start_session().predict_chunk(table).predictions

    def read_rows(self, table: Table) -> Rows:
        """Return the model input for `table` as a whole input."""
        return self.start_session().read_rows(table)[1]

    def iter_chunks(self, path: Path, include_empty: bool = False) -> Iterator[Table]:
        """Yield the file's raw cells. An empty chunk has only notices about skipped rows."""
        schemas = [predictor.schema for predictor in (self, *self.list_included_predictors())]
        hints = ReadHints(
            [column.name for column in self.schema.required_columns],
            not self.reading.keys() & {"encoding", "separator"},
            [name for schema in schemas for name in schema.text_column_names],
            self.schema.known_words,
        )
        return (chunk for chunk in read_chunks(path, self.spec, hints) if include_empty or len(chunk))

    def convert_records(self, records: Sequence[Record]) -> Table:
        """Return the input columns and ids of `records`. Ids are required only to match a file of predictions."""
        names, optional_names = [column.name for column in self.input_columns], list[str]()
        for predictor in (self, *self.list_included_predictors()):
            if id_name := predictor.schema.reading.get("id"):
                (names if predictor.prediction_files else optional_names).append(id_name)
        return build_record_table(records, names, optional_names, self.schema.separator)

    def get_ids(self, table: Table) -> pl.Series | None:
        name = self.schema.reading.get("id")
        match = name and table.find_column(name)
        return as_text(table.get_column(match)).alias(name) if name and match else None


class Predictor(TablePredictor):
    """One result of a stored run. Only the fits that it needs are loaded."""

    def __init__(
        self,
        run_directory: Path,
        use: str | None = None,
        cores: int = 1,
        member_files: Mapping[str, Path] | None = None,
        reading: dict[str, Any] | None = None,
    ) -> None:
        self.run_directory, self.report = run_directory, runs.read_report(run_directory)
        self.result, member_files = runs.get_result(self.report, use), member_files or {}
        schema = Schema.from_run(run_directory, self.report)
        functions = load_feature_functions(run_directory, self.report)
        load = partial(load_node, run_directory, self.report)
        graph = PredictionGraph(self.result["name"], get_prediction_kind(schema.classes), load)
        get_threadpool_controller.cache_clear()
        model_paths = {name: run_directory / path for name, path in self.report["embeddings"].items()}
        embeddings = Embeddings(model_paths if graph.needs_embeddings(schema.features) else {}, schema.features)
        external_models = {
            name: PredictionFile(member_files[name], schema, self.report["data"]["positive"])
            if name in member_files
            else self._load_included_run(node, cores, member_files, reading)
            for name, node in graph.nodes.items()
            if isinstance(node, Ensemble) and node.external_source is not None
        }
        super().__init__(schema, graph, embeddings, cores, reading, functions, external_models)
        valid_names = {result["name"] for result in self.report["results"]}
        valid_names |= {name for included in self.list_included_predictors() for name in included.external_models}
        for name in member_files.keys() - valid_names:
            raise InputError(f"--member {name}: the run has no such model. {suggest(name, self.external_models)}")

    def _load_included_run(
        self, node: Ensemble, cores: int, member_files: Mapping[str, Path], reading: dict[str, Any] | None
    ) -> Predictor:
        if not node.external_source:
            raise MemberFileError(
                f"{node.name} is an external model, so you must supply its predictions of these rows: "
                f"add --member {node.name}=FILE, or choose another result with --use."
            )
        included_directory = self.run_directory / self.report["included"][node.name]
        names = {result["name"] for result in runs.read_report(included_directory)["results"]}
        included_files = {name: path for name, path in member_files.items() if name in names}
        return Predictor(included_directory, node.external_source, cores, included_files, reading)

    @cached_property
    def profile(self) -> Profile | None:
        """None in format 1."""
        return Profile.load(self.run_directory) if (self.run_directory / PROFILE_FILE).exists() else None

    def get_run_notices(self) -> list[Notice]:
        notices = []
        if self.result["leaky"]:
            notices.append(Notice("leaky_result", f"{self.result['name']} is {self.result['note']}."))
        if self.report["failures"]:
            notices.append(Notice("incomplete_run", "This run is incomplete: some of its models failed."))
        return notices

    def apply_threshold(self, threshold: float | None) -> Self:
        """Return a predictor that shares the loaded models. None keeps the result's decision rule."""
        if threshold is None:
            return self
        graph = self.graph.apply_threshold(threshold, self.schema.classes, self.report["data"]["positive"])
        predictor = self.replace_engine(_LockedGraph(graph, self._model_lock))
        predictor.graph = graph
        return predictor

    def iter_submission_tables(self, chunks: Iterable[Chunk], typed: bool = False) -> Iterator[pl.DataFrame]:
        """Yield tables in the layout that the run's metric requires, as in its submission.csv."""
        metric = self.report["metric"]
        needs = get_metric_class(metric).needs if metric in METRICS else self.report["metric_needs"]
        if needs is None and self.schema.classes:
            raise InputError(f"This run does not record what {metric} scores. Use --proba, or no option for labels.")
        positive = self.report["data"]["positive"]
        for chunk in chunks:
            yield build_submission_table(chunk.predictions, self.schema, chunk.ids, needs or "numbers", positive, typed)
