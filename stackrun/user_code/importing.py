"""Import the object that a config names, from a library or from user code."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from stackrun import runs
from stackrun.config.objects import PREFIX, Objects
from stackrun.errors import InputError, suggest
from stackrun.user_code import modules

ErrorFactory = Callable[..., InputError]  # (message, *keys) -> an error located at `keys` in the config

SCORER_NAME = "scorer"  # of the stored scorer; it has no dot, so it cannot collide with an import path
_INSTALL_HINTS = {"lightgbm": " It also needs OpenMP: `apt install libgomp1`, or `brew install libomp`."}


@dataclass
class _ImportContext:
    """The directories that contain the user modules of one config."""

    directories: list[Path]
    cleanup: ExitStack
    is_active: bool = False

    def prepare_for(self, name: str) -> None:
        """Install the import hook if `name` is a user module. Other configs leave the import system unchanged."""
        if not self.is_active and modules.is_user_package(name, self.directories):
            self.cleanup.enter_context(modules.import_from_directories(self.directories))
            self.is_active = True


_import_context: ContextVar[_ImportContext | None] = ContextVar("import_context", default=None)
_objects: ContextVar[Objects | None] = ContextVar("objects", default=None)


def get_pickle_path(path: str) -> Path:
    """Return the path, relative to a run directory, of the object with the import path `path`."""
    return Path("models", "own", f"{path}.pkl")


def load_stored_object(run_directory: Path, path: str, make_error: ErrorFactory) -> Any:
    """Return the run's copy of the object `path`, or None if it has none or another Python version compiled it."""
    if not (file := run_directory / get_pickle_path(path)).is_file():
        return None
    if runs.read_report(run_directory)["versions"]["python"].split(".")[:2] != list(
        platform.python_version_tuple()[:2]
    ):
        return None
    try:
        return runs.load_pickle(file)
    except Exception as error:  # a damaged pickle can raise anything
        raise make_error(f"cannot load {file} ({error}).") from None


def import_object(path: str, make_error: ErrorFactory) -> Any:
    module_name, _, name = path.rpartition(".")
    library = module_name.partition(".")[0]
    if not all(part.isidentifier() for part in path.split(".")):
        raise make_error(f"{path!r} is not an import path such as package.module.Name.")
    if path in (objects := _objects.get() or {}):
        return objects[path]
    if context := _import_context.get():
        if (stored := load_stored_object(context.directories[0], path, make_error)) is not None:
            return stored
        context.prepare_for(library)
    try:
        module = import_module(module_name)
    except Exception as error:  # importing runs the library's code, which can raise anything
        hint = f"Install it with `pip install {library}`.{_INSTALL_HINTS.get(library, '')}"
        if path.startswith(PREFIX):
            hint = "This was an object in Python. Only the config in its run directory has it, under the same Python."
        elif context and modules.is_user_package(library, context.directories):
            hint = ""
        elif context and library not in _INSTALL_HINTS and "." not in module_name:
            hint += f" If it is your own code, put {library}.py beside the config."
        raise make_error(f"cannot import {module_name} ({type(error).__name__}: {error}). {hint}".strip()) from None
    if not hasattr(module, name):
        public_names = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise make_error(f"{module_name} has no {name!r}. {suggest(name, public_names)}")
    return getattr(module, name)


def get_module_name(value: Any) -> str:
    """Return the name of the module that defines a class, a function, or an instance's class."""
    return getattr(value, "__module__", None) or type(value).__module__


@contextmanager
def register_objects(objects: Objects) -> Iterator[None]:
    """Resolve the keys of `objects` to those objects in `import_object`, within this context."""
    token = _objects.set(objects)
    try:
        yield
    finally:
        _objects.reset(token)


@contextmanager
def enable_user_imports(config_directory: Path) -> Iterator[None]:
    """Let a config name user modules in `config_directory` or the working directory. Installed modules come first."""
    with ExitStack() as cleanup:
        directories = list(dict.fromkeys([config_directory.resolve(), Path.cwd()]))
        cleanup.callback(_import_context.reset, _import_context.set(_ImportContext(directories, cleanup)))
        yield
