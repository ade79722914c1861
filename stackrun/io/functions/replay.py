"""Call the feature functions in a subprocess, under other system times and a chosen hash seed.

The clock is mocked only in that subprocess, so the threads of the calling program never see it.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from types import CodeType

import cloudpickle
import numpy as np
import pandas as pd
import time_machine

from stackrun.io.functions.chain import FunctionChain
from stackrun.user_code.file_reads import record_file_reads
from stackrun.user_code.modules import get_loaded_user_module

# They differ in every calendar field, and enclose the dates of most data. None is the real time, which replaces a
# time at which the functions raise.
_SYSTEM_TIMES = (datetime(2091, 8, 19, 17, 35, 42, tzinfo=UTC), datetime(1971, 2, 3, 4, 5, 6, tzinfo=UTC), None)
_TIMEOUT_SECONDS = 120
_DIRECTORY_VARIABLE = "STACKRUN_REPLAY_DIRECTORY"
_COMMAND = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


@dataclass
class Replay:
    """The result of one import and call of the chain. Each list has one item for each function."""

    outputs: list[pd.DataFrame] = field(default_factory=list)
    opened_files: list[list[str]] = field(default_factory=list)
    numpy_clock_location: str = ""  # file and line of a call of numpy.datetime64("now") or ("today")


def replay_chain(chain: FunctionChain, frame: pd.DataFrame, hash_seed: int) -> list[Replay]:
    """Return a Replay for each of up to two system times. The list is empty if `chain` cannot run in a subprocess."""
    if _DIRECTORY_VARIABLE in os.environ:  # the user's module starts a fit when it is imported
        raise SystemExit
    with TemporaryDirectory() as directory, suppress(Exception):  # pickling the user's objects can raise anything
        Path(directory, "chain").write_bytes(cloudpickle.dumps(chain))
        Path(directory, "frame").write_bytes(pickle.dumps(frame))
        subprocess.run(
            [sys.executable, "-B", "-c", _COMMAND, *map(str, sys.path)],
            env=os.environ | {"PYTHONHASHSEED": str(hash_seed), _DIRECTORY_VARIABLE: directory},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
        return pickle.loads(Path(directory, "replays").read_bytes())
    return []


def main() -> None:
    """The entry point of the subprocess."""
    directory, replays = Path(os.environ[_DIRECTORY_VARIABLE]), list[Replay]()
    frame, initial_modules = pickle.loads((directory / "frame").read_bytes()), set(sys.modules)
    for system_time in _SYSTEM_TIMES:
        for name in list(filter(get_loaded_user_module, sys.modules.keys() - initial_modules)):
            del sys.modules[name]  # so that the user's module-level code runs again
        with suppress(Exception), time_machine.travel(system_time):  # the user's code can raise anything
            replays.append(_load_and_call((directory / "chain").read_bytes(), frame))
        if len(replays) == 2:
            break
    (directory / "replays").write_bytes(cloudpickle.dumps(replays))


def _load_and_call(pickled_chain: bytes, frame: pd.DataFrame) -> Replay:
    replay = Replay()
    with _detect_numpy_clock(replay):
        chain: FunctionChain = pickle.loads(pickled_chain)
        replay.outputs = [output for _, _, output in chain.iter_steps(frame)]
    # The first call has completed all imports and filled all caches, so this one opens only what every call opens.
    with record_file_reads() as paths:
        for _ in chain.iter_steps(frame):
            replay.opened_files.append([path for path in paths if Path(path).is_file()])
            paths.clear()
    return replay


@contextmanager
def _detect_numpy_clock(replay: Replay) -> Iterator[None]:
    """Set `replay.numpy_clock_location`. numpy reads the clock in C, where time_machine has no effect."""
    monitoring, tool_id = sys.monitoring, sys.monitoring.PROFILER_ID

    def inspect_call(code: CodeType, offset: int, function: object, argument: object) -> object:
        if function is not np.datetime64 or "site-packages" in code.co_filename:
            return monitoring.DISABLE
        if isinstance(argument, str) and argument.lower() in ("now", "today"):
            replay.numpy_clock_location = f"line {sys._getframe(1).f_lineno} of {Path(code.co_filename).name}"
        return None

    monitoring.use_tool_id(tool_id, "stackrun")
    monitoring.register_callback(tool_id, monitoring.events.CALL, inspect_call)
    monitoring.set_events(tool_id, monitoring.events.CALL)
    try:
        yield
    finally:
        monitoring.free_tool_id(tool_id)
