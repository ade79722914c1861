"""The names that a config can use: models, feature kinds, strategies and metrics. Imports no library."""

from stackrun.config.registry.features import (
    DERIVED_FEATURES,
    FEATURE_KINDS,
    FEATURE_MODULES,
    FEATURE_SHORTHANDS,
    GENERATED_FEATURES,
)
from stackrun.config.registry.metrics import METRICS, MetricEntry
from stackrun.config.registry.models import MODELS, ModelEntry, Style
from stackrun.config.registry.strategies import POOL_STRATEGIES, STRATEGIES

__all__ = [
    "DERIVED_FEATURES",
    "FEATURE_KINDS",
    "FEATURE_MODULES",
    "FEATURE_SHORTHANDS",
    "GENERATED_FEATURES",
    "METRICS",
    "MODELS",
    "POOL_STRATEGIES",
    "STRATEGIES",
    "MetricEntry",
    "ModelEntry",
    "Style",
]
