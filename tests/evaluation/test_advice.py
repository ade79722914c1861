"""The recommended result converts to ONNX and is not much worse, and the verdict's text gives the correct reason."""

import numpy as np
import pandas as pd
import pytest
from support import get_results, make_table

from stackrun.report.wording import describe_verdict

RARE_CLASS_MODELS = ["lightgbm_coarse", {"model": "extra_trees", "params": {"n_estimators": 30}}, "logistic_regression"]
USER_CLASS = """
from sklearn.linear_model import Ridge

class UserRidge(Ridge):
    pass

def add_double(frame):
    return frame.assign(double=2 * frame.x0)
"""


def make_rare_class_frame(rng, row_count):
    values = rng.normal(size=(row_count, 4))
    signal = values[:, 0] + 1.5 * values[:, 1] * values[:, 2] + 0.3 * rng.normal(size=row_count)
    return pd.DataFrame(values.round(3), columns=list("abcd")).assign(y=(signal > 3.2).astype(int))


@pytest.mark.parametrize("seed", [2, 49, 50])
@pytest.mark.parametrize("metric", ["cost", "f1"])
def test_recommended_is_not_much_worse_than_best_with_a_rare_class(project, metric, seed):
    rng = np.random.default_rng(seed)
    keys = {"costs": {1: {0: 100}, 0: {1: 1}}} if metric == "cost" else {}
    run = project.fit(make_rare_class_frame(rng, 600), base_models=RARE_CLASS_MODELS, metric=metric, folds=5, **keys)
    new_rows = make_rare_class_frame(rng, 5000)

    def compute_error(name):
        predicted, actual = run.predict(new_rows, name), new_rows.y.to_numpy()
        if metric == "cost":
            return np.mean(100 * (actual > predicted) + (predicted > actual))
        return 1 - 2 * (predicted * actual).sum() / (predicted.sum() + actual.sum())

    assert compute_error("recommended") <= 1.2 * compute_error("best")


def test_a_recommended_blend_with_knn_on_integers_ships(project):
    rng = np.random.default_rng(1)
    values = rng.integers(0, 4, (500, 5))
    target = np.sin(values[:, 0] * values[:, 1]) + np.cos(2 * values[:, 2] + values[:, 3]) + rng.normal(0, 0.2, 500)
    frame = pd.DataFrame(values, columns=list("abcde")).assign(y=target.round(3))
    run = project.fit(frame, base_models=["knn", "ridge", "decision_tree"], folds=5)
    assert get_results(run)[run.recommended]["weights"]["knn"] > 0
    assert f"Ship {run.recommended}" in run.verdict["sentence"]
    assert run.ship("model")["result"] == run.recommended


def test_a_result_that_converts_is_preferred_to_an_equal_one_that_does_not(project):
    project.write("user_code.py", USER_CLASS)
    run = project.fit(
        make_table("regression"), base_models=["user_code.UserRidge", "ridge"], strategies=["soft_voting"]
    )
    assert (run.best, run.recommended) == ("UserRidge", "ridge")
    assert run.ship("model")["result"] == "ridge"


@pytest.mark.slow
def test_the_verdict_says_to_serve_what_cannot_be_shipped(project):
    project.write("user_code.py", USER_CLASS)
    run = project.fit(make_table("regression"), base_models=["ridge", "lasso"], features=["user_code.add_double"])
    assert f"Serve {run.recommended}" in run.verdict["sentence"]
    assert "user_code.add_double" in run.verdict["sentence"]
    assert "Ship " not in run.verdict["sentence"]


@pytest.mark.parametrize(("beats_constant", "reason"), [(True, "only a few rows"), (False, "beats a constant")])
def test_a_tie_whose_interval_excludes_zero_gives_its_reason(beats_constant, reason):
    verdict = {"strategy": "nnls", "baseline": "ridge", "outcome": "tie", "difference": 830, "interval": [396, 1137]}
    verdict |= {"beats_constant": beats_constant, "time_ratio": None, "next_step": "check"}
    finding = describe_verdict(
        verdict | {"choice": {"best": "nnls", "recommended": "nnls", "is_steady": False}}, "rmse"
    )[0]
    assert reason in finding
    assert "ties with" not in finding


@pytest.mark.parametrize(("effect", "advice"), [(0.13, "removes only"), (0.3, "get more data")])
def test_the_advice_suits_the_size_of_the_gain(project, effect, advice):
    row_count = 2000 if effect < 0.2 else 200
    frame = make_table("regression", row_count)
    frame["y"] = frame.x0 + effect * frame.x1 + np.random.default_rng(3).normal(size=row_count)
    models = [{"model": "ridge", "name": name, "preprocess": {"columns": [name]}} for name in ("x0", "x1")]
    verdict = project.fit(frame, {"test_size": 0}, base_models=models, strategies=["cv_stacking"], folds=10).verdict
    assert (0 < verdict["relative_gain"] < 0.01) == (effect < 0.2)
    assert advice in verdict["sentence"]
