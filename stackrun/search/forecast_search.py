"""`auto` for a forecast: fit a fixed list in order, since one forward fold says too little to race on."""

from collections.abc import Mapping, Sequence

from stackrun.execution.scheduler import TIME_LIMIT_REASON
from stackrun.learners.candidates import Candidate
from stackrun.search.portfolio import FIRST_BATCH_PRIORITY, MANY_CLASSES, PortfolioEntry
from stackrun.search.trials import Trials

_BATCH_SIZE = 3


def run_forecast_search(
    trials: Trials, candidates: Sequence[Candidate], portfolio: Mapping[str, PortfolioEntry]
) -> None:
    fallbacks = [candidate for candidate in candidates if not portfolio[candidate.name].priority]
    pending = [candidate for candidate in candidates if portfolio[candidate.name].priority]
    batch = [candidate for candidate in pending if portfolio[candidate.name].priority >= FIRST_BATCH_PRIORITY]
    if len(trials.task.targets.classes) >= MANY_CLASSES:
        batch = [candidate for candidate in batch if not candidate.entry.per_class] or batch
    if fallbacks and sum(_estimate_seconds(trials, candidate) for candidate in batch) > trials.seconds_left:
        batch = _select_batch(trials, fallbacks)[:1] or fallbacks[-1:]
    pending.sort(key=lambda candidate: portfolio[candidate.name].priority, reverse=True)
    while batch := batch or _select_batch(trials, pending):
        trials.fit(batch)
        names, batch = {candidate.name for candidate in batch}, []
        pending = [candidate for candidate in pending if candidate.name not in names]
    trials.scheduler.skipped |= dict.fromkeys((candidate.name for candidate in pending), TIME_LIMIT_REASON)


def _select_batch(trials: Trials, pending: Sequence[Candidate]) -> list[Candidate]:
    batch: list[Candidate] = []
    seconds_left = trials.seconds_left
    for candidate in pending:
        if len(batch) < _BATCH_SIZE and (seconds := _estimate_seconds(trials, candidate)) < seconds_left:
            batch.append(candidate)
            seconds_left -= seconds
    return batch


def _estimate_seconds(trials: Trials, candidate: Candidate) -> float:
    """Return the wall time of all its fits, calibrated on the measured fits of the same estimator class."""
    splits, class_count = trials.scope.folds.splits, len(trials.task.targets.classes)

    def estimate_nominal_seconds(candidate: Candidate) -> float:
        return candidate.estimate_seconds(len(splits[-1][0]), class_count) * (len(splits) + candidate.refit)

    members = [
        member
        for member in trials.members.values()
        if member.candidate.family == candidate.family and type(member.candidate.estimator) is type(candidate.estimator)
    ]
    measured_seconds = sum(fit.seconds for member in members for fit in member.fits)
    factor = measured_seconds / sum(estimate_nominal_seconds(member.candidate) for member in members) if members else 1
    return estimate_nominal_seconds(candidate) * factor / trials.scheduler.resources.cores
