"""Reports match their declared types, whether new or migrated."""

import json

import pytest
from pydantic import TypeAdapter
from support import ROOT, TASKS, get_linear_model, make_table

from stackrun import runs
from stackrun.report.wording import list_findings
from stackrun.runs.records import Baseline

STORED_RUNS = sorted(path.parent for path in ROOT.glob("tests/format*/**/report.json"))


def assert_matches_types(run_directory, extra):
    report, baseline = runs.read_report(run_directory), runs.read_baseline(run_directory / "baseline.json")
    TypeAdapter(runs.Report).validate_python(report, strict=True, extra=extra)
    TypeAdapter(Baseline).validate_python(baseline, strict=True, extra=extra)


@pytest.mark.parametrize("task", TASKS)
def test_a_new_report_has_exactly_the_declared_keys_and_needs_no_migration(project, task):
    models = [get_linear_model(task), {"model": "knn", "tune": {"n_neighbors": [3, 9]}}]
    run = project.fit(make_table(task, mixed=True), base_models=models, strategies=["nnls"])
    assert_matches_types(run.folder, extra="forbid")
    assert run.report == json.loads((run.folder / "report.json").read_text())


@pytest.mark.parametrize("run_directory", STORED_RUNS, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_stored_report_is_migrated_to_the_declared_types(run_directory):
    assert_matches_types(run_directory, extra="ignore")


@pytest.mark.parametrize("stored_run", ["format1/run", "format2/binary/run"])
@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("better", "Next, add other kinds of model, because combining models helps here."),
        ("worse", "Next, drop the weakest models, or try a strategy that learns weights."),
    ],
)
def test_an_older_verdict_gets_the_next_step_that_its_release_printed(tmp_path, stored_run, outcome, expected):
    report = json.loads((ROOT / "tests" / stored_run / "report.json").read_text())
    report["verdict"]["outcome"] = outcome
    del report["verdict"]["next_step"]
    runs.write_json(tmp_path / "report.json", report)
    assert list_findings(runs.read_report(tmp_path))[-1] == expected


def test_the_stacking_levels_of_format_1_are_inferred_from_its_config():
    levels = {result["name"]: result["level"] for result in runs.read_report(ROOT / "tests/format1/run")["results"]}
    assert {name for name, level in levels.items() if level} == {"cv_stacking", "on_labels", "rank_averaging"}
