"""Tune a model's parameters on the run's folds. Each trial that finishes becomes a base model."""

import itertools
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from stackrun.config.specs import Config, ModelSpec, RangeSpec
from stackrun.core.predictions import Predictions, assemble, make_perfect_values
from stackrun.core.task import Targets, Task
from stackrun.ensembling.decisions import apply_cost_rule
from stackrun.errors import InputError
from stackrun.execution.members import plan_jobs
from stackrun.learners.candidates import Candidate, make_candidate
from stackrun.learners.construction import SEED_PARAMS
from stackrun.learners.seeds import add_seed_copies
from stackrun.metrics.base import Metric
from stackrun.metrics.log_loss import LogLoss
from stackrun.search.trials import Trials

_BATCH_SIZE = 4  # fixed, so that the proposals do not depend on --jobs
_SCREENING_FOLD_COUNT = 2
_DEFAULT_TRIALS = ModelSpec.model_fields["trials"].default  # so that a stored config omits the key
SearchSpace = dict[str, list[Any] | RangeSpec]


def check_search_space(spec: ModelSpec, config: Config, task: Task) -> None:
    """Construct the estimator with each choice, and with both ends of each range."""
    if not spec.tune:
        if "trials" in spec.model_fields_set:
            raise spec.make_error("`trials` goes with `tune`.", "trials")
        return
    space = _parse_search_space(spec)
    for key, values in space.items():
        if key in SEED_PARAMS and spec.seeds > 1:
            raise spec.make_error(f"`seeds` sets {key} for each fit, so it cannot be tuned too.", "tune", key)
        for value in values if isinstance(values, list) else (values.low, values.high):
            try:
                make_candidate(spec.model_copy(update={"params": spec.params | {key: value}}), config, task)
            except InputError as error:
                raise spec.make_error(str(error).partition(f"params.{key}: ")[2] or str(error), "tune", key) from None
    if _expand_grid(space, spec.trials) is None:
        _import_optuna(spec)


def list_trial_names(model: Candidate) -> list[str]:
    spec = model.spec
    count = len(_expand_grid(_parse_search_space(spec), spec.trials) or range(spec.trials)) if spec.tune else 0
    return [f"{model.name}_{index + 1}" for index in range(count)]


def _parse_search_space(spec: ModelSpec) -> SearchSpace:
    space: SearchSpace = {}
    for key, values in spec.tune.items():
        try:
            space[key] = entry = values if isinstance(values, list) and values else RangeSpec.model_validate(values)
        except ValidationError:
            message = f"{values!r} should be a list of choices, or {{low, high, log}}."
            raise spec.make_error(message, "tune", key) from None
        if isinstance(entry, RangeSpec) and (entry.low >= entry.high or (entry.log and entry.low <= 0)):
            raise spec.make_error("low must be under high, and above zero on a log scale.", "tune", key)
    return space


def _expand_grid(space: SearchSpace, max_count: int) -> list[dict[str, Any]] | None:
    """Return every combination, or None if `space` has a range or more than `max_count` combinations."""
    choices = [values for values in space.values() if isinstance(values, list)]
    if len(choices) < len(space) or math.prod(map(len, choices)) > max_count:
        return None
    return [dict(zip(space, combination, strict=True)) for combination in itertools.product(*choices)]


def _import_optuna(spec: ModelSpec) -> Any:
    try:
        import optuna
    except ImportError:
        message = "ranges and large grids need Optuna. Install it with `pip install optuna`."
        raise spec.make_error(message, "tune") from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def tune_models(trials: Trials, candidates: Sequence[Candidate]) -> None:
    """Tune `candidates` round-robin, one batch at a time, so that they share the time limit."""
    for _ in itertools.zip_longest(*(_run_batches(trials, candidate) for candidate in candidates)):
        pass
    for candidate in candidates:
        if not any(member.candidate.family == candidate.name for member in trials.members.values()):
            reasons = trials.scheduler.skipped if trials.config.time_limit else trials.scheduler.failures
            reasons[candidate.name] = "none of its trials finished"


def _run_batches(trials: Trials, model: Candidate) -> Iterator[None]:
    """Run the trials of `model`, and yield after each batch."""
    spec, space = model.spec, _parse_search_space(model.spec)
    grid, study = _expand_grid(space, spec.trials), None
    if grid is None:
        optuna = _import_optuna(spec)
        sampler = optuna.samplers.TPESampler(seed=trials.config.seed, n_startup_trials=2 * _BATCH_SIZE)
        study = optuna.create_study(direction="maximize", sampler=sampler)
    names = list_trial_names(model)
    scores: dict[str, float | None] = {}  # the signed screening score by repr(params); None if the trial failed
    for indices in itertools.batched(range(len(names)), _BATCH_SIZE, strict=False):
        if trials.seconds_left <= 0:
            trials.scheduler.skipped[f"{model.name}, trials {indices[0] + 1} to {len(names)}"] = "time_limit ran out"
            return
        with warnings.catch_warnings(action="ignore"):
            proposals = [study.ask() for _ in indices] if study else []
            batch = (
                [grid[index] for index in indices] if grid else [_suggest_params(trial, space) for trial in proposals]
            )
        candidates: dict[str, Candidate] = {}
        for index, params in zip(indices, batch, strict=True):
            if repr(params) not in scores | candidates:
                update = {"name": names[index], "params": spec.params | params, "tune": {}, "trials": _DEFAULT_TRIALS}
                try:
                    candidate = make_candidate(spec.model_copy(update=update), trials.config, trials.task, model.name)
                    candidates[repr(params)] = add_seed_copies(candidate, trials.config, trials.task)
                except InputError as error:  # each value is valid by itself, but this combination is not
                    trials.scheduler.failures[names[index]] = f"failed: {error}"
                    scores[repr(params)] = None
        scores |= zip(candidates, _score_on_screening_folds(trials, list(candidates.values())), strict=True)
        valid_scores = {key: score for key, score in scores.items() if score is not None}
        cutoff = statistics.median(valid_scores.values()) if len(valid_scores) > _BATCH_SIZE else -math.inf
        trials.fit([candidates[key] for key in candidates if key in valid_scores and valid_scores[key] >= cutoff])
        # The sampler gets the screening score of every trial, so that all its scores are comparable.
        for proposal, params in zip(proposals, batch, strict=False):
            assert study is not None
            study.tell(proposal, valid_scores.get(repr(params), -math.inf))
        yield


def _suggest_params(trial: Any, space: SearchSpace) -> dict[str, Any]:
    params = {}
    for key, values in space.items():
        if isinstance(values, list):
            params[key] = values[trial.suggest_categorical(key, list(range(len(values))))]
        elif isinstance(values.low, int) and isinstance(values.high, int):
            params[key] = trial.suggest_int(key, values.low, values.high, log=values.log)
        else:
            params[key] = float(f"{trial.suggest_float(key, values.low, values.high, log=values.log):.6g}")
    return params


def _score_on_screening_folds(trials: Trials, candidates: list[Candidate]) -> list[float | None]:
    """Return each candidate's signed score on the first folds, with its first seed. A full trial reuses these fits."""
    folds = trials.scope.folds
    count = min(_SCREENING_FOLD_COUNT, len(folds.splits))
    jobs = [
        plan_jobs(candidate, trials.scope, trials.is_stacked_naively(candidate))[:count] for candidate in candidates
    ]
    fits = trials.scheduler.run(list(itertools.chain.from_iterable(jobs)))
    targets = folds.select_targets(trials.task.targets)[folds.find_positions(list(range(count)))]
    scores: list[float | None] = []
    for candidate_fits in itertools.batched(fits, count, strict=True):
        parts = [fit.predictions["valid"] for fit in candidate_fits if fit]
        scores.append(_score(trials.metric, targets, assemble(parts, folds.positions[:count])) if parts else None)
    return scores


def _score(metric: Metric, targets: Targets, predictions: Predictions) -> float:
    """Return the signed score, or that of log loss if no screening fold has two classes for `metric` to compare."""
    if targets.classes and not metric.is_pooled(targets):
        perfect = Predictions(make_perfect_values(targets), predictions.kind)
        metric = LogLoss() if math.isnan(metric(targets, perfect)) else metric
    return metric.compute_signed_score(targets, apply_cost_rule(predictions, metric))
