"""The protocol of a feature kind.

A kind is one module in this package, listed in `config/registry/features.py`. It defines
`fit_blocks(training: TrainingSet) -> Iterator[Block]`, which is called for every fit and yields nothing if
`training.recipe` does not ask for the kind. A block's transformer is a `Transformer`. `TrainingSet.fit_block` makes
one from scikit-learn's.

Runs pickle a `Transformer`, so `predict` imports its module. Import what only fitting or ONNX needs inside functions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stackrun.model.fit import Encoder

Blocks = list[Any]  # the column blocks of a matrix of tensors, as in `onnx.matrices`


class InputNames(NamedTuple):
    """The names of the columns of `Rows.values` and `Rows.texts`."""

    values: list[str]
    texts: list[str]


class Transformer:
    """A fitted transformer. Its fields are the stored state, and its column indices are local to the fit's features."""

    def transform(self, inputs: Any) -> Any:
        """Return a matrix with one row for each row of `inputs`, which `Block.columns` selects."""
        raise NotImplementedError

    def get_feature_names_out(self, names: Any) -> Any:
        """Return a name for each output column. It must contain the name of each input that the column depends on.

        `names` is `InputNames` if `transform` takes `Rows`, and otherwise a sequence of strings.
        """
        raise NotImplementedError

    def to_onnx(self, inputs: Any) -> Any:
        """Return the output for tensor `inputs`, as a block of `onnx.matrices`. By default, trace `transform`."""
        return self.transform(inputs)

    def convert_blocks(self, blocks: Blocks) -> Blocks:
        """Return the output for the matrix `blocks`. Override this, and not `to_onnx`, to keep a block sparse."""
        from stackrun.onnx.matrices import to_dense

        return [self.to_onnx(to_dense(blocks))]


def iter_transformers(value: Any) -> Iterator[Transformer]:
    """Yield every transformer in an encoder, a transformer or a sequence, also those that are nested in others."""
    if isinstance(value, Transformer):
        yield value
    if isinstance(value, Transformer | Encoder):
        value = list(vars(value).values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from iter_transformers(item)


@dataclass(frozen=True)
class Block:
    """A fitted transformer, and its output for the training rows."""

    # The transformer's input: these columns of `Rows.values`, this column of `Rows.texts`, or for None the `Rows`.
    columns: list[int] | int | None
    transformer: Transformer | None  # None passes the columns through
    encoded: Any


@dataclass
class Standardized(Transformer):
    """The output of `inner`, centered and scaled. A missing value becomes 0."""

    inner: Transformer
    center: np.ndarray
    scale: np.ndarray

    def transform(self, rows: Any) -> np.ndarray:
        return self.standardize(self.inner.transform(rows))

    def standardize(self, matrix: np.ndarray) -> np.ndarray:
        return np.nan_to_num((matrix - self.center) / self.scale)

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        return self.inner.get_feature_names_out(names)

    def to_onnx(self, rows: Any) -> Any:
        from stackrun.onnx.matrices import KeyColumns, to_dense

        block = self.inner.to_onnx(rows)
        if isinstance(block, KeyColumns):  # the trees that get standardized columns compare in float32 too
            return KeyColumns(block.keys, block.key, self.standardize(block.table).astype(np.float32).astype(float))
        return self.standardize(to_dense([block]))
