"""A metric or a strategy is one module and one registry line, so no other code depends on its name."""

import ast

import numpy as np
import pytest
from support import ROOT

from stackrun.config.registry import METRICS, STRATEGIES
from stackrun.core.predictions import Predictions, get_prediction_kind, make_perfect_values
from stackrun.core.task import Targets
from stackrun.metrics import get_metric_class
from stackrun.metrics.selection import list_suitable_metrics

SOURCE = ROOT / "stackrun"


def find_string_literals(names, exempt_directories):
    """Yield (path, node, ancestors) for each string literal in the source that equals one of `names`."""
    for path in SOURCE.rglob("*.py"):
        relative_path = path.relative_to(SOURCE).as_posix()
        stack = [] if relative_path.startswith(exempt_directories) else [(ast.parse(path.read_text("utf-8")), [])]
        while stack:
            node, ancestors = stack.pop()
            if isinstance(node, ast.Constant) and node.value in names:
                yield relative_path, node, ancestors
            stack += [(child, [node, *ancestors]) for child in ast.iter_child_nodes(node)]


def test_no_code_outside_the_metrics_package_names_a_metric():
    # The libraries in learners/ have metrics with the same names, and "f1" is also a key beside "recall".
    literals = find_string_literals(METRICS, ("metrics/", "config/registry/metrics.py", "learners/"))
    locations = [
        f"{path}:{node.lineno}" for path, node, ancestors in literals if "recall" not in ast.unparse(ancestors[1])
    ]
    assert locations == []


@pytest.mark.slow
def test_no_code_outside_the_registry_compares_a_strategy_name():
    # A migration names the strategies of a past release, so no new strategy can affect it.
    literals = find_string_literals(STRATEGIES, ("config/registry/strategies.py", "runs/migrations.py"))
    locations = [
        f"{path}:{node.lineno}"
        for path, node, ancestors in literals
        if any(isinstance(ancestor, ast.Compare | ast.MatchValue) for ancestor in ancestors)
    ]
    assert locations == []


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_is_defined_in_the_module_of_its_name(name):
    metric_class = get_metric_class(name)
    assert (metric_class.name, metric_class.__module__) == (name, f"stackrun.metrics.{name}")
    assert metric_class.tasks
    assert (metric_class.needs == "numbers") == ("regression" in metric_class.tasks)


@pytest.mark.parametrize("classes", [(), ("a", "b"), ("a", "b", "c")])
def test_perfect_predictions_reach_the_best_end_of_the_score_range(classes):
    targets = Targets(np.arange(60) % len(classes) if classes else np.arange(60.0), classes)
    perfect = Predictions(make_perfect_values(targets), get_prediction_kind(classes))
    for metric in list_suitable_metrics(targets):
        assert metric(targets, perfect) == pytest.approx(metric.score_range[metric.greater_is_better]), metric.name
