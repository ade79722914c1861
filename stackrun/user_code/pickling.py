"""Pickle user classes and functions by value, so that workers and stored runs do not need their modules."""

import io
import os
import pickle
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from stackrun.user_code.bundles import ModuleBundle, modules_lock
from stackrun.user_code.code_identity import list_code_names
from stackrun.user_code.lazy_imports import resolve_global_imports, resolve_lazy_import
from stackrun.user_code.modules import get_loaded_user_module, is_user_spec

PICKLE_ERRORS = (pickle.PickleError, TypeError, AttributeError)
_PICKLED_DUNDER_NAMES = ("__all__", "__file__", "__getattr__", "__package__", "__version__")


class UserCodePickler(cloudpickle.Pickler):
    """Pickles user code by value, and records the modules and functions that it visits."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.module_names: set[str] = set()  # visited, or defining a visited class or function
        self.functions: list[FunctionType] = []  # pickled by value
        self.classes_and_modules: list[type | ModuleType] = []  # pickled by value
        self._registrations = ExitStack()

    def dump(self, value: Any) -> None:
        with self._registrations:
            super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
            if value.__name__ != "__main__" and is_user_spec(value.__name__, value.__spec__):
                self.classes_and_modules.append(value)
                return _reduce_module(value)
        elif isinstance(value, type):
            self.module_names |= {str(base.__module__) for base in value.__mro__}
            self._register_by_value(str(value.__module__))
        elif isinstance(value, FunctionType):
            self.module_names.add(str(value.__module__))
            self._register_by_value(str(value.__module__))
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            if resolve_global_imports(value.__globals__, list_code_names(value.__code__)):
                reduced = super().reducer_override(value)
            self.functions.append(value)
        elif isinstance(value, type) and reduced is not NotImplemented:
            self.classes_and_modules.append(value)
        return reduced

    def _register_by_value(self, name: str) -> None:
        """Register the user module `name` for this pickle only, because cloudpickle's registry is process-wide."""
        if module := get_loaded_user_module(name):
            self._registrations.enter_context(modules_lock)
            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)


def _reduce_module(module: ModuleType) -> Any:
    """Replace cloudpickle's reducer, which fails on circular imports and pickles the module's loader."""
    assert module.__spec__ is not None
    names = [name for name in vars(module) if not name.startswith("__") or name in _PICKLED_DUNDER_NAMES]
    state = {name: resolve_lazy_import(vars(module)[name]) for name in names}
    state["__spec__"] = spec = ModuleSpec(module.__name__, None, origin=module.__spec__.origin)  # with no loader
    if hasattr(module, "__path__"):
        state["__path__"] = spec.submodule_search_locations = list(module.__path__)
    return ModuleType, (module.__name__,), state


def make_picklable(bundle: ModuleBundle) -> ModuleBundle:
    """Return `bundle`, with only its sources if a loaded module holds an unpicklable value such as a lock."""
    try:
        with Path(os.devnull).open("wb") as sink:
            UserCodePickler(sink).dump(bundle.loaded)
    except PICKLE_ERRORS:
        return replace(bundle, loaded={})
    return bundle


def pickle_by_value(value: Any) -> bytes:
    with io.BytesIO() as file:
        UserCodePickler(file).dump(value)
        return file.getvalue()


def trace_pickle(value: Any) -> UserCodePickler:
    """Return a pickler that has visited `value`, up to the first object that cannot be pickled."""
    with Path(os.devnull).open("wb") as sink, suppress(*PICKLE_ERRORS):
        pickler = UserCodePickler(sink)
        pickler.dump(value)
    return pickler
