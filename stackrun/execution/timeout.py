"""Call a function in a worker process, which unlike a thread can be killed at a deadline."""

import pickle
import time
from collections.abc import Callable
from functools import partial

import cloudpickle

from stackrun.core.machine import can_fork
from stackrun.core.threads import apply_standard_settings
from stackrun.errors import InputError, StackrunError
from stackrun.execution.backends.processes import Worker, can_start_workers, idle_workers
from stackrun.execution.jobs import Failure
from stackrun.execution.user_models import pickle_models, trace_candidates
from stackrun.learners.candidates import Candidate
from stackrun.user_code.bundles import ModuleBundle
from stackrun.user_code.pickling import pickle_by_value


class DeadlineExceededError(Exception):
    """The call did not return before its deadline."""


def call_with_deadline[Result](
    deadline: float, function: Callable[[], Result], candidate: Candidate, is_self_contained: bool
) -> Result:
    """Return `function()`, called on a pickled copy. `function` may fit only `candidate`.

    `deadline` is a time.monotonic() value. With `is_self_contained`, each Model in the result carries the user's
    modules. Raises DeadlineExceededError, or StackrunError if the call fails.
    """
    if not can_start_workers():
        return function()
    fork = can_fork() and not candidate.has_unknown_code
    worker = Worker(is_forked=True) if fork else idle_workers.acquire_worker(None)
    try:
        worker.send(partial(_call_and_pickle, function, trace_candidates([candidate]).module_bundle, is_self_contained))
        while not worker.pipe.poll(0.05) and worker.is_alive:
            if time.monotonic() > deadline:
                raise DeadlineExceededError
        message = worker.receive()
    except BaseException:
        worker.stop()
        raise
    idle_workers.release_worker(worker)
    result = message if isinstance(message, Failure) else pickle.loads(message)
    if isinstance(result, Failure):
        raise StackrunError(result.reason)
    if isinstance(result, InputError):
        raise result
    return result


def _call_and_pickle(function: Callable[[], object], module_bundle: ModuleBundle, is_self_contained: bool) -> bytes:
    with module_bundle.install(), apply_standard_settings():
        try:
            result = function()
            if is_self_contained:
                return pickle_models(result, module_bundle.prune_to_imported())
            return cloudpickle.dumps(result)
        except Exception as error:  # a model's own code can raise anything
            return pickle_by_value(error if isinstance(error, InputError) else Failure.from_exception(error))
