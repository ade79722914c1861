"""Import the libraries of an optional extra."""

import os
from collections.abc import Sequence
from importlib import import_module

from stackrun.errors import InputError

# Unless these are set before import, onnxruntime and MLflow send telemetry from background threads.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}


def import_extra(extra: str, libraries: Sequence[str], purpose: str) -> None:
    """Import `libraries`, which are distribution names, or raise an InputError that says how to install them."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        for library in libraries:
            import_module(library.replace("-", "_"))
    except ImportError as error:
        raise InputError(
            f"The extra `{extra}` is needed for {purpose} ({error}). "
            f"Install its libraries with `pip install {' '.join(libraries)}`."
        ) from None
