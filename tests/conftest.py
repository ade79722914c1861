import os

from stackrun.core.machine import SINGLE_THREAD_ENVIRONMENT

os.environ.update(SINGLE_THREAD_ENVIRONMENT)  # before numpy loads: tests already run in parallel

import pytest
from support import Project

# In CI, a skipped test fails unless its reason starts with one of these.
ALLOWED_SKIP_REASONS = (
    "stored run needs its recorded libraries",  # .ci/run runs these tests again under those libraries
    "SCIPY_ARRAY_API is not set",  # one of scikit-learn's estimator checks; stackrun supports only numpy arrays
)


def fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED_SKIP_REASONS):
            report.outcome, report.longrepr = "failed", f"Skipped for a reason not in ALLOWED_SKIP_REASONS: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


@pytest.fixture
def project(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    return Project(tmp_path, capfd)


@pytest.fixture
def predicted_rows(monkeypatch):
    """Record the size of each batch that a stored result predicts."""
    from stackrun.inference.graph import PredictionGraph

    predict, counts = PredictionGraph.predict, []
    monkeypatch.setattr(
        PredictionGraph, "predict", lambda self, rows, *args: counts.append(len(rows)) or predict(self, rows, *args)
    )
    return counts
