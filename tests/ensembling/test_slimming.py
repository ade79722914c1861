"""Pruned pools, slim blends, and the result that a run recommends."""

from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import nnls
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from support import FOREST, LIGHTGBM, ROOT, XGBOOST, get_results, get_scores, make_table, read_stored_values

import stackrun
from stackrun import runs
from stackrun.config.specs import FoldsSpec, StrategySpec
from stackrun.core.folds import make_folds
from stackrun.core.footprint import Footprint
from stackrun.core.predictions import Predictions, softmax
from stackrun.core.task import Targets
from stackrun.ensembling.slimming import Slimming, get_default_pool
from stackrun.ensembling.strategies import CombinerInput, Strategy
from stackrun.ensembling.strategies.log_pool import fit_pool
from stackrun.evaluation import recommendation
from stackrun.execution.jobs import load_model
from stackrun.inference.out_of_fold import StoredOutOfFold
from stackrun.metrics import get_metric_class

# Two cheap models that each explain half of the target, and a large forest that adds a little to them.
COMPLEMENTARY_MODELS = [
    {"model": "ridge", "name": "line", "preprocess": {"columns": ["x0", "x1"]}},
    {"model": "decision_tree", "name": "step", "params": {"max_depth": 2}, "preprocess": {"columns": ["x2"]}},
    {"model": "extra_trees", "name": "forest", "params": {"n_estimators": 40}, "preprocess": {"columns": ["x0", "x3"]}},
]


def make_additive_frame(rows=600):
    data = make_table("regression", rows)
    return data.assign(y=data.x0 + data.x1 + 4 * (data.x2 > 0) + np.random.default_rng(1).normal(size=rows) / 2)


def make_combiner_input(method, members, targets, metric):
    return CombinerInput(
        Strategy(method, StrategySpec.model_validate(method)), members, targets, get_metric_class(metric)()
    )


def make_noisy_regressors(count, row_count, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=row_count)
    members = [truth + rng.normal(size=row_count) * (1 + index / 4) for index in range(count)]
    return [Predictions(values[:, None], "numbers") for values in members], Targets(truth + rng.normal(size=row_count))


def make_noisy_classifiers(row_count, class_count):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(row_count, class_count))
    target = (rng.random((row_count, 1)) > softmax(logits).cumsum(axis=1)).sum(axis=1)
    members = [softmax(logits + rng.normal(size=logits.shape) * spread) for spread in (0.4, 0.5, 0.6)]
    return [Predictions(values, "probabilities") for values in members], Targets(target, tuple("abcd"[:class_count]))


@pytest.mark.parametrize("method", ["nnls", "linear_pool", "greedy", "log_pool"])
def test_a_pool_drops_a_near_copy_and_keeps_what_helps(method):
    members, targets = make_noisy_classifiers(4000, 3) if method == "log_pool" else make_noisy_regressors(3, 4000)
    jitter = 1 + np.random.default_rng(1).normal(size=members[0].values.shape) / 30
    members.append(Predictions(members[0].values * jitter, members[0].kind))
    inputs = make_combiner_input(method, members, targets, "log_loss" if targets.classes else "rmse")
    pool = inputs.strategy.fit_combiner(inputs)
    assert pool.used[1:3].all()
    assert pool.used[[0, 3]].sum() == 1


def test_a_pruned_pool_is_the_least_squares_fit_of_its_members_and_loses_under_a_thousandth():
    removed_count = 0
    for seed in range(10):
        members, targets = make_noisy_regressors(12, 500, seed)
        inputs = make_combiner_input("linear_pool", members, targets, "rmse")
        pool, matrix = inputs.strategy.fit_combiner(inputs), np.hstack([member.values for member in members])
        full_fit, pruned_fit = (
            LinearRegression(positive=True).fit(x, targets.values) for x in (matrix, matrix[:, pool.used])
        )
        np.testing.assert_allclose(pool.weights[pool.used], pruned_fit.coef_, atol=1e-8)
        errors = [
            np.mean((values - targets.values) ** 2)
            for values in (pool.combine(members).values[:, 0], full_fit.predict(matrix))
        ]
        assert errors[0] <= 1.001 * errors[1]
        removed_count += np.count_nonzero(full_fit.coef_) - pool.used.sum()
    assert removed_count >= 5


@pytest.mark.parametrize("classes", [2, 4])
def test_the_log_pools_solver_approximates_the_loss_of_a_refit(classes):
    members, targets = make_noisy_classifiers(5000, classes)
    inputs = make_combiner_input("log_pool", members, targets, "log_loss")
    solve = inputs.strategy.create_solver(inputs)

    def compute_refit_loss(indices):
        subset = [members[index] for index in indices]
        return log_loss(targets.values, fit_pool(subset, targets).combine(subset).values, normalize=False)

    for indices in combinations(range(3), 2):
        approximation = solve(np.array(indices))[1] - solve(np.arange(3))[1]
        assert approximation == pytest.approx(
            compute_refit_loss(indices) - compute_refit_loss(range(3)), rel=0.1, abs=0.2
        )


def test_the_linear_pool_bounds_its_weights_and_still_undoes_shrinkage():
    rng = np.random.default_rng(0)
    signal, noise, other = rng.normal(size=(3, 2000))

    def fit_linear_pool(*members):
        members = [Predictions(values[:, None], "numbers") for values in members]
        inputs = make_combiner_input("linear_pool", members, Targets(7 + signal + noise), "rmse")
        return inputs.strategy.fit_combiner(inputs)

    assert fit_linear_pool(1 + 1e-9 * signal).weights.max() < 1e-3
    assert fit_linear_pool(other + 1e-7 * signal, -other).weights.max() < 1
    shrunk = fit_linear_pool(7 + signal / 20)
    assert shrunk.weights == pytest.approx([20], rel=0.1)
    assert shrunk.bias + 7 * shrunk.weights[0] == pytest.approx(7, abs=0.1)


def test_votes_keep_every_member(project):
    equivalent_models = ["ridge", "linear_regression"]
    results = get_results(
        project.fit(make_table("regression"), base_models=equivalent_models, strategies=["soft_voting", "cv_stacking"])
    )
    assert (results["soft_voting"]["fits"], results["cv_stacking"]["fits"]) == (6, 3)


def make_slimming(members, targets, costs, method="linear_pool"):
    folds = make_folds(FoldsSpec(count=4), targets, 0)
    named = {f"m{index}": member for index, member in enumerate(members)}
    costs = dict(zip(named, costs, strict=True))
    return Slimming(named, costs, folds.select_targets(targets), folds, get_metric_class("rmse")(), method)


def test_the_path_is_close_to_the_best_of_all_subsets():
    members, targets = make_noisy_regressors(6, 2000)
    costs, values = np.array([9, 3, 5, 1, 2, 1]), np.hstack([subset.values for subset in members])
    values, centered_target = values - values.mean(axis=0), targets.values - targets.values.mean()
    subsets = [list(subset) for size in range(1, 7) for subset in combinations(range(6), size)]
    slimming = make_slimming(members, targets, costs)
    assert np.all(np.diff([step.cost for step in slimming.path]) < 0)
    for step in slimming.path:
        indices = [int(name[1]) for name in step.members]
        min_residual = min(
            nnls(values[:, subset], centered_target)[1] for subset in subsets if costs[subset].sum() <= step.cost
        )
        assert costs[indices].sum() == step.cost
        assert nnls(values[:, indices], centered_target)[1] <= 1.01 * min_residual
    assert slimming.blend(0.5) is None


def test_a_fold_does_not_affect_the_members_or_weights_that_predict_it():
    members, targets = make_noisy_regressors(8, 200)
    first = make_slimming(members, targets, np.ones(8))
    positions, edited = first.learner.folds.positions[0], targets.values.copy()
    edited[positions] = 50 * members[-1].values[positions, 0]
    second = make_slimming(members, Targets(edited), np.ones(8))
    original, perturbed = first.blend(2), second.blend(2)
    assert "m7" in set(perturbed.members) - set(original.members)
    np.testing.assert_array_equal(original.out_of_fold.values[positions], perturbed.out_of_fold.values[positions])


@pytest.mark.parametrize("keys", [{}, {"evaluation": "nested"}, {"folds": {"count": 3, "repeats": 2}}])
def test_a_slim_blend_is_saved_and_reported_like_any_result(project, keys):
    stack = {"strategy": "cv_stacking", "meta_model": "linear_regression"}
    data = make_additive_frame()
    project.write("test.csv", data[450:])
    run = project.fit(
        data[:450], {"test_path": "test.csv"}, base_models=COMPLEMENTARY_MODELS, strategies=[stack], **keys
    )
    row = get_results(run)["slim_blend"]
    assert (run.best, run.recommended, row["members"]) == ("cv_stacking", "slim_blend", ["line", "step"])
    assert run.report["results"][0]["name"] == run.verdict["strategy"] == "cv_stacking"
    assert runs.get_result(run.report, "recommended") == row
    printed = project.run_cli("predict", "latest", "test.csv", "--use", "recommended").parse_csv()["y"].astype(float)
    assert np.sqrt(np.mean((printed - data.y[450:].to_numpy()) ** 2)) == pytest.approx(row["test"]["rmse"])
    errors = read_stored_values(run, "slim_blend") - run.out_of_fold["target"].to_numpy()
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(row["cv"]["rmse"])
    text = " ".join((run.folder / "report.txt").read_text("utf-8").split())
    assert "Use cv_stacking for the top score. Ship slim_blend, which is made of line, step." in text
    assert "picking the best of 4" in text
    rerun = stackrun.fit(run.folder / "config.yaml", jobs=2, cache=False)
    assert (rerun.recommended, get_scores(rerun)) == ("slim_blend", get_scores(run))


def test_a_stored_run_can_be_slimmed_by_other_costs(project):
    run = project.fit(make_additive_frame(), base_models=COMPLEMENTARY_MODELS, strategies=["cv_stacking"])
    stored, costs = StoredOutOfFold(run.folder, run.report), {"line": 1, "step": 5, "forest": 1}
    members = {name: stored[name] for name in costs}
    slimming = Slimming(
        members, costs, stored.targets, stored.folds, get_metric_class("rmse")(), get_default_pool(stored.targets)
    )
    assert slimming.blend(5.5).members == ["step"]
    np.testing.assert_allclose(slimming.blend(7).out_of_fold.values[:, 0], read_stored_values(run, "cv_stacking"))


def test_a_clearly_better_result_is_shipped_whatever_it_costs(project, monkeypatch):
    monkeypatch.setattr(recommendation, "_LIMIT", Footprint(20_000, 1e6))  # only the ridge model is within it
    run = project.fit(make_additive_frame(), base_models=["ridge", FOREST], strategies=[])
    assert run.best == run.recommended == "rf"


def test_a_slightly_worse_result_is_shipped_only_if_the_best_exceeds_the_limits(project, monkeypatch):
    data = make_table("regression", 2000).assign(
        y=lambda frame: frame.x0 + frame.x1 / 4 + np.random.default_rng(1).normal(size=2000)
    )
    models = [{"model": "ridge", "name": "folds"}, {"model": "ridge", "name": "small", "refit": True}]
    models[1]["preprocess"] = {"columns": ["x0"]}
    run = project.fit(data, base_models=models, strategies=[])
    results = get_results(run)
    assert 1.01 < results["small"]["cv"]["rmse"] / results["folds"]["cv"]["rmse"] < 1.05
    assert run.best == run.recommended == "folds"
    monkeypatch.setattr(recommendation, "_LIMIT", Footprint(results["folds"]["footprint"]["bytes"] - 10, 1e6))
    assert project.fit(data, base_models=models, strategies=[]).recommended == "small"


@pytest.mark.slow
def test_a_blend_over_the_limits_keeps_some_fold_fits_and_is_scored_as_saved(project, monkeypatch):
    pytest.importorskip("onnxruntime")
    data = make_additive_frame(900)
    project.write("test.csv", data[700:])
    models = [
        {"model": "knn", "refit": False, "params": {"n_neighbors": 30}, "preprocess": {"columns": ["x0", "x1"]}},
        COMPLEMENTARY_MODELS[1],
    ]
    keys = {"base_models": models, "strategies": ["cv_stacking"], "folds": 6}
    full = project.fit(data[:700], {"test_path": "test.csv"}, **keys)
    limit = Footprint(get_results(full)["cv_stacking"]["footprint"]["bytes"] * 0.4, 1e6)
    monkeypatch.setattr(recommendation, "_LIMIT", limit)
    run = project.fit(data[:700], {"test_path": "test.csv"}, **keys)
    row, best = get_results(run)[run.recommended], get_results(run)["cv_stacking"]
    assert (run.best, run.recommended, row["members"]) == ("cv_stacking", "slim_blend", ["knn", "step"])
    assert row["footprint"]["bytes"] <= limit.bytes
    assert row["fits"] < best["fits"] == 12
    assert row["cv"] == best["cv"]
    errors = run.predict(data[700:], "recommended") - data.y[700:].to_numpy()
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(row["test"]["rmse"], rel=1e-9)
    assert row["test"]["rmse"] != best["test"]["rmse"]
    card = run.ship("model")
    assert (sorted(card["members"]), card["training_rows_in"]) == (["knn", "step"], ["knn"])


def test_without_a_verdict_the_output_still_says_what_to_ship(project):
    data = make_table("regression", 400).assign(y=lambda frame: frame.x0 + np.random.default_rng(0).normal(size=400))
    equivalent_models = [{"model": "ridge", "name": "folds"}, {"model": "ridge", "name": "once", "refit": True}]
    run = project.fit(data, base_models=equivalent_models, strategies=[])
    assert (run.best, run.recommended) == ("folds", "once")
    assert "Use folds for the top score. Ship once. Its score is nearly as good. It needs about 33%" in " ".join(
        repr(run).split()
    )


def test_a_forecast_ships_a_blend(project):
    data = make_additive_frame().assign(day=np.arange(600))
    lines = [{"model": name} for name in ("ridge", "linear_regression", "lasso")]
    run = project.fit(data, {"time": "day"}, base_models=lines)
    assert run.best == "cv_stacking"
    assert sum(weight > 0 for weight in get_results(run)[run.recommended]["weights"].values()) >= 2


def test_footprints_count_what_the_run_stores(project):
    models = [FOREST, LIGHTGBM, XGBOOST, "knn", "svm", {"model": "net", "params": {"steps": 20}}]
    run = project.fit(make_table("regression"), {"test_size": 0}, base_models=models, strategies=[], folds=2)
    expected = {
        "rf": lambda fit: Footprint.from_trees(8, len(fit.trees.thresholds)),
        "lightgbm": lambda fit: Footprint.from_trees(15, len(fit.trees.thresholds)),
        "xgboost": lambda fit: Footprint.from_trees(8, len(fit.trees.thresholds)),
        "knn": lambda fit: Footprint.from_stored_rows(100, 4),
        "svm": lambda fit: Footprint.from_stored_rows(len(fit.points), 5),
        "net": lambda fit: Footprint.from_weights(5 * 128 + 129 * 128 + 129),
    }
    for name, count in expected.items():
        keys = load_model(run.folder / get_results(run)[name]["file"]).sources
        fits = [load_model(run.folder / f"models/fits/{key}.pkl") for key in keys]
        model_bytes = sum(count(fit.estimator).bytes for fit in fits)
        assert model_bytes <= get_results(run)[name]["footprint"]["bytes"] <= model_bytes + 4000, (
            name
        )  # the rest is preprocessing


def test_a_run_of_format_1_recommends_what_its_verdict_named():
    run = stackrun.load(ROOT / "tests/format1/run")
    assert run.recommended == runs.get_result(run.report, "recommended")["name"] == "ridge"
    assert "Ship ridge" in repr(run)


def test_the_seeds_of_a_refitted_member_can_be_thinned(project, monkeypatch):
    monkeypatch.setattr("stackrun.evaluation.recommendation._LOSS_PER_DOUBLING", 1.0)
    forest = {"model": "extra_trees_full", "params": {"n_estimators": 30}, "seeds": 4}
    data = make_table("regression", 300)
    run = project.fit(data, base_models=[forest, "decision_tree"], strategies=["nnls"])
    results = get_results(run)
    assert run.recommended == "slim_blend"
    assert results["slim_blend"]["fits"] < results["extra_trees_full"]["fits"] == 4
    assert np.ptp(run.predict(data, "recommended")) > 1
