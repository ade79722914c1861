"""ONNX loops and functions, built from Python functions of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from stackrun.onnx.serialization import LOCAL_DOMAIN, OPSETS, write_model
from stackrun.onnx.tensors import Node, Tensor, apply_op, make_constant, make_input

Body = Callable[..., Sequence[Any]]


def is_any_true(mask: Any) -> Any:
    """Return whether any element of the vector `mask` is true, as a scalar."""
    return apply_op("Size", mask.compress(mask), dtype=np.int64) > 0


def is_any_negative(integers: Any) -> Any:
    """Return a scalar. `integers` must not be empty."""
    return apply_op("ReduceMin", integers, keepdims=0) < 0


def run_while(name: str, condition: Any, body: Body, *state: Any) -> list[Any]:
    """Return `state` after `while condition: condition, *state = body(*state)`.

    `body` may read only its arguments and constants. `name` must differ from that of every enclosing loop.
    """
    dtypes = [np.dtype(np.int64), np.dtype(bool), *(tensor.dtype for tensor in state)]
    graph, functions = _build_graph(name, lambda _index, _condition, *tensors: body(*tensors), dtypes)
    for scalar in (*graph.input[:2], graph.output[0]):
        scalar.type.tensor_type.shape.SetInParent()
    node = Node(
        "Loop", [None, make_constant(condition), *state], {"body": graph, "functions": functions}, outputs=len(state)
    )
    return [Tensor(node, tensor.dtype, index=index) for index, tensor in enumerate(state)]


def build_function(name: str, body: Body, *input_dtypes: DTypeLike) -> onnx.FunctionProto:
    """A file stores a function's nodes and tables once, however many nodes call it. It may call no other."""
    graph, _ = _build_graph(name, body, input_dtypes)
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
    opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items() if domain != LOCAL_DOMAIN]
    return helper.make_function(LOCAL_DOMAIN, name, inputs, outputs, graph.node, opsets)


def call_function(function: onnx.FunctionProto, output_dtype: DTypeLike, *inputs: Any) -> list[Any]:
    node = Node(function.name, inputs, {"functions": [function]}, LOCAL_DOMAIN, len(function.output))
    return [Tensor(node, output_dtype, index=index) for index in range(node.outputs)]


def _build_graph(
    name: str, body: Body, input_dtypes: Sequence[DTypeLike]
) -> tuple[onnx.GraphProto, list[onnx.FunctionProto]]:
    """Return the graph, and the functions that it calls.

    Each value has the prefix `name`, because a subgraph shares the namespace of its enclosing graph.
    """
    inputs = {f"in{index}": make_input(f"in{index}", dtype) for index, dtype in enumerate(input_dtypes)}
    outputs = {f"out{index}": make_constant(tensor) for index, tensor in enumerate(body(*inputs.values()))}
    model = write_model(outputs)
    written = model.graph
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in written.initializer]
    nodes = [*constants, *written.node]
    for values in (values for node in nodes for values in (node.input, node.output)):
        values[:] = [value and name + value for value in values]
    input_types, output_types = (
        [
            helper.make_tensor_value_info(name + key, helper.np_dtype_to_tensor_dtype(tensor.dtype), None)
            for key, tensor in tensors.items()
        ]
        for tensors in (inputs, outputs)
    )
    return helper.make_graph(nodes, name, input_types, output_types), list(model.functions)
