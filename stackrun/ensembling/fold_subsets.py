"""Pools that average only some of each member's fold fits.

A cross-validated score is that of one fit for each row, so it holds for any number of fits. The mean of more fits is
better on new rows by the variance between them, which a member passes on in proportion to its squared weight.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stackrun.core.footprint import Footprint
from stackrun.ensembling.cross_fitting import CrossFitter, Result
from stackrun.model.ensemble import Pool

# The variance between a model's fold fits, as a fraction of a blend's error, is about the fraction by which that model
# alone is worse than the blend. These are its bounds.
_VARIANCE_RANGE = (0.025, 0.12)


@dataclass(frozen=True)
class FoldSubset:
    fit_counts: dict[str, int]  # by member
    loss: float  # expected on new rows against all fits, as a fraction of the error
    footprint: Footprint


def iter_fold_subsets(result: Result, cross_fitter: CrossFitter, losses: Mapping[str, float]) -> Iterator[FoldSubset]:
    """Yield ever smaller subsets: each drops the fit with the least loss for its cost. Only a weighted mean has any.

    `losses` has each model's cross-validated loss against the best result, as a fraction of that one's error.
    """
    pool, names = result.ensemble.combiner, result.ensemble.required_sources
    if not isinstance(pool, Pool) or pool.scale not in ("mean", "log") or not pool.used.any():
        return
    if not cross_fitter.members.keys() >= set(names):
        return
    weights = np.abs(pool.weights[pool.used]) / min(np.abs(pool.weights).sum(), 1)  # a larger sum amplifies variance
    variances = weights**2 * np.clip(np.nan_to_num([losses.get(name, np.inf) for name in names]), *_VARIANCE_RANGE)
    fits = [cross_fitter.members[name].final_fits for name in names]
    totals = np.array(list(map(len, fits)))
    means = [sum((fit.footprint for fit in part), Footprint()).scale(1 / len(part)) for part in fits]
    counts, costs = totals.copy(), np.array([max(mean.cost, 1) for mean in means])
    while len(reducible := np.flatnonzero(counts > 1)):
        increases = variances[reducible] / (counts[reducible] * (counts[reducible] - 1))
        counts[reducible[np.argmin(increases / costs[reducible])]] -= 1
        footprint = sum(map(Footprint.scale, means, counts.tolist(), strict=True), Footprint())
        yield FoldSubset(
            dict(zip(names, counts.tolist(), strict=True)), variances @ (1 / counts - 1 / totals), footprint
        )


def apply_fold_subset(result: Result, subset: FoldSubset, cross_fitter: CrossFitter) -> Result:
    """Return a copy of `result` with fewer fits. Members take the folds in turn, so that they lack different rows."""
    sources, start = list(result.ensemble.sources), 0
    for name, count in subset.fit_counts.items():
        ensemble = cross_fitter.results[name].ensemble
        fold_count = 1 if cross_fitter.members[name].candidate.refit else len(cross_fitter.folds.splits)
        if count < len(ensemble.sources):
            keys = np.reshape(ensemble.sources, (fold_count, -1)).T.ravel()  # by seed, and then by fold
            selected = np.roll(keys, -start)[:count].tolist()
            sources[sources.index(name)], start = (
                cross_fitter.register_average(replace(ensemble, sources=selected)),
                start + count,
            )
    return replace(result, ensemble=replace(result.ensemble, sources=sources))
