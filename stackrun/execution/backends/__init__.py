"""The backends that run jobs: this process, worker processes, or a Dask cluster."""

from dataclasses import dataclass
from typing import Protocol

from stackrun.execution.jobs import Failure, Fit, Job


@dataclass(frozen=True)
class Started:
    """A worker has started the job. Its time limit counts from this event."""


@dataclass(frozen=True)
class Requeued:
    """The job's worker was lost. Its time limit counts again from the next `Started`."""


Event = tuple[int, Fit | Failure | Started | Requeued]  # (job_id, event)


class Backend(Protocol):
    slots: int  # the maximum number of concurrent jobs

    def submit(self, job_id: int, job: Job) -> None: ...

    def wait(self, timeout: float) -> list[Event]: ...

    def cancel(self, job_id: int) -> None: ...

    def close(self) -> None: ...
