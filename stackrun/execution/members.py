"""Plan the jobs of the base models, and group the resulting fits by model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from statistics import fmean

import numpy as np

from stackrun.core.folds import Folds
from stackrun.core.predictions import Predictions, assemble, average
from stackrun.execution.jobs import Fit, Job
from stackrun.execution.scheduler import Scheduler
from stackrun.learners.candidates import Candidate


@dataclass(frozen=True)
class Scope:
    """The training rows of one complete procedure, and the new rows that it predicts."""

    rows: np.ndarray  # indices into the training task; `folds` indexes this array
    folds: Folds
    has_new_rows: bool
    new_rows: np.ndarray | None = None  # None: the test rows
    label: str = ""  # names an outer fold


@dataclass(frozen=True)
class Member:
    candidate: Candidate
    fold_fits: list[list[Fit]]  # for each split, a fit for each seed
    full_fits: list[Fit]  # on all rows, for each seed; empty where nothing needs them

    @property
    def final_fits(self) -> list[Fit]:
        """The fits that predict new rows."""
        return self.full_fits if self.candidate.refit else [fit for fits in self.fold_fits for fit in fits]

    @property
    def fits(self) -> list[Fit]:
        return [fit for fits in (*self.fold_fits, self.full_fits) for fit in fits]

    @property
    def ignores_seed(self) -> bool:
        folds = [[fit.predictions["valid"].values for fit in fits] for fits in self.fold_fits]
        return len(folds[0]) > 1 and all(np.array_equal(first, other) for first, *rest in folds for other in rest)

    def assemble_out_of_fold(self, folds: Folds) -> Predictions:
        return assemble([average_over_seeds(fits, "valid") for fits in self.fold_fits], folds.positions)

    def truncate_seeds(self, count: int) -> Member:
        """Return the member that a config with `seeds: count` would give."""
        candidate = self.candidate
        if count == candidate.spec.seeds:
            return self
        spec, copies = candidate.spec.model_copy(update={"seeds": count}), candidate.seed_copies[: count - 1]
        candidate = replace(candidate, spec=spec, seed_copies=copies)
        return Member(candidate, [fits[:count] for fits in self.fold_fits], self.full_fits[:count])


def average_over_seeds(fits: Sequence[Fit], part: str) -> Predictions:
    """Return the mean prediction of `part` by `fits`, which differ only in their seed."""
    return average([fit.predictions[part] for fit in fits])


def plan_jobs(candidate: Candidate, scope: Scope, naive: bool) -> list[Job]:
    """Return one job per fold, then one on all rows if needed. With `naive`, each also predicts its training rows."""
    new_parts = {"new": scope.new_rows} if scope.has_new_rows else {}
    is_final = not scope.label
    jobs = []
    for index, (train, valid) in enumerate(scope.folds.splits):
        rows = scope.rows[train]
        parts = ({} if candidate.refit else new_parts) | ({"train": rows} if naive else {})
        label = f"{scope.label}fold {index + 1}"
        jobs.append(Job(candidate, label, rows, scope.rows[valid], parts, is_final and not candidate.refit))
    if candidate.refit or naive:
        parts = new_parts | ({"train": scope.rows} if naive else {})
        jobs.append(Job(candidate, f"{scope.label}the fit on all rows", scope.rows, None, parts, is_final))
    return jobs


def fit_members(
    scheduler: Scheduler,
    candidates: Sequence[Candidate],
    scopes: Sequence[Scope],
    is_naive: Callable[[Candidate], bool],
) -> list[dict[str, Member]]:
    """Return, for each scope, the members that finished in all scopes, by name.

    `is_naive` returns whether a candidate is a member of a naive stack.
    """
    seeds = [[(copy, is_naive(candidate)) for copy in (candidate, *candidate.seed_copies)] for candidate in candidates]
    # Under a time limit, every model gets its first seed before any gets a second, and keeps those that finish.
    batches = [[item for copies in seeds for item in copies]] if scheduler.deadline is None else zip_longest(*seeds)
    model_names = {copy.name: first.name for first in candidates for copy in (first, *first.seed_copies)}
    fits_by_name: dict[str, list[list[Fit]]] = {}
    for batch in batches:
        dropped = {model_names.get(name) for name in scheduler.failures | scheduler.skipped}
        fits_by_name |= _fit_batch(
            scheduler, [item for item in batch if item and model_names[item[0].name] not in dropped], scopes
        )

    members: list[dict[str, Member]] = [{} for _ in scopes]
    for candidate in candidates:
        _merge_seed_failures(scheduler, candidate)
        names = list(takewhile(fits_by_name.__contains__, (copy.name for copy in (candidate, *candidate.seed_copies))))
        for index, scope in enumerate(scopes if names and candidate.name not in scheduler.failures else ()):
            by_job = [list(fits) for fits in zip(*(fits_by_name[name][index] for name in names), strict=True)]
            split_count = len(scope.folds.splits)
            member = Member(candidate, by_job[:split_count], by_job[split_count] if by_job[split_count:] else [])
            members[index][candidate.name] = member.truncate_seeds(len(names))
    return members


def _merge_seed_failures(scheduler: Scheduler, candidate: Candidate) -> None:
    """Report a failure under any seed as the model's, and a skipped seed together with all later seeds."""
    for number, copy in enumerate(candidate.seed_copies, 2):
        if reason := scheduler.failures.pop(copy.name, None):
            scheduler.failures.setdefault(candidate.name, f"{reason} (seed {number})")
        if number < (last := candidate.spec.seeds) and copy.name in scheduler.skipped:
            scheduler.skipped[f"{candidate.name} (seeds {number} to {last})"] = scheduler.skipped.pop(copy.name)


def _fit_batch(
    scheduler: Scheduler, candidates: Sequence[tuple[Candidate, bool]], scopes: Sequence[Scope]
) -> dict[str, list[list[Fit]]]:
    """Return the fits in each scope, by name, of the candidates that finished. Each is paired with its `naive` flag."""
    plans = [
        (candidate, scope, plan_jobs(candidate, scope, naive)) for candidate, naive in candidates for scope in scopes
    ]
    fits: dict[int, Fit | None] = {}

    def run_jobs(jobs: dict[int, Job]) -> None:
        fits.update(zip(jobs, scheduler.run(list(jobs.values())), strict=True))

    def needs_fold_rounds(job: Job) -> bool:  # without validation rows, it takes its rounds from the folds
        return job.valid is None and job.candidate.stopping_rounds > 0

    run_jobs({id(job): job for _, _, jobs in plans for job in jobs if not needs_fold_rounds(job)})
    deferred_jobs = {}
    for _, scope, jobs in plans:
        fold_fits = [fits[id(job)] for job in jobs[:-1]]
        if needs_fold_rounds(jobs[-1]) and all(fold_fits):
            rounds = [fit.rounds for fit in fold_fits if fit and fit.rounds]
            # A forward fold stops early wherever the season changes, which says little about the whole history.
            aggregate = max if scope.folds.is_forward else fmean
            deferred_jobs[id(jobs[-1])] = replace(jobs[-1], rounds=int(aggregate(rounds)) if rounds else None)
    run_jobs(deferred_jobs)

    fits_by_name: dict[str, list[list[Fit]]] = {}
    for candidate, _, jobs in plans:
        if candidate.name not in scheduler.failures | scheduler.skipped:
            fits_by_name.setdefault(candidate.name, []).append([fit for job in jobs if (fit := fits[id(job)])])
    return fits_by_name
