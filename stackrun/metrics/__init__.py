"""Metrics. Each is one subclass of `Metric`, in the module of its name, with one line in the registry.

Other packages read a metric's attributes, and never compare its name.
"""

from importlib import import_module

from stackrun.config.registry import METRICS
from stackrun.metrics.base import Metric


def get_metric_class(name: str | None) -> type[Metric]:
    """Return the class of a registered metric, or `Metric` and its default attributes for any other `name`."""
    return getattr(import_module(f"{__name__}.{name}"), METRICS[name].class_name) if name in METRICS else Metric
