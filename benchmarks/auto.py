"""The test error of `base_models: auto`, against published errors or against another checkout that runs beside it.

    python benchmarks/auto.py SUITE --work DIR
    python benchmarks/auto.py SUITE --work DIR --limit 10 --checkout DIR

If SUITE has published.csv (dataset, method, metric_error), there is a ratio to each method. The runs stay in
DIR/runs, where benchmarks/shipping.py can measure them.
"""

import argparse
import csv
import os
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from tables import Table, load_suite
from timing import fit, print_machine, print_row


def read_published_errors(suite: Path) -> dict[str, dict[str, float]]:
    """Return the errors by table and method."""
    errors: dict[str, dict[str, float]] = defaultdict(dict)
    if (path := suite / "published.csv").exists():
        for row in csv.DictReader(path.read_text("utf-8").splitlines()):
            errors[row["dataset"]][row["method"]] = float(row["metric_error"])
    return errors


def measure_auto(table: Table, limit: float, work: Path, checkout: Path | None = None) -> tuple[float, float]:
    """Return the test error of the best result, and the seconds of the whole process."""
    work.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONSAFEPATH": "1", "PYTHONPATH": str(checkout)} if checkout else None
    result = fit(table.make_config(base_models="auto", time_limit=limit), work, "--no-cache", environment=environment)
    report = result.parse_json()
    best = next(record for record in report["results"] if record["name"] == report["best"])
    return table.get_error(best["test"]), result.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--limit", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--checkout", type=Path, help="other code of stackrun, as from `git archive`")
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="only these tables")
    options = parser.parse_args()
    print_machine()
    published, ratios = read_published_errors(options.suite), defaultdict(list)
    for table in load_suite(options.suite):
        if table.name not in (options.tables or [table.name]):
            continue
        peers = published[table.name]
        if options.checkout:
            peers["checkout"] = measure_auto(table, options.limit, options.work / "checkout", options.checkout)[0]
        error, seconds = measure_auto(table, options.limit, options.work)
        if not ratios:
            print_row("table", "error", "seconds", *peers)
        print_row(table.name, error, seconds, *(error / peer_error for peer_error in peers.values()))
        for method, peer_error in peers.items():
            ratios[method].append(error / peer_error)
    print_row("geometric mean", "", "", *map(geometric_mean, ratios.values()))


if __name__ == "__main__":
    main()
