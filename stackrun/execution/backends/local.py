"""Run jobs on this machine."""

import shutil
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import joblib

from stackrun.core.task import Dataset
from stackrun.execution.backends import Event, Started
from stackrun.execution.backends.processes import Worker, idle_workers
from stackrun.execution.jobs import Failure, Job
from stackrun.execution.runner import JobRunner
from stackrun.user_code.pickling import PICKLE_ERRORS


class InProcessBackend:
    slots = 1

    def __init__(self, dataset: Dataset) -> None:
        self.runner = JobRunner(dataset)
        self.waiting: dict[int, Job] = {}

    def submit(self, job_id: int, job: Job) -> None:
        self.waiting[job_id] = job

    def wait(self, timeout: float) -> list[Event]:
        job_id, job = self.waiting.popitem()
        return [(job_id, self.runner.run(job))]

    def cancel(self, job_id: int) -> None:
        del self.waiting[job_id]

    def close(self) -> None:
        self.waiting.clear()


class ProcessPoolBackend:
    """Forked workers inherit the data and the imports. Spawned workers memory-map the data from one file."""

    def __init__(self, dataset: Dataset, slots: int, fork: bool) -> None:
        self.dataset, self.slots, self.fork = dataset, slots, fork
        self.idle: list[Worker] = []
        self.busy: dict[int, Worker] = {}  # by job_id
        self.send_failures: list[Event] = []
        self.temporary_directory: Path | None = None

    def _start_worker(self) -> Worker:
        if self.fork:
            return Worker(is_forked=True, inherited_dataset=self.dataset)
        if self.temporary_directory is None:
            self.temporary_directory = Path(tempfile.mkdtemp(prefix="stackrun-"))
            joblib.dump(self.dataset, self.temporary_directory / "dataset")
        return idle_workers.acquire_worker(self.temporary_directory / "dataset")

    def reserve(self, job_count: int) -> None:
        """Start the workers for `job_count` jobs, so that their imports run in parallel."""
        for worker in [worker for worker in self.idle if not worker.is_alive]:  # died while idle, so no job fails
            self.idle.remove(worker)
            worker.stop()
        while len(self.idle) < min(job_count, self.slots - len(self.busy)):
            self.idle.append(self._start_worker())

    def submit(self, job_id: int, job: Job) -> None:
        self.reserve(1)
        self.busy[job_id] = worker = self.idle.pop()
        try:
            worker.send(job)
        except PICKLE_ERRORS as error:
            self.idle.append(self.busy.pop(job_id))
            self.send_failures.append((job_id, Failure(f"it cannot be pickled: {error}")))

    def wait(self, timeout: float) -> list[Event]:
        events, self.send_failures = self.send_failures, []
        ready = wait([worker.pipe for worker in self.busy.values()], 0 if events else timeout)
        for job_id, worker in list(self.busy.items()):
            if worker.pipe in ready or not worker.is_alive:
                events.append((job_id, message := worker.receive()))
                if not isinstance(message, Started):
                    self.idle.append(self.busy.pop(job_id))
        return events

    def cancel(self, job_id: int) -> None:
        self.busy.pop(job_id).stop()

    def close(self) -> None:
        for job_id in list(self.busy):
            self.cancel(job_id)
        while self.idle:
            idle_workers.release_worker(self.idle.pop())
        if self.temporary_directory:
            shutil.rmtree(self.temporary_directory, ignore_errors=True)
