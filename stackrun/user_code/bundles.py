"""Bundle the user modules that a model or function imports at call time, so that it runs without their files.

Stored runs pickle these classes, so a renamed class or field needs an entry in `runs.pickles.MIGRATIONS`.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

from stackrun.user_code.modules import SourceLoader

modules_lock = threading.RLock()  # sys.modules is process-wide, so only one thread installs a bundle at a time


@dataclass(frozen=True)
class ModuleSource:
    text: bytes
    path: str | None  # of the original file; None for a namespace package
    search_locations: list[str] | None  # None unless it is a package


@dataclass(eq=False)
class ModuleBundle:
    loaded: dict[str, ModuleType] = field(default_factory=dict)
    sources: dict[str, ModuleSource] = field(default_factory=dict)  # executed on first import, unless in `loaded`
    optional_sources: dict[str, ModuleSource] = field(default_factory=dict)  # that a dynamic import may name

    def __bool__(self) -> bool:
        return bool(self.sources or self.optional_sources)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (source := self.sources.get(name) or self.optional_sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, SourceLoader(name, source.path or name, source.text), origin=source.path)
        spec.submodule_search_locations, spec.has_location = source.search_locations, bool(source.path)
        return spec

    @contextmanager
    def install(self) -> Iterator[None]:
        """Make imports find these modules within this context, instead of loaded modules with the same names."""
        if not self:
            yield
            return
        with modules_lock:
            if sys.meta_path[0] is self:  # a nested call
                yield
                return
            names = {*self.sources, *self.optional_sources}
            saved_modules = {name: sys.modules.pop(name) for name in names if name in sys.modules}
            sys.modules.update(self.loaded)
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self.loaded |= {name: sys.modules.pop(name) for name in names if name in sys.modules}
                sys.modules.update(saved_modules)

    def prune_to_imported(self) -> Self:
        """Return a bundle with the current state of the imported modules, and without unused optional sources."""
        all_sources = self.sources | self.optional_sources
        loaded = {name: sys.modules[name] for name in all_sources if name in sys.modules}
        sources = self.sources | {name: all_sources[name] for name in loaded}
        return replace(self, loaded=loaded, sources=sources, optional_sources={})


@dataclass(frozen=True)
class BundledFunction:
    """A `features` function or a scorer, with the modules and libraries that it needs."""

    function: Callable[..., Any]
    module_bundle: ModuleBundle = field(repr=False)
    libraries: tuple[str, ...]  # by import name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.module_bundle.install():
            return self.function(*args, **kwargs)
