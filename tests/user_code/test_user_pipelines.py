"""User pipelines, estimator objects and splitters, compared with scikit-learn's cross-validation."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection as splitters
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler, TargetEncoder
from support import get_results, get_scores, make_table, read_stored_values

import stackrun
from stackrun import StackRegressor
from stackrun.config.loading import parse_config
from stackrun.features.encoding import fit_encoder
from stackrun.io.frames import convert_to_table
from stackrun.learners.fitting import EncodedRows, fit_model
from stackrun.user_code.importing import register_objects
from stackrun.workflow.experiment import prepare_experiment

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
DATA = make_table("regression", 90, mixed=True).assign(
    w=np.arange(90) % 3 / 2 + 0.5, g=np.arange(90) // 5, t=np.arange(90) // 2
)
PLAIN = DATA[["x0", "x1", "y"]]
USER_MODULE = """
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder

def numbers(frame):
    import helper
    return helper.NUMBERS

def pipeline(alpha=1.0):
    columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["colour"]), (SimpleImputer(), numbers))
    return make_pipeline(columns, Ridge(alpha))

made = pipeline(3.0)
"""


def build_pipeline(encoder=None):
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(make_column_transformer((encoder, ["colour"]), (SimpleImputer(), ["x0", "x3"])), Ridge(3.0))


def fit(frame, dataset=None, test=None, **keys):
    config = {"dataset": {"target": "y", "test_size": 0} | (dataset or {}), "base_models": [Ridge(3.0)]} | keys
    return stackrun.fit(config, frame, test=test, jobs=1)


def build_plan(frame, dataset=None, **keys):
    config = parse_config({"dataset": {"target": "y"} | (dataset or {}), "base_models": "ridge"} | keys)
    with register_objects(config.objects):
        return prepare_experiment(config, None, convert_to_table(frame)).plan


@pytest.mark.slow
def test_a_named_pipeline_matches_scikit_learn_and_is_self_contained(project):
    project.write("my.py", USER_MODULE), project.write("helper.py", "NUMBERS = ['x0', 'x3']")
    models = [{"model": "my.pipeline", "params": {"alpha": 3.0}}, {"model": "my.made"}]
    models.append({"model": "my.pipeline", "name": "set", "params": {"ridge__alpha": 3.0}})
    keys = {"base_models": models, "preprocess": "frame", "folds": {"count": 2, "shuffle": False}, "strategies": []}
    run = project.fit(DATA, {"weight": "w", "test_size": 0}, **keys)
    weights = {"ridge__sample_weight": DATA.w}
    expected = splitters.cross_val_predict(build_pipeline(), DATA, DATA.y, cv=2, params=weights)
    for name in ("pipeline", "made", "set"):
        np.testing.assert_allclose(read_stored_values(run, name), expected)
    assert "pandas" in run.report["libraries"]

    moved = project.fit(
        DATA.assign(a=DATA.x1 * 2)[["a", *DATA]],
        {"weight": "w", "test_size": 0},
        **keys | {"preprocess": {"encode": "frame", "drop": "a"}},
    )
    assert moved.report["fits"]["computed"] == 0
    (project.directory / "my.py").unlink(), (project.directory / "helper.py").unlink()
    fits = splitters.cross_validate(build_pipeline(), DATA, DATA.y, cv=2, params=weights, return_estimator=True)[
        "estimator"
    ]
    new_rows = DATA[:6].assign(colour=["pink", "red", np.nan] * 2, a=0.0)
    expected = np.mean([estimator.predict(new_rows) for estimator in fits], axis=0)
    output = project.run_process("predict", moved.folder, project.write("later.csv", new_rows))
    np.testing.assert_allclose(output.parse_csv()["y"].astype(float), expected)
    np.testing.assert_allclose(run.predict(new_rows.to_dict("records")), expected)


def test_a_frame_has_the_users_names_and_types():
    frame = pd.DataFrame(
        {
            "tiny": np.arange(40) % 7 * 1e-9,
            "day": pd.Series(pd.date_range("2024-02-28 10:30:01", periods=40, unit="us")).mask(lambda s: s.index == 3),
            "street": pd.Series(["None", "High St", None, "007"] * 10, dtype=pd.StringDtype(na_value=np.nan)),
            "grade": pd.Categorical(["low", "high", None, "low"] * 10, ["low", "high"], ordered=True),
            "store": pd.Categorical([3, 12] * 20),
            "paid": [True, False] * 20,
        }
    )
    plan = build_plan(frame.assign(y=np.arange(40.0) / 3), {"test_size": 0}, preprocess="frame")
    recipe = plan.candidates[0].recipe
    _, actual = fit_encoder(recipe, plan.dataset.task.rows.select(recipe.feature_ids), plan.targets)
    pd.testing.assert_frame_equal(actual, frame.astype({"paid": float}), check_exact=True)


class Length(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return X["colour"].str.len().fillna(0).to_numpy(float)


def test_a_label_that_training_lacked_reaches_the_pipeline():
    stack = StackRegressor([Length()], preprocess="frame", folds=2, use="Length", n_jobs=1).fit(
        DATA[["colour"]], DATA.y
    )
    assert stack.predict(pd.DataFrame({"colour": ["red", "turquoise", None]})).tolist() == [3, 9, 0]


@pytest.mark.parametrize("dataset", [{}, {"group": "g"}])
def test_a_target_encoder_in_a_pipeline_is_seeded_and_keeps_groups_whole(dataset):
    plan = build_plan(
        DATA, dataset, base_models=[build_pipeline(TargetEncoder(target_type="continuous"))], preprocess="frame"
    )
    (candidate,), task = plan.candidates, plan.dataset.task
    encoder, frame = fit_encoder(candidate.recipe, task.rows.select(candidate.recipe.feature_ids), task.targets)
    first, second = (fit_model(candidate, encoder, EncodedRows(frame, task.targets)).model.estimator for _ in range(2))
    np.testing.assert_array_equal(first[-1].coef_, second[-1].coef_)
    for train, valid in first[0].transformers_[0][1].cv if dataset else ():
        assert not np.isin(task.targets.groups[valid], task.targets.groups[train]).any()


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"base_models": [build_pipeline()]}, "Add `preprocess: frame`"),
        ({"base_models": [lambda: 3]}, "not a scikit-learn-compatible estimator"),
        ({"base_models": [{"model": build_pipeline(), "params": {"ridge__alfa": 1}}]}, "ridge__alpha"),
        ({"preprocess": {"encode": "frame", "scaler": "robust"}}, "step of its pipeline"),
        ({"preprocess": "frame", "base_models": "auto"}, "auto needs"),
        ({"meta_model": {"model": Ridge(), "preprocess": "frame"}}, "cannot get a frame"),
    ],
)
def test_config_errors_are_raised_before_any_fit(keys, pattern):
    with pytest.raises(stackrun.InputError, match=pattern):
        build_plan(DATA, **keys)


def test_objects_and_a_test_frame_and_the_stored_config(project):
    forest, folds = RandomForestRegressor(4, random_state=1), splitters.RepeatedKFold(n_splits=2, n_repeats=2)
    models = [forest, ("line", Ridge(3.0)), Ridge(5.0), {"model": Ridge(), "params": {"alpha": 7.0}, "refit": True}]
    project.write("train.csv", PLAIN[:70])
    keys = {"base_models": models, "meta_model": Ridge(0.5), "strategies": ["cv_stacking"], "preprocess": "none"}
    run = fit(None, {"path": "train.csv"}, PLAIN[70:], folds=folds, **keys)
    assert {"RandomForestRegressor", "line", "Ridge", "Ridge_2"} < set(get_results(run))
    assert run.report["config"]["base_models"][0]["params"] == {"n_estimators": 4, "random_state": 1}
    X, y = PLAIN[["x0", "x1"]].to_numpy(), PLAIN.y.to_numpy()
    expected = Ridge(7.0).fit(X[:70], y[:70]).predict(X[70:])
    np.testing.assert_allclose(read_stored_values(run, "Ridge_2", "test_predictions"), expected)
    first = list(splitters.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0).split(X[:70]))[:2]
    expected = splitters.cross_val_predict(forest, X[:70], y[:70], cv=first)
    np.testing.assert_allclose(read_stored_values(run, "RandomForestRegressor")[:70], expected)
    assert folds.random_state is None and not hasattr(forest, "estimators_")
    assert project.run_cli("report", run.folder, "--importance").assert_failed("were a data frame")

    again = stackrun.fit(run.folder / "config.yaml", test=PLAIN[70:], jobs=1)
    assert get_scores(again) == get_scores(run)
    shutil.copy(run.folder / "config.yaml", "copy.yaml")
    assert project.run_cli("check", "copy.yaml").assert_failed("an object in Python")
    assert (fit(PLAIN, test=PLAIN[["x0", "x1"]]).folder / "submission.csv").exists()


@pytest.mark.slow
def test_a_scorer_object_is_the_metric_and_is_stored(project):
    project.write("train.csv", PLAIN)
    scorer = make_scorer(mean_absolute_error, greater_is_better=False)
    run = fit(None, {"path": "train.csv", "test_size": 0.2}, metric=scorer)
    name, row = "objects.mean_absolute_error", get_results(run)[run.best]
    assert run.report["metric"] == name
    assert row["cv"][name] == pytest.approx(row["cv"]["mae"])
    score_report = project.run_process("score", run.folder, "train.csv", "--json").parse_json()
    assert score_report["scores"][name] == pytest.approx(row["test"]["mae"])
    assert get_scores(stackrun.fit(run.folder / "config.yaml", jobs=1)) == get_scores(run)


def test_compare_does_not_call_two_pipelines_the_same(project):
    for scaler in (StandardScaler(), MinMaxScaler()):
        fit(PLAIN, base_models=[Pipeline([("scale", scaler), ("line", Ridge(9.0))])])
    assert "but other code" in " ".join(project.run_cli("compare").out.split())


def test_an_empty_test_frame_is_refused(project):
    with pytest.raises(stackrun.InputError, match="no rows in the test frame"):
        fit(PLAIN, test=PLAIN[:0])


def test_a_splitter_gets_the_rows_in_the_files_order():
    plan = build_plan(PLAIN, folds=splitters.KFold(3), evaluation="nested")
    source_indices = [np.sort(plan.dataset.source_row_indices[valid]) for _, valid in plan.folds.splits]
    assert np.concatenate(source_indices).tolist() == sorted(plan.dataset.source_row_indices)
    plan = build_plan(
        DATA.sample(frac=1, random_state=0),
        {"time": "t", "test_size": 0},
        folds=splitters.TimeSeriesSplit(2, test_size=5),
    )
    assert plan.folds.is_forward
    assert [sorted(plan.targets.times[valid])[::2] for _, valid in plan.folds.splits] == [
        [*range(35, 40)],
        [*range(40, 45)],
    ]
    stack = StackRegressor(["ridge"], folds=splitters.LeaveOneGroupOut(), n_jobs=1)
    assert stack.fit(PLAIN[["x0"]], PLAIN.y, groups=DATA.w).report_["fits"]["computed"] == 3


class Purged(splitters.KFold):
    def split(self, *arguments):
        return [(train[1:], valid) for train, valid in super().split(*arguments)]


@pytest.mark.parametrize(
    ("splitter", "dataset", "pattern"),
    [
        (splitters.KFold(3, shuffle=True), {"group": "g"}, "one group on both sides"),
        (splitters.GroupKFold(3), {}, "dataset.group"),
        (splitters.KFold(3), {"time": "t"}, "later than those it scores"),
        (splitters.TimeSeriesSplit(3, gap=2), {"time": "t"}, "gap"),
        (splitters.TimeSeriesSplit(3), {}, "dataset.time"),
        (splitters.TimeSeriesSplit(3, max_train_size=8), {"time": "t"}, "half_life"),
        (splitters.KFold(3).split(range(200)), {}, "the splitter itself"),
        (splitters.ShuffleSplit(4, test_size=0.25), {}, "exactly once"),
        (splitters.StratifiedKFold(3), {}, "cannot split"),
        (Purged(3), {}, "would leak"),
    ],
)
def test_a_splitter_that_would_leak_is_refused(splitter, dataset, pattern):
    with pytest.raises(stackrun.InputError, match=pattern):
        build_plan(DATA, dataset, folds=splitter)
