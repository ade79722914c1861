"""Open a text file that may be compressed, and choose its encoding."""

import bz2
import gzip
import lzma
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from stackrun.errors import InputError

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LEGACY = ("cp1252", "cp949")
_BLOCK_BYTES = 2**18
_WORD_SEPARATOR = re.compile(rb"[\x00-/;|]")


def open_bytes(path: Path) -> IO[bytes]:
    if path.suffix.lower() != ".zip":
        return OPENERS.get(path.suffix.lower(), open)(path, "rb")
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise InputError(f"{path}: the archive holds {len(names)} files. Unpack the one to read.")
    return archive.open(names[0])


def guess_encoding(path: Path, training_encoding: str | None, known_words: Sequence[str] = ()) -> str:
    """`known_words` are the column names and labels that the file is expected to contain."""
    if not (sample := _read_sample(path)):
        return "ascii"
    import chardet

    legacy = _list_legacy_encodings(training_encoding, "".join(known_words))
    guess = chardet.detect(
        sample, include_encodings=[*_UNICODE, *legacy], no_match_encoding=legacy[0], compat_names=False
    )
    return guess["encoding"] or "utf-8"


def _read_sample(path: Path) -> bytes:
    """Return the distinct non-ASCII words of the first block that has any, or the whole block if it is UTF-16 or 32.

    chardet's models are of prose, and a table's digits and repeated labels mislead them.
    """
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
        block = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    if b"\0" in block:
        return block
    return b"".join(word + b" " for word in dict.fromkeys(_WORD_SEPARATOR.split(block)) if not word.isascii())


def _list_legacy_encodings(training_encoding: str | None, known_text: str) -> Sequence[str]:
    """Return the candidates other than Unicode: `training_encoding`, or else those that can represent `known_text`."""
    if training_encoding and not training_encoding.startswith("utf"):
        return [training_encoding]
    return [name for name in _LEGACY if known_text.encode(name, "replace").decode(name) == known_text] or _LEGACY
