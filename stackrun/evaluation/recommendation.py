"""Recommend a result to ship: the one with the best balance of error and inference cost.

A loss is the amount by which a result is worse than the best one, as a fraction of that one's distance from a perfect
score. Cost is converted to a loss too, and the least sum wins.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stackrun.config.names import make_unique_name
from stackrun.config.registry import POOL_STRATEGIES
from stackrun.core.footprint import Footprint
from stackrun.core.predictions import Predictions, assemble, encode_one_hot
from stackrun.ensembling.cross_fitting import CrossFitter, Result
from stackrun.ensembling.fold_subsets import FoldSubset, apply_fold_subset, iter_fold_subsets
from stackrun.ensembling.slimming import SLIM_BLEND, Slimming, SlimmingStep, get_default_pool
from stackrun.evaluation.intervals import Estimate
from stackrun.evaluation.outcome import Outcome
from stackrun.evaluation.verdict import Comparison, collect_dependencies
from stackrun.learners.convertibility import find_conversion_obstacle, find_input_obstacle
from stackrun.model.ensemble import Stack

_LOSS_PER_DOUBLING = 0.008  # of the cost
_FILE_NANOSECONDS, _MEMBER_NANOSECONDS = 80_000, 30_000  # of the operators of any file, and of each model in it
_LIMIT = Footprint(20e6, 600_000)  # 25 MB and 1 ms, less a margin for the error of the estimates
_MAX_LOSS = 0.05  # it is also the price of exceeding `_LIMIT`
_OBSTACLE_LOSS = 0.01  # the price of a result that does not convert to ONNX
_NEW_RESULT_LOSS = 0.0005  # the price of adding a result to the run
_MAX_BLEND_COUNT = 4  # that are cross-fitted
# The greatest loss at this tail probability.
_MAX_PLAUSIBLE_LOSS, _PLAUSIBLE_TAIL = 0.2, 0.05
# That bound is at least this fraction of the range from the baseline to a perfect score.
_NEGLIGIBLE_RANGE = 0.005


@dataclass(frozen=True)
class _Option:
    objective: float
    result: Result
    subset: FoldSubset | None = None


def choose_recommendation(comparison: Comparison, function_by_column: Mapping[str, str]) -> Result:
    """If a new slim blend is chosen, it is added to the run's results."""
    start_time, outcome = time.perf_counter(), comparison.outcome
    option = _Selector(comparison, function_by_column).choose_option()
    result = option.result
    if option.subset:
        result = apply_fold_subset(result, option.subset, outcome.cross_fitter)
    if result is not outcome.results.get(result.name):
        result.name = result.ensemble.name = make_unique_name(SLIM_BLEND, outcome.results)
        result.seconds, result.is_slimmed = time.perf_counter() - start_time, True
        outcome.cross_fitter.add(result)
        comparison.signed_scores[result.name] = comparison.estimate_signed_score(result)
    return result


def find_onnx_obstacle(result: Result, outcome: Outcome, function_by_column: Mapping[str, str]) -> str | None:
    """Return the first part of `result` that is not known to convert, or None."""
    sources, fits = collect_dependencies(result, outcome.cross_fitter)
    keys, names = {fit.key for fit in fits}, {source.name for source in sources}
    members = outcome.cross_fitter.members.values()
    candidates = [member.candidate for member in members if any(fit.key in keys for fit in member.fits)]
    strategies = [strategy for strategy in outcome.strategies if strategy.name in names]
    candidates += [strategy.meta for strategy in strategies if strategy.spec.passthrough and strategy.meta]
    combiners = [source.ensemble.combiner for source in sources]
    obstacles = [
        *("predictions that were made elsewhere" for source in sources if source.ensemble.external_source is not None),
        *(find_input_obstacle(candidate.recipe.features, function_by_column) for candidate in candidates),
        *(fit.onnx_obstacle for fit in fits),
        *(find_conversion_obstacle(combiner.model) for combiner in combiners if isinstance(combiner, Stack)),
    ]
    return next(filter(None, obstacles), None)


def compute_total_footprint(result: Result, cross_fitter: CrossFitter) -> Footprint:
    """Return the footprint of `result` with all its dependencies."""
    sources, fits = collect_dependencies(result, cross_fitter)
    return sum([*(source.footprint for source in sources), *(fit.footprint for fit in fits)], Footprint())


def estimate_row_nanoseconds(footprint: Footprint, member_count: int) -> float:
    """Return the time that a shipped file with `member_count` models takes for one row."""
    return _FILE_NANOSECONDS + _MEMBER_NANOSECONDS * member_count + footprint.shared_nanoseconds + footprint.nanoseconds


def _exceeds_limit(footprint: Footprint, member_count: int) -> bool:
    return footprint.bytes > _LIMIT.bytes or estimate_row_nanoseconds(footprint, member_count) > _LIMIT.nanoseconds


def _convert_cost_to_loss(footprint: Footprint, member_count: int) -> float:
    """The fixed time of a file is part of its cost, so a file that is already small gains nothing by shrinking."""
    total = Footprint(footprint.bytes, estimate_row_nanoseconds(footprint, member_count))
    return _LOSS_PER_DOUBLING * math.log2((total if footprint.is_known else _LIMIT).cost)


def _price_footprint(footprint: Footprint, member_count: int) -> float:
    is_over = footprint.is_known and _exceeds_limit(footprint, member_count)
    return _convert_cost_to_loss(footprint, member_count) + _MAX_LOSS * is_over


class _Selector:
    def __init__(self, comparison: Comparison, function_by_column: Mapping[str, str]) -> None:
        self.comparison, self.outcome, self.best = comparison, comparison.outcome, comparison.best
        self.cross_fitter, self.function_by_column = comparison.outcome.cross_fitter, function_by_column
        self._best_score = comparison.signed_scores[self.best.name]
        self._baseline_score = comparison.signed_scores[comparison.baseline.name].value
        self._perfect_score = comparison.metric.compute_perfect_signed_score(comparison.interval_estimator.targets)
        self._losses = {
            name: self._compute_loss(comparison.round_difference(score - self._best_score))
            for name, score in comparison.signed_scores.items()
        }

    def choose_option(self) -> _Option:
        comparison = self.comparison
        results = sorted(comparison.ranked, key=comparison.get_sort_key, reverse=True)
        if self.best is comparison.forecast_blend:  # past periods cannot show that another result is as robust
            results = []
        elif comparison.has_many_models and self.best.kind != "model":  # a slim blend selects a model without bias
            results = [result for result in results if result.kind != "model"]
        options = [option for result in (self.best, *results) for option in self._iter_options(result)]
        models = self._list_base_models()
        convertible = [model for model in models if self._is_convertible(model)]
        for members in (convertible, models):
            options += [option for blend in self._iter_blends(members) for option in self._iter_options(blend)]
            chosen = min(options, key=lambda option: option.objective)
            if len(convertible) == len(models) or self._is_convertible(chosen.result):
                break
        return chosen

    def _is_convertible(self, result: Result) -> bool:
        return not find_onnx_obstacle(result, self.outcome, self.function_by_column)

    def _compute_loss(self, difference: Estimate) -> float:
        """If a perfect score is infinite, the gain over the baseline stands for the distance from it."""
        if difference.value >= 0:
            return 0.0
        reference = self._perfect_score if np.isfinite(self._perfect_score) else self._baseline_score
        distance = abs(reference - self._best_score.value)
        return -difference.value / distance if distance > 0 else np.inf

    @cached_property
    def _max_plausible_difference(self) -> float:
        """Under a label metric, it is reduced by one error in the rarest class, whose few rows can hide a loss."""
        metric, targets = self.comparison.metric, self.comparison.interval_estimator.targets
        if not np.isfinite(self._perfect_score):
            return np.inf
        allowance = _MAX_PLAUSIBLE_LOSS * (self._perfect_score - self._best_score.value)
        if metric.needs != "labels":
            return np.fmax(allowance, _NEGLIGIBLE_RANGE * (self._perfect_score - self._baseline_score))
        counts = np.bincount(targets.values)
        rarest = np.where(counts > 0, counts, np.inf).argmin()
        labels = targets.values.copy()
        labels[np.argmax(labels == rarest)] = np.where(np.arange(len(counts)) == rarest, -1, counts).argmax()
        with_one_error = Predictions(encode_one_hot(labels, len(targets.classes)), "probabilities")
        return allowance - (self._perfect_score - metric.compute_signed_score(targets, with_one_error))

    def _iter_options(self, result: Result) -> Iterator[_Option]:
        """Yield `result` and its fold subsets, unless it may be much worse than the best result."""
        comparison, loss = self.comparison, 0.0
        is_new = result is not self.outcome.results.get(result.name)
        if result is not self.best:
            score = comparison.estimate_signed_score(result) if is_new else comparison.signed_scores[result.name]
            difference = comparison.round_difference(score - self._best_score)
            if not (loss := self._compute_loss(difference)) <= _MAX_LOSS:
                return
            lower_bound = comparison.interval_estimator.compute_paired_interval(difference, _PLAUSIBLE_TAIL)[0]
            if not -lower_bound <= self._max_plausible_difference:
                return
        sources = collect_dependencies(result, self.cross_fitter)[0]
        member_count = sum(source.name in self.cross_fitter.members for source in sources)
        objective = loss + _OBSTACLE_LOSS * (not self._is_convertible(result))
        price = _price_footprint(compute_total_footprint(result, self.cross_fitter), member_count)
        yield _Option(objective + price + _NEW_RESULT_LOSS * is_new, result)
        for subset in iter_fold_subsets(result, self.cross_fitter, self._losses):
            if loss + subset.loss <= _MAX_LOSS:
                price = _price_footprint(subset.footprint, member_count)
                yield _Option(objective + subset.loss + price + _NEW_RESULT_LOSS, result, subset)

    def _list_base_models(self) -> list[Result]:
        """A stack from another run is excluded, as pooling it would add a level."""
        return [
            result
            for result in self.comparison.ranked
            if (result.name in self.cross_fitter.members or result.ensemble.external_source is not None)
            and not result.level
        ]

    def _iter_blends(self, models: list[Result]) -> Iterator[Result]:
        """Cross-fit the pools of some `models` that look best on the rows that selected them. It needs a strategy."""
        if len(models) < 2 or self.comparison.best_strategy is None:
            return
        footprints = {model.name: compute_total_footprint(model, self.cross_fitter) for model in models}
        fit_counts = {model.name: max(len(model.ensemble.sources), 1) for model in models}
        # A member typically keeps the square root of its number of fits.
        typical = {name: footprint.scale(fit_counts[name] ** -0.5) for name, footprint in footprints.items()}
        costs = {name: footprint.cost + _MEMBER_NANOSECONDS for name, footprint in typical.items()}
        slimming = self._create_slimming(self.cross_fitter, costs)
        outer_slimmings = [self._create_slimming(cross_fitter, costs) for cross_fitter in self.outcome.outer]
        min_members = 2 if self.best is self.comparison.forecast_blend else 1

        def estimate_objective(step: SlimmingStep) -> float:
            least_loss = slimming.path[0].loss
            loss = (step.loss - least_loss) / (abs(least_loss) or 1) / (2 if self.comparison.metric.unit else 1)
            smallest = sum((footprints[name].scale(1 / fit_counts[name]) for name in step.members), Footprint())
            price = _convert_cost_to_loss(sum(map(typical.__getitem__, step.members), Footprint()), len(step.members))
            return loss + price + _MAX_LOSS * _exceeds_limit(smallest, len(step.members))

        steps = [step for step in slimming.path if len(step.members) >= min_members]
        for step in sorted(steps, key=estimate_objective)[:_MAX_BLEND_COUNT]:
            blend = slimming.blend(step.cost, make_unique_name(SLIM_BLEND, self.outcome.results))
            assert blend is not None
            if outer_slimmings:
                blend.out_of_fold = self._predict_outer_folds(outer_slimmings, step.cost)
            if blend.ensemble.combiner and blend.ensemble.combiner.used.sum() >= min_members:
                yield blend

    def _create_slimming(self, cross_fitter: CrossFitter, costs: Mapping[str, float]) -> Slimming:
        """Use the best result's strategy if that is a pool, and otherwise the default pool."""
        pools = (strategy for strategy in self.outcome.strategies if strategy.method in POOL_STRATEGIES)
        pool = next((strategy for strategy in pools if strategy.name == self.best.name), None)
        predictions = {name: cross_fitter.results[name].out_of_fold for name in costs}
        return Slimming(
            {name: member for name, member in predictions.items() if member is not None},
            costs,
            cross_fitter.targets,
            cross_fitter.folds,
            cross_fitter.metric,
            pool.method if pool else get_default_pool(cross_fitter.targets),
            threshold=cross_fitter.threshold,
            calibrate=bool(pool and pool.spec.calibrate),
            cores=cross_fitter.cores,
        )

    def _predict_outer_folds(self, slimmings: list[Slimming], budget: float) -> Predictions:
        """Predict each outer fold with a blend that was selected and fitted without it."""
        blends = [slimming.blend(budget) for slimming in slimmings]
        pairs = zip(self.outcome.outer, blends, strict=True)
        parts = [cross_fitter.predict_new(blend.ensemble) for cross_fitter, blend in pairs if blend]
        return assemble(parts, self.outcome.plan.folds.positions)
