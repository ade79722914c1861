"""A model whose module uses `lazy import` fits, is cached by content, and predicts without its source files."""

import sys
import types
from importlib import import_module

import numpy as np
import pytest
from support import make_table

import stackrun

LAZY_IMPORTS = """
lazy import lazy_helper
lazy import xml.dom.minidom
lazy import xml.sax.saxutils
lazy import not_installed
lazy from fractions import Fraction
"""
# Python 3.14 has no such statement, so there the module binds stand-ins for the proxies that it would create.
SIMULATED_IMPORTS = """
import types, xml.dom.minidom
lazy_helper = types.LazyImportType("lazy_helper")
not_installed = types.LazyImportType("not_installed")
Fraction = types.LazyImportType("fractions", "Fraction")
"""
MODEL = """
from sklearn.base import BaseEstimator, RegressorMixin

class Scaled(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict(self, X):
        try:
            return not_installed.predict(X)
        except ImportError:
            xml.dom.minidom.parseString("<a/>")
            return X[:, 0] * lazy_helper.FACTOR * float(Fraction(1, 2))
"""


class SimulatedLazyImport:
    def __init__(self, module_name, attribute=None):
        self.module_name, self.attribute = module_name, attribute

    def resolve(self):
        module = import_module(self.module_name)
        return getattr(module, self.attribute) if self.attribute else module

    def __reduce__(self):
        raise TypeError("cannot pickle 'lazy_import' object")


@pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
@pytest.mark.slow
def test_a_model_with_lazy_imports_fits_and_is_self_contained(project, monkeypatch):
    has_lazy_imports = sys.version_info >= (3, 15)
    if not has_lazy_imports:
        monkeypatch.setattr(types, "LazyImportType", SimulatedLazyImport, raising=False)
    project.write("lazy_model.py", (LAZY_IMPORTS if has_lazy_imports else SIMULATED_IMPORTS) + MODEL)
    data = make_table("regression", rows=60)
    for factor in (4, 6):  # the second fit must not come from the cache
        project.write("lazy_helper.py", f"FACTOR = {factor}\n")
        run = project.fit(data, base_models=["lazy_model.Scaled"], preprocess="none")
        np.testing.assert_allclose(stackrun.load(run.folder).predict(data), data.x0 * factor / 2)
    for path in project.directory.glob("lazy_*.py"):
        path.unlink()
    predictions = project.run_process("predict", run.folder, "train.csv").parse_csv()
    np.testing.assert_allclose(predictions.y.astype(float), data.x0 * 3, atol=1e-5)
