"""How the time of `report --importance` grows with a table's columns.

python benchmarks/importance.py [--columns 200 2000] [--rows 2000]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from timing import STACKRUN, fit, print_machine, print_row, run_timed

MODELS = [{"model": "lightgbm", "params": {"n_estimators": 30}}, "ridge"]


def measure(rows: int, columns: int, directory: Path) -> list[float]:
    random = np.random.default_rng(0)
    values = random.normal(size=(rows, columns)).round(3)
    target = values[:, :10] @ np.arange(1, 11) + random.normal(size=rows)
    pl.DataFrame(values).with_columns(y=target).write_csv(directory / "data.csv")
    fit({"dataset": {"path": "data.csv", "target": "y"}, "base_models": MODELS}, directory)
    report = [*STACKRUN, "report", "latest", "--runs-dir", directory / "runs"]
    return [run_timed(report).seconds, run_timed([*report, "--importance", "--use", "soft_voting"]).seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args()
    print_machine()
    print_row("columns", "`report`", "`report --importance`")
    for count in options.columns:
        with tempfile.TemporaryDirectory() as name:
            print_row(count, *measure(options.rows, count, Path(name)))
