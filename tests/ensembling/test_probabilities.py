"""Every output that is named `proba` is a probability, and the scale of the row weights changes nothing."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.ensemble import AdaBoostClassifier
from support import FOREST, LIGHTGBM, TASKS, XGBOOST, get_linear_model, get_results, make_table

import stackrun
from stackrun.config.registry import STRATEGIES

CALIBRATED_MODELS = ["logistic_regression", {"model": "random_forest_smooth", "params": {"n_estimators": 20}}]


def make_rare_class_frame(seed, class_count, row_count):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 3)).round(4)
    logits = np.c_[np.zeros(row_count), features[:, :2] * 1.3 + features[:, 2:] / 2 - [3.7, 2.5]][:, :class_count]
    labels = (rng.random((row_count, 1)) > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)
    return pd.DataFrame(features, columns=list("abc")).assign(y=labels)


@pytest.mark.parametrize(
    ("seed", "task", "metric"),
    [(0, "binary", "roc_auc"), (1, "binary", "f1"), (2, "binary", "accuracy"), (3, "multiclass", "balanced_accuracy")],
)
def test_every_result_has_a_mean_probability_near_the_base_rate(project, seed, task, metric):
    frame = make_rare_class_frame(seed, 2 if task == "binary" else 3, 6000)
    training, new_rows = frame[:2000], frame[2000:]
    strategies = [name for name, entry in STRATEGIES.items() if task in entry.tasks]
    strategies.append({"strategy": "cv_stacking", "name": "on_labels", "stack_on": "labels"})
    run = project.fit(training, {"test_size": 0}, base_models=CALIBRATED_MODELS, strategies=strategies, metric=metric)
    base_rates = np.bincount(training.y) / len(training)
    for name in get_results(run):
        probabilities = run.predict_proba(new_rows, name)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
        np.testing.assert_allclose(probabilities.mean(axis=0), base_rates, rtol=0.3, err_msg=name)


def test_calibration_keeps_the_ranking_of_ranks_and_the_labels_of_votes(project):
    frame = make_table(rows=1500).assign(y=lambda rows: (rows.y == "b").astype(int))
    models = [*CALIBRATED_MODELS, "naive_bayes"]
    run = project.fit(frame[:1000], base_models=models, strategies=["rank_averaging", "hard_voting"], refit=True)
    new_rows, names = frame[1000:], ["logistic_regression", "random_forest_smooth", "naive_bayes"]
    mean_ranks = sum(pd.Series(run.predict_proba(new_rows, name)[:, 1]).rank() for name in names)
    assert spearmanr(mean_ranks, run.predict_proba(new_rows, "rank_averaging")[:, 1]).statistic > 0.99
    majority = sum(run.predict(new_rows, name) for name in names) >= 2
    assert majority.any()
    np.testing.assert_array_equal(run.predict(new_rows, "hard_voting"), majority)


def test_adaboost_gives_probabilities_and_its_own_labels(project):
    frame = make_rare_class_frame(6, 2, 600)
    features = frame.drop(columns="y")
    run = project.fit(frame, {"test_size": 0}, base_models=["adaboost"], preprocess="none", refit=True)
    expected = AdaBoostClassifier(random_state=0).fit(features, frame.y)
    assert expected.predict_proba(features)[:, 1].mean() > 3 * frame.y.mean()
    assert run.predict_proba(features)[:, 1].mean() == pytest.approx(frame.y.mean(), rel=0.3)
    np.testing.assert_array_equal(run.predict(features), expected.predict(features))


def test_the_baseline_decides_for_the_rare_class_and_gives_its_share(project):
    frame = make_rare_class_frame(5, 2, 400)
    run = project.fit(frame, {"test_size": 0}, metric="f1")
    assert set(run.predict(frame, "best_constant")) == {1}
    np.testing.assert_allclose(run.predict_proba(frame, "best_constant")[:, 1], frame.y.mean())


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_the_scale_of_the_weights_changes_nothing(project, task):
    rng = np.random.default_rng(TASKS.index(task))
    frame, weights = make_table(task, 300, mixed=True), rng.lognormal(size=300) * (rng.random(300) > 0.1)
    models = [
        get_linear_model(task),
        "svm",
        "decision_tree",
        FOREST,
        XGBOOST,
        LIGHTGBM | {"preprocess": {"derive": "all"}},
    ]
    config = {"dataset": {"target": "y", "weight": "w"}, "folds": 3, "base_models": models}
    config |= {} if task == "regression" else {"metric": "f1"}
    expected, *scaled_runs = (
        stackrun.fit(config, frame.assign(w=weights * scale), jobs=1, cache=False) for scale in (1, 3e-9, 7e8)
    )
    for run in scaled_runs:
        assert (run.best, run.recommended) == (expected.best, expected.recommended)
        for name, row in get_results(expected).items():
            assert get_results(run)[name]["cv"] == pytest.approx(row["cv"], rel=1e-6), name
            assert get_results(run)[name]["test"] == pytest.approx(row["test"], rel=1e-6), name
        pd.testing.assert_frame_equal(
            pd.DataFrame(run.predict_interval(frame, 0.8)), pd.DataFrame(expected.predict_interval(frame, 0.8))
        )


def test_an_estimator_ignores_the_scale_of_sample_weight():
    frame = make_table("regression")
    features, weights = frame.drop(columns="y").to_numpy(), np.linspace(1, 3, len(frame))
    first, second = (
        stackrun.StackRegressor(["ridge"], n_jobs=1).fit(features, frame.y, weights * scale) for scale in (1, 1e-4)
    )
    np.testing.assert_allclose(first.predict(features), second.predict(features))
