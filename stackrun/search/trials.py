"""The state of a search. Searches propose candidates in fixed batches, and use only cross-validated scores."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stackrun.config.specs import Config
from stackrun.core.task import Task
from stackrun.execution.members import Member, Scope, fit_members
from stackrun.execution.scheduler import Scheduler
from stackrun.learners.candidates import Candidate
from stackrun.metrics.base import Metric


@dataclass
class Trials:
    """The inputs of a search, and the members that it has fitted so far."""

    config: Config
    task: Task
    scope: Scope
    metric: Metric
    scheduler: Scheduler
    is_stacked_naively: Callable[[Candidate], bool]
    members: dict[str, Member] = field(default_factory=dict)

    def fit(self, candidates: Sequence[Candidate]) -> list[Member]:
        (finished,) = fit_members(self.scheduler, candidates, [self.scope], self.is_stacked_naively)
        self.members |= finished
        return list(finished.values())

    @property
    def seconds_left(self) -> float:
        deadline = self.scheduler.deadline
        return float("inf") if deadline is None else deadline - time.monotonic()
