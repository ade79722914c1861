"""`auto` on forecasts, against a plain lightgbm with calendar parts and against the mean.

python benchmarks/tables.py forecasts DIRECTORY && python benchmarks/forecasts.py DIRECTORY
"""

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.metrics import root_mean_squared_error
from tables import Table, load_suite
from timing import fit, print_machine, print_row, print_target_check

LIMIT = 60


def compute_peer_errors(table: Table) -> tuple[float, float]:
    """Return the test RMSE of lightgbm with its defaults, and of the training mean."""
    train, test = (pd.read_csv(table.directory / f"{part}.csv.gz") for part in ("train", "test"))
    rows = pd.concat([train, test], ignore_index=True).drop(columns=table.target)
    if not pd.api.types.is_numeric_dtype(rows[table.time]):
        timestamps = pd.to_datetime(rows.pop(table.time)).dt
        rows = rows.assign(
            **{f"time_{part}": getattr(timestamps, part) for part in ("year", "day_of_year", "day_of_week", "hour")}
        )
    rows = rows.astype({name: "category" for name in rows if not pd.api.types.is_numeric_dtype(rows[name])})
    predicted = LGBMRegressor(verbose=-1).fit(rows[: len(train)], train[table.target]).predict(rows[len(train) :])
    actual = test[table.target]
    return root_mean_squared_error(actual, predicted), ((actual - train[table.target].mean()) ** 2).mean() ** 0.5


def main(directory: Path) -> None:
    print_machine()
    print_row("table and origin", "lightgbm", "mean", "ours", "over lightgbm", "our s", "best")
    ratios, over_mean = [], []
    for table in load_suite(directory):
        lightgbm_error, mean = compute_peer_errors(table)
        with tempfile.TemporaryDirectory() as runs:
            result = fit(table.make_config(base_models="auto", time_limit=LIMIT), Path(runs))
        report = result.parse_json()
        our_error = next(row["test"]["rmse"] for row in report["results"] if row["name"] == report["best"])
        ratios.append(our_error / lightgbm_error)
        over_mean += [our_error / mean] if lightgbm_error < mean else []
        print_row(table.name, lightgbm_error, mean, our_error, ratios[-1], result.seconds, report["best"])
    print_target_check("error over lightgbm's, geometric mean", geometric_mean(ratios), 0.95)
    print_target_check("error over the mean's, at worst, where lightgbm beats the mean", max(over_mean), 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
