"""Racing: screen candidates on the first fold, and finish those that add the most to the blend for their cost.

This is only the policy. `auto` gives it a `Fitter` that runs jobs, and benchmarks/portfolio_selection.py, which
checks its constants, gives it one that replays stored predictions.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import ndtr

from stackrun.execution.scheduler import TIME_LIMIT_REASON

DROPPED_REASON = "on the first fold, it added too little to the blend for its cost"
CONVERGED_REASON = "the score had stopped improving"

# Contenders are screened in advance for this fraction of the time beyond what some typical members take. After that,
# and under a tight time limit, each is screened only if no screened contender is worth finishing.
_SCREENING_FRACTION, _MIN_MEMBER_COUNT = 0.45, 5
_BATCH_FRACTION = 0.4  # of the remaining time, after which the blend is fitted again
_COST_OFFSET = 0.1  # of the remaining time. Added to each cost, so that cheap fits do not crowd out one large gain.
_MEDIAN_COST_OFFSET = 3
_COST_MARGIN = 1.1  # early stopping makes the folds' times differ
_PRIOR_DEVIATION = 0.1  # between tables, of the square root of a candidate's gain
_INFERENCE_COST_SCALE = 3e6  # nanoseconds for each row, at which a gain counts half
_MAX_PRIOR_GAIN = 0.02
_MIN_EXPECTED_GAIN = 1e-4
_MIN_GAIN_RATIO = 0.5  # to the next contender's prior gain; below it, that one is screened first
# Without a time limit, no decision may depend on a timing or on the worker count.
_SCREENING_BATCH_SIZE, _BATCH_SIZE = 5, 3
_MIN_GAIN = 0.001  # two consecutive batches that gain less end the race


@dataclass(frozen=True)
class Contender:
    name: str
    prior_gain: float  # the fraction of the blend's squared error that it usually removes
    estimated_seconds: float  # of one fit
    fit_count: int
    cost_group: str  # the time estimates in one group have similar errors


@dataclass(frozen=True)
class Screening:
    errors: np.ndarray  # on the first fold; shape (rows, outputs)
    seconds: float
    inference_cost: float  # the `Footprint.cost` of all the fits that would predict new rows


@dataclass(frozen=True)
class Blend:
    errors: np.ndarray  # on the first fold; shape (rows, outputs)
    loss: float  # the squared error on all folds


class Fitter(Protocol):
    """Fits contenders by name. A worker that would be idle may start to screen `next_names`."""

    worker_count: int
    member_seconds: float  # the wall time that each finished model adds to the steps after the race

    @property
    def seconds_left(self) -> float:
        """The wall time until the deadline; infinite without a time limit."""

    def screen(self, names: Sequence[str], next_names: Sequence[str]) -> dict[str, Screening]:
        """Fit the first fold. The result omits a contender that failed or ran out of time."""

    def finish(self, names: Sequence[str], next_names: Sequence[str]) -> None:
        """Fit the remaining folds."""

    def fit_blend(self) -> Blend | None:
        """Return the least-squares blend of the finished models, if there are any."""


def estimate_gains(blend: np.ndarray, errors: np.ndarray, prior_gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's expected gain, as a fraction of the blend's squared error, and its weight.

    `blend` holds errors of shape (rows, outputs), and `errors` those of each candidate. At its best weight, a
    candidate gains the squared correlation of the blend's errors with its difference from the blend. That correlation
    has a normal prior, so a small fold changes the order of the priors little, and a large fold decides alone.
    """
    differences = blend - errors
    blend_loss = float(np.sum(blend**2)) or 1.0
    distances = np.maximum(np.sum(differences**2, axis=(1, 2)) / blend_loss, 1e-12)
    products = np.sum(differences * blend, axis=2) / (blend_loss * np.sqrt(distances))[:, None]
    variances = np.maximum(products.var(axis=1) * len(blend), 0.25 / len(blend))
    reliability = _PRIOR_DEVIATION**2 / (_PRIOR_DEVIATION**2 + variances)
    means = reliability * products.sum(axis=1) + (1 - reliability) * np.sqrt(prior_gains.clip(0, _MAX_PRIOR_GAIN))
    deviations = np.sqrt(reliability * variances)
    scores = means / deviations
    # The expected square of the positive part, since a weight cannot be negative.
    gains = (means**2 + deviations**2) * ndtr(scores) + means * deviations * np.exp(-(scores**2) / 2) / math.tau**0.5
    # Nor can a weight exceed 1, so a near copy of the blend gains little.
    gains = np.minimum(gains, np.maximum(2 * means * np.sqrt(distances) - distances, distances))
    return gains, np.sqrt(gains / distances).clip(0, 1)


def discount_gains(gains: np.ndarray, inference_costs: np.ndarray) -> np.ndarray:
    """Return lower gains for the models that are large or slow to predict."""
    return gains / (1 + inference_costs / _INFERENCE_COST_SCALE)


def sort_contenders(contenders: Sequence[Contender]) -> list[Contender]:
    """Sort by prior gain for the estimated cost on this table, which depends on its columns and classes."""
    costs = np.array([contender.estimated_seconds * contender.fit_count for contender in contenders])
    priorities = compute_priorities(np.array([contender.prior_gain for contender in contenders]), costs)
    return [contenders[index] for index in np.argsort(-priorities, kind="stable")]


def compute_priorities(gains: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Add a multiple of the median to `costs`, so that a fit with almost no cost still needs a gain to come first."""
    return gains / (costs + _MEDIAN_COST_OFFSET * np.median(costs)) if len(costs) else costs


def run_race(contenders: Sequence[Contender], fitter: Fitter) -> dict[str, str]:
    """Screen `contenders` in order. Return why each one that was not passed to `fitter.finish` was skipped."""
    race = _Race(contenders, fitter)
    is_limited = math.isfinite(fitter.seconds_left)
    if is_limited:
        race.run_until_deadline()
    else:
        race.run_until_converged()
    reasons = dict.fromkeys(race.screened, DROPPED_REASON)
    return reasons | dict.fromkeys(race.unscreened, TIME_LIMIT_REASON if is_limited else CONVERGED_REASON)


class _Race:
    def __init__(self, contenders: Sequence[Contender], fitter: Fitter) -> None:
        self.fitter, self.blend = fitter, fitter.fit_blend()
        self.contenders = {contender.name: contender for contender in contenders}
        self.unscreened = list(self.contenders)
        self.screened: dict[str, Screening] = {}  # and not finished
        self.measured_seconds: dict[str, float] = {}

    def run_until_deadline(self) -> None:
        median_seconds = statistics.median(map(self._estimate_seconds, self.contenders)) if self.contenders else 0
        screening_seconds = _SCREENING_FRACTION * (self.fitter.seconds_left - _MIN_MEMBER_COUNT * median_seconds)
        while True:
            names = self._list_affordable(self.fitter.seconds_left)
            min_gain = _MIN_GAIN_RATIO * min(self.contenders[names[0]].prior_gain, _MAX_PRIOR_GAIN) if names else 0
            should_screen = names and self._should_screen(names[0], screening_seconds)
            batch = [] if should_screen else self._select_batch(min_gain=max(min_gain, _MIN_EXPECTED_GAIN))
            if batch:
                seconds = sum(map(self._estimate_seconds, batch))
                self._finish(batch, self._list_affordable(self.fitter.seconds_left - seconds))
            elif names:
                previous_seconds_left = self.fitter.seconds_left
                self._screen(names[:1], names[1:])
                screening_seconds -= previous_seconds_left - self.fitter.seconds_left
            else:
                return

    def run_until_converged(self) -> None:
        batches_without_gain = 0
        while batches_without_gain < 2:
            self._screen(self.unscreened[:_SCREENING_BATCH_SIZE], [])
            previous_loss = self.blend.loss if self.blend else math.inf
            if batch := self._select_batch(_BATCH_SIZE):
                self._finish(batch, [])
            if self.blend or not (self.unscreened or self.screened):
                has_improved = self.blend and self.blend.loss < previous_loss * (1 - _MIN_GAIN)
                batches_without_gain = 0 if has_improved else batches_without_gain + 1

    def _should_screen(self, name: str, screening_seconds: float) -> bool:
        """Return whether a model is finished, and screening `name` leaves time for the best screened contender."""
        seconds = self._estimate_fit_seconds(name)
        if not self.blend or seconds > screening_seconds:
            return False
        seconds += sum(self._estimate_seconds(best, is_alone=True) for best in self._select_batch(max_size=1))
        return seconds < self.fitter.seconds_left

    def _screen(self, names: list[str], next_names: list[str]) -> None:
        self.unscreened = [name for name in self.unscreened if name not in names]
        screenings = self.fitter.screen(names, next_names)
        self.screened |= screenings
        self.measured_seconds |= {name: screening.seconds for name, screening in screenings.items()}

    def _finish(self, names: list[str], next_names: list[str]) -> None:
        self.fitter.finish(names, next_names)
        self.screened = {name: screening for name, screening in self.screened.items() if name not in names}
        self.blend = self.fitter.fit_blend()

    def _estimate_fit_seconds(self, name: str) -> float:
        """Return the measured time of one fit, or else the estimate, calibrated on the other contenders."""
        if name in self.measured_seconds:
            return self.measured_seconds[name]
        contender, total_log_ratio, total_weight = self.contenders[name], 0.0, 1.0
        for other_name, seconds in self.measured_seconds.items():
            other = self.contenders[other_name]
            weight = 4 if other.cost_group == contender.cost_group else 1
            total_log_ratio += weight * math.log(seconds / other.estimated_seconds)
            total_weight += weight
        return contender.estimated_seconds * math.exp(total_log_ratio / total_weight)

    def _estimate_seconds(self, name: str, is_alone: bool = False) -> float:
        """Return the wall time of the remaining fits. With `is_alone`, no other job uses the idle workers."""
        wave_count = (self.contenders[name].fit_count - (name in self.screened)) / self.fitter.worker_count
        wave_count = math.ceil(wave_count) if is_alone else wave_count
        return _COST_MARGIN * wave_count * self._estimate_fit_seconds(name) + self.fitter.member_seconds

    def _list_affordable(self, seconds: float) -> list[str]:
        """Return the next unscreened contenders that can finish in `seconds`; one more than there are workers."""
        names = [name for name in self.unscreened if self._estimate_seconds(name, is_alone=True) < seconds]
        return names[: self.fitter.worker_count + 1]

    def _select_batch(self, max_size: float = math.inf, min_gain: float = _MIN_EXPECTED_GAIN) -> list[str]:
        """Select greedily among the screened contenders, adding each to the blend on the first fold."""
        seconds_left, batch_seconds = self.fitter.seconds_left, 0.0
        is_limited, blend = math.isfinite(seconds_left), self.blend.errors if self.blend else None
        names, batch = list(self.screened), list[str]()
        while batch_seconds < _BATCH_FRACTION * seconds_left and len(batch) < max_size:
            seconds = seconds_left - batch_seconds
            names = [name for name in names if self._estimate_seconds(name, is_alone=True) < seconds]
            if not names:
                break
            errors = np.stack([self.screened[name].errors for name in names])
            if blend is None:
                index = int(np.argmin(np.sum(errors**2, axis=(1, 2))))
                blend = errors[index]
            else:
                gains, weights = estimate_gains(blend, errors, np.array([self.contenders[n].prior_gain for n in names]))
                gains = discount_gains(gains, np.array([self.screened[name].inference_cost for name in names]))
                if gains.max() < min_gain:
                    break
                costs = [self._estimate_seconds(name) + _COST_OFFSET * seconds if is_limited else 1 for name in names]
                index = int(np.argmax(np.where(gains < min_gain, 0, gains / costs)))
                blend = blend + weights[index] * (errors[index] - blend)
            batch.append(names.pop(index))
            batch_seconds += self._estimate_seconds(batch[-1])
        return batch
