"""Order the pending jobs, and detect those that cannot finish before the deadline."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from stackrun.execution.jobs import Job

_job_ids = itertools.count()  # unique, so that a late event is never attributed to another job


@dataclass(eq=False)
class QueueEntry:
    key: str
    job: Job
    estimated_seconds: float
    estimated_bytes: int
    job_id: int = field(default_factory=lambda: next(_job_ids))
    start_time: float | None = None  # set when a worker reports the start
    is_prefetched: bool = False  # no caller waits for it yet

    @classmethod
    def from_job(cls, key: str, job: Job, class_count: int) -> Self:
        candidate, row_count = job.candidate, len(job.train)
        return cls(
            key,
            job,
            candidate.estimate_seconds(row_count, class_count),
            candidate.estimate_bytes(row_count, class_count),
        )

    @property
    def name(self) -> str:
        return self.job.candidate.name

    @property
    def elapsed(self) -> float:
        return 0 if self.start_time is None else time.monotonic() - self.start_time


class JobQueue:
    def __init__(self) -> None:
        self.waiting: list[QueueEntry] = []
        self.running: dict[int, QueueEntry] = {}  # by job_id
        self.time_ratios: dict[str, float] = {}  # measured over estimated seconds, by candidate name
        self.memory_limit = float("inf")

    def __iter__(self) -> Iterator[QueueEntry]:
        return itertools.chain(self.running.values(), self.waiting)

    @property
    def has_required_entries(self) -> bool:
        return any(not entry.is_prefetched for entry in self)

    def estimate_seconds(self, entry: QueueEntry) -> float:
        return entry.estimated_seconds * self.time_ratios.get(entry.name, 1)

    def sort_longest_first(self) -> None:
        self.waiting.sort(key=self.estimate_seconds, reverse=True)

    def start_next(self) -> QueueEntry | None:
        """Mark the first waiting entry as running and return it; or None if there is none or memory is insufficient."""
        if not self.waiting:
            return None
        required_bytes = sum(entry.estimated_bytes for entry in (*self.running.values(), self.waiting[0]))
        if self.running and required_bytes > self.memory_limit:
            return None
        entry = self.waiting.pop(0)
        self.running[entry.job_id] = entry
        return entry

    def find_candidates_past_deadline(self, seconds_left: float, slot_count: int) -> list[str]:
        """Return the names of the candidates whose jobs cannot finish in `seconds_left`."""
        if seconds_left < 0:
            return [entry.name for entry in self]
        # The elapsed time of a running fit is a lower bound for the other fits of its candidate.
        time_ratios = dict(self.time_ratios)
        for entry in self.running.values():
            time_ratios[entry.name] = max(time_ratios.get(entry.name, 0), entry.elapsed / entry.estimated_seconds)
        required_seconds: dict[str, float] = defaultdict(float)
        for entry in self.waiting:
            required_seconds[entry.name] += entry.estimated_seconds * time_ratios.get(entry.name, 0) / slot_count
        for entry in self.running.values():
            required_seconds[entry.name] += entry.elapsed * entry.job.later_job_count / slot_count
        return [name for name, seconds in required_seconds.items() if seconds > seconds_left]
