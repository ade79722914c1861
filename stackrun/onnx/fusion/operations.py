"""Operations on cells. Each class writes any number of its instances with a fixed number of operators."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self

import numpy as np

from stackrun.onnx.fusion.storage import Storage, extract_columns, should_extract
from stackrun.onnx.tensors import Node, Tensor, apply_op, look_up, make_constant


@dataclass(eq=False)
class Operation:
    """The first axis of each array is the lanes. A lane's outputs depend only on that lane's operands and constants."""

    node: Node  # of the traced graph
    dtype: np.dtype  # of the outputs
    operands: list[np.ndarray]  # cell ids
    outputs: np.ndarray  # cell ids
    constants: list[np.ndarray] = field(default_factory=list)
    variant: Hashable = None  # operations of one kind are fused only if this is equal
    table: Any = None  # what all lanes share

    def select_lanes(self, lanes: np.ndarray) -> Self:
        operands, constants = ([array[lanes] for array in arrays] for arrays in (self.operands, self.constants))
        return replace(self, operands=operands, constants=constants, outputs=self.outputs[lanes])

    @classmethod
    def write_group(cls, group: Sequence[Any], storage: Storage) -> None:
        """Compute the outputs of `group`, whose operands are in `storage`, and add them to it."""
        raise NotImplementedError


def _join_lanes(group: Sequence[Operation]) -> Operation:
    operands = [np.concatenate(arrays) for arrays in zip(*(member.operands for member in group), strict=True)]
    constants = [np.concatenate(arrays) for arrays in zip(*(member.constants for member in group), strict=True)]
    outputs = np.concatenate([member.outputs for member in group])
    return replace(group[0], operands=operands, constants=constants, outputs=outputs)


def _find_distinct_lanes(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first of each set of bitwise equal lanes, in order, and each lane's index among those."""
    codes = [
        np.unique(column.view(f"u{column.itemsize}") if column.dtype.kind == "f" else column, return_inverse=True)[1]
        for column in columns
    ]
    _, firsts, inverse = np.unique(np.column_stack(codes), axis=0, return_index=True, return_inverse=True)
    return np.sort(firsts), np.argsort(np.argsort(firsts))[inverse.ravel()]


def _pad_last_axis(arrays: Sequence[np.ndarray], mode: Any) -> np.ndarray:
    """Concatenate `arrays`, each extended to the greatest length of their last axes."""
    length = max(array.shape[-1] for array in arrays)
    widths = [[(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])] for array in arrays]
    return np.concatenate([np.pad(array, width, mode) for array, width in zip(arrays, widths, strict=True)])


class Role(Enum):
    OPERAND = auto()
    CONSTANT = auto()


class Elementwise(Operation):
    """`table` has an item for each input of `node`: its `Role`, or a tensor or None to pass as it is."""

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        joined = _join_lanes(group)
        lanes, indices = _find_distinct_lanes([*(storage.addresses[ids] for ids in joined.operands), *joined.constants])
        sources = {
            Role.OPERAND: (storage.read(ids[lanes]) for ids in joined.operands),
            Role.CONSTANT: (_make_column(values[lanes]) for values in joined.constants),
        }
        inputs = [next(sources[item]) if isinstance(item, Role) else item for item in joined.table]
        storage.write(Tensor(replace(joined.node, inputs=inputs), joined.dtype), len(lanes), joined.outputs, indices)


def _make_column(values: np.ndarray) -> Tensor:
    is_uniform = values.tobytes() == values[:1].tobytes() * len(values)
    return make_constant(values[:1, None] if is_uniform else values[:, None])


class Reduction(Operation):
    """Its operand has shape (lanes, terms)."""

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        joined = _join_lanes(group)
        node, terms = joined.node, storage.read(joined.operands[0])
        if node.kind.startswith("Arg"):
            reduced = replace(node, inputs=[terms], attributes=node.attributes | {"axis": 1, "keepdims": 0})
        else:
            reduced = Node(node.kind, [terms, make_constant([1])], {"keepdims": 0})
        storage.write(Tensor(reduced, joined.dtype), len(joined.outputs), joined.outputs)


class Summation(Operation):
    """A chain of additions, whose operand has shape (lanes, terms). CumSum adds in order, so it rounds alike."""

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        terms = _pad_last_axis([member.operands[0] for member in group], "edge").T
        lasts = np.concatenate([np.full(len(member.outputs), member.operands[0].shape[1] - 1) for member in group])
        outputs = np.concatenate([member.outputs for member in group])
        sums = storage.read(terms).cumsum().reshape(terms.size, -1)
        storage.write(sums, terms.size, outputs, lasts * len(outputs) + np.arange(len(outputs)))


class Product(Operation):
    """Its constant, of shape (lanes, outputs, inputs), times its operand, of shape (lanes, inputs)."""

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        weights = _pad_last_axis([member.constants[0] for member in group], "constant")
        inputs = _pad_last_axis([member.operands[0] for member in group], "edge")
        outputs = np.concatenate([member.outputs for member in group])
        if (storage.addresses[inputs] == storage.addresses[inputs[0]]).all():
            # The reshape serves as `hide_transpose`.
            product = apply_op(
                "MatMul", weights.reshape(outputs.size, -1), storage.read(inputs[0]).reshape(inputs.shape[1], -1)
            )
        else:
            product = apply_op("MatMul", weights, storage.read(inputs)).reshape(outputs.size, -1)
        storage.write(product, outputs.size, outputs)


def hide_transpose(factor: Any) -> Any:
    """onnxruntime 1.24 merges a Transpose into the MatMul that follows it, and has no such operator for float64."""
    if factor.node.kind == "constant":
        return factor
    return apply_op("Reshape", factor, apply_op("Shape", factor), allowzero=1)


def _number_tables(group: Sequence[Operation]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct tables of `group`, by identity, and the index of each lane's table."""
    tables = {id(member.table): member.table for member in group}
    numbers = {key: number for number, key in enumerate(tables)}
    counts = [len(member.outputs) for member in group]
    return list(tables.values()), np.repeat([numbers[id(member.table)] for member in group], counts)


class TableRead(Operation):
    """The item of the vector `table`, or the row of the matrix, at each index."""

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        joined, (tables, numbers) = _join_lanes(group), _number_tables(group)
        lanes, lane_indices = _find_distinct_lanes([storage.addresses[joined.operands[0]], numbers])
        indices, width = storage.read(joined.operands[0][lanes]), joined.outputs.shape[1]
        is_extracted = tables[0].ndim == 1 and should_extract(joined.dtype, len(lanes))
        table: Any = tables[0]
        if len(tables) > 1 or is_extracted:
            sizes = np.array([len(table) for table in tables])
            # The remainder turns a negative index into the one that it stands for.
            indices = indices.astype(np.int64) % _make_column(sizes[numbers[lanes]])
            indices = indices + _make_column((np.cumsum(sizes) - sizes)[numbers[lanes]])
            table = apply_op("Concat", *tables, axis=0)  # at load time, so that each is packed on its own
        values = extract_columns(table, indices) if is_extracted else apply_op("Gather", table, indices)
        values = values.transpose(0, 2, 1) if tables[0].ndim > 1 else values
        values = values.reshape(len(lanes) * width, -1) if is_extracted or tables[0].ndim > 1 else values
        storage.write(values, len(lanes) * width, joined.outputs, lane_indices[:, None] * width + np.arange(width))


class Lookup(Operation):
    """`table` is the keys, the values and the default of a LabelEncoder."""

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        joined, (tables, numbers) = _join_lanes(group), _number_tables(group)
        lanes, indices = _find_distinct_lanes([storage.addresses[joined.operands[0]], numbers])
        cells, (keys, values, default) = storage.read(joined.operands[0][lanes]), tables[0]
        if len(tables) > 1:  # number the keys of all tables, and look up that number together with the table's
            all_keys, codes = np.unique(np.concatenate([table[0] for table in tables]), return_inverse=True)
            keys = codes * len(tables) + np.repeat(np.arange(len(tables)), [len(table[0]) for table in tables])
            values = np.concatenate([table[1] for table in tables])
            cells = look_up(cells, all_keys, np.arange(len(all_keys)) * len(tables), -len(tables))
            cells = cells + _make_column(numbers[lanes])
        storage.write(look_up(cells, keys, values, default), len(lanes), joined.outputs, indices)


class TreeSum(Operation):
    """A TreeEnsemble. It has one lane, whose operand is the columns that its splits read, in ascending order.

    Its operators share their input but stay separate, because one with several outputs is slower for each tree.
    """

    @classmethod
    def write_group(cls, group: Sequence[Self], storage: Storage) -> None:
        operands = [member.operands[0][0] for member in group]
        matrix, indices = storage.read_superset(np.concatenate(operands))
        sums = []
        for member, columns in zip(group, np.split(indices, np.cumsum(list(map(len, operands)))[:-1]), strict=True):
            attributes = member.node.attributes
            features = columns[np.unique(attributes["nodes_featureids"], return_inverse=True)[1]].tolist()
            node = replace(member.node, inputs=[matrix], attributes=attributes | {"nodes_featureids": features})
            sums.append(Tensor(node, member.dtype))
        outputs = np.concatenate([member.outputs[0] for member in group])
        joined = apply_op("Concat", *sums, axis=1) if len(sums) > 1 else sums[0]
        storage.write(joined.transpose(1, 0), len(outputs), outputs)
