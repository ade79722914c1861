"""Run a list of jobs: from the cache where possible, and otherwise on a backend, longest first."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackrun.core.machine import can_fork, get_available_memory
from stackrun.core.task import Dataset
from stackrun.execution.backends import Backend, Requeued, Started
from stackrun.execution.backends.cluster import ClusterBackend
from stackrun.execution.backends.local import InProcessBackend, ProcessPoolBackend
from stackrun.execution.backends.processes import can_start_workers, idle_workers
from stackrun.execution.cache import Cache
from stackrun.execution.jobs import Failure, Fit, Job
from stackrun.execution.keys import KeyBuilder, compute_digest
from stackrun.execution.queue import JobQueue, QueueEntry
from stackrun.learners.candidates import Candidate

Progress = Callable[[int, int, str], None]  # (finished fit count, planned fit count, label of the latest fit)
TIME_LIMIT_REASON = "it could not finish within time_limit"
# The least estimated work for which workers save time, if they are forked, reused from an earlier call, or spawned.
_FORK_SECONDS, _REUSE_SECONDS, _SPAWN_SECONDS = 0.05, 0.5, 4
_LONG_SECONDS = 10  # the same, for a single worker


@dataclass(frozen=True)
class Resources:
    cores: int = 1
    model_directory: Path | None = None  # where fitted models are written; None keeps them in memory
    cache: Cache | None = None
    cluster: str | None = None
    progress: Progress | None = None


class Scheduler:
    """Call `close` after the last `run`."""

    def __init__(self, dataset: Dataset, resources: Resources) -> None:
        self.dataset, self.resources = dataset, resources
        self.keys = KeyBuilder(dataset)
        self.deadline: float | None = None  # on time.monotonic(); no fit runs past it
        self.computed = self.cached = 0
        self.failures: dict[str, str] = {}  # by candidate, as are these two:
        self.skipped: dict[str, str] = {}
        self._queue = JobQueue()  # between two calls of `run`, it holds only the prefetched jobs that are running
        self._prefetch_jobs: dict[str, Job] = {}  # by key; not started yet
        self._fits: dict[str, Fit] = {}  # by key
        self._file_readers: set[str] = set()  # digests of the source code of candidates that have read a data file
        self._planned_count = self._finished_count = 0
        self._backend: Backend | None = None

    def run(self, jobs: Sequence[Job]) -> list[Fit | None]:
        """Return the fit of each job, or None if its candidate failed or was skipped.

        Under a deadline, candidates run in the order of `jobs`, so that few are left partly fitted.
        """
        keys = [self.keys.get_fit_key(job) for job in jobs]
        merged: dict[str, Job] = {}
        for key, job in zip(keys, jobs, strict=True):  # two names for one model share its fits
            existing = merged.get(key, job)
            merged[key] = replace(
                existing, parts=existing.parts | job.parts, is_final_model=existing.is_final_model or job.is_final_model
            )
        missing_jobs = {key: job for key, job in merged.items() if not self._is_done(key, job)}
        for entry in self._queue.running.values():
            if missing_jobs.pop(entry.key, None):
                entry.is_prefetched = False
        self._queue.waiting = self._load_cached_fits(missing_jobs)
        if self._queue.has_required_entries:
            self._compute()
        for key, job in zip(keys, jobs, strict=True):
            for record in (self.failures, self.skipped):
                if merged[key].candidate.name in record:
                    record.setdefault(job.candidate.name, record[merged[key].candidate.name])
        pairs = zip(keys, jobs, strict=True)
        return [None if self._is_dropped(job.candidate) else self._fits[key] for key, job in pairs]

    def prefetch(self, jobs: Sequence[Job]) -> None:
        """Start `jobs`, in order, on workers that later calls of `run` leave idle. Cancel other prefetched jobs.

        A job that is then passed to `run` must have the same `parts`.
        """
        self._prefetch_jobs = {self.keys.get_fit_key(job): job for job in jobs}
        for entry in list(self._queue):
            if not self._prefetch_jobs.pop(entry.key, None):
                self._cancel(entry)

    def _load_cached_fits(self, jobs: dict[str, Job]) -> list[QueueEntry]:
        """Load the cached fits, and return the jobs that must still fit or predict."""
        self._planned_count += len(jobs)
        pending = []
        for key, job in jobs.items():
            if cached_fit := self._read_cache(key, job):
                self._fits[key] = cached_fit
                self.cached += 1
            missing_parts = {
                name: rows for name, rows in job.parts.items() if not cached_fit or name not in cached_fit.predictions
            }
            if cached_fit and not missing_parts:
                self._report_progress(job)
            else:
                job = self._prepare_job(
                    key, replace(job, parts=missing_parts, fitted=cached_fit.model if cached_fit else None)
                )
                pending.append(QueueEntry.from_job(key, job, len(self.dataset.task.targets.classes)))
        return pending

    def _is_done(self, key: str, job: Job) -> bool:
        fit = self._fits.get(key)
        return bool(fit and job.parts.keys() <= fit.predictions.keys() and (fit.model or not job.is_final_model))

    def _is_dropped(self, candidate: Candidate) -> bool:
        return candidate.name in self.failures or candidate.name in self.skipped

    def _get_model_path(self, key: str) -> Path | None:
        return self.resources.model_directory / f"{key}.pkl" if self.resources.model_directory else None

    def _prepare_job(self, key: str, job: Job) -> Job:
        # A preset that is refitted has large fold models, which no later run is likely to ask for.
        should_cache = self.resources.cache is not None and not job.candidate.entry.refit
        return replace(
            job,
            destination=self._get_model_path(key),
            keep_model=job.is_final_model or should_cache,
            encoding_key=self.keys.get_encoding_key(job),
            module_bundle=self.keys.get_provenance(job.candidate).module_bundle,
            is_self_contained=self.resources.model_directory is not None,
        )

    def _read_cache(self, key: str, job: Job) -> Fit | None:
        cache, cache_key = self.resources.cache, self.keys.get_cache_key(job)
        fit: Fit | None = cache.get(f"fit/{cache_key}") if cache else None
        if not (cache and fit and (path := self._get_model_path(key))):
            return None
        fit.key = key
        for name in job.parts:
            if (predictions := cache.get(f"part/{cache_key}/{self.keys.get_part_key(job, name)}")) is not None:
                fit.predictions[name] = predictions
        if job.is_final_model or job.parts.keys() - fit.predictions.keys():
            if not cache.get_file(fit.digest, path):
                return None
            fit.model = path
        return fit

    def _write_cache(self, fit: Fit, job: Job) -> None:
        if not (cache := self.resources.cache) or self._depends_on_files(fit, job):
            return
        cache_key = self.keys.get_cache_key(job)
        if job.fitted is None:
            if isinstance(fit.model, Path):
                cache.put_file(fit.digest, fit.model)
            valid = {name: predictions for name, predictions in fit.predictions.items() if name == "valid"}
            cache.put(f"fit/{cache_key}", replace(fit, model=None, predictions=valid))
        for name in job.parts:
            cache.put(f"part/{cache_key}/{self.keys.get_part_key(job, name)}", fit.predictions[name])

    def _depends_on_files(self, fit: Fit, job: Job) -> bool:
        """Return whether this fit or an earlier one of the same code read a data file, which a worker may memoize."""
        if not job.candidate.has_unknown_code:
            return False
        source_digest = compute_digest(self.keys.get_provenance(job.candidate).sources)
        if fit.reads_files:
            self._file_readers.add(source_digest)
        return source_digest in self._file_readers

    def _select_backend(self, queue: JobQueue) -> Backend:
        """Reuse the current backend if it is suitable, to avoid sending the data and importing again."""
        candidates = list({entry.name: entry.job.candidate for entry in queue}.values())
        if self.resources.cluster:
            if not isinstance(self._backend, ClusterBackend):
                self._backend = ClusterBackend(self.dataset, self.resources.cluster)
            self._backend.check_workers(
                {name for candidate in candidates for name in self.keys.get_provenance(candidate).libraries}
            )
            return self._backend
        has_unknown_code = any(candidate.has_unknown_code for candidate in candidates)
        # Only a worker can be killed during a fit, or crash without ending the run.
        has_time_limit = self.deadline is not None or any(candidate.spec.time_limit for candidate in candidates)
        has_workers = isinstance(self._backend, ProcessPoolBackend) and not (has_unknown_code and self._backend.fork)
        if (
            not has_workers
            and (has_unknown_code or has_time_limit or self._should_start_workers(queue))
            and can_start_workers()
        ):
            self.close()
            # A forked child must keep to one thread, which only the known libraries are verified to do.
            self._backend = ProcessPoolBackend(
                self.dataset, self.resources.cores, fork=can_fork() and not has_unknown_code
            )
        self._backend = self._backend or InProcessBackend(self.dataset)
        if isinstance(self._backend, ProcessPoolBackend):
            self._backend.reserve(len(queue.waiting))
        return self._backend

    def _should_start_workers(self, queue: JobQueue) -> bool:
        seconds = sum(map(queue.estimate_seconds, queue.waiting))
        if min(self.resources.cores, len(queue.waiting)) == 1:
            return seconds > _LONG_SECONDS
        return seconds > (_FORK_SECONDS if can_fork() else _REUSE_SECONDS if idle_workers else _SPAWN_SECONDS)

    def close(self) -> None:
        self._queue.running.clear()
        if self._backend:
            self._backend.close()
            self._backend = None

    def _compute(self) -> None:
        queue = self._queue
        queue.memory_limit = float("inf") if self.resources.cluster else get_available_memory()
        finished: list[tuple[Fit, Job]] = []
        try:
            backend = self._select_backend(queue)
            while queue.has_required_entries:
                self._submit(queue, backend)
                self._submit_prefetch_jobs(queue, backend)
                self._store_fits(finished)  # after _submit, so that no worker waits for the disk
                for job_id, event in backend.wait(0.1):
                    if isinstance(event, Started | Requeued):
                        queue.running[job_id].start_time = time.monotonic() if isinstance(event, Started) else None
                    else:
                        finished += self._receive(queue.running.pop(job_id), event)
                self._enforce_limits(queue, backend.slots)
                for entry in [entry for entry in queue if self._is_dropped(entry.job.candidate)]:
                    self._cancel(entry)
        except BaseException:
            self.close()  # before anything else is written
            raise
        finally:
            self._store_fits(finished)

    def _submit(self, queue: JobQueue, backend: Backend) -> None:
        if self.deadline is None:
            queue.sort_longest_first()
        while len(queue.running) < backend.slots and (entry := queue.start_next()):
            cores_per_job = self.resources.cores // (len(queue.running) + len(queue.waiting))
            threads = (
                max(cores_per_job, 1) if entry.job.candidate.adapter.uses_threads and not self.resources.cluster else 1
            )
            backend.submit(entry.job_id, replace(entry.job, threads=threads))

    def _submit_prefetch_jobs(self, queue: JobQueue, backend: Backend) -> None:
        while self._prefetch_jobs and not queue.waiting and len(queue.running) < backend.slots:
            key = next(iter(self._prefetch_jobs))
            job = self._prefetch_jobs.pop(key)
            if self._is_done(key, job) or self._is_dropped(job.candidate) or any(entry.key == key for entry in queue):
                continue
            queue.waiting = [replace(entry, is_prefetched=True) for entry in self._load_cached_fits({key: job})]
            self._submit(queue, backend)
            if queue.waiting:  # there is no memory for it
                self._cancel(queue.waiting[0])

    def _receive(self, entry: QueueEntry, outcome: Fit | Failure) -> list[tuple[Fit, Job]]:
        """Record `outcome`, and return the fits to store."""
        key, job = entry.key, entry.job
        self._report_progress(job)
        if isinstance(outcome, Failure):
            if outcome.is_storage_error:
                raise OSError(outcome.reason)
            self._record_failure(job, outcome.reason)
            return []
        if job.fitted is None:
            self._fits[key] = replace(outcome, key=key)
            self.computed += 1
            self._queue.time_ratios[job.candidate.name] = outcome.seconds / entry.estimated_seconds
        else:
            self._fits[key].predictions |= outcome.predictions
            self._fits[key].reads_files |= outcome.reads_files
        return [(self._fits[key], job)]

    def _record_failure(self, job: Job, reason: str) -> None:
        self.failures.setdefault(job.candidate.name, f"failed in {job.label}: {reason}")

    def _store_fits(self, finished: list[tuple[Fit, Job]]) -> None:
        while finished:
            fit, job = finished.pop()
            self._write_cache(fit, job)
            if not job.is_final_model and job.destination:
                job.destination.unlink(missing_ok=True)
                fit.model = None

    def _report_progress(self, job: Job) -> None:
        self._finished_count += 1
        if self.resources.progress:
            self.resources.progress(self._finished_count, self._planned_count, f"{job.candidate.name}, {job.label}")

    def _enforce_limits(self, queue: JobQueue, slots: int) -> None:
        for entry in queue.running.values():
            if (limit := entry.job.candidate.spec.time_limit) and entry.elapsed > limit:
                self._record_failure(entry.job, f"it ran past its time_limit of {limit:g} s")
        if self.deadline is not None:
            for name in queue.find_candidates_past_deadline(self.deadline - time.monotonic(), slots):
                self.skipped.setdefault(name, TIME_LIMIT_REASON)

    def _cancel(self, entry: QueueEntry) -> None:
        if self._queue.running.pop(entry.job_id, None):
            assert self._backend is not None
            self._backend.cancel(entry.job_id)
        else:
            self._queue.waiting.remove(entry)
        self._planned_count -= 1
