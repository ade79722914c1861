"""Thread pools, and the library settings that make results independent of the caller's."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def get_threadpool_controller() -> ThreadpoolController:
    """Cached, because finding the pools takes milliseconds. Clear the cache after importing a new library."""
    return ThreadpoolController()


@cache
def _get_sklearn_defaults() -> dict[str, Any]:
    import sklearn

    with ThreadPoolExecutor(1) as pool:  # set_config() affects only the thread that calls it
        defaults = pool.submit(sklearn.get_config).result()
    # Environment variables can change these three.
    return defaults | {"assume_finite": False, "working_memory": 1024, "pairwise_dist_chunk_size": 256}


def _use_sklearn_defaults() -> AbstractContextManager[None]:
    """Do nothing if scikit-learn is not imported: then no loaded model uses it, and importing it takes a second."""
    if not sys.modules.get("sklearn"):
        return nullcontext()
    import sklearn

    return sklearn.config_context(**_get_sklearn_defaults())


@contextmanager
def apply_standard_settings() -> Iterator[None]:
    """Limit each library to one thread, and use scikit-learn's default configuration."""
    with get_threadpool_controller().limit(limits=1), _use_sklearn_defaults():
        yield


def _initialize_thread() -> None:
    """OpenMP's limit is per thread. It is not restored, as a late restore would undo the caller's own."""
    get_threadpool_controller().limit(limits=1)


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], threads: int
) -> list[Output]:
    """Return the outputs in order. Libraries are single-threaded, so the outputs do not depend on `threads`."""

    def call_in_thread(item: Item) -> Output:
        with _use_sklearn_defaults():
            return function(item)

    with apply_standard_settings():
        if min(threads, len(items)) <= 1:
            return [function(item) for item in items]
        pool = ThreadPoolExecutor(threads, initializer=_initialize_thread)
        try:
            return list(pool.map(call_in_thread, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for pending items
