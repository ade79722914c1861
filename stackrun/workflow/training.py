"""Train by a plan: search for or fit the base models, and combine them by each strategy."""

import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from stackrun.config.registry import STRATEGIES
from stackrun.core.predictions import assemble
from stackrun.core.task import Targets, Task
from stackrun.core.threads import apply_standard_settings, get_threadpool_controller
from stackrun.ensembling.cross_fitting import CrossFitter, ExternalModel
from stackrun.ensembling.strategies import Strategy
from stackrun.errors import InputError, Notice, StackrunError, format_list
from stackrun.evaluation.outcome import Outcome
from stackrun.execution.jobs import Failure, format_warnings
from stackrun.execution.members import Member, Scope, fit_members
from stackrun.execution.scheduler import TIME_LIMIT_REASON, Resources, Scheduler
from stackrun.execution.timeout import DeadlineExceededError, call_with_deadline
from stackrun.learners.candidates import Candidate, get_model_name
from stackrun.search.auto import run_auto_search
from stackrun.search.forecast_search import run_forecast_search
from stackrun.search.plan import Plan
from stackrun.search.trials import Trials
from stackrun.search.tuning import tune_models

_LEAKS_BETWEEN_LEVELS = "stacking a stack makes the cross-validated score too good. To rank it, set evaluation: nested"
_LEAKS_WITH_FEATURES = "passthrough makes the cross-validated score too good. To rank it, set evaluation: nested"


def train(
    plan: Plan, resources: Resources, start_time: float, external_models: Sequence[ExternalModel] = ()
) -> Outcome:
    """Run `plan`. The time limit counts from `start_time`, a `time.monotonic()` value."""
    scheduler = Scheduler(plan.dataset, resources)
    deadline = start_time + plan.config.time_limit if plan.config.time_limit else None
    get_threadpool_controller.cache_clear()
    with apply_standard_settings():
        with closing(scheduler):
            members, *outer_members = _fit_base_models(plan, scheduler, deadline)
        if not members and not external_models:
            reasons = "".join(
                f"\n  {name}: {reason}" for name, reason in (scheduler.failures | scheduler.skipped).items()
            )
            raise StackrunError(f"No model could finish.{reasons}")
        outcome = Outcome(plan, _build_cross_fitter(plan, plan.scope, members, resources.cores), scheduler)
        for external_model in external_models:
            outcome.cross_fitter.add_external_model(external_model)
        scopes = zip(plan.make_outer_scopes(), outer_members, strict=True)
        outer = [_build_cross_fitter(plan, scope, scope_members, resources.cores) for scope, scope_members in scopes]
        for strategy in plan.strategies:
            outer = _add_strategy(outcome, outer, strategy, deadline)
    outcome.outer = outer
    if outer:
        _score_nested(outcome)
    else:
        _mark_leaky_stacks_unranked(outcome)
    for name, member in members.items():
        lines = dict.fromkeys(line for fit in member.fits for line in fit.warnings)
        outcome.warnings += [Notice("model", f"{name}: {line}") for line in list(lines)[:3]]
    for name in dict.fromkeys(member.candidate.family for member in members.values() if member.ignores_seed):
        text = (
            f"{name}: every seed gave the same predictions, since nothing is random with these parameters. "
            "Remove seeds, or let the model sample rows or columns, as a booster does with subsample."
        )
        outcome.warnings.append(Notice("seeds", text))
    return outcome


def _fit_base_models(plan: Plan, scheduler: Scheduler, deadline: float | None) -> list[dict[str, Member]]:
    """Return the members of the run itself, followed by those of each outer fold."""
    outer = plan.make_outer_scopes()
    if deadline is not None:
        scheduler.deadline = _compute_deadline(
            (_estimate_finishing_seconds(plan) + _estimate_meta_seconds(plan)) * (1 + len(outer)), deadline
        )
    if plan.config.has_auto_search or any(candidate.spec.tune for candidate in plan.candidates):
        return _search_and_fit(plan, scheduler, outer)
    candidates = list(plan.candidates)
    if deadline is not None:  # the quickest first, so that something finishes
        candidates.sort(key=lambda candidate: candidate.estimate_seconds(len(plan.targets), len(plan.targets.classes)))
    scopes = fit_members(scheduler, candidates, [plan.scope, *outer], plan.is_stacked_naively)
    return [
        {candidate.name: members[candidate.name] for candidate in plan.candidates if candidate.name in members}
        for members in scopes
    ]


def _search_and_fit(plan: Plan, scheduler: Scheduler, outer: list[Scope]) -> list[dict[str, Member]]:
    trials = Trials(plan.config, plan.dataset.task, plan.scope, plan.metric, scheduler, plan.is_stacked_naively)
    search_deadline = scheduler.deadline
    if search_deadline is not None and outer:  # each outer fold costs about as much again
        scheduler.deadline = time.monotonic() + (search_deadline - time.monotonic()) / (1 + len(outer))
    user_candidates = [candidate for candidate in plan.candidates if candidate.name not in plan.options]
    trials.fit([candidate for candidate in user_candidates if not candidate.spec.tune])
    tune_models(trials, [candidate for candidate in user_candidates if candidate.spec.tune])
    auto_candidates = [candidate for candidate in plan.candidates if candidate.name in plan.options]
    if auto_candidates and plan.folds.is_forward:
        run_forecast_search(trials, auto_candidates, plan.options)
    elif auto_candidates:
        member_seconds = _estimate_member_seconds(plan, scheduler.resources.cores)
        if scheduler.deadline is not None:  # the strategies and the baseline are scored like members
            scheduler.deadline = _compute_deadline(member_seconds * (len(plan.strategies) + 1), scheduler.deadline)
        run_auto_search(trials, auto_candidates, plan.options, member_seconds)
        if search_deadline is not None:
            search_deadline -= member_seconds * len(trials.members) * (1 + len(outer))
    scheduler.deadline = search_deadline
    selected: list[Candidate] = [member.candidate for member in trials.members.values()]
    outer_members = fit_members(scheduler, selected, outer, plan.is_stacked_naively)
    members = {
        name: member.truncate_seeds(min(scope[name].candidate.spec.seeds for scope in (trials.members, *outer_members)))
        for name, member in trials.members.items()
        if all(name in scope for scope in outer_members)
    }
    return [members, *outer_members]


def _compute_deadline(seconds: float, deadline: float) -> float:
    """Return the time `seconds` before `deadline`, but reserve at most half of the remaining time."""
    return deadline - min(seconds, (deadline - time.monotonic()) / 2)


def _estimate_finishing_seconds(plan: Plan) -> float:
    """Estimate the time to combine, score and save after the base fits. A race reserves time for its own members."""
    position_count, class_count = len(plan.folds.rows), len(plan.targets.classes)
    candidates = [item for item in plan.candidates if plan.folds.is_forward or item.name not in plan.options]
    model_count = min(sum(candidate.spec.trials if candidate.spec.tune else 1 for candidate in candidates), 12)
    cell_count = position_count * (3 + class_count) * (model_count + len(plan.strategies))
    table_seconds = 1.4e-3 * len(plan.dataset.task.features) + 6e-7 * len(plan.targets)  # the profile and the drivers
    return 0.3 + table_seconds + cell_count * (3 + len(plan.strategies)) * 2.5e-8


def _estimate_member_seconds(plan: Plan, cores: int) -> float:
    """Estimate the time that one more member adds to combining, scoring, slimming and saving."""
    split_count, cell_count = len(plan.folds.splits), len(plan.folds.rows) * (1 + len(plan.targets.classes))
    # Slimming uses a sample of the rows, and a greedy search evaluates the metric at each of its steps.
    seconds = 0.004 * split_count + (1e-6 * min(cell_count, 300_000) + 4e-7 * cell_count) / min(cores, 2)
    if any(STRATEGIES[strategy.method].evaluates_metric for strategy in plan.strategies):
        seconds += split_count * (0.005 + 1e-6 * min(cell_count, 60_000))
    return seconds


def _estimate_meta_seconds(plan: Plan) -> float:
    position_count, class_count = len(plan.folds.rows), len(plan.targets.classes)
    seconds = [
        strategy.meta.estimate_seconds(position_count, class_count) for strategy in plan.strategies if strategy.meta
    ]
    return sum(seconds) * len(plan.folds.splits)


def _build_cross_fitter(plan: Plan, scope: Scope, members: dict[str, Member], cores: int) -> CrossFitter:
    task, new_rows = plan.dataset.task, plan.dataset.test_rows
    if scope.new_rows is not None:
        new_rows = task.rows[scope.new_rows]
        task = Task(task.rows[scope.rows], task.features, task.targets[scope.rows])
    cross_fitter = CrossFitter(task, scope.folds, new_rows, plan.metric, plan.config.threshold, cores)
    cross_fitter.add_baseline()
    for member in members.values():
        cross_fitter.add_member(member)
    return cross_fitter


def _add_strategy(
    outcome: Outcome, outer: list[CrossFitter], planned: Strategy, deadline: float | None
) -> list[CrossFitter]:
    """Add `planned` to the run and to each outer fold, or record why it failed. Return the outer cross-fitters."""
    scheduler = outcome.scheduler
    if deadline and time.monotonic() > deadline:
        scheduler.skipped[planned.name] = "time_limit ran out"
    elif strategy := _resolve_members(outcome, planned):
        work = partial(_cross_fit, [outcome.cross_fitter, *outer], strategy, _select_test_rows(outcome.plan, strategy))
        try:
            if deadline and strategy.meta:  # a pool is quick, but an estimator can take any time
                deadline = _compute_deadline(_estimate_finishing_seconds(outcome.plan), deadline)
                cross_fitters, messages = call_with_deadline(
                    deadline, work, strategy.meta, scheduler.resources.model_directory is not None
                )
            else:
                cross_fitters, messages = work()
        except InputError:
            raise
        except DeadlineExceededError:
            scheduler.skipped[strategy.name] = TIME_LIMIT_REASON
        except Exception as error:  # a meta model's own code can raise anything
            reason = str(error) if isinstance(error, StackrunError) else Failure.from_exception(error).reason
            scheduler.failures[strategy.name] = f"failed: {reason}"
            outcome.results.pop(strategy.name, None)  # it may have failed only in an outer fold
        else:
            outcome.cross_fitter, *outer = cross_fitters
            outcome.warnings += [Notice("model", f"{strategy.name}: {message}") for message in messages[:3]]
            outcome.strategies.append(strategy)
    return outer


def _resolve_members(outcome: Outcome, strategy: Strategy) -> Strategy | None:
    """Return `strategy` over the results that finished, or None after recording why it cannot run."""
    plan, cross_fitter, scheduler = outcome.plan, outcome.cross_fitter, outcome.scheduler
    requested = strategy.spec.models or [get_model_name(spec) for spec in plan.config.base_models]
    if failed := [name for name in requested if name in scheduler.failures]:
        scheduler.failures[strategy.name] = f"not run, as it needs {format_list(failed)}"
        return None
    # A tuned model expands to its trials, and `auto` to the models that it selected. A skipped model expands to none.
    families = {name: member.candidate.family for name, member in cross_fitter.members.items()}
    expansions = [[name for name in cross_fitter.results if key in (name, families.get(name))] for key in requested]
    names = list(dict.fromkeys(name for expansion in expansions for name in expansion))
    weights = strategy.spec.weights and [
        weight for weight, expansion in zip(strategy.spec.weights, expansions, strict=True) if expansion
    ]
    if not names or (weights and not any(weights)):
        scheduler.skipped[strategy.name] = "none of its members finished"
        return None
    return replace(strategy, spec=strategy.spec.model_copy(update={"models": names, "weights": weights}))


def _select_test_rows(plan: Plan, strategy: Strategy) -> tuple[np.ndarray, Targets] | None:
    """Return the labelled test rows and their targets for `meta_rows: test`, and otherwise None."""
    if strategy.spec.meta_rows != "test":
        return None
    targets, labelled = plan.dataset.test_targets, plan.dataset.labeled_test_rows
    assert targets is not None and labelled is not None
    known = np.flatnonzero(targets.values >= 0) if targets.classes else slice(None)
    return labelled[known], targets[known]


def _cross_fit(
    cross_fitters: list[CrossFitter], strategy: Strategy, test: tuple[np.ndarray, Targets] | None
) -> tuple[list[CrossFitter], list[str]]:
    """Add `strategy` to `cross_fitters`, the run's own first. Return them, since a worker has copies, and warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cross_fitters[0].add_strategy(strategy, strategy.spec.models, test)
    if test is None:
        with warnings.catch_warnings(action="ignore"):  # duplicates of those above
            for cross_fitter in cross_fitters[1:]:
                cross_fitter.add_strategy(strategy, strategy.spec.models)
    return cross_fitters, format_warnings(caught)


def _mark_leaky_stacks_unranked(outcome: Outcome) -> None:
    """Set `unranked_reason` on the results whose cross-validated score is optimistic without nested evaluation.

    A meta model learns from predictions of fits that saw the fold that it is scored on. A weighted average cannot
    exploit that. With `passthrough`, a meta model can recover the held-out targets of a category level, and scores well
    on pure noise.
    """
    specs = {
        strategy.name: strategy.spec for strategy in outcome.strategies if not strategy.entry.uses_training_predictions
    }
    for name, result in outcome.results.items():
        if result.level > 1:
            result.unranked_reason = _LEAKS_BETWEEN_LEVELS
        elif name in specs and not outcome.plan.folds.is_forward:
            inherits = any(outcome.results[member].unranked_reason == _LEAKS_WITH_FEATURES for member in result.members)
            result.unranked_reason = _LEAKS_WITH_FEATURES if specs[name].passthrough or inherits else None


def _score_nested(outcome: Outcome) -> None:
    """Replace each result's out-of-fold predictions by those of the outer cross-fitters, which never saw the fold."""
    for name, result in outcome.results.items():
        if not result.is_leaky:
            parts = [
                new for cross_fitter in outcome.outer if (new := cross_fitter.results[name].new_predictions) is not None
            ]
            result.out_of_fold = assemble(parts, outcome.plan.folds.positions)
