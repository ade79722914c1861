"""Cache fits across runs, in a diskcache store in the runs directory.

Every value has a checksum, so a corrupt entry is a miss. A run never shares a file with the cache: it gets a copy, or a
hard link to an identical file of an earlier run, whose path the cache records.
"""

import hashlib
import os
import pickle
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import diskcache

CACHE_DIRECTORY_NAME = ".cache"
DEFAULT_SIZE_LIMIT = 10**10
# SQLite's write-ahead log and memory-mapped reads need shared memory, which NFS does not provide.
# Writes are not synchronous, because a power failure can only cause cache misses.
_SQLITE_SETTINGS = {"sqlite_journal_mode": "truncate", "sqlite_mmap_size": 0, "sqlite_synchronous": 0}


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Cache:
    def __init__(self, runs_dir: Path) -> None:
        self.directory = runs_dir / CACHE_DIRECTORY_NAME
        self.last_error: str | None = None  # the last suppressed storage error
        try:
            self.store = self._open()
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):  # locked or unwritable, not corrupt
                raise OSError(str(error)) from None
            shutil.rmtree(self.directory, ignore_errors=True)
            self.store = self._open()

    def _open(self) -> diskcache.Cache:
        initial_settings = {} if (self.directory / "cache.db").exists() else {"size_limit": DEFAULT_SIZE_LIMIT}
        return diskcache.Cache(
            self.directory, eviction_policy="least-recently-used", cull_limit=2, **_SQLITE_SETTINGS, **initial_settings
        )

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        """Record storage errors in `last_error`, because a cache failure must not fail the run."""
        try:
            yield
        except (OSError, sqlite3.Error, diskcache.Timeout) as error:
            self.last_error = str(error)

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Group the writes of many small entries in one transaction, which is much faster."""
        with ExitStack() as stack:
            with self._suppress_errors():
                stack.enter_context(self.store.transact())
            yield
            with self._suppress_errors():
                stack.close()

    def get(self, key: str) -> Any:
        with self._suppress_errors():
            stored = self.store.get(key)
            if isinstance(stored, bytes) and hashlib.sha256(key.encode() + stored[32:]).digest() == stored[:32]:
                return pickle.loads(stored[32:])
        return None

    def put(self, key: str, value: Any) -> None:
        data = pickle.dumps(value, protocol=5)
        with self._suppress_errors():
            self.store.set(key, hashlib.sha256(key.encode() + data).digest() + data)

    def put_file(self, digest: str, path: Path) -> None:
        with self._suppress_errors(), path.open("rb") as file:
            self.store.set(f"file/{digest}", file, read=True)

    def get_file(self, digest: str, destination: Path) -> bool:
        if self.hardlink_duplicate(digest, destination):
            return True
        with self._suppress_errors():
            if (source := self.store.get(f"file/{digest}", read=True)) is not None:
                with source, destination.open("wb") as file:
                    shutil.copyfileobj(source, file)
                return hash_file(destination) == digest
        return False

    def hardlink_duplicate(self, digest: str, destination: Path) -> bool:
        """Hard-link `destination` to an earlier run's file with the SHA-256 `digest`. Return whether one exists."""
        original, link = self.get(f"run_file/{digest}"), destination.with_suffix(".link")
        with suppress(OSError):
            if original and hash_file(self.directory.parent / original) == digest:
                os.link(self.directory.parent / original, link)
                link.replace(destination)
                link.unlink(missing_ok=True)  # replace() does nothing if both are links to one file
                return True
        return False

    def register_run_file(self, digest: str, relative_path: Path) -> None:
        self.put(f"run_file/{digest}", str(relative_path))

    def get_usage(self) -> tuple[int, int, int]:
        """Return the number of fits, the size in bytes, and the size limit in bytes."""
        return sum(key.startswith("fit/") for key in self.store), self.store.volume(), self.store.size_limit

    def set_limit(self, size: int) -> None:
        self.store.reset("size_limit", size)
        self.store.cull()

    def clear(self) -> None:
        """Recreate the store, which also repairs corruption and deletes the files of interrupted writes."""
        limit = self.store.size_limit
        self.store.close()
        shutil.rmtree(self.directory)
        self.store = self._open()
        self.set_limit(limit)

    def close(self) -> None:
        with self._suppress_errors():
            self.store.cull()
            self.store.close()
