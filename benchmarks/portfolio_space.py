"""The configurations among which `auto`'s portfolio is chosen."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Configuration = dict[str, Any]  # the arguments of a PortfolioEntry

_RANDOM_TREES = {
    "extra_trees": True,
    "num_leaves": 10,
    "colsample_bytree": 0.3,
    "learning_rate": 0.08,
    "subsample": 1.0,
}
_PRESETS = (
    *("lightgbm_quick", "lightgbm_random", "lightgbm_shallow", "lightgbm_deep", "net", "net_periodic", "net_wide"),
    *("spline_linear", "knn_weighted", "extra_trees_full"),
)
# These are fitted on every table.
NAMED_CONFIGURATIONS: dict[str, Configuration] = {name: {"model": name} for name in _PRESETS} | {
    "lightgbm_pairs": {"model": "lightgbm_pairs", "features": "pairs"},
    "lightgbm_derived": {"model": "lightgbm_wide", "features": "derived"},
    "lightgbm_crossed": {"model": "lightgbm_wide", "features": "crossed"},
    "lightgbm_random_derived": {"model": "lightgbm_random", "features": "derived"},
    "lightgbm_combined": {
        "model": "lightgbm_wide",
        "features": "combined",
        "keys": {"params": _RANDOM_TREES | {"min_child_samples": 10, "max_bin": 63}},
    },
    "net_generated": {"model": "net", "features": "generated"},
    "net_pairs": {"model": "net_periodic", "features": "pairs"},
    "net_derived": {"model": "net", "features": "derived"},
    "net_crossed": {"model": "net", "features": "crossed"},
    "net_periodic_derived": {"model": "net_periodic", "features": "derived"},
    "sparse_linear": {"model": "sparse_linear", "features": "derived"},
    "spline_linear_log": {"model": "spline_linear", "keys": {"target_transform": "log"}},
    "gaussian_process": {"model": "gaussian_process"},
    "gaussian_process_loo": {  # which is the default objective of the classifier
        "model": "gaussian_process",
        "keys": {"params": {"objective": "leave_one_out"}},
        "loss": "squared_error",
    },
}


class _Sampler:
    def __init__(self, seed: list[int]) -> None:
        self.random = np.random.default_rng(seed)

    def choose_value(self, *values: Any) -> Any:
        return values[self.random.integers(len(values))]

    def sample_float(self, low: float, high: float) -> float:
        """Log-uniform, with two significant digits."""
        return float(f"{np.exp(self.random.uniform(np.log(low), np.log(high))):.2g}")

    def sample_integer(self, low: int, high: int) -> int:
        return round(self.sample_float(low, high))

    def choose_features(self) -> str:
        return self.choose_value("plain", "plain", "pairs", "pairs", "derived", "crossed")


def _sample_lightgbm(sampler: _Sampler) -> Configuration:
    is_random = sampler.choose_value(False, True)
    params = {
        "learning_rate": sampler.sample_float(0.04, 0.2) if is_random else sampler.sample_float(0.03, 0.15),
        "num_leaves": sampler.sample_integer(3, 100),
        "min_child_samples": sampler.sample_integer(2, 60),
        "colsample_bytree": min(sampler.sample_float(0.15, 1.3), 1.0),
        "subsample": sampler.choose_value(0.5, 0.7, 0.9, 1.0),
        "reg_lambda": sampler.sample_float(0.1, 30),
        "extra_trees": is_random,
        "max_bin": sampler.choose_value(31, 63, 255, 511),
        "min_data_per_group": sampler.sample_integer(3, 100),
        "cat_smooth": sampler.sample_float(1, 100),
        "max_cat_to_onehot": sampler.choose_value(4, 8, 32, 100),
    }
    return {"model": "lightgbm_quick", "features": sampler.choose_features(), "keys": {"params": params}}


def _sample_generated(sampler: _Sampler) -> Configuration:
    """Small randomized trees on few of the generated features each."""
    params = {
        "learning_rate": sampler.sample_float(0.05, 0.2),
        "num_leaves": sampler.sample_integer(5, 48),
        "min_child_samples": sampler.sample_integer(3, 30),
        "colsample_bytree": sampler.sample_float(0.1, 0.45),
        "subsample": 1.0,
        "reg_lambda": sampler.sample_float(0.5, 20),
        "extra_trees": sampler.choose_value(True, True, True, False),
        "max_bin": sampler.choose_value(31, 63),
    }
    features = sampler.choose_value("generated", "generated", "arithmetic", "combined")
    return {"model": "lightgbm_wide", "features": features, "keys": {"params": params}}


def _sample_xgboost(sampler: _Sampler) -> Configuration:
    params = {
        "learning_rate": sampler.sample_float(0.04, 0.15),
        "max_depth": sampler.sample_integer(2, 9),
        "min_child_weight": sampler.sample_float(0.1, 10),
        "colsample_bynode": sampler.sample_float(0.15, 1),
        "subsample": sampler.choose_value(0.6, 0.8, 1.0),
        "reg_lambda": sampler.sample_float(0.3, 30),
        "max_bin": sampler.choose_value(64, 256),
        "max_cat_to_onehot": sampler.choose_value(4, 16, 100),
    }
    return {"model": "xgboost_slow", "features": sampler.choose_features(), "keys": {"params": params}}


def _sample_net(sampler: _Sampler) -> Configuration:
    params = {
        "layers": sampler.choose_value([64, 64], [128, 128], [64, 64, 64], [128, 128, 128], [192]),
        "steps": sampler.sample_integer(500, 4000),
        "learning_rate": sampler.sample_float(0.004, 0.03),
        "weight_decay": sampler.sample_float(0.05, 1.2),
        "dropout": sampler.choose_value(0, 0.05, 0.15, 0.3),
        "frequencies": sampler.choose_value(0, 0, 4, 8),
        "wave_scale": sampler.sample_float(1, 6),
    }
    model = "net_periodic" if params["frequencies"] else "net"
    return {"model": model, "features": sampler.choose_features(), "keys": {"params": params}}


def _sample_forest(sampler: _Sampler) -> Configuration:
    params = {
        "n_estimators": sampler.choose_value(40, 80),
        "max_features": sampler.sample_float(0.15, 1),
        "min_samples_leaf": sampler.choose_value(1, 1, 2, 4, 8),
    }
    model = sampler.choose_value("extra_trees_full", "extra_trees_full", "random_forest_smooth")
    return {"model": model, "features": sampler.choose_features(), "keys": {"params": params}}


def _sample_linear(sampler: _Sampler) -> Configuration:
    model, penalty = (
        sampler.choose_value("spline_linear", "spline_linear", "sparse_linear"),
        sampler.sample_float(0.3, 30),
    )
    features = sampler.choose_features() if model == "spline_linear" else "derived"
    return {"model": model, "features": features, "penalty": penalty}


def _sample_svm(sampler: _Sampler) -> Configuration:
    return {
        "model": "svm_tight",
        "features": sampler.choose_features(),
        "keys": {"params": {"C": sampler.sample_float(0.3, 20)}},
    }


_FAMILIES: dict[str, tuple[Callable[[_Sampler], Configuration], int]] = {
    "lightgbm": (_sample_lightgbm, 90),
    "xgboost": (_sample_xgboost, 14),
    "net": (_sample_net, 36),
    "forest": (_sample_forest, 16),
    "linear": (_sample_linear, 12),
    "svm": (_sample_svm, 6),
    "lightgbm_generated": (_sample_generated, 14),
}


@cache
def list_configurations() -> dict[str, Configuration]:
    """Each random configuration has its own seed, so raising a family's count changes no earlier one."""
    return NAMED_CONFIGURATIONS | {
        f"{family}_r{number}": sample(_Sampler([family_index, number]))
        for family_index, (family, (sample, count)) in enumerate(_FAMILIES.items())
        for number in range(1, count + 1)
    }
