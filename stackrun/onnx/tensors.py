"""Symbolic tensors of an ONNX graph.

A `Tensor` implements the subset of numpy's interface that stackrun uses. So functions such as `Pool.combine` build a
graph when they are called with tensors, and need no separate converter.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from onnx import helper

from stackrun.onnx import NotConvertibleError

ML_DOMAIN = "ai.onnx.ml"
_ARITHMETIC_OPS: dict[Any, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow", np.negative: "Neg"},
    **{np.absolute: "Abs", np.exp: "Exp", np.log: "Log", np.sqrt: "Sqrt", np.sin: "Sin"},
    **{np.floor: "Floor", np.rint: "Round", np.maximum: "Max", np.minimum: "Min", np.tanh: "Tanh"},
    **{np.bitwise_xor: "BitwiseXor", np.sign: "Sign", np.ceil: "Ceil"},
}
_BOOLEAN_OPS: dict[Any, str] = {
    **{np.equal: "Equal", np.less: "Less", np.less_equal: "LessOrEqual", np.isnan: "IsNaN", np.invert: "Not"},
    **{np.greater: "Greater", np.greater_equal: "GreaterOrEqual", np.bitwise_and: "And", np.bitwise_or: "Or"},
}
NUMPY_OVERRIDES: dict[Any, Callable[..., Any]] = {}  # implementations of the other numpy functions for tensors


@dataclass(eq=False)
class Node:
    """An operator, or a source of the graph if `kind` is "input" or "constant"."""

    kind: str
    inputs: Sequence[Tensor | None] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    outputs: int = 1
    shape: tuple[int, ...] = ()  # of its output, with -1 for the row count, if `onnx.fusion` cannot infer it


class Tensor(NDArrayOperatorsMixin):
    def __init__(self, node: Node, dtype: DTypeLike, width: int = 0, index: int = 0) -> None:
        """`width` is the column count of a matrix, or 0 if unknown. `index` selects one of the node's outputs."""
        self.node, self.dtype, self.width, self.index = node, np.dtype(dtype), width, index

    @property
    def shape(self) -> tuple[None, int]:
        return None, self.width

    def __bool__(self) -> bool:
        raise TypeError("A tensor has no value until its graph runs.")

    def __array_ufunc__(self, function: Any, _: str, *inputs: Any, **__: Any) -> Tensor:
        if function in _BOOLEAN_OPS:
            return apply_elementwise(_BOOLEAN_OPS[function], *inputs, dtype=bool)
        if function in _ARITHMETIC_OPS:
            return apply_elementwise(_ARITHMETIC_OPS[function], *inputs)
        return self.__array_function__(function, (), inputs, {})

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        if function not in NUMPY_OVERRIDES:
            raise NotConvertibleError(f"numpy.{function.__name__}")
        return NUMPY_OVERRIDES[function](*inputs, **options)

    def __getitem__(self, index: tuple[slice, Any]) -> Tensor:
        """Select columns of a matrix, or turn a vector into one column with `[:, None]`."""
        if index[1] is None:
            return apply_op("Unsqueeze", self, [1], width=1)
        columns = np.arange(self.width)[list(index[1]) if isinstance(index[1], tuple) else index[1]]
        if np.array_equal(columns, np.arange(self.width)):
            return self
        return apply_op("Gather", self, columns, axis=1, width=len(columns) if columns.ndim else 0)

    def astype(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        return apply_op(
            "Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dtype=dtype, width=self.width
        )

    def reshape(self, *shape: int) -> Tensor:
        return apply_op("Reshape", self, np.array(shape, np.int64), width=max(shape[1], 0) if len(shape) == 2 else 0)

    def transpose(self, *order: int, width: int = 0) -> Tensor:
        return apply_op("Transpose", self, perm=order, width=width)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        bounds = (None if bound is None else make_constant(bound, self.dtype) for bound in (min, max))
        return apply_op("Clip", self, *bounds, width=self.width)

    def sum(self, axis: int, keepdims: bool = False) -> Tensor:
        return apply_op("ReduceSum", self, [axis], keepdims=int(keepdims), width=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> Tensor:
        return apply_op("ReduceMax", self, [axis], keepdims=int(keepdims), width=int(keepdims))

    def argmax(self, axis: int) -> Tensor:
        return apply_op("ArgMax", self, axis=axis, keepdims=0, dtype=np.int64)

    def argmin(self, axis: int) -> Tensor:
        return apply_op("ArgMin", self, axis=axis, keepdims=0, dtype=np.int64)

    def cumsum(self, axis: int = 0, reverse: bool = False) -> Tensor:
        return apply_op("CumSum", self, axis, reverse=int(reverse), width=self.width)

    def compress(self, mask: Tensor) -> Tensor:
        """Return the elements where `mask` is true, as a vector."""
        return apply_op("Compress", self, mask.reshape(-1))

    def select_smallest(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the `count` smallest values of each row, and their column indices."""
        node = Node("TopK", [self, make_constant([count])], {"largest": 0}, outputs=2)
        return Tensor(node, self.dtype, count), Tensor(node, np.int64, count, 1)

    def declare_matrix(self) -> Tensor:
        """Return this tensor, declared to have the shape (rows of the graph's inputs, `width`)."""
        return Tensor(Node("Identity", [self], shape=(-1, self.width)), self.dtype, self.width)

    def with_width(self, width: int) -> Tensor:
        return Tensor(self.node, self.dtype, width, self.index)


def iter_topologically(tensor: Tensor, visited: Container[Node]) -> Iterator[Tensor]:
    """Yield `tensor` and those that it depends on, each after its inputs. A graph can be too deep for recursion.

    The nodes in `visited` are skipped, and the caller must add each yielded one.
    """
    stack = [tensor]
    while stack:
        node = stack[-1].node
        if node in visited:
            stack.pop()
        elif pending := [operand for operand in node.inputs if operand is not None and operand.node not in visited]:
            stack += reversed(pending)
        else:
            yield stack.pop()


def make_constant(value: Any, dtype: DTypeLike | None = None) -> Any:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value, dtype)
    array = array.astype(object) if array.dtype.kind == "U" else array
    return Tensor(Node("constant", (), {"value": array}), array.dtype, array.shape[-1] if array.ndim else 0)


def make_input(name: str, dtype: DTypeLike, width: int = 0) -> Tensor:
    return Tensor(Node("input", (), {"name": name, "width": width}), dtype, width)


def apply_op(
    kind: str, *inputs: Any, dtype: DTypeLike | None = None, width: int = 0, domain: str = "", **attributes: Any
) -> Any:
    """Apply the ONNX operator `kind`. `dtype` defaults to that of the first input."""
    tensors = [None if value is None else make_constant(value) for value in inputs]
    return Tensor(
        Node(kind, tensors, attributes, domain), make_constant(inputs[0]).dtype if dtype is None else dtype, width
    )


def apply_elementwise(kind: str, *inputs: Any, dtype: DTypeLike | None = None, **attributes: Any) -> Tensor:
    """Apply the elementwise operator `kind`. Constants take the dtype of the first tensor in `inputs`."""
    first_tensor = next(value for value in inputs if isinstance(value, Tensor))
    tensors = [make_constant(value, first_tensor.dtype) for value in inputs]
    width = first_tensor.width and max(value.width for value in tensors)
    return apply_op(kind, *tensors, dtype=dtype, width=width, **attributes)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    dtype = next((value.dtype for value in (if_true, if_false) if isinstance(value, Tensor)), np.dtype(float))
    tensors = [make_constant(condition), make_constant(if_true, dtype), make_constant(if_false, dtype)]
    return apply_op("Where", *tensors, dtype=dtype, width=max(value.width for value in tensors))


def fill_nan(values: Any, fill_value: Any) -> Any:
    return where(np.isnan(values), fill_value, values)


def hstack(parts: Sequence[Any]) -> Any:
    parts = [part for part in parts if part.width]
    return parts[0] if len(parts) == 1 else apply_op("Concat", *parts, axis=1, width=sum(part.width for part in parts))


def column_stack(vectors: Sequence[Any]) -> Any:
    """Stack `vectors` as columns with three operators, regardless of their number."""
    if len(vectors) == 1:
        return vectors[0][:, None]
    return apply_op("Concat", *vectors, axis=0).reshape(len(vectors), -1).transpose(1, 0, width=len(vectors))


def take(table: Any, indices: Any) -> Any:
    """Return the rows of a matrix, or the elements of a vector, at `indices`. Negative indices count from the end."""
    width = indices.width or (np.shape(table)[1] if isinstance(table, np.ndarray) and table.ndim == 2 else 0)
    return apply_op("Gather", table, indices, width=width)


def look_up(keys: Any, levels: Any, values: Any = None, default: Any = -1) -> Any:
    """Map each of `keys` to the item of `values` at its index in `levels`. `values` defaults to those indices."""
    levels, values = np.asarray(levels, keys.dtype), np.arange(len(levels)) if values is None else values
    if not len(levels):  # LabelEncoder needs at least one key
        levels, values = np.zeros(1, keys.dtype), np.full(1, default, values.dtype)
    table: dict[str, Any] = {"keys_strings": levels.tolist()} if keys.dtype == object else {"keys_tensor": levels}
    if values.dtype.kind == "i":  # a list stores small integers in fewer bytes
        table |= {"values_int64s": values.tolist(), "default_int64": default}
    else:
        table |= {"values_tensor": values, "default_tensor": np.array([default], values.dtype)}
    return apply_op("LabelEncoder", keys, domain=ML_DOMAIN, dtype=values.dtype, width=keys.width, **table)


def count_rows(values: Any) -> Any:
    """Return the row count as a vector of one element."""
    return apply_op("Shape", values, end=1, dtype=np.int64)


def tile_row(row: np.ndarray, count: Any) -> Any:
    """Return a matrix that repeats `row` `count` times."""
    return apply_op("Expand", row[None], apply_op("Concat", count, [len(row)], axis=0), width=len(row))


def _multiply_matrices(left: Any, right: Any) -> Any:
    return apply_op("MatMul", left, make_constant(right, left.dtype), width=make_constant(right).width)


def _compute_remainder(values: Any, divisor: Any) -> Any:
    """`divisor` must be positive. ONNX's floating-point remainder has the sign of the dividend."""
    remainder = apply_elementwise("Mod", values, divisor, fmod=int(values.dtype.kind == "f"))
    return where(remainder < 0, remainder + divisor, remainder) if values.dtype.kind == "f" else remainder


def _compute_cosine(angles: Any) -> Any:
    """Older releases of onnxruntime, such as 1.24, implement Sin for float64, but Cos only for float32."""
    if angles.dtype == np.float32:
        return apply_elementwise("Cos", angles)
    half_sines = np.sin(angles / 2)
    return 1 - 2 * half_sines * half_sines


def _compute_arctan2(y: Any, x: Any) -> Any:
    """onnxruntime has Atan only in float32. One Newton step refines it to almost full float64 precision."""
    is_left = 1 / x < 0
    x = where((np.abs(x) + np.abs(y)) == 0, where(is_left, -1.0, 1.0), x)
    angle = apply_op("Atan", (y / x).astype(np.float32), width=y.width).astype(float)
    angle = where(is_left, angle + where(y < 0, -np.pi, np.pi), angle)
    sin, cos = np.sin(angle), np.cos(angle)
    return angle + (y * cos - x * sin) / (x * cos + y * sin)


NUMPY_OVERRIDES |= {
    np.matmul: _multiply_matrices,
    np.remainder: _compute_remainder,
    np.cos: _compute_cosine,
    np.arctan2: _compute_arctan2,
    np.right_shift: lambda values, bits: apply_elementwise("BitShift", values, bits, direction="RIGHT"),
    np.left_shift: lambda values, bits: apply_elementwise("BitShift", values, bits, direction="LEFT"),
    np.not_equal: lambda left, right: ~(left == right),
    np.log1p: lambda values: np.log(values + 1),
    np.expm1: lambda values: np.exp(values) - 1,
    np.polyval: lambda factors, values: reduce(lambda total, factor: total * values + factor, factors),
    np.square: lambda values: values * values,
    np.clip: Tensor.clip,
    np.where: where,
    np.isin: lambda values, members: look_up(values, members) >= 0,
    np.asfortranarray: lambda values: values,
    np.nan_to_num: lambda values, nan=0.0: fill_nan(values, nan),
    np.hstack: hstack,
    np.column_stack: column_stack,
}
