"""The form of a lightgbm model that `TreeEnsemble` cannot represent."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs
from stackrun.model.trees import INVERSE_LINKS


@dataclass
class LinearTreeBooster(Form):
    """Trees with a linear model in each leaf, which lightgbm evaluates."""

    model_text: str  # in lightgbm's model format
    inverse_link: str
    divisor: float  # of the raw scores

    @cached_property
    def _booster(self) -> Any:
        from lightgbm import Booster

        return Booster(model_str=self.model_text)

    def compute_outputs(self, matrix: Any) -> Outputs:
        scores = self._booster.predict(matrix, raw_score=True, num_threads=1).reshape(matrix.shape[0], -1)
        return INVERSE_LINKS[self.inverse_link](scores / self.divisor), None

    def estimate_footprint(self) -> Footprint:
        return Footprint.from_trees(self._booster.num_trees(), int(self._booster.feature_importance("split").sum()))

    def find_conversion_obstacle(self) -> str:
        return "lightgbm's linear_tree"
