"""`fit`, `compare` and `predict` with four plain models on each table, and how each strategy fares on test rows.

python benchmarks/main_job.py SUITE [SUITE ...]
"""

import io
import json
import math
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import polars as pl
from sklearn import metrics
from tables import Table, load_suite
from timing import STACKRUN, fit, print_machine, print_row, run_timed

STRATEGIES = ["cv_stacking", "nnls", "greedy", "blending", "soft_voting", "naive_stacking"]


def compute_error(table: Table, predicted: pl.DataFrame) -> float:
    """Compute the test error with scikit-learn, from the output of `predict`."""
    actual = pl.read_csv(table.directory / "test.csv.gz", infer_schema=False)[table.target]
    if table.task == "regression":
        return metrics.root_mean_squared_error(actual.cast(float), predicted[table.target])
    probabilities = predicted.select("^proba_.*$").to_numpy()
    if table.task == "binary":
        return 1 - metrics.roc_auc_score(actual, probabilities[:, 1])
    return metrics.log_loss(actual, probabilities)


def measure(table: Table, directory: Path) -> dict[str, float]:
    """Return the ratio of each strategy's test error to the best single model's."""
    linear = "ridge" if table.task == "regression" else "logistic_regression"
    plain_linear = "linear_regression" if table.task == "regression" else linear
    strategies = [
        *STRATEGIES,
        {"strategy": "cv_stacking", "name": "cv_stacking, plain linear", "meta_model": plain_linear},
    ]
    config = table.make_config(base_models=["lightgbm", "xgboost", "random_forest", linear], strategies=strategies)
    result = fit(config, directory, memory=True)
    report, runs_option = result.parse_json(), ["--runs-dir", directory / "runs"]
    errors = {
        row["name"]: table.get_error(row["test"])
        for row in json.loads(run_timed([*STACKRUN, "compare", "--format", "json", *runs_option]).stdout)
    }
    options = [] if table.task == "regression" else ["--proba"]
    predicted = run_timed([*STACKRUN, "predict", "latest", table.directory / "test.csv.gz", *options, *runs_option])
    if not math.isclose(compute_error(table, pl.read_csv(io.StringIO(predicted.stdout))), errors[report["best"]]):
        raise SystemExit(f"{table.name}: predict does not give the reported test score.")
    verdict = report["verdict"]
    test_gain = errors[verdict["baseline"]] - errors[verdict["strategy"]]
    figures = errors[report["best"]], result.seconds, round(result.megabytes), predicted.seconds
    print_row(table.name, report["best"], *figures, verdict["outcome"], verdict["difference"], test_gain)
    for warning in report["warnings"]:
        print(f"{table.name}: {warning}", file=sys.stderr)
    return {
        row["name"]: errors[row["name"]] / errors[verdict["baseline"]]
        for row in report["results"]
        if row["kind"] == "strategy"
    }


if __name__ == "__main__":
    print_machine()
    print_row("table", "best", "test error", "fit s", "MB", "predict s", "verdict", "cv gain", "test gain")
    ratios = []
    for table in (table for directory in sys.argv[1:] for table in load_suite(Path(directory))):
        with tempfile.TemporaryDirectory() as name:
            ratios.append(measure(table, Path(name)))
    print_row("strategy", "test error over the best model's", "at worst")
    for name in ratios[0]:
        if all(name in table_ratios for table_ratios in ratios):  # only some runs have a slim_blend
            print_row(
                name,
                geometric_mean(table_ratios[name] for table_ratios in ratios),
                max(table_ratios[name] for table_ratios in ratios),
            )
