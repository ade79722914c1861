"""A result as an in-process ONNX graph. For a few rows it is many times faster than the models' libraries."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stackrun.core.extras import import_extra
from stackrun.core.predictions import Predictions, concatenate
from stackrun.core.task import Rows
from stackrun.deployment.parity import (
    MismatchError,
    ParityResult,
    check_parity,
    iter_models_by_result,
)
from stackrun.deployment.parity_samples import (
    ParitySample,
    generate_samples,
    generate_synthetic_inputs,
    to_input_arrays,
)
from stackrun.errors import InputError
from stackrun.evaluation.training_data import read_training_data
from stackrun.features.steps import Chain
from stackrun.features.text import Rounded
from stackrun.inference.graph import PredictionGraph
from stackrun.inference.out_of_fold import StoredOutOfFold
from stackrun.inference.predictor import Predictor
from stackrun.inference.profile import Profile
from stackrun.model.fit import Model
from stackrun.model.form import Form
from stackrun.model.trees import TreeEnsemble

BATCH_ROWS = 1000  # larger batches need more memory, and are no faster
_MAX_REREAD_ROWS = 100_000  # a larger training file would delay the start of a server


def import_onnx_libraries() -> None:
    import_extra("ship", ("onnx", "onnxruntime"), "ONNX")


def open_session(model: bytes, thread_count: int = 1) -> Any:
    """A `thread_count` of 0 is onnxruntime's default, which is one thread for each core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads must not use the CPU
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class CompiledGraph:
    """A thread-safe replacement for a `PredictionGraph`."""

    def __init__(self, predictor: Predictor) -> None:
        from stackrun.deployment import graph_conversion
        from stackrun.deployment.inputs import rows
        from stackrun.onnx import serialization
        from stackrun.onnx.fusion.scheduling import fuse_operators

        inputs = rows.make_parsed_inputs(predictor.schema.features + predictor.embeddings.features)
        tensors = graph_conversion.convert_graph(predictor.graph, inputs)
        outputs: dict[str, Any] = {"numbers": tensors.values}
        if tensors.explicit_labels is not None:
            outputs["labels"] = tensors.explicit_labels
        model = serialization.write_model(fuse_operators(outputs)[0])
        self._kind, self._session = tensors.kind, open_session(model.SerializeToString())
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    def predict(self, rows: Rows, cores: int = 1, external: Mapping[str, Predictions] | None = None) -> Predictions:
        batches = (rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))
        outputs = (
            self._session.run(None, {name: getattr(batch, name) for name in self._input_names}) for batch in batches
        )
        return concatenate([Predictions(values, self._kind, *labels) for values, *labels in outputs])


def _check_forms(graph: PredictionGraph) -> None:
    """Raise InputError if ONNX would be slower than a model, or could differ in a way that the samples do not show."""
    from stackrun.learners.conversion import reduce_stored_model

    for _, model in iter_models_by_result(graph):
        if not isinstance(form := reduce_stored_model(model).estimator, Form):
            continue
        if form.uses_search_index:
            raise InputError(f"{graph.name} uses nearest neighbors, for which ONNX has no search index.")
        if isinstance(form, TreeEnsemble) and form.tie_direction and _has_unrounded_text(model):
            raise InputError("a booster's text features could round differently in ONNX.")


def _has_unrounded_text(model: Model) -> bool:
    return any(
        isinstance(columns, int) and isinstance(transformer, Chain) and type(transformer.steps[-1]) is not Rounded
        for columns, transformer in model.encoder.blocks
    )


def _build_samples(predictor: Predictor) -> list[ParitySample]:
    """Include training rows if possible: trees split exactly at their values, which synthetic rows never hit."""
    schema, profile = predictor.schema, Profile.load(predictor.run_directory)
    samples = list(generate_samples("made-up rows", generate_synthetic_inputs(schema, profile), schema))
    if predictor.report["data"]["training_rows"] <= _MAX_REREAD_ROWS:
        with suppress(InputError):  # a run can be served without its data
            rows = read_training_data(predictor.run_directory, include_test_file=False).dataset.task.rows[:BATCH_ROWS]
            samples.append(ParitySample.from_inputs("real rows", to_input_arrays(rows, schema), schema))
    return [
        replace(sample, rows=predictor.embeddings.append_columns(sample.rows, predictor.cores)) for sample in samples
    ]


def compile_graph(predictor: Predictor) -> tuple[CompiledGraph, ParityResult]:
    """Return the checked graph, or raise InputError with the reason that there is none."""
    import_onnx_libraries()
    _check_forms(predictor.graph)
    compiled, samples = CompiledGraph(predictor), _build_samples(predictor)
    target = StoredOutOfFold(predictor.run_directory, predictor.report).targets.values
    try:
        parity = check_parity(
            [lambda sample: compiled.predict(sample.rows)], predictor.graph, samples, target, predictor.cores
        )
    except MismatchError as error:
        raise InputError(f"{error}.") from None
    return compiled, parity
