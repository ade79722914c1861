import hashlib
from typing import Self

import numpy as np

from stackrun.config.names import find_label
from stackrun.config.specs import Config
from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.errors import Notice, format_list
from stackrun.metrics.base import CLASSIFICATION, Metric
from stackrun.metrics.measurements import Measurement, measure_mean


class Cost(Metric):
    """The mean cost per row. Rows of a class that was not seen in training have no cost, and are excluded."""

    name = "cost"
    tasks = CLASSIFICATION
    needs = "labels"
    config_keys = ("costs",)
    is_mean_optimal = False
    needs_decision_rule = True
    costs: np.ndarray

    def __init__(self, costs: np.ndarray) -> None:
        self.costs = costs
        self.parameter_digest = hashlib.sha256(costs.tobytes()).hexdigest()[:16]

    @classmethod
    def from_config(cls, config: Config, targets: Targets) -> Self:
        if not config.costs:
            raise config.make_error("cost needs a table of `costs`: true label -> decided label -> cost.", "metric")
        return cls(build_cost_table(config, targets.classes))

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        seen_targets = Targets(targets.values, weights=targets.row_weights * (targets.values >= 0))
        return measure_mean(self.costs[targets.values, predictions.labels], seen_targets)


def build_cost_table(config: Config, classes: tuple[str, ...]) -> np.ndarray:
    """Return `config.costs` as an array of shape (true, predicted). A pair that is not listed costs 0."""

    def find_code(label: str, *parent_keys: str) -> int:
        if (code := find_label(label, classes)) is None:
            message = f"{label!r} is not a class. The classes are {format_list(classes)}."
            raise config.make_error(message, "costs", *parent_keys, label)
        return code

    if not classes:
        raise config.make_error("costs are for classes, and the task is regression.", "costs")
    table = np.full((len(classes),) * 2, np.nan)
    for true_label, row in (config.costs or {}).items():
        for predicted_label, cost in row.items():
            cell = find_code(true_label), find_code(predicted_label, true_label)
            if not np.isnan(table[cell]):
                message = "this cost is given twice, under two spellings of a label."
                raise config.make_error(message, "costs", true_label, predicted_label)
            table[cell] = cost
    table = np.nan_to_num(table)
    if not (compute_regrets(table) > 0).any():
        message = "no mistake costs more than the right decision. Give a gain as a negative cost."
        raise config.make_error(message, "costs")
    return table


def check_costs(config: Config, metric: Metric, classes: tuple[str, ...]) -> list[Notice]:
    """Validate `config.costs`. Return a warning if `metric` ignores them, or if one decision is always the cheapest."""
    if not config.costs:
        return []
    table = build_cost_table(config, classes)
    if not isinstance(metric, Cost):
        text = (
            f"The cost of each result is reported, but its decisions follow {metric.name}, not the costs. "
            "To decide by the costs, set metric: cost."
        )
        return [Notice("costs_not_followed", text)] if config.threshold is True else []
    is_cheapest = (table <= table.min(axis=1, keepdims=True)).all(axis=0)
    label = classes[is_cheapest.argmax()]
    text = (
        f"By these costs, {label!r} is the cheapest decision whatever the true class is, so no model can beat always "
        f"deciding it. A pair of labels that you leave out costs 0. Give a cost for deciding {label!r} by mistake."
    )
    return [Notice("one_cheapest_decision", text)] if is_cheapest.any() else []


def compute_regrets(costs: np.ndarray) -> np.ndarray:
    """Return the cost of each decision minus the cost of the correct one."""
    return costs - costs.diagonal()[:, None]


def compute_bayes_rule(costs: np.ndarray) -> np.ndarray:
    """Return the decision rule with the least expected cost. For two classes, it is a threshold as class factors."""
    losses = compute_regrets(costs).sum(axis=1)
    return losses / losses.sum() if len(costs) == 2 and (losses > 0).all() else costs
