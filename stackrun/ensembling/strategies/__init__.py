"""Strategies that combine predictions. Each is one module, with one line in the registry.

A module defines `fit_combiner(inputs) -> Combiner`. If its registry entry has `is_pool`, it also defines
`create_solver(inputs) -> Solver`, for pruning and slimming. A strategy receives only `inputs`, whose rows the
cross-fitter selects, so it cannot leak into its score.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

import numpy as np

from stackrun.config.registry.strategies import STRATEGIES, StrategyEntry
from stackrun.config.specs import StrategySpec
from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows, Targets
from stackrun.ensembling.pruning import Solver, prune_weights
from stackrun.learners.candidates import Candidate
from stackrun.metrics.base import Metric
from stackrun.model.ensemble import Pool, Stack

Combiner = Pool | Stack


@dataclass(frozen=True)
class Strategy:
    name: str
    spec: StrategySpec
    meta: Candidate | None = None  # a stack's estimator; None if its meta model is a pool strategy

    @property
    def entry(self) -> StrategyEntry:
        return STRATEGIES[self.spec.strategy]

    @property
    def method(self) -> str:
        """The name of the strategy that fits the combiner."""
        pool_name = self.spec.meta_model.model if self.spec.meta_model and not self.meta else None
        return pool_name or self.spec.strategy

    @property
    def _module(self) -> ModuleType:
        return import_module(f"{__name__}.{STRATEGIES[self.method].module}")

    def fit_combiner(self, inputs: CombinerInput) -> Combiner:
        return self._module.fit_combiner(replace(inputs, targets=inputs.targets.normalize_weights()))

    def create_solver(self, inputs: CombinerInput) -> Solver:
        return self._module.create_solver(replace(inputs, targets=inputs.targets.normalize_weights()))


@dataclass(frozen=True)
class CombinerInput:
    strategy: Strategy
    members: list[Predictions]
    targets: Targets
    metric: Metric
    rows: Rows | None = None  # the original features, under `passthrough`

    def compute_pruned_weights(self, solve: Solver) -> np.ndarray:
        return prune_weights(solve, len(self.members), len(self.targets))

    @property
    def user_weights(self) -> np.ndarray:
        return np.array(self.strategy.spec.weights or [1] * len(self.members), float)
