"""Early stopping that does not bias the fold's score.

The fold's validation rows are split into two halves. Each half selects the round at which the *other* half is
predicted, so no row is scored at a round that it helped to select, and every training row is used for training.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class EarlyStoppingMonitor:
    """Tracks the loss of each half, and their sum, until neither half has improved for `stopping_rounds` rounds."""

    stopping_rounds: int
    min_delta: float = 0.0  # a smaller decrease of the loss is no improvement
    min_rounds: int = 1  # no earlier round is selected, unless the fit ends before it
    # For the first half, the second half, and their sum.
    best_rounds: list[int] = field(default_factory=lambda: [1, 1, 1])
    best_losses: list[float] = field(default_factory=lambda: [np.inf] * 3)

    def should_stop(self, round_number: int, losses: Sequence[float]) -> bool:
        """Record each half's loss after `round_number`, which counts from 1."""
        for index, loss in enumerate([*losses, sum(losses)]):
            is_sum = index == 2
            # A half that has stopped stays stopped, however long the other half prolongs the fit.
            is_active = is_sum or round_number - self.best_rounds[index] <= self.stopping_rounds
            is_improvement = loss < self.best_losses[index] - self.min_delta * (2 if is_sum else 1)
            if (round_number <= self.min_rounds and np.isfinite(loss)) or (is_active and is_improvement):
                self.best_losses[index], self.best_rounds[index] = loss, round_number
        return round_number - max(self.best_rounds[:2]) >= self.stopping_rounds

    def get_best_rounds(self) -> list[int]:
        """Raise ValueError if a half never had a finite loss, which would select an untrained model."""
        if not np.isfinite(self.best_losses).all():
            raise ValueError(
                "the early stopping metric is not finite on the validation rows. Set another eval_metric or metric."
            )
        return self.best_rounds
