"""Random parameters for a registry model, drawn from the installed library's own list of names."""

import numbers
from functools import cache

import lightgbm
import numpy as np
from catboost import CatBoostRegressor
from sklearn.utils._param_validation import Interval, StrOptions

from stackrun.config.registry import MODELS
from stackrun.learners.construction import resolve_estimator_class
from stackrun.learners.registry import get_adapter

# With these, a library would open a socket, a device or a file.
EXTERNAL_RESOURCE_WORDS = ("machine", "port", "device", "gpu", "file", "_dir", "_borders", "snapshot", "task_type")
GENERIC_VALUES = (True, False, -1, 0, 1, 2, 3, 7, 0.3, 0.8, 1.5, "unknown")
VALUES_BY_TYPE = {bool: (True, False), int: (1, 2, 3, 7), float: (0.01, 0.3, 0.8)}
# The boosters publish no list of these values.
BOOSTER_CHOICES = {
    "lightgbm": {
        "objective": "l1 huber fair poisson quantile mape gamma tweedie binary multiclass ova xentropy xentlambda "
        "lambdarank",
        "metric": "l1 rmse auc binary_error multi_logloss None ndcg",
        "boosting_type": "gbdt dart rf goss",
    },
    "xgboost": {
        "objective": "reg:absoluteerror reg:expectileerror reg:gamma reg:logistic reg:normal reg:pseudohubererror "
        "reg:tweedie reg:squaredlog1perror count:poisson binary:hinge binary:logitraw multi:softmax rank:map",
        "eval_metric": "mae auc logloss mlogloss merror ndcg",
        "booster": "gbtree dart gblinear",
        "tree_method": "exact approx hist",
        "multi_strategy": "multi_output_tree",
        "process_type": "update",
    },
    "catboost": {
        "loss_function": "MAE Poisson Expectile:alpha=0.5 LogCosh Cox MultiRMSE RMSEWithUncertainty Logloss "
        "CrossEntropy MultiClass MultiClassOneVsAll YetiRank",
        "eval_metric": "R2 MAE AUC Accuracy F1 MCC",
        "od_type": "Iter IncToDec",
        "grow_policy": "Depthwise Lossguide",
        "bootstrap_type": "Bayesian Bernoulli No",
    },
}


@cache
def get_booster_defaults(library):
    """Return the value of each parameter in a booster that was trained with default parameters."""
    matrix = np.random.default_rng(0).normal(size=(50, 2))
    if library == "lightgbm":
        model_text = lightgbm.train(
            {"verbosity": -1, "n_jobs": 1}, lightgbm.Dataset(matrix, matrix[:, 0]), 1
        ).model_to_string()
        return lightgbm.Booster(model_str=model_text).params
    if library == "catboost":
        model = CatBoostRegressor(1, verbose=False, allow_writing_files=False, thread_count=1)
        return model.fit(matrix, matrix[:, 0]).get_all_params()
    return {}


def list_values(estimator_type, key):
    """Return values that the library's constraints or default suggest for `key`, and otherwise values of every type."""
    aliases = get_adapter(estimator_type).get_aliases(estimator_type)
    defaults = get_booster_defaults(estimator_type.__module__.partition(".")[0])
    default = {aliases.get(name): value for name, value in defaults.items()}.get(key)
    values = [default] if isinstance(default, str) else list(VALUES_BY_TYPE.get(type(default), ()))
    for constraint in getattr(estimator_type, "_parameter_constraints", {}).get(key, ()):
        if isinstance(constraint, StrOptions):
            values += sorted(constraint.options)
        elif isinstance(constraint, Interval):
            candidates = (2, 3, 7) if constraint.type is numbers.Integral else (0.01, 0.3, 0.8, 1.5)
            values += [value for value in candidates if constraint.is_satisfied_by(value)]
        elif constraint == "boolean":
            values += [True, False]
    return values or list(GENERIC_VALUES)


@cache
def list_param_values(model_name, task_kind):
    """Return the candidate values of each parameter."""
    estimator_type = resolve_estimator_class(model_name, task_kind == "regression", ValueError)
    names = sorted(set(get_adapter(estimator_type).get_aliases(estimator_type).values()))
    choices = BOOSTER_CHOICES.get(MODELS[model_name].get_class_path(task_kind == "regression").partition(".")[0], {})
    return {
        name: choices[name].split() if name in choices else list_values(estimator_type, name)
        for name in names
        if not any(word in name for word in EXTERNAL_RESOURCE_WORDS)
    }


def draw_params(model_name, task_kind, random, count=2):
    """Return `count` random parameters. A booster also gets one of its string parameters in half of the draws."""
    values = list_param_values(model_name, task_kind)
    names = random.choice(list(values), min(count, len(values)), replace=False).tolist()
    if model_name in BOOSTER_CHOICES and random.random() < 0.5:
        names.append(random.choice(list(BOOSTER_CHOICES[model_name])).item())
    return {name: values[name][random.integers(len(values[name]))] for name in names}
