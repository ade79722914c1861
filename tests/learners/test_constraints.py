"""Parameters that refer to columns apply to the user's columns."""

import warnings

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from support import get_results

MONOTONE_PARAMS = {
    "lightgbm": "monotone_constraints",
    "lightgbm_pairs": "mc",
    "xgboost": "monotone_constraints",
    "hist_gradient_boosting": "monotonic_cst",
    "random_forest": "monotonic_cst",
    "catboost": "monotone_constraints",
}
INTERACTION_PARAMS = {
    "lightgbm": "interaction_constraints",
    "lightgbm_pairs": "interaction_constraints",
    "xgboost": "interaction_constraints",
    "hist_gradient_boosting": "interaction_cst",
}


def make_shop_table(row_count=500):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"day": (19_000 + random.integers(700, size=row_count)).astype("datetime64[D]")})
    data["zip"] = [f"z{code}" for code in random.integers(200, size=row_count)]
    data["price"], data["size"] = random.uniform(1, 9, (2, row_count)).round(3)
    data["colour"] = random.choice(["red", "green", "blue"], row_count)
    return data.assign(y=data["size"] * (10 - data.price) / 5 + (data.colour == "red") + random.normal(size=row_count))


def make_entry(name, key, value, /, **keys):
    rounds = {"max_iter": 25} if "hist" in name else {"n_estimators": 80 if "pairs" in name else 25}
    return {"model": name, "params": {key: value} | rounds} | keys


def predict_over_grid(run, data, column, values):
    """Return the predictions, with shape (rows, values), with `column` set to each of `values`."""
    rows = pd.concat([data[:25].assign(**{column: value}) for value in values])
    with warnings.catch_warnings():  # a constant column correctly triggers this warning
        warnings.filterwarnings("ignore", "The input looks broken")
        predictions = run.predict_proba(rows)[:, run.report["data"]["positive"]] if run.classes else run.predict(rows)
    return predictions.reshape(len(values), -1).T


@pytest.mark.parametrize("value", [[1, 0, -1, 1, 0], {"day": 1, "Price": -1, "size": 1}])
@pytest.mark.parametrize("name", MONOTONE_PARAMS)
def test_monotone_constraints_hold_for_the_users_columns(project, name, value):
    data = make_shop_table()
    run = project.fit(data, base_models=[make_entry(name, MONOTONE_PARAMS[name], value)], strategies=[])
    days = pd.date_range("2022-01-01", periods=50, freq="13D")
    assert np.diff(predict_over_grid(run, data, "price", np.linspace(1, 9, 30))).max() <= 1e-6
    assert np.diff(predict_over_grid(run, data, "size", np.linspace(1, 9, 30))).min() >= -1e-6
    assert np.diff(predict_over_grid(run, data, "day", days)).min() >= -1e-6
    assert get_results(run)[name]["test"]["r2"] > 0.55


@pytest.mark.parametrize("positive", ["high", "low"])
@pytest.mark.parametrize("name", ["lightgbm", "random_forest"])
def test_a_direction_is_that_of_the_positive_class(project, name, positive):
    data = make_shop_table().assign(y=lambda frame: np.where(frame.y > 5, "high", "low"))
    sign = 1 if positive == "high" else -1
    run = project.fit(
        data,
        {"positive": positive},
        base_models=[make_entry(name, MONOTONE_PARAMS[name], {"size": sign})],
        strategies=[],
    )
    differences = sign * np.diff(predict_over_grid(run, data, "size", np.linspace(1, 9, 30)))
    assert differences.min() >= -1e-9
    assert differences.sum(axis=1).mean() > 0.3


@pytest.mark.parametrize("value", [[[0, 1, 2], [3, 4]], [["day", "zip", "price"], ["size", "colour"]]])
@pytest.mark.parametrize("name", INTERACTION_PARAMS)
def test_columns_of_different_groups_never_interact(project, name, value):
    data = make_shop_table()
    run = project.fit(data, base_models=[make_entry(name, INTERACTION_PARAMS[name], value)], strategies=[])
    small, large = (predict_over_grid(run, data.assign(size=size), "price", [2, 5, 8]) for size in (2, 8))
    np.testing.assert_allclose(np.diff(small), np.diff(large), atol=1e-4)
    assert np.abs(np.diff(small)).min() > 0.1


def test_on_number_columns_the_fit_equals_the_librarys(project):
    data = make_shop_table()[["price", "size", "y"]]
    models = [
        make_entry("lightgbm", "monotone_constraints", "-1,1"),
        make_entry("lightgbm", "mc", [-1, 1], name="same"),
    ]
    run = project.fit(data, {"test_size": 0}, base_models=models, refit=True)
    reference = LGBMRegressor(n_estimators=25, monotone_constraints=[-1, 1], verbose=-1).fit(data.iloc[:, :2], data.y)
    for name in ("lightgbm", "same"):
        np.testing.assert_allclose(run.predict(data, name), reference.predict(data.iloc[:, :2]))


def test_a_constraint_follows_its_column_through_selection(project):
    data = make_shop_table()
    entry = make_entry("lightgbm", "mc", {"price": 1}, preprocess={"select": 3, "scaler": "robust"})
    run = project.fit(data, base_models=[entry], strategies=[])
    assert np.diff(predict_over_grid(run, data, "price", np.linspace(1, 9, 30))).min() >= 0


def test_a_meta_models_positions_are_its_members_and_its_names_the_columns(project):
    data = make_shop_table()
    stacks = [
        {"strategy": "cv_stacking", "meta_model": make_entry("lightgbm", "mc", [1, 1])},
        {"strategy": "blending", "passthrough": True, "meta_model": make_entry("lightgbm", "mc", {"price": -1})},
    ]
    run = project.fit(data, base_models=["ridge", "decision_tree"], strategies=stacks)
    assert min(get_results(run)[name]["test"]["r2"] for name in ("cv_stacking", "blending")) > 0.7


@pytest.mark.parametrize(
    ("entry", "expected_words"),
    [
        (make_entry("lightgbm", "mc", [1, -1]), "day, zip, price, size, colour"),
        (make_entry("lightgbm", "mc", {"prise": 1}), "Did you mean 'price'"),
        (make_entry("lightgbm", "mc", {"price": 2}), "1, -1 or 0"),
        (make_entry("xgboost", "monotone_constraints", {"zip": 1}), "has no direction"),
        (make_entry("lightgbm", "mc", [1, -1], preprocess={"columns": ["size", "price"]}), "give names"),
        (make_entry("lightgbm", "interaction_constraints", [[0], [1]], preprocess={"drop": ["day"]}), "give names"),
        (
            make_entry("lightgbm", "mc", {"price": 1}, preprocess={"steps": ["sklearn.decomposition.PCA"]}),
            "replaces them with new ones",
        ),
        (
            {"model": "bagging", "params": {"estimator": make_entry("lightgbm", "mc", [0, 0, 1, 0, 0])}},
            "encoded columns",
        ),
    ],
)
def test_untranslatable_constraints_are_rejected(project, entry, expected_words):
    assert project.try_fit(make_shop_table(60), base_models=[entry]).assert_failed(expected_words)


def test_positions_count_a_constant_column_that_was_left_out(project):
    data = make_shop_table()[["price", "size", "y"]]
    data.insert(0, "same", 1)
    run = project.fit(data, base_models=[make_entry("lightgbm", "mc", [0, 1, 0])], strategies=[])
    assert np.diff(predict_over_grid(run, data, "price", np.linspace(1, 9, 30))).min() >= 0
    assert project.try_fit(data, base_models=[make_entry("lightgbm", "interaction_constraints", [[1]])]).assert_failed(
        "give names"
    )
