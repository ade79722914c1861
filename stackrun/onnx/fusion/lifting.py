"""Describe a traced graph as steps on cells. A function `_lift_*` returns None for an operator that it must keep."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log2, prod
from typing import Any

import numpy as np
from onnx import helper

from stackrun.onnx.fusion.operations import (
    Elementwise,
    Lookup,
    Operation,
    Product,
    Reduction,
    Role,
    Summation,
    TableRead,
    TreeSum,
)
from stackrun.onnx.fusion.storage import Cells
from stackrun.onnx.tensors import Node, Tensor, iter_topologically

_ARITHMETIC_KINDS = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sign", "Max", "Min", "Clip", "Floor", "Ceil", "Round"),
    *("Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sin", "Cos", "Atan", "Tanh", "Sigmoid", "Relu", "Where", "Cast"),
    *("BitShift", "BitwiseXor", "BitwiseAnd", "BitwiseOr"),
)
_BOOLEAN_KINDS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Not", "And", "Or")
_MAX_BROADCAST_CELLS = 4000  # a larger broadcast is faster in the traced layout than as a copy of each cell

Value = Cells | Tensor | None  # an operator's input: a tensor of the traced graph if it is a constant or is kept


@dataclass(eq=False)
class KeptOperator:
    node: Node
    inputs: list[Value]


@dataclass(eq=False)
class Import:
    """The cells of a kept operator's output, or of an input matrix."""

    tensor: Tensor
    cells: Cells


Step = Operation | KeptOperator | Import


class CellGraph:
    def __init__(self) -> None:
        self.steps: list[Step] = []  # each after those that it depends on
        self.inputs: dict[str, tuple[Tensor, Cells]] = {}
        self.cell_count = 0
        self.sum_terms: dict[bytes, list[np.ndarray]] = {}  # by the cell ids of each sum or output of trees
        self._cells: dict[Node, Cells | None] = {}
        self._cells_by_digest: dict[bytes, Cells | None] = {}
        self._tables: dict[bytes, Any] = {}

    def lift(self, tensor: Tensor) -> Cells | Tensor:
        for dependency in iter_topologically(tensor, self._cells):
            self._cells[dependency.node] = self._lift_node(dependency)
        return self._cells[tensor.node] or tensor

    def allocate(self, *shape: int) -> np.ndarray:
        self.cell_count += prod(shape)
        return np.arange(self.cell_count - prod(shape), self.cell_count).reshape(shape)

    def add_operation(self, operation: Operation, shape: tuple[int, ...], row_axis: int) -> Cells:
        self.steps.append(operation)
        return Cells(operation.outputs.reshape(shape), row_axis, operation.dtype)

    def import_tensor(self, tensor: Tensor, shape: tuple[int, ...], dtype: np.dtype) -> Cells:
        """`shape` has -1 for the row count."""
        cells = Cells(self.allocate(*map(abs, shape)), shape.index(-1), dtype)
        self.steps.append(Import(tensor, cells))
        return cells

    def intern_table(self, table: Any) -> Any:
        """Return the same object for all equal tables."""
        return self._tables.setdefault(_compute_digest(table), table)

    def _lift_node(self, tensor: Tensor) -> Cells | None:
        node = tensor.node
        if node.kind == "constant":
            return None
        if node.kind == "input":
            return self._lift_input(tensor)
        inputs = [None if operand is None else self.lift(operand) for operand in node.inputs]
        if node.kind == "Reshape" and (stacked := _lift_stack(self, node)):
            return stacked
        if node.kind in _LIFTERS and node.outputs == 1 and any(isinstance(value, Cells) for value in inputs):
            digest = _compute_digest([node.kind, node.attributes, *map(_describe_value, inputs)])
            if digest not in self._cells_by_digest:
                self._cells_by_digest[digest] = _LIFTERS[node.kind](self, node, *inputs)
            if cells := self._cells_by_digest[digest]:
                return cells
        if node.kind == "Shape" and node.attributes == {"end": 1} and _has_one_item_per_row(inputs[0]):
            first = next(iter(self.inputs.values()))[1]  # so that no cell is computed only to count the rows
            inputs = [Cells(first.ids.ravel()[:1], 0, first.dtype)]
        self.steps.append(KeptOperator(node, inputs))
        return self.import_tensor(tensor, node.shape, tensor.dtype) if node.shape else None

    def _lift_input(self, tensor: Tensor) -> Cells:
        name, width = (tensor.node.attributes[key] for key in ("name", "width"))
        if name not in self.inputs:
            if width:
                self.inputs[name] = tensor, self.import_tensor(tensor, (-1, width), tensor.dtype)
            else:
                self.inputs[name] = tensor, Cells(self.allocate(1), 0, tensor.dtype)
        return self.inputs[name][1]


def _compute_digest(value: Any) -> bytes:
    return hashlib.blake2b(pickle.dumps(value)).digest()


def _describe_value(value: Value) -> Any:
    if not isinstance(value, Tensor):
        return value and (value.ids.tobytes(), value.ids.shape, value.row_axis)
    return (id(value.node), value.index) if (array := _get_constant(value)) is None else array


def _get_constant(value: Value) -> Any:
    return value.node.attributes["value"] if isinstance(value, Tensor) and value.node.kind == "constant" else None


def _has_one_item_per_row(value: Value, ndim: int | None = None) -> bool:
    """Return whether the first axis of `value` is the rows, and it has `ndim` axes if that is given."""
    return isinstance(value, Cells) and not value.row_axis and len(value.ids) == 1 and ndim in (None, value.ids.ndim)


def _lift_stack(graph: CellGraph, node: Node) -> Cells | None:
    """Lift the first two operators of `column_stack`, whose vectors are equally long."""
    source: Any = node.inputs[0]
    count, shape = len(source.node.inputs), _get_constant(node.inputs[1])
    if source.node.kind != "Concat" or source.node.attributes["axis"] or not np.array_equal(shape, [count, -1]):
        return None
    ids = _import_operands(graph, [graph.lift(vector) for vector in source.node.inputs], 1)
    return ids and Cells(np.stack([cells.ids for cells in ids]), 1, ids[0].dtype)


def _import_operands(graph: CellGraph, values: list[Any], ndim: int) -> Any:
    """Return the cells of the vectors or matrices that a Concat joins. Those that are kept have the same rows."""
    lifted = [value for value in values if isinstance(value, Cells)]
    kept = [value for value in values if isinstance(value, Tensor)]
    if not lifted or not all(_has_one_item_per_row(cells, ndim) for cells in lifted):
        return None
    if any(tensor.node.kind == "constant" or bool(tensor.width) != (ndim == 2) for tensor in kept):
        return None
    return [
        graph.import_tensor(value, (-1, value.width)[:ndim], lifted[0].dtype) if isinstance(value, Tensor) else value
        for value in values
    ]


def _lift_concat(graph: CellGraph, node: Node, *values: Any) -> Cells | None:
    if not all(isinstance(value, Cells) for value in values):
        values = _import_operands(graph, list(values), 2) if node.attributes["axis"] == 1 else ()
    if not values or len({(cells.row_axis, cells.ids.shape[cells.row_axis]) for cells in values}) > 1:
        return None
    axis = node.attributes["axis"] % values[0].ids.ndim
    if axis == values[0].row_axis:
        return None
    return replace(values[0], ids=np.concatenate([cells.ids for cells in values], axis))


def _lift_reshape(_: CellGraph, node: Node, cells: Any, target: Value) -> Cells | None:
    if (shape := _get_constant(target)) is None or -1 not in shape or 0 in shape:
        return None
    axis = shape.tolist().index(-1)
    if cells.block_shape[0] != prod(shape[:axis]) or cells.block_shape[1] % prod(shape[axis + 1 :]):
        return None
    return Cells(cells.ids.reshape(shape), axis, cells.dtype)


def _lift_unsqueeze(_: CellGraph, node: Node, cells: Any, axes: Value) -> Cells | None:
    if (array := _get_constant(axes)) is None or array.size != 1:
        return None
    axis = array.item() % (cells.ids.ndim + 1)
    return Cells(np.expand_dims(cells.ids, axis), cells.row_axis + (axis <= cells.row_axis), cells.dtype)


def _lift_transpose(_: CellGraph, node: Node, cells: Any) -> Cells:
    order = list(node.attributes.get("perm", reversed(range(cells.ids.ndim))))
    return Cells(cells.ids.transpose(order), order.index(cells.row_axis), cells.dtype)


def _lift_gather(graph: CellGraph, node: Node, data: Any, indices: Any) -> Cells | None:
    axis = node.attributes.get("axis", 0)
    if (selection := _get_constant(indices)) is not None:
        if (axis := axis % data.ids.ndim) == data.row_axis or not selection.size:
            return None
        row_axis = data.row_axis + (selection.ndim - 1) * (axis < data.row_axis)
        return Cells(data.ids.take(selection, axis), row_axis, data.dtype)
    if (table := _get_constant(data)) is None or axis or table.ndim > 2 or not table.size:
        return None
    outputs = graph.allocate(indices.ids.size, prod(table.shape[1:]))
    shape = indices.ids.shape + table.shape[1:]
    table = graph.intern_table(table.ravel() if outputs.shape[1] == 1 else table)
    operation = TableRead(
        node, table.dtype, [indices.ids.ravel()], outputs, [], (indices.dtype, table.shape[1:]), table
    )
    return graph.add_operation(operation, shape, indices.row_axis)


def _lift_label_encoder(graph: CellGraph, node: Node, cells: Any) -> Cells:
    """`node` is from `look_up`."""
    attributes = node.attributes
    keys = np.array(attributes["keys_strings"], object) if cells.dtype == object else attributes["keys_tensor"]
    if "values_int64s" in attributes:
        values, default = np.array(attributes["values_int64s"], np.int64), attributes["default_int64"]
    else:
        values, default = attributes["values_tensor"], attributes["default_tensor"].item()
    table, outputs = graph.intern_table((keys, values, default)), graph.allocate(cells.ids.size)
    operation = Lookup(node, values.dtype, [cells.ids.ravel()], outputs, [], (cells.dtype, repr(default)), table)
    return graph.add_operation(operation, cells.ids.shape, cells.row_axis)


def _lift_elementwise(graph: CellGraph, node: Node, *values: Any) -> Cells | None:
    if any(isinstance(value, Tensor) and _get_constant(value) is None for value in values):
        return None
    operands = [value for value in values if isinstance(value, Cells)]
    axis = operands[0].row_axis - operands[0].ids.ndim  # from the end, as broadcasting aligns the last axes
    repeat_count = operands[0].ids.shape[axis]
    if any(cells.row_axis - cells.ids.ndim != axis or cells.ids.shape[axis] != repeat_count for cells in operands):
        return None
    roles = [_get_role(node, index, value) for index, value in enumerate(values)]
    constants = [_get_constant(value) for value, role in zip(values, roles, strict=True) if role is Role.CONSTANT]
    shape = np.broadcast_shapes(*(cells.ids.shape for cells in operands), *(array.shape for array in constants))
    if any(array.ndim >= -axis and array.shape[axis] != 1 for array in constants):
        return None
    if prod(shape) - min(cells.ids.size for cells in operands) > _MAX_BROADCAST_CELLS:
        return None
    if node.kind == "Clip" and any(isinstance(role, Role) for role in roles[1:]):
        return None
    dtype = np.dtype(bool) if node.kind in _BOOLEAN_KINDS else _get_dtype(values[node.kind == "Where"])
    dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"]) if node.kind == "Cast" else dtype
    ids, outputs = [np.broadcast_to(cells.ids, shape).ravel() for cells in operands], graph.allocate(prod(shape))
    if node.kind == "Add" and len(ids) == 2 and dtype in (np.float32, np.float64):
        earlier_terms = graph.sum_terms.get(ids[0].tobytes())
        terms = graph.sum_terms[outputs.tobytes()] = [*(earlier_terms or ids[:1]), ids[1]]
        if earlier_terms:
            summation = Summation(node, dtype, [np.column_stack(terms)], outputs)
            return graph.add_operation(summation, shape, len(shape) + axis)
    arrays = [np.broadcast_to(array, shape).ravel() for array in constants]
    fixed = tuple(_get_constant(role).tobytes() if isinstance(role, Tensor) else role for role in roles)
    variant = (repr(node.attributes), fixed, *(_get_dtype(value) for value in values if value is not None))
    operation = Elementwise(node, dtype, ids, outputs, arrays, variant, roles)
    return graph.add_operation(operation, shape, len(shape) + axis)


def _get_role(node: Node, index: int, value: Value) -> Any:
    """Return the item of `Elementwise.table`. Clip's bounds must be scalars, and Pow is faster with one exponent."""
    if isinstance(value, Cells):
        return Role.OPERAND
    is_fixed = value is None or (index and node.kind in ("Clip", "Pow") and not _get_constant(value).ndim)
    return value if is_fixed else Role.CONSTANT


def _get_dtype(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Cells) else _get_constant(value).dtype


def _lift_reduction(graph: CellGraph, node: Node, cells: Any, axes: Value = None) -> Cells | None:
    is_index = node.kind.startswith("Arg")
    array = np.array(node.attributes.get("axis", 0)) if is_index else _get_constant(axes)
    if array is None or array.size != 1 or (axis := array.item() % cells.ids.ndim) == cells.row_axis:
        return None
    terms, keeps_axis = np.moveaxis(cells.ids, axis, -1), node.attributes.get("keepdims", 1)
    shape = cells.ids.shape[:axis] + (1,) * keeps_axis + cells.ids.shape[axis + 1 :]
    operands, dtype = [terms.reshape(prod(shape), -1)], np.dtype(np.int64) if is_index else cells.dtype
    variant = (cells.dtype, terms.shape[-1], node.attributes.get("select_last_index", 0))
    operation = Reduction(node, dtype, operands, graph.allocate(prod(shape)), [], variant)
    return graph.add_operation(operation, shape, cells.row_axis - (axis < cells.row_axis and not keeps_axis))


def _lift_product(graph: CellGraph, node: Node, left: Any, right: Any) -> Cells | None:
    """Lift a product with constant weights, unless broadcasting would repeat them."""
    is_left_constant = isinstance(right, Cells)
    cells, weights = (right, _get_constant(left)) if is_left_constant else (left, _get_constant(right))
    if weights is None or min(weights.ndim, cells.ids.ndim) < 2:
        return None
    ids, weights = (cells.ids.mT, weights) if is_left_constant else (cells.ids, weights.mT)
    lane_count, (output_count, input_count) = prod(ids.shape[:-1]), weights.shape[-2:]
    row_axis, batch_shape = cells.row_axis - ids.ndim, ids.shape[:-2]
    if row_axis == -1 - is_left_constant or weights.size != lane_count * output_count * input_count:
        return None
    if (
        ids.shape[-2] != 1
        or weights.ndim > ids.ndim
        or np.broadcast_shapes(batch_shape, weights.shape[:-2]) != batch_shape
    ):
        return None
    constants = [weights.reshape(lane_count, output_count, input_count)]
    variant = (output_count, round(2 * log2(input_count)))  # so padding adds at most 41% to the weights
    outputs = graph.allocate(lane_count, output_count)
    operation = Product(node, cells.dtype, [ids.reshape(lane_count, -1)], outputs, constants, variant)
    shape = (*batch_shape, output_count, 1) if is_left_constant else (*batch_shape, 1, output_count)
    return graph.add_operation(operation, shape, cells.row_axis)


def _lift_gemm(graph: CellGraph, node: Node, *values: Value) -> Cells | None:
    if node.attributes or len(values) != 3 or not isinstance(values[0], Cells) or _get_constant(values[2]) is None:
        return None
    product = _lift_product(graph, node, *values[:2])
    return product and _lift_elementwise(graph, Node("Add"), product, values[2])


def _lift_trees(graph: CellGraph, node: Node, cells: Any) -> Cells | None:
    if not _has_one_item_per_row(cells, 2):
        return None
    operand, outputs = (
        cells.ids[:, np.unique(node.attributes["nodes_featureids"])],
        graph.allocate(1, node.attributes["n_targets"]),
    )
    graph.sum_terms[outputs.tobytes()] = [outputs.ravel()]  # folds have different numbers of these to add
    return graph.add_operation(TreeSum(node, cells.dtype, [operand], outputs), outputs.shape, 0)


_LIFTERS: dict[str, Callable[..., Cells | None]] = {
    **dict.fromkeys((*_ARITHMETIC_KINDS, *_BOOLEAN_KINDS), _lift_elementwise),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"), _lift_reduction),
    "Concat": _lift_concat,
    "Gather": _lift_gather,
    "Gemm": _lift_gemm,
    "LabelEncoder": _lift_label_encoder,
    "MatMul": _lift_product,
    "Reshape": _lift_reshape,
    "Transpose": _lift_transpose,
    "TreeEnsemble": _lift_trees,
    "Unsqueeze": _lift_unsqueeze,
}
