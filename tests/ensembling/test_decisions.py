"""Decision rules: costs, tuned rules and fixed thresholds."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.metrics import make_scorer
from support import get_results, get_scores, make_table, read_stored_values

import stackrun
from stackrun.core.predictions import Predictions, softmax
from stackrun.core.task import Targets
from stackrun.core.thresholds import to_threshold
from stackrun.ensembling.decisions import fit_decision_rule
from stackrun.errors import InputError
from stackrun.metrics import get_metric_class
from stackrun.metrics.cost import Cost
from stackrun.metrics.scorer import ScorerMetric
from stackrun.model.ensemble import decide

COSTS = {"b": {"a": 500}, "a": {"b": 50}}
MODELS = ["logistic_regression", "naive_bayes"]
THREE_CLASS_COSTS = np.array([[0.0, 1, 4], [6, 0, 1], [20, 5, -2]])


def compute_total_cost(actual, predicted):
    return 500 * np.sum((actual == "b") & (predicted == "a")) + 50 * np.sum((actual == "a") & (predicted == "b"))


TOTAL = make_scorer(compute_total_cost, greater_is_better=False)
MEAN = make_scorer(
    lambda actual, predicted: compute_total_cost(actual, predicted) / len(actual), greater_is_better=False
)
PROFIT = make_scorer(lambda actual, predicted: 1000 - compute_total_cost(actual, predicted))
F2 = make_scorer(metrics.fbeta_score, beta=2, pos_label="b")
BALANCED = make_scorer(metrics.balanced_accuracy_score)


def make_calibrated_case(row_count, class_count=2, seed=0):
    rng = np.random.default_rng(seed)
    values = softmax(1.5 * rng.normal(size=(row_count, class_count)) - np.arange(class_count))
    target = (rng.random((row_count, 1)) > values.cumsum(axis=1)).sum(axis=1)
    return Predictions(values, "probabilities"), Targets(target, tuple("abcde"[:class_count]))


def create_scorer_metric(name, targets):
    return ScorerMetric(f"{__name__}.{name}", targets, InputError)


@pytest.mark.parametrize("positive", ["a", "b"])
def test_costs_give_the_theoretical_threshold_and_the_cheapest_constant(project, positive):
    data = make_table(rows=400).assign(w=np.random.default_rng(0).integers(1, 4, 400))
    run = project.fit(data, {"positive": positive, "weight": "w"}, base_models=MODELS, metric="cost", costs=COSTS)
    results, stored = get_results(run), run.out_of_fold
    assert run.report["threshold"] == pytest.approx(1 / 11 if positive == "b" else 10 / 11)
    for name in ("cv_stacking", "soft_voting", "logistic_regression+threshold"):
        predicted = stored[f"prediction:{name}"].to_numpy()
        np.testing.assert_array_equal(predicted == "b", read_stored_values(run, name)[:, 1] > 1 / 11)
        confusion = metrics.confusion_matrix(
            stored["target"], predicted, sample_weight=stored["weight"], normalize="all"
        )
        assert results[name]["cv"]["cost"] == pytest.approx(500 * confusion[1, 0] + 50 * confusion[0, 1])
    assert set(run.predict(data, "best_constant")) == {"b"}
    np.testing.assert_array_equal(*(run.predict_proba(data, MODELS[0] + suffix) for suffix in ("", "+threshold")))
    assert get_scores(stackrun.fit(run.folder / "config.yaml", jobs=1)) == get_scores(run)


def test_more_classes_get_the_least_expected_cost(project):
    costs = {
        true: dict(zip("abc", row.tolist(), strict=True)) for true, row in zip("abc", THREE_CLASS_COSTS, strict=True)
    }
    data = make_table("multiclass", 400)
    run = project.fit(data, base_models=["logistic_regression"], strategies=[], costs=costs)
    assert (run.report["metric"], run.best, run.report["threshold"]) == ("cost", "logistic_regression+threshold", None)
    np.testing.assert_array_equal(
        run.predict(data), np.array(list("abc"))[(run.predict_proba(data) @ THREE_CLASS_COSTS).argmin(1)]
    )
    assert project.run_cli("predict", "latest", "train.csv", "--threshold", 0.2).assert_failed("two classes")


@pytest.mark.parametrize("classes", [2, 3])
def test_the_rule_corrects_for_miscalibrated_probabilities(classes):
    truth, targets = make_calibrated_case(6000, classes)
    metric = Cost(THREE_CLASS_COSTS if classes == 3 else np.array([[0.0, 1], [10, 0]]))
    skewed = Predictions(softmax(np.log(truth.values) - 2 * np.arange(classes)), "probabilities")
    ideal = metric(targets, decide(truth, metric.costs))
    naive, tuned = (
        metric(targets, decide(skewed, rule)) for rule in (metric.costs, fit_decision_rule(skewed, targets, metric))
    )
    assert tuned - ideal < (naive - ideal) / 5


def test_calibrated_probabilities_usually_keep_the_bayes_threshold():
    metric = Cost(np.array([[0.0, 1], [10, 0]]))
    thresholds = [
        to_threshold(fit_decision_rule(*make_calibrated_case(1000, seed=seed), metric), 1) for seed in range(100)
    ]
    assert np.isclose(thresholds, 1 / 11).mean() >= 0.9


@pytest.mark.parametrize("name", ["TOTAL", "MEAN", "PROFIT"])
def test_a_scorer_that_adds_up_costs_decides_as_the_table_does(name):
    predictions, targets = make_calibrated_case(1000)
    assert to_threshold(
        fit_decision_rule(predictions, targets, create_scorer_metric(name, targets)), 1
    ) == pytest.approx(1 / 11)


@pytest.mark.parametrize("name", ["F2", "BALANCED"])
def test_any_other_scorer_gets_a_threshold_near_the_best(name):
    predictions, targets = make_calibrated_case(2000)
    metric = create_scorer_metric(name, targets)
    best = max(
        metric(targets, decide(predictions, np.array([threshold, 1 - threshold])))
        for threshold in np.arange(0.02, 0.6, 0.02)
    )
    assert metric.costs is None
    assert metric(targets, decide(predictions, fit_decision_rule(predictions, targets, metric))) > best - 0.005


def test_quadratic_kappa_gets_a_rule_for_ordered_classes():
    metric = get_metric_class("quadratic_kappa")()
    seen, targets = make_calibrated_case(3000, 5, seed=0)
    new, new_targets = make_calibrated_case(3000, 5, seed=1)
    labels = decide(new, fit_decision_rule(seen, targets, metric)).labels
    rule_score, argmax_score = (
        metrics.cohen_kappa_score(new_targets.values, predicted, weights="quadratic")
        for predicted in (labels, new.labels)
    )
    assert rule_score > argmax_score + 0.03


@pytest.mark.parametrize("positive", ["a", "b"])
def test_a_fixed_threshold_is_inclusive_and_applies_to_every_result(project, positive):
    data = make_table(rows=300)
    keys = {"base_models": ["knn", "svm", "logistic_regression"], "metric": "roc_auc", "refit": True}
    run = project.fit(data, {"positive": positive}, threshold=0.2, **keys)
    code = run.classes.index(positive)
    assert (run.predict_proba(data, "knn")[:, code] == 0.2).any()
    for name, row in get_results(run).items():
        if row["kind"] != "baseline":
            assert row["threshold"] == run.report["threshold"] == 0.2
            np.testing.assert_array_equal(
                run.predict(data, name) == positive, run.predict_proba(data, name)[:, code] >= 0.2
            )
            predicted = run.out_of_fold[f"prediction:{name}"].to_numpy()
            np.testing.assert_array_equal(predicted == positive, read_stored_values(run, name)[:, code] >= 0.2)
    assert run.predict_proba(data, "rank_averaging")[:, 1].std() > 0.33  # ranks would spread evenly, by 0.29
    plain = project.fit(data, {"positive": positive}, **keys)
    np.testing.assert_array_equal(plain.predict_proba(data, "cv_stacking"), run.predict_proba(data, "cv_stacking"))


def test_predict_takes_another_threshold_and_keeps_the_probabilities(project):
    data = make_table(rows=200)
    run = project.fit(data, base_models=MODELS, strategies=["nnls", "hard_voting"], costs=COSTS)
    default_labels, probabilities = run.predict(data, "nnls"), run.predict_proba(data, "nnls")[:, 1]
    printed = project.run_cli(
        "predict", "latest", "train.csv", "--use", "nnls", "--proba", "--threshold", 0.7
    ).parse_csv()
    np.testing.assert_allclose(printed["proba_b"].astype(float), probabilities)
    for labels in (
        printed["y"],
        run.predict(data, "nnls", threshold=0.7),
        run.predict(data.to_dict("records"), "nnls", threshold=0.7),
        run.predict_frame(data, use="nnls", threshold=0.7)["y"],
        run.predict_interval(data, use="nnls", threshold=0.7)["y"].to_numpy(),
    ):
        np.testing.assert_array_equal(labels == "b", probabilities >= 0.7)
    np.testing.assert_array_equal(run.predict(data, "nnls"), default_labels)
    is_likely = run.predict_proba(data, "hard_voting")[:, 1] >= 0.2
    np.testing.assert_array_equal(run.predict(data, "hard_voting", threshold=0.2) == "b", is_likely)
    for options, message in (
        (["7"], "between 0 and 1"),
        (["nan"], "between 0 and 1"),
    ):
        assert project.run_cli("predict", "latest", "train.csv", "--threshold", *options).assert_failed(message)


def test_the_threshold_shows_in_every_view(project):
    run = project.fit(base_models=MODELS, strategies=["nnls"], threshold=0.125)
    views = [project.run_cli("compare", "--format", form).out for form in ("table", "markdown", "json", "csv")]
    views += [(run.folder / "report.txt").read_text("utf-8"), repr(run), run._repr_html_(), run.table.write_csv()]
    assert ["0.125" in view for view in views] == [True] * len(views)


def test_without_a_rule_the_threshold_is_a_half_unless_the_model_has_its_own(project):
    assert project.fit(base_models=["logistic_regression"], strategies=[]).report["threshold"] == 0.5
    run = project.fit(base_models=["logistic_regression"], strategies=[], costs=COSTS, threshold=False)
    assert (run.best, run.report["threshold"]) == ("logistic_regression", 0.5)


def test_runs_with_other_costs_are_not_ranked_together(project):
    for cost in (500, 100):
        project.fit(strategies=[], costs=COSTS | {"b": {"a": cost}})
    assert {row["group"] for row in project.run_cli("compare", "--format", "json").parse_json()} == {1, 2}


def test_costs_beside_another_metric_are_reported_with_a_warning(project):
    run = project.fit(strategies=[], costs=COSTS, metric="roc_auc")
    assert "cost" in get_results(run)["decision_tree"]["test"]
    assert any("not the costs" in warning for warning in run.report["warnings"])


def test_a_label_that_costs_nothing_to_decide_gets_a_warning(project):
    run = project.fit(make_table("multiclass"), strategies=[], costs=COSTS)
    assert any("'c' is the cheapest decision" in warning for warning in run.report["warnings"])
    run = project.fit(make_table(), strategies=[], costs=COSTS)
    assert not any("cheapest decision" in warning for warning in run.report["warnings"])


def test_labels_in_costs_match_by_value_from_python():
    data = make_table(rows=300)
    stack = stackrun.StackClassifier(
        ["logistic_regression"], strategies=[], costs={True: {0: 10}, 0.0: {1: 1}}, n_jobs=1
    )
    stack.fit(features := data[["x0", "x1"]].to_numpy(), (data.y == "b").astype(int))
    np.testing.assert_array_equal(stack.predict(features), stack.predict_proba(features)[:, 1] > 1 / 11)


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("binary", {"metric": "cost"}, "needs a table of `costs`"),
        ("binary", {"costs": {"b": {"x": 1}}}, "costs.b.x: 'x' is not a class. The classes are a, b"),
        ("binary", {"costs": {"b": {"a": 1, "A": 2}}}, "given twice"),
        ("binary", {"costs": {"b": {"b": 5}}}, "no mistake costs more"),
        ("binary", {"costs": {"b": {"a": "much"}}}, "costs.b.a"),
        ("binary", {"costs": {"b": 5}}, "costs.b"),
        ("binary", {"threshold": 1.5}, "between 0 and 1"),
        ("multiclass", {"threshold": 0.1}, "two classes"),
        ("regression", {"costs": COSTS}, "costs are for classes"),
        ("regression", {"metric": "cost"}, "does not suit a regression task"),
    ],
)
def test_invalid_costs_and_thresholds_are_rejected(project, task, keys, message):
    assert project.try_fit(make_table(task), **keys).assert_failed(message)
