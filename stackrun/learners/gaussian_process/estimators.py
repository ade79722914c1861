"""Gaussian process estimators. scikit-learn's need time and memory of rows^2 x columns for each gradient."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from stackrun.core.predictions import encode_one_hot
from stackrun.learners.gaussian_process.basis import fit_basis
from stackrun.learners.gaussian_process.hyperparameters import NEIGHBOR_BATCH_PERIODS, fit_covariance
from stackrun.learners.gaussian_process.posterior import Posterior
from stackrun.model.gaussian_process import IndicatorCalibrator, compute_soft_log

_MAX_HYPERPARAMETER_ROWS = 5000
_MIN_RELATIVE_WEIGHT = 1e-12  # a lighter row would have an infinite noise variance
_PARAM_RANGES = {"steps": (1, 10_000), "batch_size": (2, 2000), "max_points": (2, 10_000)}


class _GaussianProcess(BaseEstimator):
    """A Gaussian process whose input warping, length scales and noise are learned by gradient descent.

    It is exact for up to `max_points` rows. Above that, half as many random rows are its inducing points.
    """

    _default_objective: ClassVar[str]

    def __init__(
        self,
        objective: str = "auto",
        steps: int = 100,
        batch_size: int = 192,
        max_points: int = 4000,
        random_state: int | None = None,
    ) -> None:
        self.objective = objective
        self.steps = steps
        self.batch_size = batch_size
        self.max_points = max_points
        self.random_state = random_state

    def validate_params(self) -> None:
        if self.objective not in (objectives := ["auto", *NEIGHBOR_BATCH_PERIODS]):
            raise ValueError(f"'objective' must be one of {', '.join(objectives)}, not {self.objective!r}.")
        for name, (minimum, maximum) in _PARAM_RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
                raise ValueError(f"{name!r} must be an integer from {minimum} to {maximum:,}, not {value!r}.")

    def count_points(self, row_count: int) -> int:
        return row_count if row_count <= self.max_points else self.max_points // 2

    def _fit_posterior(
        self, X: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None
    ) -> tuple[Posterior, float]:
        """Set `form_`. Return the posterior of the standardized `targets`, and their standard deviation."""
        self.validate_params()
        random = np.random.default_rng(self.random_state)
        weights = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, float)
        order = random.permutation(np.flatnonzero(weights > _MIN_RELATIVE_WEIGHT * weights.max()))
        inputs, targets, weights = X[order], targets[order], weights[order] / weights[order].mean()
        mean = np.average(targets, axis=0, weights=weights)
        scale = float(np.sqrt(np.average((targets - mean) ** 2, axis=0, weights=weights).mean())) or 1.0
        targets = (targets - mean) / scale
        sample = slice(_MAX_HYPERPARAMETER_ROWS)
        basis = fit_basis(inputs[sample], targets[sample])
        ramps = basis.transform(inputs[sample])
        objective = self._default_objective if self.objective == "auto" else self.objective
        covariance = fit_covariance(
            basis, ramps, targets[sample], weights[sample], objective, self.steps, self.batch_size, random
        )
        posterior = Posterior(basis, covariance, inputs, targets, weights, self.count_points(len(inputs)))
        self.form_ = posterior.make_form(mean, scale)
        return posterior, scale

    def _compute_outputs(self, X: Any) -> np.ndarray:
        return self.form_.compute_outputs(validate_data(self, X, reset=False))[0]


class GaussianProcessRegressor(RegressorMixin, _GaussianProcess):
    _default_objective = "likelihood"

    def fit(self, X: Any, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        X, y = validate_data(self, X, y, y_numeric=True)
        self._fit_posterior(X, y[:, None], sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._compute_outputs(X)[:, 0]


class GaussianProcessClassifier(ClassifierMixin, _GaussianProcess):
    """Regression on the class indicators, calibrated on its leave-one-out predictions."""

    _default_objective = "leave_one_out"

    def fit(self, X: Any, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        X, y = validate_data(self, X, y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        posterior, scale = self._fit_posterior(X, encode_one_hot(codes, len(self.classes_)), sample_weight)
        rows, estimates = posterior.predict_leave_one_out()
        mean = self.form_.intercept
        indicators = np.rint(mean + scale * posterior.targets[rows])
        self.form_.calibrator = _fit_calibrator(mean + scale * estimates, indicators, posterior.weights[rows])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._compute_outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[self._compute_outputs(X).argmax(axis=1)]


def _fit_calibrator(estimates: np.ndarray, indicators: np.ndarray, weights: np.ndarray) -> IndicatorCalibrator:
    """Minimize the log loss, with a Gaussian prior around the mapping that only normalizes `estimates`."""
    class_count, logs = estimates.shape[1], compute_soft_log(estimates)
    initial = np.r_[0.0, 1.0, np.zeros(class_count)]
    precisions = np.r_[0.1, 0.1, np.ones(class_count)]

    def make_calibrator(values: np.ndarray) -> IndicatorCalibrator:
        return IndicatorCalibrator(float(values[0]), float(values[1]), values[2:])

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = make_calibrator(values).compute_probabilities(estimates)
        errors, shifts = (probabilities - indicators) * weights[:, None], values - initial
        loss = -weights @ np.log((probabilities * indicators).sum(axis=1) + 1e-300) + precisions @ shifts**2 / 2
        return loss, np.r_[np.vdot(errors, estimates), np.vdot(errors, logs), errors.sum(axis=0)] + precisions * shifts

    bounds = [(0, None)] * 2 + [(None, None)] * class_count
    return make_calibrator(minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds).x)
