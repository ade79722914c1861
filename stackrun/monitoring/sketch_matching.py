"""Match the sketches of a new file's rows with the stored digests of the training rows' grid cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from stackrun.core.task import Rows
from stackrun.monitoring.row_digests import compute_cell_digests, compute_row_digests
from stackrun.monitoring.row_sketches import GRIDS, SketchSpec
from stackrun.schema.definition import Schema


@dataclass(frozen=True)
class Sketches:
    """The sketches of a new file's rows."""

    keys: np.ndarray  # uint64 digests of the features that rounding cannot change
    projections: np.ndarray
    tolerances: np.ndarray  # as SketchSpec.compute_tolerances returns them

    @classmethod
    def compute(cls, rows: Rows, schema: Schema, spec: SketchSpec) -> Self:
        keys = compute_row_digests(rows, schema, masked_indices=spec.positions)
        return cls(keys, spec.compute_projections(rows), spec.compute_tolerances(rows))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class GridMatches:
    """The result of looking up some new rows in one grid."""

    row_indices: np.ndarray
    is_match: np.ndarray
    collision_rate: float  # the estimated probability that a new row matches
    sample_size: float  # the effective number of rows behind that estimate
    is_sparse: bool  # no two training rows share a cell even of the next coarser grid
    is_finest_grid: bool  # so the rows are rounded little, or not at all


def match_grids(
    sketches: Sketches,
    tolerances: np.ndarray,
    row_indices: np.ndarray,
    id_digests: np.ndarray,
    training_cells: np.ndarray,
) -> Iterator[GridMatches]:
    """Look each of `row_indices` up in the first of GRIDS whose cells are wider than its `tolerances`.

    `training_cells` has shape (distinct training rows, GRIDS). It includes any digest of the id that
    `id_digests` has. The rows that fit no grid come last, with no match and a collision rate of 1.
    """
    for grid_index, grid in enumerate(GRIDS):
        fits_grid = (2 * tolerances[row_indices, grid.projections] < grid.step).all(axis=1)
        indices, row_indices = row_indices[fits_grid], row_indices[~fits_grid]
        if not len(indices):
            continue
        source_indices, digests = compute_cell_digests(
            sketches.keys[indices], sketches.projections[indices], tolerances[indices], grid
        )
        cells = pl.Series(training_cells[:, grid_index])
        is_hit = pl.Series(digests + id_digests[indices][source_indices]).is_in(cells.implode()).to_numpy()
        cells_per_row = len(digests) / len(indices)
        has_coarser_grid = any(other.projections == grid.projections for other in GRIDS[grid_index + 1 :])
        yield GridMatches(
            indices,
            is_match=np.bincount(source_indices[is_hit], minlength=len(indices)) > 0,
            collision_rate=min(1.0, cells_per_row * float(cells.is_duplicated().to_numpy().mean())),
            sample_size=len(cells) / cells_per_row,
            is_sparse=has_coarser_grid and pl.Series(training_cells[:, grid_index + 1]).is_unique().all(),
            is_finest_grid=grid_index == 0,
        )
    if len(row_indices):
        yield GridMatches(
            row_indices, np.zeros(len(row_indices), bool), 1.0, 1.0, is_sparse=False, is_finest_grid=False
        )
