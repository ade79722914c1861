"""Order the steps of a `CellGraph` so that similar operations are ready together, and write them as tensors."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stackrun.onnx.fusion.lifting import CellGraph, Import, KeptOperator, Step, Value
from stackrun.onnx.fusion.operations import Operation, Product, Summation, TreeSum, hide_transpose
from stackrun.onnx.fusion.storage import Cells, Storage
from stackrun.onnx.tensors import Node, Tensor, apply_op, count_rows

_MAX_FUSED_WIDTH = 600  # of a product; copying the cells of wider ones, such as kernels, costs more than fusion saves


def fuse_operators(outputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the fused form of `outputs`, and the inputs of the traced graph, both by name.

    The first axis of each input and output must be the rows. If the inputs are vectors, they may have zero rows.
    """
    graph = CellGraph()
    values = {name: graph.lift(tensor) for name, tensor in outputs.items()}
    storage, nodes = Storage(graph.cell_count), dict[Node, Node]()

    def read(value: Value) -> Any:
        if isinstance(value, Cells):
            return storage.read_tensor(value)
        if value is None or value.node not in nodes:
            return value
        return Tensor(nodes[value.node], value.dtype, value.width, value.index)

    row_count = _write_vector_inputs(graph, storage)
    for group in _iter_groups(_select_used_steps(graph, list(values.values())), graph.cell_count):
        match step := group[0]:
            case KeptOperator():
                operands = map(read, step.inputs)
                nodes[step.node] = replace(
                    step.node, inputs=list(map(hide_transpose, operands) if step.node.kind == "MatMul" else operands)
                )
            case Import():
                storage.write_tensor(read(step.tensor), step.cells)
            case _:
                step.write_group(group, storage)
    fused = {name: read(value) for name, value in values.items()}
    if row_count is not None:
        fused = {name: apply_op("Slice", tensor, [0], row_count) for name, tensor in fused.items()}
    inputs = {name: tensor for name, (tensor, _) in graph.inputs.items()}
    return {name: tensor.with_width(outputs[name].width) for name, tensor in fused.items()}, inputs


def _write_vector_inputs(graph: CellGraph, storage: Storage) -> Tensor | None:
    """Store them with one row if they have none, which several operators reject. Return their true row count."""
    by_dtype: dict[np.dtype, list[tuple[Tensor, Cells]]] = defaultdict(list)
    for tensor, cells in graph.inputs.values():
        if cells.ids.ndim == 1:
            by_dtype[cells.dtype].append((tensor, cells))
    row_count = None
    for dtype, inputs in by_dtype.items():
        row_count, count = count_rows(inputs[0][0]) if row_count is None else row_count, len(inputs)
        padding = apply_op("Slice", np.full(count, "" if dtype == np.object_ else 0, dtype), row_count * count, [count])
        matrix = apply_op("Concat", *(tensor for tensor, _ in inputs), padding, axis=0).reshape(count, -1)
        storage.write(matrix, count, np.concatenate([cells.ids for _, cells in inputs]))
    return row_count


def _list_operands(step: Step) -> Sequence[np.ndarray | Node]:
    """Return the cell ids and the nodes of the traced graph that `step` reads."""
    if isinstance(step, Operation):
        return step.operands
    return _to_operands([step.tensor] if isinstance(step, Import) else step.inputs)


def _to_operands(values: Sequence[Value]) -> list[np.ndarray | Node]:
    return [value.ids if isinstance(value, Cells) else value.node for value in values if value is not None]


def _select_used_steps(graph: CellGraph, outputs: Sequence[Value]) -> list[tuple[Step, Hashable]]:
    """Return the steps and lanes on which `outputs` depend, each with the key by which it is grouped."""
    is_used, used_nodes, used_steps = np.zeros(graph.cell_count, bool), set[Node](), []

    def mark_used(operands: Sequence[np.ndarray | Node]) -> None:
        for operand in operands:
            if isinstance(operand, Node):
                used_nodes.add(operand)
            else:
                is_used[operand] = True

    mark_used(_to_operands(outputs))
    for step, key in reversed(list(_iter_group_keys(graph))):
        if isinstance(step, Operation):
            lanes = is_used[step.outputs].reshape(len(step.outputs), -1).any(axis=1)
            if not lanes.any():
                continue
            step = step if lanes.all() else step.select_lanes(lanes)
        elif not (is_used[step.cells.ids].any() if isinstance(step, Import) else step.node in used_nodes):
            continue
        mark_used(_list_operands(step))
        used_steps.append((step, key))
    return used_steps[::-1]


def _iter_group_keys(graph: CellGraph) -> Iterator[tuple[Step, Hashable]]:
    """Operations have the same key if they end the same chain, in which each reads the whole output of the last.

    A fused chain then needs no operator between its links. Fusing any two additions would save one operator, and add
    several that join and split their cells.
    """
    chains: dict[object, int] = {}
    chains_by_outputs: dict[bytes, int] = {}
    for step in graph.steps:
        if not isinstance(step, Operation):
            yield step, step
            continue
        predecessors = [] if isinstance(step, TreeSum | Summation) else step.operands
        links = tuple(chains_by_outputs.get(ids.tobytes()) for ids in predecessors)
        is_wide = isinstance(step, Product) and max(step.constants[0].shape[1:]) > _MAX_FUSED_WIDTH
        chain = chains.setdefault(step if is_wide else (type(step), step.node.kind, step.dtype, links), len(chains))
        if not isinstance(step, TreeSum | Summation):  # folds differ in whether they have a sum of trees
            chains_by_outputs[step.outputs.tobytes()] = chain
        yield step, (chain, step.variant)


def _iter_groups(steps: Sequence[tuple[Step, Hashable]], cell_count: int) -> Iterator[list[Any]]:
    """List scheduling: take the ready step that is furthest from the outputs, with all ready steps of its key."""
    cell_owners, node_owners = np.full(cell_count, -1), dict[Node, int]()
    consumers: list[list[int]] = [[] for _ in steps]
    pending_counts = []
    for index, (step, _) in enumerate(steps):
        producers = set[int]()
        for operand in _list_operands(step):
            producers.update([node_owners.get(operand, -1)] if isinstance(operand, Node) else cell_owners[operand].flat)
        for producer in producers - {-1}:
            consumers[producer].append(index)
        pending_counts.append(len(producers - {-1}))
        if isinstance(step, KeptOperator):
            node_owners[step.node] = index
        else:
            cell_owners[step.cells.ids if isinstance(step, Import) else step.outputs] = index
    heights = [0] * len(steps)
    for index in reversed(range(len(steps))):
        heights[index] = 1 + max((heights[consumer] for consumer in consumers[index]), default=0)
    ready: dict[Hashable, list[int]] = defaultdict(list)
    priorities: dict[Hashable, int] = defaultdict(int)
    newly_ready = [index for index, count in enumerate(pending_counts) if not count]
    while newly_ready or ready:
        for index in newly_ready:
            key = steps[index][1]
            ready[key].append(index)
            priorities[key] = max(priorities[key], heights[index])
        key = max(priorities, key=priorities.__getitem__)
        del priorities[key]
        group, newly_ready = sorted(ready.pop(key)), []
        yield [steps[index][0] for index in group]
        for consumer in (consumer for index in group for consumer in consumers[index]):
            pending_counts[consumer] -= 1
            newly_ready += [consumer] * (not pending_counts[consumer])
