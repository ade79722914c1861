"""The features that a run of format 1 lacks."""

import pytest
from support import ROOT, load_format_1_run

ROWS = ROOT / "tests/format1/rows.csv"


@pytest.mark.parametrize(
    ("command", "arguments", "feature"),
    [
        ("predict", [ROWS, "--interval", 0.8], "prediction intervals"),
        ("explain", [ROWS, "--background", ROWS], "`stackrun explain`"),
        ("score", [ROWS], "`stackrun score`"),
        ("ship", ["--out", "out", "--data", ROWS], "`stackrun ship`"),
        ("serve", ["--port", 0], "`stackrun serve`"),
        ("export", ["--mlflow"], "logging to MLflow"),
    ],
)
def test_a_run_of_format_1_must_be_fitted_again_for_later_features(project, command, arguments, feature):
    output = project.run_cli(command, load_format_1_run().folder, *arguments)
    assert output.assert_failed(f"was fitted in format 1, which does not support {feature}. Fit its config.yaml again.")


def test_a_run_of_format_1_cannot_be_scored_against(project):
    run = project.fit()
    output = project.run_cli("score", run.folder, "train.csv", "--against", load_format_1_run().folder)
    assert output.assert_failed("was fitted in format 1", "Fit its config.yaml again")
