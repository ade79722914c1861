"""Choose the piecewise-linear basis in which a Gaussian process warps its columns."""

import numpy as np

from stackrun.model.gaussian_process import RampBasis

MAX_COLUMNS = 400
_MAX_SEGMENTS = 8  # of one column
_MAX_RAMPS = 1000  # before a column's repeated quantiles are merged
_MIN_RELATIVE_WIDTH = 1e-6  # a narrower segment would amplify rounding errors
_EXTRAPOLATION = 0.5  # the outer ramps continue past the training range for this fraction of their width


def fit_basis(inputs: np.ndarray, targets: np.ndarray) -> RampBasis:
    """Return ramps between the quantiles of each column. Each has a mean of 0, and rises by 1 over its segment."""
    columns = _select_columns(inputs, targets)
    continuous_count = sum(len(np.unique(inputs[:, column])) > 2 for column in columns)
    segment_count = min(_MAX_SEGMENTS, _MAX_RAMPS // max(continuous_count, 1))
    ramps = []
    for column in columns:
        values = inputs[:, column].astype(float)
        knots = np.quantile(values, np.linspace(0, 1, segment_count + 1), method="nearest")
        knots = knots[np.diff(knots, prepend=-np.inf) > _MIN_RELATIVE_WIDTH * np.ptp(knots)]
        knots = knots if len(knots) > 1 else knots[0] + np.arange(2)  # a constant column
        widths = np.diff(knots)
        knots[[0, -1]] += _EXTRAPOLATION * np.array([-widths[0], widths[-1]])
        for lower, upper, width in zip(knots[:-1], knots[1:], widths, strict=True):
            ramps.append((column, lower, upper, values.clip(lower, upper).mean(), 1 / width))
    return RampBasis(*map(np.array, zip(*ramps, strict=True)))


def _select_columns(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the indices of the `MAX_COLUMNS` non-constant columns most correlated with `targets`, or else [0]."""
    columns = np.flatnonzero(np.ptp(inputs, axis=0))
    if len(columns) > MAX_COLUMNS:
        covariances = inputs.T @ (targets - targets.mean(axis=0))
        scores = np.linalg.norm(covariances[columns], axis=1) / inputs.std(axis=0)[columns]
        columns = np.sort(columns[np.argsort(-scores, kind="stable")[:MAX_COLUMNS]])
    return columns if len(columns) else np.zeros(1, int)
