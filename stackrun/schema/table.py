"""Named columns of raw cells, with the source location of each row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from stackrun.config.names import clean_text, find_name, normalize_name
from stackrun.config.specs import DatasetSpec
from stackrun.errors import InputError, Notice, suggest

Categories = dict[str, list[str] | None]  # the columns with a categorical dtype, each with its levels if it is ordered
UNNAMED_PREFIX = "unnamed column"


class RowError(InputError):
    """An invalid row or cell. `row` is its number in `Table.line_numbers`, which is zero-based for records."""

    def __init__(self, text: str, row: int | None = None, column: str | None = None) -> None:
        super().__init__(text)
        self.row, self.column = row, column


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame  # text, or the dtypes that the source records
    line_numbers: pl.Series
    source: str
    separator: str | None = None
    encoding: str | None = None
    empty_row_count: int = 0  # skipped rows
    decimal_point_columns: frozenset[str] = frozenset()  # already parsed, and their text had a decimal point
    categories: Categories = field(default_factory=dict)
    sheet: str | None = None
    notices: tuple[Notice, ...] = ()  # about skipped lines and sheets
    reread: Callable[[], Iterator[Table]] | None = None  # if the table is a chunk: yields every chunk of its file
    has_independent_rows: bool = False  # records: each row is parsed like a one-row file with `separator`

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def has_declared_types(self) -> bool:
        """True for a frame or a Parquet file, and False for a text file or a sheet."""
        return not (self.separator or self.sheet)

    @property
    def legacy_encoding(self) -> str | None:
        return None if (self.encoding or "ascii").startswith(("ascii", "utf")) else self.encoding

    def get_column(self, name: str) -> pl.Series:
        """Return the column without its name, because polars interprets names such as * and ^a$ as patterns."""
        return self.frame.get_column(name).alias("")

    @cached_property
    def dtypes(self) -> dict[str, pl.DataType]:
        return dict(zip(self.frame.columns, self.frame.dtypes, strict=True))

    def select(self, names: Iterable[str]) -> Table:
        return replace(self, frame=pl.DataFrame([self.frame[name] for name in names]))

    def format_line(self, row: int) -> str:
        return f"{'line' if self.separator and not self.has_independent_rows else 'row'} {self.line_numbers[row]}"

    def format_location(self, row: int, column: str | None) -> str:
        return f"{self.source}, {self.format_line(row)}{'' if column is None else f', column {column!r}'}"

    def make_error(self, row: int, column: str | None, problem: str) -> RowError:
        return RowError(f"{self.format_location(row, column)}: {problem}", self.line_numbers[row], column)

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names_by_key: dict[str, list[str]] = {}
        for name in self.frame.columns:
            names_by_key.setdefault(normalize_name(name), []).append(name)
        return names_by_key

    def find_column(self, name: str) -> str | None:
        """Return the table's spelling of `name`, which may differ in case and whitespace, or None."""
        if name in self.dtypes:
            return name
        return find_name(clean_text(name), self._names_by_key.get(normalize_name(name), []))

    def require_column(self, name: str, spec: DatasetSpec, key: str) -> str:
        """Return `find_column(name)`, or raise an error that is located at `dataset.<key>`."""
        if (match := self.find_column(name)) is None:
            hint = f" The sheet {self.sheet!r} was read. To choose another, set dataset.sheet." if self.sheet else ""
            raise spec.make_error(
                f"{self.source} has no column {name!r}. {suggest(name, self.frame.columns)}{hint}", key
            )
        return match

    def reject_nested_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if (dtype := self.dtypes[name]).is_nested():
                raise InputError(
                    f"{self.source}: the column {name!r} holds {dtype} values, which models cannot use. "
                    "List it in dataset.drop."
                )

    def take(self, rows: np.ndarray | pl.Series) -> Table:
        columns = {name: self.get_column(name).gather(rows) for name in self.frame.columns}
        return replace(self, frame=pl.DataFrame(columns), line_numbers=self.line_numbers[rows])
