"""Model the size of a result's errors on each side of a prediction, and calibrate it by a conformal factor."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

_MAX_KNOTS = 16
_SCALE_ROWS, _TAIL_ROWS = 120, 20  # per knot: for the mean absolute error, and beyond the quantile
_MIN_MARGIN = 0.05  # on each side of a prediction, relative to the mean absolute error


def compute_weighted_quantile(values: np.ndarray, level: float, weights: np.ndarray) -> float:
    return float(np.quantile(values, min(level, 1), weights=weights, method="inverted_cdf"))


@dataclass(frozen=True)
class Residuals:
    predicted: np.ndarray
    errors: np.ndarray
    difficulty: np.ndarray
    weights: np.ndarray
    repeats: int
    is_forward: bool

    def __getitem__(self, indices: np.ndarray) -> Residuals:
        return replace(
            self,
            predicted=self.predicted[indices],
            errors=self.errors[indices],
            difficulty=self.difficulty[indices],
            weights=self.weights[indices],
        )

    def fit_curve(self, rows_per_bin: float, statistic: Callable[[np.ndarray], float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the median prediction and `statistic` of each quantile bin, with about `rows_per_bin` or more rows."""
        bin_count = int(np.clip(len(self.errors) / self.repeats / rows_per_bin, 1, _MAX_KNOTS))
        edges = np.unique(np.quantile(self.predicted, np.arange(1, bin_count) / bin_count))
        bins = np.searchsorted(edges, self.predicted)
        groups = [np.flatnonzero(bins == bin_index) for bin_index in np.unique(bins)]
        knots = np.array([np.median(self.predicted[indices]) for indices in groups])
        return knots, np.array([statistic(indices) for indices in groups])


class ResidualModel:
    """The margins below and above a prediction, as functions of the prediction and of the row's difficulty."""

    def __init__(self, residuals: Residuals, level: float) -> None:
        self.min_scale = 0.01 * np.abs(residuals.errors).mean() or np.finfo(float).tiny ** 0.5
        # Choose the power of the difficulty that best predicts this result's errors.
        self._fit_scale(residuals, min((0, 0.5, 1), key=lambda power: self._fit_scale(residuals, power)))
        scaled = residuals.errors / self._predict_scale(residuals.predicted, residuals.difficulty)
        if residuals.is_forward:  # symmetric: one period's errors share a bias, and the next may have the opposite one
            margin = compute_weighted_quantile(np.abs(scaled), level, residuals.weights)
            self.margin_curves = [(np.zeros(1), np.array([margin]))] * 2
        else:
            tail = (1 - level) / 2
            self.margin_curves = [self._fit_margin_curve(residuals, side, tail) for side in (-scaled, scaled)]

    def _fit_scale(self, residuals: Residuals, power: float) -> float:
        """Fit the scale for difficulty ** `power`, and return the Laplace negative log likelihood of the errors."""
        magnitudes, self.power = np.abs(residuals.errors) / residuals.difficulty**power, power
        self.scale_curve = residuals.fit_curve(
            _SCALE_ROWS, lambda indices: np.average(magnitudes[indices], weights=residuals.weights[indices])
        )
        scale = self._predict_scale(residuals.predicted, residuals.difficulty)
        return np.average(np.log(scale) + np.abs(residuals.errors) / scale, weights=residuals.weights)

    @staticmethod
    def _fit_margin_curve(residuals: Residuals, scaled: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray]:
        return residuals.fit_curve(
            _TAIL_ROWS / tail,
            lambda indices: compute_weighted_quantile(scaled[indices], 1 - tail, residuals.weights[indices]),
        )

    def _predict_scale(self, predicted: np.ndarray, difficulty: np.ndarray) -> np.ndarray:
        knots, scales = self.scale_curve
        scale, middle = np.interp(predicted, knots, scales), len(knots) // 2
        for end in {0, len(knots) - 1} - {middle}:  # extrapolate a scale that increases towards an end
            beyond = ((predicted - knots[end]) / (knots[end] - knots[middle])).clip(0)
            scale += beyond * max(scales[end] - scales[middle], 0)
        return scale.clip(self.min_scale) * difficulty**self.power

    def predict_margins(self, predicted: np.ndarray, difficulty: np.ndarray) -> list[np.ndarray]:
        scale = self._predict_scale(predicted, difficulty)
        return [scale * np.interp(predicted, *curve).clip(_MIN_MARGIN) for curve in self.margin_curves]


def compute_conformal_factor(residuals: Residuals, parts: np.ndarray, level: float, corrected_level: float) -> float:
    """Return the factor by which cross-fitted margins must grow to cover `corrected_level` of the rows."""
    scores = np.empty(len(parts))
    for part in np.unique(parts):
        held_out = residuals[parts == part]
        model = ResidualModel(residuals[parts != part] if len(held_out.errors) < len(parts) else held_out, level)
        below, above = model.predict_margins(held_out.predicted, held_out.difficulty)
        scores[parts == part] = np.maximum(-held_out.errors / below, held_out.errors / above)
    return compute_weighted_quantile(scores, corrected_level, residuals.weights)
