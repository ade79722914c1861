"""The paired difference between two runs' best results, from their baseline.json files."""

import math
from dataclasses import dataclass

from stackrun.runs.records import Baseline, VerdictOutcome


@dataclass(frozen=True)
class Gain:
    """A difference between two scores. Positive is better, for every metric."""

    value: float
    half_width: float  # of its 95% interval

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.half_width, self.value + self.half_width

    @property
    def outcome(self) -> VerdictOutcome:
        low, high = self.interval
        return "worse" if high < 0 else "better" if low > 0 else "tie"


def compute_gain(new: Baseline, old: Baseline) -> Gain:
    """Return the gain of `new` over `old`, which must have the same training rows, folds and metric."""
    half_width = new["multiplier"] * math.dist(new["blocks"], old["blocks"])
    return Gain(compute_difference(new["merit"], old["merit"]), half_width)


def compute_difference(first: float, second: float) -> float:
    """Return `first - second`, or 0 if they differ only by rounding error."""
    return 0.0 if math.isclose(first, second, rel_tol=1e-10) else first - second
