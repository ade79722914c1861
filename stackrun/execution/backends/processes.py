"""Worker processes, and the pool that keeps spawned workers between the calls of a Python program.

joblib's Parallel can neither cancel one fit nor report which fit killed a worker. So each worker is one process,
spawned by loky or forked, with a dedicated pipe.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

import joblib
import psutil
from joblib.externals.loky.backend.process import LokyProcess

from stackrun.core.machine import SINGLE_THREAD_ENVIRONMENT
from stackrun.core.task import Dataset
from stackrun.core.threads import get_threadpool_controller
from stackrun.execution.backends import Started
from stackrun.execution.jobs import Failure, Job
from stackrun.execution.runner import JobRunner
from stackrun.user_code import modules
from stackrun.user_code.pickling import pickle_by_value

_IDLE_TIMEOUT_SECONDS = 300  # an idle worker is then stopped, to release its memory


def can_start_workers() -> bool:
    return not multiprocessing.current_process().daemon


@dataclass(frozen=True)
class _SessionContext:
    """The state that a spawned worker must share with the call that acquired it."""

    dataset_path: Path | None
    working_directory: Path = field(default_factory=Path.cwd)
    import_path: list[str] = field(default_factory=lambda: list(sys.path))
    environment: dict[str, str] = field(default_factory=lambda: os.environ | SINGLE_THREAD_ENVIRONMENT)


class Worker:
    """Runs one request at a time: a Job, or a function of no arguments that returns bytes."""

    def __init__(self, is_forked: bool, inherited_dataset: Dataset | None = None) -> None:
        self.is_forked = is_forked
        self.pipe, child_pipe = multiprocessing.Pipe()
        # A daemon process ends with the interpreter.
        options: dict[str, Any] = {
            "target": _serve,
            "args": (child_pipe, inherited_dataset, os.getpid()),
            "daemon": True,
        }
        fork: Any = is_forked and multiprocessing.get_context("fork")
        self.process = fork.Process(**options) if fork else LokyProcess(**options, env=SINGLE_THREAD_ENVIRONMENT)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork.*")  # about threads that the child never uses
            self.process.start()
        child_pipe.close()

    def send(self, request: Job | Callable[[], bytes] | _SessionContext | None) -> None:
        message = pickle_by_value(request)
        with suppress(OSError):  # receive() detects a dead worker
            self.pipe.send_bytes(message)

    def receive(self) -> Any:
        """Return the next message, or a Failure if the process has died. The pipe must be ready or the process dead."""
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        self.process.join(1)
        failure = Failure(_describe_exit(self.process.exitcode))
        self.stop()
        return failure

    @property
    def is_alive(self) -> bool:
        return not self.pipe.closed and self.process.is_alive()

    def stop(self) -> None:
        if self.process.is_alive():
            _kill_process_tree(self.process.pid)
        self.process.join()
        self.pipe.close()


class IdleWorkerPool:
    """Spawned workers without a session. Starting a new one costs one or two seconds of imports."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.timers: dict[Worker, threading.Timer] = {}

    def __len__(self) -> int:
        return len(self.timers)

    def acquire_worker(self, dataset_path: Path | None) -> Worker:
        """Start a session. `dataset_path` is a dumped Dataset, whose directory is deleted when the session ends."""
        while (worker := self._pop_worker()) and not worker.is_alive:
            worker.stop()
        worker = worker or Worker(is_forked=False)
        worker.send(_SessionContext(dataset_path))
        return worker

    def release_worker(self, worker: Worker) -> None:
        """Return `worker` to the pool, or stop it if the pool is full. `worker` must have no pending request."""
        if worker.is_forked or not worker.is_alive or len(self) >= joblib.cpu_count():
            return worker.stop()
        worker.send(None)
        with self.lock:
            self.timers[worker] = timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self._evict_worker, [worker])
            timer.daemon = True
            timer.start()

    def _pop_worker(self) -> Worker | None:
        with self.lock:
            if not self.timers:
                return None
            worker, timer = self.timers.popitem()
        timer.cancel()
        return worker

    def _evict_worker(self, worker: Worker) -> None:
        with self.lock:
            if self.timers.pop(worker, None):
                worker.stop()


idle_workers = IdleWorkerPool()
if hasattr(os, "register_at_fork"):  # a forked child must not use its parent's workers
    os.register_at_fork(after_in_child=idle_workers.reset)


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        hint = ", perhaps because memory ran out" if -code == 9 else ""
        return f"its worker was killed by {signal.Signals(-code).name}{hint}"
    return f"its worker exited with status {code}"


def _kill_process_tree(pid: int) -> None:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                process.kill()


class _RequestHandler:
    """Handles requests in the worker process."""

    def __init__(self, inherited_dataset: Dataset | None) -> None:
        self.runner = JobRunner(inherited_dataset) if inherited_dataset else None
        self.dataset_path: Path | None = None

    def handle(self, pipe: Any, message: bytes) -> None:
        try:
            request = pickle.loads(message)
        except Exception as error:  # loading the user's class imports what it needs
            return pipe.send(Failure.from_exception(error))
        if request is None:
            self.end_session()
        elif isinstance(request, _SessionContext):
            self._start_session(request)
        elif isinstance(request, Job):
            self.runner = self.runner or JobRunner(joblib.load(self.dataset_path, mmap_mode="r"))
            pipe.send(Started())
            pipe.send(self.runner.run(request))
        else:
            pipe.send(request())

    def _start_session(self, context: _SessionContext) -> None:
        self.dataset_path, sys.path[:] = context.dataset_path, context.import_path
        os.environ.clear()
        os.environ.update(context.environment)
        with suppress(OSError):  # the call may have ended, and deleted its directory
            os.chdir(context.working_directory)
        invalidate_caches()
        get_threadpool_controller.cache_clear()

    def end_session(self) -> None:
        """Release the session's dataset, working directory and user modules."""
        self.runner = None
        for name in filter(modules.get_loaded_user_module, list(sys.modules)):
            modules.unload_module(name)
        gc.collect()
        os.chdir(Path(sys.prefix).anchor)
        self.remove_dataset()  # Windows lets only the last user of a file delete it

    def remove_dataset(self) -> None:
        if self.dataset_path:
            shutil.rmtree(self.dataset_path.parent, ignore_errors=True)


def _serve(pipe: Any, inherited_dataset: Dataset | None, parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # stdout is for results, and its buffer would be lost when the worker is killed.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    multiprocessing.current_process().daemon = False  # a model may start subprocesses
    gc.freeze()  # collecting inherited objects would copy their pages
    gc.set_threshold(5000)
    handler = _RequestHandler(inherited_dataset)
    threading.Thread(target=_exit_with_parent, args=(parent_pid, handler), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            handler.handle(pipe, pipe.recv_bytes())
    threading.Event().wait()  # the parent has died: _exit_with_parent cleans up


def _exit_with_parent(parent_pid: int, handler: _RequestHandler) -> None:
    """Kill this worker and its children when the parent dies without stopping it."""
    while os.getppid() == parent_pid and psutil.pid_exists(parent_pid):
        time.sleep(0.2)
    handler.remove_dataset()
    _kill_process_tree(os.getpid())
