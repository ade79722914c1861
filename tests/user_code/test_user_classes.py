"""User classes: which version is fitted, when an edit invalidates the cache, and what a run stores."""

import pickletools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import yaml
from support import make_table

import stackrun

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
DATA = make_table("regression", 60)
MODEL = """
import importlib, os, runpy
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

def factor():
    {factor}

class M(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict(self, X):
        return X[:, 0] * factor()
"""
# How the class gets its factor, and the file that holds it.
IMPORT_STYLES = {
    "module": ("import helper; return helper.K", "helper.py"),
    "package": ("from helpers import K; return K", "helpers/__init__.py"),
    "namespace package": ("from loose.inner import deep; return deep.K", "loose/inner/deep.py"),
    "chain": ("import tools.first; return tools.first.get()", "tools/second.py"),
    "by name": ("return importlib.import_module('helper').K", "helper.py"),
    "computed name": ("return __import__(''.join(reversed('repleh'))).K", "helper.py"),
}
CHAIN = "import threading, tools\nLOCK = threading.Lock()\nfrom .second import K\ndef get():\n    with LOCK: return K\n"


def write_project(directory, import_style, k, **keys):
    code, file = IMPORT_STYLES.get(import_style, (import_style, "helper.py"))
    files = {"mine.py": MODEL.format(factor=code), file: f"K = {k}\n"}
    files |= {"tools/__init__.py": "", "tools/first.py": CHAIN, "script.py": "raise SystemExit('a secret')\n"}
    config = {"dataset": {"path": "train.csv", "target": "y"}, "base_models": ["mine.M"], "strategies": [], "folds": 2}
    files |= {
        "config.yaml": yaml.safe_dump(config | {"preprocess": "none"} | keys),
        "train.csv": DATA.to_csv(index=False),
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory / "config.yaml"


def measure_factor(run, result="M"):
    return float(np.median(run.predict(DATA, result) / DATA.x0).round(6))


@pytest.mark.parametrize("import_style", IMPORT_STYLES)
def test_an_edited_helper_is_refitted_and_each_run_stores_its_version(project, import_style):
    runs = [stackrun.fit(write_project(project.directory / "code", import_style, k), jobs=1) for k in (2, 2, 3)]
    assert [run.report["fits"]["computed"] for run in runs] == [2, 0, 2]
    shutil.rmtree(project.directory / "code")
    assert [measure_factor(run) for run in (*runs, runs[0])] == [2, 2, 3, 2]
    assert not {"mine", "helper", "helpers", "tools", "loose"} & {*sys.modules}
    assert not cloudpickle.list_registry_pickle_by_value()
    assert not any(b"a secret" in path.read_bytes() for path in runs[0].folder.rglob("*.pkl"))


def test_a_helper_that_is_read_by_its_path_counts_too(project):
    import_style = "return runpy.run_path(os.path.join(os.path.dirname(__file__), 'helper.py'))['K']"
    runs = [stackrun.fit(write_project(project.directory, import_style, k), jobs=1) for k in (2, 2, 3)]
    assert [run.report["fits"]["computed"] for run in runs] == [2, 0, 2]


READ_FACTOR = "float(np.loadtxt('factor.txt'))"
# The body of factor(), the code appended to mine.py, and the fits of an unchanged rerun.
DATA_FILE_READERS = {
    "in each call": (f"return {READ_FACTOR}", "", 2),
    "memoized": ("return read_once()", f"import functools\n@functools.cache\ndef read_once(): return {READ_FACTOR}", 2),
    "late import": ("import reader; return reader.K", "", 2),
    "module variable": ("return K", f"K = {READ_FACTOR}", 0),
    "class variable": ("return M.K", f"M.K = {READ_FACTOR}", 0),
    "imported variable": ("return reader.K", "import reader", 0),
}


@pytest.mark.parametrize("reader", DATA_FILE_READERS)
def test_an_edited_data_file_is_refitted(project, reader):
    body, module_code, rerun_fit_count = DATA_FILE_READERS[reader]
    config = write_project(project.directory, body, 0)
    project.write("mine.py", MODEL.format(factor=body) + module_code)
    project.write("reader.py", f"import numpy as np\nK = {READ_FACTOR}")
    fit_counts = []
    for factor in (2, 2, 3):
        project.write("factor.txt", str(factor))
        fit_counts.append(stackrun.fit(config, jobs=1).report["fits"]["computed"])
    assert fit_counts == [2, rerun_fit_count, 2]


def test_each_config_imports_its_module_regardless_of_loaded_modules(project, monkeypatch):
    configs = [write_project(project.directory / str(k), f"return {k}", 0) for k in (2, 3, 4)]
    monkeypatch.syspath_prepend(configs[0].parent)
    loaded = __import__("mine")
    monkeypatch.setitem(sys.modules, "mine", sys.modules.pop("mine"))  # so that it is removed after the test
    write_project(configs[0].parent, "return 5", 0)
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda config: stackrun.fit(config, runs_dir=config.parent / "runs", jobs=1), configs))
    assert [measure_factor(run) for run in runs] == [5, 3, 4]
    assert (sys.modules["mine"], loaded.factor()) == (loaded, 2)


WRAPPER = """
from sklearn.base import BaseEstimator, RegressorMixin
import jinja2  # of no use to the class

class Wrapper(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        from helper import Shift, booster
        self.shift_, self.inner_ = Shift.UP, booster().fit(X, y)
        return self

    def predict(self, X):
        import helper, yaml
        return self.inner_.predict(X) + 100 * (self.shift_ is not helper.Shift.UP)
"""
HELPER = """
import enum, lightgbm

class Shift(enum.Enum):
    UP = 1

def booster():
    return lightgbm.LGBMRegressor(n_estimators=3, min_child_samples=5, verbose=-1, n_jobs=1)
"""


@pytest.mark.parametrize("limit", [None, 60])
@pytest.mark.slow
def test_a_wrapper_predicts_elsewhere_and_its_libraries_are_recorded(project, limit):
    files = [project.write("wrapper.py", WRAPPER), project.write("helper.py", HELPER)]
    run = project.fit(DATA, base_models=["wrapper.Wrapper", "ridge"], meta_model="wrapper.Wrapper", time_limit=limit)
    assert set(run.report["libraries"]) == {"numpy", "scipy", "sklearn", "lightgbm", "yaml"}
    assert "PyYAML==" in (run.folder / "requirements.txt").read_text()
    words = [word for path in run.folder.rglob("*.pkl") for _, word, _ in pickletools.genops(path.read_bytes())]
    stackrun_modules = {word for word in words if isinstance(word, str) and word.startswith("stackrun")}
    others = {name for name in stackrun_modules if not name.startswith(("stackrun.model.", "stackrun.features."))}
    assert others == {"stackrun.user_code.bundles", "stackrun.learners.bundled_model"}
    for name in files:
        (project.directory / name).unlink()
    predicted = (
        project.run_process("predict", "latest", "train.csv", "--use", "cv_stacking").parse_csv().y.astype(float)
    )
    np.testing.assert_allclose(predicted, run.predict(DATA, "cv_stacking"))
    assert max(np.abs(predicted).max(), np.abs(run.predict(DATA, "Wrapper")).max()) < 10


@pytest.mark.slow
def test_a_class_in_the_main_script_is_fitted_pickled_and_stored(project):
    config = write_project(project.directory, "module", 2, base_models=["__main__.M"])
    script = MODEL.format(factor=IMPORT_STYLES["module"][0]) + (
        "import pickle, stackrun\n"
        "X = np.arange(40.0).reshape(20, 2)\n"
        "stack = stackrun.StackRegressor([M()], strategies=[], folds=2, preprocess='none', use='M', n_jobs=1)\n"
        "print(pickle.loads(pickle.dumps(stack.fit(X, X[:, 0]))).predict(X)[1])\n"
        f"stackrun.fit({str(config)!r}, jobs=1)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert done.stdout == "4.0\n", done.stderr
    (project.directory / "helper.py").unlink()
    assert measure_factor(stackrun.load()) == 2
