"""Distinguish user modules from libraries, locate them, and import them anew for each config."""

import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from stackrun.core.versions import DISTRIBUTIONS

_LIBRARY_NAMES = {"stackrun", *DISTRIBUTIONS, *sys.stdlib_module_names}
_sources: WeakKeyDictionary[ModuleType, tuple[ModuleSpec | None, bytes | None]] = WeakKeyDictionary()
_import_lock = threading.RLock()  # sys.modules is process-wide, so configs with user modules load one at a time


def is_user_spec(name: str, spec: ModuleSpec | None) -> bool:
    """Return whether `spec` is Python source, or a namespace package, outside stackrun and the installed libraries."""
    if spec is None or name.partition(".")[0] in _LIBRARY_NAMES:
        return False
    locations = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    is_installed = any({"site-packages", "dist-packages"} & {*Path(location).parts} for location in locations)
    return bool(locations) and not is_installed and (spec.origin or ".py").endswith(".py")


def get_loaded_user_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if name != "__main__" and is_user_spec(name, getattr(module, "__spec__", None)) else None


def find_spec(name: str) -> ModuleSpec | None:
    """Return the spec that importing `name` would use. Unlike importlib's function, import no parent package."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, base_name = name.rpartition(".")
    if not parent:
        return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    directories = getattr(find_spec(parent), "submodule_search_locations", None)
    # Search by `base_name`, because a namespace package's path would look up its parent in sys.modules.
    spec = PathFinder.find_spec(base_name, list(directories)) if directories else None
    if spec and not spec.origin:
        spec.submodule_search_locations = [str(Path(directory, base_name)) for directory in directories or ()]
    return spec


def get_source(module: ModuleType) -> bytes | None:
    """Return the source of `module` as of its import by SourceLoader, or else as of the first call."""
    path, spec = Path(getattr(module, "__file__", None) or ""), module.__spec__
    if module not in _sources or _sources[module][0] is not spec:
        _sources[module] = spec, path.read_bytes() if path.suffix == ".py" and path.is_file() else None
    return _sources[module][1]


def is_user_package(name: str, directories: Sequence[Path]) -> bool:
    """Return whether the top-level module `name` is user code, in `directories` or elsewhere."""
    return name == "__main__" or is_in_directories(name, directories) or is_user_spec(name, find_spec(name))


def is_in_directories(name: str, directories: Sequence[Path]) -> bool:
    """Return whether `directories` contain a module `name` that no library shadows."""
    if name in _LIBRARY_NAMES or name == "__main__":
        return False
    if PathFinder.find_spec(name, [str(directory) for directory in directories]) is None:
        return False
    default_spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    return default_spec is None or is_user_spec(name, default_spec)


class SourceLoader(SourceFileLoader):
    """Bypasses .pyc files, whose validation misses an edit of equal size within the same second."""

    def __init__(self, name: str, path: str, source: bytes | None = None) -> None:
        super().__init__(name, path)
        self.source = source

    def exec_module(self, module: ModuleType) -> None:
        source = self.get_data(self.path) if self.source is None else self.source
        _sources[module] = module.__spec__, source
        exec(self.source_to_code(source, self.path), vars(module))


class _DirectoryFinder(MetaPathFinder):
    def __init__(self, directories: Sequence[Path]) -> None:
        self.directories = directories
        self.imported_names: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not is_in_directories(name.partition(".")[0], self.directories):
            return None
        spec = PathFinder.find_spec(name, path or [*map(str, self.directories), *sys.path])
        if spec is None or not is_user_spec(name, spec):
            return None
        if spec.origin:
            spec.loader = SourceLoader(name, spec.origin)
        self.imported_names.add(name)
        return spec


@contextmanager
def import_from_directories(directories: Sequence[Path]) -> Iterator[None]:
    """Import the current files in `directories` within this context, and restore sys.modules on exit."""
    with _import_lock:
        invalidate_caches()
        stale_names = _find_stale_modules(directories)
        saved_modules = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in stale_names
        }
        finder = _DirectoryFinder(directories)
        added_paths = [path for path in map(str, directories) if path not in sys.path]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        sys.path += added_paths
        try:
            yield
        finally:
            sys.path[:] = [path for path in sys.path if path not in added_paths]
            sys.meta_path.remove(finder)
            for name in finder.imported_names:
                unload_module(name)
            sys.modules.update(saved_modules)


def unload_module(name: str) -> None:
    """Remove `name` from sys.modules, and from its package, where `from package import name` would find it."""
    module, (parent, _, base_name) = sys.modules.pop(name, None), name.rpartition(".")
    if module and getattr(sys.modules.get(parent), base_name, None) is module:
        delattr(sys.modules[parent], base_name)


def _find_stale_modules(directories: Sequence[Path]) -> set[str]:
    """Return the loaded top-level modules that shadow a file in `directories`, or that may predate an edit."""
    import psutil  # predicting does not need it

    search_path = list(map(str, directories))
    process_start_time = psutil.Process().create_time()
    stale_names = set()
    for name in list(sys.modules):
        top_name, file = name.partition(".")[0], getattr(get_loaded_user_module(name), "__file__", None)
        if file and is_in_directories(top_name, directories) and (spec := PathFinder.find_spec(top_name, search_path)):
            path, locations = Path(file).resolve(), spec.submodule_search_locations or [str(spec.origin)]
            if any(path.is_relative_to(Path(location).resolve()) for location in locations):
                is_stale = not path.exists() or path.stat().st_mtime >= process_start_time
            else:  # a namespace package does not shadow a module of the same name
                is_stale = bool(spec.origin) or not getattr(sys.modules.get(top_name), "__file__", None)
            if is_stale:
                stale_names.add(top_name)
    return stale_names


def iter_module_names(directories: Sequence[str], prefix: str = "") -> Iterator[str]:
    """Yield the name of every module in `directories`, recursing into packages."""
    for module in pkgutil.iter_modules(directories, prefix):
        yield module.name
        if module.ispkg:
            subdirectories = [str(Path(directory, module.name.rpartition(".")[2])) for directory in directories]
            yield from iter_module_names(subdirectories, f"{module.name}.")
