"""The adapter of each library.

To add a library, create its subpackage with a subclass of `Adapter`, and list that class in `ADAPTERS`.
"""

from typing import Any

from stackrun.learners.adapter import Adapter
from stackrun.learners.catboost.adapter import CatBoostAdapter
from stackrun.learners.gaussian_process.adapter import GaussianProcessAdapter
from stackrun.learners.lightgbm.adapter import LightGBMAdapter
from stackrun.learners.net.adapter import NetAdapter
from stackrun.learners.sklearn.adapter import SKLEARN_ADAPTERS
from stackrun.learners.tabicl.adapter import TabICLAdapter
from stackrun.learners.xgboost.adapter import XGBoostAdapter
from stackrun.user_code.importing import get_module_name

# The first adapter that supports a class is used. The last one supports every class.
ADAPTERS = (
    LightGBMAdapter(),
    XGBoostAdapter(),
    CatBoostAdapter(),
    NetAdapter(),
    GaussianProcessAdapter(),
    TabICLAdapter(),
    *SKLEARN_ADAPTERS,
    Adapter(),
)


def get_adapter(estimator: Any) -> Adapter:
    """Return the adapter of an estimator or its class. A user's subclass has the adapter of its base class."""
    estimator_class = estimator if isinstance(estimator, type) else type(estimator)
    return next(adapter for adapter in ADAPTERS if adapter.supports_class(estimator_class))


def is_from_known_library(component: Any) -> bool:
    """Return whether a library with an adapter defines `component`, which is an object or a function."""
    return get_module_name(component).partition(".")[0] in {adapter.library for adapter in ADAPTERS}
