"""A result as the bytes of an ONNX file whose inputs are the raw columns."""

import json
import statistics
import time
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper

from stackrun.config.names import make_unique_name
from stackrun.core.predictions import Predictions
from stackrun.deployment import graph_conversion
from stackrun.deployment.compiled_graph import BATCH_ROWS, open_session
from stackrun.deployment.inputs.rows import make_raw_inputs
from stackrun.deployment.inputs.text_views import tabulate_text_views
from stackrun.deployment.parity_samples import InputArrays, ParitySample
from stackrun.inference.graph import PredictionGraph
from stackrun.onnx import serialization
from stackrun.onnx.fusion.scheduling import fuse_operators
from stackrun.onnx.tensors import take
from stackrun.schema.definition import Schema

_TIMED_ROW_COUNT, _TIMING_PASSES = 30, 3


class OnnxFile:
    def __init__(self, graph: PredictionGraph, schema: Schema) -> None:
        self.graph, self.schema = graph, schema
        tensors, classes = graph_conversion.convert_graph(graph, make_raw_inputs(schema)), schema.classes
        outputs: dict[str, Any] = {"prediction": tensors.values[:, 0]}
        if classes:
            outputs = {"prediction": take(np.array(classes, object), tensors.labels), "probabilities": tensors.values}
        columns = [column.name for column in schema.feature_columns]
        # An output cannot have the name of an input.
        outputs = {make_unique_name(name, columns): tensor for name, tensor in outputs.items()}
        tabulate_text_views(outputs.values(), schema)
        outputs, inputs = fuse_operators(outputs)
        model = serialization.write_model(outputs, [inputs[name] for name in columns if name in inputs])
        self.input_names = [graph_input.name for graph_input in model.graph.input]
        helper.set_model_props(model, {"classes": json.dumps(classes, ensure_ascii=False)})
        self.content: bytes = model.SerializeToString()

    @cached_property
    def _session(self) -> Any:
        return open_session(self.content)

    @property
    def megabytes(self) -> float:
        return len(self.content) / 1e6

    @cached_property
    def _default_session(self) -> Any:
        return open_session(self.content, thread_count=0)

    def predict(self, sample: ParitySample, use_default_threads: bool = False) -> Predictions:
        session = self._default_session if use_default_threads else self._session
        starts = range(0, len(sample.rows), BATCH_ROWS)
        batches = [session.run(None, self._slice_inputs(sample.inputs, start, BATCH_ROWS)) for start in starts]
        predicted, *probabilities = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        if not probabilities:
            return Predictions(predicted[:, None], "numbers")
        codes = {label: code for code, label in enumerate(self.schema.classes)}
        return Predictions(probabilities[0], "probabilities", np.array([codes[label] for label in predicted]))

    def measure_latency_ms(self, inputs: InputArrays) -> float:
        """Return the time for one row on one thread: the median over some rows, in the fastest of a few passes."""
        rows = [
            self._slice_inputs(inputs, start, 1)
            for start in range(min(len(inputs[self.input_names[0]]), _TIMED_ROW_COUNT))
        ]

        def measure_seconds(row: InputArrays) -> float:
            start_time = time.perf_counter()
            self._session.run(None, row)
            return time.perf_counter() - start_time

        return 1000 * min(statistics.median(map(measure_seconds, rows)) for _ in range(_TIMING_PASSES))

    def _slice_inputs(self, inputs: InputArrays, start: int, count: int) -> InputArrays:
        return {name: inputs[name][start : start + count] for name in self.input_names}
