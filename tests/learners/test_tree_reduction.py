"""A reduced tree model predicts what its library does: for few rows, for many rows, and in ONNX."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime
import pytest
from random_params import draw_params
from scipy import sparse
from support import TASKS
from test_adapters import fit_entry, make_task

from stackrun import InputError
from stackrun.core.footprint import Footprint
from stackrun.core.task import Feature, Rows, Targets, Task
from stackrun.core.tree_arrays import Trees
from stackrun.learners.reduction import reduce_model
from stackrun.model.trees import TreeEnsemble
from stackrun.onnx.matrices import BlockMatrix
from stackrun.onnx.serialization import write_model
from stackrun.onnx.tensors import make_input

pytestmark = pytest.mark.filterwarnings("ignore", "error:the run keeps")
SMALL_PARAMS = {
    "decision_tree": {},
    **{name: {"n_estimators": 4} for name in ("random_forest", "extra_trees", "bagging", "adaboost")},
    **{name: {"n_estimators": 6} for name in ("gradient_boosting", "xgboost")},
    "hist_gradient_boosting": {"max_iter": 6, "min_samples_leaf": 3},
    "lightgbm": {"n_estimators": 6, "min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1},
    "catboost": {"iterations": 6, "depth": 3},
}
FEATURES = (
    *(Feature(name, "number") for name in ("x", "count", "code", "level")),
    Feature("kind", "category", levels=8),
)
CODES = np.array([0, 1, 2, 7, 31, 32, 64, 300, 70_000])
UNSEEN_CATEGORIES = [3, 9, 33, 249, 1e6, -1, -0.5, 1.5]


@cache
def make_tree_task(kind):
    """`count` has ties and zeros, `code` and `level` can be declared as categories, and the target is positive."""
    random = np.random.default_rng(0)
    codes, levels, kinds = random.integers(9, size=240), random.integers(5, size=240), random.integers(8, size=240)
    values = np.c_[random.normal(size=240), random.integers(-2, 3, 240), CODES[codes], levels / 2 - 1, kinds]
    signal = values[:, 0] + (values[:, 1] == 0) + codes % 2 + levels % 2 + 2 * (kinds % 3 == 1) - 2
    values[:, 1:][random.random((240, 4)) < 0.08] = np.nan
    class_edges = {"binary": [0], "multiclass": [-1, 1]}
    target = np.digitize(signal, class_edges[kind]) if kind in class_edges else np.exp(signal / 3)
    return Task(Rows.from_numbers(values, FEATURES), FEATURES, Targets(target, make_task(kind).targets.classes))


def fit_and_reduce(name, kind, params, **keys):
    """Return the library's model, its form, and the encoded rows."""
    task = make_tree_task(kind)
    model = fit_entry({"model": name, "params": SMALL_PARAMS[name] | params, **keys}, task)
    matrix = model.encoder.transform(task.rows)
    return model, reduce_model(model, matrix).estimator, matrix


def make_boundary_rows(model, form, matrix, row_count=700):
    """Return rows with values at and beside the thresholds, unseen categories, zeros and missing values."""
    random = np.random.default_rng(1)
    rows = matrix[random.integers(len(matrix), size=row_count)]
    for column, values in enumerate(rows.T):
        if column in form.list_categorical_indices():
            is_code = "XGB" in type(model.estimator).__name__ or model.integer_column_indices
            candidates = np.array(UNSEEN_CATEGORIES[:5] if is_code else UNSEEN_CATEGORIES)
        elif isinstance(form, TreeEnsemble):
            thresholds = np.r_[form.trees.thresholds[form.trees.columns == column], np.float32(0)]
            thresholds = thresholds[np.abs(thresholds) < 1e30]
            candidates = np.r_[np.nextafter(thresholds, -np.inf), thresholds, np.nextafter(thresholds, np.inf)]
            candidates = np.r_[candidates, np.nextafter(candidates.astype(float), np.inf), -float(np.float32(1e-35))]
        else:
            candidates = values
        values[:] = np.where(random.random(row_count) < 0.3, random.choice(candidates, row_count), values)
    with_missing = np.where(random.random(rows.shape) < 0.1, np.nan, rows)
    try:
        model.compute_outputs(with_missing)
    except ValueError:
        return rows
    return with_missing


def run_onnx(form, rows):
    matrix = BlockMatrix([make_input("matrix", float, rows.shape[1])], "float64", 8)
    content = write_model({"outputs": form.compute_outputs(matrix)[0]}).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options).run(None, {"matrix": rows})[0]


def assert_equals_library(model, form, matrix):
    rows = make_boundary_rows(model, form, matrix)
    expected, outputs = model.compute_outputs(rows)[0], form.compute_outputs(rows)[0]
    tolerance = (1e-6 if "XGB" in type(model.estimator).__name__ else 1e-12) * np.abs(expected).max()
    np.testing.assert_allclose(outputs, expected, 0, tolerance)
    if isinstance(form, TreeEnsemble):
        for batch in (slice(0, 1), slice(1, 3), slice(3, 450)):  # too few rows for bitsets
            np.testing.assert_array_equal(form.compute_outputs(rows[batch])[0], outputs[batch])
    if not form.find_conversion_obstacle():
        np.testing.assert_allclose(run_onnx(form, rows), expected, 0, max(tolerance, 1e-9))


def list_cases(kinds, name, *param_sets):
    return [pytest.param(name, kind, params, id=f"{name}-{kind}-{params}") for kind in kinds for params in param_sets]


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_each_tree_model_equals_its_library_at_thresholds(name, kind):
    assert_equals_library(*fit_and_reduce(name, kind, {}))


@pytest.mark.parametrize(
    ("name", "kind", "params"),
    [
        *list_cases(TASKS, "extra_trees", {"categorical_features": ["code", "level"]}, {"max_depth": 2}),
        *list_cases(["binary", "regression"], "random_forest", {"categorical_features": ["code", "level"]}),
        *list_cases(TASKS, "decision_tree", {"min_samples_split": 1000}),
        *list_cases(TASKS, "bagging", {"max_features": 3, "bootstrap_features": True}, {"max_samples": 3}),
        *list_cases(TASKS, "gradient_boosting", {"init": "zero"}, {"n_estimators": 99, "n_iter_no_change": 1}),
        *list_cases(["binary"], "gradient_boosting", {"loss": "exponential"}),
        *list_cases(TASKS, "hist_gradient_boosting", {"categorical_features": ["code", "level"]}),
        *list_cases(["regression"], "hist_gradient_boosting", {"loss": "gamma"}, {"loss": "absolute_error"}),
        *list_cases(
            TASKS,
            "lightgbm",
            {"categorical_feature": ["code"]},
            {"zero_as_missing": True},
            {"use_missing": False},
            {"min_child_samples": 1000},
            {"boosting_type": "rf", "subsample": 0.7},
            {"boosting_type": "dart", "skip_drop": 0},
            {"linear_tree": True},
            {"linear_tree": True, "boosting_type": "rf", "subsample": 0.7},
        ),
        *list_cases(["regression"], "lightgbm", {"reg_sqrt": True}, {"objective": "tweedie"}),
        *list_cases(["binary"], "lightgbm", {"sigmoid": 0.4}, {"objective": "cross_entropy"}),
        *list_cases(["multiclass"], "lightgbm", {"objective": "multiclassova", "sigmoid": 2}),
        *list_cases(
            TASKS,
            "xgboost",
            {"missing": 0},
            {"booster": "dart", "rate_drop": 0.5},
            {"booster": "gblinear", "missing": 0},
            {"num_parallel_tree": 2, "subsample": 0.5},
            {"tree_method": "exact", "gamma": 3},
            {"updater": "grow_quantile_histmaker,prune", "gamma": 2},
            {"multi_strategy": "multi_output_tree"},
        ),
        *list_cases(["regression"], "xgboost", {"objective": "reg:gamma"}, {"objective": "reg:squaredlog1perror"}),
        *list_cases(["binary"], "xgboost", {"objective": "binary:hinge"}, {"base_score": 0.2}),
        *list_cases(["multiclass"], "xgboost", {"objective": "multi:softmax"}),
        *list_cases(TASKS, "catboost", {"cat_features": ["code"]}, {"grow_policy": "Lossguide"}),
        *list_cases(["regression"], "catboost", {"loss_function": "Poisson"}),
        *list_cases(["binary"], "catboost", {"loss_function": "MultiClass"}, {"loss_function": "MultiClassOneVsAll"}),
    ],
)
@pytest.mark.slow
def test_settings_that_change_the_trees_or_the_link(name, kind, params):
    model, form, matrix = fit_and_reduce(name, kind, params)
    assert_equals_library(model, form, matrix)
    assert reduce_model(model).reduction_obstacle is None  # as from a stored run, without training rows


def check_random_model(name, kind, random):
    """Return whether the model was fitted and reduced."""
    params = draw_params(name, kind, random, random.integers(1, 5))
    print(name, kind, params)  # shown if the test fails
    try:
        model, form, matrix = fit_and_reduce(name, kind, params)
    except InputError, ValueError, TypeError, RuntimeError:
        return False
    if form is not model.estimator:
        assert_equals_library(model, form, matrix)
    return form is not model.estimator


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.slow
def test_tree_models_equal_their_libraries_under_random_parameters(kind):
    random = np.random.default_rng(TASKS.index(kind))
    for name in [*SMALL_PARAMS] * 2:  # many draws are invalid
        assert any(check_random_model(name, kind, random) for _ in range(50)), name


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "catboost"])
def test_only_the_rounds_that_early_stopping_selects_are_stored(name):
    params = {"iterations" if name == "catboost" else "n_estimators": 200, "learning_rate": 0.8}
    model, form, matrix = fit_and_reduce(name, "binary", params, early_stopping=5)
    round_count = np.max(list(model.predict_options.values()))
    assert (form.booster.tree_count_ if name == "catboost" else len(form.trees.split_counts)) == round_count < 100
    assert_equals_library(model, form, matrix)


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "random_forest"])
def test_a_sparse_matrix_is_read_as_its_library_reads_it(name):
    model, form, matrix = fit_and_reduce(name, "regression", {})
    matrix = sparse.csr_matrix(np.nan_to_num(matrix))
    matrix.data[::5] = 0  # for xgboost, a stored zero is not missing
    np.testing.assert_allclose(form.compute_outputs(matrix)[0], model.compute_outputs(matrix)[0], 0, 1e-6)


def test_small_blocks_and_concurrent_threads_give_the_same_outputs(monkeypatch):
    model, form, matrix = fit_and_reduce("lightgbm", "multiclass", {})
    rows = make_boundary_rows(model, form, matrix)
    expected = form.compute_outputs(rows)[0]
    for name, size in {"ROWS": 100, "PATHS": 1, "BITSETS": 1, "THRESHOLDS": 2}.items():
        monkeypatch.setattr(f"stackrun.model.tree_evaluation._BLOCK_{name}", size)
    form, row_counts = reduce_model(model, matrix).estimator, [700, 0, 600, 200]
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(form.compute_outputs, [rows[:count] for count in row_counts])
    for count, (outputs, _) in zip(row_counts, results, strict=True):
        np.testing.assert_array_equal(outputs, expected[:count])


def test_the_footprint_counts_the_stored_splits():
    model, form, _ = fit_and_reduce("gradient_boosting", "multiclass", {})
    split_count = sum(int(tree.get_n_leaves()) - 1 for tree in model.estimator.estimators_.flat)
    assert form.estimate_footprint() == Footprint.from_trees(18, split_count)


def test_a_child_before_its_parent_is_rejected():
    with pytest.raises(ValueError, match="precedes its parent"):
        Trees(np.array([2]), np.array([[2, 3], [0, 4]]), np.zeros(2), np.zeros(2), np.ones(2), np.zeros((3, 1)))
