"""Infer the separator, the header row and the column names from a sample of a file's cells."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from stackrun import limits
from stackrun.config.names import clean_text, normalize_name, parse_finite_float
from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, Notice, format_count, format_list
from stackrun.io.frames import check_column_count

Grid = list[list[str]]
SAMPLE_ROWS = 100
csv.field_size_limit(limits.LINE_CHARACTERS)


@dataclass(frozen=True)
class Layout:
    first_row: int  # the zero-based index of the first data row
    names: list[str]  # "" for an empty header cell
    notices: tuple[Notice, ...] = ()


def read_sample_grid(lines: Sequence[str], separator: str) -> Grid:
    return list(islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), SAMPLE_ROWS))


def choose_separator(lines: Sequence[str], expected_names: Sequence[str], preferred: str | None) -> str:
    """Return the separator that yields most `expected_names`, then most rows of equal width. `preferred` wins ties."""
    expected = set(map(normalize_name, expected_names))

    def score_separator(separator: str) -> tuple[int, float]:
        grid = [row for row in read_sample_grid(lines, separator) if any(map(str.strip, row))]
        widths = Counter(len(row) for row in grid if len(row) > 1)
        match_count = max(
            (len(expected & set(map(normalize_name, row))) for row in grid[:30] if len(row) > 1), default=0
        )
        return match_count, max(widths.values(), default=0)

    # The comma is last because it is also a decimal mark. A space is chosen only if it yields expected names.
    best = max((preferred or "") + ";\t|,", key=score_separator)
    if score_separator(" ")[0] > score_separator(best)[0] and not score_separator(best)[1]:
        return " "
    is_one_column = expected and any(normalize_name(line.strip().strip('"')) in expected for line in lines[:1])
    return ";" if is_one_column else best


def find_layout(grid: Grid, spec: DatasetSpec, expected_names: Sequence[str], source: str) -> Layout:
    grid = [[clean_text(cell) for cell in row] for row in grid]
    cell_counts = [sum(map(bool, row)) for row in grid]  # of non-empty cells
    if not any(cell_counts):
        raise InputError(f"{source}: the file is empty.")
    check_column_count(max(map(len, grid)), source)
    # Titles and notes above the table have fewer cells than its header.
    candidates = [index for index, count in enumerate(cell_counts[:30]) if 2 * count > max(cell_counts)]
    candidates = candidates or [cell_counts.index(max(cell_counts))]
    expected = set(map(normalize_name, (*expected_names, *spec.header)))
    match_counts = [len(expected & set(map(normalize_name, grid[index]))) for index in candidates]
    if spec.header and 2 * max(match_counts) <= len(spec.header):
        width = len(grid[candidates[0]])  # in a file with no header, a sparse first row is data
        first_row = next(index for index, row in enumerate(grid) if len(row) == width and cell_counts[index])
        return Layout(first_row, _get_configured_names(spec, width, source))
    header = spec.header_line - 1 if spec.header_line else _find_header(grid, cell_counts, candidates, match_counts)
    if header >= len(grid) or not cell_counts[header]:
        raise spec.make_error(f"{source} has nothing on line {header + 1}.", "header_line")
    names, rows = grid[header], [row for row in grid[header + 1 :] if any(row)]
    if len(names) > 1 and not spec.header_line and _is_data_row(names, rows, has_expected_name=max(match_counts) > 0):
        raise InputError(
            f"{source}, line {header + 1}: this looks like data, not column names ({format_list(names, 4)}). "
            "Add a header row, or list the names in dataset.header. If they are the names, set dataset.header_line."
        )
    if duplicates := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise InputError(f"{source}, line {header + 1}: two columns are named {duplicates[0]!r}. Rename one.")
    if rows[1:] and all(len(row) == len(names) + 1 and row[0] == str(n) and row[-1] for n, row in enumerate(rows, 1)):
        names = ["", *names]  # R's write.table writes no header cell for its row numbers
    title_count = sum(map(bool, cell_counts[:header]))
    if spec.header_line or not title_count:
        return Layout(header + 1, names)
    text = (
        f"{source}: line {header + 1} was read as the header, leaving out {format_count(title_count, 'line')} "
        "above it. To choose another, set dataset.header_line."
    )
    return Layout(header + 1, names, (Notice("skipped_lines", text),))


def _find_header(grid: Grid, cell_counts: list[int], candidates: list[int], match_counts: list[int]) -> int:
    """Return one of the row indices `candidates`. `match_counts` has the number of expected names in each."""
    first, best = candidates[0], candidates[match_counts.index(max(match_counts))]
    # A label in a data row can equal an expected name by chance. The header is then the full row above it.
    if best != first and cell_counts[first] >= cell_counts[best] and not _is_all_text(grid[best]):
        return first
    if not max(match_counts):
        full_rows = (index for index in candidates[:5] if cell_counts[index] >= max(cell_counts) - 1)
        return next((index for index in full_rows if _is_all_text(grid[index])), first)
    return best


def _get_configured_names(spec: DatasetSpec, width: int, source: str) -> list[str]:
    without_target = [name for name in spec.header if name != spec.target]
    for names in (spec.header, without_target):
        if len(names) == width == len(set(names)):
            return names
    raise InputError(f"{source}: dataset.header must give {width} distinct names, one for each column.")


def _is_number(cell: str) -> bool:
    return parse_finite_float(cell.replace(",", ".")) is not None


def _is_all_text(row: list[str]) -> bool:
    return not any(map(_is_number, row))


def _is_data_row(names: list[str], rows: Grid, has_expected_name: bool) -> bool:
    """Return whether `names` are mostly numbers above numeric columns, or values that recur in `rows`."""
    data_count = 0
    for index, name in enumerate(names):
        cells = [row[index] for row in rows if index < len(row) and row[index]]
        is_year = has_expected_name and name.isdecimal() and name not in cells
        if name and name not in (str(index), str(index + 1)) and not is_year:  # indices and years are common names
            data_count += name in cells or (_is_number(name) and any(map(_is_number, cells)))
    if has_expected_name:  # spectra have wavelengths as names, but their target's name does not recur as a label
        is_all_data = all(_is_number(name) or any(name in row for row in rows) for name in names if name)
        return is_all_data and 2 * data_count > len(names)
    return 2 * data_count >= len(names)
