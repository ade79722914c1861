"""Load a run's pickles, and refuse the objects that the installed Python and libraries cannot restore safely."""

import platform
from pathlib import Path
from typing import IO, Any

from stackrun import runs
from stackrun.core.versions import DISTRIBUTIONS, get_distribution_name, get_installed_version
from stackrun.errors import InputError
from stackrun.runs.pickles import MigratingUnpickler

# These load in any later release. Splines and the other classes store private state.
_STABLE_MODULES = ("numpy", "scipy.sparse", "scipy.special")


class LibraryVersionError(InputError):
    """A pickle holds an object of a library whose installed version differs from the recorded one."""


class PythonVersionError(InputError):
    """A pickle holds bytecode of another Python version."""


def load_run_pickle(run_directory: Path, report: runs.Report, relative_path: str | Path) -> Any:
    """Check only the versions that this file needs, so that one result's libraries do not block the others."""
    with runs.wrap_load_errors(run_directory, relative_path) as path, path.open("rb") as file:
        return _CheckingUnpickler(file, run_directory, report).load()


class _CheckingUnpickler(MigratingUnpickler):
    """A pickle names each class before it restores an instance, so `find_class` can refuse in time."""

    def __init__(self, file: IO[bytes], run_directory: Path, report: runs.Report) -> None:
        super().__init__(file)
        self._run_directory, self._report = run_directory, report

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle.") and name == "_builtin_type":  # it precedes any bytecode
            self._check_python()
            # The other recorded libraries are those of the user's code, which can import them when it is called.
            for library in sorted(self._report["libraries"].keys() - DISTRIBUTIONS.keys()):
                self._check_library(library)
        elif not module.startswith(_STABLE_MODULES):
            self._check_library(module.partition(".")[0])
        return super().find_class(module, name)

    def _check_python(self) -> None:
        """Bytecode from another minor version can crash the interpreter."""
        recorded, installed = self._report["versions"]["python"], platform.python_version()
        if _get_minor_version(installed) != _get_minor_version(recorded):
            raise PythonVersionError(
                f"This result of the run {self._run_directory} contains your own code, compiled by Python {recorded}, "
                f"which Python {installed} cannot run. Predict with Python {_get_minor_version(recorded)}, as in the "
                "environment that made the run, or fit its config.yaml again."
            )

    def _check_library(self, name: str) -> None:
        """An object's private state can change in any minor release of its library."""
        if (recorded := self._report["libraries"].get(name)) is None:
            return
        if _get_minor_version(installed := get_installed_version(name)) != _get_minor_version(recorded):
            remedy = "Or fit its config.yaml again."
            if self._report["format"] < runs.FORMAT:
                remedy = "Then install this stackrun there, whose `stackrun migrate` frees the run from those versions."
            raise LibraryVersionError(
                f"This result of the run {self._run_directory} needs {get_distribution_name(name)}=={recorded} (this "
                f"environment has {installed}). To install the run's versions, go to that directory in a new "
                f"environment and run `pip install -r requirements.txt`. {remedy}"
            )


def _get_minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])
