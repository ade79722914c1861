"""Render a comparison of runs as text, Markdown, JSON or CSV."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stackrun.errors import format_count, format_list
from stackrun.report import tables
from stackrun.report.comparison.changes import list_changes
from stackrun.report.comparison.ranking import GROUP_KEYS, Entry, Group
from stackrun.report.tables import Column
from stackrun.report.wording import (
    describe_thresholds,
    describe_tuning,
    format_interval,
    format_number,
    format_result_name,
    format_verdict_lines,
)
from stackrun.runs import UnreadableRun, get_interval, get_score

_SHORT_RUNS, _SHORT_GROUPS, _SHORT_UNREADABLE, _SHORT_CHANGES = 20, 4, 8, 6
_RESULT_KEYS = ("name", "kind", "cv", "test", "cv_interval", "test_interval", "leaky", "note", "tuned", "threshold")
_LEADER_KEYS = ("vs_leader", "vs_leader_interval", "changes")
_CSV_COLUMNS = (
    *("run", "name", "kind", "group", "rank", "metric", "cv", "cv_low", "cv_high", "test", "leaky", "status"),
    *("best", "vs_leader", "vs_leader_low", "vs_leader_high", "changes", "threshold"),
)
_LEGEND = (
    "vs leader is the cv score's gain over the first run, so a minus sign always means worse. "
    "Where its 95% interval includes zero, the data cannot tell the two runs apart."
)


def _assign_ranks(entries: Sequence[Entry]) -> list[int | None]:
    counter = iter(range(1, len(entries) + 1))
    return [next(counter) if entry.result["ranked"] else None for entry in entries]


def _compare_with_leader(group: Group, entry: Entry) -> tuple[float | None, tuple[float, float] | None, list[str]]:
    gain = group.compute_paired_gain(entry)
    return (
        group.compute_gain_over_leader(entry),
        gain.interval if gain else None,
        list_changes(entry.run.report, group.best_entries[0].run.report),
    )


def build_records(groups: Sequence[Group], unreadable: Sequence[UnreadableRun]) -> list[dict[str, Any]]:
    """Return one record for each result. Only a run's best result is compared with the leader."""
    records = []
    for index, group in enumerate(groups, 1):
        comparisons = {entry: _compare_with_leader(group, entry) for entry in group.best_entries}
        for entry, rank in zip(group.entries, _assign_ranks(group.entries), strict=True):
            run, result = entry.run, entry.result
            records.append(
                {"run": run.directory.name, "run_dir": str(run.directory), "status": run.report["status"]}
                | {"metric": group.metric, "group": index, "rank": rank, "best": result["name"] == run.report["best"]}
                | {key: result.get(key) for key in _RESULT_KEYS}
                | dict(zip(_LEADER_KEYS, comparisons.get(entry, (None, None, None)), strict=True))
            )
    nulls = dict.fromkeys(("metric", "group", "rank", "best", *_RESULT_KEYS, *_LEADER_KEYS))
    return records + [
        {"run": run.directory.name, "run_dir": str(run.directory), "status": run.status} | nulls for run in unreadable
    ]


def render_json(groups: Sequence[Group], unreadable: Sequence[UnreadableRun]) -> str:
    return "[" + ",\n ".join(json.dumps(row) for row in build_records(groups, unreadable)) + "]"


def render_csv(groups: Sequence[Group], unreadable: Sequence[UnreadableRun]) -> str:
    rows = []
    for row in build_records(groups, unreadable):
        flat = row | {key: (row[key] or {}).get(row["metric"]) for key in ("cv", "test", "cv_interval")}
        for part in ("cv", "vs_leader"):
            flat[f"{part}_low"], flat[f"{part}_high"] = flat[f"{part}_interval"] or (None, None)
        flat["changes"] = "; ".join(row["changes"] or ())
        rows.append([flat[key] for key in _CSV_COLUMNS])
    return tables.format_csv(_CSV_COLUMNS, rows)


@dataclass(frozen=True)
class ComparisonRenderer:
    """Renders for a terminal of `width` columns, or as Markdown if `width` is None."""

    width: int | None
    shows_all_results: bool  # otherwise only each run's best
    is_truncated: bool  # with many runs, show only the best ones and the newest

    def render(self, groups: Sequence[Group], unreadable: Sequence[UnreadableRun]) -> str:
        shown = groups[: _SHORT_GROUPS if self.is_truncated else None]
        is_single_run = sum(len(group.runs) for group in groups) == 1
        blocks = [block for group in shown for block in self._render_group(group, groups[0], is_single_run)]
        lines = [_LEGEND] if any(group.runs[1:] for group in shown) else []
        if hidden_count := sum(len(group.runs) for group in groups[len(shown) :]):
            lines.append(f"Add --all to see {format_count(hidden_count, 'more run')} on other data or folds.")
        if groups and not (is_single_run or self.shows_all_results):
            lines.append("To see every model and strategy of one run: stackrun compare RUN")
        listed_runs = unreadable[-_SHORT_UNREADABLE if self.is_truncated else 0 :]
        lines += [f"{run.directory.name} is {run.status}." for run in listed_runs]
        if hidden_count := len(unreadable) - len(listed_runs):
            lines.append(f"Add --all to see {format_count(hidden_count, 'more damaged or unfinished run')}.")
        return "\n\n".join([*blocks, *map(self.format_paragraph, lines)])

    def format_paragraph(self, text: str) -> str:
        return tables.escape_markdown(text) if self.width is None else tables.wrap_paragraph(text, self.width)

    def _format_lines(self, lines: Sequence[str]) -> Iterator[str]:
        if lines:
            yield ("\n" if self.width else "\n\n").join(map(self.format_paragraph, lines))

    def _format_table(self, columns: list[Column], rows: list[list[str]]) -> str:
        if self.width is None:
            return tables.format_markdown_table(columns, rows)
        return tables.format_table(columns, rows, self.width)

    def _render_group(self, group: Group, newest: Group, is_single_run: bool) -> Iterator[str]:
        yield self.format_paragraph(_format_heading(group, newest))
        by_result, shown = is_single_run or self.shows_all_results, group.best_entries
        if group.runs[1:] or not by_result:
            max_count = _SHORT_RUNS if self.is_truncated else len(shown)
            shown = [entry for index, entry in enumerate(shown) if index < max_count or entry.run is group.runs[0]]
            yield from self._render_runs(group, shown)
        if by_result:
            yield self._format_table(*_build_results_table(group))
        lines, report = [], group.runs[0].report
        if hidden_count := len(group.best_entries) - len(shown):
            lines.append(f"Add --all to see {format_count(hidden_count, 'more run')}.")
        for run in (entry.run for entry in shown):
            remarks = describe_tuning(run.report) + describe_thresholds(run.report)
            lines += [f"{run.directory.name}: {remark}" for remark in remarks]
            if run.report["failures"]:
                lines.append(f"{run.directory.name} is incomplete: {format_list(run.report['failures'])} failed.")
        if not group.runs[1:] and report["verdict"] and group.metric == report["metric"]:
            lines += format_verdict_lines(report["verdict"], group.metric)
        yield from self._format_lines(lines)

    def _render_runs(self, group: Group, shown: Sequence[Entry]) -> Iterator[str]:
        columns = [Column("rank", False, 4), Column("run", True), Column("best result", True, 1), Column("cv")]
        columns += [Column("test", False, 3), Column("vs leader"), Column("95% interval", False, 2)]
        rows, summaries, ranks = [], [], {entry: rank for rank, entry in enumerate(group.best_entries, 1)}
        for entry in shown:
            cells = [str(ranks[entry]), entry.run.directory.name, format_result_name(entry.result)]
            cells += [format_number(get_score(entry.result, part, group.metric)) for part in ("cv", "test")]
            gain, bounds, differences = _compare_with_leader(group, entry)
            is_leader = entry is group.best_entries[0]
            rows.append(cells + (["", ""] if is_leader else [format_number(gain, True), format_interval(bounds, True)]))
            summaries.append("" if is_leader else self._summarize_changes(differences, bool(gain)))
        if not group.runs[1:]:
            yield self._format_table(columns[1:-2], [row[1:-2] for row in rows])
            return
        wide_table = (
            [*columns, Column("how it differs from the leader", True)],
            [[*row, summary] for row, summary in zip(rows, summaries, strict=True)],
        )
        if self.width is None or tables.is_within_width(*wide_table, self.width):
            yield self._format_table(*wide_table)
            return
        yield self._format_table(columns, rows)
        lines = [f"{row[1]}: {summary}" for row, summary in zip(rows, summaries, strict=True) if summary]
        yield from self._format_lines(["How each run differs from the leader:", *lines])

    def _summarize_changes(self, differences: list[str], scores_differ: bool) -> str:
        max_count = len(differences) if self.shows_all_results else _SHORT_CHANGES
        more = [f"and {len(differences) - max_count} more"] if differences[max_count:] else []
        return (
            "; ".join(differences[:max_count] + more)
            or f"same columns and settings{', but other code or files' * scores_differ}"
        )


def _format_heading(group: Group, newest: Group) -> str:
    file = group.runs[0].report["data"]["source"].replace("\\", "/").rpartition("/")[2]
    subject = format_count(len(group.runs), "run") if group.runs[1:] else group.runs[0].directory.name
    direction = "higher" if group.sign > 0 else "lower"
    heading = f"{subject} on {file}, by cross-validated (cv) {group.metric}; {direction} is better."
    keys = [key for key in GROUP_KEYS if group.key[key] != newest.key[key]]
    implied = {"table": "rows", "folds": "rows", "method": "metric"}
    reasons = [GROUP_KEYS[key] for key in keys if implied.get(key) not in keys]
    return f"{heading} Ranked apart: {', '.join(reasons)}." if reasons else heading


def _build_results_table(group: Group) -> tuple[list[Column], list[list[str]]]:
    columns = [Column("rank", False, 3), Column("result", True), Column("kind", True, 2), Column("cv")]
    columns += [Column("95% interval", False, 4), Column("test"), Column("run", True)]
    column_count = len(columns) - (len(group.runs) == 1)
    rows = []
    for entry, rank in zip(group.entries, _assign_ranks(group.entries), strict=True):
        result = entry.result
        cv, test = (format_number(get_score(result, part, group.metric)) for part in ("cv", "test"))
        interval = format_interval(get_interval(result, "cv", group.metric))
        cells = [str(rank or "-"), format_result_name(result), result["kind"], cv, interval, test]
        rows.append([*cells, entry.run.directory.name][:column_count])
    return columns[:column_count], rows
