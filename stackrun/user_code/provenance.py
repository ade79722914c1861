"""Trace the code that an object runs: the versions of its libraries, and the source of the user's modules."""

import dis
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import joblib

from stackrun.core.versions import DISTRIBUTIONS, get_module_version
from stackrun.user_code import modules
from stackrun.user_code.bundles import ModuleBundle, ModuleSource
from stackrun.user_code.code_identity import iter_code_objects, list_code_names
from stackrun.user_code.pickling import PICKLE_ERRORS, UserCodePickler, make_picklable, trace_pickle

# Code that uses one of these can load a module that no import statement names.
_IMPORTERS = {"import_module", "__import__", "resolve_name", "spec_from_file_location"}
_IMPORTERS |= {"run_path", "run_module", "exec"}
_NOT_LIBRARIES = {"stackrun", "__main__", "cloudpickle", *sys.stdlib_module_names}
_KNOWN_PACKAGES = {"stackrun", *DISTRIBUTIONS, *sys.stdlib_module_names}


@dataclass(frozen=True)
class Provenance:
    libraries: dict[str, str]  # versions by import name
    sources: list[object]  # of the user's modules, and of those that define any class of an unknown library
    variables: list[tuple[str, str]]  # (name, digest) of the module and class variables that the user's code uses
    module_bundle: ModuleBundle


def trace_provenance(components: list[Any]) -> Provenance:
    pickler = trace_pickle(components)
    imported = _find_function_imports(pickler.functions)
    call_time = _ImportClosure(imported)
    reachable = _ImportClosure(pickler.module_names | imported)
    optional_sources: dict[str, ModuleSource] = {}
    if call_time.has_dynamic_import or any(_has_dynamic_import(function.__code__) for function in pickler.functions):
        call_time.add_modules(text for text in _iter_string_params(components) if _find_user_source(text))
        reachable.has_dynamic_import = True
    if reachable.has_dynamic_import:
        reachable.add_modules(_iter_sibling_modules({*reachable.user_sources, *pickler.module_names}))
        optional_sources = {
            name: source for name, source in reachable.user_sources.items() if name not in call_time.user_sources
        }
    loaded = {name: module for name in call_time.user_sources if (module := modules.get_loaded_user_module(name))}
    return Provenance(
        get_library_versions({"numpy", "scipy", "sklearn"} | pickler.module_names | call_time.other_names),
        [
            sorted((name, source.text) for name, source in reachable.user_sources.items()),
            *_get_library_sources(pickler.module_names),
        ],
        _hash_variables(trace_pickle([components, loaded]) if loaded else pickler),
        make_picklable(ModuleBundle(loaded, call_time.user_sources, optional_sources)),
    )


def get_required_libraries(pickler: UserCodePickler) -> frozenset[str]:
    """Return the import names of the libraries that the output of `pickler` needs."""
    return frozenset(get_library_versions(pickler.module_names | _find_function_imports(pickler.functions)))


def get_library_versions(module_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each installed library among `module_names`, by its import name."""
    versions = {}
    for name in sorted({module_name.partition(".")[0] for module_name in module_names} - _NOT_LIBRARIES):
        spec = modules.find_spec(name) if name.isidentifier() else None
        if spec and not modules.is_user_spec(name, spec):
            with suppress(ImportError, OSError):  # an optional dependency of the user's code
                versions[name] = get_module_version(import_module(name))
    return {name: version for name, version in versions.items() if version}


class _ImportClosure:
    """The modules `names`, and all that the user modules among them import, transitively. Executes none of them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.user_sources: dict[str, ModuleSource] = {}
        self.other_names: set[str] = set()
        self.has_dynamic_import = False
        self.add_modules(names)

    def add_modules(self, names: Iterable[str]) -> None:
        pending = list(names)
        while pending:
            name = pending.pop()
            if not name or name in self.user_sources or name in self.other_names:
                continue
            if (source := _find_user_source(name)) is None:
                self.other_names.add(name)
                continue
            self.user_sources[name] = source
            parent = name.rpartition(".")[0]
            pending.append(parent)
            with suppress(SyntaxError, ValueError):  # the fit reports this error if it imports the module
                code = compile(source.text, name, "exec", dont_inherit=True)
                pending += _iter_imports(code, parent if source.search_locations is None else name)
                self.has_dynamic_import |= _has_dynamic_import(code)


def _find_user_source(name: str) -> ModuleSource | None:
    top_name = name.partition(".")[0]
    if top_name == "__main__" or not all(part.isidentifier() for part in name.split(".")):
        return None
    spec = modules.find_spec(name) if modules.is_user_spec(top_name, modules.find_spec(top_name)) else None
    if spec is None or not modules.is_user_spec(name, spec):
        return None
    search_locations = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if name in sys.modules:
        return ModuleSource(modules.get_source(sys.modules[name]) or b"", spec.origin, search_locations)
    return ModuleSource(Path(spec.origin).read_bytes() if spec.origin else b"", spec.origin, search_locations)


def _get_library_sources(module_names: set[str]) -> list[object]:
    names = [name for name in sorted(module_names) if name.partition(".")[0] not in _KNOWN_PACKAGES]
    library_modules = [
        sys.modules[name] for name in names if name in sys.modules and not modules.get_loaded_user_module(name)
    ]
    # A notebook's class has no source to read, so its fits get a unique cache key.
    return [
        modules.get_source(module) or (module.__name__ == "__main__" and uuid.uuid4()) for module in library_modules
    ]


def _hash_variables(pickler: UserCodePickler) -> list[tuple[str, str]]:
    """Hash the variables that the visited functions name, since an import may have read their values from a file."""
    names = {name for function in pickler.functions for name in list_code_names(function.__code__)}
    namespaces = {id(function.__globals__): function.__globals__ for function in pickler.functions}
    digests = []
    for namespace in (*namespaces.values(), *map(vars, pickler.classes_and_modules)):
        for name in sorted(names & namespace.keys()):
            value = namespace[name]
            if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType)):
                with suppress(*PICKLE_ERRORS):  # such as a lock or a property
                    digests.append((name, str(joblib.hash(value))))
    return sorted(digests)


def _find_function_imports(functions: Iterable[FunctionType]) -> set[str]:
    return {
        name
        for function in functions
        for name in _iter_imports(function.__code__, function.__globals__.get("__package__"))
    }


def _iter_imports(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the modules that `code` may import. This reads bytecode, because a notebook's functions have no file."""
    for block in iter_code_objects(code):
        instructions = [
            instruction for instruction in dis.get_instructions(block) if instruction.opname != "EXTENDED_ARG"
        ]
        for level, members, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME":
                with suppress(ImportError):  # a relative import with no package
                    name = resolve_name("." * level.argval + instruction.argval, package)
                    yield from (name, *(f"{name}.{member}" for member in members.argval or ()))
        if _IMPORTERS.intersection(block.co_names):
            for text in (constant for constant in block.co_consts if isinstance(constant, str)):
                yield f"{package}{text}" if package and text.startswith(".") else text.rstrip(".")


def _has_dynamic_import(code: CodeType) -> bool:
    return any(_IMPORTERS.intersection(block.co_names) for block in iter_code_objects(code))


def _iter_string_params(components: Iterable[Any]) -> Iterator[str]:
    for component in (item for item in components if hasattr(item, "get_params") and not isinstance(item, type)):
        yield from (value for value in component.get_params().values() if isinstance(value, str))


def _iter_sibling_modules(names: set[str]) -> Iterator[str]:
    """Yield every module in the same directory or package as a user module among `names`."""
    for top_name in {name.partition(".")[0] for name in names}:
        if source := _find_user_source(top_name):
            locations = source.search_locations or [str(source.path)]
            yield from modules.iter_module_names([str(Path(location).parent) for location in locations])
            yield from modules.iter_module_names(source.search_locations or [], f"{top_name}.")
        elif top_name == "__main__" and (script := getattr(sys.modules[top_name], "__file__", None)):
            yield from modules.iter_module_names([str(Path(script).parent)])
