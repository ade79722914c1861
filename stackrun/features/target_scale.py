"""Center and scale a regression target of extreme magnitude, so that float32 and its squares can represent it."""

from typing import Literal

import numpy as np

from stackrun.core.scales import compute_scale

# How a target may be transformed for an estimator:
#   standard  to a mean of 0 and a standard deviation of 1, which its defaults assume
#   centred   to a mean of 0, and scaled only if its standard deviation is extreme
#   free      only if it is extreme; the fit does not depend on the target's units
#   units     as `free`, but a parameter is in the target's units, so it is scaled only to avoid overflow
#   none      not at all, as for a Poisson loss or an unknown class
TargetRule = Literal["standard", "centred", "free", "units", "none"]
_MAX_MEAN_IN_STDS = 1000
_USUAL_STD_RANGE = (2.0**-6, 2.0**30)
_SAFE_STD_RANGE = (2.0**-40, 2.0**40)


def compute_center_and_scale(values: np.ndarray, rule: TargetRule) -> tuple[float, float]:
    """Return the terms of `(values - center) / scale`."""
    if rule == "none":
        return 0.0, 1.0
    unit = compute_scale(values)  # dividing by it is exact, and keeps the squares finite
    mean = float((values / unit).mean()) * unit
    std = float((values / unit).std()) * unit
    if rule == "standard":
        return mean, std or 1.0
    center = mean if rule == "centred" or abs(mean) > _MAX_MEAN_IN_STDS * std else 0.0
    if not std:
        return center, 1.0
    if rule == "units":
        return center, compute_scale(np.array(std / np.clip(std, *_SAFE_STD_RANGE)))
    return center, 1.0 if _USUAL_STD_RANGE[0] <= std <= _USUAL_STD_RANGE[1] else compute_scale(np.array(std))
