"""`auto` on 1,000,000 rows with 100,000 ids, and on 5,000 columns: it must keep its time limit, and stay under 6 GiB.

python benchmarks/auto_limits.py [LIMIT]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from timing import fit, print_machine, print_target_check

ROWS, USERS, ITEMS = 1_000_000, 100_000, 20_000


def write_long_table(path: Path) -> None:
    """Users and items each have an effect. The best possible RMSE is 1, and that of the mean is 1.8."""
    random = np.random.default_rng(0)
    user, item, numbers = (
        random.integers(USERS, size=ROWS),
        random.integers(ITEMS, size=ROWS),
        random.normal(size=(4, ROWS)),
    )
    y = random.normal(size=USERS)[user] + random.normal(size=ITEMS)[item] + numbers[0] / 2 + random.normal(size=ROWS)
    columns = {
        "user": user,
        "item": np.char.add("item", item.astype(str)),
        "shop": random.choice(list("abcdefghijkl"), ROWS),
    }
    columns |= {"day": random.integers(19_000, 19_700, ROWS).astype("datetime64[D]"), "y": y.round(3)}
    pl.DataFrame(columns | {f"x{index}": values.round(3) for index, values in enumerate(numbers)}).write_csv(path)


def write_wide_table(path: Path) -> None:
    """Twenty of the columns have an effect. The best possible RMSE is 1, and that of the mean is 2.4."""
    random = np.random.default_rng(0)
    numbers = random.normal(size=(5000, 5000)).round(3)
    y = numbers[:, ::250].sum(axis=1) / 2 + random.normal(size=len(numbers))
    pl.DataFrame(numbers).with_columns(y=y.round(3)).write_csv(path)


def measure_limits(directory: Path, limit: float) -> None:
    config = {
        "dataset": {"path": str(directory / "data.csv"), "target": "y"},
        "base_models": "auto",
        "time_limit": limit,
    }
    result = fit(config, directory, memory=True)
    for row in result.parse_json()["results"]:
        print(f"{row['name']}: test RMSE {row['test']['rmse']:.3f}, {row['fit_seconds']:.0f} s of fits")
    print_target_check("seconds", result.seconds, limit)
    print_target_check("peak GiB", result.megabytes * 1e6 / 2**30, 6)


if __name__ == "__main__":
    print_machine()
    for write_table in (write_long_table, write_wide_table):
        with tempfile.TemporaryDirectory() as name:
            write_table(Path(name, "data.csv"))
            measure_limits(Path(name), float(sys.argv[1]) if sys.argv[1:] else 60)
