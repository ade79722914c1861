import sys

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from support import FOREST, LIGHTGBM, TASKS, TRAINED_MODELS, XGBOOST, get_results, make_table, read_stored_values
from test_adapters import fit_entry, make_task

from stackrun.config.registry import MODELS
from stackrun.execution.jobs import load_model
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.net.estimators import NetRegressor


def load_stored_models(run):
    return [load_model(path) for path in (run.folder / "models" / "fits").iterdir()]


def make_small_entry(name):
    class_path = MODELS[name].classifier or ""
    if "CatBoost" in class_path:
        return {"model": name, "params": {"iterations": 30}}
    if "Net" in class_path:
        return {"model": name, "params": {"steps": 800}}
    if "GaussianProcess" in class_path:
        return {"model": name, "params": {"steps": 20, "batch_size": 48}}
    has_trees = any(word in class_path for word in ("Forest", "Trees", "AdaBoost", ".GradientBoosting"))
    return {"model": name, "params": {"n_estimators": 12}} if has_trees else name


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_every_registry_model_learns_from_mixed_columns_with_no_warning(project, task):
    names = [name for name, entry in TRAINED_MODELS.items() if entry.get_class_path(task == "regression")]
    data = make_table(task, 240, mixed=True).rename(
        columns={"x0": "a,b", "x1": "a[0]", "x2": "a b", "x3": "a_b", "colour": "색"}
    )
    if task == "regression":
        data["y"] *= 100
    else:
        data["y"] = data.y.map({"a": 1, "b": 2, "c": 5})
    run = project.fit(data, base_models=[make_small_entry(name) for name in names], strategies=["soft_voting"], folds=2)
    metric, results = "r2" if task == "regression" else "roc_auc", get_results(run)
    assert {name for name in names if results[name]["cv"][metric] < (0.1 if task == "regression" else 0.6)} == set()
    assert [text for text in run.report["warnings"] if not text.startswith(("mlp: it reached", "The target"))] == []
    if task != "regression":
        assert set(run.predict(data, "xgboost")) == set(data.y)


@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.slow
def test_every_registry_model_can_be_the_meta_model(project, task):
    names = [
        name
        for name, entry in TRAINED_MODELS.items()
        if entry.get_class_path(task == "regression") and name != "net_wide"
    ]
    strategies = [
        {"strategy": "cv_stacking", "name": f"by {name}", "meta_model": make_small_entry(name)} for name in names
    ]
    run = project.fit(
        make_table(task, 240).assign(**{"y": lambda d: d.y * 100} if task == "regression" else {}),
        base_models=["ridge", "knn"],
        strategies=strategies,
        folds=2,
    )
    metric, min_score = ("r2", -0.3) if task == "regression" else ("roc_auc", 0.58)
    assert {name for name in names if get_results(run)[f"by {name}"]["cv"][metric] < min_score} == set()


def test_a_class_of_one_row_keeps_its_column(project):
    data = make_table()
    data.loc[7, "y"] = "aa"  # sorts between the others
    output = project.try_fit(data, base_models=[XGBOOST, LIGHTGBM, "svm", "ridge", "knn"], meta_model=XGBOOST)
    assert output.err.count("'aa' (1 row)") == 1
    assert all(row["cv"]["accuracy"] > 0.65 for row in output.parse_json()["results"] if row["kind"] != "baseline")
    predicted = project.run_cli("predict", "latest", "train.csv", "--proba", "--use", "xgboost").parse_csv()
    assert list(predicted.columns) == ["y", "proba_a", "proba_aa", "proba_b"]
    assert predicted.proba_aa.astype(float).mean() < 0.05


def test_class_weight_goes_to_the_label(project):
    data = make_table().assign(y=lambda frame: frame.y.map({"a": 1, "b": 2}))
    model = FOREST | {"params": {"n_estimators": 8, "class_weight": {1: 50}, "max_depth": 2}}
    run = project.fit(data, {"test_size": 0}, base_models=[model], refit=True)
    features = data.drop(columns="y")
    reference = RandomForestClassifier(8, class_weight={1: 50, 2: 1}, max_depth=2, random_state=0).fit(features, data.y)
    np.testing.assert_allclose(run.predict_proba(data, "rf"), reference.predict_proba(features))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_decision_scores_are_calibrated(project, task):
    run = project.fit(
        make_table(task, 900), base_models=["ridge", "svm", "logistic_regression"], strategies=["soft_voting"]
    )
    losses = {name: row["cv"]["log_loss"] for name, row in get_results(run).items()}
    assert max(losses[name] for name in ("ridge", "svm", "soft_voting")) < 1.12 * losses["logistic_regression"]


def test_calibration_corrects_overconfidence(project):
    models = ["decision_tree", {"model": "decision_tree", "name": "calibrated", "calibrate": True}]
    run = project.fit(base_models=models)
    assert (
        get_results(run)["calibrated"]["cv"]["log_loss"] < 0.7 < 3 < get_results(run)["decision_tree"]["cv"]["log_loss"]
    )
    assert run.report["fits"]["computed"] == 3


def test_lightgbm_applies_subsample(project):
    halved = {"model": "lightgbm", "name": "halved", "params": LIGHTGBM["params"] | {"subsample": 0.5}}
    run = project.fit(base_models=[LIGHTGBM, halved])
    assert not np.allclose(read_stored_values(run, "lightgbm"), read_stored_values(run, "halved"))


def test_boosters_get_native_categories_and_one_thread():
    entries = [entry | {"params": entry["params"] | {"n_jobs": -1}} for entry in (LIGHTGBM, XGBOOST)]
    lightgbm, xgboost = (fit_entry(entry, make_task("binary")).estimator for entry in entries)
    assert xgboost.feature_types[:4] == ["q", "q", "q", "c"]
    assert lightgbm.booster_.params["categorical_column"] == [3]
    assert lightgbm.n_jobs == xgboost.n_jobs == 1


def test_a_missing_library_fails_only_its_models(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert project.try_fit(base_models=[XGBOOST]).status == 0
    assert project.try_fit(base_models=["lightgbm"]).assert_failed("pip install lightgbm", "OpenMP")


def test_a_parameter_can_be_a_model(project):
    inner = {"model": "knn", "params": {"n_neighbors": 3}}
    run = project.fit(base_models=[{"model": "bagging", "params": {"estimator": inner}}], refit=True)
    assert load_stored_models(run)[0].estimator.estimators_[0].n_neighbors == 3


def test_each_model_has_its_own_preprocessing(project):
    steps = [{"transformer": "sklearn.decomposition.PCA", "params": {"n_components": 2}}]
    choices = [{"columns": ["X3"]}, {"drop": ["x0"], "select": 3, "scaler": "minmax"}, {"steps": steps}]
    models = [
        entry | {"name": f"m{i}", "preprocess": choice}
        for i, (entry, choice) in enumerate(zip((FOREST, LIGHTGBM, FOREST), choices, strict=True))
    ]
    run = project.fit(make_table(mixed=True), base_models=models, refit=True)
    widths = [model.estimator.trees.columns.max() + 1 for model in load_stored_models(run)]
    assert sorted(widths) == [2, 2, 3]  # x3 has an indicator
    assert project.try_fit(base_models=[FOREST | {"preprocess": {"columns": ["color"]}}]).assert_failed("'colour'")
    assert project.try_fit(base_models=["knn"], preprocess="none").assert_failed("'x3' has missing values")


def test_models_learn_from_text_dates_and_high_cardinality_categories(project):
    random = np.random.default_rng(0)
    data = make_table(rows=600)[["x3", "y"]]
    words = random.choice([f"w{i}" for i in range(300)], (600, 5))
    data["note"] = [
        f"{' '.join(row)} {'awful' if y == 'a' else 'lovely'}" for row, y in zip(words, data.y, strict=True)
    ]
    data["shop"] = [f"{y}-{random.integers(60)}" for y in data.y]
    data["day"] = (7 * random.integers(2800, 2850, 600) + 5 * (data.y == "a").to_numpy() + 4).astype("datetime64[D]")
    models = [
        {"model": model, "name": f"{model} {column}", "preprocess": {"columns": [column]}}
        for column in ("note", "shop", "day")
        for model in ("lightgbm", "logistic_regression", "decision_tree")
    ]
    run = project.fit(data, base_models=models, strategies=[])
    assert [name for name, row in get_results(run).items() if row["test"]["accuracy"] < 0.85] == ["majority_class"]


def test_encoded_features_past_the_limit_are_refused(project, monkeypatch):
    monkeypatch.setattr("stackrun.limits.ENCODED_BYTES", 1000)
    assert project.try_fit().assert_failed("encoded features", "limit")


@pytest.mark.parametrize("refit", [False, True])
def test_early_stopping_does_not_depend_on_label_values(project, refit):
    models = [
        {"model": "lightgbm", "params": {"n_estimators": 5000}, "early_stopping": 5},
        {"model": "xgboost", "params": {"n_estimators": 5000, "early_stopping_rounds": 5}},
    ]
    data = make_table(rows=300)
    runs = [
        project.fit(data.assign(y=data.y.map({"a": low, "b": low + 1})), base_models=models, refit=refit)
        for low in (0, 1)
    ]
    for name in ("lightgbm", "xgboost"):
        np.testing.assert_array_equal(*(read_stored_values(run, name) for run in runs))
    for model in load_stored_models(runs[0]):
        assert 0 < len(model.estimator.trees.split_counts) < 200


def test_no_label_chooses_the_round_at_which_its_own_row_is_scored(project):
    data = make_table("regression", 200).assign(fold=np.arange(200) % 2)
    models = ["lightgbm_quick", "xgboost_slow", {"model": "net", "params": {"steps": 300}}]
    keys = {"base_models": models, "folds": {"column": "fold"}, "strategies": []}
    before = project.fit(data, {"test_size": 0}, **keys)
    data.loc[data.x0.idxmax(), "y"] = -300  # so that its half selects the first round
    after = project.fit(data, {"test_size": 0}, **keys)
    row, same_fold = data.x0.idxmax(), data.fold == data.fold[data.x0.idxmax()]
    for name in ("lightgbm_quick", "xgboost_slow", "net"):
        assert read_stored_values(after, name)[row] == read_stored_values(before, name)[row]
        assert (read_stored_values(after, name) != read_stored_values(before, name))[same_fold].any()


def test_a_half_that_has_stopped_stays_stopped():
    monitor, losses = EarlyStoppingMonitor(2), [(5, 9), (6, 8), (6, 7), (6, 6), (1, 7), (1, 7)]
    is_stopped = [monitor.should_stop(round_number, pair) for round_number, pair in enumerate(losses, 1)]
    assert (monitor.best_rounds, is_stopped.index(True) + 1) == ([1, 4, 5], 6)


def test_a_log_target_suits_a_skewed_one(project):
    data = make_table("regression").assign(y=lambda frame: np.exp(1.5 * frame.y + 5))
    logged = {"model": "ridge", "name": "logged", "target_transform": "log"}
    results = get_results(project.fit(data, base_models=["ridge", logged], metric="rmsle"))
    assert results["logged"]["cv"]["rmsle"] < 0.6 * results["ridge"]["cv"]["rmsle"]


def test_the_nets_gradients_match_finite_differences():
    random = np.random.default_rng(0)
    inputs, targets = random.normal(size=(30, 3)), random.normal(size=(30, 1))
    net = NetRegressor((5, 4), frequencies=3, steps=5, random_state=0).fit(inputs, targets[:, 0])
    weights = net.weights_.astype(float) + 0.1 * random.normal(size=len(net.weights_))

    def compute_loss(flat_weights):
        return ((net._run_forward(net._split_layers(flat_weights), inputs)[0] - targets) ** 2).sum() / 2

    gradient, (outputs, activations) = np.zeros_like(weights), net._run_forward(net._split_layers(weights), inputs)
    net._run_backward(net._split_layers(weights), net._split_layers(gradient), activations, outputs - targets)
    slopes = [
        (compute_loss(weights + step) - compute_loss(weights - step)) / 2e-6 for step in 1e-6 * np.eye(len(weights))
    ]
    np.testing.assert_allclose(gradient, slopes, atol=1e-5)
