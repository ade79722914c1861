"""A model with random parameters either ships correctly, or is refused for the obstacle that `fit` reports."""

import numpy as np
import pytest
from random_params import draw_params
from shipped_models import assert_ships
from support import TASKS, TRAINED_MODELS
from test_conversion import SMALL_PARAMS, find_obstacle, make_frame

import stackrun

pytestmark = pytest.mark.filterwarnings("ignore")
ITERATION_LIMITS = {"mlp": {"max_iter": 5}, "net": {"steps": 10}, "logistic_regression_cv": {"Cs": 2, "cv": 2}}


def check_random_model(project, model_name, task, random):
    """Return whether it shipped."""
    params = (SMALL_PARAMS | ITERATION_LIMITS).get(model_name, {}) | draw_params(model_name, task, random)
    print(model_name, task, params)  # shown if the test fails
    models = [{"model": model_name, "name": "random", "params": params}]
    output = project.try_fit(make_frame(task), {"numbers": ["code", "level"]}, base_models=models, folds=2)
    if output.status:
        assert "Traceback" not in output.err
        return False
    run = stackrun.load("latest")
    if obstacle := find_obstacle(run, "random"):
        assert project.run_cli("ship", run.folder, "--out", "out", "--use", "random").assert_failed(obstacle)
        return False
    assert_ships(project, run, "random", make_frame(task, seed=2))
    return True


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_random_parameters_ship_or_are_refused_by_name(project, task):
    random = np.random.default_rng(TASKS.index(task))
    names = [
        name for name, entry in TRAINED_MODELS.items() if not entry.about and entry.get_class_path(task == "regression")
    ]
    shipped = [check_random_model(project, name, task, random) for name in [*names, "net"]]
    assert np.mean(shipped) > 0.4
