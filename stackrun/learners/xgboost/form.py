"""The form of xgboost's linear booster."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs, is_symbolic, to_dense
from stackrun.model.trees import INVERSE_LINKS


@dataclass
class LinearBooster(Form):
    """A linear model of inputs that are rounded to float32, to which a missing value adds nothing."""

    weights: np.ndarray  # (columns, scores)
    intercept: np.ndarray
    inverse_link: str
    missing_value: float  # besides NaN

    def compute_outputs(self, matrix: Any) -> Outputs:
        if is_symbolic(matrix) or isinstance(matrix, np.ndarray):
            matrix = self._fill_missing(to_dense(matrix))
        else:
            matrix = type(matrix)((self._fill_missing(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
        return INVERSE_LINKS[self.inverse_link](matrix @ self.weights + self.intercept), None

    def _fill_missing(self, values: Any) -> Any:
        values = values.astype(np.float32).astype(float)
        return np.where(np.isnan(values) | (values == self.missing_value), 0.0, values)

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_weights(self.weights.size)
