"""Only the results that hold a library's objects or the user's code depend on versions."""

import json
import sys

import numpy as np
import pytest
from support import make_table

import stackrun

DATA = make_table("regression", rows=60)
USER_CODE = """
from sklearn.linear_model import Ridge

class Mine(Ridge):
    def predict(self, X):
        return super().predict(X) + 1

def add_square(frame):
    return frame.assign(square=frame.x0**2)
"""


def record_versions(run, **versions):
    """Return `run` as if it had been fitted under `versions`."""
    report = json.loads((run.folder / "report.json").read_text())
    for name, version in versions.items():
        report["versions" if name == "python" else "libraries"][name] = version
    (run.folder / "report.json").write_text(json.dumps(report))
    return stackrun.load(run.folder)


def test_only_the_results_with_an_estimator_outside_the_registry_need_its_version(project):
    models = ["ridge", "spline_linear", {"model": "sklearn.linear_model.HuberRegressor", "name": "huber"}]
    strategies = [{"strategy": "soft_voting", "name": "all"}, {"strategy": "nnls", "models": models[:2]}]
    run = project.fit(DATA, base_models=models, strategies=strategies)
    assert f"scikit-learn=={run.report['libraries']['sklearn']}" in (run.folder / "requirements.txt").read_text()
    expected = run.predict(DATA, "nnls")
    run = record_versions(run, sklearn="0.24.2", numpy="1.0.0", scipy="0.9.0", python="3.9.1")
    np.testing.assert_array_equal(run.predict(DATA, "nnls"), expected)
    for name in ("huber", "all"):
        output = project.run_cli("predict", "latest", "train.csv", "--use", name)
        assert output.assert_failed("scikit-learn==0.24.2", "requirements.txt")


def test_only_the_results_with_user_code_need_its_python(project):
    project.write("mine.py", USER_CODE)
    run = project.fit(DATA, base_models=["ridge", "mine.Mine"], strategies=[])
    assert len(record_versions(run, python="{}.{}.99".format(*sys.version_info)).predict(DATA, "Mine")) == 60
    run = record_versions(run, python="3.9.1")
    assert len(run.predict(DATA, "ridge")) == 60
    with pytest.raises(stackrun.InputError, match=r"compiled by Python 3\.9\.1.*Predict with Python 3\.9,"):
        run.predict(DATA, "Mine")


def test_a_feature_function_needs_its_own_libraries_and_not_those_of_the_models(project):
    project.write("mine.py", "import yaml\n" + USER_CODE.replace("x0**2", "x0**yaml.safe_load('2')"))
    run = project.fit(DATA, base_models=["ridge"], features=["mine.add_square"])
    assert len(record_versions(run, sklearn="0.24.2", catboost="0.1").predict(DATA)) == 60
    with pytest.raises(stackrun.InputError, match=r"PyYAML==0\.1"):
        record_versions(run, yaml="0.1").predict(DATA)
