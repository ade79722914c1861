"""Evaluate `Trees` on arrays.

treelite's evaluator takes 2 to 10 times as long as the training libraries, and those import scikit-learn. So there
are two vectorized algorithms here, which find the same leaves: a traversal, and bitsets for many rows in small trees.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from stackrun.core.tree_arrays import Trees

# The temporary arrays should fit in the CPU cache, and each call of numpy should release the GIL for a while.
_BLOCK_ROWS, _MIN_BLOCK_ROWS, _BLOCK_CELLS = 2**14, 64, 2**21
_BLOCK_PATHS = 2**15  # pairs of a tree and a row
_BLOCK_BITSETS, _BLOCK_THRESHOLDS = 1024, 32
_LEVELS_PER_CHECK, _MIN_ACTIVE_FRACTION = 3, 0.7  # below that fraction, a traversal drops the finished paths
_MIN_ROWS_FOR_BITSETS, _MAX_LEAVES_FOR_BITSETS, _MAX_TESTS_PER_TREE = 500, 256, 100
_MAX_TEST_BITS = 2**29
_MIN_SUMS_FOR_LOOP = 256


class TreeEvaluator:
    """It changes no state but its cached properties, so threads may share it."""

    def __init__(self, trees: Trees) -> None:
        self.trees, self.roots = trees, trees.find_roots()
        is_used, is_categorical = np.bincount(trees.columns) > 0, np.isnan(trees.thresholds)
        # An input is a column that some split reads.
        self.source_columns = np.flatnonzero(is_used)
        self.inputs = (np.cumsum(is_used, dtype=np.int32) - 1).take(trees.columns)
        self.categorical_inputs = np.unique(self.inputs[is_categorical])
        self.set_indices = np.cumsum(is_categorical, dtype=np.int32) - 1 if len(trees.category_sets) else self.inputs
        # An index past the splits is clipped to the last item, so a leaf's child is 0, and no larger than the leaf.
        self._children = np.append(trees.children, np.int32(0))

    def sum_leaves(self, matrix: Any, intercept: np.ndarray, read_values: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Return `intercept` plus the leaves that each row reaches. They are added in order, in any batch.

        `read_values` converts some rows of `matrix`, with only the `source_columns`, to a dense array.
        """
        trees, row_count = self.trees, matrix.shape[0]
        find_leaves = self._traverse
        block_rows = min(_BLOCK_ROWS, _BLOCK_CELLS // max(len(self.source_columns), 16 * trees.output_count))
        if row_count >= _MIN_ROWS_FOR_BITSETS and (bitsets := self._bitset_evaluator):
            find_leaves, block_rows = bitsets.find_leaves, min(block_rows, _MAX_TEST_BITS // bitsets.test_count)
        block_count = -(-row_count // max(block_rows, _MIN_BLOCK_ROWS))
        sums = np.empty((row_count, trees.output_count))
        for block in range(block_count):
            rows = slice(block * row_count // block_count, (block + 1) * row_count // block_count)
            values = self._encode_inputs(read_values(matrix[rows][:, self.source_columns]))
            total = np.empty((trees.trees_per_round, values.shape[1], trees.leaf_values.shape[1]), intercept.dtype)
            total[:] = intercept.reshape(trees.trees_per_round, 1, -1)
            for leaves in find_leaves(values):
                _add_rounds(total, trees.leaf_values, leaves.reshape(-1, *total.shape[:2]))
            sums[rows] = total.transpose(1, 0, 2).reshape(values.shape[1], -1)
        return sums

    def count_block_trees(self, tree_count: int) -> int:
        """Round `tree_count` down to whole rounds, and to at least one."""
        return max(tree_count // self.trees.trees_per_round, 1) * self.trees.trees_per_round

    def _encode_inputs(self, rows: np.ndarray) -> np.ndarray:
        """Return an array of shape (inputs, rows), in which a category is its index in `category_values`."""
        with np.errstate(over="ignore"):
            values = np.array(rows.T, self.trees.thresholds.dtype, order="C")
        if len(self.categorical_inputs):
            known, categories = self.trees.category_values, rows.T[self.categorical_inputs]
            codes = np.searchsorted(known, categories)
            codes[np.append(known, np.nan)[codes] != categories] = len(known)
            values[self.categorical_inputs] = np.where(np.isnan(categories), np.nan, codes)
        return values

    def _traverse(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the leaf of each tree and row, in blocks of trees. All paths of a block descend together."""
        split_count, row_count, has_missing = self.trees.split_count, values.shape[1], bool(np.isnan(values).any())
        block_trees = self.count_block_trees(_BLOCK_PATHS // row_count)
        for start in range(0, len(self.roots), block_trees):
            nodes = np.repeat(self.roots[start : start + block_trees], row_count)
            rows = np.tile(np.arange(row_count), len(nodes) // row_count)
            paths, end_nodes = np.arange(len(nodes)), np.empty_like(nodes)
            while active_count := np.count_nonzero(is_active := nodes < split_count):
                if active_count < _MIN_ACTIVE_FRACTION * len(nodes):
                    end_nodes[paths], active = nodes, np.flatnonzero(is_active)
                    nodes, rows, paths = (array.take(active, mode="clip") for array in (nodes, rows, paths))
                for _ in range(_LEVELS_PER_CHECK):
                    nodes = self._descend(nodes, rows, values, has_missing)
            end_nodes[paths] = nodes
            yield end_nodes - split_count

    def _descend(self, nodes: np.ndarray, rows: np.ndarray, values: np.ndarray, has_missing: bool) -> np.ndarray:
        """Return the child of each of `nodes` that its row goes to. A leaf stays."""
        trees, indices = self.trees, self.inputs.take(nodes, mode="clip").astype(np.intp)
        indices *= values.shape[1]
        indices += rows
        node_values, thresholds = values.take(indices, mode="clip"), trees.thresholds.take(nodes, mode="clip")
        goes_right = node_values > thresholds
        if len(self.categorical_inputs) and len(paths := np.isnan(thresholds).nonzero()[0]):
            codes = np.fmax(node_values[paths], 0).astype(np.intp)
            set_indices = self.set_indices.take(nodes[paths], mode="clip")
            goes_right[paths] = trees.category_sets[set_indices, codes >> 3] >> (codes & 7) & 1
        if has_missing:
            paths = np.isnan(node_values).nonzero()[0]
            goes_right[paths] = ~trees.missing_goes_left.take(nodes[paths], mode="clip")
        np.add(nodes, nodes, out=indices)
        indices += goes_right
        return np.maximum(nodes, self._children.take(indices, mode="clip"), out=indices)

    @cached_property
    def _bitset_evaluator(self) -> _BitsetEvaluator | None:
        """None if a traversal is faster."""
        if not 0 < self.trees.split_counts.max() < _MAX_LEAVES_FOR_BITSETS:
            return None
        evaluator = _BitsetEvaluator(self)
        return evaluator if evaluator.threshold_count <= _MAX_TESTS_PER_TREE * len(self.roots) else None


def _add_rounds(total: np.ndarray, leaf_values: np.ndarray, leaves: np.ndarray) -> None:
    """Add `leaf_values` at `leaves` to `total`, round by round. The order of `sum` would depend on the shape."""
    if total.size < _MIN_SUMS_FOR_LOOP:
        values = leaf_values.take(leaves, axis=0)
        values[0] += total
        total[:] = values.cumsum(axis=0)[-1]
    else:
        for round_leaves in leaves:
            total += leaf_values.take(round_leaves, axis=0, mode="clip")


class _BitsetEvaluator:
    """Passes sets of rows down the trees, with a bit for each row. Splits with the same test share its result.

    Each tree has a slot for each leaf. The rows of a node are in the slot of its leftmost leaf, so a split only moves
    the rows that go right.
    """

    def __init__(self, parent: TreeEvaluator) -> None:
        trees, self._count_block_trees = parent.trees, parent.count_block_trees
        self._categorical_inputs, self._first_leaves = set(parent.categorical_inputs), trees.find_first_leaves()
        test_indices = self._list_tests(parent)
        missing_indices = np.where(trees.missing_goes_left, len(parent.source_columns), parent.inputs)

        self._slot_count = 1 << int(trees.split_counts.max()).bit_length()
        leaf_offsets = np.arange(len(parent.roots)) * self._slot_count - self._first_leaves
        leaf_slots = np.arange(len(trees.leaf_values)) + np.repeat(leaf_offsets, trees.split_counts + 1)
        leftmost = np.r_[trees.children[:, 0], trees.split_count + np.arange(len(leaf_slots))]
        while leftmost.min() < trees.split_count:
            leftmost = leftmost[leftmost]
        slots = leaf_slots[leftmost - trees.split_count]

        self._blocks = []  # the first tree, the slots of the roots, and the splits at each depth
        block_trees = parent.count_block_trees(_BLOCK_BITSETS // max(self._slot_count, 32))
        for start in range(0, len(parent.roots), block_trees):
            nodes, first_slot = parent.roots[start : start + block_trees], start * self._slot_count
            levels: list[tuple[np.ndarray, ...]] = []
            self._blocks.append((start, slots[nodes] - first_slot, levels))
            while len(nodes := nodes[nodes < trees.split_count]):
                sources, targets = slots[trees.children[nodes].T] - first_slot
                levels.append((sources, targets, test_indices[nodes], missing_indices[nodes]))
                nodes = trees.children[nodes].ravel()

    def _list_tests(self, parent: TreeEvaluator) -> np.ndarray:
        """Collect the distinct thresholds, or the category sets, of each input. Return each split's test index."""
        self._tests, self.test_count, self.threshold_count = [], 0, 0
        test_indices, order = np.empty(len(parent.inputs), np.intp), np.argsort(parent.inputs, kind="stable")
        for index, splits in enumerate(np.split(order, np.cumsum(np.bincount(parent.inputs))[:-1])):
            if index in self._categorical_inputs:
                tests, indices = parent.trees.category_sets[parent.set_indices[splits]], np.arange(len(splits))
                self._tests.append((index, tests))
            else:
                tests, indices = np.unique(parent.trees.thresholds[splits], return_inverse=True)
                self._tests += [(index, part) for part in np.array_split(tests, 1 + len(tests) // _BLOCK_THRESHOLDS)]
                self.threshold_count += len(tests)
            test_indices[splits] = self.test_count + indices
            self.test_count += len(tests)
        return test_indices

    def _run_tests(self, values: np.ndarray) -> np.ndarray:
        """Return the bitset of the rows that each test sends right. It includes no missing value."""
        results, start = np.empty((self.test_count, values.shape[1] // 8), np.uint8), 0
        for index, tests in self._tests:
            if index in self._categorical_inputs:
                # The rows of different codes are disjoint, so their union is a sum, which is exact for 16 bits.
                codes = np.unique(values[index][~np.isnan(values[index])])
                code_rows = np.packbits(values[index] == codes[:, None], axis=1).view(np.uint16)
                is_member = np.unpackbits(tests, axis=1, bitorder="little")[:, codes.astype(np.intp)]
                bitsets = (is_member.astype(np.float32) @ code_rows.astype(np.float32)).astype(np.uint16).view(np.uint8)
            else:
                bitsets = np.packbits(values[index] > tests[:, None], axis=1)
            results[start : start + len(tests)] = bitsets
            start += len(tests)
        return results.view(np.uint64)

    def find_leaves(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the same as `TreeEvaluator._traverse`."""
        row_count = values.shape[1]
        values = np.pad(values, ((0, 0), (0, -row_count % 64)))
        results = self._run_tests(values)
        missing_rows = np.pad(np.packbits(np.isnan(values), axis=1), ((0, 1), (0, 0))).view(np.uint64)
        has_missing, step = missing_rows.any(), self._count_block_trees(_BLOCK_PATHS // row_count)
        for start, root_slots, levels in self._blocks:
            slots = np.zeros((len(root_slots) * self._slot_count, results.shape[1]), np.uint64)
            slots[root_slots] = np.iinfo(np.uint64).max
            for sources, targets, test_indices, missing_indices in levels:
                node_rows, moved_rows = slots.take(sources, axis=0), results.take(test_indices, axis=0)
                if has_missing:
                    moved_rows |= missing_rows.take(missing_indices, axis=0)
                moved_rows &= node_rows
                node_rows ^= moved_rows
                slots[sources], slots[targets] = node_rows, moved_rows
            leaves = _find_slot_indices(slots.reshape(len(root_slots), self._slot_count, -1), row_count)
            first_leaves = self._first_leaves[start : start + len(leaves), None]
            for index in range(0, len(leaves), step):
                yield leaves[index : index + step] + first_leaves[index : index + step]


def _find_slot_indices(slots: np.ndarray, row_count: int) -> np.ndarray:
    """Return, for each tree and row, the index of the slot that contains the row. It is found from the highest bit."""
    indices = np.zeros((len(slots), row_count), np.uint8)
    while half := slots.shape[1] // 2:
        upper_rows = np.bitwise_or.reduce(slots[:, half:], axis=1)
        indices += indices
        indices |= np.unpackbits(upper_rows.view(np.uint8), axis=1, count=row_count)
        slots = slots[:, :half] | slots[:, half:]
    return indices
