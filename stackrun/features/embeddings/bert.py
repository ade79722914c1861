"""BERT's encoder as an ONNX graph, for models that have only safetensors weights."""

import re
from collections.abc import Iterator

import numpy as np
import onnx
from safetensors import safe_open

from stackrun.features.embeddings.settings import Architecture
from stackrun.features.embeddings.source import ModelSource

WEIGHTS = "model.safetensors"
_SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}

# ONNX's text syntax, with a weight's name in quotes. The graph takes one text, so it needs no padding and no mask.
_GRAPH = """
<ir_version: 9, opset_import: ["": 20]>
bert (int64[1, n] input_ids, int64[1, n] token_type_ids) => (float[1, n, {hidden}] last_hidden_state)
<int64[1] zero = {{0}}, int64[3] by_head = {{-1, {heads}, {head_size}}}, int64[2] by_token = {{-1, {hidden}}},
 float scale = {{{scale:e}}}>
{{
    ids = Squeeze(input_ids, zero)
    type_ids = Squeeze(token_type_ids, zero)
    length = Shape(ids)
    words = Gather("embeddings.word_embeddings.weight", ids)
    types = Gather("embeddings.token_type_embeddings.weight", type_ids)
    positions = Slice("embeddings.position_embeddings.weight", zero, length)
    embedded = Sum(words, types, positions)
    state0 = LayerNormalization<epsilon = {epsilon:e}>(
        embedded, "embeddings.LayerNorm.weight", "embeddings.LayerNorm.bias")
    {layers}
    last_hidden_state = Unsqueeze(state{depth}, zero)
}}
"""


def build_graph_and_weights(source: ModelSource, architecture: Architecture) -> tuple[bytes, dict[str, np.ndarray]]:
    """Return the serialized graph, and its weights as external data, which avoids two more copies of them."""
    for key, supported in _SUPPORTED.items():
        if (value := getattr(architecture, key)) != supported:
            raise source.make_error(
                f"its {key} is {value!r}. Without an ONNX file, stackrun can run only standard BERT models, such as "
                "sentence-transformers/all-MiniLM-L6-v2. Use one of those, or a copy that has onnx/model.onnx."
            )
    model = onnx.parser.parse_model(_format_graph(architecture))
    inputs = {name for node in model.graph.node for name in node.input}
    weights = _read_weights(source, {name for name in inputs if name.endswith((".weight", ".bias"))})
    for name, array in weights.items():
        tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=WEIGHTS)
    return model.SerializeToString(), weights


def _format_graph(architecture: Architecture) -> str:
    depth, epsilon = architecture.num_hidden_layers, architecture.layer_norm_eps
    head_size = architecture.hidden_size // architecture.num_attention_heads
    return _GRAPH.format(
        hidden=architecture.hidden_size,
        heads=architecture.num_attention_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        epsilon=epsilon,
        depth=depth,
        layers="\n".join(line for index in range(depth) for line in _iter_layer_lines(index, epsilon)),
    )


def _iter_layer_lines(i: int, epsilon: float) -> Iterator[str]:
    """Yield the nodes from state{i} to the next state. Both have shape (tokens, hidden size)."""

    def format_weights(part: str) -> str:
        return f'"encoder.layer.{i}.{part}.weight", "encoder.layer.{i}.{part}.bias"'

    def add_and_norm(result: str, part: str, value: str, residual: str) -> Iterator[str]:
        yield f"{result}_dense = Gemm<transB = 1>({value}, {format_weights(f'{part}.dense')})"
        yield f"{result}_sum = Add({result}_dense, {residual})"
        norm_weights = format_weights(f"{part}.LayerNorm")
        yield f"{result} = LayerNormalization<epsilon = {epsilon:e}>({result}_sum, {norm_weights})"

    for role, axes in (("query", [1, 0, 2]), ("key", [1, 2, 0]), ("value", [1, 0, 2])):
        yield f"{role}_dense{i} = Gemm<transB = 1>(state{i}, {format_weights(f'attention.self.{role}')})"
        yield f"{role}_heads{i} = Reshape({role}_dense{i}, by_head)"
        yield f"{role}{i} = Transpose<perm = {axes}>({role}_heads{i})"
    yield f"scores{i} = MatMul(query{i}, key{i})"
    yield f"scaled{i} = Mul(scores{i}, scale)"
    yield f"attention{i} = Softmax(scaled{i})"
    yield f"heads{i} = MatMul(attention{i}, value{i})"
    yield f"token_heads{i} = Transpose<perm = [1, 0, 2]>(heads{i})"
    yield f"context{i} = Reshape(token_heads{i}, by_token)"
    yield from add_and_norm(f"attended{i}", "attention.output", f"context{i}", f"state{i}")
    yield f"intermediate{i} = Gemm<transB = 1>(attended{i}, {format_weights('intermediate.dense')})"
    yield f"activated{i} = Gelu(intermediate{i})"
    yield from add_and_norm(f"state{i + 1}", "output", f"activated{i}", f"attended{i}")


def _read_weights(source: ModelSource, names: set[str]) -> dict[str, np.ndarray]:
    with safe_open(source.fetch_file(WEIGHTS), "numpy") as file:
        keys = file.keys()
        stored = {_normalize_weight_name(key): key for key in keys}
        if missing := names - stored.keys():
            raise source.make_error(f"{WEIGHTS} has no {min(missing)}, which its config.json requires.")
        return {name: file.get_tensor(stored[name]).astype(np.float32, copy=False) for name in sorted(names)}


def _normalize_weight_name(key: str) -> str:
    """A model with a task head has the prefix "bert.", and older ones call LayerNorm's weights gamma and beta."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key.removeprefix("bert.")))
