"""The adapter for stackrun's Gaussian process."""

from typing import Any

from stackrun.features.recipe import Recipe
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, get_class_key
from stackrun.learners.gaussian_process.basis import MAX_COLUMNS
from stackrun.learners.gaussian_process.estimators import GaussianProcessClassifier, GaussianProcessRegressor
from stackrun.model.fit import Model
from stackrun.model.form import Form


class GaussianProcessAdapter(Adapter):
    library = "stackrun"

    def supports_class(self, estimator_class: type) -> bool:
        return issubclass(estimator_class, GaussianProcessClassifier | GaussianProcessRegressor)

    def validate(self, estimator: Any) -> None:
        estimator.validate_params()

    def get_target_rule(self, estimator: Any) -> TargetRule:
        return "standard"

    def estimate_width_factor(self, recipe: Recipe, row_count: int, class_count: int) -> float:
        return 0.85 + min(recipe.estimate_width(row_count, class_count), MAX_COLUMNS) / 130

    def estimate_fitted_bytes(self, estimator: Any, row_count: int, class_count: int) -> int:
        return 3 * 8 * estimator.count_points(row_count) ** 2  # copies of the covariance matrix

    def reduce(self, model: Model) -> Form | str:
        is_exact_class = get_class_key(model.estimator) == "stackrun.GaussianProcess"
        return model.estimator.form_ if is_exact_class else super().reduce(model)
