"""Resolve the `lazy import` statements of Python 3.15 in the user's code.

Until its first use, a lazily imported name holds a proxy, which can be neither pickled nor hashed by content. A stored
run that names `FailedImport` needs that class here.
"""

import sys
import types
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NoReturn


class FailedImport:
    """Replaces a lazy import that cannot be resolved. As the proxy does, it raises only if the code uses it."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ImportError(self.message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # pickle and inspect probe for special attributes
            raise AttributeError(name)
        raise ImportError(self.message)


def resolve_lazy_import(value: Any) -> Any:
    """Return the object that `value` imports if it is a lazy import proxy, and otherwise `value`."""
    if type(value) is not getattr(types, "LazyImportType", None):
        return value
    try:
        return value.resolve()
    except Exception as error:  # an import runs the module's code, which can raise anything
        return FailedImport(f"a lazy import failed ({type(error).__name__}: {error})")


def resolve_global_imports(namespace: dict[str, Any], names: Sequence[str]) -> bool:
    """Replace the proxies among `names` in `namespace`, as their first use would. Return whether anything changed."""
    is_changed = False
    for name in (name for name in names if name in namespace):
        value = resolve_lazy_import(namespace[name])
        is_changed |= value is not namespace[name]
        namespace[name] = value
        if isinstance(value, types.ModuleType):
            is_changed |= _import_pending_submodules(value, names)
    return is_changed


def _import_pending_submodules(package: types.ModuleType, names: Sequence[str]) -> bool:
    """`lazy import a.b` imports `a.b` on attribute access, but only in the process that ran the statement."""
    is_changed = False
    for module_name in sorted(getattr(sys, "lazy_modules", ())):
        path = module_name.removeprefix(f"{package.__name__}.").split(".")
        if module_name.startswith(f"{package.__name__}.") and path[0] in names and module_name not in sys.modules:
            with suppress(Exception):  # the user's code raises the same error if it uses the submodule
                reduce(getattr, path, package)
                is_changed = True
    return is_changed
