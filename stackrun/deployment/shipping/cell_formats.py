"""The cell formats of a card's number and date inputs.

A format is listed only if `example.py`, given that format, returns the same values as the run's own reader.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from stackrun.deployment.shipping import example
from stackrun.errors import InputError
from stackrun.inference.profile import extract_numeric_columns
from stackrun.schema.cells import MISSING_MARKERS, normalize_cells
from stackrun.schema.dates import compute_date_part
from stackrun.schema.definition import Column, Schema
from stackrun.schema.quantities import DURATION_UNITS
from stackrun.schema.row_reader import RowReader
from stackrun.schema.table import Table

Json = dict[str, Any]
_CELLS_PER_SHAPE, _MAX_SHAPES = 40, 100
# Probes for a column without sample text. Both field orders are valid, so only the run's settings decide them.
_DATE_PROBES = [
    *(f"{date}{time}" for date in ("03/04/2021", "03.04.2021", "03-04-2021") for time in ("", " 15:06", " 15:06:07")),
    *("2021/04/03", "2021/04/03 15:06:07", "20210403", "3 April 2021", "April 3, 2021", "03-Apr-2021"),
]
_TIME_PATTERN = (
    r"(?i)\d\d?:\d\d(?P<second>:\d\d)?(?P<fraction>\.\d+)?(?:(?P<space> ?)(?P<period>[ap]m))?"
    r"(?:(?P<zone_space> ?)(?P<zone>z|[-+]\d\d:?\d\d))?"
)
_DIRECTIVES_BY_DIGIT_COUNT = {1: ["%d", "%m"], 2: ["%d", "%m", "%y"], 4: ["%Y"], 8: ["%Y%m%d"], 14: ["%Y%m%d%H%M%S"]}


def list_missing_spellings(schema: Schema) -> list[str]:
    return sorted({*MISSING_MARKERS, *(spelling.lower() for spelling in schema.reading.get("missing") or ())})


def infer_formats(column: Column, schema: Schema, table: Table | None) -> tuple[Json, str | None]:
    """Return the card's keys for parsing `column`, and a cell of `table` that `example.py` cannot parse with them."""
    # With feature functions, `schema.inputs` describes the raw file, and `column` describes their typed output.
    column = next((raw for raw in schema.inputs if (raw.name, raw.role) == (column.name, column.role)), column)
    schema, cells = replace(schema, reading=schema.reading | schema.input_reading), []
    if table and (name := table.find_column(column.name)) and table.get_column(name).dtype == pl.String:
        cells = _sample_cells(table.get_column(name), list_missing_spellings(schema))
    decimal_mark = schema.reading.get("decimal") or "."
    is_plain = column.role == "number" and not (column.unit or column.largest_percent) and decimal_mark == "."
    if is_plain and all(re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", cell) for cell in cells):
        return {"decimal": ".", "formats": {"#": [1.0]}}, None  # This avoids a reader call per column of a wide table.

    reader = _ColumnReader(column, schema)
    values = dict(zip(cells, reader.read_cells(cells), strict=True))
    expected = {cell: value for cell, value in values.items() if value is not None and not math.isnan(value)}
    if column.role == "date":
        parse, keys = example.parse_date, _infer_date_formats(reader, expected)
    else:
        parse, keys = example.parse_number, _infer_number_formats(reader, expected, decimal_mark)
    if missing := [cell.lower() for cell, value in values.items() if value is not None and math.isnan(value)]:
        keys["missing"] = missing
    return keys, next((cell for cell, value in expected.items() if not _compare(parse, keys, cell, value)), None)


def _sample_cells(cells: pl.Series, missing: list[str]) -> list[str]:
    """Return distinct cells of each frequent shape, where the shape ignores digit values."""
    cells = normalize_cells(cells.unique(maintain_order=True))
    cells = cells.filter(~cells.str.to_lowercase().is_in(missing))
    frame = pl.DataFrame({"cell": cells, "shape": cells.str.replace_all(r"\d+", "0")})
    groups = frame.group_by("shape", maintain_order=True).agg(pl.col("cell").shuffle(0), pl.len())
    groups = groups.sort("len", descending=True, maintain_order=True).head(_MAX_SHAPES)
    return [cell for group in groups["cell"] for cell in group.head(_CELLS_PER_SHAPE)]


class _ColumnReader:
    """Reads cells of one column as `predict` does, in the units of the ONNX input."""

    def __init__(self, column: Column, schema: Schema) -> None:
        self.column = replace(column, parts=["days"] if column.role == "date" else [], view="")
        self.schema = replace(schema, columns=[self.column], inputs=[])

    def read_cells(self, cells: Sequence[str]) -> list[float | None]:
        """Return NaN for a missing value, and None for a cell that the run refuses."""
        if not cells:
            return []
        frame = pl.Series(self.column.name, cells, pl.String).to_frame()
        table = Table(frame, pl.int_range(len(cells), eager=True), "the sample", self.schema.separator)
        try:
            rows = RowReader.from_schema(self.schema).read(table)
        except InputError:
            middle = len(cells) // 2
            return self.read_cells(cells[:middle]) + self.read_cells(cells[middle:]) if middle else [None]
        return extract_numeric_columns(self.schema, rows)[self.column.name].tolist()


def _compare(parse: Callable[[str, Json], float], keys: Json, cell: str, expected: float) -> bool | None:
    """Return whether `parse` gives `expected` for `cell`, or None if it refuses the cell."""
    with suppress(ValueError, re.error):  # strptime raises re.error for a repeated directive
        return math.isclose(parse(cell, keys), expected, rel_tol=1e-11)
    return None


def _count_matches(parse: Callable[[str, Json], float], keys: Json, expected: dict[str, float]) -> int:
    return sum(bool(_compare(parse, keys, cell, value)) for cell, value in expected.items())


def _infer_number_formats(reader: _ColumnReader, expected: dict[str, float], decimal_mark: str) -> Json:
    column = reader.column
    candidates = [] if column.largest_percent or column.unit in DURATION_UNITS else ["#"]
    candidates += map(example.get_number_format, expected)
    if not expected:
        candidates += ["#%"] if column.largest_percent else []
        candidates += ["#:#", "#:#:#", f"# {column.unit}", f"#{column.unit}"] if column.unit else []
    factors = {candidate: _fit_factors(reader, candidate) for candidate in dict.fromkeys(candidates)}
    formats = {candidate: values for candidate, values in factors.items() if values}
    options = [{"decimal": mark, "formats": formats} for mark in (decimal_mark, ".", ",")]
    keys = max(options, key=lambda option: _count_matches(example.parse_number, option, expected))
    for cell, value in expected.items():
        if _compare(example.parse_number, keys, cell, value) is False:
            formats.pop(example.get_number_format(cell), None)
    return keys


def _fit_factors(reader: _ColumnReader, number_format: str) -> list[float] | None:
    """Return the factor of each `#` in `number_format`, or None if the run's value is not linear in the numbers."""
    if not (count := number_format.count("#")):
        return None
    # The row of 12s rejects a 12-hour clock, and the negated cell rejects a sign that applies to one number only.
    numbers = np.vstack([np.full(count, 10), 10 + np.eye(count, dtype=int), np.full(count, 12)])
    cells = [number_format.replace("%", "%%").replace("#", "%d") % tuple(row) for row in numbers]
    *outputs, negated = reader.read_cells([*cells, f"-{cells[0]}"])
    if not np.isfinite(values := np.array(outputs, float)).all():
        return None
    factors = [float(f"{value - values[0]:.10g}") for value in values[1:-1]]
    is_odd = negated is None or math.isclose(negated, -values[0])
    return factors if is_odd and np.allclose(numbers @ factors, values, rtol=1e-9, atol=0) else None


def _infer_date_formats(reader: _ColumnReader, expected: dict[str, float]) -> Json:
    """Use a table of month names only if it parses more cells than the English names of strptime do."""
    if not expected:
        expected = {cell: value for cell in _DATE_PROBES if (value := reader.read_cells([cell])[0])}
    months_by_word: dict[str, set[int]] = {}
    for cell, month in zip(expected, compute_date_part(np.array([*expected.values()]), "month"), strict=True):
        for word in re.findall(example.WORD_PATTERN, cell.lower()):
            months_by_word.setdefault(word, set()).add(int(month))
    month_names = {word: months.pop() for word, months in months_by_word.items() if len(months) == 1}
    candidates = [_select_date_formats(reader.column, expected, names) for names in ({}, month_names)]
    return max(candidates, key=lambda keys: _count_matches(example.parse_date, keys, expected))


def _select_date_formats(column: Column, expected: dict[str, float], month_names: dict[str, int]) -> Json:
    """Add a format for each cell that no earlier format parses, if it contradicts no other cell."""
    formats = [example.ISO_FORMAT]
    keys: Json = {"formats": formats, "utc": column.utc, "century_start": column.century_start or 1946}
    keys |= {"month_names": month_names} if month_names else {}
    rejected: set[str] = set()
    for cell, value in expected.items():
        if _compare(example.parse_date, keys, cell, value) is not None:
            continue
        for candidate in _generate_date_formats(example.replace_month_names(cell, month_names)):
            trial_keys = keys | {"formats": [*formats, candidate]}
            if candidate in rejected or not _compare(example.parse_date, trial_keys, cell, value):
                continue
            if all(_compare(example.parse_date, trial_keys, *item) is not False for item in expected.items()):
                formats.append(candidate)
                break
            rejected.add(candidate)
    return {key: value for key, value in keys.items() if key != "century_start" or "%y" in "".join(formats)}


def _generate_date_formats(cell: str) -> Iterator[str]:
    """Yield the strptime formats with the structure of `cell` that have a year and a month."""

    def format_time(match: re.Match[str]) -> str:
        parts = ["%I:%M" if match["period"] else "%H:%M", match["second"] and ":%S", match["fraction"] and ".%f"]
        parts += [match["period"] and f"{match['space']}%p", match["zone"] and f"{match['zone_space']}%z"]
        return "".join(filter(None, parts))

    def list_directives(token: str) -> list[str]:
        if token.isdecimal():
            return _DIRECTIVES_BY_DIGIT_COUNT.get(len(token), [])
        return ["%b", "%B", "%a", "%A", token] if token.isalpha() and len(token) > 2 else [token]

    tokens = re.findall(r"%.|\d+|[^\W\d]+|.", re.sub(_TIME_PATTERN, format_time, cell.replace("%", "%%"), count=1))
    options = list(map(list_directives, tokens))
    if math.prod(map(len, options)) <= 5000:
        for candidate in map("".join, product(*options)):
            if re.search("%[Yy]", candidate) and re.search("%[mbB]", candidate):
                yield candidate
