"""`stackrun migrate`, on the stored runs of earlier formats."""

import json
import pickletools
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, load_stored_run

import stackrun
from stackrun.deployment import model_migration
from stackrun.learners.reduction import reduce_model
from stackrun.model.naive_bayes import NaiveBayes

pytestmark = pytest.mark.filterwarnings("ignore:Some category values were unseen")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_library_names(path):
    strings = (argument for _, argument, _ in pickletools.genops(path.read_bytes()) if isinstance(argument, str))
    return [text for text in strings if text.startswith(("sklearn.", "scipy.", "lightgbm.", "xgboost.", "catboost."))]


def predict_results(run, rows):
    return {name: (run.predict_proba if run.classes else run.predict)(rows, name) for name in run.table["name"]}


@pytest.mark.parametrize(
    "fixture",
    [
        pytest.param("format1", id="format_1"),
        pytest.param("format2/combined", id="format_2_combined"),
        *(
            pytest.param(f"format2/{name}", id=f"format_2_{name}", marks=pytest.mark.slow)
            for name in ("binary", "multiclass", "regression", "forecast")
        ),
    ],
)
def test_a_migrated_run_predicts_the_same_under_other_libraries(project, fixture):
    old = load_stored_run(shutil.copytree(ROOT / "tests" / fixture / "run", "old"))
    rows, files = ROOT / "tests" / fixture / "rows.csv", read_files(old.folder)
    new = stackrun.load(project.run_cli("migrate", "old").out.removesuffix("\n"))
    assert read_files(old.folder) == files
    assert new.folder.parent == project.directory / "runs"
    assert (new.report["format"], new.report["fitted_format"]) == (3, old.report["format"])
    assert new.table.equals(old.table) and new.out_of_fold.equals(old.out_of_fold)
    expected = predict_results(old, rows)
    shutil.rmtree(old.folder)
    with_objects = [path for path in new.folder.rglob("*.pkl") if list_library_names(path)]
    if fixture != "format2/regression":  # which has a user's class
        assert not with_objects
        for path in new.folder.rglob("report.json"):
            report = json.loads(path.read_text())
            path.write_text(json.dumps(report | {"libraries": dict.fromkeys(report["libraries"], "0.1")}))
    for name, values in predict_results(stackrun.load(new.folder), rows).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)
    assert project.run_cli("compare", new.folder, "--baseline", new.folder / "baseline.json").status == 0
    assert (new.folder / "requirements.txt").read_text().splitlines()[2] == f"./{next(new.folder.glob('*.whl')).name}"


def test_format_2_run_is_not_migrated_under_other_libraries(project):
    directory = Path(shutil.copytree(ROOT / "tests/format2/combined/run", "old"))
    report = json.loads((directory / "report.json").read_text())
    report["libraries"]["sklearn"] = "0.24.2"
    (directory / "report.json").write_text(json.dumps(report))
    assert project.run_cli("migrate", "old").assert_failed("scikit-learn==0.24.2", "stackrun migrate")
    assert not list(Path("runs").iterdir())


def test_format_2_run_with_code_of_another_python_keeps_that_code(project):
    old = load_stored_run(shutil.copytree(ROOT / "tests/format2/regression/run", "runs/old"))
    old.report["versions"]["python"] = "3.9.1"
    (old.folder / "report.json").write_text(json.dumps(old.report))
    with pytest.warns(UserWarning, match="code that needs Python 3.9.1, these results still need"):
        new = stackrun.load(old.folder).migrate()
    assert new.folder.parent == old.folder.parent
    assert project.run_cli("predict", new.folder, ROOT / "tests/format2/regression/rows.csv").assert_failed("3.9.1")


def test_format_2_result_that_its_reduction_would_change_keeps_its_library_objects(project, monkeypatch):
    def reduce_with_error(model):
        reduced = reduce_model(model)
        if isinstance(reduced.estimator, NaiveBayes):
            reduced.seen_classes = reduced.seen_classes[::-1]
        return reduced

    monkeypatch.setattr(model_migration, "reduce_model", reduce_with_error)
    old = load_stored_run(shutil.copytree(ROOT / "tests/format2/combined/run", "runs/old"))
    with pytest.warns(UserWarning, match="would change a result, these results still need .*: naive_bayes"):
        new = old.migrate()
    rows = ROOT / "tests/format2/combined/rows.csv"
    np.testing.assert_array_equal(new.predict_proba(rows, "included"), old.predict_proba(rows, "included"))


def test_a_current_run_is_returned_as_it_is(project):
    run = project.fit()
    output = project.run_cli("migrate", "latest")
    assert (output.status, Path(output.out.strip()).resolve()) == (0, run.folder)
    assert "already in format 3" in output.err


def test_the_runs_directory_cannot_be_inside_the_run(project):
    shutil.copytree(ROOT / "tests/format2/combined/run", "old")
    assert project.run_cli("migrate", "old", "--runs-dir", "old/runs").assert_failed("is inside the run")
