"""Group the runs that are comparable, and rank their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stackrun.config.registry import METRICS
from stackrun.errors import InputError, suggest
from stackrun.report.comparison.pairing import Gain, compute_difference, compute_gain
from stackrun.runs import Report, ResultRecord, StoredRun, get_score, read_baseline
from stackrun.runs.records import Baseline

# What the runs of a group share, with the description of a mismatch.
GROUP_KEYS = {
    "rows": "other training rows or targets",
    "table": "other test rows, or no column in common",
    "folds": "other folds",
    "metric": "another metric",
    "method": "another way of computing the metric, other costs, or an edited scorer",
    "evaluation": "another kind of evaluation",
}


@dataclass(frozen=True, eq=False)
class Entry:
    """One result of one run."""

    run: StoredRun
    result: ResultRecord

    def load_baseline(self, metric: str) -> Baseline | None:
        """Return the run's baseline.json if it describes this result by `metric`, and otherwise None."""
        try:
            baseline = read_baseline(self.run.directory / "baseline.json")
        except InputError:
            return None
        is_match = (baseline["best"], baseline["metric"]) == (self.result["name"], metric)
        return baseline if is_match and get_score(self.result, "cv", metric) is not None else None


@dataclass(frozen=True)
class Group:
    """Runs that can be ranked together."""

    key: dict[str, Any]
    runs: list[StoredRun]  # newest first

    @property
    def metric(self) -> str:
        return self.key["metric"]

    @property
    def sign(self) -> int:
        entry = METRICS.get(self.metric)
        return 1 if (entry.greater_is_better if entry else self.runs[0].report["greater_is_better"]) else -1

    @cached_property
    def entries(self) -> list[Entry]:
        """Every result of every run, best first."""
        sign = self.sign

        def get_sort_key(entry: Entry) -> tuple[bool, float]:
            value = get_score(entry.result, "cv", self.metric)
            return value is None or bool(entry.result["note"]), -sign * float(f"{value or 0:.12g}")

        return sorted((Entry(run, result) for run in self.runs for result in run.report["results"]), key=get_sort_key)

    @cached_property
    def best_entries(self) -> list[Entry]:
        """One result for each run, best first: the one that the run chose, or its best by another metric."""
        best_by_run: dict[int, Entry] = {}
        for entry in self.entries:
            report = entry.run.report
            is_reranked = report["metric"] != self.metric and entry.result["ranked"]
            if is_reranked or entry.result["name"] == report["best"]:
                best_by_run.setdefault(id(entry.run), entry)
        return list(best_by_run.values())

    @cached_property
    def _leader_baseline(self) -> Baseline | None:
        return self.best_entries[0].load_baseline(self.metric)

    def compute_gain_over_leader(self, entry: Entry) -> float | None:
        """Return the gain of `entry` over the first run, which is zero or negative."""
        score = get_score(entry.result, "cv", self.metric)
        leader_score = get_score(self.best_entries[0].result, "cv", self.metric)
        if score is None or leader_score is None:
            return None
        return compute_difference(self.sign * score, self.sign * leader_score)

    def compute_paired_gain(self, entry: Entry) -> Gain | None:
        """Return that gain with its interval, or None if the runs' baseline.json files cannot be paired."""
        baseline, leader = entry.load_baseline(self.metric), self._leader_baseline
        if baseline and leader and len(baseline["blocks"]) == len(leader["blocks"]):
            return compute_gain(baseline, leader)
        return None


def group_runs(runs: Sequence[StoredRun], metric: str | None) -> list[Group]:
    """Group `runs`, which are oldest first, and return the newest group first. A run without `metric` uses its own."""
    runs = runs[::-1]
    metric_names = {name for run in runs for name in _list_metrics(run.report)}
    if metric and runs and metric not in metric_names:
        raise InputError(f"No run has the metric {metric!r}. {suggest(metric, sorted(metric_names))}")
    runs_by_key: dict[tuple[Any, ...], list[StoredRun]] = {}
    for run, table_id in zip(runs, _assign_table_ids([run.report for run in runs]), strict=True):
        report, fingerprint = run.report, run.report["fingerprint"]
        run_metric = metric if metric and metric in _list_metrics(report) else report["metric"]
        scoring = fingerprint["folds"], run_metric, fingerprint["metrics"][run_metric], report["evaluation"]
        runs_by_key.setdefault((fingerprint["rows"], table_id, *scoring), []).append(run)
    return [Group(dict(zip(GROUP_KEYS, key, strict=True)), members) for key, members in runs_by_key.items()]


def _assign_table_ids(reports: Sequence[Report]) -> list[int]:
    """Return an id for each report, equal for runs on the same training and test rows.

    Equal targets are not enough, since any two tables that are sorted by class may have them. Runs must also share
    their files or one column's values, directly or through other runs (union-find).
    """
    parents = list(range(len(reports)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    first_index: dict[str, int] = {}
    for index, report in enumerate(reports):
        fingerprint, columns = report["fingerprint"], report["data"]["columns"]
        digests = [fingerprint["data"], fingerprint["files"], *(column["digest"] for column in columns)]
        for digest in filter(None, digests):
            other_index = first_index.setdefault(fingerprint["rows"] + digest, index)
            kept, joined = sorted((find_root(index), find_root(other_index)))
            parents[joined] = kept
    return [find_root(index) for index in range(len(reports))]


def _list_metrics(report: Report) -> list[str]:
    return list(next(result["cv"] for result in report["results"] if result["cv"]))
