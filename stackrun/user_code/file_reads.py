"""Record the data files that Python code opens for reading. Compiled code that opens a file itself is not seen."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import PurePath
from typing import Any

_LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages", "zoneinfo"}
_SYSTEM_DIRECTORIES = ("/dev/", "/proc/", "/sys/")
_recordings: dict[object, list[str]] = {}


@contextmanager
def record_file_reads() -> Iterator[list[str]]:
    """Yield a list that receives the path of each data file that any thread tries to read within this context."""
    _install_audit_hook()
    token = object()
    try:
        yield _recordings.setdefault(token, [])
    finally:
        del _recordings[token]


@cache  # an audit hook cannot be removed, so each process installs one
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open_event)


def _record_open_event(event: str, args: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(args[0], int) or args[2] & (os.O_WRONLY | os.O_RDWR):
        return
    if _is_data_file(path := os.fsdecode(args[0])):
        for paths in list(_recordings.values()):
            paths.append(path)


def _is_data_file(path: str) -> bool:
    is_code = path.endswith((".py", ".pyc")) or path in sys.path  # imports try the zip archives on sys.path
    is_system_file = path.startswith(_SYSTEM_DIRECTORIES)
    return not (is_code or is_system_file) and _LIBRARY_DIRECTORY_NAMES.isdisjoint(PurePath(path).parts)
