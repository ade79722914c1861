"""Describe a callable by its code and attributes. The description ignores comments and file locations."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stackrun.user_code.importing import get_module_name
from stackrun.user_code.lazy_imports import resolve_global_imports, resolve_lazy_import
from stackrun.user_code.modules import get_loaded_user_module


def describe_code(root: Any) -> str:
    """Describe `root`, and recursively the values that its user functions reference. Library code is only named."""
    seen: dict[int, Any] = {}  # keeps each value alive, so that its id is not reused

    def describe(value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return describe(value.tolist())
        if id(value) in seen or isinstance(value, ModuleType):
            return None
        seen[id(value)] = value
        if isinstance(value, Mapping):
            return sorted(repr([describe(key), describe(item)]) for key, item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(item)) for item in value)
        return [describe(component) for component in _get_components(value)]

    return repr(describe(root))


def _get_components(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if not isinstance(value, FunctionType | type):
        # A library's other objects, such as a logger, hold state that differs from run to run.
        has_settings = callable(value) or is_user_module_name(get_module_name(type(value)))
        return [type(value), getattr(value, "__dict__", None) if has_settings else None]
    if not is_user_module_name(get_module_name(value)):
        return [value.__name__]
    if isinstance(value, type):
        return [
            {name: member for name, member in vars(value).items() if callable(member) or name[0] != "_"},
            value.__bases__,
        ]
    names = list_code_names(value.__code__)
    resolve_global_imports(value.__globals__, names)
    references = {name: value.__globals__[name] for name in names if name in value.__globals__}
    references |= inspect.getclosurevars(value).nonlocals
    modules = [
        item for item in references.values() if isinstance(item, ModuleType) and is_user_module_name(item.__name__)
    ]
    helpers = [resolve_lazy_import(vars(module).get(name)) for module in modules for name in names]
    return [_get_normalized_source(value), value.__defaults__, value.__kwdefaults__, references, helpers]


def is_user_module_name(module: str) -> bool:
    return module == "__main__" or get_loaded_user_module(module) is not None


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and recursively the code of its nested functions and classes."""
    yield code
    for nested in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from iter_code_objects(nested)


def list_code_names(code: CodeType) -> list[str]:
    """Return the names of the globals and attributes that `code` uses, at any depth."""
    return sorted({name for block in iter_code_objects(code) for name in block.co_names})


def _get_normalized_source(function: FunctionType) -> str:
    """Return the source without comments or layout. Bytecode would differ between Python versions."""
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except OSError:
        return function.__name__
    try:
        return ast.unparse(ast.parse(source))
    except SyntaxError:  # a lambda's lines, cut out of a longer statement
        return source
