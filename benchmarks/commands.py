"""Every command and option as a whole process, on a small table and a large one.

python benchmarks/commands.py [--rows 1000 100000] [--rounds 3]
"""

import argparse
import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import polars as pl
from joblib import cpu_count
from scale import write_table
from timing import STACKRUN, print_machine, print_row, run_timed

MODELS = ["lightgbm", {"model": "extra_trees", "params": {"min_samples_leaf": 20, "n_estimators": 30}}, "ridge"]
TUNED = [{"model": "ridge", "tune": {"alpha": {"low": 0.1, "high": 1000.0, "log": True}}, "trials": 8}]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def measure_server_startup(*arguments: object) -> float:
    port, started = find_free_port(), time.perf_counter()
    command = [*STACKRUN, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                seconds = time.perf_counter() - started
                server.terminate()
                return seconds
            time.sleep(0.05)
    raise RuntimeError(f"{command} exited with {server.returncode}.")


@contextmanager
def start_cluster(directory: Path) -> Iterator[str]:
    """Start a local Dask cluster with one worker per core, and yield its address."""
    address = f"tcp://127.0.0.1:{find_free_port()}"
    no_dashboard = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [
        "worker",
        address,
        "--host",
        "127.0.0.1",
        "--nthreads",
        "1",
        "--no-nanny",
        "--preload",
        "stackrun.execution.jobs",
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *no_dashboard], cwd=directory, stderr=subprocess.DEVNULL
        )
        for arguments in (["scheduler", "--host", address], *[worker] * cpu_count())
    ]
    try:
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def write_files(rows: int, directory: Path) -> None:
    write_table(rows, directory / "data.csv")
    frame = pl.read_csv(directory / "data.csv")
    frame.write_parquet(directory / "data.parquet")
    frame.head(1).write_csv(directory / "one.csv")
    frame.head(100).write_csv(directory / "some.csv")
    frame.with_columns(frame.to_series(0).reverse()).write_csv(directory / "later.csv")  # rows that no run trained on
    frame.write_excel(directory / "data.xlsx")
    frame.write_csv(directory / "commas.csv", separator=";", decimal_comma=True)
    (directory / "data.csv.gz").write_bytes(gzip.compress((directory / "data.csv").read_bytes(), 1))
    config = {"dataset": {"path": "data.csv", "target": "y"}, "base_models": MODELS}
    (directory / "ideas.py").write_text(
        "def add_sum(frame):\n    return frame.assign(sum=frame.iloc[:, 0] + frame.iloc[:, 1])\n"
    )
    (directory / "config.yaml").write_text(json.dumps(config))


def measure(directory: Path, rounds: int) -> dict[str, float]:
    runs, config, data = ("--runs-dir", directory / "runs"), directory / "config.yaml", directory / "data.csv"
    seconds: dict[str, float] = {}

    def run(label: str, *arguments: object, rounds: int = rounds) -> None:
        seconds[label] = median(run_timed([*STACKRUN, *arguments]).seconds for _ in range(rounds))
        print(f"{label}: {seconds[label]:.2f} s", file=sys.stderr)

    def run_uncached(label: str, *options: object) -> None:
        run(label, "fit", config, "--runs-dir", directory / "cold", *options, rounds=1)
        shutil.rmtree(directory / "cold")

    run("`init`", "init", data, "--target", "y")
    run("`check`", "check", config)
    for name in ("data.csv.gz", "commas.csv", "data.parquet", "data.xlsx"):
        run(f"`check` of {name}", "check", config, "--set", f"dataset.path={directory / name}")
    run("`fit`", "fit", config, *runs, rounds=1)
    run("`fit` again", "fit", config, *runs)
    run_uncached("`fit --no-cache`", "--no-cache")
    run_uncached("`fit --jobs 1`", "--jobs", 1)
    run_uncached("`fit` with `refit`", "--set", "refit=true")
    run_uncached("`fit` with `group`", "--set", "dataset.group=c11")
    run_uncached("`fit` with `time`", "--set", "dataset.time=day")
    run_uncached("`fit` with `nested`", "--set", "evaluation=nested")
    run_uncached("`fit` with `features`", "--set", "features=[ideas.add_sum]")
    run_uncached("`fit` of 8 tuning trials", "--set", f"base_models={json.dumps(TUNED)}")
    run_uncached("`fit` of `auto` in 20 s", "--set", "base_models=auto", "--set", "time_limit=20")
    with start_cluster(directory) as address:
        run("", "fit", config, "--runs-dir", directory / "cold", "--scheduler", address, "--set", "folds=2", rounds=1)
        run_uncached("`fit --scheduler`", "--scheduler", address)
    predict = ("predict", "latest", *runs, "--use", "soft_voting", "--out", directory / "out.csv")
    run("`predict` of one row", *predict, directory / "one.csv")
    run("`predict`", *predict, data)
    run("`predict --proba`", *predict, data, "--proba")
    run("`predict` of Parquet", *predict, directory / "data.parquet")
    run("`predict --interval`", *predict, data, "--interval", 0.9)
    run("`explain` of 100 rows", "explain", "latest", directory / "some.csv", *runs, "--use", "soft_voting", rounds=1)
    run("`score`", "score", "latest", directory / "later.csv", *runs)
    run("`score --against`", "score", "latest", directory / "later.csv", *runs, "--against", "latest", "--use", "ridge")
    ship = ("ship", "latest", *runs, "--out", directory / "shipped")
    run("`ship`", *ship, "--use", "soft_voting")
    run("`ship --max-mb`", *ship, "--max-mb", 1, rounds=1)
    seconds["`serve`, until it answers"] = measure_server_startup("latest", *runs, "--use", "soft_voting")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory / 'mlflow.db'}"
    with chdir(directory):
        run("`export --mlflow`", "export", "latest", *runs, "--mlflow", rounds=1)
    run("`compare`", "compare", *runs)
    run("`compare --all --format json`", "compare", *runs, "--all", "--format", "json")
    run("`report`", "report", "latest", *runs)
    run("`report --importance`", "report", "latest", *runs, "--importance", "--use", "soft_voting", rounds=1)
    run("`export`", "export", "latest", *runs, "--out", directory / "export")
    run("`cache`", "cache", *runs)
    run("`cache --clear`", "cache", *runs, "--clear", rounds=1)
    run("`schema`", "schema")
    run("`examples`", "examples", directory / "examples", rounds=1)
    return {label: value for label, value in seconds.items() if label}  # one run only warmed the cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--rounds", type=int, default=3)
    options, columns = parser.parse_args(), []
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as name:
            write_files(rows, Path(name))
            columns.append(measure(Path(name), options.rounds))
    print_machine()
    print_row("seconds", *(f"{rows:,} rows" for rows in options.rows))
    for label in columns[0]:
        print_row(label, *(round(column[label], 2) for column in columns))


if __name__ == "__main__":
    main()
