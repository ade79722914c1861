"""Run jobs on a Dask cluster. Models are returned as bytes, so no shared file system is needed."""

import logging
import pickle
import sys
import time
import uuid
import warnings
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stackrun import __version__
from stackrun.core.task import Dataset
from stackrun.core.versions import compute_source_digest, get_distribution_name, get_installed_version
from stackrun.errors import InputError, StackrunError
from stackrun.execution.backends import Event, Requeued, Started
from stackrun.execution.jobs import Failure, Fit, Job
from stackrun.execution.runner import JobRunner
from stackrun.user_code.pickling import pickle_by_value

_CONNECT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60  # for a cluster that has no worker


def _get_software_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Return the versions that a worker must match, since others change the results and may not load the pickles."""
    versions = {
        "Python": "{}.{}".format(*sys.version_info),
        "stackrun": f"{__version__} (code {compute_source_digest()[:8]})",
    }
    return versions | {name: get_installed_version(name) for name in libraries}


def _run_job(
    runner: JobRunner, job: bytes, job_id: int, topic: str, libraries: list[str], local_versions: dict[str, str]
) -> Any:
    from distributed import get_worker

    if _get_software_versions(libraries) != local_versions:  # the worker joined after check_workers()
        raise StackrunError("The worker has different software versions.")
    unpickled_job, worker = pickle.loads(job), get_worker()
    worker.log_event(topic, {"job_id": job_id, "address": worker.address})
    return runner.run(unpickled_job)


class ClusterBackend:
    def __init__(self, dataset: Dataset, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError("--scheduler needs Dask. Install it with `pip install distributed`.") from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self.client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
        self.running: dict[int, tuple[Any, Job]] = {}
        self.worker_by_job: dict[int, str] = {}  # addresses, for the jobs that have started
        self.slots = 0
        self.workers: set[str] = set()
        self.libraries: list[str] = []
        # Workers publish the start of each job, because time in their queues must not count toward its limit.
        self.topic = f"stackrun-{uuid.uuid4().hex}"
        self.start_events: deque[dict[str, Any]] = deque()
        self.client.subscribe_topic(self.topic, lambda event: self.start_events.append(event[1]))
        self.dataset = dataset

    @cached_property
    def data(self) -> Any:
        """A task, not scattered data, so that Dask can recompute it for a worker that joins or is replaced.

        It starts after `check_workers`, because two threads of a worker that import the libraries can deadlock.
        """
        return self._submit_task(pickle.loads, pickle_by_value(JobRunner(self.dataset)))

    def _submit_task(self, function: Any, *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(function, *arguments, pure=False)

    def _wait_for_workers(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
            threads = self.client.nthreads()
        except OSError as error:
            raise StackrunError(f"The Dask cluster has no worker, or its scheduler is gone: {error}") from None
        self.slots, self.workers = sum(threads.values()), set(threads)

    def check_workers(self, libraries: Iterable[str]) -> None:
        """Wait for workers, and raise InputError if one has other versions of Python, stackrun or `libraries`."""
        self.libraries = list(libraries)
        self._wait_for_workers()
        local_versions = _get_software_versions(self.libraries)
        for worker, worker_versions in self.client.run(
            _get_software_versions, self.libraries, on_error="return"
        ).items():
            if isinstance(worker_versions, OSError):  # the worker has just disconnected
                continue
            if worker_versions != local_versions:
                versions = (
                    worker_versions
                    if isinstance(worker_versions, dict)
                    else local_versions | {"stackrun": "of another version, or none"}
                )
                raise InputError(
                    f"The Dask worker {worker} has {_format_version_differences(versions, local_versions)}. "
                    "Install the same versions on the worker."
                )

    def submit(self, job_id: int, job: Job) -> None:
        fitted = job.fitted.read_bytes() if isinstance(job.fitted, Path) else job.fitted
        pickled_job = pickle_by_value(replace(job, destination=None, fitted=fitted))
        software = self.libraries, _get_software_versions(self.libraries)
        self.running[job_id] = self._submit_task(_run_job, self.data, pickled_job, job_id, self.topic, *software), job

    def wait(self, timeout: float) -> list[Event]:
        deadline = time.monotonic() + timeout
        while not (done := [job_id for job_id, (future, _) in self.running.items() if future.done()]):
            if time.monotonic() > deadline:
                self._wait_for_workers()
                break
            time.sleep(0.005)
        return self._poll_events() + [(job_id, self._collect(*self.running.pop(job_id))) for job_id in done]

    def _poll_events(self) -> list[Event]:
        """Return the Started and Requeued events since the previous call."""
        started = {}
        while self.start_events:
            event = self.start_events.popleft()
            started[event["job_id"]] = event["address"]
        if not self.workers.issuperset(started.values()):  # a worker has just joined
            self._wait_for_workers()
        assignments = {
            job_id: worker for job_id, worker in (self.worker_by_job | started).items() if job_id in self.running
        }
        self.worker_by_job = {job_id: worker for job_id, worker in assignments.items() if worker in self.workers}
        events: list[Event] = [(job_id, Started()) for job_id in started if job_id in self.worker_by_job]
        return events + [(job_id, Requeued()) for job_id in assignments if job_id not in self.worker_by_job]

    def _collect(self, future: Any, job: Job) -> Fit | Failure:
        try:
            outcome = future.result()
        except Exception as error:  # Dask has already retried it on other workers
            self.check_workers(self.libraries)
            return Failure(f"the cluster lost it ({type(error).__name__})")
        if isinstance(outcome, Fit) and isinstance(outcome.model, bytes) and job.destination:
            job.destination.write_bytes(outcome.model)
            outcome.model = job.destination
        return outcome

    def cancel(self, job_id: int) -> None:
        self.running.pop(job_id)[0].cancel()

    def close(self) -> None:
        self.client.close()


def _format_version_differences(worker_versions: dict[str, str], local_versions: dict[str, str]) -> str:
    names = [name for name in local_versions if worker_versions.get(name) != local_versions[name]]
    return "; ".join(
        f"{get_distribution_name(name)} {worker_versions.get(name)}, where this machine has {local_versions[name]}"
        for name in names
    )
