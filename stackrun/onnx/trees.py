"""Decision trees as ONNX's TreeEnsemble, which compares in float64. Binary search and interpolation use it too."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from stackrun.core.tree_arrays import Trees
from stackrun.onnx import tensors
from stackrun.onnx.tensors import Tensor, apply_op, count_rows, fill_nan, hstack, look_up, take, tile_row, where

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6  # node modes
_MISSING_CODE, _UNUSED_CODE = -1, -2  # a membership set contains only integers, and cannot be empty
_MAX_EXACT_INTEGER = 2**24  # in float32
_NODES_PER_OPERATOR = 12_000  # so that a node id takes two bytes, and the nodes fit in the CPU cache


def sum_trees(matrix: Any, trees: Trees, intercept: np.ndarray) -> Any:
    """Return `intercept` plus the leaves that each row of the float64 `matrix` reaches."""
    matrix, codes = _encode_categories(matrix, trees)
    if trees.thresholds.dtype == np.float32:
        # float32 gives a smaller file, but only votes of 0 or 1 are summed exactly in it.
        has_votes = np.isin(trees.leaf_values, (0, 1)).all()
        matrix = matrix.astype(np.float32) if has_votes else round_to_float32(matrix)
    matrix, columns = _copy_columns_for_missing(matrix, trees)
    roots, constant = trees.find_roots(), intercept.astype(float)
    tree_indices, sums = np.repeat(np.arange(len(roots)), trees.split_counts), []
    for leaves in _iter_scalar_leaves(trees):
        root_leaves = leaves[roots[roots >= trees.split_count]]
        np.add.at(constant, root_leaves.imag.astype(int), root_leaves.real)
        splits = _find_nonzero_splits(trees, leaves)
        split_counts = np.bincount(tree_indices[splits], minlength=len(roots))
        operator_indices = (np.cumsum(split_counts + (split_counts > 0)) // _NODES_PER_OPERATOR)[tree_indices[splits]]
        for group in filter(len, np.split(splits, np.flatnonzero(np.diff(operator_indices)) + 1)):
            sums.append(_build_tree_ensemble(matrix, trees, group, roots, columns, codes, leaves))
    if not sums:
        return tile_row(constant, count_rows(matrix))
    total = reduce(np.add, sums).astype(float)
    return total + constant if constant.any() else total


def _encode_categories(matrix: Any, trees: Trees) -> tuple[Any, np.ndarray]:
    """Return a matrix whose categories are small natural numbers, and that number for each of `category_values`."""
    values = trees.category_values
    if ((values >= 0) & (values < _MAX_EXACT_INTEGER) & (values % 1 == 0)).all():
        return matrix, values
    columns, indices = trees.find_categorical_columns(), np.arange(matrix.width)
    categories, indices[columns] = matrix[:, columns], matrix.width + np.arange(len(columns))
    codes = look_up(fill_nan(categories, np.inf), values, default=_UNUSED_CODE - 1).astype(float)
    return hstack([matrix, where(np.isnan(categories), np.nan, codes)])[:, indices], np.arange(len(values), dtype=float)


def _copy_columns_for_missing(matrix: Any, trees: Trees) -> tuple[Any, np.ndarray]:
    """Return `matrix` with more columns, and the column that each split reads.

    NaN fails every test. The splits at which it must pass read a copy of the column, in which it is minus infinity or
    `_MISSING_CODE`. That is smaller and faster than a rule on each node.
    """
    passes = trees.missing_goes_left ^ np.isnan(trees.thresholds)
    copied, columns = np.unique(trees.columns[passes]), trees.columns.copy()
    columns[passes] = matrix.width + np.searchsorted(copied, columns[passes])
    fill_values = np.where(np.isin(copied, trees.find_categorical_columns()), _MISSING_CODE, -np.inf)
    return hstack([matrix, fill_nan(matrix[:, copied], fill_values)]), columns


def _iter_scalar_leaves(trees: Trees) -> Iterator[np.ndarray]:
    """Yield arrays with an item `value + 1j * output index` for each node, as an ONNX leaf has only one value.

    The first array has each leaf's first nonzero value, the second the next, and so on. Few leaves have many.
    """
    values = trees.leaf_values
    first_outputs = np.arange(len(trees.split_counts)) % trees.trees_per_round * values.shape[1]
    leaves, positions = np.nonzero(values)
    items = values[leaves, positions] + 1j * (np.repeat(first_outputs, trees.split_counts + 1)[leaves] + positions)
    ranks = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
    if len(trees.category_sets):
        # onnxruntime merges adjacent membership tests whose leaves have equal values, even for different outputs.
        ranks = positions
    for rank in np.unique(ranks):
        array, has_rank = np.zeros(trees.split_count + len(values), complex), ranks == rank
        array[trees.split_count + leaves[has_rank]] = items[has_rank]
        yield array


def _find_nonzero_splits(trees: Trees, leaves: np.ndarray) -> np.ndarray:
    """Return the splits above a nonzero item of `leaves`. Any other split can be a leaf of zero."""
    is_nonzero, pending = leaves != 0, np.arange(trees.split_count)
    while (has_nonzero_child := np.logical_or(*is_nonzero[trees.children[pending].T])).any():
        is_nonzero[pending[has_nonzero_child]] = True
        pending = pending[~has_nonzero_child]
    return np.flatnonzero(is_nonzero[: trees.split_count])


def _build_tree_ensemble(
    matrix: Any,
    trees: Trees,
    splits: np.ndarray,
    roots: np.ndarray,
    columns: np.ndarray,
    codes: np.ndarray,
    leaves: np.ndarray,
) -> Any:
    """Return the operator for the sorted `splits`. A child that is not among them is its item of `leaves`."""
    is_categorical = np.isnan(trees.thresholds[splits])
    children = np.where(is_categorical[:, None], trees.children[splits, ::-1], trees.children[splits])  # true first
    child_ids, is_leaf = np.searchsorted(splits, children), ~np.isin(children, splits)
    leaves, child_ids[is_leaf] = np.unique(leaves[children[is_leaf]], return_inverse=True)  # equal ones are stored once
    root_ids = np.flatnonzero(np.isin(splits, roots)).tolist()
    leaves = _separate_root_children(child_ids, is_leaf, root_ids, leaves)
    optional: dict[str, Any] = {}
    if is_categorical.any():
        optional["membership_values"] = _list_members(trees, splits[is_categorical], codes).astype(matrix.dtype)
    return apply_op(
        "TreeEnsemble",
        matrix,
        domain=tensors.ML_DOMAIN,
        width=trees.output_count,
        n_targets=trees.output_count,
        tree_roots=root_ids,
        nodes_featureids=columns[splits].tolist(),
        nodes_splits=np.where(is_categorical, 0, trees.thresholds[splits]).astype(matrix.dtype),
        nodes_modes=np.where(is_categorical, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
        nodes_truenodeids=child_ids[:, 0].tolist(),
        nodes_trueleafs=is_leaf[:, 0].astype(int).tolist(),
        nodes_falsenodeids=child_ids[:, 1].tolist(),
        nodes_falseleafs=is_leaf[:, 1].astype(int).tolist(),
        leaf_targetids=leaves.imag.astype(int).tolist(),
        leaf_weights=leaves.real.astype(matrix.dtype),
        **optional,
    )


def _list_members(trees: Trees, splits: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the codes that each of the categorical `splits` sends right, each set followed by NaN."""
    sets = trees.category_sets[np.searchsorted(np.flatnonzero(np.isnan(trees.thresholds)), splits)]
    is_member = np.unpackbits(sets, axis=1, count=len(codes), bitorder="little").view(bool)
    is_member = np.c_[is_member, ~trees.missing_goes_left[splits]]
    is_listed = np.c_[is_member, ~is_member.any(axis=1), np.ones(len(splits), bool)]
    return np.r_[codes, _MISSING_CODE, _UNUSED_CODE, np.nan][is_listed.nonzero()[1]]


def _separate_root_children(
    child_ids: np.ndarray, is_leaf: np.ndarray, roots: Sequence[int], leaves: np.ndarray
) -> np.ndarray:
    """Edit `child_ids` so that no root has equal child ids, and return `leaves` with the copies that this needs.

    onnxruntime below 1.30 takes such a root for a leaf. Leaves and nodes are numbered separately, so the ids can
    also be equal when one child is a leaf and the other is a node.
    """
    extended = list(leaves)
    for root in roots:
        side = is_leaf[root].argmax()
        while child_ids[root, 0] == child_ids[root, 1]:
            extended.append(extended[child_ids[root, side]])
            child_ids[root, side] = len(extended) - 1
    return np.array(extended)


def round_to_float32(matrix: Any) -> Any:
    """Return float64 values with the precision of float32, in which most libraries compare."""
    return matrix.astype(np.float32).astype(float)


def count_edges_below(matrix: Any, edges: Sequence[np.ndarray]) -> Any:
    """Return, for each value, how many of its column's sorted `edges` are smaller. For NaN, return 0."""
    left, thresholds, counts = map(np.concatenate, zip(*map(_build_search_tree, edges), strict=True))
    node_counts = np.array([2 * len(column_edges) + 1 for column_edges in edges])
    columns, missing_goes_left = np.repeat(np.arange(len(edges)), node_counts), np.ones(len(left), bool)
    trees = Trees.from_nodes(node_counts, left, left + 1, columns, thresholds, missing_goes_left, counts, len(edges))
    return sum_trees(matrix, trees, np.zeros(len(edges)))


def _build_search_tree(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each node's left child, threshold and value. A right child follows its sibling."""
    ranges, left_indices = [(0, len(edges))], []
    for low, high in ranges:  # breadth first: the list grows during the loop
        left_indices.append(len(ranges) if low < high else -1)
        ranges += [(low, (low + high) // 2), ((low + high) // 2 + 1, high)] if low < high else []
    lows, highs = np.array(ranges).T
    return np.array(left_indices), np.r_[edges, 0].astype(float)[(lows + highs) // 2], lows[:, None].astype(float)


def interpolate(matrix: Any, curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> Any:
    """Interpolate each column linearly between its sorted points (x, y), as `np.interp` does. NaN stays NaN."""
    offsets = np.cumsum([0] + [len(x) + 1 for x, _ in curves])[:-1]
    segments = (count_edges_below(matrix, [x for x, _ in curves]) + offsets).astype(np.int64)
    with np.errstate(over="ignore"):  # a step between two adjacent floats
        slopes = [np.r_[0, np.nan_to_num(np.diff(y) / np.diff(x), posinf=0, neginf=0), 0] for x, y in curves]
    # Each segment is evaluated from its upper end, at which it is closed.
    x, y = (np.concatenate([np.r_[curve[axis], curve[axis][-1]] for curve in curves]) for axis in (0, 1))
    return take(y, segments) + take(np.concatenate(slopes), segments) * (matrix - take(x, segments))


def _interpolate_vector(vector: Tensor, x: np.ndarray, y: np.ndarray) -> Tensor:
    return interpolate(vector[:, None], [(x, y)])[:, 0]


tensors.NUMPY_OVERRIDES[np.interp] = _interpolate_vector
