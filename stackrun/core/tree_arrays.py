"""The decision trees of any library, as flat arrays."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Trees:
    """Consecutive trees. A node index counts all splits and then all leaves, and is larger than its parent's.

    A numeric split sends a value right if, rounded to the dtype of `thresholds`, it is above the threshold.
    A categorical split sends the members of its set right, and any other value left.
    """

    split_counts: np.ndarray  # of each tree, which has one more leaf
    children: np.ndarray  # (splits, 2): the left and the right node
    columns: np.ndarray
    thresholds: np.ndarray  # NaN at a categorical split
    missing_goes_left: np.ndarray
    leaf_values: np.ndarray  # (leaves, values); they are summed in this dtype
    trees_per_round: int = 1  # each tree of a round adds to its own outputs
    category_values: np.ndarray = field(default_factory=lambda: np.empty(0))  # sorted
    # A row for each categorical split, with a little-endian bit for each of `category_values`, and then a zero bit.
    category_sets: np.ndarray = field(default_factory=lambda: np.empty((0, 1), np.uint8))

    @classmethod
    def from_nodes(
        cls,
        node_counts: np.ndarray,
        left: np.ndarray,
        right: np.ndarray,
        columns: np.ndarray,
        thresholds: np.ndarray,
        missing_goes_left: np.ndarray,
        values: np.ndarray,
        trees_per_round: int = 1,
    ) -> Self:
        """Build trees from arrays with an item for each node. Each tree starts with its root.

        `left` and `right` count from that root, and `left` is not positive at a leaf.
        """
        roots, splits = np.cumsum(node_counts) - node_counts, np.flatnonzero(left > 0)
        split_counts = np.diff(np.searchsorted(splits, roots), append=len(splits))
        children = np.column_stack([left[splits], right[splits]]) + np.repeat(roots, split_counts)[:, None]
        is_leaf = np.zeros(len(left), bool)  # a node that pruning has detached is neither a leaf nor a split
        is_leaf[roots] = is_leaf[children] = True
        is_leaf[splits] = False
        leaves, indices = np.flatnonzero(is_leaf), np.empty(len(left), np.int32)
        indices[splits], indices[leaves] = np.arange(len(splits)), len(splits) + np.arange(len(leaves))
        split_fields = columns[splits], thresholds[splits], missing_goes_left[splits]
        return cls(split_counts, indices[children], *split_fields, values.take(leaves, axis=0), trees_per_round)

    def __post_init__(self) -> None:
        dtypes = {"split_counts": np.int32, "children": np.int32, "columns": np.int32, "missing_goes_left": np.bool}
        for name, dtype in dtypes.items():
            object.__setattr__(self, name, np.ascontiguousarray(getattr(self, name), dtype))
        if (np.minimum(*self.children.T) <= np.arange(self.split_count)).any():  # a traversal would never end
            raise ValueError("a tree node precedes its parent")

    def with_categories(
        self, splits: np.ndarray, values: np.ndarray, is_member: np.ndarray, members_go_left: np.ndarray | bool
    ) -> Self:
        """Return a copy in which the sorted `splits` are categorical. `is_member` has the shape (splits, values)."""
        children, thresholds, missing_goes_left = map(np.copy, (self.children, self.thresholds, self.missing_goes_left))
        swapped = splits[np.broadcast_to(members_go_left, splits.shape)]
        children[swapped], missing_goes_left[swapped] = children[swapped, ::-1], ~missing_goes_left[swapped]
        thresholds[splits] = np.nan
        return replace(
            self,
            children=children,
            thresholds=thresholds,
            missing_goes_left=missing_goes_left,
            category_values=values.astype(float),
            category_sets=np.packbits(np.c_[is_member, np.zeros(len(splits), bool)], axis=1, bitorder="little"),
        )

    @property
    def split_count(self) -> int:
        return len(self.columns)

    @property
    def output_count(self) -> int:
        return self.trees_per_round * self.leaf_values.shape[1]

    def find_first_leaves(self) -> np.ndarray:
        """Return each tree's first row of `leaf_values`."""
        return np.cumsum(self.split_counts + 1) - self.split_counts - 1

    def find_roots(self) -> np.ndarray:
        first_splits = np.cumsum(self.split_counts) - self.split_counts
        return np.where(self.split_counts > 0, first_splits, self.split_count + self.find_first_leaves())

    def find_categorical_columns(self) -> np.ndarray:
        return np.unique(self.columns[np.isnan(self.thresholds)])


def tabulate_members(set_indices: np.ndarray, members: np.ndarray, set_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` and `is_member` for `Trees.with_categories`, given the set that each of `members` belongs to."""
    values, value_indices = np.unique(members, return_inverse=True)
    is_member = np.zeros((set_count, len(values)), bool)
    is_member[set_indices, value_indices] = True
    return values, is_member


def round_down(thresholds: np.ndarray, dtype: type) -> np.ndarray:
    """Return thresholds of `dtype` that split the values of that type as `thresholds` do."""
    with np.errstate(over="ignore"):
        rounded: np.ndarray = thresholds.astype(dtype)
    return np.where(rounded > thresholds, np.nextafter(rounded, dtype(-np.inf)), rounded)
