"""Call the user's `features` functions on a pandas frame, and compare their outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl

from stackrun.config.names import clean_text
from stackrun.errors import InputError, format_list, get_first_line
from stackrun.io.frames import as_polars
from stackrun.schema.cells import as_text
from stackrun.user_code.functions import FeatureFunction, format_error_location


@dataclass(frozen=True)
class FunctionChain:
    """Functions that are applied in order, each to the output of the previous one."""

    functions: Sequence[FeatureFunction]
    target: str

    def iter_steps(self, frame: pd.DataFrame) -> Iterator[tuple[FeatureFunction, pd.DataFrame, pd.DataFrame]]:
        """Yield (function, input frame, output frame) for each function."""
        frame = frame.reset_index(drop=True)
        for function in self.functions:
            before, frame = frame, self._call(function, frame)
            yield function, before, frame

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        result = frame
        for _, _, result in self.iter_steps(frame):  # noqa: B007
            pass
        return result.set_axis(frame.index)

    def _call(self, function: FeatureFunction, frame: pd.DataFrame) -> pd.DataFrame:
        try:
            result = function.call(frame.copy())
        except Exception as error:  # the user's code can raise anything
            raise InputError(self._format_failure(function, error, frame)) from error
        if not isinstance(result, pd.DataFrame):
            kind = "nothing" if result is None else f"a {type(result).__name__}"
            raise InputError(f"{function.name} returned {kind}. It must return the pandas frame with its new columns.")
        if len(result) != len(frame):
            raise InputError(
                f"{function.name} got {len(frame):,} rows and returned {len(result):,}. Every row needs a prediction, "
                "so it must keep each row once. To look values up in another table, merge with how='left'."
            )
        if not result.index.equals(frame.index) and result.index.sort_values().equals(frame.index):
            result = result.sort_index()
        result = result.set_axis([clean_text(str(name)) for name in result.columns], axis=1).reset_index(drop=True)
        if result.columns.has_duplicates:
            raise InputError(
                f"{function.name} returned two columns named {result.columns[result.columns.duplicated()][0]!r}."
            )
        if self.target in result:
            raise InputError(f"{function.name} made a column named {self.target!r}, as the target is. Rename it.")
        return result

    def _format_failure(self, function: FeatureFunction, error: Exception, frame: pd.DataFrame) -> str:
        reason = get_first_line(error)
        text = f"{function.name} failed{format_error_location(error)} ({type(error).__name__}: {reason})."
        if isinstance(error, KeyError | AttributeError | NameError) and repr(self.target) in reason:
            return (
                f"{text} These functions never get the target, since later files do not have it. "
                "To learn from the target, use a pipeline with `preprocess: frame`."
            )
        return (
            f"{text} It got the columns {format_list((f'{name} ({kind})' for name, kind in frame.dtypes.items()), 30)}."
        )


def find_differing_rows(left: pd.Series, right: pd.Series, allow_rounding: bool = False) -> np.ndarray:
    """Return a mask of the rows whose values differ, regardless of the dtypes and indexes of `left` and `right`.

    With `allow_rounding`, ignore floating-point error, since vectorised arithmetic can depend on the batch size.
    """
    if left.set_axis(right.index).equals(right):
        return np.zeros(len(left), bool)
    first, second = (as_polars({"": series})[0].to_series() for series in (left, right))
    if all(series.dtype.is_numeric() or series.dtype == pl.Boolean for series in (first, second)):
        first_values, second_values = (series.cast(pl.Float64).to_numpy() for series in (first, second))
        if not allow_rounding or not (first.dtype.is_float() or second.dtype.is_float()):
            return ~np.isclose(first_values, second_values, rtol=0, atol=0, equal_nan=True)
        epsilon = np.finfo(np.float32 if pl.Float32 in (first.dtype, second.dtype) else np.float64).eps
        scale = np.abs(first_values[np.isfinite(first_values)]).max(initial=0)
        return ~np.isclose(first_values, second_values, rtol=1e-6, atol=1e-12 + 16 * epsilon * scale, equal_nan=True)
    return as_text(first).ne_missing(as_text(second)).to_numpy()


def find_differing_column(expected: pd.DataFrame, actual: pd.DataFrame, names: Sequence[str]) -> str:
    """Return the first of `names` that `actual` lacks, or that differs by more than floating-point error; or ""."""
    if expected.set_axis(actual.index).equals(actual):  # compares whole blocks, which is faster for a wide frame
        return ""
    for name in names:
        if name not in actual or find_differing_rows(expected[name], actual[name], allow_rounding=True).any():
            return name
    return ""


def split_batch(row_count: int) -> list[np.ndarray]:
    """Return the row indices of two random halves, or no half if `row_count` is 1."""
    return np.array_split(np.random.default_rng(0).permutation(row_count), 2) if row_count > 1 else []
