import jsonschema
import pytest
import yaml
from support import ROOT, get_scores, make_table

import stackrun
from stackrun.config.document import Document, to_yaml
from stackrun.config.loading import load_config

HEAD = "dataset: {builtin: iris}\n"


def load_text(project, text, *overrides):
    return load_config(project.directory / project.write("c.yaml", text), overrides)


def test_scalars_are_read_as_typed(project):
    config = load_text(
        project,
        "name: 010\ndataset: {path: a.csv, target: no, positive: yes}\nrefit: yes\n"
        "base_models:\n- {model: lightgbm, params: {learning_rate: 1e-3, a: 010, b: '7', c: None, d: no}}",
    )
    assert (config.name, config.dataset.target, config.dataset.positive, config.refit) == ("010", "no", "yes", True)
    assert config.base_models[0].params == {"learning_rate": 0.001, "a": 10, "b": "7", "c": None, "d": "no"}


@pytest.mark.parametrize("value", ["1e-3", "010", "None", "no", "true", "~", 1e-7, 10, None, True, "a: b", "이름"])
def test_a_written_parameter_reads_back_the_same(value):
    assert Document("f", {}).read(to_yaml({"params": {"p": value}})) == {"params": {"p": value}}


def test_merges_work(project):
    text = "base_models:\n- &a {model: knn, name: a, params: {p: 1}}\n- {<<: *a, name: b}\n"
    assert [(spec.name, spec.params) for spec in load_text(project, HEAD + text).base_models] == [
        ("a", {"p": 1}),
        ("b", {"p": 1}),
    ]


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("folds: 3\nbase_models: [knn]\nfolds: 4", ["line 4", "line 2", "twice"]),
        ("base_models: [knn]\nfold: 7", ["c.yaml, line 3", "'fold'", "'folds'"]),
        ("base_model: [knn]", ["line 2", "'base_models'"]),
        ("base_models:\n- knn\n- random_forrest", ["line 4", "'random_forrest'", "'random_forest'"]),
        *(
            (f"base_models:\n- model: {model}\n  params:\n    max_dept: 3", ["line 5", "'max_dept'", "'max_depth'"])
            for model in ("random_forest", "xgboost", "lightgbm", "sklearn.tree.DecisionTreeClassifier")
        ),
        (
            "base_models:\n- {model: bagging, params: {estimator: {model: knn, params: {n_neighbor: 3}}}}",
            ["'n_neighbors'"],
        ),
        ("base_models:\n- {model: knn, params: {n_neighbors: -1}}", ["line 3", "n_neighbors", "-1"]),
        ("base_models: [knn]\nfolds: five", ["line 3", "'five'", "integer"]),
        ("base_models: [knn]\nfolds: 1", ["line 3", "2"]),
        ("base_models: [knn]\nfolds: 500", ["line 3", "500 folds"]),
        ("base_models: [knn]\nevaluation: nestd", ["line 3", "'nested'"]),
        ("base_models: [knn]\nmetric: acuracy", ["line 3", "'accuracy'"]),
        ("base_models: [knn]\nmetric: rmse", ["line 3", "multiclass"]),
        ("base_models: [knn]\nmetric: sklearn.metrics.f1_score", ["line 3", "make_scorer"]),
        ("base_models: [knn, knn]", ["'knn' is taken"]),
        ("base_models: []", ["base_models"]),
        ("base_models: [lasso]", ["cannot be used for classification"]),
        ("base_models: [sklearn.linear_model.Ridge]", ["cannot be used for"]),
        ("base_models: [nowhere.Model]", ["pip install nowhere"]),
        ("base_models: [knn]\nstrategies: [soft_vote]", ["line 3", "'soft_voting'"]),
        ("base_models: [knn]\nstrategies: [{strategy: nnls, models: [kn]}]", ["'knn'"]),
        ("base_models: [knn]\nstrategies: [{strategy: nnls, stack_on: labels}]", ["no option 'stack_on'"]),
        ("base_models: [knn]\nstrategies: [{strategy: soft_voting, weights: [1, 2]}]", ["1 weights"]),
        ("base_models: [knn]\nmeta_model: logistic_regresion", ["line 3", "'logistic_regression'"]),
        ("base_models: [knn]\nstrategies: [nnls]\nmeta_model: ridg", ["line 4", "'ridge'"]),
        ("base_models: [knn\nfolds: 3", ["not valid YAML"]),
        ("base_models:\n\t- knn", ["line 3", "tab"]),
        ("base_models: !!python/object/apply:print [1]", ["line 2", "tag"]),
        ("base_models: " + "[" * 50 + "]" * 50, ["nesting", "limit"]),
        ("base_models: " + "[" * 5000, ["nesting", "limit"]),
        ("base_models: &a [*a]", ["nesting", "limit"]),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)),
            ["aliases", "limit"],
        ),
        ("#" * 1_000_001, ["limit"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_an_invalid_config_is_rejected_before_any_work(project, text, expected_words):
    assert project.run_cli("fit", project.write("c.yaml", HEAD + text)).assert_failed(*expected_words)
    assert not (project.directory / "runs").exists()


def test_an_import_path_that_is_not_an_estimator_is_never_called(project):
    text = "base_models: [{model: os.mkdir, params: {path: made}}]"
    assert project.run_cli("fit", project.write("c.yaml", HEAD + text)).assert_failed(
        "not a scikit-learn-compatible class"
    )
    assert not (project.directory / "made").exists()


def test_set_reaches_any_key(project):
    config = load_text(
        project,
        HEAD + "folds: 4\nbase_models: [knn, {model: xgboost, name: x}]",
        *("folds.shuffle=false", "base_models.0.params.p=1", "base_models.x.params.eta=1e-2", "strategies=[nnls]"),
    )
    assert (config.folds.count, config.folds.shuffle, config.strategies[0].strategy) == (4, False, "nnls")
    assert [spec.params for spec in config.base_models] == [{"p": 1}, {"eta": 0.01}]


@pytest.mark.parametrize(
    ("override", "word"), [("fold=3", "'folds'"), ("folds", "KEY=VALUE"), ("base_models.7.name=a", "no entry")]
)
def test_a_bad_override_is_named(project, override, word):
    assert project.run_cli("fit", project.write_config(), "--set", override).assert_failed(f"--set {override}", word)


def test_the_stored_config_reruns_from_anywhere(project, monkeypatch):
    models = [{"model": "knn", "params": {"n_neighbors": 3}, "preprocess": {"scaler": "robust"}}, "ridge"]
    first = project.fit(make_table(mixed=True), base_models=models, seed=3)
    monkeypatch.chdir(first.folder)
    again = stackrun.load(project.run_cli("fit", "config.yaml", "--json").parse_json()["run_dir"])
    assert get_scores(again) == get_scores(first)
    assert again.report["config"] == first.report["config"]
    changed = stackrun.load(
        project.run_cli("fit", "config.yaml", "--json", "--set", "meta_model=knn").parse_json()["run_dir"]
    )
    assert get_scores(changed)["cv_stacking"] != get_scores(first)["cv_stacking"]


def test_the_json_schema_accepts_the_examples_and_rejects_invalid_keys(project):
    schema = project.run_cli("schema").parse_json()
    for path in (ROOT / "configs").glob("*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text("utf-8")), schema)
    jsonschema.validate({"dataset": {"path": "a", "target": 1}, "base_models": "auto"}, schema)
    for invalid_keys in ({"fold": 3}, {"folds": "many"}, {"base_models": [{"modle": "knn"}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"dataset": {"builtin": "iris"}, "base_models": ["knn"]} | invalid_keys, schema)
