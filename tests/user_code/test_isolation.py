"""No model modifies another's input, and no global setting of the caller changes a result."""

import threading
from dataclasses import dataclass, field, fields, replace

import numpy as np
import pytest
import sklearn
from sklearn.ensemble import RandomForestClassifier
from support import FOREST, get_scores, make_table
from threadpoolctl import threadpool_info, threadpool_limits

import stackrun
from stackrun.core.threads import map_in_threads
from stackrun.execution.keys import KeyBuilder
from stackrun.execution.members import plan_jobs
from stackrun.features.recipe import Recipe
from stackrun.learners.candidates import Candidate

MUTATOR = """
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin

class Mutator(RegressorMixin, TransformerMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        for array in (X, y, sample_weight):
            if array is not None:
                array[::2] = 7
        return self

    def transform(self, X):
        X[1::2] = 9
        return X

    def predict(self, X):
        return self.transform(X)[:, 0] * 0
"""
PLS = {"model": "sklearn.cross_decomposition.PLSRegression", "params": {"copy": False}}
NESTED = {"model": "sklearn.compose.TransformedTargetRegressor", "params": {"regressor": PLS}}


@pytest.mark.parametrize("mutating_model", [PLS, NESTED])
def test_an_in_place_estimator_affects_neither_other_models_nor_the_cache(project, mutating_model):
    data, keys = (
        make_table("regression").assign(x0=lambda frame: frame.x0 * 9 + 50),
        {"preprocess": "none", "time_limit": 60},
    )
    together = project.fit(
        data, base_models=[mutating_model | {"name": "first"}, "knn", mutating_model | {"refit": True}], **keys
    )
    alone = stackrun.fit(project.write_config(data, base_models=["knn"], preprocess="none"), cache=False)
    assert (
        get_scores(together)["knn"]
        == get_scores(alone)["knn"]
        == get_scores(project.fit(data, base_models=["knn"], **keys))["knn"]
    )


def test_rows_targets_and_weights_are_safe_from_models_steps_and_meta_models(project):
    project.write("mutator.py", MUTATOR)
    data = make_table("regression").assign(w=np.linspace(1, 3, 200))
    steps = {"encode": "none", "steps": ["mutator.Mutator"]}
    mutators = ["mutator.Mutator", {"model": "ridge", "name": "stepped", "preprocess": steps}]
    good = {"strategy": "naive_stacking", "name": "good", "meta_model": "ridge", "models": ["ridge", "rf"]}
    bad = good | {"name": "bad", "meta_model": "mutator.Mutator"}
    results = []
    for models, strategies in ((mutators, [bad, good]), ([], [good])):
        keys = {"base_models": [*models, "ridge", FOREST], "strategies": strategies, "preprocess": "none"}
        results.append(
            get_scores(stackrun.fit(project.write_config(data, {"weight": "w"}, **keys), jobs=1, cache=False))
        )
    assert results[1].items() < results[0].items()


def test_scikit_learns_global_settings_change_nothing():
    data = make_table(rows=600, mixed=True)
    X, weights = data.drop(columns="y"), np.linspace(1, 2, 600)

    def fit_and_predict():
        models = [RandomForestClassifier(4), "logistic_regression"]
        stack = stackrun.StackClassifier(models, meta_model="ridge", folds=2, use="cv_stacking", n_jobs=2)
        return stack.fit(X, data.y, sample_weight=weights).predict_proba(X)

    expected, defaults = fit_and_predict(), sklearn.get_config()
    settings = {"transform_output": "pandas", "enable_metadata_routing": True, "assume_finite": True}
    with sklearn.config_context(**settings):
        np.testing.assert_array_equal(fit_and_predict(), expected)
        for threads in (1, 2):
            assert map_in_threads(lambda _: sklearn.get_config(), [0, 1], threads) == [defaults] * 2
        assert sklearn.get_config() == defaults | settings


def test_thread_counts_are_restored_after_overlapping_calls():
    inside, leave = threading.Event(), threading.Event()
    other = threading.Thread(target=map_in_threads, args=(lambda _: inside.set() or leave.wait(30), [0], 1))
    with threadpool_limits(2):
        before = threadpool_info()
        map_in_threads(lambda _: other.start() or inside.wait(30), [0], 1)
        leave.set()
        other.join()
        assert threadpool_info() == before


@dataclass(frozen=True)
class Rule:
    bounds: tuple
    comment: str = field(default="", compare=False)


@dataclass(frozen=True)
class NewRecipe(Recipe):
    new_field: object = None


@dataclass(frozen=True)
class NewCandidate(Candidate):
    new_field: object = None


def get_init_fields(instance):
    return {spec.name: getattr(instance, spec.name) for spec in fields(instance) if spec.init}


def compute_keys(plan, in_recipe=None, in_candidate=None):
    job = plan_jobs(plan.candidates[0], plan.scope, False)[0]
    recipe = NewRecipe(**get_init_fields(job.candidate.recipe), new_field=in_recipe)
    candidate = NewCandidate(**get_init_fields(job.candidate) | {"recipe": recipe}, new_field=in_candidate)
    job, builder = replace(job, candidate=candidate), KeyBuilder(plan.dataset)
    return builder.get_cache_key(job), builder.get_encoding_key(job)


def test_a_new_field_changes_the_key(project):
    plan = project.prepare().plan
    first, second = plan.candidates[0].recipe.features[:2]
    values = [1, "1", (Rule((0, 1)),), (Rule((0, 2)),), {"a": first}, {"a": second}, np.arange(2000), -np.arange(2000)]
    keys = [compute_keys(plan, value) for value in (None, *values)]
    keys += [compute_keys(plan, in_candidate=value) for value in values]
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [2 * len(values) + 1, len(values) + 1]
    assert compute_keys(plan, Rule((first,))) == compute_keys(plan, Rule((first,), "only a comment"))
    renamed_plan = project.prepare(make_table().rename(columns={first.column: "renamed"})).plan
    renamed_rule = Rule((replace(first, column="renamed"),))
    assert compute_keys(plan, Rule((first,)))[0] == compute_keys(renamed_plan, renamed_rule)[0]
