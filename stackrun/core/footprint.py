"""A model's inference cost, estimated from its structure. Unlike a timing, it is the same on every machine.

The rates are those of a shipped ONNX file for one row on one core, which `benchmarks/shipping.py` compares.
"""

import math
from dataclasses import dataclass

_SPLIT_BYTES, _NUMBER_BYTES = 26, 4
_LEVEL_NS, _PRODUCT_NS, _DISTANCE_NS = 25.0, 0.1, 30.0  # per tree level, multiply-add, and kernel or ranking
_FLOAT64_PRODUCT_NS = 0.6  # onnxruntime has no fast path for one row in float64
_CACHED_DEPTH, _CACHE_MISS_NS = 7, 70.0  # the nodes below this level are seldom in the CPU cache
_DEPTH_FACTOR = 1.3  # a tree's mean depth, relative to a balanced tree
_BYTES_PER_NS = 25  # so 25 MB count as much as a millisecond for each row


@dataclass(frozen=True)
class Footprint:
    bytes: float = 0.0
    nanoseconds: float = 0.0  # for one row
    shared_nanoseconds: float = 0.0  # of operators that serve any number of fits, such as those that find group keys

    def __add__(self, other: Footprint) -> Footprint:
        shared = max(self.shared_nanoseconds, other.shared_nanoseconds)
        return Footprint(self.bytes + other.bytes, self.nanoseconds + other.nanoseconds, shared)

    def scale(self, factor: float) -> Footprint:
        """Return the footprint of `factor` times as many fits."""
        return Footprint(factor * self.bytes, factor * self.nanoseconds, self.shared_nanoseconds)

    @property
    def cost(self) -> float:
        """Size and unshared time as one number, in nanoseconds."""
        return self.nanoseconds + self.bytes / _BYTES_PER_NS

    @property
    def is_known(self) -> bool:
        return self.bytes < UNKNOWN_FOOTPRINT.bytes

    @classmethod
    def from_trees(cls, trees: int, splits: int, leaf_values: float = 1, members: int = 0) -> Footprint:
        """`splits` and `members`, which are the levels that categorical splits list, are totals over all trees.

        `leaf_values` is the mean number of values in a leaf. ONNX has a copy of the tree for each.
        """
        depth = _DEPTH_FACTOR * math.log2(1 + splits / max(trees, 1))
        path_nanoseconds = _LEVEL_NS * depth + _CACHE_MISS_NS * max(depth - _CACHED_DEPTH, 0)
        if members:  # onnxruntime then uses a slower loop, and compares a level with each member in turn
            path_nanoseconds *= 1.25 + 0.3 * members / splits
        numbers = (splits + trees) * leaf_values + 2 * members
        return cls(_SPLIT_BYTES * splits + _NUMBER_BYTES * numbers, trees * leaf_values * path_nanoseconds)

    @classmethod
    def from_weights(cls, count: int) -> Footprint:
        """`count` is the number of coefficients or lookup entries."""
        return cls(_NUMBER_BYTES * count, _PRODUCT_NS * count)

    @classmethod
    def from_stored_rows(cls, rows: int, columns: int) -> Footprint:
        """`rows` are support vectors or neighbors, and a prediction computes the distance to each."""
        return cls(2 * _NUMBER_BYTES * rows * columns, rows * (_DISTANCE_NS + _FLOAT64_PRODUCT_NS * columns))


UNKNOWN_FOOTPRINT = Footprint(1e12, 1e9)  # of an external model that records none; above any real model
