"""Each column as its rank among the training values, or as the normal score of that rank."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from stackrun.features.base import iter_transformers
from stackrun.features.steps import Elementwise
from stackrun.model.fit import Encoder

Curve = tuple[np.ndarray, np.ndarray]  # the increasing x of some points, and their y
_BOUND = 1e-7  # QuantileTransformer's tolerance at both ends
_MIN_RANK = _BOUND - np.spacing(1)  # whose normal score is -5.2
_TAIL_RANKS = 4.0 ** -np.arange(4, 12)  # in the tails, the normal score is far from linear between two quantiles
_MAX_SCORE_ERROR = 0.02  # about the sampling error of a score, for 5,000 rows
_POLYNOMIAL_CENTER = 0.6


@dataclass
class PiecewiseLinear(Elementwise):
    """Interpolates each column on its curve, which is constant outside its points. NaN stays NaN."""

    curves: list[Curve]

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        output = np.empty_like(matrix)
        for index, (x, y) in enumerate(self.curves):
            output[:, index] = np.interp(matrix[:, index], x, y)
        return np.where(np.isnan(matrix), np.nan, output)  # on a curve of one point, np.interp maps NaN to it

    def to_onnx(self, matrix: Any) -> Any:
        from stackrun.onnx.trees import interpolate

        return interpolate(matrix, [(x, y.astype(float)) for x, y in self.curves])


@dataclass
class Quantiles(Elementwise):
    """The output of scikit-learn's QuantileTransformer, to the last digit."""

    quantiles: np.ndarray  # shape (ranks, columns); NaN for a column that had no value
    ranks: np.ndarray  # from 0 to 1
    is_normal: bool  # the output is the normal score of the rank

    def transform(self, matrix: np.ndarray) -> np.ndarray:
        output = np.empty_like(matrix)
        for index, quantiles in enumerate(self.quantiles.T):
            output[:, index] = self._compute_ranks(matrix[:, index], quantiles)
        return _compute_normal_scores(output) if self.is_normal else output

    def _compute_ranks(self, values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        """A value that equals several `quantiles` gets the middle of their ranks."""
        ranks = np.interp(values, quantiles, self.ranks) - np.interp(-values, -quantiles[::-1], -self.ranks[::-1])
        ranks *= 0.5
        ranks[values + _BOUND > quantiles[-1] if self.is_normal else values == quantiles[-1]] = 1
        ranks[values - _BOUND < quantiles[0] if self.is_normal else values == quantiles[0]] = 0
        ranks[np.isnan(values)] = np.nan
        return ranks

    def _tabulate_ranks(self, quantiles: np.ndarray, extra_points: Any = ()) -> Curve:
        """Return the rank at each point where it bends or jumps, and at both neighbors of a jump."""
        if np.isnan(quantiles).any():
            return np.zeros(1), np.full(1, np.nan)
        jumps = quantiles[1:][np.diff(quantiles) == 0]
        if self.is_normal:  # it jumps `_BOUND` inside each end, apart from the rounding of that sum
            bounds, rounding = (
                quantiles[[0, -1]] + [_BOUND, -_BOUND],
                2 * np.spacing(np.abs(quantiles[[0, -1]]) + _BOUND),
            )
            jumps = np.r_[jumps, bounds - rounding, bounds, bounds + rounding]
        x = np.unique(np.r_[quantiles, np.nextafter(jumps, -np.inf), jumps, np.nextafter(jumps, np.inf), extra_points])
        return x, self._compute_ranks(x, quantiles)

    def approximate(self) -> PiecewiseLinear:
        """Return the normal scores as curves of few points. In ONNX, they need a fifth of the operators."""
        curves = []
        for quantiles in self.quantiles.T:
            tail_points = np.interp(np.r_[_TAIL_RANKS, 1 - _TAIL_RANKS], self.ranks, quantiles)
            x, ranks = self._tabulate_ranks(quantiles, tail_points)
            curves.append(_simplify_curve(x, _compute_normal_scores(ranks).astype(np.float32)))
        return PiecewiseLinear(curves)

    def to_onnx(self, matrix: Any) -> Any:
        ranks = PiecewiseLinear(list(map(self._tabulate_ranks, self.quantiles.T))).to_onnx(matrix)
        if not self.is_normal:
            return ranks
        tails = np.minimum(ranks, 1 - ranks).clip(_BOUND / 2)
        magnitudes = np.polyval(_fit_normal_score_polynomial(), np.log(np.sqrt(-np.log(tails))) - _POLYNOMIAL_CENTER)
        return np.where(ranks < 0.5, -magnitudes, magnitudes).clip(*_compute_normal_scores(np.array([0.0, 1.0])))


def has_interpolation(encoder: Encoder) -> bool:
    """Return whether `encoder` interpolates a column, whose last digits then differ in ONNX."""
    return any(isinstance(transformer, Quantiles | PiecewiseLinear) for transformer in iter_transformers(encoder))


def _compute_normal_scores(ranks: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri(ranks).clip(ndtri(_MIN_RANK), ndtri(1 - _MIN_RANK)).astype(ranks.dtype, copy=False)


def _simplify_curve(x: np.ndarray, y: np.ndarray) -> Curve:
    """Return few of the points, whose curve is within `_MAX_SCORE_ERROR` of all of them (Douglas and Peucker, 1973)."""
    is_kept = np.zeros(len(x), bool)
    is_kept[[0, -1]] = True
    while (errors := np.abs(np.interp(x, x[is_kept], y[is_kept]) - y)).max() > _MAX_SCORE_ERROR:
        segment_maxima = np.maximum.reduceat(errors, np.flatnonzero(is_kept))[np.cumsum(is_kept) - 1]
        is_kept |= (errors == segment_maxima) & (errors > _MAX_SCORE_ERROR)
    return x[is_kept], y[is_kept]


@cache
def _fit_normal_score_polynomial() -> np.ndarray:
    """Return a polynomial in log(sqrt(-log(tail))) that is accurate to 1e-13. ONNX has no inverse normal CDF."""
    from scipy.special import ndtri

    low, high = np.log(-np.log([0.5, _BOUND / 2])) / 2
    points = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 200))  # Chebyshev nodes
    return np.polyfit(points - _POLYNOMIAL_CENTER, -ndtri(np.exp(-np.exp(2 * points))), 20)
