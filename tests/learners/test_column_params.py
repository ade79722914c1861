"""A scikit-learn parameter that refers to columns applies to the user's columns, or is refused before any fit."""

import numpy as np
import pandas as pd
import pytest
from support import get_results

NUMBERS = {"numbers": ["store", "shelf"]}
FOREST = {"model": "random_forest", "params": {"categorical_features": [0]}}


def make_store_table(row_count=400):
    """The target depends on the parity of `store` and of `color`, which one ordered split cannot separate."""
    random = np.random.default_rng(0)
    color, store = random.integers(8, size=row_count), random.integers(12, size=row_count)
    frame = pd.DataFrame({"color": np.array(list("abcdefgh"))[color], "store": store})
    frame["shelf"], frame["price"] = random.integers(12, size=row_count), random.normal(size=row_count).round(3)
    return frame.assign(y=10 * (store % 2) + 6 * (color % 2) + random.normal(0, 0.5, row_count))


@pytest.mark.parametrize("columns", [[0, 1], ["color", "store"], [True, True, False, False]])
@pytest.mark.parametrize("name", ["random_forest", "decision_tree"])
def test_categorical_features_are_the_users_columns(project, name, columns):
    params = {"max_depth": 2, "categorical_features": columns} | ({"n_estimators": 5} if "forest" in name else {})
    run = project.fit(make_store_table(), NUMBERS, base_models=[{"model": name, "params": params}])
    assert get_results(run)[name]["cv"]["rmse"] < 0.6


def test_a_nested_estimator_gets_positions_that_encoding_preserves(project):
    inner = {"model": "decision_tree", "params": {"max_depth": 1, "categorical_features": [0]}}
    model = {"model": "bagging", "params": {"estimator": inner}, "preprocess": {"columns": ["store", "shelf"]}}
    run = project.fit(make_store_table(), NUMBERS, base_models=[model])
    assert get_results(run)["bagging"]["cv"]["rmse"] < 3.2  # only the effect of `color` remains


def wrap_in_bagging(inner, columns=None, **params):
    preprocess = {"preprocess": {"columns": columns}} if columns else {}
    return {"model": "bagging", "params": {"estimator": inner} | params} | preprocess


def make_entry(model, preprocess="auto", **params):
    return {"model": model, "params": params, "preprocess": preprocess}


DISCRETIZER = {"transformer": "sklearn.preprocessing.KBinsDiscretizer", "params": {"n_bins": [2, 3, 4, 5]}}


@pytest.mark.parametrize(
    ("entry", "expected_words"),
    [
        (wrap_in_bagging(FOREST), ["categorical_features", "encoded columns"]),
        (wrap_in_bagging(FOREST, ["shelf", "store"]), ["categorical_features", "file's order"]),
        (wrap_in_bagging(FOREST, ["store", "shelf"], max_features=0.5), ["categorical_features", "random subset"]),
        (
            wrap_in_bagging({"model": "random_forest", "params": {"categorical_features": ["store"]}}, ["store"]),
            ["categorical_features", "no column names"],
        ),
        (make_entry("knn", metric_params={"w": [1, 2, 3, 4]}), ["metric_params"]),
        (make_entry("ridge", {"steps": [DISCRETIZER]}), ["n_bins", "KBinsDiscretizer"]),
        (make_entry("random_forest", categorical_features=["price"]), ["categorical_features", "'price'"]),
        (
            make_entry("random_forest", categorical_features=["store"], criterion="absolute_error"),
            ["categorical_features", "absolute_error"],
        ),
        (make_entry("lightgbm", categorical_feature=["price"]), ["categorical_feature", "truncate"]),
        (make_entry("lightgbm", {"scaler": "robust"}, categorical_feature=["store"]), ["preprocess.scaler"]),
        (make_entry("catboost", per_float_feature_quantization=["1:border_count=4"]), ["per_float_feature"]),
    ],
)
def test_column_params_that_cannot_apply_are_refused_by_check(project, entry, expected_words):
    assert project.run_cli(
        "check", project.write_config(make_store_table(), NUMBERS, base_models=[entry])
    ).assert_failed(*expected_words)


def test_a_column_transformer_with_positions_needs_a_frame(project):
    project.write(
        "positional.py",
        "from sklearn.compose import make_column_transformer\n"
        "from sklearn.linear_model import Ridge\n"
        "from sklearn.pipeline import make_pipeline\n"
        "from sklearn.preprocessing import OneHotEncoder\n"
        "model = make_pipeline(make_column_transformer((OneHotEncoder(), [0, 1])), Ridge(0.01))\n",
    )
    output = project.try_fit(make_store_table(), NUMBERS, base_models=["positional.model"])
    assert output.assert_failed("transformers", "preprocess: frame")
    run = project.fit(None, NUMBERS, base_models=[{"model": "positional.model", "preprocess": "frame"}])
    assert get_results(run)["model"]["cv"]["rmse"] < 0.6
