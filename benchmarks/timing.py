"""Measure the wall time of whole processes, and their memory including their workers."""

import json
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

STACKRUN = [sys.executable, "-m", "stackrun"]


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    megabytes: float
    stdout: str

    def parse_json(self) -> dict:
        return json.loads(self.stdout.strip().splitlines()[-1] if self.stdout[:2] != "{\n" else self.stdout)


def run_timed(command: Sequence[object], memory: bool = False, environment: dict | None = None) -> TimedRun:
    """Memory is the peak of the process tree's summed PSS, which counts a shared page once (Linux)."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        child = subprocess.Popen([str(item) for item in command], stdout=stdout, stderr=stderr, env=environment)
        process = psutil.Process(child.pid)
        samples, finished = [0], threading.Event()

        def sample_memory() -> None:
            while memory and not finished.wait(0.25):
                with suppress(psutil.Error):
                    samples.append(sum(item.memory_full_info().pss for item in (process, *process.children(True))))

        threading.Thread(target=sample_memory, daemon=True).start()
        status = child.wait()
        seconds = time.perf_counter() - started
        finished.set()
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise RuntimeError(f"{command} exited with {status}:\n{stderr.read()[-2000:]}")
        return TimedRun(seconds, max(samples) / 1e6, stdout.read())


def fit(
    config: dict, directory: Path, *options: object, memory: bool = False, environment: dict | None = None
) -> TimedRun:
    """Run `stackrun fit --json`, with its config and runs in `directory`."""
    path = directory / "config.yaml"
    path.write_text(json.dumps(config), "utf-8")
    return run_timed(
        [*STACKRUN, "fit", path, "--json", "--runs-dir", directory / "runs", *options], memory, environment
    )


def print_row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def print_machine() -> None:
    print(f"{psutil.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")


def print_figure(label: str, value: float) -> None:
    print(f"{label}: {value:.3g}", flush=True)


def print_target_check(label: str, value: float, target: float, at_least: bool = False) -> None:
    is_met = value >= target if at_least else value <= target
    print(
        f"{label}: {value:.3g} (target {'>=' if at_least else '<='} {target:g}: {'met' if is_met else 'MISSED'})",
        flush=True,
    )
