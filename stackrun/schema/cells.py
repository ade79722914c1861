"""A column's cells as normalized text, and the markers of a missing value."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from stackrun.config.names import normalize_name, parse_finite_float

# Never a category or a class.
NULL_MARKERS = frozenset({"", "nan", "null", "<na>", "nat", "\\n", "?", "#n/a", "#na"})
# Missing in numeric and date columns. Elsewhere they can be values: NA is Namibia's code.
AMBIGUOUS_MISSING_MARKERS = frozenset(
    {"na", "n/a", "n.a.", "-", "--", "---", "\u2013", "\u2014", ".", "..", "missing", "(blank)"}
)
MISSING_WORDS = frozenset({"none", "nil", "unknown"})
_SPREADSHEET_ERRORS = frozenset(
    {f"#{word}!" for word in ("div/0", "value", "ref", "num", "null", "spill", "calc", "field", "blocked", "error")}
    | {"#connect!", "#busy!", "#unknown!", "#python!", "#name?", "#getting_data"}
)
MISSING_MARKERS = NULL_MARKERS | AMBIGUOUS_MISSING_MARKERS | MISSING_WORDS | _SPREADSHEET_ERRORS
MAX_EXAMPLE_COUNT = 20
MAX_SHORT_LENGTH = 256  # up to this many cells, a loop in Python is faster than polars, whose calls take 0.1 ms each
# The whitespace that polars strips. Python would also strip four control characters.
_WHITESPACE = "\t\n\v\f\r \x85\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def group_indices[Key: Hashable](keys: Iterable[Key]) -> dict[Key, np.ndarray]:
    """Return the indices of each distinct key, in order of first occurrence."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return {key: np.array(indices) for key, indices in groups.items()}


def split_by_type(column: pl.Series) -> list[tuple[np.ndarray, pl.Series]]:
    """Return the row indices and the cells of each Python type in an Object column. Any other column is one part."""
    if column.dtype != pl.Object:
        return [(np.arange(len(column)), column)]
    cells = np.array(column.to_list(), object)
    return [(rows, pl.Series(cells[rows].tolist())) for rows in group_indices(map(type, cells)).values()]


def as_text(column: pl.Series) -> pl.Series:
    """Cast `column` to strings. An integer that is stored as a float has no `.0`."""
    column = column.alias("")  # polars interprets some names as patterns
    if column.dtype == pl.String:
        return column
    if column.dtype == pl.Object:
        texts = np.empty(len(column), object)
        for rows, cells in split_by_type(column):
            texts[rows] = as_text(cells).to_list()
        return pl.Series(texts.tolist(), dtype=pl.String)
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.replace(r"\.0$", "")
    return column.dt.to_string("iso") if column.dtype == pl.Duration else column.cast(pl.String)


def cast_flags_to_numbers(column: pl.Series) -> pl.Series:
    """Replace true and false, as booleans or as text, with 1 and 0."""
    if column.dtype == pl.String and column.cast(pl.Float64, strict=False).null_count() > column.null_count():
        return column.str.replace(r"(?i)^\s*true\s*$", "1").str.replace(r"(?i)^\s*false\s*$", "0")
    return column.cast(pl.Int8) if column.dtype == pl.Boolean else column


def parse_match_keys(text: pl.Series) -> pl.Series:
    """Parse cells to match them by value. An integer of 16 digits or more is null, since float64 may merge two."""
    return text.cast(pl.Float64, strict=False).set(text.str.contains(r"^[-+]?0*[1-9]\d{15,}$"), None)


def normalize_cells(text: pl.Series) -> pl.Series:
    return text.fill_null("").str.normalize("NFC").str.replace_all("\xa0", " ").str.strip_chars()


def read_texts(column: pl.Series, missing: Iterable[str]) -> np.ndarray:
    """Return the cells as Python strings, normalized like `normalize_cells`. A missing-value marker becomes ""."""
    markers, cells = MISSING_MARKERS.union(map(str.lower, missing)), as_text(column).to_list()
    texts = {}
    for cell in set(cells):
        text = unicodedata.normalize("NFC", cell or "").replace("\xa0", " ").strip(_WHITESPACE)
        texts[cell] = "" if text.lower() in markers else text
    return np.fromiter(map(texts.__getitem__, cells), object, len(cells))


@dataclass(frozen=True)
class FactorizedColumn:
    """A column as its distinct values and a code for each row, so that each value is parsed once."""

    values: pl.Series  # normalized text; "" for an empty cell
    codes: np.ndarray  # each row's index into `values`

    @classmethod
    def from_series(cls, column: pl.Series) -> Self:
        text = as_text(column).fill_null("")
        distinct = text.unique(maintain_order=True)
        return cls(normalize_cells(distinct), text.cast(pl.Enum(distinct)).to_physical().to_numpy())

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.values))

    def find_first_cell(self, mask: np.ndarray) -> tuple[int, str]:
        """Return the first row whose value is selected by `mask`, a mask over `values`, and that value."""
        row = int(mask[self.codes].argmax())
        return row, self.values[int(self.codes[row])]

    def find_examples(self, mask: np.ndarray) -> dict[str, int]:
        """Map the first `MAX_EXAMPLE_COUNT` values that `mask` selects to their first rows."""
        codes = np.flatnonzero(mask)[:MAX_EXAMPLE_COUNT].tolist()
        return {self.values[code]: int((self.codes == code).argmax()) for code in codes}

    def match_spellings(self, spellings: Iterable[str]) -> np.ndarray:
        """Return a mask of the `values` that are among `spellings`, ignoring case. Numbers match by value."""
        normalized = list(map(normalize_name, spellings))
        numbers = [number for number in map(parse_finite_float, normalized) if number is not None]
        is_match = self.values.str.to_lowercase().is_in(normalized)
        if numbers:
            is_match |= parse_match_keys(self.values).is_in(numbers).fill_null(False)
        return is_match.to_numpy()

    @property
    def canonical(self) -> pl.Series:
        """`values` with one spelling for 1 and 1.0, and for TRUE and true."""
        text = self.values.str.replace(r"^(-?\d+)\.0+$", "${1}")
        lowercase = text.str.to_lowercase()
        return lowercase.zip_with(lowercase.is_in(["true", "false"]), text)


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort the distinct `labels` by value if all are numbers, as scikit-learn sorts classes, or else as strings."""
    labels = sorted(set(labels))
    numbers = {label: parse_finite_float(label) for label in labels if label}
    return labels if None in numbers.values() else sorted(labels, key=lambda label: numbers.get(label, -np.inf) or 0)
