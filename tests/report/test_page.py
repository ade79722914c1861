import base64
import html
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import recall_score, roc_curve
from support import ROOT, TASKS, get_linear_model, make_table, read_parquet

from stackrun.report.page import plots
from stackrun.report.page.cases import Cases

SCRIPT = "<script>document.title='ran'</script> $x$ 한글"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PROBE = (
    "<iframe src='report.html' onload=\"const page = contentDocument; document.body.textContent = 'title=' + page.title"
    " + ' scripts=' + page.scripts.length + ' drawn=' + [...page.images].filter(i => i.naturalWidth > 100).length\">"
    "</iframe>"
)


def write_page(project, task):
    data = make_table(task).replace({"y": {"a": SCRIPT}}).rename(columns={"x0": SCRIPT})
    project.fit(data, name="page", base_models=[{"model": "knn", "name": SCRIPT}, get_linear_model(task)])
    return project.directory / project.run_cli("report", "latest").out.strip()


@pytest.mark.parametrize("task", TASKS)
def test_the_page_is_self_contained_and_escapes_names(project, task):
    page = write_page(project, task).read_text("utf-8")
    assert "<script" not in page
    assert not re.search(r"https?:|href=", page)
    assert all(
        title in page for title in ("Verdict", "Correlation of errors", "Weights of", "prediction time", "Config")
    )
    assert ("Residuals of" if task == "regression" else "ROC curve") in page
    figures = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]+)', page)]
    assert any(SCRIPT[:20] in "".join(figure.itertext()) for figure in figures)


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
@pytest.mark.slow
def test_chromium_draws_every_figure_and_runs_no_script(project):
    page = write_page(project, "binary")
    probe = page.with_name("probe.html")
    probe.write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={project.directory / 'browser'}"]
    dom = subprocess.run([*command, probe.as_uri()], capture_output=True, encoding="utf-8", timeout=90).stdout
    assert f"title=page · stackrun scripts=0 drawn={page.read_text('utf-8').count('<img')}" in dom


def test_the_roc_curve_is_scikit_learns():
    random = np.random.default_rng(0)
    target = random.integers(2, size=300)
    scores = (random.random(300) + target / 3).round(1)  # with ties
    report = {"data": {"classes": ["a", "b"], "positive": 1}, "results": [{"name": "m", "kind": "model"}]}
    axes = Figure().subplots()
    next(plots._iter_curve_plots(report, plots.OutOfFoldValues(target, {"m": np.c_[1 - scores, scores]}))).draw(axes)
    np.testing.assert_allclose(axes.lines[-1].get_data(), roc_curve(target, scores, drop_intermediate=False)[:2])


def test_the_roc_curve_gives_no_credit_for_differences_between_folds():
    fold = np.arange(400) // 200
    target, scores = (np.arange(400) % 5 < 1 + 3 * fold).astype(int), 0.2 + 0.6 * fold
    report = {"data": {"classes": ["a", "b"], "positive": 1}, "results": [{"name": "m", "kind": "model"}]}
    axes = Figure().subplots()
    next(plots._iter_curve_plots(report, plots.OutOfFoldValues(target, {"m": np.c_[1 - scores, scores]}, fold))).draw(
        axes
    )
    np.testing.assert_allclose(*axes.lines[-1].get_data())


def extract_text(path):
    return " ".join(
        html.unescape(re.sub(r"<style.*?</style>|<[^>]+>", " ", path.read_text("utf-8"), flags=re.S)).split()
    )


def test_the_page_opens_with_the_test_rows_in_plain_words(project):
    costs = {"a": {"b": 9}, "b": {"a": 2}}
    data = make_table(rows=500).assign(w=np.arange(500) % 2 + 1)
    run = project.fit(data, {"positive": "a", "weight": "w"}, base_models=[get_linear_model("binary")], costs=costs)
    test = data.iloc[read_parquet(run.folder / "test_predictions.parquet")["id"]]
    labels, opening = run.predict(test), extract_text(run.write_html()).partition("Technical part")[0]
    cost = np.average((labels != test.y) * np.where(test.y == "a", 9, 2), weights=test.w)
    assert f"Following the model costs {cost:.3g} per case" in opening
    recall = recall_score(test.y, labels, pos_label="a", sample_weight=test.w)
    assert f"{recall:.0%} of the \u201ca\u201d cases are flagged" in opening
    assert "The higher x0 is, the lower the chance of \u201ca\u201d" in opening
    assert all(text in opening for text in ("100 cases that were set aside", "Gains", "Lift", "threshold against cost"))
    assert not re.search("AUC|logistic|fold|cross-valid|interval|strateg", opening)


def test_gains_and_threshold_sums_match_known_values():
    probabilities = np.array([0.9, 0.8, 0.8, 0.3, 0.1])
    cases = Cases(
        np.array([1, 1, 0, 0, 1]), probabilities > 0.5, np.c_[1 - probabilities, probabilities], np.zeros(5), np.ones(5)
    )
    np.testing.assert_allclose(
        cases.compute_gains(1, np.array([0.2, 0.4, 0.6, 0.8, 1])), np.array([1, 1.5, 2, 2, 3]) / 3
    )
    np.testing.assert_allclose(
        cases.sum_above_thresholds(1, np.array([0, 0.3, 0.8, 0.85]), cases.actual), [0.6, 0.4, 0.4, 0.2]
    )


@pytest.mark.parametrize("task", TASKS)
def test_a_forecast_is_drawn_over_time_with_no_data_and_no_pickle(project, task):
    data = make_table(task, 400).assign(day=pd.date_range("2024-01-01", periods=400).astype(str))
    run = project.fit(data, {"time": "day"}, base_models=[get_linear_model(task)])
    (project.directory / "train.csv").unlink()
    shutil.rmtree(run.folder / "models")
    text = extract_text(run.write_html())
    assert all(expected in text for expected in ("over time", "dated 2024-11-16 to 2025-02-03", "The higher x0 is"))


@pytest.mark.slow
def test_another_results_drivers_need_the_data(project):
    run = project.fit(
        make_table(),
        {"test_size": 0},
        base_models=[{"model": "knn", "preprocess": {"columns": ["x3"]}}, get_linear_model("binary")],
    )
    text = extract_text(run.write_html(use="knn"))
    assert "What drives it x3." in text
    assert "not clearly better than giving every case the same answer" in text
    assert "No cases with a known y were set aside" in text
    (project.directory / "train.csv").unlink()
    assert f"so those of {run.best} are shown" in extract_text(run.write_html(use="knn"))


def test_a_run_of_format_1_gets_a_page_and_says_what_it_lacks(project):
    shutil.copytree(ROOT / "tests" / "format1" / "run", project.directory / "old")
    page = (project.directory / project.run_cli("report", "old").out.strip()).read_text("utf-8")
    assert "Gains" in page
    assert "did not record the drivers" in page
