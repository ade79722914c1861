"""Confidence intervals from the influences of blocks of rows. docs/methods.md gives the method and its simulation."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from scipy.special import ndtr, stdtrit

from stackrun.core.folds import Folds, assign_time_blocks
from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_scale
from stackrun.core.task import Targets
from stackrun.metrics.base import Metric

LEVEL = 0.95
_TAIL = (1 - LEVEL) / 2
_MAX_BLOCK_COUNT = 200
_DRAW_COUNT = 2000
# A sample underestimates the skew of a heavy tail. Over this range of a score's skew, an extra margin rises from 0 to
# this many standard errors. Both were chosen by simulation, under lognormal noise.
_HEAVY_TAIL_SKEWS, _HEAVY_TAIL_MARGIN = (0.2, 0.45), 4.0
Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    blocks: np.ndarray  # each block's influence on `value`; they sum to zero
    rare_unit_count: float = math.inf  # rows or groups of the rarest class, if the score depends on them

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.blocks - other.blocks, self.rare_unit_count)

    def apply_sign(self, sign: int) -> Estimate:
        return Estimate(sign * self.value, sign * self.blocks, self.rare_unit_count)

    def to_squared(self, scale: float) -> Estimate:
        value = self.value / scale
        return Estimate(value**2, 2 * value * (self.blocks / scale), self.rare_unit_count)

    @property
    def norm(self) -> float:
        return math.hypot(*self.blocks)

    @property
    def skew(self) -> float:
        return float(np.sum((self.blocks / (self.norm or 1)) ** 3))

    @property
    def sample_size(self) -> float:
        """The effective number of independent observations."""
        return min(len(self.blocks), max(self.rare_unit_count, 2))


@dataclass(frozen=True)
class IntervalEstimator:
    """Scores predictions of a fixed set of rows, and estimates the sampling error of those scores."""

    targets: Targets
    block_indices: np.ndarray  # blocks are independent: whole groups, time spans or rows
    units: np.ndarray  # each position's group, or else its row, which repeated folds score several times
    overlap: float = 0.0  # Nadeau and Bengio's correction for shared training rows, as a fraction of the variance
    overlap_if_worse: float = 0.0  # the same, for the end of the interval where the score is worse

    @classmethod
    def from_test_rows(cls, targets: Targets) -> Self:
        return cls._create(targets, np.arange(len(targets)), 0)

    @classmethod
    def from_folds(cls, targets: Targets, folds: Folds) -> Self:
        """`targets` are by position in `folds`."""
        positions = folds.scored_positions
        return cls._create(targets[positions], folds.rows[positions], folds.count / (folds.count - 1))

    @classmethod
    def _create(cls, targets: Targets, rows: np.ndarray, overlap: float) -> Self:
        units = np.unique(rows if targets.groups is None else targets.groups, return_inverse=True)[1]
        return cls(targets, _assign_blocks(targets, units), units, overlap, overlap)

    def scale_overlap(self, factor: float) -> Self:
        """Return a copy whose `overlap_if_worse` is `factor` times `overlap`."""
        return replace(self, overlap_if_worse=factor * self.overlap)

    def shuffle_blocks(self) -> Self:
        """Return a copy with blocks of random rows or groups, even if the rows have times."""
        return replace(self, block_indices=_assign_random_blocks(self.units))

    def __getitem__(self, rows: np.ndarray) -> Self:
        block_indices = np.unique(self.block_indices[rows], return_inverse=True)[1]
        return replace(self, targets=self.targets[rows], block_indices=block_indices, units=self.units[rows])

    @cached_property
    def _class_unit_counts(self) -> np.ndarray:
        """The number of units in each class that is present."""
        code_count = len(self.targets.classes) + 1
        pairs = np.unique((self.units * code_count + self.targets.values % code_count)[self.targets.row_weights > 0])
        return np.unique(pairs % code_count, return_counts=True)[1]

    def _count_rare_units(self, metric: Metric) -> float:
        if not self.targets.classes or metric.pooling == "always" or not self._class_unit_counts.size:
            return math.inf
        counts = self._class_unit_counts
        # In a mean over many classes, a rare class contributes only its fraction of the variance.
        return float(counts.min() if len(counts) == 2 else len(counts) ** 2 / (1 / counts).sum())

    def get_block_indices(self, metric: Metric) -> np.ndarray:
        return self.block_indices % metric.max_block_count if metric.max_block_count else self.block_indices

    def estimate(self, metric: Metric, predictions: Predictions) -> Estimate:
        block_indices = self.get_block_indices(metric)
        value, compute_influences = metric.measure(replace(self.targets, groups=block_indices), predictions)
        blocks = np.bincount(block_indices, compute_influences())
        return Estimate(value, blocks - blocks.mean(), self._count_rare_units(metric))

    def compute_multiplier(self, estimate: Estimate, overlap: float) -> float:
        """Return the ratio of an interval's half-width to `estimate.norm`, assuming no heavy tail."""
        return float(stdtrit(estimate.sample_size - 1, 1 - _TAIL)) * _compute_inflation(estimate, overlap)

    def compute_interval(self, metric: Metric, estimate: Estimate) -> Interval:
        """Return an interval on `metric.interval_scale`, so that it stays within `metric.score_range`."""
        lower_overlap, upper_overlap = (self.overlap_if_worse, self.overlap)[:: metric.sign]
        if metric.interval_scale == "proportion":
            lower = self._compute_wilson_interval(estimate, lower_overlap)[0]
            return lower, self._compute_wilson_interval(estimate, upper_overlap)[1]
        below, above = (
            _compute_margin(estimate, side, overlap)
            + estimate.norm * float(np.interp(side * estimate.skew, _HEAVY_TAIL_SKEWS, [0, _HEAVY_TAIL_MARGIN]))
            for side, overlap in ((-1, lower_overlap), (1, upper_overlap))
        )
        minimum, maximum = metric.score_range
        if metric.interval_scale == "linear":
            return max(estimate.value - below, minimum), min(estimate.value + above, maximum)
        if metric.greater_is_better:
            low, high = _compute_positive_interval(maximum - estimate.value, above, below)
            return maximum - high, maximum - low
        low, high = _compute_positive_interval(estimate.value - minimum, below, above)
        return minimum + low, minimum + high

    def _compute_wilson_interval(self, estimate: Estimate, overlap: float) -> Interval:
        """Use the sample size that would give this variance. The width is positive even for a perfect score."""
        binomial_variance = max(estimate.value * (1 - estimate.value), 0)
        unit_count = min(estimate.rare_unit_count, self.units.max() + 1)
        inverse_size = 1 / unit_count
        if estimate.norm > 1e-9 and binomial_variance > 1e-12:
            # A few rows can agree by chance, so one that disagrees is added.
            inverse_size = estimate.norm**2 / binomial_variance + 1 / unit_count**2
        ratio = self.compute_multiplier(estimate, overlap) ** 2 * inverse_size
        center, margin = estimate.value + ratio / 2, np.sqrt(ratio * binomial_variance + ratio**2 / 4)
        return np.clip((center - margin) / (1 + ratio), 0, 1), np.clip((center + margin) / (1 + ratio), 0, 1)

    def compute_joint_tail(self, differences: list[Estimate]) -> float:
        """Return the tail probability for simultaneous intervals. Correlated `differences` add little to it."""
        blocks = np.array([difference.blocks / difference.norm for difference in differences if difference.norm > 0])
        if len(blocks) < 2:
            return _TAIL
        return min(float(ndtr(-np.quantile(np.abs(blocks @ _draw_normals(blocks.shape[1])).max(axis=0), LEVEL))), _TAIL)

    def compute_paired_interval(self, difference: Estimate, tail: float = _TAIL) -> Interval:
        """Return the interval of a `difference` between signed scores."""
        below = _compute_margin(difference, -1, self.overlap_if_worse, tail)
        return difference.value - below, difference.value + _compute_margin(difference, 1, self.overlap, tail)

    def estimate_selected_score(self, signed_scores: list[Estimate]) -> float:
        """Apply BBC-CV (Tsamardinos et al. 2018): select on a bootstrap sample of blocks, and score on the others."""
        values = np.array([score.value for score in signed_scores])
        blocks = np.array([score.blocks for score in signed_scores])
        scale, block_count = compute_scale(values), blocks.shape[1]
        values, blocks = values / scale, blocks / scale
        draws = np.random.default_rng(0).integers(block_count, size=(_DRAW_COUNT, block_count))
        draws += block_count * np.arange(_DRAW_COUNT)[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        counts = counts[(counts == 0).any(axis=1)]
        if not len(counts) or len(signed_scores) == 1:
            return scale * float(values.max())
        selected, is_out_of_bag = (values + (counts - 1) @ blocks.T).argmax(axis=1), counts == 0
        shifts = (blocks[selected] * is_out_of_bag).sum(axis=1) * block_count / is_out_of_bag.sum(axis=1)
        return scale * min(float(np.mean(values[selected] + shifts)), float(values.max()))


def _compute_inflation(estimate: Estimate, overlap: float) -> float:
    size = estimate.sample_size
    return math.sqrt((1 + overlap) * size / (size - 1)) if size > 1 else math.nan


def _compute_margin(estimate: Estimate, side: int, overlap: float, tail: float = _TAIL) -> float:
    """Return the distance from `estimate` to the upper (`side` = 1) or the lower (-1) end of its interval.

    If a few blocks hold most of the variance, there are few degrees of freedom (Satterthwaite), and the sample has
    probably missed larger influences on the same side. The Cornish-Fisher term corrects for that.
    """
    normalized = estimate.blocks / (estimate.norm or 1)
    excess = float(np.sum(normalized**4)) - 1 / len(normalized)
    quantile = float(stdtrit(min(estimate.sample_size - 1, 2 / excess if excess > 0 else math.inf), 1 - tail))
    quantile += max(side * estimate.skew, 0) * (2 * min(quantile, 3) ** 2 + 1) / 6
    return quantile * _compute_inflation(estimate, overlap) * estimate.norm


@lru_cache(maxsize=2)
def _draw_normals(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((size, _DRAW_COUNT))


def _compute_positive_interval(loss: float, below: float, above: float) -> Interval:
    """Apply the margin `below` on a log scale, so that the lower end stays positive."""
    return loss * math.exp(-below / loss) if loss > 0 else loss, loss + above


def _assign_blocks(targets: Targets, units: np.ndarray) -> np.ndarray:
    if targets.times is not None and targets.groups is None:  # spans long enough to contain most serial correlation
        return assign_time_blocks(targets.times, int(np.clip(len(targets) ** (1 / 3), 5, 30)))
    return _assign_random_blocks(units)


def _assign_random_blocks(units: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(units.max() + 1)[units] % _MAX_BLOCK_COUNT
