"""A fitted model that carries the user modules which it imports while it predicts."""

from typing import Any

from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows
from stackrun.model.fit import Model
from stackrun.user_code.bundles import ModuleBundle


class BundledModel(Model):
    module_bundle: ModuleBundle

    def predict(self, rows: Rows) -> Predictions:
        with self.module_bundle.install():
            return super().predict(rows)

    def predict_encoded(self, matrix: Any) -> Predictions:
        with self.module_bundle.install():
            return super().predict_encoded(matrix)
