import inspect
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import FOREST, get_scores, make_table

import stackrun
from stackrun import StackClassifier, StackRegressor
from stackrun.core.machine import count_usable_cores

EXPECTED_FAILED_CHECKS = dict.fromkeys(
    ("check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"),
    "repeating a row moves it across folds, where a weight does not",
)


@parametrize_with_checks([StackClassifier(), StackRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS)
@pytest.mark.slow
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def to_polars(frame):
    return pl.DataFrame(
        {name: [None if value != value else value for value in column] for name, column in frame.items()}
    )


def test_a_mapping_with_a_frame_gives_what_the_command_gives(project):
    data = make_table(mixed=True)
    from_file = project.fit(data, base_models=[FOREST, "ridge"])
    config = {"dataset": {"target": "y"}, "base_models": [FOREST, "ridge"], "folds": 3}
    for frame in (data, to_polars(data)):
        run = stackrun.fit(config, frame)
        assert get_scores(run) == get_scores(from_file)
        assert list(run.predict(frame)) == list(from_file.predict("train.csv"))
    assert run.table["name"].to_list() == [row["name"] for row in from_file.report["results"]]
    assert get_scores(stackrun.fit("config.yaml")) == get_scores(stackrun.load("latest"))
    with pytest.raises(stackrun.InputError, match="'folds'"):
        stackrun.fit(config | {"fold": 3}, data)


def test_importing_loads_no_numeric_library():
    script = "import stackrun, sys; stackrun.load; assert not {'numpy', 'sklearn', 'polars'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("estimator_class", "task"), [(StackClassifier, "multiclass"), (StackRegressor, "regression")])
@pytest.mark.slow
def test_the_defaults_take_any_frame_and_write_no_file(project, estimator_class, task):
    train, new = make_table(task, mixed=True), make_table(task, seed=1, mixed=True)
    features = train.drop(columns="y")
    fitted = [estimator_class().fit(frame, train.y) for frame in (features, to_polars(features))]
    assert fitted[0].score(new.drop(columns="y"), new.y) > 0.55
    np.testing.assert_array_equal(fitted[0].predict(features), fitted[1].predict(to_polars(features)))
    assert not list(project.directory.iterdir())


def test_estimator_objects_stack_as_in_scikit_learn():
    data = make_table()
    X, y = data.drop(columns="y").to_numpy(), data.y.to_numpy()
    members = [
        ("rf", RandomForestClassifier(8, random_state=1)),
        ("line", make_pipeline(StandardScaler(), LogisticRegression())),
    ]
    expected = StackingClassifier(members, LogisticRegression(), cv=StratifiedKFold(5, shuffle=True, random_state=0))
    actual = StackClassifier(members, meta_model=LogisticRegression(), refit=True, preprocess="none", use="cv_stacking")
    np.testing.assert_allclose(actual.fit(X, y).predict_proba(X), expected.fit(X, y).predict_proba(X), atol=1e-8)


@pytest.mark.slow
def test_it_works_in_pipelines_and_searches_on_one_core_each():
    data = make_table()
    X, y = data.drop(columns="y"), data.y
    pipeline = make_pipeline(StandardScaler(), StackClassifier([FOREST, "ridge"]))
    assert cross_val_score(pipeline, X, y, cv=2).min() > 0.65
    assert GridSearchCV(pipeline, {"stackclassifier__folds": [2, 3]}, cv=2, n_jobs=2).fit(X, y).best_score_ > 0.65
    for backend in ("loky", "threading"):
        assert Parallel(2, backend=backend)(delayed(count_usable_cores)(None) for _ in range(2)) == [1, 1]


def test_the_public_signatures_can_be_inspected():
    """Editors call `inspect.signature`, which evaluates annotations and so fails on a lazily imported type."""
    for owner in (stackrun, stackrun.Run, stackrun.StackClassifier, stackrun.StackRegressor):
        functions = [
            member for name, member in inspect.getmembers(owner, inspect.isfunction) if not name.startswith("_")
        ]
        assert list(map(inspect.signature, functions))
