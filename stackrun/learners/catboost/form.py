"""The form of a CatBoost model. CatBoost evaluates its symmetric trees several times faster than `TreeEnsemble`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stackrun.core.extras import import_extra
from stackrun.core.footprint import Footprint
from stackrun.model.form import Form, Outputs, is_symbolic
from stackrun.model.trees import INVERSE_LINKS


@dataclass
class CatBoostModel(Form):
    model_bytes: bytes  # in CatBoost's model format, cbm
    inverse_link: str

    is_histogram_booster = True

    @cached_property
    def booster(self) -> Any:
        import_extra("catboost", ["catboost"], "the model catboost")
        from catboost import CatBoost

        return CatBoost().load_model(blob=self.model_bytes)

    def compute_outputs(self, matrix: Any) -> Outputs:
        if is_symbolic(matrix):
            from stackrun.learners.catboost.conversion import convert_scores

            scores = convert_scores(self, matrix)
        else:
            scores = self.booster.predict(self.to_library_input(matrix), "RawFormulaVal", thread_count=1)
            scores = scores.reshape(matrix.shape[0], -1)
        return INVERSE_LINKS[self.inverse_link](scores), None

    def to_library_input(self, matrix: Any) -> Any:
        """CatBoost accepts category codes only in an integer column. A missing code is -1."""
        if not (indices := self.list_categorical_indices()):
            return matrix
        import pandas as pd  # a dependency of CatBoost

        frame = pd.DataFrame(matrix)
        frame[indices] = np.nan_to_num(matrix[:, indices], nan=-1).astype(np.int64)
        return frame

    def list_categorical_indices(self) -> list[int]:
        return self.booster.get_cat_feature_indices()

    def estimate_footprint(self) -> Footprint:
        leaf_counts, output_count = self.booster.get_tree_leaf_counts(), np.size(self.booster.get_scale_and_bias()[1])
        return Footprint.from_trees(len(leaf_counts), int(leaf_counts.sum()) - len(leaf_counts), output_count)

    def find_conversion_obstacle(self) -> str | None:
        for name, value in self.booster.get_all_params().items():
            if name.endswith(("_ctr", "ctr_description")) and "TargetMeanValue" in str(value):
                return f"TargetMeanValue in CatBoost's {name}"
        return None
