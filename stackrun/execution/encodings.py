"""Share the encoded rows of a fold among all models with the same preprocessing."""

import copy
import os
import pickle
import shutil
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scipy import sparse

from stackrun.model.fit import Encoder
from stackrun.user_code.pickling import UserCodePickler

_MAX_MEMORY_BYTES = 100_000_000  # per worker
_MIN_SECONDS, _SECONDS_PER_BYTE = 0.01, 4e-9  # an encoding that was faster to compute is not written to disk
_MAX_DISK_FRACTION = 0.02  # of the free space, per file, to leave room for the models


@dataclass(frozen=True)
class Encoding:
    encoder: Encoder
    matrix: Any
    reads_files: bool = False  # a step read a data file
    # Prefixes the keys of other rows that this encoder transforms, since a random step differs each time it is fitted.
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def size(self) -> int:
        return (
            12 * self.matrix.size if sparse.issparse(self.matrix) else getattr(self.matrix, "nbytes", _MAX_MEMORY_BYTES)
        )


class EncodingCache:
    """Keeps small encodings in this worker's memory, and slow ones in files that all workers share."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Encoding] = OrderedDict()
        self._lock = threading.Lock()  # a Dask worker may have threads

    def get_or_create(self, key: str, create: Callable[[], Encoding], directory: Path | None) -> Encoding:
        """Return the encoding `key`. Its matrix is not shared, because an estimator may modify its input."""
        with self._lock:
            if encoding := self._entries.get(key):
                self._entries.move_to_end(key)
        if encoding is None:
            encoding = _load_or_create(directory / f"{key}.encoded", create) if directory else create()
            if 4 * encoding.size >= _MAX_MEMORY_BYTES:
                return encoding
            self._store(key, encoding)
        return replace(encoding, matrix=copy.deepcopy(encoding.matrix))

    def _store(self, key: str, encoding: Encoding) -> None:
        with self._lock:
            self._entries[key] = encoding
            while sum(entry.size for entry in self._entries.values()) > _MAX_MEMORY_BYTES:
                self._entries.popitem(last=False)


def _load_or_create(path: Path, create: Callable[[], Encoding]) -> Encoding:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return pickle.load(file)
    start_time = time.perf_counter()
    encoding = create()
    size, temporary_path = encoding.size, path.with_suffix(f".{os.getpid()}")
    if time.perf_counter() - start_time > _MIN_SECONDS + size * _SECONDS_PER_BYTE:
        # If the write fails, the next model recomputes the encoding.
        with suppress(OSError, pickle.PickleError, TypeError, AttributeError):
            if size < _MAX_DISK_FRACTION * shutil.disk_usage(path.parent).free:
                with temporary_path.open("wb") as sink:
                    UserCodePickler(sink).dump(encoding)
                temporary_path.replace(path)
    return encoding
