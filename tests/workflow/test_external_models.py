"""External base models, and runs from older releases."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import FOREST, ROOT, TASKS, get_linear_model, get_results, get_scores, load_format_1_run, make_table

import stackrun

STORED = ROOT / "tests" / "format1"
ID = {"id": "key"}


def make_keyed_table(task="binary", seed=0):
    return make_table(task, seed=seed, mixed=True).assign(key=[f"{seed}{i:03}" for i in range(200)])


@pytest.mark.parametrize("task", TASKS)
def test_two_runs_and_a_file_stack_as_one_run_of_all_three(project, task):
    single_run = project.fit(make_keyed_table(task), ID, base_models=[FOREST, "svm", get_linear_model(task)])
    first, second, third = (
        project.fit(None, ID, name=f"part{i}", base_models=[model])
        for i, model in enumerate([FOREST, "svm", get_linear_model(task)])
    )
    project.run_cli("export", "part2", "--out", "shared")
    oof = f"shared/{get_linear_model(task)}_oof.csv"
    project.write(oof, pd.read_csv(oof, dtype=str).sample(frac=1, random_state=0))
    models = [
        {"run": str(first.folder), "result": "rf"},
        {"run": "part1", "result": "svm"},
        {"name": get_linear_model(task), "oof": oof, "test": oof.replace("oof", "test")},
    ]
    combined_run = project.fit(None, ID, base_models=models)
    assert combined_run.report["fits"] == {"computed": 0, "cached": 0}
    assert get_scores(combined_run) == get_scores(single_run)

    new = project.write("new.csv", make_keyed_table(task, seed=1))
    assert project.run_cli("predict", combined_run.folder, new, "--use", "soft_voting").assert_failed(
        f"--member {get_linear_model(task)}=FILE"
    )
    project.run_cli(
        "predict",
        third.folder,
        new,
        "--use",
        get_linear_model(task),
        "--out",
        "theirs.csv",
        *["--proba"] * (task != "regression"),
    )
    shutil.rmtree(first.folder)
    shutil.rmtree(second.folder)
    method = "predict" if task == "regression" else "predict_proba"
    actual = getattr(combined_run, method)(new, "soft_voting", {get_linear_model(task): "theirs.csv"})
    np.testing.assert_allclose(actual, getattr(single_run, method)(new, "soft_voting"))


@pytest.mark.parametrize(
    ("change", "expected_words"),
    [
        (lambda frame: frame.assign(fold=np.arange(len(frame)) % 3), ["other folds"]),
        (lambda frame: frame[2:], ["missing 2 rows", "0000"]),
        (lambda frame: pd.concat([frame, frame[:1]]), ["more than once"]),
        (lambda frame: frame.rename(columns={"proba_b": "proba_z"}), ["proba_z", "unknown class"]),
        (lambda frame: frame.assign(y="z")[["key", "y"]], ["unknown class 'z'"]),
        (lambda frame: frame.assign(proba_a=7), ["between 0 and 1"]),
        (lambda frame: frame.drop(columns="key"), ["no column 'key'"]),
    ],
)
def test_a_mismatched_file_is_rejected(project, change, expected_words):
    dataset = ID | {"test_size": 0}
    project.fit(make_keyed_table(), dataset).export(".")
    project.write("theirs.csv", change(pd.read_csv("decision_tree_oof.csv", dtype=str)))
    assert project.try_fit(None, dataset, base_models=[{"oof": "theirs.csv"}]).assert_failed(*expected_words)


@pytest.mark.parametrize("records_level", [True, False])
def test_another_runs_stack_keeps_its_kind_and_level(project, records_level):
    other_run = project.fit(name="theirs", base_models=["knn", "logistic_regression"], strategies=["cv_stacking"])
    for row in other_run.report["results"] * (not records_level):
        del row["level"]
    (other_run.folder / "report.json").write_text(json.dumps(other_run.report))
    stack = {"run": "theirs", "result": "cv_stacking", "name": "stack"}
    run = project.fit(base_models=[stack, "decision_tree"], strategies=["soft_voting", "nnls"])
    rows = get_results(run)
    assert (rows["stack"]["kind"], run.verdict["baseline"]) == ("strategy", "decision_tree")
    assert (rows["soft_voting"]["ranked"], rows["nnls"]["ranked"]) == (True, False)
    assert project.fit(base_models=[stack], strategies=["soft_voting"]).verdict is None


def test_another_runs_deep_stack_can_be_the_only_model(project):
    project.fit(name="theirs", strategies=["nnls", {"strategy": "greedy", "models": ["nnls"]}])
    run = project.fit(base_models=[{"run": "theirs", "result": "greedy", "name": "deep"}], strategies=[])
    assert (run.best, get_results(run)["deep"]["level"], get_results(run)["deep"]["ranked"]) == ("deep", 2, False)


def test_a_run_with_repeats_is_a_member(project):
    folds = {"count": 3, "repeats": 2}
    other_run, member = (
        project.fit(name="theirs", folds=folds),
        {"run": "theirs", "result": "decision_tree", "name": "t"},
    )
    assert get_scores(project.fit(base_models=[member], folds=folds))["t"] == get_scores(other_run)["decision_tree"]
    assert get_scores(project.fit(base_models=[member]))["t"][0] == get_scores(project.fit())["decision_tree"][0]
    assert project.try_fit(base_models=[member], folds=folds | {"repeats": 3}).assert_failed("has 2 repeats")


def test_a_run_on_other_folds_is_rejected(project):
    project.fit(name="theirs", folds=4)
    assert project.try_fit(base_models=[{"run": "theirs"}]).assert_failed("other folds")


def test_predictions_too_good_to_be_out_of_fold_give_a_warning(project):
    data = make_keyed_table()
    project.write("theirs.csv", data[["key"]].assign(p=np.where(data.y == "b", 0.97, 0.03)))
    run = project.fit(data, ID | {"test_size": 0}, base_models=[{"oof": "theirs.csv"}, FOREST])
    assert "theirs: its predictions look too good" in str(run.report["warnings"])
    assert "folds could not be checked" in str(run.report["warnings"])


def test_a_format_1_run_is_always_read(project):
    run = stackrun.load(shutil.copytree(STORED / "run", project.directory / "old"))
    assert (run.report["format"], len(run.out_of_fold), run.classes) == (1, 48, ["a", "b"])
    for command in (["compare", "old", "--baseline", "old"], ["export", "old"]):
        assert project.run_cli(*command).status == 0


def test_a_format_1_run_predicts_under_the_versions_that_it_records(project):
    run, expected = load_format_1_run(), json.loads((STORED / "expected.json").read_text())
    for name, probabilities in expected.items():
        np.testing.assert_allclose(run.predict_proba(STORED / "rows.csv", name)[:5, 1], probabilities, atol=1e-5)
