"""Serialize tensors as an ONNX model, omitting unused nodes and deduplicating identical ones."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stackrun import __version__
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.tensors import ML_DOMAIN, Node, Tensor, apply_op, iter_topologically, make_constant

LOCAL_DOMAIN = "stackrun"  # the domain of the functions that the file itself defines
OPSETS = {"": 21, ML_DOMAIN: 5, "com.microsoft": 1, LOCAL_DOMAIN: 1}
_IR_VERSION = 10
_MIN_PACKED_SIZE = 64  # elements of a constant
_MAX_BYTES = 2_000_000_000  # of a protocol buffer


def write_model(outputs: Mapping[str, Tensor], inputs: Sequence[Tensor] = ()) -> onnx.ModelProto:
    """The model's first inputs are `inputs`, even if no output depends on them."""
    writer = _GraphWriter({*outputs, *(tensor.node.attributes["name"] for tensor in inputs)})
    for tensor in inputs:
        writer.write_tensor(tensor)
    for name, tensor in outputs.items():
        writer.nodes.append(helper.make_node("Identity", [writer.write_tensor(tensor)], [name]))
    results = [_make_value_info(name, tensor.dtype, tensor.width) for name, tensor in outputs.items()]
    domains = {node.domain for node in writer.nodes} | {"", ML_DOMAIN, *(OPSETS if writer.functions else ())}
    return helper.make_model(
        helper.make_graph(writer.nodes, "stackrun", list(writer.inputs.values()), results, writer.constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items() if opset[0] in domains],
        functions=list(writer.functions.values()),
        ir_version=_IR_VERSION,
        producer_name="stackrun",
        producer_version=__version__,
    )


def _make_value_info(name: str, dtype: np.dtype, width: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["N", width] if width else ["N"])


class _GraphWriter:
    def __init__(self, reserved_names: set[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self.functions: dict[str, onnx.FunctionProto] = {}
        self._names: dict[Node, list[str]] = {}
        self._names_by_digest: dict[bytes, list[str]] = {}
        self._byte_count = 0
        self._unused_names = (name for number in range(2**31) if (name := f"_{number:x}") not in reserved_names)

    def write_tensor(self, tensor: Tensor) -> str:
        for dependency in iter_topologically(tensor, self._names):
            self._names[dependency.node] = self._write(dependency)
        return self._names[tensor.node][tensor.index]

    def _write(self, tensor: Tensor) -> list[str]:
        node, attributes = tensor.node, dict(tensor.node.attributes)
        if node.kind == "input":
            self.inputs[attributes["name"]] = _make_value_info(attributes["name"], tensor.dtype, attributes["width"])
            return [attributes["name"]]
        proto: Any
        if node.kind == "constant":
            if (packed := _pack_constant(attributes["value"])) is not None:
                return [self.write_tensor(packed)]
            proto = numpy_helper.from_array(attributes["value"])
        else:
            self.functions |= {function.name: function for function in attributes.pop("functions", ())}
            inputs = ["" if operand is None else self._names[operand.node][operand.index] for operand in node.inputs]
            arrays = {k: numpy_helper.from_array(v) for k, v in attributes.items() if isinstance(v, np.ndarray)}
            proto = helper.make_node(node.kind, inputs, [], domain=node.domain, **attributes | arrays)
        digest = hashlib.blake2b(proto.SerializeToString()).digest()
        if digest not in self._names_by_digest:
            self._byte_count += proto.ByteSize()
            if self._byte_count > _MAX_BYTES:
                raise NotConvertibleError("more than 2 GB of trees and tables")
            self._names_by_digest[digest] = names = [next(self._unused_names) for _ in range(node.outputs)]
            if node.kind == "constant":
                proto.name = names[0]
                self.constants.append(proto)
            else:
                proto.output.extend(names)
                self.nodes.append(proto)
        return self._names_by_digest[digest]


def _pack_constant(array: np.ndarray) -> Tensor | None:
    """Return `array` as an expression of smaller constants, which onnxruntime folds at load time; or None."""
    if array.size < _MIN_PACKED_SIZE or array.dtype not in (np.float64, np.float32, np.int64):
        return None
    distinct, codes = np.unique(array, return_inverse=True)
    codes = codes.reshape(array.shape).astype(np.min_scalar_type(len(distinct)))
    with np.errstate(over="ignore"):
        narrow = array.astype(np.int32 if array.dtype == np.int64 else np.float32)
    is_exact = narrow.dtype != array.dtype and np.array_equal(narrow, array, equal_nan=True)
    if codes.nbytes + distinct.nbytes < 0.8 * (narrow if is_exact else array).nbytes:
        return apply_op("Gather", distinct, make_constant(codes).astype(np.int32))
    return make_constant(narrow).astype(array.dtype) if is_exact else None
