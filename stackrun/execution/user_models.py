"""Trace the user code of candidates, and pickle their fitted models together with it."""

import io
from collections.abc import Sequence
from typing import Any

from stackrun.learners.bundled_model import BundledModel
from stackrun.learners.candidates import Candidate
from stackrun.model.fit import Model
from stackrun.user_code.bundles import ModuleBundle
from stackrun.user_code.pickling import UserCodePickler, make_picklable
from stackrun.user_code.provenance import Provenance, get_library_versions, trace_provenance


def trace_candidates(candidates: Sequence[Candidate]) -> Provenance:
    provenance = trace_provenance([component for candidate in candidates for component in candidate.components])
    if any(candidate.recipe.style == "frame" for candidate in candidates):
        provenance.libraries.update(get_library_versions(["pandas"]))
    return provenance


class ModelPickler(UserCodePickler):
    """Writes each Model as a BundledModel, unless `module_bundle` is empty."""

    def __init__(self, file: Any, module_bundle: ModuleBundle | None) -> None:
        super().__init__(file)
        self.module_bundle = module_bundle and make_picklable(module_bundle)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Model and self.module_bundle:
            return object.__new__, (BundledModel,), vars(value) | {"module_bundle": self.module_bundle}
        return super().reducer_override(value)


def pickle_models(value: Any, module_bundle: ModuleBundle | None) -> bytes:
    """Pickle `value`, with `module_bundle` attached to each Model in it."""
    with io.BytesIO() as file:
        ModelPickler(file, module_bundle).dump(value)
        return file.getvalue()
