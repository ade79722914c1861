"""Pickle a config's functions and objects, so that a run predicts and refits without their source files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stackrun.config.specs import Config
from stackrun.errors import InputError
from stackrun.user_code.bundles import BundledFunction
from stackrun.user_code.functions import FeatureFunction
from stackrun.user_code.importing import SCORER_NAME, get_pickle_path, import_object
from stackrun.user_code.pickling import PICKLE_ERRORS, make_picklable, pickle_by_value
from stackrun.user_code.provenance import trace_provenance


@dataclass(frozen=True)
class PackedCode:
    pickles: dict[str, bytes] = field(default_factory=dict)  # by import path
    functions: dict[str, BundledFunction] = field(default_factory=dict)

    @property
    def libraries(self) -> set[str]:
        return {name for function in self.functions.values() for name in function.libraries}

    def save(self, run_directory: Path) -> None:
        for path, content in self.pickles.items():
            (run_directory / get_pickle_path(path)).parent.mkdir(exist_ok=True)
            (run_directory / get_pickle_path(path)).write_bytes(content)


def pack_user_code(config: Config, functions: Sequence[FeatureFunction]) -> PackedCode:
    """Call this after `functions` have run, because only then are their function-level imports known."""
    code = PackedCode(functions={function.path: _bundle_function(function.call) for function in functions})
    objects = {path: import_object(path, config.make_error) for path in config.object_names}
    for path, value in (objects | code.functions).items():
        try:
            code.pickles[path] = pickle_by_value(value)
        except PICKLE_ERRORS as error:
            raise config.make_error(
                f"{path} cannot be stored with the run, since it uses something that cannot be pickled ({error})."
            ) from None
    with suppress(InputError, *PICKLE_ERRORS):  # predicting needs no scorer, and planning rejects an invalid one
        if config.metric and "." in config.metric:
            code.pickles[SCORER_NAME] = pickle_by_value(
                _bundle_function(import_object(config.metric, config.make_error))
            )
    return code


def _bundle_function(function: Any) -> BundledFunction:
    if isinstance(function, BundledFunction):  # loaded from the run that is being refitted
        return function
    provenance = trace_provenance([function])
    return BundledFunction(
        function, make_picklable(provenance.module_bundle.prune_to_imported()), tuple(provenance.libraries)
    )
