"""For each budget, find the best pool of members whose total cost is within it. No base model is refitted.

Member costs are additive, in any unit. A blend gets the decision rule and the floor that the metric requires.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stackrun.config.registry import STRATEGIES
from stackrun.config.specs import StrategySpec
from stackrun.core.folds import Folds
from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.ensembling.cross_fitting import FoldLearner, Result
from stackrun.ensembling.pruning import Solver
from stackrun.ensembling.strategies import CombinerInput, Strategy
from stackrun.metrics.base import Metric
from stackrun.model.ensemble import Ensemble

SLIM_BLEND = "slim_blend"
_MAX_CELLS, _MIN_ROWS = 100_000, 5000  # of the sample that selects members; a cell is one class of one row
_MAX_REMOVAL_CANDIDATES = 12  # per step


def get_default_pool(targets: Targets) -> str:
    task = "forecast" if targets.times is not None else "classification" if targets.classes else "regression"
    return next(name for name, entry in STRATEGIES.items() if entry.default_pool_for == task)


@dataclass(frozen=True)
class SlimmingStep:
    members: tuple[str, ...]
    cost: float
    loss: float  # the solver's, on the rows that selected the members; only for ordering steps


class Slimming:
    def __init__(
        self,
        members: Mapping[str, Predictions],
        costs: Mapping[str, float],
        targets: Targets,
        folds: Folds,
        metric: Metric,
        method: str,
        *,
        threshold: bool | float = True,
        calibrate: bool = False,
        cores: int = 1,
    ) -> None:
        """`members` and `targets` are by position in `folds`, and `method` is one of `POOL_STRATEGIES`.

        `threshold` and `calibrate` are the config's keys.
        """
        self.members, self.costs = members, np.array([costs[name] for name in members], float)
        self.learner = FoldLearner(targets, folds, metric, threshold, cores)
        self.strategy = Strategy(method, StrategySpec.model_validate({"strategy": method, "calibrate": calibrate}))

    @property
    def path(self) -> list[SlimmingStep]:
        """The steps, by decreasing cost and increasing loss."""
        return self._paths[-1]

    def blend(self, budget: float, name: str = SLIM_BLEND) -> Result | None:
        """Return the best blend within `budget`, if any. Members are selected per fold, so its score is unbiased."""
        if budget < self.path[-1].cost:
            return None
        learner = self.learner

        def fit(split: int | None) -> Ensemble:
            path = self._paths[-1 if split is None else split]
            names = next(step.members for step in path if step.cost <= budget)
            inputs = self._build_inputs(names, learner.get_training_positions(split))
            return Ensemble(name, list(names), self.strategy.fit_combiner(inputs))

        def predict(ensemble: Ensemble, positions: np.ndarray) -> Predictions:
            assert ensemble.combiner is not None
            return ensemble.combiner.combine([self.members[source][positions] for source in ensemble.sources])

        out_of_fold, ensemble = learner.cross_fit(fit, predict)
        result = Result(name, "strategy", ensemble, out_of_fold, ensemble.sources, level=1)
        if self.strategy.spec.calibrate:
            learner.calibrate(result)
        learner.tune_decision(result)
        learner.finish(result)
        return result

    def _build_inputs(self, names: tuple[str, ...], positions: np.ndarray) -> CombinerInput:
        members = [self.members[name][positions] for name in names]
        return CombinerInput(self.strategy, members, self.learner.targets[positions], self.learner.metric)

    @cached_property
    def _paths(self) -> list[list[SlimmingStep]]:
        """One path for each split's training folds, and then one for all folds."""
        names = tuple(self.members)
        max_rows = max(_MAX_CELLS // max(len(self.learner.targets.classes), 1), _MIN_ROWS)

        def compute_path(split: int | None) -> list[SlimmingStep]:
            positions = self.learner.get_training_positions(split)
            if len(positions) > max_rows:
                positions = np.sort(np.random.default_rng(0).choice(positions, max_rows, replace=False))
            solve = self.strategy.create_solver(self._build_inputs(names, positions))
            steps: list[SlimmingStep] = []
            for cost, loss, indices in sorted(_search_subsets(solve, self.costs)):
                if not steps or loss < steps[-1].loss:
                    steps.append(SlimmingStep(tuple(names[index] for index in indices), cost, loss))
            return steps[::-1]

        return self.learner.map_splits(compute_path)


def _search_subsets(solve: Solver, costs: np.ndarray) -> list[tuple[float, float, tuple[int, ...]]]:
    """Return (cost, loss, member indices) for each subset that backward elimination visits.

    Each step removes the member that reduces the loss least per unit of cost. A member with zero weight stays
    available, because it may replace a more expensive one.
    """
    losses: dict[tuple[int, ...], float] = {}

    def visit(subset: np.ndarray) -> tuple[np.ndarray, float]:
        weights, loss = solve(subset)
        losses.setdefault(tuple(subset[weights != 0] if weights.any() else subset[[costs[subset].argmin()]]), loss)
        return weights, loss

    remaining = np.arange(len(costs))
    positive_costs = np.maximum(costs, 1e-9 * costs.max() or 1)
    for member in remaining:
        visit(remaining[[member]])
    weights, loss = visit(remaining)
    while len(remaining) > 1 and weights.any():
        used = np.flatnonzero(weights)
        order = np.argsort(weights[used] / positive_costs[remaining][used], kind="stable")
        solutions = {index: visit(np.delete(remaining, index)) for index in used[order[:_MAX_REMOVAL_CANDIDATES]]}
        removed = min(solutions, key=lambda index: (solutions[index][1] - loss) / positive_costs[remaining[index]])
        remaining = np.delete(remaining, removed)
        weights, loss = solutions[removed]
    return [(float(costs[list(indices)].sum()), loss, indices) for indices, loss in losses.items()]
