"""A reduced model predicts what its library does, and its pickle needs no library."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from random_params import draw_params
from shipped_models import assert_ships
from sklearn.linear_model import Ridge
from support import TASKS, get_linear_model, make_table
from test_adapters import MODEL_TASK_PAIRS, fit_entry, make_small_entry, make_task

from stackrun import InputError
from stackrun.learners.reduction import reduce_model
from stackrun.learners.sklearn.adapter import SklearnAdapter
from stackrun.model.ensemble import Stack
from stackrun.model.form import Form
from stackrun.model.linear import LinearModel

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "error:the run keeps")
QUICK_PARAMS = {
    "mlp": {"max_iter": 5},
    "logistic_regression_cv": {"cv": 2},
    "hist_gradient_boosting": {"max_iter": 5},
    "catboost": {"iterations": 5},
    "gaussian_process": {"steps": 3},
    **{name: {"steps": 10} for name in ("net", "net_wide", "net_periodic", "net_periodic_wide")},
}


class ShiftedRidge(Ridge):
    def predict(self, X):
        return super().predict(X) + 1


def fit_quickly(name, kind, **params):
    return fit_entry(make_small_entry(name, **QUICK_PARAMS.get(name, {}) | params), make_task(kind))


def reduce_new_fit(model, kind):
    return reduce_model(model, model.encoder.transform(make_task(kind).rows))


def list_pickled_modules(value):
    modules = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(value, 5))).load()
    return modules


def assert_same_predictions(reduced, model, kind, tolerance=1e-8):
    rows = make_task(kind, 1).rows
    actual, expected = reduced.predict(rows), model.predict(rows)
    np.testing.assert_allclose(actual.values, expected.values, 0, tolerance * np.abs(expected.values).max())
    assert (actual.explicit_labels is None) == (expected.explicit_labels is None)
    if model.class_count:
        has_no_tie = np.diff(np.sort(expected.values)[:, -2:]).ravel() > 2 * tolerance
        np.testing.assert_array_equal(actual.labels[has_no_tie], expected.labels[has_no_tie])


@pytest.mark.parametrize(("name", "kind"), MODEL_TASK_PAIRS)
@pytest.mark.slow
def test_every_registry_model_is_stored_without_its_library(name, kind):
    model = fit_quickly(name, kind)
    for reduced in (reduce_new_fit(model, kind), reduce_model(model)):  # the second is as from a stored run
        assert reduced.reduction_obstacle is None
        content = pickle.dumps(reduced.estimator)
        assert_same_predictions(reduced, model, kind, 1e-5)
        assert pickle.dumps(reduced.estimator) == content
        modules = list_pickled_modules(reduced)
        assert {module.partition(".")[0] for module in modules} <= {"stackrun", "numpy", "builtins"}
        assert not [
            module for module in modules if module.startswith("stackrun.learners") and not module.endswith(".form")
        ]


def check_random_model(name, kind, random):
    """Return whether the model was fitted and reduced."""
    params = draw_params(name, kind, random, random.integers(1, 5))
    print(name, kind, params)  # shown if the test fails
    try:
        model = fit_quickly(name, kind, **params)
        model.predict(make_task(kind, 1).rows)
    except InputError, ValueError, TypeError:
        return False
    reduced = reduce_new_fit(model, kind)
    assert_same_predictions(reduced, model, kind, 1e-5 if "net" in name.split("_")[0] else 1e-8)
    return isinstance(reduced.estimator, Form)


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.filterwarnings("ignore", "error:the run keeps")
@pytest.mark.slow
def test_forms_equal_their_libraries_under_random_parameters(kind):
    random = np.random.default_rng(TASKS.index(kind))
    names = ["svm", "knn", "mlp", "ridge", "net_periodic"]
    names += ["lasso", "elastic_net"] if kind == "regression" else ["logistic_regression", "naive_bayes"]
    for name in names * 3:  # many draws are invalid
        assert any(check_random_model(name, kind, random) for _ in range(50)), name


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly", "sigmoid"])
def test_each_kernel_equals_libsvm_in_any_batch_size(kind, kernel, monkeypatch):
    monkeypatch.setattr("stackrun.model.form._BATCH_CELLS", 1)
    model = fit_quickly("svm", kind, kernel=kernel, coef0=0.3, degree=2)
    reduced = reduce_new_fit(model, kind)
    assert reduced.estimator.stores_training_rows == (kernel != "linear" or kind == "multiclass")
    assert_same_predictions(reduced, model, kind)


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.slow
def test_bagging_and_adaboost_over_other_models_are_reduced_and_ship(project, kind):
    subsets = {"max_features": 0.6, "bootstrap_features": True}
    settings = [("bagging", "svm", subsets), ("bagging", get_linear_model(kind), {}), ("adaboost", "ridge", {})]
    entries = []
    for name, member, params in settings:
        params = params | {"estimator": member, "n_estimators": 4}
        model = fit_quickly(name, kind, **params)
        reduced = reduce_new_fit(model, kind)
        assert reduced.estimator.stores_training_rows == (member == "svm")
        assert_same_predictions(reduced, model, kind)
        entries.append({"model": name, "name": f"{name}_{member}", "params": params})
    run = project.fit(make_table(kind, mixed=True), base_models=entries, strategies=[], folds=2)
    for entry in entries:
        assert_ships(project, run, entry["name"], make_table(kind, seed=1, mixed=True))


@pytest.mark.slow
def test_a_run_stores_no_library_object_for_its_base_and_meta_models(project):
    run = project.fit(make_table(mixed=True), base_models=["svm", "knn"], meta_model="logistic_regression", folds=2)
    nodes = [pickle.loads(path.read_bytes()) for path in run.folder.glob("models/**/*.pkl")]
    stacks = [node.combiner for node in nodes if isinstance(getattr(node, "combiner", None), Stack)]
    assert stacks
    assert all(len(stack.weights) == 2 for stack in stacks)
    assert {module.partition(".")[0] for module in list_pickled_modules(nodes)} <= {"stackrun", "numpy", "builtins"}


def test_an_svr_without_support_vectors_is_constant():
    model = fit_quickly("svm", "regression", epsilon=100)
    assert_same_predictions(reduce_model(model), model, "regression")
    assert isinstance(reduce_model(model).estimator, LinearModel)


def test_a_subclass_and_an_unsupported_setting_are_kept_without_a_warning():
    model = fit_entry(f"{__name__}.ShiftedRidge", make_task("regression"))
    assert reduce_model(model).reduction_obstacle == "the class ShiftedRidge"
    model = fit_quickly("svm", "multiclass", break_ties=True)
    reduced = reduce_model(model)
    assert (reduced.estimator, reduced.reduction_obstacle) == (model.estimator, "an SVC with break_ties")


@pytest.mark.parametrize("is_new_fit", [True, False])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda form: replace(form, weights=form.weights * (1 + 1e-6)), "differs from it by up to"),
        (lambda form: form.no_such_attribute, "raised AttributeError"),
    ],
)
def test_a_form_that_differs_is_rejected_with_a_warning(monkeypatch, corrupt, message, is_new_fit):
    model = fit_quickly("ridge", "regression")
    form = reduce_model(model).estimator
    monkeypatch.setattr(SklearnAdapter, "reduce", lambda *_: corrupt(form))
    with pytest.warns(UserWarning, match=message):
        reduced = reduce_new_fit(model, "regression") if is_new_fit else reduce_model(model)
    assert reduced.estimator is model.estimator
    assert message in reduced.reduction_obstacle
