"""The files of a model, from a directory or the Hugging Face hub."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stackrun.errors import InputError

# A download leaves threads behind, which would make it unsafe to fork. So it runs in a subprocess.
_DOWNLOAD = """
import sys, huggingface_hub
name, revision, *files = sys.argv[1:]
try:
    huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files)
except Exception as error:
    print(str(error.__cause__ or error).strip().partition("\\n")[0])
    sys.exit(1)
"""


class DownloadError(InputError):
    """A file is neither in the Hugging Face cache nor downloadable."""


@dataclass
class ModelSource:
    """It records the fetched files in `used_files`, because they determine the model's output."""

    name: str
    directory: Path
    hub_files: frozenset[str] | None = (
        None  # the repository's files, downloaded or not; None if only `directory` is known
    )
    used_files: set[str] = field(default_factory=set)

    @classmethod
    def find(cls, name: str | Path, prefetch_files: list[str]) -> ModelSource:
        """A directory takes precedence over a hub name. Those `prefetch_files` that exist are downloaded together."""
        from huggingface_hub.errors import HFValidationError

        directory = Path(name).expanduser()
        if name and directory.is_dir():
            return cls(str(name), directory.absolute())
        if isinstance(name, str) and not directory.exists():
            with suppress(HFValidationError):  # not the form of a hub name
                directory = _fetch_snapshot(name, "main", "config.json", prefetch_files)
                return cls(name, directory, _list_repository_files(name, "main"))
        raise make_model_error(
            name, "there is no such directory. Give a model's directory, or a hub name such as owner/model."
        )

    def has_file(self, file: str) -> bool:
        if self.hub_files is not None:
            return file in self.hub_files
        return not Path(file).anchor and ".." not in Path(file).parts and (self.directory / file).is_file()

    def fetch_file(self, file: str) -> Path:
        """Return the path of `file`, after downloading it if necessary."""
        if not self.has_file(file):
            raise self.make_error(f"it has no {file}.")
        if self.hub_files is not None:
            _fetch_snapshot(self.name, self.directory.name, file)  # a snapshot's directory is named for its commit
        self.used_files.add(file)
        return self.directory / file

    def select_file(self, files: Sequence[str]) -> str | None:
        """Return the first of the equivalent `files` that is cached or downloadable, or None if the model has none."""
        errors = []
        for file in filter(self.has_file, files):
            try:
                self.fetch_file(file)
                return file
            except DownloadError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def make_error(self, reason: str) -> InputError:
        return make_model_error(self.name, reason)


def make_model_error(name: str | Path, reason: str) -> InputError:
    return InputError(f"Cannot use the text model {str(name)!r}: {reason}")


def _list_repository_files(name: str, revision: str) -> frozenset[str] | None:
    """Return the cached file listing, or None. `snapshot_download` caches one, and `hf_hub_download` does not."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(CachedRepoTreeNotFoundError):
        return frozenset(file.path for file in get_cached_repo_tree(name, revision=revision))
    return None


def _fetch_snapshot(name: str, revision: str, file: str, prefetch_files: Sequence[str] = ()) -> Path:
    """Return the cache directory of `revision`, after downloading `file` and `prefetch_files` if it lacks `file`.

    Only the file listing shows that a snapshot is complete. A snapshot without one is completed from the hub, and is
    used unchanged if the hub is unreachable.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def find_cached_snapshot() -> Path | None:
        with suppress(LocalEntryNotFoundError):
            return Path(snapshot_download(name, revision=revision, allow_patterns=file, local_files_only=True))
        return None

    if _list_repository_files(name, revision) is not None and (directory := find_cached_snapshot()):
        return directory
    command = [sys.executable, "-P", "-c", _DOWNLOAD, name, revision, file, *prefetch_files]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if directory := find_cached_snapshot():
        return directory
    cause = process.stdout.strip() or "no model was found"
    raise DownloadError(
        f"Cannot use the text model {name!r}: it is not a directory, and it could not be downloaded from the "
        f"Hugging Face hub ({cause}). Check the name and the network."
    )
