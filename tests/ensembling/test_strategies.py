import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import rankdata
from sklearn import metrics
from sklearn.linear_model import LinearRegression
from support import FOREST, TASKS, get_linear_model, get_results, make_table, read_stored_values

from stackrun.core.predictions import Predictions, softmax
from stackrun.core.task import Targets
from stackrun.ensembling.strategies.log_pool import fit_pool
from stackrun.ensembling.strategies.nnls import solve_simplex_weights


@pytest.mark.parametrize("task", TASKS)
def test_the_default_strategies_share_the_fold_fits(project, task):
    run = project.fit(make_table(task), base_models=[FOREST, get_linear_model(task)])
    expected = {"cv_stacking", "blending", "soft_voting", "greedy", "nnls"} | (
        {"hard_voting"} if task != "regression" else set()
    )
    assert {name for name, row in get_results(run).items() if row["kind"] == "strategy"} == expected
    assert run.report["fits"] == {"computed": 6, "cached": 0}
    assert len(list((run.folder / "models" / "fits").iterdir())) == 6


@pytest.mark.parametrize("seed", range(5))
def test_simplex_weights_equal_a_general_solvers(seed):
    errors = np.random.default_rng(seed).normal(size=(4, 30)) * [[1], [2], [1], [5]] + np.arange(30) / 15
    gram = errors @ errors.T
    sums_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    solved = minimize(
        lambda weights: weights @ gram @ weights,
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints=sums_to_one,
        tol=1e-12,
    )
    np.testing.assert_allclose(solve_simplex_weights(gram), solved.x, atol=1e-5)


def test_the_log_pool_recovers_true_weights():
    rng = np.random.default_rng(0)
    first, second, noise = (softmax(rng.normal(size=(20_000, 3))) for _ in range(3))
    probabilities = softmax(1.5 * np.log(first) + 0.5 * np.log(second) - 0.3 * np.log(noise))
    target = (rng.random((20_000, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    pool = fit_pool(
        [Predictions(values, "probabilities") for values in (first, second, noise)], Targets(target, ("a", "b", "c"))
    )
    np.testing.assert_allclose(pool.weights, [1.5, 0.5, 0], atol=0.06)
    assert pool.weights[2] == 0


def test_greedy_finds_members_whose_errors_cancel(project):
    data = make_table("regression", 300).assign(y=lambda frame: frame.x0 + frame.x1)
    models = [{"model": "ridge", "name": name, "preprocess": {"columns": [name]}} for name in ("x0", "x1", "x2")]
    run = project.fit(data, base_models=models, strategies=["greedy", "cv_stacking"])
    assert get_results(run)["greedy"]["weights"] == pytest.approx({"x0": 0.5, "x1": 0.5, "x2": 0}, abs=0.12)
    assert get_results(run)["cv_stacking"]["cv"]["r2"] > 0.95


def test_members_with_no_weight_are_not_loaded(project):
    useless = {"model": "decision_tree", "name": "useless", "preprocess": {"columns": ["x3"]}}
    data = make_table("regression").assign(y=lambda frame: frame.x0)
    run = project.fit(data, base_models=["linear_regression", useless], strategies=["nnls"])
    assert get_results(run)["nnls"]["weights"]["useless"] == 0
    for path in (run.folder / "models" / "fits").iterdir():
        if b"DecisionTree" in path.read_bytes():
            path.unlink()
    np.testing.assert_allclose(run.predict(data, "nnls"), data.y, atol=1e-6)


def test_blending_is_fitted_on_one_fold(project):
    data = make_table("regression")
    run = project.fit(
        data, {"test_size": 0}, base_models=["ridge", "knn"], meta_model="linear_regression", strategies=["blending"]
    )
    last = (run.out_of_fold["fold"] == 2).to_numpy()
    oracle = LinearRegression().fit(
        np.c_[read_stored_values(run, "ridge"), read_stored_values(run, "knn")][last], data.y[last]
    )
    np.testing.assert_allclose(list(get_results(run)["blending"]["weights"].values()), oracle.coef_)


def test_ranks_are_averaged_and_one_row_ranks_as_in_a_batch(project):
    data = make_table(rows=600)
    run = project.fit(data, {"test_size": 0}, base_models=["knn", "logistic_regression"], metric="roc_auc")
    ranks = sum(rankdata(read_stored_values(run, name)[:, 1]) for name in ("knn", "logistic_regression"))
    fold = run.out_of_fold["fold"].to_numpy()
    expected = np.mean([metrics.roc_auc_score(data.y[fold == index], ranks[fold == index]) for index in range(3)])
    assert get_results(run)["rank_averaging"]["cv"]["roc_auc"] == pytest.approx(expected, abs=0.005)
    np.testing.assert_allclose(
        run.predict_proba(data[5:6], "rank_averaging"), run.predict_proba(data, "rank_averaging")[5:6]
    )


def test_a_stack_fitted_on_test_rows_is_marked_leaky_and_never_selected(project):
    leak = {"strategy": "naive_stacking", "name": "leak", "meta_rows": "test", "meta_model": "decision_tree"}
    run = project.fit(base_models=["knn", "logistic_regression"], strategies=[leak])
    row = get_results(run)["leak"]
    assert (row["test"]["accuracy"], row["cv"], row["leaky"], row["ranked"], run.verdict) == (
        1,
        None,
        True,
        False,
        None,
    )
    views = [project.run_cli("compare", "--format", form).out for form in ("table", "markdown")]
    views += [(run.folder / "report.txt").read_text("utf-8"), run.write_html().read_text("utf-8"), run._repr_html_()]
    assert all("leak (leaky)" in view for view in views)
    assert "leaky" in project.run_cli("predict", "latest", "train.csv", "--use", "leak").err


@pytest.mark.parametrize("evaluation", ["cross_fit", "nested"])
def test_a_further_level_is_ranked_only_under_nested_evaluation(project, evaluation):
    strategies = [
        "nnls",
        {"strategy": "cv_stacking", "meta_model": FOREST},
        {"strategy": "greedy", "models": ["nnls", "cv_stacking", "knn"]},
    ]
    run = project.fit(base_models=["knn", "ridge"], strategies=strategies, evaluation=evaluation)
    assert get_results(run)["greedy"]["ranked"] == (evaluation == "nested")
    assert np.mean(run.predict(make_table(seed=1), "greedy") == make_table(seed=1).y) > 0.7


@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy", "mcc"])
def test_a_tuned_threshold_improves_the_score_with_a_rare_class(project, metric):
    data = (
        make_table("regression", 2500)
        .assign(y=lambda frame: np.where(frame.y + 2 * frame.x3 > 3.4, "rare", "usual"))
        .drop(columns="x3")
    )
    run = project.fit(
        data, {"positive": "rare"}, base_models=["logistic_regression"], strategies=["cv_stacking"], metric=metric
    )
    results = get_results(run)
    for name in ("logistic_regression+threshold", "cv_stacking"):
        assert results[name]["cv"][metric] > results["logistic_regression"]["cv"][metric] + 0.05
        assert results[name]["threshold"] < 0.4
    assert run.verdict["outcome"] == "tie"  # the gain is the threshold's, not the stack's


def test_passthrough_gives_the_meta_model_encoded_text_columns(project):
    data = make_table(mixed=True).assign(y=lambda frame: np.where(frame.colour == "red", "a", "b"))
    uninformed = {"model": "knn", "preprocess": {"columns": ["x0"]}}
    run = project.fit(data, base_models=[uninformed], strategies=[{"strategy": "cv_stacking", "passthrough": True}])
    assert get_results(run)["cv_stacking"]["test"]["accuracy"] == 1


def test_a_users_scorer_ranks_with_its_natural_sign(project):
    project.write(
        "my_scoring.py",
        "from sklearn.metrics import make_scorer, median_absolute_error, fbeta_score\n"
        "median = make_scorer(median_absolute_error, greater_is_better=False)\n"
        "f2 = make_scorer(fbeta_score, beta=2, pos_label='a')\n",
    )
    data = make_table("regression")
    run = project.fit(
        data, {"test_size": 0}, base_models=["ridge", "decision_tree"], metric="my_scoring.median", strategies=["nnls"]
    )
    row = get_results(run)["ridge"]
    assert row["cv"]["my_scoring.median"] == pytest.approx(
        metrics.median_absolute_error(data.y, read_stored_values(run, "ridge"))
    )
    assert row["cv_interval"]["my_scoring.median"][0] < row["cv"]["my_scoring.median"]
    assert run.best != "decision_tree"
    run = project.fit(make_table(), {"test_size": 0}, metric="my_scoring.f2", strategies=[])
    expected = metrics.fbeta_score(make_table().y, run.out_of_fold["prediction:decision_tree"], beta=2, pos_label="a")
    assert get_results(run)["decision_tree"]["cv"]["my_scoring.f2"] == pytest.approx(expected)
