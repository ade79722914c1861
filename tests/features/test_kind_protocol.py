"""A feature kind is one module: nothing else has to know its transformer."""

import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from support import make_table

from stackrun.features import encoding
from stackrun.features.base import Transformer
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.serialization import write_model
from stackrun.onnx.tensors import make_input


@dataclass
class CenteredProduct(Transformer):
    first_index: int
    second_index: int
    center: float

    def transform(self, rows):
        product = rows.values[:, self.first_index] * np.abs(rows.values[:, self.second_index])
        return np.column_stack([product - self.center])

    def get_feature_names_out(self, names):
        return [f"{names.values[self.first_index]} * abs({names.values[self.second_index]})"]


def fit_product_blocks(training):
    first, second = map(training.recipe.get_index, training.recipe.get_source_features("number")[-2:])
    yield training.build_derived_block(CenteredProduct(first, second, float(training.rows.values[:, first].mean())))


def test_new_kind_ships_by_tracing_its_transform(project, monkeypatch):
    monkeypatch.setattr(encoding, "_KINDS", [*encoding._KINDS, SimpleNamespace(fit_blocks=fit_product_blocks)])
    data = make_table("regression").assign(y=lambda frame: frame.x1 * frame.x3.abs())
    model = {"model": "ridge", "preprocess": {"columns": ["x1", "x3"]}}
    run = project.fit(data, base_models=[model], strategies=[])
    run.ship("out", use="ridge")
    session = onnxruntime.InferenceSession("out/model.onnx")
    (actual,) = session.run(None, {name: data[name].to_numpy() for name in ("x1", "x3")})
    np.testing.assert_allclose(actual, run.predict(data, "ridge"), atol=1e-9)
    np.testing.assert_allclose(actual, data.y, atol=0.1)


@pytest.mark.parametrize("function", [np.sign, np.ceil, np.square, lambda values: np.clip(values, -1, 1)])
def test_traced_function_matches_numpy(function):
    values = np.linspace(-2, 2, 12).reshape(-1, 2)
    model = write_model({"output": function(make_input("values", float, 2))})
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"values": values})
    np.testing.assert_array_equal(actual, function(values))


@pytest.mark.parametrize("function", [np.cbrt, np.median])
def test_untraceable_function_is_named(function):
    with pytest.raises(NotConvertibleError, match=f"numpy.{function.__name__}"):
        function(make_input("values", float, 2))


@pytest.mark.parametrize("passthrough", [False, True])
def test_cached_fits_survive_renamed_and_shifted_columns(project, passthrough):
    data = make_table("regression", mixed=True)
    strategies = [{"strategy": name, "passthrough": passthrough} for name in ("cv_stacking", "naive_stacking")]

    def fit(data, columns):
        models = ["ridge", "sparse_linear"]
        preprocess = {"columns": columns, "derive": "all"}
        meta_model = {"model": "ridge", "preprocess": preprocess}
        return project.fit(
            data, base_models=models, meta_model=meta_model, strategies=strategies, preprocess=preprocess
        )

    first = fit(data, ["x1", "colour"])
    changed = data.rename(columns={"x1": "renamed"}).drop(columns="x0")
    second = fit(changed, ["renamed", "colour"])
    assert second.report["fits"]["computed"] == 0
    for name in ("ridge", "cv_stacking", "naive_stacking"):
        np.testing.assert_array_equal(second.predict(changed, name), first.predict(data, name))


def test_transformer_modules_import_nothing_for_fitting_or_onnx():
    modules = ", ".join(f"stackrun.features.{name}" for name in ("calendar", "frame", "linear", "means", "text"))
    script = f"import sys, {modules}, stackrun.features.categories, stackrun.features.pairs; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = {"onnx", "stackrun.onnx", "stackrun.features.training", "sklearn", "scipy"}
    assert not heavy & set(loaded)
