"""Each parameter of a library either has its documented effect, or is refused by name before any fit."""

import json
import re
from functools import cache

import numpy as np
import pytest
from catboost import CatBoostRegressor
from catboost.core import _process_synonyms
from lightgbm import LGBMRegressor
from random_params import draw_params
from sklearn.ensemble import VotingRegressor
from support import TASKS, get_results, make_table, read_stored_values
from xgboost import XGBRegressor
from xgboost.callback import EarlyStopping, LearningRateScheduler

from stackrun import InputError
from stackrun.config.loading import parse_config
from stackrun.config.registry import MODELS
from stackrun.core.task import Feature, Rows, Targets, Task
from stackrun.features.encoding import fit_encoder
from stackrun.learners.adapter import Sample
from stackrun.learners.candidates import make_candidate
from stackrun.learners.construction import resolve_estimator_class
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.fitting import EncodedRows, fit_model
from stackrun.learners.output_checks import check_predictions
from stackrun.learners.registry import get_adapter

TRAIN, VALID = slice(0, 160), slice(160, None)
CATBOOST_PARAMS = {"iterations": 200, "depth": 2, "learning_rate": 0.4, "border_count": 32}


@cache
def make_task(task_kind="regression", seed=0):
    random = np.random.default_rng(seed)
    values = random.normal(size=(240, 3))
    signal = 2 * values[:, 0] + values[:, 1] + 0.5 * random.normal(size=240)
    thresholds = {"binary": [0], "multiclass": [-1, 1]}.get(task_kind)
    classes = tuple("abc"[: len(thresholds) + 1]) if thresholds else ()
    targets = Targets(np.digitize(signal, thresholds) if thresholds else signal + 10, classes)
    return Task(Rows.from_numbers(values), tuple(Feature(f"x{i}", "number") for i in range(3)), targets)


def build_candidate(model, params, task_kind="regression", **keys):
    entry = {"model": model, "params": params, "preprocess": "none"} | keys
    config = parse_config({"dataset": {}, "base_models": [entry]})
    return make_candidate(config.base_models[0], config, make_task(task_kind))


def fit_candidate(candidate, task_kind="regression"):
    task = make_task(task_kind)
    encoder, matrix = fit_encoder(candidate.recipe, task.rows[TRAIN], task.targets[TRAIN])
    validation = EncodedRows(encoder.transform(task.rows[VALID]), task.targets[VALID])
    return fit_model(candidate, encoder, EncodedRows(matrix, task.targets[TRAIN]), validation)


def fit_catboost(params, **keys):
    return fit_candidate(build_candidate("catboost", CATBOOST_PARAMS | params, **keys))


@pytest.mark.parametrize(
    ("params", "keys"),
    [
        ({"metric_period": 100}, {"early_stopping": 20}),
        ({"use_best_model": True}, {"early_stopping": 20}),
        ({"custom_metric": ["MAE", "R2"]}, {"early_stopping": 20}),
        ({"od_type": "Iter"}, {}),
        ({"od_type": "Iter", "od_wait": 20, "od_pval": 0}, {}),
    ],
)
def test_catboost_stops_at_the_same_round_however_stopping_is_specified(params, keys):
    actual, expected = fit_catboost(params, **keys), fit_catboost({}, early_stopping=20)
    assert 5 < actual.rounds == expected.rounds <= actual.model.estimator.tree_count_ < 200
    np.testing.assert_array_equal(actual.held_out.values, expected.held_out.values)


def test_catboost_refits_with_use_best_model_and_writes_no_file(project):
    params = CATBOOST_PARAMS | {"iterations": 60, "use_best_model": True}
    models = [{"model": "catboost", "params": params}]
    models += [{"model": "catboost", "name": "stopped", "params": params, "early_stopping": 10}]
    run = project.fit(make_table("regression", mixed=True), base_models=models, refit=True, strategies=[])
    assert min(get_results(run)[name]["test"]["r2"] for name in ("catboost", "stopped")) > 0.5
    assert {path.name for path in project.directory.iterdir()} == {"runs", "train.csv", "config.yaml"}


class CatBoostWithGpuLimits(CatBoostRegressor):
    """Rejects the arguments that CatBoost rejects with task_type=GPU."""

    fit_count = 0

    def fit(self, X, y, eval_set=None, callbacks=None, **options):
        assert callbacks is None and not isinstance(eval_set, list)
        self.fit_count += 1
        return super().fit(X, y, eval_set=eval_set, **options)


def test_catboost_selects_each_halfs_round_without_a_callback():
    """The second half has an unrelated target and most of the weight, so CatBoost's own detector stops too early."""
    task = make_task()
    matrix, target = task.rows.values, task.targets.values
    params = CATBOOST_PARAMS | {"learning_rate": 0.1, "verbose": False, "allow_writing_files": False, "thread_count": 1}
    halves = [
        Sample(matrix[160:200], target[160:200], np.ones(40)),
        Sample(matrix[200:], 20 - target[200:], np.full(40, 5.0)),
    ]
    estimator, actual, expected = CatBoostWithGpuLimits(**params), EarlyStoppingMonitor(3), EarlyStoppingMonitor(3)
    train = Sample(matrix[TRAIN], target[TRAIN], None)
    get_adapter(estimator).fit_with_early_stopping(estimator, train, {}, halves, actual)

    reference = CatBoostRegressor(**params).fit(train.matrix, train.target)
    for round_number in range(1, 201):
        errors = [reference.predict(half.matrix, ntree_end=round_number) - half.target for half in halves]
        if expected.should_stop(round_number, [np.sqrt(np.mean(error**2)) for error in errors]):
            break
    assert actual.best_rounds == expected.best_rounds
    assert actual.best_rounds[0] > 20 and estimator.fit_count > 1 and estimator.tree_count_ == round_number


def test_minimum_tree_count_and_minimum_improvement_apply():
    assert fit_catboost({}, early_stopping=5).rounds < 90
    assert fit_catboost({"best_model_min_trees": 90}, early_stopping=5).rounds >= 90
    strict, default = (
        fit_candidate(build_candidate("lightgbm", {"early_stopping_min_delta": delta}, early_stopping=3)).rounds
        for delta in (0.3, 0)
    )
    assert 1 < strict < default / 2


def test_xgboost_keeps_the_users_callback_with_early_stopping():
    candidate = build_candidate("xgboost", {}, early_stopping=3)
    candidate.estimator.set_params(callbacks=[LearningRateScheduler([0.0] * 100)])
    assert fit_candidate(candidate).rounds == 1  # the schedule applies after the first round


@pytest.mark.parametrize(
    ("model", "params", "early_stopping", "expected_words"),
    [
        ("catboost", {"use_best_model": False}, 5, "use_best_model"),
        ("catboost", {"use_best_model": True}, False, "use_best_model"),
        ("catboost", {"od_pval": 0.01}, None, "od_pval"),
        ("catboost", {"od_type": "IncToDec"}, 5, "od_type"),
        ("catboost", {"eval_fraction": 0.2}, 5, "eval_fraction"),
        ("catboost", {"eval_metric": "AUCC"}, 5, "eval_metric"),
        ("catboost", {"silent": True, "verbose": 1}, None, "silent"),
        ("catboost", {"loss_function": "YetiRank"}, None, "YetiRank"),
        ("catboost", {"depth": 3, "bootstrap_type": "Bayesian", "subsample": 0.5}, None, "'Bayesian' and subsample="),
        ("lightgbm", {"metric": "None"}, 5, "metric='None'"),
        ("lightgbm", {"early_stopping_round": 9}, 5, "early_stopping_round"),
        ("lightgbm", {"objective": "binary"}, None, "'binary'"),
        ("lightgbm", {"objective": "cross_entropy"}, None, "objective='cross_entropy'"),
        ("lightgbm", {"ignore_feature": "0"}, None, "ignore_feature"),
        ("xgboost", {"objective": "reg:normal"}, None, "reg:normal"),
        ("xgboost", {"objective": "binary:logitraw"}, None, "binary:logitraw"),
        ("xgboost", {"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.9]}, None, "expectile_alpha"),
        ("xgboost", {"disable_default_eval_metric": True}, 5, "disable_default_eval_metric"),
        ("xgboost", {"early_stopping_rounds": 0.5}, None, "early_stopping_rounds"),
        ("xgboost", {"callbacks": [EarlyStopping(rounds=3)]}, None, "callbacks"),
        ("xgboost", {"num_target": 2}, None, "num_target"),
        ("extra_trees", {"oob_score": True}, None, "oob_score=True"),
        ("net", {"dropout": 1}, None, "dropout=1"),
    ],
)
def test_invalid_params_are_refused_before_any_fit(model, params, early_stopping, expected_words):
    with pytest.raises(InputError, match=re.escape(expected_words)):
        build_candidate(model, params, early_stopping=early_stopping)


@pytest.mark.parametrize(
    ("booster", "expected_words"),
    [
        (XGBRegressor(early_stopping_rounds=5), "early_stopping_rounds"),
        (LGBMRegressor(n_iter_no_change=5), "early_stopping_round"),
        (CatBoostRegressor(use_best_model=True), "use_best_model"),
        (CatBoostRegressor(loss_function="LogLinQuantile"), "LogLinQuantile"),
    ],
)
def test_params_of_a_nested_booster_are_checked(booster, expected_words):
    with pytest.raises(InputError, match=expected_words):
        build_candidate("sklearn.ensemble.VotingRegressor", VotingRegressor([("b", booster)]).get_params(deep=False))


def test_a_fraction_that_only_the_full_table_allows_is_accepted(project):
    model = {"model": "hist_gradient_boosting", "params": {"early_stopping": True, "validation_fraction": 0.005}}
    assert project.prepare(make_table("multiclass", rows=1500), base_models=[model]).plan.candidates


def test_xgboost_params_come_from_the_installed_library():
    low, high = (
        fit_candidate(build_candidate("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": alpha}))
        for alpha in (0.1, 0.9)
    )
    rows = make_task().rows[VALID]
    assert np.mean(high.model.predict(rows).values - low.model.predict(rows).values) > 0.5
    names = get_adapter(XGBRegressor).get_aliases(XGBRegressor)
    assert {"expectile_alpha", "huber_slope", "tweedie_variance_power", "rate_drop", "top_k", "num_class"} <= {*names}
    assert not {"num_trees", "num_feature"} & {*names}


def test_catboost_aliases_match_the_installed_library():
    names_by_setting = {}
    aliases = get_adapter(CatBoostRegressor).get_aliases(CatBoostRegressor)
    for name in aliases.keys() - {"silent", "verbose", "logging_level"}:
        _process_synonyms(params := {name: 1})
        names_by_setting.setdefault(next(iter(params)), set()).add(aliases[name])
    assert {len(names) for names in names_by_setting.values()} == {1}


def test_an_invalid_combination_fails_only_its_own_trial(project):
    tune = {"use_best_model": [True, False], "early_stopping_rounds": [0, 5]}
    model = {"model": "catboost", "params": CATBOOST_PARAMS | {"iterations": 10}, "tune": tune}
    output = project.try_fit(make_table("regression"), base_models=["ridge", model], strategies=[], folds=2)
    assert output.assert_failed("The run is incomplete", "'use_best_model' is False", status=1)
    names = {row["name"] for row in json.loads(output.out)["results"]}
    assert {"ridge", "catboost_2", "catboost_3"} <= names and not {"catboost_1", "catboost_4"} & names


@pytest.mark.parametrize(
    "model",
    [
        {"model": "adaboost", "params": {"n_estimators": 10}},
        {
            "model": "bagging",
            "params": {"n_estimators": 2, "estimator": {"model": "adaboost", "params": {"n_estimators": 5}}},
        },
        {"model": "xgboost", "params": {"n_estimators": 10, "objective": "binary:hinge"}},
        {"model": "catboost", "params": {"iterations": 30, "loss_function": "Focal:focal_alpha=0.9;focal_gamma=2"}},
    ],
)
def test_scores_and_votes_are_calibrated_to_probabilities(project, model):
    data = make_table(rows=600).assign(y=lambda frame: (frame.x0 + np.random.default_rng(1).normal(size=600) > 2) * 1)
    run = project.fit(data, {"test_size": 0}, base_models=[model], strategies=[])
    probabilities = read_stored_values(run, model["model"])[:, 1]
    assert probabilities.mean() == pytest.approx(data.y.mean(), abs=0.025)
    assert probabilities.min() > 0 and probabilities.max() < 1


ROUND_PARAMS = {"catboost": "iterations", "hist_gradient_boosting": "max_iter", "mlp": "max_iter"}
ROUND_PARAMS |= dict.fromkeys(("lightgbm", "xgboost", "random_forest", "gradient_boosting"), "n_estimators")


@pytest.mark.parametrize("model", [*ROUND_PARAMS, "decision_tree", "logistic_regression", "elastic_net", "svm"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_random_params_fit_as_the_library_does_or_are_refused_by_name(project, model):
    random, fit_count = np.random.default_rng(0), 0
    task_kinds = [kind for kind in TASKS if MODELS[model].get_class_path(kind == "regression")]
    is_booster = model in ("lightgbm", "xgboost", "catboost")
    for index in range(60 if is_booster else 9):
        task_kind = task_kinds[index % len(task_kinds)]
        random_params = draw_params(model, task_kind, random, count=1 + index % 4 // 3)
        params = ({ROUND_PARAMS[model]: 8} if model in ROUND_PARAMS else {}) | random_params
        try:
            candidate = build_candidate(
                model, params, task_kind, early_stopping=2 if is_booster and index % 2 else None
            )
        except InputError as error:
            assert any(key in str(error) for key in random_params), params
            continue
        trained, task = fit_candidate(candidate, task_kind), make_task(task_kind)
        predictions = trained.model.predict(task.rows[VALID])
        check_predictions(predictions, 80)
        fit_count += 1

        # The reference is the library's own fit, for the number of rounds that early stopping selected.
        if trained.model.target_center or trained.model.target_scale != 1:
            continue
        estimator_type = resolve_estimator_class(model, task_kind == "regression", ValueError)
        reference_params = candidate.estimator.get_params(deep=False)
        if trained.rounds:
            reference_params |= {ROUND_PARAMS[model]: trained.rounds}
            reference_params |= {"learning_rate": trained.model.estimator.get_params()["learning_rate"]}
        if model == "catboost" and trained.rounds:  # which derives this from the number of rounds
            fitted_params = trained.model.estimator.get_all_params()
            reference_params = {key: fitted_params[key] for key in ("leaf_estimation_iterations",)} | reference_params
        reference = estimator_type(**reference_params).fit(task.rows.values[TRAIN], task.targets.values[TRAIN])
        if task.targets.classes and not hasattr(reference, "predict_proba"):
            np.testing.assert_array_equal(predictions.labels, reference.predict(task.rows.values[VALID]))
            continue
        expected = (reference.predict_proba if task.targets.classes else reference.predict)(task.rows.values[VALID])
        if trained.model.link == "normalise":
            expected /= expected.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(predictions.values, expected.reshape(80, -1), atol=1e-5, err_msg=str(params))
    assert fit_count >= (8 if is_booster else 3)


WRONG_ROW_COUNT = """
import numpy as np
from sklearn.dummy import DummyRegressor

class Truncating(DummyRegressor):
    def predict(self, X):
        return np.zeros(min(len(X), 50))
"""


def test_a_model_that_predicts_the_wrong_number_of_rows_fails_alone(project):
    project.write("truncating.py", WRONG_ROW_COUNT)
    output = project.try_fit(make_table("regression", rows=400), base_models=["ridge", "truncating.Truncating"])
    assert output.assert_failed("The run is incomplete", "50 predictions", status=1)
    assert "ridge" in {row["name"] for row in json.loads(output.out)["results"]}
