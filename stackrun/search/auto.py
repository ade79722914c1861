"""`auto`: race the portfolio's candidates until the time limit, or without one until the score stops improving."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from stackrun.core.predictions import Predictions, make_perfect_values
from stackrun.core.scales import compute_spread_scale
from stackrun.ensembling.strategies.nnls import solve_simplex_weights
from stackrun.execution.jobs import Fit, Job
from stackrun.execution.members import plan_jobs
from stackrun.learners.candidates import Candidate
from stackrun.search.portfolio import MANY_CLASSES, PortfolioEntry
from stackrun.search.racing import Blend, Contender, Screening, run_race, sort_contenders
from stackrun.search.trials import Trials

MEMORY_REASON = "its features would take too much memory"
_MAX_FIT_BYTES = 2 * 2**30
_MAX_CELLS = 100_000  # rows x outputs of the errors that the race compares
MANY_CLASSES_FACTOR = 0.02  # of the prior gain of a model that is fitted for each class
# A fallback is fitted first unless a contender with this prior gain finishes in this fraction of the time limit.
_MIN_FIRST_GAIN, _MAX_FIRST_FRACTION = 0.12, 0.5


def run_auto_search(
    trials: Trials, candidates: Sequence[Candidate], portfolio: Mapping[str, PortfolioEntry], member_seconds: float
) -> None:
    """`member_seconds` is the time that each further member adds to the steps after the search."""
    fitter = _SchedulerFitter(trials, candidates, member_seconds)
    row_count, class_count = len(trials.scope.folds.splits[0][0]), len(trials.task.targets.classes)
    contenders, fallbacks, has_many_classes = [], [], class_count >= MANY_CLASSES
    for candidate in candidates:
        entry, fit_count = portfolio[candidate.name], len(fitter.plan_jobs(candidate.name))
        seconds = entry.cost_factor * candidate.estimate_seconds(row_count, class_count)
        gain = entry.priority * (MANY_CLASSES_FACTOR if has_many_classes and candidate.entry.per_class else 1)
        contender = Contender(candidate.name, gain, seconds, fit_count, type(candidate.estimator).__name__)
        if not entry.priority:
            fallbacks.append(contender)
        elif candidate.estimate_bytes(row_count, class_count) > _MAX_FIT_BYTES:
            trials.scheduler.skipped[candidate.name] = MEMORY_REASON
        else:
            contenders.append(contender)
    contenders = sort_contenders(contenders)

    def fits_within(contender: Contender, fraction: float) -> bool:
        wave_count = math.ceil(contender.fit_count / fitter.worker_count)
        return wave_count * contender.estimated_seconds < fraction * trials.seconds_left

    # With many classes, a fallback booster is slower than most contenders.
    first_choices = [item for item in contenders if has_many_classes or item.prior_gain >= _MIN_FIRST_GAIN]
    if fallbacks and not any(fits_within(contender, _MAX_FIRST_FRACTION) for contender in first_choices):
        fitter.finish([next((item for item in fallbacks if fits_within(item, 1)), fallbacks[-1]).name], [])
    trials.scheduler.skipped |= run_race(contenders, fitter)
    for fallback in fallbacks:  # the estimates were too low, or every fit failed
        if not trials.members and trials.seconds_left > 0:
            fitter.finish([fallback.name], [])
    trials.scheduler.prefetch([])


class _SchedulerFitter:
    """The `Fitter` that runs the jobs of a race. Its screening fits are reused as the members' first folds."""

    def __init__(self, trials: Trials, candidates: Sequence[Candidate], member_seconds: float) -> None:
        self.trials, self.candidates = trials, {candidate.name: candidate for candidate in candidates}
        self.worker_count, self.member_seconds = trials.scheduler.resources.cores, member_seconds
        folds = trials.scope.folds
        self.targets = folds.select_targets(trials.task.targets)
        self.target_scale = 1 if self.targets.classes else compute_spread_scale(self.targets.values)
        self.fold_sample, self.sample = (
            self._sample_indices(len(rows)) for rows in (folds.positions[0], self.targets.values)
        )
        self.fold_positions = folds.positions[0][self.fold_sample]
        self.member_errors: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # on the first fold, and on all folds

    @property
    def seconds_left(self) -> float:
        return self.trials.seconds_left

    def plan_jobs(self, name: str) -> list[Job]:
        candidate = self.candidates[name]
        return plan_jobs(candidate, self.trials.scope, self.trials.is_stacked_naively(candidate))

    def screen(self, names: Sequence[str], next_names: Sequence[str]) -> dict[str, Screening]:
        scheduler = self.trials.scheduler
        scheduler.prefetch(self._plan_screening_jobs([*names, *next_names]))
        fits = scheduler.run(self._plan_screening_jobs(names))
        return {name: self._make_screening(name, fit) for name, fit in zip(names, fits, strict=True) if fit}

    def finish(self, names: Sequence[str], next_names: Sequence[str]) -> None:
        scheduler = self.trials.scheduler
        scheduler.prefetch(self._plan_screening_jobs(next_names))
        members = self.trials.fit([self.candidates[name] for name in names])
        if scheduler.deadline is not None:
            scheduler.deadline -= self.member_seconds * len(members)

    def fit_blend(self) -> Blend | None:
        for name in self.trials.members.keys() - self.member_errors.keys():
            predictions = self.trials.members[name].assemble_out_of_fold(self.trials.scope.folds)
            self.member_errors[name] = (
                self._compute_errors(predictions[self.fold_positions], self.fold_positions),
                self._compute_errors(predictions[self.sample], self.sample).ravel(),
            )
        if not self.member_errors:
            return None
        fold_errors, errors = map(np.stack, zip(*map(self.member_errors.get, self.trials.members), strict=True))
        gram = errors @ errors.T
        weights = solve_simplex_weights(gram)
        return Blend(np.tensordot(weights, fold_errors, 1), float(weights @ gram @ weights))

    def _make_screening(self, name: str, fit: Fit) -> Screening:
        errors = self._compute_errors(fit.predictions["valid"][self.fold_sample], self.fold_positions)
        final_fit_count = 1 if self.candidates[name].refit else len(self.trials.scope.folds.splits)
        return Screening(errors, fit.seconds, fit.footprint.cost * final_fit_count)

    def _plan_screening_jobs(self, names: Sequence[str]) -> list[Job]:
        return [replace(first, later_job_count=len(rest)) for first, *rest in map(self.plan_jobs, names)]

    def _sample_indices(self, count: int) -> np.ndarray:
        size = _MAX_CELLS // max(len(self.targets.classes), 2)
        return np.arange(count) if count <= size else np.sort(np.random.default_rng(0).choice(count, size, False))

    def _compute_errors(self, predictions: Predictions, positions: np.ndarray) -> np.ndarray:
        """Return errors whose sum of squares is the metric's training loss, or for classes the Brier score."""
        targets, objective = self.targets[positions], self.trials.metric.objective
        actual = make_perfect_values(targets)
        if objective.log_target:
            errors = np.log1p(predictions.values.clip(0)) - np.log1p(actual)
        else:
            errors = (predictions.values - actual) / self.target_scale
        if objective.loss == "absolute_error":
            errors = np.sign(errors) * np.sqrt(np.abs(errors))
        return errors * np.sqrt(targets.row_weights)[:, None]
