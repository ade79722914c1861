"""The kinds of `derive: generated`: their values, the structure that they find, leakage and ONNX parity."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from shipped_models import assert_ships
from sklearn.metrics import roc_auc_score
from support import TASKS, get_results, make_table

from stackrun.config.loading import parse_config
from stackrun.config.registry import GENERATED_FEATURES
from stackrun.core.task import Feature, Rows, Targets
from stackrun.features.arithmetic import ADD, DIVIDE, MULTIPLY, NO_OPERATOR, SUBTRACT, Arithmetic
from stackrun.features.base import InputNames
from stackrun.features.encoding import fit_encoder
from stackrun.features.output_columns import describe_encoded_columns
from stackrun.features.recipe import Recipe
from stackrun.features.screening import sort_rows
from stackrun.model.fit import Encoder
from stackrun.onnx.serialization import write_model
from stackrun.onnx.tensors import make_input

BOOSTER = {"model": "lightgbm", "params": {"n_estimators": 30, "extra_trees": True, "min_child_samples": 5}}


def fit_generated(frame, target, derive=tuple(GENERATED_FEATURES), style="native", constrained=(), **target_fields):
    """Return the generated columns by name: for the training rows, and for the same rows as new rows."""
    features = tuple(Feature(name, "number") for name in frame)
    constrained = tuple(feature for feature in features if feature.column in constrained)
    recipe = Recipe(style, features, derive=tuple(derive), constrained=constrained)
    rows = Rows.from_numbers(frame.to_numpy(float), features)
    encoder, matrix = fit_encoder(recipe, rows, Targets(np.asarray(target), **target_fields))
    columns = describe_encoded_columns(encoder, features)
    names, is_generated = [column.name for column in columns], [not column.is_direct for column in columns]
    return [pd.DataFrame(values, columns=names).loc[:, is_generated] for values in (matrix, encoder.transform(rows))]


def make_positive_frame(row_count=1000, names="abcdef", seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.lognormal(size=(row_count, len(names))), columns=list(names)), random


def test_formulas_have_the_values_of_their_names():
    formulas = [(0, DIVIDE, 1, NO_OPERATOR, 0), (0, ADD, 1, MULTIPLY, 2), (2, SUBTRACT, 0, DIVIDE, 1)]
    arithmetic = Arithmetic(np.array(formulas))
    assert arithmetic.get_feature_names_out(InputNames(list("abc"), [])) == ["a / b", "(a + b) * c", "(c - a) / b"]
    values = np.array([[6, 4, 2], [1, 0, 3], [0, 0, 0], [1, 2, np.nan], [1e20, 1e20, 1e20]])
    expected = [[1.5, 20, -1], [np.nan, 3, np.nan], [np.nan, 0, np.nan], [0.5, np.nan, np.nan], [1, np.nan, 0]]
    np.testing.assert_array_equal(arithmetic.transform(Rows.from_numbers(values)), expected)


@pytest.mark.parametrize("bounds", [None, np.repeat([[-2.0], [3.0]], 100, axis=1)])
def test_onnx_formulas_equal_numpy_exactly_and_share_their_nodes(bounds):
    random = np.random.default_rng(0)
    values = random.choice([0, -0.0, 0.1, 0.3, -3, 1, np.nan, 1e-320, 1e-42, 1e-20, 1e15, 1e30, 1e300], (500, 4))
    folds = [Arithmetic(random.integers([4, 4, 4, 5, 4], size=(100, 5)), bounds) for _ in range(3)]
    encoders = [Encoder([(None, fold)], "float64", False) for fold in folds]
    rows = SimpleNamespace(values=make_input("values", float, 4), encoders=encoders)
    model = write_model({f"fold{index}": fold.to_onnx(rows) for index, fold in enumerate(folds)})
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"values": values})
    for fold, actual in zip(folds, outputs, strict=True):
        np.testing.assert_array_equal(actual, fold.transform(Rows.from_numbers(values)))
    assert sum(node.op_type == "Div" for node in model.graph.node) == 2


def test_sort_rows_matches_argsort_for_distinct_values_and_keeps_ties_in_order():
    values = np.random.default_rng(0).integers(-200, 200, (20, 300)) * 0.37
    np.testing.assert_array_equal(sort_rows(values), np.argsort(values, axis=1, kind="stable"))


@pytest.mark.parametrize("formula", ["a / b", "(a / b) * c"])
def test_arithmetic_finds_the_formula_of_the_target(formula):
    frame, random = make_positive_frame(names="abcdefghijkl")
    signal = frame.eval(formula)
    generated, _ = fit_generated(frame, (signal > 1) + 0.2 * random.normal(size=len(frame)), ["arithmetic"])
    assert generated.iloc[:, :6].corrwith(signal, method="spearman").abs().max() > 0.999


@pytest.mark.parametrize("identity", ["a + b", "a * b"])
def test_arithmetic_finds_rows_that_break_an_identity(identity):
    frame, random = make_positive_frame(names="abcdefghijkl")
    labels = (random.random(len(frame)) < 0.2).astype(int)
    frame["total"] = frame.eval(identity) * (1 + 0.01 * labels)  # no pair of columns predicts the label
    generated, _ = fit_generated(frame, labels, ["arithmetic"], classes=("no", "yes"))
    assert roc_auc_score(labels, -generated.iloc[:, 0]) > 0.99


def test_ratios_are_clipped_for_a_linear_model():
    frame, _ = make_positive_frame()
    frame.loc[0, "b"] = 1e-12
    generated, _ = fit_generated(frame, frame.a.clip(upper=3), ["arithmetic"], "linear")
    assert generated.abs().max().max() < 10


def test_subsets_encode_exact_values_and_their_interaction():
    frame, random = make_positive_frame(2000)
    prices, sizes = random.integers(40, size=2000), random.integers(4, size=2000)
    frame = frame.assign(price=random.uniform(1, 99, 40)[prices], size=sizes)
    signal = pd.Series(random.normal(size=(40, 4))[prices, sizes])
    generated, _ = fit_generated(frame, signal + random.normal(size=2000), ["subsets"])
    assert generated["mean target by price and size"].corr(signal) > 0.9


def test_aggregates_subtract_the_weighted_group_mean():
    frame, random = make_positive_frame()
    shops, weights = random.integers(20, size=1000), random.uniform(0.5, 1.5, 1000)
    frame = frame.assign(shop=shops, price=3 * random.normal(size=20)[shops] + random.normal(size=1000))
    expected = frame.price - (np.bincount(shops, weights * frame.price) / np.bincount(shops, weights))[shops]
    _, generated = fit_generated(frame, expected > 0, ["aggregates"], weights=weights)
    np.testing.assert_allclose(generated["price less its mean by shop"], expected, atol=1e-5)


@pytest.mark.parametrize("constraint", ["groups", "times"])
def test_a_training_row_is_not_encoded_from_its_own_group_or_time(constraint):
    random = np.random.default_rng(0)
    units = np.arange(1000) // 5
    frame = pd.DataFrame({"unit": random.permutation(200)[units]})
    training, new = fit_generated(frame, random.normal(size=200)[units], ["subsets"], **{constraint: units})
    assert new["mean target by unit"].std() > 0.3
    np.testing.assert_allclose(training, 0, atol=1e-9)


def test_rows_without_weight_change_nothing():
    frame, random = make_positive_frame()
    frame, weights = frame.round(), (np.arange(1000) % 3 > 0).astype(float)
    labels = ((frame.a + frame.b) % 2).to_numpy(int)
    changed_labels = np.where(weights > 0, labels, random.integers(2, size=1000))
    expected, actual = (
        fit_generated(frame, target, classes=("no", "yes"), weights=weights)[1] for target in (labels, changed_labels)
    )
    assert "mean target by a and b" in expected
    pd.testing.assert_frame_equal(actual, expected)


def test_nothing_is_generated_from_a_constrained_column():
    frame, _ = make_positive_frame(names=["limited", "b", "c"])
    generated, _ = fit_generated(frame.round(), frame.limited * frame.b / frame.c, constrained=["limited"])
    assert generated.shape[1] and not generated.columns.str.contains("limited").any()


@pytest.mark.parametrize("style", ["native", "linear"])
@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.head(3),
        lambda frame: frame[["a"]],
        lambda frame: frame * 0,
        lambda frame: frame.assign(a=np.nan, b=1.0),
        lambda frame: frame.assign(a=frame.a.where(frame.index < 100), b=frame.b.where(frame.index >= 100)),
        lambda frame: frame.assign(a=frame.a * 1e25, b=frame.a * 1e25, c=frame.c * 1e-25),
    ],
    ids=["three rows", "one column", "constant", "missing", "disjoint", "extreme"],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_columns_give_no_infinity_and_no_warning(change, style):
    frame, random = make_positive_frame(200, "abc")
    frame = change(frame)
    for target in (random.normal(size=len(frame)), np.zeros(len(frame))):
        for generated in fit_generated(frame, target, style=style):
            assert not np.isinf(generated).any(axis=None)
            assert style == "native" or generated.notna().all(axis=None)


def test_shorthands_expand_to_their_kinds():
    def parse_derive(value):
        return parse_config({"dataset": {}, "base_models": "auto", "preprocess": {"derive": value}}).preprocess.derive

    assert parse_derive(["generated", "means"]) == ["arithmetic", "subsets", "aggregates", "means"]
    assert not GENERATED_FEATURES.keys() & parse_derive("all")


@pytest.mark.slow
@pytest.mark.parametrize(("level_count", "copy_count"), [(10**9, 1), (1000, 1), (12, 1), (10**9, 3)])
def test_noise_scores_stay_at_chance(project, level_count, copy_count):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(level_count, size=(1500, 6)) / 7).add_prefix("x")
    frame = pd.concat([frame.assign(y=random.choice(["a", "b"], 1500))] * copy_count)
    models = [BOOSTER, "logistic_regression"]
    keys = {"base_models": models, "strategies": [], "metric": "roc_auc", "preprocess": {"derive": "generated"}}
    for name, result in get_results(project.fit(frame, {"test_size": 0}, **keys)).items():
        assert abs(result["cv"]["roc_auc"] - 0.5) < 0.05, name


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_shipped_model_matches_python(project, task):
    data = make_table(task, 900, mixed=True)
    data = data.assign(x1=data.x1.round(1), x2=data.x2.round(), level=(data.x0 + data.x3).round())
    forest = {"model": "extra_trees", "params": {"n_estimators": 5}}
    models = [BOOSTER, forest, {"model": "net", "params": {"steps": 50}}]
    run = project.fit(data, base_models=models, strategies=[], preprocess={"derive": "generated"})
    extremes = data.head(6).assign(x0=[0.0, -0.0, 1e-30, np.nan, 1e15, -1e15], x2=[0, 0, 1e15, 0, 1e-30, np.nan])
    for name in ("lightgbm", "extra_trees", "net"):
        assert_ships(project, run, name, pd.concat([data, extremes]))


@pytest.mark.slow
def test_stored_transformers_import_nothing_for_fitting():
    script = "import sys, stackrun.features.arithmetic, stackrun.features.aggregates; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sklearn", "lightgbm", "onnx", "scipy.sparse"} & set(loaded)
