"""Each supported setting converts exactly, and `find_conversion_obstacle` says what `ship` will do.

CI also runs this file on the oldest onnxruntime that installs.
"""

import numpy as np
import onnx
import pytest
from shipped_models import assert_ships, run_shipped_model
from support import TASKS, make_table

from stackrun.deployment.parity import iter_models_by_result
from stackrun.errors import InputError
from stackrun.inference.predictor import Predictor
from stackrun.learners.convertibility import find_conversion_obstacle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL_PARAMS = {
    **{name: {"n_estimators": 5} for name in ("xgboost", "gradient_boosting", "random_forest", "extra_trees")},
    **{name: {"n_estimators": 5} for name in ("bagging", "adaboost")},
    "lightgbm": {"n_estimators": 5, "min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1},
    "hist_gradient_boosting": {"max_iter": 5, "min_samples_leaf": 3},
    "catboost": {"iterations": 8, "depth": 3},
    "gaussian_process": {"steps": 20, "batch_size": 48},
}
PCA = {"transformer": "sklearn.decomposition.PCA", "params": {"n_components": 5}}
CODES = np.array([0, 1, 2, 7, 40, 64, 65, 300, 70_000])


def make_frame(task, seed=0):
    """Return mixed columns. The number columns `code` and `level` suit a category, and the target is positive."""
    random, frame = np.random.default_rng(seed), make_table(task, 240, seed, mixed=True)
    indices = np.digitize(frame.x0 + random.normal(0, 0.3, 240), np.linspace(-1.5, 1.5, 8)) * 4 % 9
    frame["code"], frame["level"] = CODES[indices].astype(float), indices / 2 - 2
    frame.loc[::13, ["code", "level"]] = np.nan
    if seed:  # unseen values
        frame.loc[1:6, "code"] = frame.loc[7:12, "level"] = [3, -1, -0.5, 7.5, 1e6, -7]
    frame["count"], frame["x0"] = (frame.x1 * 2).round(), frame.x0 + random.normal(size=240)
    return frame.assign(y=np.exp(frame.y / 3).round(3)) if task == "regression" else frame


def make_spec(model, preprocess=None, **params):
    return {"model": model, "params": SMALL_PARAMS.get(model, {}) | params, "preprocess": preprocess or {}}


def fit_specs(project, task, specs):
    """Return the run, in which each model is named by its index in `specs`."""
    models = [spec | {"name": f"model_{index}"} for index, spec in enumerate(specs)]
    return project.fit(make_frame(task), {"numbers": ["code", "level"]}, base_models=models, strategies=[], folds=2)


def find_obstacle(run, name):
    models = iter_models_by_result(Predictor(run.folder, name, 1).graph)
    return next(filter(None, (find_conversion_obstacle(model) for _, model in models)), None)


def assert_specs_ship(project, task, specs):
    run, frame = fit_specs(project, task, specs), make_frame(task, seed=1)
    failures = []
    for index, spec in enumerate(specs):
        try:
            assert find_obstacle(run, f"model_{index}") is None
            assert_ships(project, run, f"model_{index}", frame)
        except Exception as error:
            failures.append(f"{spec}: {type(error).__name__}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_numbers_declared_as_categories(project, task):
    specs = [
        make_spec("catboost", cat_features=["code"]),
        make_spec("catboost", cat_features=["code"], one_hot_max_size=20),
        make_spec("lightgbm", categorical_feature=["code"]),
        make_spec("hist_gradient_boosting", categorical_features=["code", "level"]),
        make_spec("extra_trees", categorical_features=["code", "level"]),
    ]
    if task != "multiclass":  # which scikit-learn's best splitter does not support
        specs += [make_spec(name, categorical_features=["level"]) for name in ("decision_tree", "random_forest")]
    assert_specs_ship(project, task, specs)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_settings_that_change_the_form_of_a_model(project, task):
    specs = [
        make_spec("xgboost", {"scaler": "quantile"}),
        make_spec("hist_gradient_boosting", {"scaler": "quantile"}, max_bins=20),
        make_spec("xgboost", {"steps": [PCA]}),
        make_spec("xgboost", {"drop": ["level"]}, booster="gblinear"),
        make_spec("xgboost", rate_drop=0.5),
        make_spec("xgboost", missing=-1),
        make_spec("xgboost", multi_strategy="multi_output_tree"),
        make_spec("lightgbm", zero_as_missing=True),
        make_spec("lightgbm", use_missing=False),
        make_spec("catboost", grow_policy="Depthwise"),
        make_spec("catboost", grow_policy="Lossguide"),
        make_spec("gradient_boosting", n_estimators=200, n_iter_no_change=1, learning_rate=0.8),
        make_spec("knn", p=1),
        make_spec("knn", p=3, weights="distance"),
        make_spec("knn", metric="chebyshev"),
    ]
    assert_specs_ship(project, task, specs)


@pytest.mark.slow
def test_regression_objectives(project):
    xgboost_objectives = ["reg:absoluteerror", "reg:gamma", "reg:squaredlog1perror", "reg:pseudohubererror"]
    specs = [
        *(make_spec("xgboost", objective=objective) for objective in xgboost_objectives),
        make_spec("xgboost", objective="reg:expectileerror", expectile_alpha=0.8),
        make_spec("xgboost", objective="reg:quantileerror", quantile_alpha=0.8),
        make_spec("xgboost", objective="count:poisson", booster="gblinear"),
        *(make_spec("lightgbm", objective=objective) for objective in ("mape", "huber", "gamma", "quantile")),
        make_spec("lightgbm", reg_sqrt=True),
        *(make_spec("hist_gradient_boosting", loss=loss) for loss in ("poisson", "gamma", "absolute_error")),
        make_spec("gradient_boosting", loss="huber", init="zero"),
        make_spec("catboost", loss_function="Tweedie:variance_power=1.5"),
        make_spec("mlp", loss="poisson", max_iter=5),
    ]
    assert_specs_ship(project, "regression", specs)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_gaussian_processes(project, task):
    specs = [
        make_spec("gaussian_process"),
        make_spec("gaussian_process", {"derive": "all", "pairs": True}, max_points=60, objective="leave_one_out"),
    ]
    assert_specs_ship(project, task, specs)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.slow
def test_classification_objectives(project, task):
    specs = {
        "binary": [
            make_spec("xgboost", objective="binary:hinge"),
            make_spec("lightgbm", objective="cross_entropy"),
            make_spec("lightgbm", sigmoid=0.4),
            make_spec("gradient_boosting", loss="exponential"),
            make_spec("gradient_boosting", init="zero"),
            make_spec("catboost", loss_function="MultiClass"),
            make_spec("catboost", loss_function="MultiClassOneVsAll"),
        ],
        "multiclass": [
            make_spec("xgboost", objective="multi:softmax"),
            make_spec("xgboost", num_parallel_tree=2, subsample=0.5),
            make_spec("lightgbm", objective="multiclassova"),
            make_spec("gradient_boosting", init="zero"),
            make_spec("catboost", loss_function="MultiClassOneVsAll"),
        ],
    }
    assert_specs_ship(project, task, specs[task])


def test_an_obstacle_is_the_reason_that_ship_gives(project):
    specs_by_parameter = {
        "linear_tree": make_spec("lightgbm", linear_tree=True),
        "simple_ctr": make_spec("catboost", simple_ctr=["BinarizedTargetMeanValue"]),
        "estimator": make_spec("bagging", estimator="knn"),
        "init": make_spec("gradient_boosting", init={"model": "logistic_regression"}),
        "metric": make_spec("knn", metric="cosine"),
        "PCA": make_spec("hist_gradient_boosting", {"steps": [PCA]}),
        "break_ties": make_spec("svm", break_ties=True),
    }
    run = fit_specs(project, "multiclass", specs_by_parameter.values())
    for index, parameter in enumerate(specs_by_parameter):
        obstacle = find_obstacle(run, f"model_{index}")
        assert parameter in obstacle
        with pytest.raises(InputError) as refusal:
            run.ship("out", use=f"model_{index}")
        assert obstacle in str(refusal.value)


def test_no_tree_root_has_equal_child_ids(project):
    """onnxruntime below 1.30 takes such a root for a leaf."""
    specs = [make_spec("xgboost", n_estimators=30, gamma=3), make_spec("extra_trees", n_estimators=30, max_depth=2)]
    run = fit_specs(project, "binary", specs)
    for name in ("model_0", "model_1"):
        assert_ships(project, run, name, make_frame("binary", seed=1))
        nodes = [node for node in onnx.load("out/model.onnx").graph.node if node.op_type == "TreeEnsemble"]
        assert nodes
        for node in nodes:
            ids = {attribute.name: np.array(attribute.ints) for attribute in node.attribute}
            assert (ids["nodes_truenodeids"] != ids["nodes_falsenodeids"])[ids["tree_roots"]].all()


@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.slow
def test_zero_rows_give_empty_outputs(project, task):
    frame = make_frame(task).assign(note=[f"word{index % 7} and word{index % 31}" for index in range(240)])
    models = ["ridge", "knn", "svm", *map(make_spec, ("catboost", "adaboost", "xgboost"))]
    strategies = [{"strategy": "soft_voting"}]
    run = project.fit(frame, {"texts": ["note"]}, base_models=models, strategies=strategies, folds=2)
    run.ship("out", use="soft_voting")
    shapes = [output.shape for output in run_shipped_model(project.directory / "out", frame[:0]).values()]
    assert shapes == ([(0,), (0, 3)] if run.classes else [(0,)])
