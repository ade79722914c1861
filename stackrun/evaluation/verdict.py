"""Test whether the best strategy is significantly better than the best single model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from stackrun.config.registry import POOL_STRATEGIES
from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_scale
from stackrun.ensembling.cross_fitting import THRESHOLD_SUFFIX, CrossFitter, Result
from stackrun.ensembling.slimming import get_default_pool
from stackrun.evaluation.intervals import Estimate, Interval, IntervalEstimator
from stackrun.evaluation.outcome import Outcome
from stackrun.execution.jobs import Fit
from stackrun.metrics.base import SQUARED_ERROR
from stackrun.metrics.rmse import RootMeanSquaredError
from stackrun.runs.records import Finding, VerdictOutcome
from stackrun.search.racing import DROPPED_REASON

ONE_STANDARD_ERROR = 0.16  # as a tail probability
_MAX_TRIMMED_BLOCKS = 5  # and at most a tenth of all blocks
_OVERLAP_AGAINST_CHANCE = 0.3  # chosen by simulation, so that noise is seldom taken for a signal
_SIGNIFICANT_DIGITS = 10  # smaller differences between scores are rounding error
_MIN_FORECAST_GAIN = 0.005  # relative to the score of the forecast blend, for another result to replace it
_MANY_MODELS = 8
_NEGLIGIBLE_GAIN = 0.01  # relative to the best single model's error
_HIGH_CORRELATION = 0.9  # between the members' errors, above which they are nearly redundant


@dataclass(frozen=True)
class InferenceCost:
    fits: int
    bytes: int
    predict_ms: float  # for 1,000 rows


def collect_dependencies(result: Result, cross_fitter: CrossFitter) -> tuple[list[Result], list[Fit]]:
    """Return `result` with all the results that it depends on, transitively, and their fits."""
    results, fits = {result.name: result}, {}
    pending = list(result.ensemble.required_sources)
    while pending:
        source = pending.pop()
        if source in cross_fitter.results:
            results[source] = cross_fitter.results[source]
            pending += results[source].ensemble.required_sources
        elif source in cross_fitter.averages:
            pending += cross_fitter.averages[source].required_sources
        else:
            fits[source] = cross_fitter.fits[source]
    return list(results.values()), list(fits.values())


def compute_inference_cost(outcome: Outcome, name: str) -> InferenceCost:
    fits = collect_dependencies(outcome.results[name], outcome.cross_fitter)[1]
    return InferenceCost(len(fits), sum(fit.size for fit in fits), sum(fit.seconds_per_row for fit in fits) * 1e6)


class Comparison:
    """Compares every result with the best single model on the same rows. Scores are signed, so greater is better."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, self.metric = outcome, outcome.plan.metric
        self.interval_estimator = IntervalEstimator.from_folds(outcome.cross_fitter.targets, outcome.plan.folds)
        self.signed_scores = {
            name: self.estimate_signed_score(result) for name, result in outcome.results.items() if not result.is_leaky
        }
        self.baseline = next(result for result in outcome.results.values() if result.kind == "baseline")
        scored = [outcome.results[name] for name in self.signed_scores if name != self.baseline.name]
        # All are unranked if the only result is a multi-level stack from another run.
        self.ranked = [result for result in scored if not result.unranked_reason] or scored
        values = np.array([self.signed_scores[result.name].value for result in (self.baseline, *self.ranked)])
        self._scale = compute_scale(np.nan_to_num([values[0], np.fmax.reduce(values)], posinf=0, neginf=0))
        # A tie goes to the first result, so to a single model before a strategy.
        self.best = max(self.ranked, key=self.get_sort_key)
        models = [result for result in self.ranked if result.kind == "model"]
        strategies = [result for result in self.ranked if result.kind == "strategy"]
        # If all members are ensembles from other runs, there is no single model, and so no verdict.
        self.best_model = max(models, key=self.get_sort_key, default=self.best)
        self.best_strategy = max(strategies, key=self.get_sort_key) if strategies and models else None
        differences = [self.compute_difference(strategy.name) for strategy in strategies]
        self.tail = self.interval_estimator.compute_joint_tail(differences)
        self.has_signal = self._is_better_than_chance()
        if self.has_signal:  # the saved model is then seldom worse than the fold models
            self.interval_estimator = self.interval_estimator.scale_overlap(0)
        self.forecast_blend: Result | None = None
        if outcome.plan.folds.is_forward:
            self._select_forecast_blend()
        elif self.has_many_models and self.best.kind == "model":
            self._select_pool_unless_worse()

    @property
    def has_many_models(self) -> bool:
        """Whether the top single model's score is too optimistic to compare with that of a cross-fitted pool."""
        return len(self.outcome.cross_fitter.members) >= _MANY_MODELS and self.best_strategy is not None

    def _select_pool_unless_worse(self) -> None:
        """benchmarks/selection.py compares this rule with choosing the top score."""
        names = {
            strategy.name
            for strategy in self.outcome.strategies
            if strategy.method in POOL_STRATEGIES and strategy.entry.learns_from == "out_of_fold"
        }
        pool = max((result for result in self.ranked if result.name in names), key=self.get_sort_key, default=None)
        if pool and self.best.name.removesuffix(THRESHOLD_SUFFIX) in pool.members:
            self.best = self.best if self.compute_interval(pool.name)[1] <= 0 else pool

    def _select_forecast_blend(self) -> None:
        """Prefer the default pool unless `best` is significantly better, as forward folds are a small sample."""
        pool = get_default_pool(self.outcome.plan.targets)
        names = {
            strategy.name
            for strategy in self.outcome.strategies
            if strategy.method == pool and strategy.entry.learns_from == "out_of_fold"
        }
        blend = max((result for result in self.ranked if result.name in names), key=self.get_sort_key, default=None)
        if blend is None:
            return
        self.forecast_blend = blend
        gain = self.compute_difference(self.best.name, blend)
        min_gain = _MIN_FORECAST_GAIN * abs(self.signed_scores[blend.name].value)
        if not self.interval_estimator.compute_paired_interval(gain, self.tail)[0] > min_gain:
            self.best, self.best_strategy = blend, self.best_strategy and blend

    def _get_scored_predictions(self, result: Result) -> Predictions:
        assert result.out_of_fold is not None
        return result.out_of_fold[self.outcome.plan.folds.scored_positions]

    def estimate_signed_score(self, result: Result) -> Estimate:
        return self._estimate(self._get_scored_predictions(result))

    def _estimate(self, predictions: Predictions) -> Estimate:
        return self.interval_estimator.estimate(self.metric, predictions).apply_sign(self.metric.sign)

    def get_sort_key(self, result: Result) -> float:
        """Return the signed score, rounded so that rounding error breaks no tie. An undefined score sorts lowest."""
        score = self.signed_scores.get(result.name)
        if score is None or np.isnan(score.value):
            return -np.inf
        return round(score.value / self._scale, _SIGNIFICANT_DIGITS)

    def compute_difference(self, name: str, reference: Result | None = None) -> Estimate:
        return self.round_difference(self.signed_scores[name] - self.signed_scores[(reference or self.best_model).name])

    def round_difference(self, difference: Estimate) -> Estimate:
        """Set the value and the influences to zero if they are only rounding error."""
        tolerance = self._scale * 10.0**-_SIGNIFICANT_DIGITS
        if self.metric.unit == "target":  # a target far from zero has a coarser floating-point resolution
            tolerance = max(tolerance, 4 * math.ulp(compute_scale(self.interval_estimator.targets.values)))
        value = 0.0 if abs(difference.value) < tolerance else difference.value
        return replace(difference, value=value, blocks=difference.blocks * (difference.norm >= tolerance))

    def compute_interval(self, name: str) -> Interval:
        return self.interval_estimator.compute_paired_interval(self.compute_difference(name), self.tail)

    def _is_better_than_chance(self) -> bool:
        """Return whether any result is significantly better than a constant, corrected for multiple comparisons."""
        estimator = self.interval_estimator.scale_overlap(_OVERLAP_AGAINST_CHANCE)
        gains = [self._estimate_gain_over_chance(result) for result in self.ranked]
        tail = estimator.compute_joint_tail(gains)
        return any(estimator.compute_paired_interval(gain, tail)[0] > 0 for gain in gains)

    def _estimate_gain_over_chance(self, result: Result) -> Estimate:
        predictions = self._get_scored_predictions(result)
        if self.metric.objective == SQUARED_ERROR:
            # An outlier cancels in a difference of squared errors, but hides the gain under a root or in a ratio.
            rmse = RootMeanSquaredError()
            error = self.interval_estimator.estimate(rmse, predictions)
            baseline_error = self.interval_estimator.estimate(rmse, self._get_scored_predictions(self.baseline))
            scale = max(error.value, baseline_error.value) or 1
            return baseline_error.to_squared(scale) - error.to_squared(scale)
        # If a constant has no score, as with a correlation, or scores below chance, compare with a permutation.
        baseline_score = self.signed_scores[self.baseline.name].value
        if np.isnan(baseline_score) or self.metric.needs_permutation_baseline:
            permuted_score = self._estimate(predictions[np.random.default_rng(0).permutation(len(predictions))])
            if not permuted_score.value <= baseline_score:
                return self.signed_scores[result.name] - permuted_score
        return self.compute_difference(result.name, self.baseline)

    def _has_robust_gain(self, better: Result, worse: Result) -> bool:
        """Return whether the gain exceeds one standard error without the few blocks that favor `better` most."""

        def estimate_gain(estimator: IntervalEstimator, rows: np.ndarray | slice) -> Estimate:
            better_score = estimator.estimate(self.metric, self._get_scored_predictions(better)[rows])
            worse_score = estimator.estimate(self.metric, self._get_scored_predictions(worse)[rows])
            return (better_score - worse_score).apply_sign(self.metric.sign)

        shuffled_estimator = self.interval_estimator.shuffle_blocks()
        influences = estimate_gain(shuffled_estimator, slice(None)).blocks
        trimmed_blocks = np.argsort(-influences)[: np.clip(len(influences) // 10, 1, _MAX_TRIMMED_BLOCKS)]
        rows = np.flatnonzero(~np.isin(shuffled_estimator.get_block_indices(self.metric), trimmed_blocks))
        estimator = self.interval_estimator[rows]
        return estimator.compute_paired_interval(estimate_gain(estimator, rows), ONE_STANDARD_ERROR)[0] > 0

    def _find_outcome(self, strategy: Result) -> VerdictOutcome:
        low, high = self.compute_interval(strategy.name)
        # Without a signal, a stack beats overfitted models only by shrinking toward the baseline.
        if low > 0 and self.has_signal and self._has_robust_gain(strategy, self.best_model):
            return "better"
        return "worse" if high < 0 and self._has_robust_gain(self.best_model, strategy) else "tie"

    def _compute_relative_gain(self, strategy: Result) -> float | None:
        """Return the gain as a fraction of the best single model's distance from a perfect score."""
        perfect_score = self.metric.compute_perfect_signed_score(self.interval_estimator.targets)
        error = perfect_score - self.signed_scores[self.best_model.name].value
        return self.compute_difference(strategy.name).value / error if 0 < error < np.inf else None

    def estimate_expected_score(self) -> float:
        """Return the score of `best`, corrected for selection bias."""
        scores = [self.signed_scores[result.name] for result in self.ranked]
        scores = [score for score in scores if np.isfinite(score.value)]
        expected = self.interval_estimator.estimate_selected_score(scores) if scores else np.nan
        expected = min(expected, self.signed_scores[self.best.name].value)
        return self.metric.sign * (expected - self._estimate_racing_optimism())

    def _estimate_racing_optimism(self) -> float:
        """Return the part of the gain of `best` over the first model that only the first fold shows.

        A race selects its other members on that fold, and its first model before it has seen any.
        """
        outcome, folds = self.outcome, self.outcome.plan.folds
        if DROPPED_REASON not in outcome.scheduler.skipped.values() or not outcome.cross_fitter.members:
            return 0.0
        first_model = outcome.results[next(iter(outcome.cross_fitter.members))]
        rows = np.flatnonzero(~np.isin(folds.rows[folds.scored_positions], folds.splits[0][1]))
        best_score, first_score = (
            self.interval_estimator[rows].estimate(self.metric, self._get_scored_predictions(result)[rows]).value
            for result in (self.best, first_model)
        )
        later_gain = self.metric.sign * (best_score - first_score)
        return float(np.fmax(self.compute_difference(self.best.name, first_model).value - later_gain, 0))

    def build_verdict(self, correlation: float | None) -> Finding | None:
        """Return the report's verdict, or None without a strategy. `correlation` is the mean error correlation."""
        strategy = self.best_strategy
        if strategy is None:
            return None
        strategy_cost = compute_inference_cost(self.outcome, strategy.name)
        model_cost = compute_inference_cost(self.outcome, self.best_model.name)
        difference, interval = self.compute_difference(strategy.name).value, self.compute_interval(strategy.name)
        outcome, gain = self._find_outcome(strategy), self._compute_relative_gain(strategy)
        return {
            "strategy": strategy.name,
            "baseline": self.best_model.name,
            "difference": difference,
            "interval": list(interval),
            "outcome": outcome,
            "relative_gain": gain,
            "beats_constant": self.has_signal,
            "time_ratio": strategy_cost.predict_ms / model_cost.predict_ms if model_cost.predict_ms else None,
            "size_ratio": strategy_cost.bytes / model_cost.bytes if model_cost.bytes else None,
            "next_step": self._choose_next_step(outcome, difference, interval, gain, correlation),
        }

    def _choose_next_step(
        self,
        outcome: VerdictOutcome,
        difference: float,
        interval: Interval,
        gain: float | None,
        correlation: float | None,
    ) -> str:
        if outcome == "worse":
            return "drop the weakest models, or try a strategy that learns weights"
        if not self.has_signal:
            return "find better features or more data"
        if gain is not None and 0 < gain < _NEGLIGIBLE_GAIN:
            return (
                "try other features or other kinds of model, because combining these removes only "
                f"{100 * gain:.1g}% of the error"
            )
        if outcome == "better":
            return "add other kinds of model, because combining models helps here"
        if interval[0] > 0 or interval[1] < 0:
            return "check the rows with the largest errors, because a few of them decide the difference"
        if difference > 0:
            size = "this gain" if gain is None else f"a gain of {gain:.0%} of the error"
            return f"get more data, because {size} would be worth having, but could be chance"
        if correlation is None or correlation > _HIGH_CORRELATION:
            return "add other kinds of model, because these make much the same errors"
        return "try another meta model. The models make different errors, but no strategy gained from that"
