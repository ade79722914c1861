"""The installed libraries' names and versions."""

import hashlib
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

DISTRIBUTIONS = {"sklearn": "scikit-learn"} | {
    name: name for name in ("numpy", "scipy", "lightgbm", "xgboost", "catboost")
}


def get_module_version(module: ModuleType) -> str:
    """Return the version, or "" for a module that was copied into site-packages without metadata."""
    try:
        return str(getattr(module, "__version__", None) or metadata.version(get_distribution_name(module.__name__)))
    except metadata.PackageNotFoundError:
        return ""


def get_installed_version(name: str) -> str:
    """Return the version of the module `name`, or "none" if it cannot be imported."""
    try:
        return get_module_version(import_module(name))
    except ImportError, OSError:
        return "none"


def get_distribution_name(module: str) -> str:
    return DISTRIBUTIONS.get(module) or metadata.packages_distributions().get(module, [module])[0]


@cache
def compute_source_digest() -> str:
    """Hash stackrun's source, which can differ between two copies of one version."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:32]
