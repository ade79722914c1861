"""Kill `fit` at random times. After each kill, `compare` must work and a rerun must match an uninterrupted run."""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from timing import STACKRUN, fit, run_timed

CONFIG = {
    "dataset": {"builtin": "wine"},
    "folds": 3,
    "base_models": [{"model": "random_forest", "params": {"n_estimators": 60}}, "adaboost", "ridge"],
}


def get_scores(report: dict) -> list:
    return [(row["name"], row["cv"], row["test"]) for row in report["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        reference = fit(CONFIG, Path(name))
        startup_seconds = run_timed([*STACKRUN, "check", Path(name, "config.yaml")]).seconds
    kill_count = resumed_count = 0
    while kill_count < kills:
        with tempfile.TemporaryDirectory() as name:
            (config := Path(name, "config.yaml")).write_text(json.dumps(CONFIG))
            runs_option = ["--runs-dir", str(Path(name, "runs"))]
            process = subprocess.Popen(
                [*STACKRUN, "fit", config, *runs_option], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            time.sleep(rng.uniform(0.7 * startup_seconds, reference.seconds))  # nothing is written while it imports
            process.kill()
            if process.wait() == 0:
                continue
            kill_count += 1
            json.loads(run_timed([*STACKRUN, "compare", "--format", "json", *runs_option]).stdout)
            rerun = fit(CONFIG, Path(name)).parse_json()
            if get_scores(rerun) != get_scores(reference.parse_json()):
                raise SystemExit(f"After kill {kill_count}, the rerun gave other numbers.")
            resumed_count += rerun["fits"]["cached"] > 0
    print(
        f"{kill_count} kills: compare worked and the numbers matched after each; "
        f"{resumed_count} reruns reused finished fits."
    )


if __name__ == "__main__":
    main()
