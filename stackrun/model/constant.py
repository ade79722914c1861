"""A prediction that does not depend on the row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs, is_symbolic, to_dense


@dataclass
class Constant(Form):
    outputs: np.ndarray  # of one row

    def compute_outputs(self, matrix: Any) -> Outputs:
        if not is_symbolic(matrix):
            return np.tile(self.outputs, (matrix.shape[0], 1)), None
        from stackrun.onnx.tensors import count_rows, tile_row

        return tile_row(self.outputs, count_rows(to_dense(matrix))), None

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_weights(self.outputs.size)
