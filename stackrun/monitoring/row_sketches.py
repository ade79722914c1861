"""Sketches of rows, by which `score` recognises a training row whose numbers were exported again with fewer digits.

A sketch has a digest of the features that rounding cannot change, and a few random linear projections of the others.
Rounding moves a projection by a bounded amount, which the digits of the later file determine. A run stores no
projection, since those would reveal the values: only one-way digests of the grid cells that contain them.
"""

import json
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from stackrun.core.task import Rows
from stackrun.schema.definition import Schema

PROJECTION_COUNT = 12
_MAX_EXACT_INTEGER = 1000  # integers below it survive rounding to _MIN_DIGITS digits
_MIN_DIGITS = 3
_MIN_LOST_DIGITS = 6  # in one row; few rows that were not rounded have this many trailing zeros
_RESOLVED_DIGITS = 14  # later digits change in a spreadsheet, or in pandas' read_csv
_FLOAT32_ERROR = 2.0**-23  # relative: a cast to float32, followed by its shortest decimal representation
_SAMPLE_SIZE = 2000
_BLOCK_CELL_COUNT = 100_000
# The rounding error of a function's inputs is unknown, so its output gets a relative tolerance within these bounds.
_DERIVED_ERROR_RANGE = (1e-5, 1e-2)


@dataclass(frozen=True)
class Grid:
    projections: slice
    step: float  # as a share of a projection's standard deviation


# Rounding to significant digits costs each column the same share of its scale, and rounding to decimals costs each the
# same amount. Half of the projections are weighted for each case.
_RELATIVE, _ABSOLUTE = slice(0, PROJECTION_COUNT // 2), slice(PROJECTION_COUNT // 2, PROJECTION_COUNT)
# In order of preference. Stored digests depend on these.
GRIDS = tuple(Grid(projections, 2.0**-power) for projections in (_RELATIVE, _ABSOLUTE) for power in (15, 9, 4))


@dataclass(frozen=True)
class SketchColumn:
    """A numeric feature that rounding can change, as it was in training."""

    position: int  # in Rows.values
    exponent: int  # Rows.values holds the number times two to this power
    scale: float  # the standard deviation
    digits: int  # the most significant digits of a value
    decimals: int  # the most decimals of a value
    is_derived: bool  # a feature function makes or changes it


@dataclass(frozen=True)
class SketchSpec:
    """The columns that a run's sketches project. Runs store it as JSON."""

    columns: list[SketchColumn]
    weights: list[list[float]]  # shape (columns, PROJECTION_COUNT)

    @classmethod
    def fit(cls, rows: Rows, schema: Schema) -> Self:
        rng, columns = np.random.default_rng(0), []
        sample = rows.values[rng.choice(len(rows), min(len(rows), _SAMPLE_SIZE), replace=False)]
        numeric_columns = {column.name: column for column in schema.feature_columns if column.role == "number"}
        for feature in (feature for feature in schema.features if feature.column in numeric_columns):
            column = numeric_columns[feature.column]
            scaled = np.nan_to_num(sample[:, rows.get_index(feature)])
            values = np.ldexp(scaled[scaled != 0], -column.exponent)
            if len(values) and (values % 1 == 0).all() and (np.abs(values) < _MAX_EXACT_INTEGER).all():
                continue
            digits, decimals = (int(count[0]) for count in _infer_format(*_count_digits(values), values != 0, axis=0))
            scale = float(scaled.std()) or 1.0
            columns.append(
                SketchColumn(rows.get_index(feature), column.exponent, scale, digits, decimals, bool(column.made_by))
            )
        scales = np.array([column.scale for column in columns])[:, None]
        weights = rng.normal(size=(len(columns), PROJECTION_COUNT))
        weights[:, _RELATIVE] /= scales
        weights /= np.linalg.norm(weights * scales, axis=0)
        return cls(columns, weights.tolist())

    @classmethod
    def parse_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls([SketchColumn(**column) for column in fields["columns"]], fields["weights"])

    def format_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def positions(self) -> list[int]:
        return [column.position for column in self.columns]

    def compute_projections(self, rows: Rows) -> np.ndarray:
        """Return an array of shape (rows, PROJECTION_COUNT). A missing value counts as 0."""
        weights, block_size = self._get_weights(), 1 + _BLOCK_CELL_COUNT // (len(self.columns) + 1)
        blocks = (rows.values[start : start + block_size, self.positions] for start in range(0, len(rows), block_size))
        return np.vstack([np.where(np.isnan(block), 0, block) @ weights for block in blocks])

    def compute_tolerances(self, rows: Rows) -> np.ndarray:
        """Return how far rounding may have moved each projection of the later `rows`.

        The shape is (rows, 2, PROJECTION_COUNT). The first tolerances assume one number format for each column. The
        second assume one for each row, as in a file that joins two exports, and are 0 unless the row shows rounding.
        """
        block_count = 1 + len(rows) // _SAMPLE_SIZE  # interleaved, so that each shows the formats of all `rows`
        tolerances = np.empty((len(rows), 2, PROJECTION_COUNT))
        for start in range(block_count):
            block = rows.values[start::block_count, self.positions].astype(float)
            tolerances[start::block_count] = self._compute_block_tolerances(np.nan_to_num(block), ~np.isnan(block))
        return tolerances

    def _compute_block_tolerances(self, scaled: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        values = np.ldexp(scaled, -self._get_field("exponent"))
        (digits, exponents), is_nonzero = _count_digits(values), values != 0
        trained_steps = _compute_steps(exponents, self._get_field("digits"), self._get_field("decimals"))

        column_steps = _compute_steps(exponents, *_infer_format(digits, exponents, is_nonzero, axis=0))
        is_coarser = is_present & (column_steps > trained_steps)
        # float32 makes every integer above 2**24 even, so an odd one proves that a column of integers is intact.
        has_odd_integer = ((np.abs(values) > 2**24) & (values % 2 == 1)).any(axis=0)
        is_intact = (self._get_field("decimals") == 0) & has_odd_integer & ~is_coarser.any(axis=0)
        float32_errors = _FLOAT32_ERROR * np.abs(values) * ~(is_intact & (values != values.astype(np.float32)))
        column_errors = is_coarser * column_steps / 2 + float32_errors

        is_evidence = is_nonzero & ~self._get_field("is_derived")
        row_steps = _compute_steps(exponents, *_infer_format(digits, exponents, is_evidence, axis=1))
        row_errors = np.maximum(
            column_errors, (is_present & (row_steps > trained_steps)) * row_steps / 2 + float32_errors
        )
        lost_digits = np.log10(np.maximum(row_steps / np.maximum(trained_steps, column_steps), 1)) * is_evidence
        is_rounded_row = lost_digits.sum(axis=1, keepdims=True).round() >= _MIN_LOST_DIGITS
        row_tolerances = self._project_errors(row_errors, scaled) * is_rounded_row
        return np.stack([self._project_errors(column_errors, scaled), row_tolerances], axis=1)

    def _project_errors(self, errors: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the tolerances for the rounding `errors`, in the file's units, of `values`, in those of Rows."""
        errors = np.ldexp(errors, self._get_field("exponent"))
        if (is_derived := self._get_field("is_derived")).any():
            scales = self._get_field("scale")
            relative_errors = np.clip(4 * (errors / scales).max(axis=1, keepdims=True), *_DERIVED_ERROR_RANGE)
            errors += is_derived * relative_errors * (np.abs(values) + scales)
        weights = np.abs(self._get_weights())
        # A sum of many independent uniform errors stays within five standard deviations, far below its maximum.
        tolerances = np.minimum(errors @ weights, 5 * np.sqrt(errors**2 @ weights**2 / 3))
        return tolerances + 1e-13 * (np.abs(values) @ weights)  # the floating-point error of the projection

    def _get_field(self, name: str) -> np.ndarray:
        return np.array([getattr(column, name) for column in self.columns])

    def _get_weights(self) -> np.ndarray:
        return np.reshape(self.weights, (len(self.columns), PROJECTION_COUNT))


def _infer_format(
    digits: np.ndarray, exponents: np.ndarray, mask: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most significant digits and the most decimals along `axis`, among the values that `mask` selects."""
    return (
        digits.max(axis, keepdims=True, initial=_MIN_DIGITS, where=mask),
        (digits - 1 - exponents).max(axis, keepdims=True, initial=0, where=mask),
    )


def _compute_steps(exponents: np.ndarray, digits: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    """Return the spacing of numbers with at most `digits` and `decimals`, at each of the decimal `exponents`."""
    return 10.0 ** np.maximum(exponents + 1 - digits, -decimals)


def _count_digits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of significant digits of each of `values`, and the decimal exponent of its first digit."""
    exponents = np.floor(np.log10(np.maximum(np.abs(values), 1e-250))).astype(int)
    mantissas = np.rint(values * 10.0 ** (_RESOLVED_DIGITS - 1 - exponents)).astype(np.int64)
    digits = np.full(values.shape, _RESOLVED_DIGITS)
    for zero_count in (8, 4, 2, 1):  # a binary search for the number of trailing zeros
        quotients = mantissas // 10**zero_count
        is_divisible = quotients * 10**zero_count == mantissas
        mantissas, digits = np.where(is_divisible, quotients, mantissas), digits - zero_count * is_divisible
    return digits, exponents
