"""Select the metrics of a run from its config and targets."""

import numpy as np

from stackrun.config.registry import METRICS
from stackrun.config.specs import Config
from stackrun.core.task import Targets
from stackrun.errors import suggest
from stackrun.metrics import get_metric_class
from stackrun.metrics.base import Metric
from stackrun.metrics.scorer import ScorerMetric

_IMBALANCED_FRACTION = 0.8  # of rows in the majority class, from which accuracy is not suggested


def choose_metric(config: Config, targets: Targets) -> Metric:
    """Return the metric that ranks the results."""
    name = config.metric or ("rmse" if not targets.classes else "cost" if config.costs else "accuracy")
    if "." in name:
        return ScorerMetric(name, targets, lambda message: config.make_error(message, "metric"))
    metric_class = get_metric_class(name)
    if metric_class.supports(targets):
        return metric_class.from_config(config, targets)
    if name not in METRICS:
        names = [supported.name for supported in _list_supported_classes(targets)]
        raise config.make_error(f"unknown metric {name!r}. {suggest(name, names)}", "metric")
    reason = "a negative target" if targets.kind in metric_class.tasks else f"a {targets.kind} task"
    choices = ", ".join(metric.name for metric in list_suitable_metrics(targets))
    raise config.make_error(f"{name} does not suit {reason}. Choose from: {choices}.", "metric")


def list_suitable_metrics(targets: Targets) -> list[Metric]:
    """Return the metrics that support `targets` and have no parameters."""
    return [metric_class() for metric_class in _list_supported_classes(targets) if not metric_class.config_keys]


def list_reported_metrics(config: Config, metric: Metric, targets: Targets) -> list[Metric]:
    """Return `metric`, then every other metric that supports `targets` and whose parameters are set in `config`."""
    others = [
        metric_class.from_config(config, targets)
        for metric_class in _list_supported_classes(targets)
        if metric_class.name != metric.name and all(getattr(config, key) for key in metric_class.config_keys)
    ]
    return [metric, *others]


def suggest_metric(targets: Targets) -> tuple[str, str]:
    """Return the metric name for a config template, and the comment beside it."""
    if not targets.classes:
        return "rmse", "or mae, r2, rmsle"
    if (fraction := np.bincount(targets.values).max() / len(targets)) >= _IMBALANCED_FRACTION:
        return "roc_auc", f"not accuracy, because {fraction:.0%} of the rows are in one class"
    return "accuracy", "or roc_auc, log_loss, f1, balanced_accuracy"


def _list_supported_classes(targets: Targets) -> list[type[Metric]]:
    """Return the classes that support `targets`, in registry order, but with the parameterized ones last."""
    classes = [metric_class for metric_class in map(get_metric_class, METRICS) if metric_class.supports(targets)]
    return sorted(classes, key=lambda metric_class: bool(metric_class.config_keys))
