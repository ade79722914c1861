"""The contract that every registry model meets, and the library-specific behavior that its adapter normalizes."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from support import TASKS, TRAINED_MODELS, get_results, make_table, read_stored_values
from xgboost import XGBClassifier

from stackrun import InputError, StackClassifier, StackRegressor
from stackrun.config.loading import parse_config
from stackrun.config.registry import MODELS
from stackrun.core.task import Feature, Rows, Targets, Task
from stackrun.features.encoding import fit_encoder
from stackrun.learners.adapter import THREAD_PARAMS, Adapter
from stackrun.learners.candidates import make_candidate
from stackrun.learners.construction import list_nested_estimators
from stackrun.learners.fitting import EncodedRows, fit_model
from stackrun.learners.lightgbm.adapter import list_alias_groups
from stackrun.learners.output_checks import check_predictions
from stackrun.learners.registry import get_adapter
from stackrun.model.constant import Constant

CLASSES = {"binary": ("a", "b"), "multiclass": ("a", "b", "c"), "regression": ()}
FEATURES = (
    *(Feature(f"x{i}", "number") for i in range(3)),
    Feature("kind", "category", levels=6),
    Feature("shop", "category", levels=130),
)


@cache
def make_task(kind, seed=0):
    """A number and a category determine the target. It has missing values, an empty column, and 130 shops."""
    random = np.random.default_rng(seed)
    values = np.c_[random.normal(size=(240, 3)), random.integers(6, size=240), random.integers(130, size=240)]
    signal = values[:, 0] + 3 * (values[:, 3] % 2) - 1.5 + 0.3 * random.normal(size=240)
    values[::7, 1] = values[:, 2] = values[::40, 3] = np.nan
    thresholds = {"binary": [0], "multiclass": [-1, 1]}
    return Task(
        Rows.from_numbers(values, FEATURES),
        FEATURES,
        Targets(np.digitize(signal, thresholds[kind]) if kind in thresholds else 50 * signal, CLASSES[kind]),
    )


def build_candidate(entry, task):
    config = parse_config({"dataset": {}, "base_models": [entry]})
    return make_candidate(config.base_models[0], config, task)


def fit_entry(entry, task):
    candidate = build_candidate(entry, task)
    train, validation = slice(0, 180), slice(180, None)
    encoder, matrix = fit_encoder(candidate.recipe, task.rows[train], task.targets[train])
    held_out = EncodedRows(encoder.transform(task.rows[validation]), task.targets[validation])
    return fit_model(candidate, encoder, EncodedRows(matrix, task.targets[train]), held_out).model


def make_small_entry(name, **params):
    path = MODELS[name].classifier or ""
    if "CatBoost" in path:
        params = {"iterations": 30, "depth": 3} | params
    elif "Net" in path:
        params = {"steps": 600, "layers": [32]} | params
    elif "GaussianProcess" in path:
        params = {"steps": 20, "batch_size": 48} | params
    elif any(word in path for word in ("Forest", "Trees", "AdaBoost", ".GradientBoosting")):
        params = {"n_estimators": 12} | params
    elif "LGBM" in path:  # by default it ignores a category's levels of under 100 rows
        params = {"n_estimators": 60, "min_data_per_group": 10} | params
    elif "XGB" in path:
        params = {"n_estimators": 60} | params
    return {"model": name, "params": params}


MODEL_TASK_PAIRS = [
    (name, kind) for kind in TASKS for name in TRAINED_MODELS if MODELS[name].get_class_path(kind == "regression")
]


@pytest.mark.parametrize(("name", "kind"), MODEL_TASK_PAIRS)
@pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.ConvergenceWarning")
def test_predictions_are_valid_reproducible_and_single_threaded(name, kind):
    task, test_task, entry = make_task(kind), make_task(kind, 1), make_small_entry(name)
    model = fit_entry(entry, task)
    predictions = model.predict(test_task.rows)
    check_predictions(predictions)
    assert predictions.values.shape == (240, len(task.targets.classes) or 1)
    np.testing.assert_array_equal(fit_entry(entry, task).predict(test_task.rows).values, predictions.values)
    np.testing.assert_allclose(model.predict(test_task.rows[:1]).values, predictions.values[:1], rtol=1e-4, atol=1e-5)

    # The number alone gives a correlation of about 0.55, so the category must have been used.
    expected = predictions.values @ (np.arange(len(task.targets.classes)) if task.targets.classes else [1])
    assert np.corrcoef(expected, test_task.targets.values)[0, 1] > 0.62
    unseen = Rows.from_numbers(np.array([[np.nan] * 5, [1e6, -1e6, 3, 5, 129]]))
    check_predictions(model.predict(unseen))

    thread_keys = [key for key in THREAD_PARAMS if key in model.estimator.get_params()]
    params = build_candidate(make_small_entry(name, **dict.fromkeys(thread_keys, -1)), task).estimator.get_params()
    assert {params[key] for key in thread_keys} <= {1, None}


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, kind in MODEL_TASK_PAIRS if kind != "multiclass"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_row_weights_apply_or_are_rejected(name, kind):
    """Half of the rows have the opposite target, and a negligible weight."""
    task, test_task = make_task(kind), make_task(kind, 1)
    is_flipped = np.arange(240) % 2 == 0
    values = np.where(is_flipped, bool(task.targets.classes) - task.targets.values, task.targets.values)
    task = Task(task.rows, FEATURES, Targets(values, task.targets.classes, weights=np.where(is_flipped, 1e-3, 2)))
    if "knn" in name:
        with pytest.raises(InputError, match="cannot take the row weights"):
            fit_entry(make_small_entry(name), task)
    else:
        leaf_params = {"min_weight_fraction_leaf": 0.01} if "tree" in name and "light" not in name else {}
        predictions = fit_entry(make_small_entry(name, **leaf_params), task).predict(test_task.rows)
        assert np.corrcoef(predictions.values[:, -1], test_task.targets.values)[0, 1] > 0.5


@pytest.mark.parametrize("name", TRAINED_MODELS)
def test_aliases_resolve_to_one_parameter(name):
    task = make_task("binary" if MODELS[name].classifier else "regression")
    estimator = build_candidate(name, task).estimator
    aliases = get_adapter(estimator).get_aliases(type(estimator))
    assert set(aliases.values()) <= set(aliases)
    for alias, canonical in aliases.items():
        if alias != canonical and canonical in (
            "learning_rate",
            "n_estimators",
            "iterations",
            "reg_lambda",
            "num_leaves",
            "depth",
        ):
            first, second = (build_candidate({"model": name, "params": {key: 7}}, task) for key in (alias, canonical))
            assert first.estimator.get_params() == second.estimator.get_params() != estimator.get_params()
            with pytest.raises(InputError, match="two names for one setting"):
                build_candidate({"model": name, "params": {alias: 7, canonical: 7}}, task)
    with pytest.raises(InputError, match="no parameter 'lerning_rate'"):
        build_candidate({"model": name, "params": {"lerning_rate": 1}}, task)


@pytest.mark.slow
def test_adapters_import_no_onnx_library_until_they_convert():
    script = "import sys, stackrun.learners.convertibility, stackrun.learners.registry; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "stackrun.learners.catboost.adapter" in modules
    assert not {"onnx", "skl2onnx", "catboost", "lightgbm", "xgboost"} & set(modules)


def test_lightgbm_private_alias_list_is_available():
    assert next(group for group in list_alias_groups() if "eta" in group)[0] == "learning_rate"


def test_scikit_learn_private_parameter_validation_is_available():
    with pytest.raises(InputError, match="max_depth"):
        build_candidate({"model": "decision_tree", "params": {"max_depth": -3}}, make_task("binary"))


def test_an_alias_fits_as_the_library_does_and_can_be_tuned(project):
    data = make_table("regression")
    models = [{"model": "lightgbm", "params": {"max_leaves": 3, "l2_regularization": 9}, "tune": {"eta": [0.01, 0.3]}}]
    run = project.fit(data, {"test_size": 0}, base_models=models, refit=True)
    for trial, rate in (("lightgbm_1", 0.01), ("lightgbm_2", 0.3)):
        reference = LGBMRegressor(num_leaves=3, reg_lambda=9, learning_rate=rate, verbose=-1).fit(
            data.iloc[:, :4], data.y
        )
        np.testing.assert_allclose(run.predict(data, trial), reference.predict(data.iloc[:, :4]))


@pytest.mark.parametrize(
    ("name", "key"), [("lightgbm", "num_iterations"), ("lightgbm_quick", "num_round"), ("catboost", "n_estimators")]
)
def test_a_refit_uses_the_round_count_of_the_folds_under_any_alias(project, name, key):
    model = {"model": name, "params": {key: 1500, "eta": 0.3}, "early_stopping": 5}
    run = project.fit(make_table("regression", mixed=True), base_models=[model], refit=True, strategies=[])
    (path,) = (run.folder / "models/fits").iterdir()
    form = np.load(path, allow_pickle=True).estimator
    assert 2 < (form.booster.tree_count_ if name == "catboost" else len(form.trees.split_counts)) < 100


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lightgbm_quick", {"boosting_type": "dart"}),
        ("lightgbm_quick", {"boosting": "goss"}),
        ("lightgbm_deep", {"data_sample_strategy": "goss"}),
        ("lightgbm_quick", {"boosting": "rf"}),
        ("xgboost_slow", {"booster": "dart", "rate_drop": 0.1, "eta": 0.4}),
        ("xgboost_slow", {"booster": "gblinear", "eta": 0.3}),
        ("xgboost", {"booster": "gblinear"}),
        ("xgboost_slow", {"tree_method": "exact", "eta": 0.2}),
        ("xgboost_slow", {"eval_metric": "mape", "eta": 0.2}),
        ("lightgbm_quick", {"metric": "mape"}),
    ],
)
def test_other_boosting_modes_learn(name, params):
    task, test_task = make_task("regression"), make_task("regression", 1)
    model = fit_entry({"model": name, "params": params}, Task(task.rows, FEATURES, Targets(task.targets.values + 900)))
    errors = model.predict(test_task.rows).values[:, 0] - 900 - test_task.targets.values
    assert np.mean(errors**2) ** 0.5 < 0.65 * test_task.targets.values.std()


@pytest.mark.parametrize(
    ("name", "params"), [("xgboost", {"eval_metric": "auc"}), ("catboost", {"eval_metric": "AUC"})]
)
def test_early_stopping_maximizes_a_score_metric(name, params):
    model = fit_entry(
        {"model": name, "params": params | {"max_depth": 1, "eta": 0.3}, "early_stopping": 10}, make_task("binary")
    )
    assert np.mean(model.predict(make_task("binary", 1).rows).labels == make_task("binary", 1).targets.values) > 0.88
    assert np.max(list(model.predict_options.values())) > 1


@pytest.mark.parametrize("name", ["lightgbm", "xgboost", "catboost"])
@pytest.mark.parametrize("positive", ["churn", "stay"])
def test_scale_pos_weight_goes_to_the_positive_class(project, name, positive):
    data = make_table().assign(y=lambda frame: frame.y.map({"a": "churn", "b": "stay"}))
    models = [make_small_entry(name, n_estimators=5) if name != "catboost" else make_small_entry(name)]
    models.append({"model": name, "name": "weighted", "params": models[0]["params"] | {"scale_pos_weight": 10}})
    run = project.fit(data, {"positive": positive}, base_models=models, strategies=[])
    plain, weighted = (
        read_stored_values(run, result)[:, run.classes.index(positive)].mean() for result in (name, "weighted")
    )
    assert weighted > plain + 0.1
    assert get_results(run)["weighted"]["cv"]["roc_auc"] > 0.75


@pytest.mark.parametrize(
    ("name", "params", "kind"),
    [
        ("lightgbm", {"objective": "multiclassova"}, "multiclass"),
        ("catboost", {"loss_function": "MultiClassOneVsAll"}, "multiclass"),
        ("xgboost", {"objective": "binary:logitraw"}, "binary"),
        ("xgboost", {"objective": "multi:softmax"}, "multiclass"),
        ("svm", {"decision_function_shape": "ovo"}, "multiclass"),
    ],
)
def test_other_outputs_become_probabilities(name, params, kind):
    predictions = fit_entry(make_small_entry(name, **params), make_task(kind)).predict(make_task(kind, 1).rows)
    check_predictions(predictions)
    assert np.mean(predictions.values.argmax(axis=1) == make_task(kind, 1).targets.values) > 0.7


INVALID_CLASSES = """
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression

class Numbers(BaseEstimator):
    def fit(self, X, y):
        self.line_ = LinearRegression().fit(X, y)
        return self
    def predict(self, X):
        return self.line_.predict(X)

class Logits(LogisticRegression):
    def predict_proba(self, X):
        return np.log(super().predict_proba(X))
"""


@pytest.mark.slow
def test_outputs_that_cannot_become_probabilities_are_rejected(project):
    for model in ("catboost.CatBoostRegressor", "xgboost.XGBRegressor", "sklearn.linear_model.Ridge"):
        assert project.try_fit(base_models=[model]).assert_failed("cannot be used for")
    for name, objective in (("lightgbm", "l2"), ("xgboost", "reg:squarederror")):
        assert project.try_fit(base_models=[make_small_entry(name, objective=objective)]).assert_failed(
            "no class probabilities"
        )
    project.write("invalid_classes.py", INVALID_CLASSES)
    output = project.try_fit(base_models=["invalid_classes.Numbers", "invalid_classes.Logits"])
    assert output.assert_failed("Is it a regressor?", "not 0 to 1", status=1)


def test_a_multiclass_svm_is_as_good_as_platt_scaling(project):
    train, test = make_table("multiclass", 600), make_table("multiclass", 1500, seed=1)
    run = project.fit(train, {"test_size": 0}, base_models=["svm"], strategies=[], refit=True)
    reference = make_pipeline(StandardScaler(), CalibratedClassifierCV(SVC(), ensemble=False)).fit(
        train.iloc[:, :4], train.y
    )
    assert log_loss(test.y, run.predict_proba(test)) < log_loss(test.y, reference.predict_proba(test.iloc[:, :4]))


@pytest.mark.parametrize("weights", [[1, 5], {"b": 5}])
def test_catboost_gets_its_categories_and_class_weights(project, weights):
    data = make_table(mixed=True).assign(colour=lambda frame: frame.colour.fillna("grey"), zip=np.arange(200) % 7)
    params = {"iterations": 20, "cat_features": ["colour", "zip"], "class_weights": weights}
    run = project.fit(data, {"test_size": 0}, base_models=[{"model": "catboost", "params": params}], refit=True)
    features = data.drop(columns="y")
    reference = CatBoostClassifier(
        **params | {"class_weights": [1, 5]}, random_seed=0, verbose=False, thread_count=1, allow_writing_files=False
    )
    np.testing.assert_allclose(
        run.predict_proba(data, "catboost"), reference.fit(features, data.y).predict_proba(features)
    )
    assert {path.name for path in project.directory.iterdir()} == {"runs", "train.csv", "config.yaml"}


@pytest.mark.parametrize("dataset", [{"group": "g"}, {"time": "g"}])
@pytest.mark.parametrize(
    "model",
    [
        {"model": "mlp", "params": {"early_stopping": True}},
        {"model": "gradient_boosting", "params": {"n_iter_no_change": 3}},
        {"model": "sklearn.linear_model.SGDClassifier", "params": {"early_stopping": True}},
        {
            "model": "bagging",
            "params": {"estimator": {"model": "hist_gradient_boosting", "params": {"early_stopping": True}}},
        },
    ],
)
def test_stopping_on_random_rows_is_refused_with_groups_or_time(project, model, dataset):
    data = make_table().assign(g=np.arange(200) // 4)
    assert project.prepare(data, base_models=[model]).plan.candidates
    assert project.try_fit(data, dataset, base_models=[model]).assert_failed("holds out random rows")


def test_one_thread_and_a_seed_reach_nested_estimators_but_not_the_callers_objects():
    inner = [LGBMClassifier(), XGBClassifier(n_jobs=8), RandomForestClassifier(n_jobs=-1), CatBoostClassifier()]
    for estimator in inner:
        steps = make_pipeline(StandardScaler(), BaggingClassifier(estimator, n_jobs=4)).steps
        before = estimator.get_params()
        candidate = build_candidate(
            {"model": "sklearn.pipeline.Pipeline", "params": {"steps": steps}}, make_task("binary")
        )
        _, bagging, model = (
            component.get_params(deep=False) for component in list_nested_estimators(candidate.estimator)
        )
        assert bagging["n_jobs"] is None
        assert model.get("n_jobs", model.get("thread_count")) == (None if "bootstrap" in model else 1)
        assert model.get("random_state", model.get("random_seed")) == 0
        assert estimator.get_params() == before


def test_an_object_with_an_alias_keeps_it():
    data = make_table("regression")
    X, estimator = data.drop(columns="y").to_numpy(), LGBMRegressor(n_estimators=5, eta=0.5, verbose=-1)
    stack = StackRegressor([estimator], refit=True, strategies=[]).fit(X, data.y)
    reference = LGBMRegressor(n_estimators=5, learning_rate=0.5, verbose=-1).fit(X, data.y)
    np.testing.assert_allclose(stack.predict(X), reference.predict(X))
    assert (
        StackClassifier([CatBoostClassifier(5, class_weights=[1, 2])], strategies=[])
        .fit(X, data.y > 0)
        .score(X, data.y > 0)
        > 0.7
    )


@pytest.mark.parametrize(("shift", "scale"), [(1.7e9, 1), (0, 1e-12), (0, 1e200), (-3e-200, 1e-206)])
@pytest.mark.parametrize(
    "name", [name for name, kind in MODEL_TASK_PAIRS if kind == "regression" and not MODELS[name].about]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_the_error_does_not_depend_on_the_target_scale(name, shift, scale):
    task, test_task = make_task("regression"), make_task("regression", 1)
    errors = []
    for offset, factor in ((0, 1), (shift, scale)):
        model = fit_entry(
            make_small_entry(name), Task(task.rows, FEATURES, Targets(task.targets.values * factor + offset))
        )
        errors.append(
            np.mean(((model.predict(test_task.rows).values[:, 0] - offset) / factor - test_task.targets.values) ** 2)
            ** 0.5
        )
    if name in ("lasso", "elastic_net") and scale != 1:  # alpha is in the target's units
        assert errors[1] < 1.05 * test_task.targets.values.std()
    else:
        assert errors[1] == pytest.approx(errors[0], rel=0.3 if name == "adaboost" else 0.1)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("catboost", {"loss_function": "RMSEWithUncertainty"}),
        ("catboost", {"objective": "LogLinQuantile:alpha=0.5"}),
        ("xgboost", {"objective": "survival:cox"}),
        ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}),
    ],
)
def test_a_regressor_that_would_not_predict_the_target_is_refused(model, params):
    with pytest.raises(InputError, match=r"of the target|one number for each row"):
        build_candidate({"model": model, "params": params}, make_task("regression"))


def test_an_svm_takes_a_class_whose_rows_have_no_weight(project):
    data = make_table("multiclass").assign(w=lambda frame: (frame.y != "a") * 1.0)
    run = project.fit(data, {"weight": "w"}, base_models=["svm"], folds=2)
    assert read_stored_values(run, "svm")[:, 0].max() < 0.05 and get_results(run)["svm"]["cv"]["accuracy"] > 0.7


def test_an_adapter_can_replace_its_fitted_estimator_with_a_form(project, monkeypatch):
    """Only tabicl does, and its own tests need torch."""
    monkeypatch.setattr(Adapter, "finalize_estimator", lambda self, estimator: Constant(np.array([0.25, 0.75])))
    run = project.fit(base_models=["logistic_regression"])
    np.testing.assert_allclose(run.predict_proba(make_table(rows=2), "logistic_regression"), [[0.25, 0.75]] * 2)
