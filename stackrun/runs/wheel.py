"""Build a wheel of the running stackrun, so that a run can install the same code whatever its origin."""

import base64
import hashlib
import io
import sys
import tomllib
import zipfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from stackrun import __version__

WHEEL = f"stackrun-{__version__}-py3-none-any.whl"
_PACKAGE = Path(__file__).parents[1]
_DIST_INFO = f"stackrun-{__version__}.dist-info"


@cache
def read_dependencies() -> dict[str, list[str]]:
    """Return the requirements by extra, with "" for the required ones. A clone's pyproject.toml takes precedence."""
    with suppress(OSError, LookupError, ValueError):
        project = tomllib.loads((_PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
        if project["name"] == "stackrun":
            return {"": project["dependencies"]} | project["optional-dependencies"]
    by_extra: dict[str, list[str]] = {"": []}
    with suppress(metadata.PackageNotFoundError):
        for line in metadata.requires("stackrun") or ():
            requirement, _, extra = line.partition("; extra == ")
            by_extra.setdefault(extra.strip("'\""), []).append(requirement)
    return by_extra


def _format_metadata() -> str:
    lines = ["Metadata-Version: 2.4", "Name: stackrun", f"Version: {__version__}", "License-Expression: MIT"]
    lines.append("Requires-Python: >={}.{}".format(*sys.version_info))
    for extra, requirements in read_dependencies().items():
        lines += [f"Provides-Extra: {extra}"] if extra else []
        lines += [
            f"Requires-Dist: {requirement}" + (f"; extra == '{extra}'" if extra else "") for requirement in requirements
        ]
    return "\n".join([*lines, ""])


def _collect_files() -> dict[str, bytes]:
    archive_paths = {path: path.relative_to(_PACKAGE.parent) for path in _PACKAGE.rglob("*")}
    if not (_PACKAGE / "configs").exists():  # in a clone, the example configs are beside the package
        archive_paths |= {
            path: Path("stackrun", "configs", path.name) for path in _PACKAGE.parent.glob("configs/*.yaml")
        }
    files = {
        archive_path.as_posix(): path.read_bytes()
        for path, archive_path in sorted(archive_paths.items())
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in archive_path.parts)
    }
    texts = {
        "METADATA": _format_metadata(),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: stackrun\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nstackrun = stackrun.cli:main\n",
    }
    return files | {f"{_DIST_INFO}/{name}": text.encode() for name, text in texts.items()}


@cache
def build_wheel() -> bytes:
    """Return the wheel's bytes. They are deterministic, so runs can share one file."""
    files, record, buffer = _collect_files(), "", io.BytesIO()
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        record += f'"{name}",sha256={digest},{len(content)}\n'
    files[f"{_DIST_INFO}/RECORD"] = f"{record}{_DIST_INFO}/RECORD,,\n".encode()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # dated 1980
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
