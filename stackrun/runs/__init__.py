"""The run format: find, read and write run directories. docs/runs.md describes their files."""

from stackrun.runs.lookup import find_run, list_run_directories, make_slug
from stackrun.runs.pickles import load_pickle
from stackrun.runs.reading import (
    FORMAT,
    StoredRun,
    UnreadableRun,
    get_baseline_result,
    get_result,
    open_run,
    read_baseline,
    read_report,
    read_schema,
    reject_format_1,
    wrap_load_errors,
)
from stackrun.runs.records import Report, ResultRecord, get_interval, get_score
from stackrun.runs.writing import create_run, open_atomic, write_json, write_text

__all__ = [
    "FORMAT",
    "Report",
    "ResultRecord",
    "StoredRun",
    "UnreadableRun",
    "create_run",
    "find_run",
    "get_baseline_result",
    "get_interval",
    "get_result",
    "get_score",
    "list_run_directories",
    "load_pickle",
    "make_slug",
    "open_atomic",
    "open_run",
    "read_baseline",
    "read_report",
    "read_schema",
    "reject_format_1",
    "wrap_load_errors",
    "write_json",
    "write_text",
]
