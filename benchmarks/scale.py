"""Reading, fitting and predicting 100,000 and 1,000,000 rows of 50 mixed columns: time and peak memory."""

import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
from timing import STACKRUN, fit, print_machine, print_row, print_target_check, run_timed

# Each snippet is timed from its call of start(), which excludes the imports.
BARE_READ = "import polars as pl\nstart()\npl.read_csv(path, try_parse_dates=True)"
OUR_READ = """
from stackrun.config.loading import parse_config
from stackrun.io.dataset import load_data_source
config = parse_config({"dataset": {"path": path, "target": "y", "test_size": 0}, "base_models": "ridge"})
start()
load_data_source(config)"""
BARE_MODELS = """
from joblib import Parallel, delayed
from pathlib import Path
from stackrun.inference.predictor import Predictor
predictor = Predictor(Path(sys.argv[2]), sys.argv[3])
chunk = next(chunk for chunk in predictor.iter_chunks(Path(path)) if len(chunk) >= 25_000)
rows = predictor.read_rows(chunk)[:25_000]
fits = [(predictor.graph.nodes[key], rows.select(ids)) for key, ids in predictor.graph.fit_features.items()]
# As many rows as the file has, from one chunk that is already encoded.
tasks = [(fit.estimator, fit.encoder.transform(inputs)) for fit, inputs in fits] * (int(sys.argv[4]) // 25_000)
start()
Parallel(-1, backend="threading")(delayed(model.compute_outputs)(matrix) for model, matrix in tasks)"""
RESULTS = ("cv_stacking", "soft_voting", "logistic_regression")
ROUNDS = 3


def measure_snippet(code: str, *arguments: object) -> float:
    script = "import os, sys, time\nos.environ['OPENBLAS_NUM_THREADS'] = '1'\npath = sys.argv[1]\n"
    script += "def start():\n    global start_time\n    start_time = time.perf_counter()\n"
    script += f"{code}\nprint(time.perf_counter() - start_time)"
    return float(run_timed([sys.executable, "-c", script, *arguments]).stdout)


def write_table(rows: int, path: Path) -> None:
    random = np.random.default_rng(0)
    columns = {
        f"f{i}": pl.Series(
            np.where(random.random(rows) < i / 500, np.nan, random.normal(size=rows).round(4)), nan_to_null=True
        )
        for i in range(25)
    }
    columns |= {f"n{i}": random.integers(10 ** (1 + i % 4), size=rows) for i in range(10)}
    for index, levels in enumerate([2, 3, 4, 5, 6, 8, 10, 12, 20, 30, 50, 500, 20_000]):
        columns[f"c{index}"] = pl.Series([f"v{level}" for level in range(levels)]).gather(
            random.integers(levels, size=rows)
        )
    columns["day"] = random.integers(18_000, 19_500, rows).astype("datetime64[D]")
    signal = (
        columns["f0"]
        + (columns["f1"] * columns["f2"]).fill_null(0)
        + (columns["c2"] == "v1")
        + random.normal(size=rows)
    )
    pl.DataFrame(columns | {"y": np.where(signal.to_numpy() > 0, "yes", "no")}).write_csv(path)


def measure_prediction(path: Path, run: str, use: str, rows: int) -> tuple[float, float, float]:
    """Return the median seconds of the bare models and of the command, run alternately, and the command's MB."""
    command = [*STACKRUN, "predict", run, path, "--use", use, "--out", path.with_name("out.csv")]
    rounds = [(measure_snippet(BARE_MODELS, path, run, use, rows), run_timed(command).seconds) for _ in range(ROUNDS)]
    bare, ours = map(median, zip(*rounds, strict=True))
    return bare, ours, run_timed(command, memory=True).megabytes


def main(directory: Path) -> None:
    print_machine()
    path = directory / "data.csv"
    for rows in (100_000, 1_000_000):
        write_table(rows, path)
        rounds = [(measure_snippet(BARE_READ, path), measure_snippet(OUR_READ, path)) for _ in range(ROUNDS)]
        bare, our_seconds = map(median, zip(*rounds, strict=True))
        config = {"dataset": {"path": str(path), "target": "y"}, "base_models": ["lightgbm", "logistic_regression"]}
        fitted = fit(config, directory, memory=True)
        print_row("rows", "bare read s", "read and type s", "fit s", "fit MB")
        print_row(f"{rows:,}", bare, our_seconds, fitted.seconds, round(fitted.megabytes))
        print_row("predict with", "its fits", "bare models s", "predict s", "predict MB")
        counts = {row["name"]: row["fits"] for row in fitted.parse_json()["results"]}
        figures = {use: measure_prediction(path, fitted.parse_json()["run_dir"], use, rows) for use in RESULTS}
        for use, (models, seconds, megabytes) in figures.items():
            print_row(use, counts[use], models, seconds, round(megabytes))
    print_target_check("fit, GiB", fitted.megabytes * 1e6 / 2**30, 4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
