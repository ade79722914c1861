"""Tables of what the models compute from the words of a category's label.

That takes hundreds of operators, but depends only on the cell. So it is stored for each level, and the graph runs those
operators only for other cells.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from stackrun.deployment.compiled_graph import BATCH_ROWS, open_session
from stackrun.onnx.serialization import write_model
from stackrun.onnx.subgraphs import is_any_negative, run_while
from stackrun.onnx.tensors import (
    Node,
    Tensor,
    apply_op,
    count_rows,
    hstack,
    iter_topologically,
    look_up,
    make_constant,
    make_input,
    take,
)
from stackrun.schema.definition import Schema

_MAX_TABLE_CELLS = 1_000_000  # for one column, of eight bytes each


def tabulate_text_views(outputs: Iterable[Tensor], schema: Schema) -> None:
    """Edit the graph of `outputs` in place."""
    columns = {column.name: column for column in schema.feature_columns if column.role == "category" and column.view}
    missing = ["", "NA", *(schema.reading.get("missing") or [])]
    for name, matrices in _find_single_input_matrices(outputs).items() if columns else ():
        if name in columns:
            spellings = list(dict.fromkeys([*columns[name].levels, *columns[name].spellings, *missing]))
            if len(spellings) * sum(matrix.width for matrix in matrices) <= _MAX_TABLE_CELLS:
                _tabulate_matrices(matrices, name, np.array(spellings, object))


def _find_single_input_matrices(outputs: Iterable[Tensor]) -> dict[str, list[Tensor]]:
    """Return, by input name, the matrices with a declared shape (rows, columns) that depend on no other input."""
    input_names: dict[Node, frozenset[str]] = {}
    matrices: dict[str, list[Tensor]] = {}
    for output in outputs:
        for tensor in iter_topologically(output, input_names):
            node = tensor.node
            names = frozenset([node.attributes["name"]] if node.kind == "input" else ())
            input_names[node] = names = names.union(
                *(input_names[item.node] for item in node.inputs if item is not None)
            )
            if node.shape[:1] == (-1,) and len(names) == 1:
                matrices.setdefault(min(names), []).append(tensor)
    return matrices


def _replace_input(tensor: Tensor, cells: Tensor) -> Tensor:
    """Return a copy of the graph of `tensor`, with `cells` in place of its only input."""
    copies: dict[Node, Node] = {}

    def get_copy(original: Any) -> Any:
        return (
            original
            if original is None
            else Tensor(copies[original.node], original.dtype, original.width, original.index)
        )

    for node in (dependency.node for dependency in iter_topologically(tensor, copies)):
        copies[node] = cells.node if node.kind == "input" else replace(node, inputs=list(map(get_copy, node.inputs)))
    return get_copy(tensor)


def _tabulate_matrices(matrices: list[Tensor], input_name: str, spellings: np.ndarray) -> None:
    joined = hstack(matrices)
    session = open_session(write_model({input_name + "_": joined}).SerializeToString())
    batches = np.split(spellings, range(BATCH_ROWS, len(spellings), BATCH_ROWS))
    table = np.vstack([session.run(None, {input_name: batch})[0] for batch in batches])

    def fill_unmatched(values: Any, indices: Any, cells: Any) -> tuple[bool, Any, Any, Any]:
        rows = apply_op("Range", 0, count_rows(indices).reshape(), 1).compress(indices < 0)
        return (
            False,
            apply_op("ScatterND", values, rows[:, None], _replace_input(joined, take(cells, rows))),
            indices,
            cells,
        )

    cells = apply_op("Identity", make_input(input_name, object))  # not fused, as the loop needs this layout
    indices = look_up(cells, spellings)
    values = run_while("tokenize", is_any_negative(indices), fill_unmatched, take(table, indices), indices, cells)[0]
    values = values.with_width(joined.width).declare_matrix()
    for matrix, end in zip(matrices, np.cumsum([matrix.width for matrix in matrices]), strict=True):
        vars(matrix.node).update(
            vars(Node("Gather", [values, make_constant(np.arange(end - matrix.width, end))], {"axis": 1}))
        )
