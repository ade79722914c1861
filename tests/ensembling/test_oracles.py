"""Results against scikit-learn's own, and against worked examples."""

import numpy as np
import pytest
from sklearn import ensemble, linear_model, metrics
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import FOREST, ROOT, TASKS, get_linear_model, get_results, make_table, read_stored_values

import stackrun
from stackrun.core.predictions import Predictions, softmax
from stackrun.core.task import Targets
from stackrun.metrics.selection import list_suitable_metrics
from stackrun.model.ensemble import Pool


def make_members(task):
    if task == "regression":
        forest, knn, linear = ensemble.RandomForestRegressor, KNeighborsRegressor, linear_model.Ridge
    else:
        forest, knn, linear = ensemble.RandomForestClassifier, KNeighborsClassifier, linear_model.LogisticRegression
    return [("rf", forest(8, random_state=0)), ("knn", knn()), ("line", linear())]


def make_splitter(task):
    return (KFold if task == "regression" else StratifiedKFold)(3, shuffle=True, random_state=0)


def get_method_name(task):
    return "predict" if task == "regression" else "predict_proba"


def fit_three_models(project, task, **keys):
    data, new = make_table(task), make_table(task, 60, seed=1).drop(columns="y")
    models = [FOREST, "knn", {"model": get_linear_model(task), "name": "line"}]
    run = project.fit(data, {"test_size": 0}, base_models=models, preprocess="none", **keys)
    return run, data.drop(columns="y"), data.y.to_numpy(), new


@pytest.mark.parametrize("task", TASKS)
def test_stacks_and_votes_equal_scikit_learns(project, task):
    weights, is_regression = [1, 2, 0.5], task == "regression"
    stacking = ensemble.StackingRegressor if is_regression else ensemble.StackingClassifier
    soft = (
        ensemble.VotingRegressor if is_regression else lambda *a, **k: ensemble.VotingClassifier(*a, voting="soft", **k)
    )
    strategies = [
        "cv_stacking",
        {"strategy": "cv_stacking", "name": "through", "passthrough": True},
        {"strategy": "soft_voting", "weights": weights},
        "naive_stacking",
    ] + ([] if is_regression else ["hard_voting"])
    run, X, y, new = fit_three_models(
        project, task, refit=True, meta_model=get_linear_model(task), strategies=strategies
    )
    meta, fitted = make_members(task)[2][1], [(name, model.fit(X, y)) for name, model in make_members(task)]
    oracles = {
        "cv_stacking": stacking(make_members(task), meta, cv=make_splitter(task)),
        "through": stacking(make_members(task), meta, cv=make_splitter(task), passthrough=True),
        "soft_voting": soft(make_members(task), weights=weights),
        "naive_stacking": stacking(fitted, meta, cv="prefit"),
    }
    for name, oracle in oracles.items():
        actual = getattr(run, get_method_name(task))(new, name)
        np.testing.assert_allclose(
            actual, getattr(oracle.fit(X, y), get_method_name(task))(new), atol=1e-8, err_msg=name
        )
    if not is_regression:
        hard = ensemble.VotingClassifier(make_members(task)).fit(X, y)
        assert list(run.predict(new, "hard_voting")) == list(hard.predict(new))


@pytest.mark.parametrize("task", TASKS)
def test_cross_validated_predictions_equal_scikit_learns(project, task):
    run, X, y, new = fit_three_models(
        project, task, meta_model=get_linear_model(task), strategies=["cv_stacking", "naive_stacking"]
    )
    splits = list(make_splitter(task).split(X, y))
    columns = []
    for name, model in make_members(task):
        expected = cross_val_predict(model, X, y, cv=splits, method=get_method_name(task))
        np.testing.assert_allclose(read_stored_values(run, name), expected, atol=1e-8)
        columns.append(expected[:, 1] if task == "binary" else expected)
        averaged = np.mean(
            [getattr(clone(model).fit(X.iloc[train], y[train]), get_method_name(task))(new) for train, _ in splits],
            axis=0,
        )
        np.testing.assert_allclose(getattr(run, get_method_name(task))(new, name), averaged, atol=1e-8)
    meta = make_members(task)[2][1]
    cross_validated = cross_val_predict(meta, np.column_stack(columns), y, cv=splits, method=get_method_name(task))
    np.testing.assert_allclose(read_stored_values(run, "cv_stacking"), cross_validated, atol=1e-8)
    stacking = ensemble.StackingRegressor if task == "regression" else ensemble.StackingClassifier
    train, valid = splits[0]
    fitted = [(name, model.fit(X.iloc[train], y[train])) for name, model in make_members(task)]
    naive = stacking(fitted, meta, cv="prefit").fit(X.iloc[train], y[train])
    expected = getattr(naive, get_method_name(task))(X.iloc[valid])
    np.testing.assert_allclose(read_stored_values(run, "naive_stacking")[valid], expected, atol=1e-8)


def test_nested_evaluation_equals_cross_validating_scikit_learns_stack(project):
    task = "binary"
    run, X, y, _ = fit_three_models(
        project, task, refit=True, meta_model=get_linear_model(task), strategies=["cv_stacking"], evaluation="nested"
    )
    stack = ensemble.StackingClassifier(make_members(task), make_members(task)[2][1], cv=make_splitter(task))
    expected = cross_val_predict(stack, X, y, cv=make_splitter(task), method="predict_proba")
    np.testing.assert_allclose(read_stored_values(run, "cv_stacking"), expected, atol=1e-8)


def test_preprocessing_is_fitted_inside_each_fold(project):
    data = make_table(mixed=True).drop(columns="colour")
    run = project.fit(data, {"test_size": 0}, base_models=["knn"])
    pipeline = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), KNeighborsClassifier())
    expected = cross_val_predict(
        pipeline, data.drop(columns="y"), data.y, cv=make_splitter("binary"), method="predict_proba"
    )
    np.testing.assert_allclose(read_stored_values(run, "knn"), expected)


@pytest.mark.parametrize(
    ("config", "correct_counts"),
    [
        ("cancer_cv7", {"cv_stacking": 111}),
        ("cancer_naive", {"knn": 105, "rf": 110, "dt": 104, "ada": 111, "textbook_leak": 111}),
    ],
)
def test_the_textbook_counts(project, config, correct_counts):
    run = stackrun.load(project.run_cli("fit", ROOT / "configs" / f"{config}.yaml", "--json").parse_json()["run_dir"])
    assert {name: round(114 * get_results(run)[name]["test"]["accuracy"]) for name in correct_counts} == correct_counts
    assert run.verdict["outcome"] == "tie"


def make_binary_members(first_class_probabilities):
    return [
        Predictions(np.array([[probability, 1 - probability]]), "probabilities")
        for probability in first_class_probabilities
    ]


def test_worked_votes():
    hard, soft = Pool("vote", np.ones(5)), Pool("mean", np.full(5, 0.2))
    assert hard.combine(make_binary_members([0, 1, 1, 0, 0])).labels == [1]
    split = make_binary_members([0.4, 0.9, 0.9, 0.4, 0.4])
    assert soft.combine(split).labels == [0]
    assert soft.combine(split).values[0, 0] == pytest.approx(0.6)
    assert hard.combine(split).labels == [1]
    assert hard.combine(split).values.tolist() == [[0.4, 0.6]]
    assert Pool("vote", np.ones(2)).combine(make_binary_members([0, 1])).labels == [0]


def make_random_case(task, seed, rows=120):
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.2, 3, rows)
    if task == "regression":
        target = rng.gamma(2, size=rows)
        return Targets(target, weights=weights), Predictions(np.abs(target + rng.normal(size=rows))[:, None], "numbers")
    count = 2 if task == "binary" else 4
    target = rng.integers(count, size=rows)
    scores = (rng.normal(size=(rows, count)) + np.eye(count)[target]).round(seed % 3)  # rounding makes ties
    return Targets(target, tuple("abcd"[:count]), seed % 2, weights), Predictions(softmax(scores), "probabilities")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", TASKS)
def test_metrics_equal_scikit_learns(task, seed):
    targets, predictions = make_random_case(task, seed)
    y, values, labels, weighted = (
        targets.values,
        predictions.values,
        predictions.labels,
        {"sample_weight": targets.weights},
    )
    if task == "regression":
        expected = {
            "rmse": metrics.root_mean_squared_error(y, values, **weighted),
            "mae": metrics.mean_absolute_error(y, values, **weighted),
            "r2": metrics.r2_score(y, values, **weighted),
            "rmsle": metrics.root_mean_squared_log_error(y, values, **weighted),
        }
    else:
        f1 = {"pos_label": targets.positive} if task == "binary" else {"average": "macro"}
        expected = {
            "accuracy": metrics.accuracy_score(y, labels, **weighted),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, labels, **weighted),
            "f1": metrics.f1_score(y, labels, **f1, **weighted),
            "mcc": metrics.matthews_corrcoef(y, labels, **weighted),
            "quadratic_kappa": metrics.cohen_kappa_score(y, labels, weights="quadratic", **weighted),
            "log_loss": metrics.log_loss(y, values, **weighted),
        }
        is_positive, score = y == targets.positive, values[:, targets.positive]
        if task == "binary":
            expected["roc_auc"] = metrics.roc_auc_score(is_positive, score, **weighted)
            expected["average_precision"] = metrics.average_precision_score(is_positive, score, **weighted)
        else:
            expected["roc_auc"] = metrics.roc_auc_score(y, values, multi_class="ovr", **weighted)
    assert {metric.name: metric(targets, predictions) for metric in list_suitable_metrics(targets)} == pytest.approx(
        expected
    )


@pytest.mark.parametrize("task", TASKS)
def test_an_influence_is_the_effect_of_a_rows_weight(task):
    targets, predictions = make_random_case(task, 1, rows=40)
    for metric in list_suitable_metrics(targets):
        value, influence = metric.measure(targets, predictions)
        perturbed = [
            Targets(targets.values, targets.classes, targets.positive, targets.weights * (1 + 1e-6 * row))
            for row in np.eye(40)
        ]
        derivatives = [(metric(perturbed_targets, predictions) - value) * 1e6 for perturbed_targets in perturbed]
        np.testing.assert_allclose(influence(), derivatives, atol=1e-6, err_msg=metric.name)
