"""Convert between a binary decision threshold and class factors, which scale the probabilities before an argmax."""

import numpy as np

_ROUNDING_FACTOR = 1 - 1e-10  # so that a probability equal to the threshold passes it despite rounding


def to_class_factors(threshold: float, positive: int) -> np.ndarray:
    cutoff = threshold * _ROUNDING_FACTOR
    return np.array([cutoff, 1 - cutoff] if positive else [1 - cutoff, cutoff])


def to_threshold(factors: np.ndarray, positive: int) -> float:
    return float(f"{factors[1 - positive] / factors.sum():.9g}")
