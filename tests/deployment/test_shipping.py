"""The shipped file is run as its users would run it: by onnxruntime alone, on inputs that stackrun never parsed."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from shipped_models import assert_ships, run_shipped_model
from support import FOREST, LIGHTGBM, TASKS, TRAINED_MODELS, get_linear_model, get_results, make_table

from stackrun.config.registry import MODELS, STRATEGIES
from stackrun.deployment.compiled_graph import compile_graph, open_session
from stackrun.deployment.inputs import dates
from stackrun.deployment.parity import iter_models_by_result
from stackrun.errors import InputError
from stackrun.features import calendar, tensor_rows
from stackrun.inference.predictor import Predictor
from stackrun.onnx import serialization, tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORDS = [
    "Good",
    "bad!",
    "\u039f\u0394\u039f\u03a3",
    "\u0130yi",
    "\u65e5\u672c\u8a9e",
    "x1",
    "(the)",
    "a_b",
    "\U0001f600",
]
USER_CLASS_SOURCE = "from sklearn.linear_model import Ridge\nclass Mine(Ridge):\n    pass\n"


def make_mixed_type_frame(task, rows=300, seed=0, text=False):
    rng, frame = np.random.default_rng(seed), make_table(task, rows, seed, mixed=True)
    shops = rng.integers(40 + 5 * seed, size=rows)  # later rows have new shops
    frame["shop"] = [f"s{shop}" for shop in shops]
    frame["sold"], frame["stock"] = rng.integers(30, size=(2, rows))
    # float32 cannot tell these apart. Integers of this size would be read as category codes.
    frame["stamp"] = 1.7e12 + 0.5 + rng.integers(50, size=rows) + 20 * (frame.x0 > 0)
    frame["when"] = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(1500 * 24, size=rows), "h")
    if task == "regression":
        frame["y"] += shops % 3
    if text:
        frame["note"] = [" ".join(rng.choice(WORDS, rng.integers(12))) for _ in range(rows)]
        frame["note"] += np.where(frame.x0 > 0, " fine", "")
        frame["tags"] = ["|".join(rng.choice(["Drama", "Sci Fi", "War", "Noir", "Crime"], 3)) for _ in range(rows)]
    return frame


def make_fast_model_spec(name):
    library = (MODELS[name].classifier or "").rpartition(".")[2]
    if library.startswith(("LGBM", "XGB", "RandomForest", "ExtraTrees", "AdaBoost", "GradientBoosting")):
        return {"model": name, "params": {"n_estimators": 8}}
    rounds = {"NetClassifier": "steps", "CatBoostClassifier": "iterations"}.get(library)
    rounds = rounds or ("max_iter" if library.startswith(("MLP", "Hist")) else None)
    return {"model": name, "params": {rounds: 20} if rounds else {}}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("task", TASKS)
def test_every_registry_model_matches_its_python_predictions(project, task, part):
    names = [name for name, entry in TRAINED_MODELS.items() if entry.get_class_path(task == "regression")][part::3]
    run = project.fit(
        make_mixed_type_frame(task), base_models=list(map(make_fast_model_spec, names)), strategies=[], folds=2
    )
    for name in names:
        assert_ships(project, run, name, make_mixed_type_frame(task, 150, seed=1))


@pytest.mark.parametrize(("task", "metric"), [("binary", "f1"), ("multiclass", "mcc"), ("regression", "rmsle")])
@pytest.mark.slow
def test_every_strategy_with_its_calibration_and_decision(project, task, metric):
    strategies = [name for name, entry in STRATEGIES.items() if task in entry.tasks]
    strategies += [
        {"strategy": "cv_stacking", "name": "with_features", "meta_model": get_linear_model(task), "passthrough": True},
        {"strategy": "soft_voting", "name": "deep", "models": ["nnls", "ridge"], "calibrate": task != "regression"},
    ]
    if task != "regression":
        strategies.append({"strategy": "cv_stacking", "name": "on_labels", "stack_on": "labels"})
    logged = {"model": "ridge"} | ({"target_transform": "log"} if task == "regression" else {})
    data, later = (
        make_mixed_type_frame(task, seed=seed).assign(y=lambda f: f.y.abs() if task == "regression" else f.y)
        for seed in (0, 1)
    )
    run = project.fit(
        data,
        {"positive": "a"} if task == "binary" else {},
        base_models=[LIGHTGBM, logged, "svm"],
        strategies=strategies,
        metric=metric,
    )
    for name in get_results(run):
        assert_ships(project, run, name, later)


@pytest.mark.parametrize("derive", [[], "all"])
@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.slow
def test_text_lists_and_derived_features(project, task, derive):
    models = [LIGHTGBM, "sparse_linear", "ridge", make_fast_model_spec("net_periodic")]
    settings = {"preprocess": {"derive": derive, "pairs": True}, "strategies": ["soft_voting"], "folds": 2}
    run = project.fit(make_mixed_type_frame(task, text=True), {"texts": ["note"]}, base_models=models, **settings)
    later = make_mixed_type_frame(task, 150, seed=1, text=True)
    later.loc[:5, "note"] = ["", " n/a ", "\xa0Good\xa0bad ", "\u03a3 a\u03a3. a\u03a3'b", "\U00020000 " * 1500, None]
    assert_ships(project, run, "soft_voting", later)
    onnx.checker.check_model(project.directory / "out" / "model.onnx")


@pytest.mark.slow
def test_only_an_unseen_level_is_tokenized(project):
    run = project.fit(make_mixed_type_frame("regression"), base_models=["sparse_linear"], strategies=[], folds=2)
    later = make_mixed_type_frame("regression", 150, seed=1)
    later.loc[:2, "shop"] = [" S1 ", "s1 s2", None]
    assert_ships(project, run, "sparse_linear", later)
    nodes = onnx.load(project.directory / "out" / "model.onnx").graph.node
    subgraph_nodes = [inner for node in nodes for attribute in node.attribute for inner in attribute.g.node]
    assert "Unique" in {node.op_type for node in subgraph_nodes} - {node.op_type for node in nodes}


@pytest.mark.parametrize("trend", ["level", "linear"])
def test_a_forecast_beyond_its_training_period(project, trend):
    data = make_mixed_type_frame("regression", 400).assign(
        y=lambda frame: frame.y + frame.when.dt.year + frame.when.dt.day_of_week
    )
    settings = {"base_models": [LIGHTGBM, "ridge"], "preprocess": {"trend": trend}, "strategies": ["soft_voting"]}
    run = project.fit(data, {"time": "when"}, **settings)
    assert_ships(project, run, "soft_voting", data.assign(when=data.when + pd.Timedelta(days=900)))


@pytest.mark.parametrize(
    "model",
    [
        {"model": "lightgbm", "params": {"n_estimators": 9, "objective": "poisson"}},
        {"model": "lightgbm", "params": {"n_estimators": 9, "boosting_type": "rf", "subsample": 0.5}},
        {"model": "xgboost", "params": {"n_estimators": 9, "objective": "reg:tweedie"}},
        {"model": "catboost", "params": {"iterations": 250, "depth": 3}},  # enough to combine categories
        {"model": "svm", "params": {"kernel": "poly"}},
        {"model": "ridge", "preprocess": {"scaler": "robust", "select": 6, "steps": ["sklearn.decomposition.PCA"]}},
        {"model": "mlp", "params": {"max_iter": 20, "activation": "tanh"}, "preprocess": {"scaler": "minmax"}},
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_settings_and_other_parts_of_scikit_learn(project, model):
    data, later = (
        make_mixed_type_frame("regression", seed=seed).assign(y=lambda frame: frame.y.abs()) for seed in (0, 1)
    )
    assert_ships(project, project.fit(data, base_models=[model | {"name": "it"}], folds=2), "it", later)


def test_another_class_of_scikit_learn_goes_through_skl2onnx(project):
    pytest.importorskip("skl2onnx", exc_type=ImportError)  # as where scikit-learn is too new for it
    run = project.fit(make_mixed_type_frame("regression"), base_models=["sklearn.linear_model.BayesianRidge"])
    assert_ships(project, run, "BayesianRidge", make_mixed_type_frame("regression", seed=1))


def test_rank_averaging_of_saturated_probabilities_ships(project):
    data = make_table(rows=400).assign(x3=lambda frame: frame.x3 + 7 * (frame.y == "b"))
    run = project.fit(data, base_models=["logistic_regression", "naive_bayes"], strategies=["rank_averaging"])
    assert_ships(project, run, "rank_averaging", data)
    scores, ranks = Predictor(run.folder, "rank_averaging").graph.nodes["rank_averaging"].combiner.ranks[1]
    assert np.abs(np.interp(scores * (1 - 1e-14), scores, ranks) - ranks).max() < 1e-4


def test_no_registry_model_needs_skl2onnx(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "skl2onnx", None)
    models = [
        "knn",
        "svm",
        "naive_bayes",
        make_fast_model_spec("mlp"),
        "sklearn.discriminant_analysis.LinearDiscriminantAnalysis",
    ]
    run = project.fit(
        make_table(), base_models=models, strategies=[{"strategy": "soft_voting", "models": [*models[:3], "mlp"]}]
    )
    assert_ships(project, run, "soft_voting", make_table(seed=1))
    output = project.run_cli("ship", "latest", "--out", "out", "--use", "LinearDiscriminantAnalysis")
    assert output.assert_failed("uses LinearDiscriminantAnalysis")


def test_cells_are_interpreted_as_predict_interprets_them(project):
    def add_edge_cases(frame):
        flags = np.where(frame.x1 > 0, "TRUE", "FALSE")
        return frame.assign(
            x0=frame.x0 * 1e-60, x2=frame.x2.where(frame.index % 4 > 0, -200), flag=flags, y=frame.y + 1e9
        )

    run = project.fit(
        add_edge_cases(make_table("regression", mixed=True)), {"missing": [-200]}, base_models=[FOREST, "ridge"]
    )
    later = add_edge_cases(make_table("regression", seed=1, mixed=True))
    later.loc[:4, "colour"] = ["RED", " green", "NA", "purple", "Blue"]
    assert_ships(project, run, "soft_voting", later)


def test_categories_may_be_spelled_as_in_the_training_file(project):
    rng = np.random.default_rng(0)
    stores, grades = rng.integers(320, size=(2, 2500))
    data = pd.DataFrame(
        {
            "store": [f"{store}.0" for store in stores],
            "town": [f" town{grade}" if grade else "None" for grade in grades],
            "grade": np.array(["2.00", "ab   ", "x\xa0y", "E\u0301"])[grades % 4],
            "y": stores % 7 + grades % 4 + grades % 5 + rng.normal(size=2500),
        }
    )
    run = project.fit(data, {"categories": ["store"]}, base_models=["ridge"], folds=2)
    assert_ships(project, run, "ridge", data)


def test_durations_and_quantities_go_in_as_numbers(project):
    minutes, grams = np.random.default_rng(0).integers(1, 900, size=(2, 200))
    written = pd.DataFrame({"took": [f"{count // 60}h {count % 60}m" for count in minutes], "y": minutes + grams / 3})
    written["sold"], written["mass"] = [f"{count}k" for count in grams % 50], [f"{count} g" for count in grams]
    run = project.fit(written, base_models=["ridge"], folds=2)
    units = {column["name"]: column.get("unit") for column in run.ship("out")["inputs"]}
    assert units == {"took": "seconds", "sold": None, "mass": "g"}
    plain = pd.DataFrame({"took": 60 * minutes, "sold": 1000 * (grams % 50), "mass": grams})
    np.testing.assert_allclose(run_shipped_model(project.directory / "out", plain)["prediction"], run.predict(written))


@pytest.mark.slow
def test_a_text_that_training_saw_stays_on_its_side_of_a_split(project):
    """These two split at the very value of a training row."""
    data, models = (
        make_mixed_type_frame("multiclass", 800, text=True)[["note", "y"]],
        ["xgboost", "hist_gradient_boosting"],
    )
    run = project.fit(data, {"texts": ["note"]}, base_models=list(map(make_fast_model_spec, models)), folds=2)
    assert_ships(project, run, "soft_voting", data)

    predictor = Predictor(run.folder, "xgboost", 1)
    compile_graph(predictor)
    for _, model in iter_models_by_result(predictor.graph):
        model.encoder.blocks[-1][1].steps.pop()  # remove the rounding step
    with pytest.raises(InputError, match="could round"):
        compile_graph(predictor)


def test_a_column_may_have_the_name_of_an_output(project):
    data = make_table().rename(columns={"x0": "prediction", "x1": "prediction_"})
    run = project.fit(data, base_models=["logistic_regression"], folds=2)
    run.ship("out")
    outputs = run_shipped_model(project.directory / "out", data)
    assert list(outputs) == ["prediction__", "probabilities"]
    np.testing.assert_array_equal(outputs["prediction__"], run.predict(data))


def test_the_card_knows_of_training_rows_in_a_step_from_skl2onnx(project):
    pytest.importorskip("skl2onnx", exc_type=ImportError)
    step = {"transformer": "sklearn.decomposition.KernelPCA", "params": {"n_components": 2, "kernel": "poly"}}
    run = project.fit(
        make_table("regression"), base_models=[{"model": "ridge", "preprocess": {"steps": [step]}}], folds=2
    )
    assert run.ship("out")["training_rows_in"] == ["ridge"]


@pytest.mark.slow
def test_the_card_the_example_and_the_default(project):
    data = make_mixed_type_frame("binary").rename(columns={"x0": 'it\'s "x"\\'})
    run = project.fit(data, base_models=[{"model": "knn", "preprocess": {"drop": ["x3"]}}, LIGHTGBM])
    assert project.run_cli("ship", "latest", "--out", "out").status == 0
    card = json.loads((project.directory / "out/model.json").read_text("utf-8"))
    assert (card["result"], card["classes"], card["run"]) == (run.recommended, ["a", "b"], run.folder.name)
    assert card["cv"] == get_results(run)[run.recommended]["cv"]
    assert run.ship("out", use="lightgbm")["training_rows_in"] == []
    assert "holds training rows" in project.run_cli("ship", "latest", "--out", "out", "--use", "knn").out
    roles = {column["name"]: column["role"] for column in run.ship("out", use="knn")["inputs"]}
    assert (roles["when"], roles["shop"], roles["sold"], "x3" in roles) == ("date", "category", "number", False)
    printed = subprocess.run([sys.executable, "out/example.py"], capture_output=True, text=True, check=True).stdout
    assert printed.split()[:3:2] == ["prediction", "probabilities"]


def test_a_user_file_is_not_overwritten(project):
    project.fit()
    project.write("example.py", "mine")
    assert project.run_cli("ship", "latest", "--out", ".").assert_failed("example.py")
    assert (project.directory / "example.py").read_text() == "mine"


def test_a_mismatch_is_an_error_and_leaves_no_file(project, monkeypatch):
    project.fit(make_mixed_type_frame("regression"), base_models=["decision_tree", "ridge"])
    monkeypatch.setattr("stackrun.onnx.trees.round_to_float32", lambda matrix: matrix + 0.2)
    output = project.run_cli("ship", "latest", "--out", "out", "--use", "soft_voting")
    assert output.assert_failed("decision_tree differs from the Python prediction", "--use ridge", status=1)
    assert not (project.directory / "out").exists()


@pytest.mark.slow
def test_what_cannot_be_converted_is_named_with_what_can(project):
    project.write("mine.py", USER_CLASS_SOURCE)
    run = project.fit(make_table("regression"), base_models=["mine.Mine", LIGHTGBM, FOREST], strategies=["soft_voting"])
    output = project.run_cli("ship", "latest", "--out", "out", "--use", "soft_voting")
    assert output.assert_failed("the class Mine", "The best that can be shipped", "stackrun serve")
    assert set(run.ship("out", convertible=True)["members"]) <= {"lightgbm", "rf"}
    project.fit(base_models=["mine.Mine"])
    assert project.run_cli("ship", "latest", "--out", "other").assert_failed("the class Mine", "stackrun serve")


def test_only_results_that_read_a_feature_function_are_refused(project):
    project.write("ideas.py", "def both(frame):\n    return frame.assign(both=frame.x1 * (frame.x2 > 0))\n")
    models = ["ridge", {"model": "ridge", "name": "raw", "preprocess": {"drop": ["both"]}}]
    run = project.fit(make_table("regression"), base_models=models, features=["ideas.both"])
    assert project.run_cli("ship", "latest", "--out", "out", "--use", "ridge").assert_failed("ideas.both", "--use raw")
    assert_ships(project, run, "raw", make_table("regression", seed=1))


def test_a_budget_is_kept_by_a_slimmer_blend_or_a_refit(project):
    data = make_table("regression", 600).assign(y=lambda frame: frame.y + 2 * np.sign(frame.x3) + frame.x0)
    run = project.fit(data, base_models=[{"model": "lightgbm", "params": {"n_estimators": 40}}, "ridge"], folds=5)
    whole = run.ship("out", max_mb=100)
    assert (whole["result"], whole["refitted"]) == (run.best, [])
    card = run.ship("out", max_mb=whole["bytes"] / 3e6)
    assert (card["result"], card["members"], card["refitted"]) == (None, ["lightgbm", "ridge"], ["lightgbm"])
    assert (project.directory / "out/model.onnx").stat().st_size == card["bytes"] <= whole["bytes"] / 3
    assert card["cv"]["rmse"] < get_results(run)["ridge"]["cv"]["rmse"]
    later = make_table("regression", 600, seed=1).assign(y=lambda frame: frame.y + 2 * np.sign(frame.x3) + frame.x0)
    error = np.sqrt(np.mean((run_shipped_model(project.directory / "out", later)["prediction"] - later.y) ** 2))
    assert error == pytest.approx(card["cv"]["rmse"], rel=0.15)
    assert run.ship("out", max_mb=whole["bytes"] / 20e6)["members"] == ["ridge"]
    assert project.run_cli("ship", "latest", "--out", "out", "--max-ms", 1e-7).assert_failed("Nothing fits")
    assert project.run_cli("ship", "latest", "--out", "out", "--max-mb", 0).assert_failed("--max-mb")


def test_a_budget_is_judged_by_the_stored_copy_of_the_scorer(project):
    code = "from sklearn import metrics\nerror = metrics.make_scorer(metrics.max_error, greater_is_better=False)\n"
    project.write("worst.py", code)
    data = make_table("regression").assign(y=lambda frame: frame.y + 9 * np.sign(frame.x3))
    run = project.fit(data, base_models=[FOREST, "ridge"], metric="worst.error")
    (project.directory / "worst.py").unlink()
    smallest = run.ship("out", use="ridge")["bytes"]
    assert run.best != "ridge"
    assert run.ship("out", max_mb=smallest * 1.01 / 1e6)["members"] == ["ridge"]


@pytest.mark.slow
def test_a_run_ships_without_its_data(project):
    run = project.fit(make_mixed_type_frame("binary"), base_models=[LIGHTGBM, "logistic_regression"])
    (project.directory / "train.csv").rename("moved.csv")
    assert "synthetic rows" in project.run_cli("ship", "latest", "--out", "out").err
    assert "real rows" in project.run_cli("ship", "latest", "--out", "out", "--data", "moved.csv").out
    assert project.run_cli("ship", "latest", "--out", "out", "--max-mb", 1e-4).assert_failed(
        "no model could be refitted"
    )
    assert_ships(project, run, "soft_voting", make_mixed_type_frame("binary", seed=1))


def evaluate_as_onnx(function, values):
    model = serialization.write_model({"out": function(tensors.make_input("in", float))})
    return open_session(model.SerializeToString()).run(None, {"in": values})[0]


def test_dates_and_bits_by_arithmetic():
    days = np.arange(-140_000.0, 100_000)
    moments = pd.DatetimeIndex(days.astype("datetime64[D]"))
    expected = {"year": moments.year, "month": moments.month, "day": moments.day, "weekday": moments.day_of_week + 1}
    for part, values in expected.items():
        np.testing.assert_array_equal(
            evaluate_as_onnx(lambda s, part=part: dates.compute_date_part(s, part), days * 86400 + 7), values
        )
    np.testing.assert_array_equal(
        evaluate_as_onnx(lambda days: days - calendar.compute_year_start(calendar.compute_year(days)), days),
        moments.day_of_year - 1,
    )
    powers = 2.0 ** np.arange(-1074, 128)
    numbers = np.r_[0, powers, -np.nextafter(powers[1:], 0), np.random.default_rng(0).normal(size=1000)]
    np.testing.assert_array_equal(evaluate_as_onnx(tensor_rows.compute_float_bits, numbers), numbers.view(np.uint64))
