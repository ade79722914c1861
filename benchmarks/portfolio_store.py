"""The stored predictions of the portfolio search, and the scores of their blends."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from portfolio_tables import GENERATORS, STAGES, format_table_name
from scipy.stats import rankdata

from stackrun.ensembling.strategies.nnls import solve_simplex_weights

TARGETS_FILE = "targets.npz"
SCALARS = ("seconds", "nominal_seconds", "inference_cost", "priority")  # stored beside each fit's predictions


@dataclass
class StoredTable:
    source: str
    row_count: int
    class_count: int
    fold_size: int
    targets: np.ndarray  # of the first fold's validation rows, and then of the held-out rows
    names: list[str]
    errors: np.ndarray  # shape (configurations, rows, outputs); of two classes, only the second
    scalars: dict[str, np.ndarray]  # by key of SCALARS, one value for each configuration

    @property
    def is_synthetic(self) -> bool:
        return self.source in GENERATORS

    @cached_property
    def gram(self) -> np.ndarray:
        return self.compute_gram(np.arange(len(self.targets)))

    def compute_gram(self, rows: np.ndarray) -> np.ndarray:
        errors = self.errors[:, rows].reshape(len(self.names), -1).astype(float)
        return errors @ errors.T

    def find_indices(self, names: Collection[str]) -> list[int]:
        return [self.names.index(name) for name in names if name in self.names]

    def compute_error(self, indices: Sequence[int], gram: np.ndarray, rows: np.ndarray) -> float:
        """Return the error on `rows` of the blend that is best for `gram`."""
        weights = solve_simplex_weights(gram[np.ix_(indices, indices)])
        return self.score_errors(np.tensordot(weights, self.errors[indices], 1)[rows], rows)

    def score_errors(self, errors: np.ndarray, rows: np.ndarray) -> float:
        """Return 1 - ROC AUC, the log loss or the RMSE of a prediction with these `errors` on `rows`."""
        targets = self.targets[rows]
        if not self.class_count:
            return float(np.sqrt(np.mean(errors**2)))
        if self.class_count > 2:
            return float(-np.log((errors[np.arange(len(rows)), targets] + 1).clip(1e-4)).mean())
        positive_count = targets.sum()
        mean_rank = rankdata(errors[:, 0] + targets)[targets == 1].mean()
        return float(1 - (mean_rank - (positive_count + 1) / 2) / (len(rows) - positive_count))


def load_tables(store: Path, stage_count: int) -> list[StoredTable]:
    """Load the tables of the first `stage_count` stages, with the configurations that reached the last of them."""
    directories = {
        (source, row_count): store / format_table_name(source, row_count)
        for stage in STAGES[:stage_count]
        for source, row_count, _ in stage
    }
    last_directories = [directories[source, row_count] for source, row_count, _ in STAGES[stage_count - 1]]
    names = sorted({path.stem for directory in last_directories for path in directory.glob("fits/*.npz")})
    return [_load_table(*key, directory, names) for key, directory in directories.items() if directory.exists()]


def _load_table(source: str, row_count: int, directory: Path, names: list[str]) -> StoredTable:
    stored = np.load(directory / TARGETS_FILE)
    class_count, targets = int(stored["class_count"]), np.r_[stored["valid"], stored["test"]]
    fits = {name: dict(np.load(path)) for name in names if (path := directory / "fits" / f"{name}.npz").exists()}
    errors = np.array([np.r_[fit["valid"], fit["test"]] for fit in fits.values()])
    errors -= np.eye(class_count)[targets] if class_count else targets[:, None]
    errors = errors[:, :, 1:] if class_count == 2 else errors
    scalars = {key: np.array([fit[key] for fit in fits.values()]) for key in SCALARS}
    return StoredTable(source, row_count, class_count, len(stored["valid"]), targets, list(fits), errors, scalars)
