import os
import re
import shutil

import numpy as np
import pytest
import yaml
from support import FOREST, ROOT, get_results, make_table, read_stored_values

from stackrun import runs

UNSAFE_NAMES = ["=1+1", "<b>x</b>|y", "../../up", "A", "a"]


def test_only_comparable_runs_are_ranked_together(project):
    project.fit(name="other_folds", folds=4)
    project.fit(name="first", base_models=["knn"])
    project.fit(name="second", base_models=[{"model": "knn", "params": {"n_neighbors": 9}}])
    rows = project.run_cli("compare", "--format", "json").parse_json()
    assert {(row["run"][18:], row["group"]) for row in rows} == {("first", 1), ("second", 1), ("other_folds", 2)}
    ranked = [row["cv"]["accuracy"] for row in rows if row["group"] == 1 and row["rank"]]
    assert ranked == sorted(ranked, reverse=True)
    text = project.run_cli("compare").out
    assert "Ranked apart: other folds" in text
    assert re.search(r"second .* knn.params.n_neighbors=9|first .* knn.params.n_neighbors not set", text)
    losses = project.run_cli("compare", "--name", "sec*", "--metric", "log_loss", "--format", "csv").parse_csv()
    assert set(losses.run.str[18:]) == {"second"}
    assert losses.cv.astype(float).is_monotonic_increasing
    assert project.run_cli("compare", "--metric", "logloss").assert_failed("'log_loss'")


def get_best_records(project, *options):
    rows = project.run_cli("compare", "--format", "json", *options).parse_json()
    return {row["run"][18:]: row for row in rows if row["changes"] is not None}


def test_feature_ideas_rank_together_with_a_paired_difference_and_what_changed(project):
    data = make_table("regression", 1500)
    keys = {"base_models": ["ridge"], "metric": "mae"}
    idea = data.assign(both=data.x1 * (data.x2 > 0))
    plain, leader = project.fit(data, name="plain", **keys), project.fit(idea, name="idea", **keys)
    project.fit(idea.assign(x0=data.x0.round() % 2).iloc[:, ::-1], {"drop": ["x3"]}, name="coarse", **keys)
    rows = get_best_records(project)
    assert {name: (row["group"], row["changes"]) for name, row in rows.items()} == {
        "idea": (1, []),
        "plain": (1, ["without column both"]),
        "coarse": (1, ["without column x3", "other values in x0"]),
    }
    # A paired t interval over the rows, widened by Nadeau and Bengio's term for three folds.
    target = leader.out_of_fold["target"].to_numpy()
    gains = abs(read_stored_values(leader, "ridge") - target) - abs(read_stored_values(plain, "ridge") - target)
    low, high = rows["plain"]["vs_leader_interval"]
    assert rows["plain"]["vs_leader"] == pytest.approx(gains.mean()) == (low + high) / 2
    assert (high - low) / 2 == pytest.approx(1.96 * gains.std() * np.sqrt(2.5 / len(gains)), rel=0.15)
    lines = [line for line in project.run_cli("compare").out.splitlines() if "ridge" in line]
    assert [line.split()[1][18:] for line in lines] == list(rows)
    assert all(line.endswith("; ".join(row["changes"])) for line, row in zip(lines, rows.values(), strict=True))
    other = get_best_records(project, "--metric", "r2")
    assert other["plain"]["vs_leader"] == other["plain"]["cv"]["r2"] - other["idea"]["cv"]["r2"] < 0
    assert other["plain"]["vs_leader_interval"] is None


@pytest.mark.slow
def test_a_feature_function_is_named_and_an_edit_to_it_shows_in_its_column(project):
    keys = {"base_models": ["ridge"], "features": ["ideas.add"]}
    project.fit(make_table("regression", 600), name="plain", base_models=["ridge"])
    for name, formula in (("weak", "frame.x3**2"), ("strong", "frame.x1 * (frame.x2 > 0)")):
        project.write("ideas.py", f"def add(frame):\n    return frame.assign(new={formula})\n")
        project.fit(name=name, **keys)
    changes = {name: row["changes"] for name, row in get_best_records(project).items()}
    assert changes == {"strong": [], "weak": ["other values in new"], "plain": ["without feature ideas.add"]}


def test_another_run_is_named_without_its_path(project):
    first = project.fit(name="first", base_models=["knn"])
    project.fit(name="second", base_models=[{"run": "first"}, "ridge"])
    changes = "; ".join(change for row in get_best_records(project).values() for change in row["changes"])
    assert first.folder.name in changes and str(first.folder) not in changes


def test_equal_targets_alone_do_not_put_runs_together(project):
    first, second = (make_table(seed=seed).assign(y=["a"] * 100 + ["b"] * 100) for seed in (0, 1))
    project.fit(first, {"drop": ["x0", "x1"]}, name="left")
    project.fit(first, {"drop": ["x2", "x3"]}, name="right")
    project.fit(second, name="unrelated")
    assert {name: row["group"] for name, row in get_best_records(project).items()} == {
        "unrelated": 1,
        "left": 2,
        "right": 2,
    }
    assert "no column in common" in project.run_cli("compare").out


def test_other_test_rows_keep_runs_apart(project):
    test = make_table(rows=50, seed=1)
    for name, rows in (
        ("one", test),
        ("rows", make_table(rows=50, seed=2).assign(y=test.y)),
        ("labels", test.assign(y="a")),
    ):
        project.fit(dataset={"test_path": project.write("test.csv", rows)}, name=name)
    assert len({row["group"] for row in get_best_records(project).values()}) == 3


def test_runs_of_format_1_are_paired_where_their_files_allow(project):
    directories = [shutil.copytree(ROOT / "tests/format1/run", f"2020-01-01_000000_{name}") for name in "cba"]
    (project.directory / directories[0] / "baseline.json").write_text("{}")
    rows = get_best_records(project, *directories)
    assert {name: row["vs_leader_interval"] for name, row in rows.items()} == {"a": [0, 0], "b": [0, 0], "c": None}


def test_one_model_gets_no_strategies_unless_they_are_named(project):
    run = project.fit()
    assert (list(get_results(run)), run.verdict) == (["decision_tree", "majority_class"], None)
    assert "Verdict" not in project.run_cli("compare").out
    assert "cv_stacking" in get_results(project.fit(strategies=["cv_stacking"]))


def test_tuned_settings_are_shown_and_a_stack_counts_its_members_time(project):
    strategies = ["soft_voting", {"strategy": "nnls", "models": ["soft_voting", "knn"]}]
    project.fit(name="plain", base_models=["knn", "decision_tree"], strategies=strategies)
    tuned = {"model": "knn", "tune": {"n_neighbors": [1, 25]}}
    run = project.fit(name="tuned", base_models=[tuned, "decision_tree"], strategies=strategies)
    rows = get_results(run)
    assert [rows[f"knn_{index}"]["tuned"] for index in (1, 2)] == [{"n_neighbors": 1}, {"n_neighbors": 25}]
    for view in (repr(run), project.run_cli("compare").out, project.run_cli("compare", "tuned").out):
        assert "knn is knn_2, with n_neighbors=25" in view
    (change,) = (change for row in get_best_records(project).values() for change in row["changes"])
    assert change in ("knn.params.n_neighbors=25", "knn.params.n_neighbors not set")
    models = sum(row["fit_seconds"] for row in rows.values() if row["kind"] == "model")
    assert models < rows["soft_voting"]["fit_seconds"] < rows["nnls"]["fit_seconds"]
    assert "soft_voting" in project.run_cli("compare", "--all").out


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"format": 1}', '{"format": 99}', None])
def test_a_damaged_run_is_listed_and_hides_no_other(project, damage):
    report = project.fit(name="bad").folder / "report.json"
    project.fit(name="good")
    report.unlink() if damage is None else report.write_text(damage)
    for output_format in ("table", "json", "csv", "markdown"):
        output = project.run_cli("compare", "--format", output_format)
        assert "decision_tree" in output.out
        assert ("upgrade" if damage and "99" in damage else "damaged") in output.out


def test_hundreds_of_runs_give_a_short_view(project):
    run = project.fit()
    for index in range(200):
        (copy := run.folder.with_name(f"2020-01-01_000000_copy{index}")).mkdir()
        shutil.copy(run.folder / "report.json", copy)
    assert len(project.run_cli("compare").out.splitlines()) < 40
    assert len(project.run_cli("compare", "--all").out.splitlines()) > 600


@pytest.mark.slow
def test_a_table_fits_a_narrow_terminal(project):
    project.write_config(base_models=["logistic_regression"])
    for command in (["fit", "config.yaml"], ["compare"], ["models"]):
        lines = project.run_process(*command, env=os.environ | {"COLUMNS": "50"}).out.splitlines()
        assert max(map(len, lines)) <= 50


def test_changes_move_under_the_table_in_a_narrow_terminal(project, monkeypatch):
    for model in ("knn", "logistic_regression"):
        project.fit(base_models=[model])
    monkeypatch.setenv("COLUMNS", "60")
    text = project.run_cli("compare").out
    assert max(map(len, text.splitlines())) <= 60
    assert "without model" in " ".join(text.split())


def test_names_are_escaped_in_every_format(project):
    run = project.fit(name="../@run", base_models=[{"model": "knn", "name": name} for name in UNSAFE_NAMES])
    assert run.folder.parent == project.directory / "runs"
    assert len({row["file"].casefold() for row in run.report["results"]}) == len(run.report["results"])
    assert "'=1+1" in set(project.run_cli("compare", "--format", "csv").parse_csv().name)
    assert r"&lt;b&gt;x&lt;/b&gt;\|y" in project.run_cli("compare", "--format", "markdown").out
    assert "<b>x" not in run._repr_html_()
    assert project.run_cli("predict", "../@run", "train.csv", "--use", "../../up").status == 0


def test_runs_started_in_the_same_second_get_distinct_directories(tmp_path):
    with runs.create_run(tmp_path, "x") as (_, first), runs.create_run(tmp_path, "x") as (_, second):
        assert not first.exists()
    with runs.create_run(tmp_path, "x") as (_, third):
        pass
    assert sorted(tmp_path.iterdir()) == sorted({first, second, third})


@pytest.mark.parametrize(("metric", "passes", "fails"), [("accuracy", 0.5, 0.99), ("log_loss", 5, 0.01)])
def test_min_score_is_a_lower_bound_for_a_score_and_an_upper_bound_for_a_loss(project, metric, passes, fails):
    config = project.write_config(base_models=["logistic_regression"], metric=metric)
    assert project.run_cli("fit", config, "--min-score", passes).status == 0
    assert project.run_cli("fit", config, "--min-score", fails).assert_failed(metric, status=3)


def test_the_gate_fails_only_on_a_loss_beyond_noise(project):
    def run_gate(**changes):
        project.fit(base_models=[FOREST | changes], strategies=[])
        return project.run_cli("compare", "latest", "--baseline", "baseline.json", "--fail-on-regression")

    shutil.copy(project.fit(make_table(rows=600), base_models=[FOREST], strategies=[]).folder / "baseline.json", ".")
    assert (project.directory / "baseline.json").stat().st_size < 5000
    assert run_gate().status == run_gate(params={"n_estimators": 8, "random_state": 5}).status == 0
    assert run_gate(preprocess={"columns": ["x3"]}).assert_failed("regressed", status=3)
    project.fit(folds=4)
    assert project.run_cli("compare", "--baseline", "baseline.json").assert_failed("other folds")


def test_the_documented_job_needs_no_write_access_to_pass():
    """A pull request from a fork gets a token that cannot comment."""
    (job,) = re.findall(r"```yaml\n(on: pull_request.*?)```", (ROOT / "docs/ci.md").read_text("utf-8"), re.DOTALL)
    steps = yaml.safe_load(job)["jobs"]["ensemble"]["steps"]
    optional_commands = [step["run"] for step in steps if step.get("continue-on-error")]
    assert optional_commands == [step["run"] for step in steps if "GH_TOKEN" in step.get("env", {})] != []
    assert any("GITHUB_STEP_SUMMARY" in step.get("run", "") for step in steps)
