"""Convert the results of a stored run to ONNX files, and check them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from stackrun import runs
from stackrun.core.predictions import get_prediction_kind
from stackrun.core.task import Dataset, Rows
from stackrun.deployment.parity import MismatchError, ParityResult, check_parity
from stackrun.deployment.parity_samples import (
    MAX_SAMPLE_ROWS,
    ParitySample,
    generate_samples,
    generate_synthetic_inputs,
    to_input_arrays,
)
from stackrun.deployment.shipping.onnx_file import OnnxFile
from stackrun.errors import InputError, Notice
from stackrun.evaluation.training_data import read_training_data
from stackrun.inference.graph import PredictionGraph
from stackrun.inference.loading import load_node
from stackrun.inference.out_of_fold import StoredOutOfFold
from stackrun.inference.predictor import Predictor
from stackrun.inference.profile import Profile
from stackrun.model.ensemble import Ensemble
from stackrun.model.fit import Model
from stackrun.schema.table import Table

Nodes = Mapping[str, Ensemble | Model]


@dataclass(frozen=True)
class Shipment:
    file: OnnxFile
    result: str | None  # its name in the run; None for a blend that was built for a budget
    cv: dict[str, float | None]
    test: dict[str, float | None] | None
    refitted: tuple[str, ...] = ()  # members whose fold models are replaced by one fit on all rows


class Shipper:
    def __init__(self, run_directory: Path, data: Path | Table | None, cores: int) -> None:
        """`data` has rows for the parity check, to use instead of the run's data."""
        self.run_directory, self.cores, self._data = run_directory, cores, data
        self.report = runs.read_report(run_directory)
        self.results = {result["name"]: result for result in self.report["results"]}
        baseline = runs.get_baseline_result(self.report)["name"]
        self._predictor = Predictor(run_directory, baseline, cores)  # the baseline loads no other model
        self.schema, self.out_of_fold = self._predictor.schema, StoredOutOfFold(run_directory, self.report)
        self.notices: list[Notice] = []
        self._nodes: dict[str, Ensemble | Model] = {}
        self._files: dict[str, OnnxFile] = {}

    def build_graph(self, name: str, overrides: Nodes | None = None) -> PredictionGraph:
        def load(source: str) -> Ensemble | Model:
            if overrides and source in overrides:
                return overrides[source]
            if source not in self._nodes:
                self._nodes[source] = load_node(self._predictor.run_directory, self._predictor.report, source)
            return self._nodes[source]

        return PredictionGraph(name, get_prediction_kind(self.schema.classes), load)

    def get_file(self, name: str) -> OnnxFile:
        if name not in self._files:
            self._files[name] = OnnxFile(self.build_graph(name), self.schema)
        return self._files[name]

    def get_stored_shipment(self, name: str) -> Shipment:
        result = self.results[name]
        assert result["cv"] is not None  # a leaky result is never shipped
        return Shipment(self.get_file(name), name, result["cv"], result["test"])

    def list_members(self, graph: PredictionGraph) -> list[str]:
        """Return the names of the base models in `graph`."""
        return list(dict.fromkeys(self.map_members(graph).values()))

    def map_members(self, graph: PredictionGraph) -> dict[str, str]:
        """Return the name of each base model in `graph`, by the node that gives its predictions."""
        ensembles = {name: node for name, node in graph.nodes.items() if isinstance(node, Ensemble)}
        results, members = ensembles.keys() & self.results.keys(), {}
        for name, node in ensembles.items():
            keys = set(node.required_sources) - results
            if name not in results or (node.sources and not keys):
                continue
            if node.combiner is None:
                members[name] = name
            else:  # a naive stack or a slim blend, whose sources are keys of some of its members' fits
                pairs = zip(node.sources, self.results[name].get("members", []), strict=True)
                members |= {source: member for source, member in pairs if source in keys}
        return members

    @cached_property
    def dataset(self) -> Dataset | InputError:
        """The run's data, or the error that prevents reading it."""
        try:
            return read_training_data(self.run_directory).dataset
        except InputError as error:
            return error

    @cached_property
    def samples(self) -> list[ParitySample]:
        if (rows := self._read_real_rows()) is not None:
            return list(generate_samples("real rows", to_input_arrays(rows, self.schema), self.schema))
        text = f"{self.dataset} So the file was checked on synthetic rows only. --data FILE checks it on real ones."
        self.notices.append(Notice("no_real_rows", text))
        inputs = generate_synthetic_inputs(self.schema, Profile.load(self.run_directory))
        return list(generate_samples("made-up rows", inputs, self.schema))

    def _read_real_rows(self) -> Rows | None:
        """Return mostly test rows, because a close fit to the training rows can hide a conversion error."""
        max_rows = MAX_SAMPLE_ROWS
        if self._data is not None:
            table = self._data if isinstance(self._data, Table) else next(self._predictor.iter_chunks(self._data), None)
            if not table:
                raise InputError("--data has no rows.")
            return self._predictor.read_rows(table.take(np.arange(min(len(table), max_rows))))
        if isinstance(self.dataset, InputError):
            return None
        parts = [rows[:max_rows] for rows in (self.dataset.test_rows, self.dataset.task.rows[: max_rows // 10]) if rows]
        return Rows.concatenate(parts)

    def check_file(self, file: OnnxFile) -> ParityResult:
        """Run the parity check. A MismatchError names the failing member, if there is one."""
        try:
            return self._check_parity(file)
        except MismatchError:
            for name in (name for name in self.list_members(file.graph) if name != file.graph.name):
                self._check_parity(OnnxFile(self.build_graph(name, file.graph.nodes), self.schema))
            raise

    def _check_parity(self, file: OnnxFile) -> ParityResult:
        """Run it on one thread and on onnxruntime's default number, because operators have a code path for each."""
        runtimes = [partial(file.predict, use_default_threads=flag) for flag in (False, True)]
        return check_parity(runtimes, file.graph, self.samples, self.out_of_fold.targets.values, self.cores)
