"""Write run directories and files atomically: only a complete one has its final name."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO, Any

from stackrun.errors import InputError, StackrunError
from stackrun.runs.lookup import make_slug
from stackrun.runs.reading import UNFINISHED_SUFFIX


@contextmanager
def create_run(runs_dir: Path, name: str) -> Iterator[tuple[Path, Path]]:
    """Yield the staging directory to write in, and the final path that it is renamed to on success."""
    staging, final = _reserve_directory(runs_dir, f"{datetime.now():%Y-%m-%d_%H%M%S}_{make_slug(name)}")
    try:
        yield staging, final
        staging.rename(final)
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if not isinstance(error, InputError):
            with suppress(OSError):
                staging.mkdir()
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                (staging / "status.txt").write_text(status + "\n", "utf-8")
        if isinstance(error, OSError):
            raise StackrunError(f"Cannot write the run in {runs_dir}: {error.strerror or error}.") from None
        raise


def _reserve_directory(runs_dir: Path, stem: str) -> tuple[Path, Path]:
    try:
        runs_dir.mkdir(parents=True, exist_ok=True)
        for attempt in count(1):
            final = runs_dir / (stem if attempt == 1 else f"{stem}-{attempt}")
            staging = final.with_name(final.name + UNFINISHED_SUFFIX)
            with suppress(FileExistsError):
                staging.mkdir()
                if not final.exists():
                    break
                staging.rmdir()
    except OSError as error:
        raise StackrunError(f"Cannot write in {runs_dir}: {error.strerror}. Choose another --runs-dir.") from None
    return staging, final


@contextmanager
def open_atomic(path: Path, create_parents: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success. A device or a pipe is written directly."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if path.is_char_device() or path.is_fifo():
            with path.open("wb") as stream:
                yield stream
            return
        if create_parents:
            target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        partial.replace(target)
    except BrokenPipeError:  # the reader has closed the pipe, which is not reported
        raise
    except OSError as error:
        raise StackrunError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    path.write_text(text, "utf-8", "backslashreplace")  # a file name need not be valid Unicode


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")
