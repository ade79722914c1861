"""Rescale values before squaring them, because a square overflows above 1e154 and underflows below 1e-162."""

import math

import numpy as np


def compute_scale(values: np.ndarray) -> float:
    """Return a power of two near the largest magnitude in `values`. Dividing by it is exact."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return math.ldexp(0.5, math.frexp(largest)[1])


def compute_spread_scale(values: np.ndarray) -> float:
    """Return a scale for the differences between `values`, independent of their offset."""
    return compute_scale(values - values[:1])


def standardize(values: np.ndarray) -> np.ndarray:
    """Shift and scale `values` into the range -2 to 2."""
    return (values - values[:1]) / compute_spread_scale(values)
