"""Stack and vote tabular models from one YAML file, with an honest verdict."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stackrun.errors import InputError, StackrunError

if TYPE_CHECKING:
    from stackrun.api import Run, fit, load
    from stackrun.estimators import StackClassifier, StackRegressor

__version__ = "0.2.0"
__all__ = ["InputError", "Run", "StackClassifier", "StackRegressor", "StackrunError", "fit", "load"]

_MODULES = {"Run": "api", "fit": "api", "load": "api", "StackClassifier": "estimators", "StackRegressor": "estimators"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that commands such as `compare` do not import scikit-learn.
    if name not in _MODULES:
        raise AttributeError(f"module 'stackrun' has no attribute {name!r}")
    return getattr(import_module(f"stackrun.{_MODULES[name]}"), name)
