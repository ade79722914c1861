"""`stackrun serve`: the time for one row, then many clients at once with bad requests among them.

python benchmarks/serving.py RUN FILE [--use NAME] [--clients 50] [--seconds 60]

FILE is a CSV of rows to send. Each answer is checked against `stackrun predict` on that file. The clients run on the
same machine as the server, and take some of its time.
"""

import argparse
import asyncio
import io
import json
import random
import re
import statistics
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import psutil
from timing import STACKRUN, print_figure, print_machine, print_target_check, run_timed

import stackrun
from stackrun.inference.predictor import Predictor
from stackrun.schema.definition import Schema

ROWS = 1000


@dataclass
class Case:
    body: bytes
    status: int
    expected: dict | None = None


def read_records(path: Path, schema: Schema) -> list[dict]:
    """Return the rows as JSON records, with numeric columns as numbers and the others as strings."""
    frame = pl.read_csv(path, infer_schema=False, n_rows=ROWS)
    for name in (column.name for column in schema.required_columns if column.role == "number"):
        numbers = frame[name].cast(pl.Float64, strict=False)
        frame = frame.with_columns(numbers) if numbers.null_count() == frame[name].null_count() else frame
    return frame.drop(schema.target, strict=False).to_dicts()


def make_invalid_cases(record: dict, schema: Schema) -> list[Case]:
    first = schema.required_columns[0].name
    invalid_records = [{name: value for name, value in record.items() if name != first}, record | {first: [1]}]
    invalid_records += [
        record | {column.name: "not a number"} for column in schema.required_columns if column.role == "number"
    ][:1]
    return [
        Case(b'[{"cut": ', 400),
        Case(b"[5]", 422),
        *(Case(json.dumps([record]).encode(), 422) for record in invalid_records),
    ]


def is_expected_response(case: Case, status: int, response: dict, tolerance: float) -> bool:
    if status != case.status or case.expected is None:
        return status == case.status
    (prediction,) = response["predictions"]
    return all(
        abs(prediction[name] - float(text)) <= tolerance
        if isinstance(prediction[name], float)
        else str(prediction[name]).lower() == text.lower()
        for name, text in case.expected.items()
    )


async def run_client(port: int, cases: list[Case], seconds: float, tolerance: float, counts: Counter) -> list[float]:
    """Send requests on one persistent connection. An HTTP library would take more time than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    end, times = time.perf_counter() + seconds, []
    while (started := time.perf_counter()) < end:
        case = random.choice(cases)
        writer.write(
            b"POST /predict HTTP/1.1\r\nHost: local\r\nContent-Length: %d\r\n\r\n" % len(case.body) + case.body
        )
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        times.append(1000 * (time.perf_counter() - started))
        counts["bad requests"] += case.expected is None
        counts["wrong answers"] += not is_expected_response(case, int(head.split()[1]), json.loads(body), tolerance)
    writer.close()
    return times


def print_times(label: str, times: list[float]) -> None:
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"{label}: median {median:.3g} ms, 99th percentile {p99:.3g} ms")


async def measure(
    server: psutil.Process, port: int, valid_cases: list[Case], invalid_cases: list[Case], tolerance: float, options
) -> None:
    counts, memory = Counter(), []
    single_client_times = await run_client(port, valid_cases, options.seconds / 12, tolerance, counts)
    print_times("one client", single_client_times)
    print_target_check("ms for one row", statistics.median(single_client_times), 5)

    async def sample_memory() -> None:
        for _ in range(6):
            await asyncio.sleep(options.seconds / 6)
            memory.append(server.memory_info().rss / 1e6)

    cases = valid_cases + invalid_cases * max(1, len(valid_cases) // 9 // len(invalid_cases))
    clients = [run_client(port, cases, options.seconds, tolerance, counts) for _ in range(options.clients)]
    _, *client_times = await asyncio.gather(sample_memory(), *clients)
    times = [time_ms for one_client in client_times for time_ms in one_client]
    print_times(f"{options.clients} clients", times)
    print(
        f"{len(times):,} requests, {counts['bad requests']:,} of them bad: {len(times) / options.seconds:,.0f} a second"
    )
    print_target_check("wrong answers", counts["wrong answers"], 0)
    print("MB after each sixth of the time:", *(f"{megabytes:.1f}" for megabytes in memory))
    print_figure("MB gained after the first sixth", memory[-1] - memory[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--use", default="recommended")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    print_machine()
    run = stackrun.load(options.run)
    schema, use_option = Schema.from_run(run.folder, run.report), ["--use", options.use]
    records = read_records(options.file, schema)
    output = run_timed(
        [*STACKRUN, "predict", run.folder, options.file, *use_option, *["--proba"] * bool(run.classes)]
    ).stdout
    expected = pl.read_csv(io.StringIO(output), infer_schema=False).head(len(records))
    tolerance = 1e-4 * (1 if run.classes else run.out_of_fold["target"].std())
    valid_cases = [
        Case(json.dumps([record]).encode(), 200, row) for record, row in zip(records, expected.to_dicts(), strict=True)
    ]
    if not schema.inputs:  # else the user's functions come first
        predictor, started = Predictor(run.folder, options.use), time.perf_counter()
        for record in records:
            predictor.create_reader().read(predictor.convert_records([record]))
        print_figure("ms to read one record", 1000 * (time.perf_counter() - started) / len(records))
    command = [*STACKRUN, "serve", run.folder, "--port", "0", *use_option]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if match := re.search(r"at http://127\.0\.0\.1:(\d+)", line):
                    invalid_cases = make_invalid_cases(records[0], schema)
                    asyncio.run(
                        measure(
                            psutil.Process(server.pid), int(match[1]), valid_cases, invalid_cases, tolerance, options
                        )
                    )
                    break
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
