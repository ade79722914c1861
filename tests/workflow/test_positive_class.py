"""The positive class follows the labels and the metric, and every command names it."""

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import average_precision_score, f1_score
from support import get_scores, read_parquet

import stackrun
from stackrun import InputError, StackClassifier
from stackrun.evaluation.training_data import read_training_data

MODEL = "logistic_regression"


def make_frame(rare_label="bad", common_label="good", rare_count=40):
    is_rare = np.arange(400) < rare_count
    signal = np.random.default_rng(0).normal(size=400) + 2 * is_rare
    return pd.DataFrame({"id": range(400), "x": signal.round(4), "y": np.where(is_rare, rare_label, common_label)})


def get_positive_label(project, frame, dataset=None, **keys):
    targets = project.prepare(frame, dataset, **keys).plan.targets
    return targets.classes[targets.positive]


@pytest.mark.parametrize(
    ("rare_label", "common_label", "metric", "expected"),
    [
        ("bad", "good", "f1", "bad"),
        ("fraud", "legit", "average_precision", "fraud"),
        ("spam", "ham", "f1", "spam"),
        ("1", "2", "f1", "1"),
        ("F", "M", "f1", "F"),
        ("bad", "good", "roc_auc", "good"),
        ("0", "1", "f1", "1"),
        ("-1", "1.0", "f1", "1.0"),
        ("False", "True", "f1", "True"),
        ("negative", "positive", "f1", "positive"),
        ("no", "Yes", "f1", "Yes"),
        ("Yes", "no", "accuracy", "Yes"),
    ],
)
def test_default_positive_class(project, rare_label, common_label, metric, expected):
    assert get_positive_label(project, make_frame(rare_label, common_label), metric=metric) == expected


def test_user_keys_weights_and_balanced_classes(project):
    assert get_positive_label(project, make_frame(), {"positive": "good"}, metric="f1") == "good"
    assert get_positive_label(project, make_frame(), {"order": ["bad", "good"]}, metric="f1") == "good"
    balanced = make_frame(rare_count=190)
    assert get_positive_label(project, balanced, metric="f1") == "good"
    weighted = balanced.assign(weight=np.where(balanced.y == "good", 20, 1))
    assert get_positive_label(project, weighted, {"weight": "weight"}, metric="f1", base_models=[MODEL]) == "bad"


@pytest.mark.parametrize(
    "keys",
    [
        {"threshold": 0.9},
        {"base_models": [{"model": "xgboost", "params": {"scale_pos_weight": 0.1}}]},
        {"base_models": [{"model": "xgboost", "tune": {"scale_pos_weight": [0.1, 0.2]}}]},
        {"base_models": [{"model": "lightgbm", "params": {"monotone_constraints": {"x": -1}}}]},
        {"meta_model": {"model": "xgboost", "params": {"scale_pos_weight": 0.1}}},
    ],
    ids=str,
)
def test_a_setting_that_the_default_would_invert_requires_the_key(project, keys):
    with pytest.raises(InputError, match=r"dataset\.positive.*'bad'.*'good'"):
        project.prepare(make_frame(), metric="f1", **keys)
    assert get_positive_label(project, make_frame(), {"positive": "bad"}, metric="f1", **keys) == "bad"
    assert get_positive_label(project, make_frame("spam", "ham"), metric="f1", **keys) == "spam"


def test_a_file_of_unlabelled_probabilities_requires_the_key(project):
    frame, dataset = make_frame(), {"id": "id", "test_size": 0}
    keys = {"metric": "f1", "base_models": [MODEL, {"oof": "oof.csv"}]}
    project.write("oof.csv", frame[["id"]].assign(y=0.9))
    with pytest.raises(InputError, match=r"dataset\.positive.*oof\.csv"):
        project.prepare(frame, dataset, **keys)
    project.write("oof.csv", frame[["id"]].assign(proba_good=0.9))
    assert get_positive_label(project, frame, dataset, **keys) == "bad"


def test_scores_thresholds_and_the_stored_config_use_the_minority(project):
    frame = make_frame()
    run = project.fit(frame, metric="average_precision", base_models=[MODEL])
    stored = pd.DataFrame(read_parquet(run.folder / "test_predictions.parquet"))
    is_bad, test_scores = stored.target == "bad", get_scores(run)[MODEL][1]
    expected = average_precision_score(is_bad, stored[f"proba:{MODEL}:bad"])
    assert test_scores["average_precision"] == pytest.approx(expected)
    assert test_scores["f1"] == pytest.approx(f1_score(is_bad, stored[f"prediction:{MODEL}"] == "bad"))
    predictions = project.run_cli("predict", "latest", "train.csv", "--proba", "--threshold", 0.2).parse_csv()
    assert (predictions.y == "bad").equals(predictions.proba_bad.astype(float) >= 0.2)
    assert read_training_data(run.folder).dataset.task.targets.positive == 0
    repeated = project.run_cli("fit", run.folder / "config.yaml", "--json", "--jobs", 1).parse_json()
    assert get_scores(stackrun.load(repeated["run_dir"])) == get_scores(run)


@pytest.mark.parametrize("positive", [None, "good"])
def test_the_estimator_selects_the_same_positive_class_as_fit(project, positive):
    frame = make_frame().drop(columns="id")
    run = project.fit(frame, {"test_size": 0, "positive": positive}, metric="f1", base_models=[MODEL])
    estimator = StackClassifier([MODEL], metric="f1", positive=positive, folds=3, n_jobs=1).fit(frame[["x"]], frame.y)
    assert estimator.positive_ == run.classes[run.report["data"]["positive"]] == (positive or "bad")
    assert estimator.report_["expected_score"] == pytest.approx(run.report["expected_score"])
    np.testing.assert_array_equal(estimator.predict(frame[["x"]]), run.predict(frame))


def test_the_estimator_validates_the_positive_class():
    frame = make_frame()
    X = frame[["x"]].to_numpy()
    assert StackClassifier([MODEL], positive=False, n_jobs=1).fit(X, frame.y == "bad").positive_ == np.False_
    with pytest.raises(InputError, match="no class 'bda'"):
        StackClassifier([MODEL], positive="bda").fit(X, frame.y)
    with pytest.raises(InputError, match="two classes"):
        StackClassifier([MODEL], positive=1).fit(X, frame.id % 3)
    with pytest.raises(InputError, match=r"threshold: 0\.3.*Set `positive`"):
        StackClassifier([MODEL], metric="f1", threshold=0.3).fit(X, frame.y)


def test_init_check_and_fit_name_the_positive_class(project):
    config = project.write_config(make_frame(), metric="f1")
    assert yaml.safe_load(project.run_cli("init", "train.csv", "--target", "y").out)["dataset"]["positive"] == "bad"
    assert "Positive class: bad" in project.run_cli("check", config).out
    assert "Positive class: bad" in project.run_cli("fit", config, "--jobs", 1).out
