import math

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from stackrun.execution.scheduler import TIME_LIMIT_REASON
from stackrun.search.racing import (
    CONVERGED_REASON,
    DROPPED_REASON,
    Blend,
    Contender,
    Screening,
    estimate_gains,
    run_race,
    sort_contenders,
)

FOLD_COUNT = 5


class FakeFitter:
    """Has a simulated clock, and blends by averaging."""

    worker_count, member_seconds = 1, 0.0

    def __init__(self, errors, seconds_left, seconds=None, inference_costs=None):
        self.errors, self.seconds_left = errors, seconds_left
        self.seconds = dict.fromkeys(errors, 1.0) | (seconds or {})
        self.inference_costs = inference_costs or {}
        self.finished = []

    def screen(self, names, next_names):
        self.seconds_left -= sum(self.seconds[name] for name in names)
        return {
            name: Screening(self.errors[name], self.seconds[name], self.inference_costs.get(name, 0))
            for name in names
            if self.errors[name] is not None
        }

    def finish(self, names, next_names):
        self.seconds_left -= (FOLD_COUNT - 1) * sum(self.seconds[name] for name in names)
        self.finished += names

    def fit_blend(self):
        if not self.finished:
            return None
        errors = np.mean([self.errors[name] for name in self.finished], axis=0)
        return Blend(errors, float(np.sum(errors**2)))

    def race(self):
        return run_race([Contender(name, 0.01, 1.0, FOLD_COUNT, "") for name in self.errors], self)


def make_errors(row_count, seed=0):
    """Return a first model, six that only add noise to it, and one whose errors are independent of it."""
    first, independent, *noise = np.random.default_rng(seed).normal(size=(8, row_count, 1))
    return {"first": first} | {f"noisy_{i}": first + noise[i] / 3 for i in range(6)} | {"independent": independent}


def test_on_a_large_fold_the_gain_is_that_of_the_best_weight():
    blend, *others = np.random.default_rng(0).normal(size=(3, 50_000, 2))
    errors = np.array([0.7 * blend + 0.8 * others[0], 0.3 * blend + 1.5 * others[1], 0.9 * blend, 1.1 * blend])
    gains, weights = estimate_gains(blend, errors, np.full(4, 0.01))
    for error, gain, weight in zip(errors[:2], gains, weights, strict=False):
        best = minimize_scalar(lambda w, error=error: np.sum((blend + w * (error - blend)) ** 2), bounds=(0, 1))
        assert (gain, weight) == pytest.approx((1 - best.fun / np.sum(blend**2), best.x), rel=0.01)
    assert (gains[2], weights[2], gains[3]) == pytest.approx((0.19, 1, 0), abs=0.003)


def test_a_small_fold_rules_out_no_candidate_and_a_large_fold_does():
    def estimate_noisy_gains(row_count):
        first, *noisy, _ = make_errors(row_count).values()
        return estimate_gains(first, np.array(noisy), np.full(6, 0.01))[0]

    assert estimate_noisy_gains(20).min() > 1e-3
    assert estimate_noisy_gains(50_000).max() < 1e-4


def test_a_late_contender_that_adds_to_the_blend_is_finished_before_earlier_ones_that_do_not():
    fitter = FakeFitter(make_errors(50_000), 38)  # fitting in order would not reach the eighth
    reasons = fitter.race()
    assert fitter.finished == ["first", "independent"]
    assert reasons == {f"noisy_{index}": DROPPED_REASON for index in range(6)}


@pytest.mark.parametrize("cost", [{"seconds": {"a": 3.0}}, {"inference_costs": {"a": 1e6}}])
def test_at_equal_gain_the_cheaper_contender_is_finished_first(cost):
    errors = make_errors(5000)
    fitter = FakeFitter({"first": errors["first"]} | dict.fromkeys("ab", errors["independent"]), 100, **cost)
    fitter.race()
    assert fitter.finished[:2] == ["first", "b"]


@pytest.mark.parametrize("seed", range(20))
def test_a_race_finishes_fits_only_within_its_time_and_accounts_for_every_contender(seed):
    random = np.random.default_rng(seed)
    errors = {str(index): random.normal(size=(30, 1)) for index in range(15)}
    seconds = dict(zip(errors, random.uniform(0.5, 1.5, 15), strict=True))
    fitter = FakeFitter(errors, random.uniform(9, 70), seconds)
    reasons = fitter.race()
    assert sorted([*fitter.finished, *reasons]) == sorted(errors)
    assert set(reasons.values()) <= {DROPPED_REASON, TIME_LIMIT_REASON}
    assert 0 <= fitter.seconds_left < 1.1 * FOLD_COUNT * 1.5 or not reasons


def test_without_a_time_limit_timings_change_nothing_and_the_race_stops_when_the_blend_does():
    first, *noise = np.random.default_rng(0).normal(size=(40, 30, 1))
    errors = {"first": first} | {str(index): first * 1.2 + values / 3 for index, values in enumerate(noise)}
    fitters = [FakeFitter(errors, math.inf, seconds) for seconds in ({}, {"first": 1e3, "1": 1e-3, "2": 50})]
    assert fitters[0].race() == (reasons := fitters[1].race())
    assert fitters[0].finished == fitters[1].finished
    assert reasons["38"] == CONVERGED_REASON


@pytest.mark.parametrize("seconds_left", [100, math.inf])
def test_a_race_continues_after_failures_and_perfect_predictions(seconds_left):
    errors = dict.fromkeys(map(str, range(12))) | dict.fromkeys(("perfect", "copy"), np.zeros((10, 1)))
    fitter = FakeFitter(errors, seconds_left)
    assert fitter.race() == {"copy": DROPPED_REASON}
    assert fitter.finished == ["perfect"]


def test_the_order_follows_the_cost_on_this_table():
    def list_names(booster_seconds):
        gains_and_seconds = {"booster": (0.05, booster_seconds), "net": (0.02, 1), "linear": (0.001, 0.01)}
        contenders = [Contender(name, *values, FOLD_COUNT, "") for name, values in gains_and_seconds.items()]
        return [contender.name for contender in sort_contenders(contenders)]

    assert list_names(1) == ["booster", "net", "linear"]
    assert list_names(26) == ["net", "booster", "linear"]
