"""A stored run's out-of-fold predictions, as the `Predictions`, `FoldTargets` and `Folds` of training."""

from functools import cached_property
from pathlib import Path

import numpy as np

from stackrun import runs
from stackrun.core.folds import Folds
from stackrun.core.predictions import Predictions
from stackrun.core.task import FoldTargets
from stackrun.inference.prediction_tables import (
    OUT_OF_FOLD_FILE,
    extract_predictions,
    extract_targets,
    read_stored_table,
)


class StoredOutOfFold:
    """Every array is indexed by position, as in `Folds`."""

    def __init__(self, run_directory: Path, report: runs.Report) -> None:
        self.frame, self.data = read_stored_table(run_directory / OUT_OF_FOLD_FILE), report["data"]

    def __getitem__(self, name: str) -> Predictions:
        return extract_predictions(self.frame, name, self.data["classes"])

    def _get_column(self, name: str) -> np.ndarray | None:
        return self.frame[name].to_numpy() if name in self.frame.columns else None

    @cached_property
    def targets(self) -> FoldTargets:
        frame, classes, weights = self.frame, self.data["classes"], self.frame["weight"].to_numpy()
        repeats = len(frame["repeat"].unique())
        return FoldTargets(
            extract_targets(frame, classes),
            tuple(classes),
            self.data["positive"],
            None if (weights == 1).all() else weights,
            self._get_column("group"),
            self._get_column("time"),
            split_indices=(frame["repeat"] * (self.data["folds"] // repeats) + frame["fold"]).to_numpy(),
        )

    @cached_property
    def folds(self) -> Folds:
        """The rows are those that some fold validated, numbered from 0. The splits have no training rows."""
        repeats, split_indices = len(self.frame["repeat"].unique()), self.targets.split_indices
        rows = np.arange(len(split_indices)) % (len(split_indices) // repeats)
        splits = tuple((np.empty(0, int), rows[split_indices == index]) for index in range(self.data["folds"]))
        return Folds(splits, repeats, is_forward=not self.frame["scored"].all())
