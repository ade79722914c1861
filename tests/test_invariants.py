"""The invariants that docs/contributing.md lists."""

import ast
import pickletools
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics
from support import (
    FOREST,
    LIGHTGBM,
    ROOT,
    TASKS,
    XGBOOST,
    get_linear_model,
    get_results,
    get_scores,
    make_table,
    read_stored_values,
)

import stackrun
from stackrun.execution import scheduler

STRATEGY_NAMES = [
    "cv_stacking",
    "naive_stacking",
    "blending",
    "hard_voting",
    "soft_voting",
    "greedy",
    "nnls",
    "log_pool",
]


@pytest.mark.slow
def test_test_labels_change_nothing_but_test_scores(project):
    keys = {"base_models": [FOREST, "ridge", "lightgbm_quick"], "strategies": STRATEGY_NAMES, "metric": "f1"}
    test, runs = make_table(rows=60, seed=1, mixed=True), []
    for labels in (test.y, test.y[::-1].to_numpy(), ["z", *test.y[1:]]):
        project.write("test.csv", test.assign(y=labels))
        runs.append(project.fit(make_table(mixed=True), {"test_path": "test.csv"}, **keys))
    for other in runs[1:]:
        assert other.best == runs[0].best
        for name, row in get_results(runs[0]).items():
            assert get_results(other)[name]["cv"] == row["cv"]
            np.testing.assert_array_equal(
                *(read_stored_values(run, name, "test_predictions") for run in (runs[0], other))
            )
    assert get_results(runs[1])["rf"]["test"] != get_results(runs[0])["rf"]["test"]


def test_every_result_scores_at_chance_on_random_labels(project):
    random = np.random.default_rng(0)
    data = make_table(rows=600).assign(y=random.choice(["a", "b"], 600), code=random.integers(300, size=600))
    data = data.join(make_table(rows=600, seed=1).drop(columns="y").add_prefix("more_"))
    models = [
        {"model": "knn", "params": {"n_neighbors": 1}},
        {"model": "decision_tree", "preprocess": {"select": 3}, "calibrate": True},
        "svm",
        "lightgbm_quick",
    ]
    flexible = {"strategy": "cv_stacking", "name": "flexible", "meta_model": "decision_tree"}
    run = project.fit(
        data,
        {"categories": ["code"]},
        base_models=models,
        strategies=[*STRATEGY_NAMES, flexible],
        metric="balanced_accuracy",
    )
    for name, row in get_results(run).items():
        assert abs(row["cv"]["balanced_accuracy"] - 0.5) < 0.07, name
    assert run.verdict["outcome"] == "tie"
    assert "No result is clearly better" in str(run.report["warnings"])


@pytest.mark.slow
def test_numbers_are_the_same_for_any_jobs_backend_or_cache_state(project, monkeypatch):
    models = [FOREST, LIGHTGBM, XGBOOST, "svm", "lightgbm_random", {"model": "net", "params": {"steps": 200}}]
    config = project.write_config(make_table("multiclass", mixed=True), base_models=models, strategies=STRATEGY_NAMES)

    def fit(*options):
        return stackrun.load(project.run_cli("fit", config, "--json", *options).parse_json()["run_dir"])

    runs = [fit("--jobs", 1, "--no-cache")]
    for name in ("_REUSE_SECONDS", "_SPAWN_SECONDS"):
        monkeypatch.setattr(scheduler, name, 0)
    runs += [fit("--jobs", 2), fit()]
    runs.append(
        stackrun.load(project.run_process("fit", config, "--json", "--no-cache").parse_json()["run_dir"])
    )  # it forks
    assert runs[2].report["fits"]["computed"] == 0
    assert all(get_scores(run) == get_scores(runs[0]) for run in runs[1:])


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_a_moved_run_alone_gives_the_reported_test_scores(project, task, refit):
    test = make_table(task, 80, seed=1, mixed=True)
    project.write("test.csv", test)
    strategies = [name for name in STRATEGY_NAMES if task != "regression" or name not in ("hard_voting", "log_pool")]
    if task != "regression":
        strategies.append({"strategy": "cv_stacking", "name": "labels", "stack_on": "labels", "passthrough": True})
    models = [FOREST, "svm", get_linear_model(task), "lightgbm_quick"]
    run = project.fit(
        make_table(task, mixed=True), {"test_path": "test.csv"}, base_models=models, strategies=strategies, refit=refit
    )
    shutil.move(run.folder, "moved")
    shutil.rmtree("runs")
    (project.directory / "train.csv").unlink()
    for name, row in get_results(run).items():
        if task == "regression":
            predicted = project.run_cli("predict", "moved", "test.csv", "--use", name).parse_csv().y.astype(float)
            assert metrics.root_mean_squared_error(test.y, predicted) == pytest.approx(row["test"]["rmse"])
        else:
            predicted = project.run_cli("predict", "moved", "test.csv", "--use", name, "--proba").parse_csv()
            assert metrics.accuracy_score(test.y, predicted.y) == pytest.approx(row["test"]["accuracy"]), name
            assert metrics.log_loss(test.y, predicted.iloc[:, 1:].astype(float)) == pytest.approx(
                row["test"]["log_loss"]
            )


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["models"], ["compare"], ["fit", "--help"]])
def test_light_commands_import_nothing_heavy(project, arguments):
    project.fit()
    command = [sys.executable, "-X", "importtime", "-m", "stackrun", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "sklearn", "polars", "joblib", "yaml"}


def test_reading_results_never_unpickles(project):
    run = project.fit()
    for path in run.folder.rglob("*.pkl"):
        path.write_bytes(b"not a pickle")
    for command in (["compare"], ["report", "latest"], ["export", "latest"]):
        assert project.run_cli(*command).status == 0
    assert project.run_cli("predict", "latest", "train.csv").assert_failed("damaged")


@pytest.mark.slow
def test_pickles_name_no_module_that_only_trains(project):
    models = [FOREST, XGBOOST, "svm", "lightgbm_quick", {"model": "net", "params": {"steps": 50}}]
    models.append({"model": "knn", "preprocess": {"derive": "all"}})
    models.append({"model": "ridge", "preprocess": {"encode": "frame", "columns": "x0"}})
    data = make_table(mixed=True).assign(
        tags=[f"t{i % 5}|u{i % 7}" for i in range(200)], day=np.arange(200).astype("datetime64[D]")
    )
    data["note"] = [f"word{i % 11} and word{i % 13}" for i in range(200)]
    run = project.fit(data, {"texts": ["note"]}, base_models=models, meta_model="ridge", strategies=STRATEGY_NAMES)
    words = {
        word
        for path in run.folder.rglob("*.pkl")
        for _, word, _ in pickletools.genops(path.read_bytes())
        if isinstance(word, str)
    }
    packages = {word.split(".")[1] for word in words if word.startswith("stackrun.")}
    assert packages == {"core", "features", "model"}


LAYERS = [
    "cli",
    "api estimators",
    "deployment",
    "workflow",
    "monitoring explanation conformal",
    "evaluation",
    "search",
    "ensembling",
    "execution",
    "inference",
    "learners",
    "features",
    "model",
    "onnx",
    "io",
    "schema",
    "metrics",
    "user_code",
    "core",
    "report",
    "config runs",
    "errors limits",
]


def test_each_module_imports_only_from_the_layers_below_it():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    entry_points = {ROOT / "stackrun" / name for name in ("__init__.py", "__main__.py")}
    violations = []
    for path in set((ROOT / "stackrun").rglob("*.py")) - entry_points:
        importer = path.relative_to(ROOT / "stackrun").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("stackrun"):
                module_path = ROOT.joinpath(*node.module.split("."))
                assert module_path.with_suffix(".py").exists() or (module_path / "__init__.py").exists(), node.module
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    if name not in (importer, "__version__") and depth[name] <= depth[importer]:
                        violations.append(f"{path.relative_to(ROOT)} imports {node.module}")
    assert not violations, "\n".join(sorted(violations))


@pytest.mark.slow
def test_predicting_loads_nothing_that_trains(project):
    net = {"model": "net", "params": {"steps": 20}}
    models = [LIGHTGBM, XGBOOST, FOREST, net, "logistic_regression"]
    project.fit(
        make_table(mixed=True),
        base_models=models,
        meta_model="ridge",
        strategies=["soft_voting", "cv_stacking"],
        folds=2,
    )
    commands = [
        ["predict", "latest", "train.csv", "--use", name, "--interval", "0.8"]
        for name in ("soft_voting", "cv_stacking")
    ]
    script = (
        f"import sys, stackrun.cli; assert not any(map(stackrun.cli.run_command, {commands})); "
        "print(*sys.modules, file=sys.stderr)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    stages = {name.split(".")[1] for name in loaded if name.startswith("stackrun.")}
    assert "inference" in stages
    assert not stages & {"workflow", "evaluation", "search", "ensembling", "execution", "learners", "onnx"}
    libraries = {"sklearn", "scipy", "pandas", "lightgbm", "xgboost", "onnx", "diskcache", "optuna", "distributed"}
    assert not libraries & set(loaded)
