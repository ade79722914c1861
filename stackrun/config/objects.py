"""Name the functions, estimators, splitters and scorers in a Python config, so that it can be stored as YAML."""

import inspect
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from stackrun.errors import InputError

PREFIX = "objects."
Objects = dict[str, Any]  # by name, such as objects.add_route


def extract_objects(values: dict[str, Any]) -> Objects:
    """Replace each Python object in `values` by a name, in place. Return the objects by name."""
    objects: Objects = {}

    def register(value: Any, label: object = None) -> str:
        stem = (
            getattr(getattr(value, "func", value), "__name__", None)
            or _get_score_function_name(value)
            or type(value).__name__
        )
        stem = PREFIX + re.sub(r"\W", "", f"{stem}_{label}" if label else stem, flags=re.ASCII)
        name = next(name for name in chain([stem], (f"{stem}_{index}" for index in count(2))) if name not in objects)
        objects[name] = value
        return name

    def convert_model(model: Any) -> Any:
        if isinstance(model, tuple) and len(model) == 2:  # (name, model)
            model = (model[1] if isinstance(model[1], dict) else {"model": model[1]}) | {"name": model[0]}
        keys = model if isinstance(model, dict) else {"model": model}
        if not _is_model(estimator := keys.get("model")):
            return model
        return keys | {
            "model": register(estimator, keys.get("name")),
            "params": _get_non_default_params(estimator) | dict(keys.get("params") or {}),
        }

    if _is_model(models := values.get("base_models")):
        models = [models]
    if isinstance(models, list | tuple):
        values["base_models"] = list(map(convert_model, models))
    strategies = values.get("strategies")
    for owner in (values, *(strategies if isinstance(strategies, list) else ())):
        if isinstance(owner, dict) and "meta_model" in owner:
            owner["meta_model"] = convert_model(owner["meta_model"])
    if hasattr(folds := values.get("folds"), "split") and not isinstance(folds, str):
        values["folds"] = {"splitter": register(folds)}
    elif isinstance(folds, list | tuple | Iterator):
        raise InputError(
            "config: folds: give the splitter itself, such as KFold(5), and not its splits. "
            "To choose each row's fold, put it in a column, and name that in folds.column."
        )
    if callable(metric := values.get("metric")):
        values["metric"] = register(metric)
    if callable(features := values.get("features")):
        features = [features]
    if isinstance(features, list | tuple):
        values["features"] = [register(function) if callable(function) else function for function in features]
    return objects


def _get_score_function_name(value: Any) -> str:
    """Return the name of a scikit-learn scorer's function, which only its repr exposes, or ""."""
    match = re.match(r"make_scorer\(\W*(\w+)", repr(value)) if callable(value) else None
    return match[1] if match else ""


def _is_model(value: Any) -> bool:
    return hasattr(value, "get_params") or callable(value)


def _get_non_default_params(model: Any) -> dict[str, Any]:
    """Return the scalar parameters of `model` that differ from their defaults, for the stored config."""
    params = {} if isinstance(model, type) or not hasattr(model, "get_params") else model.get_params()
    non_default = {}
    for key, value in params.items():
        if type(value) in (bool, int, float, str) and value == value:
            owner, _, name = key.rpartition("__")
            declared = inspect.signature(type(params.get(owner, model))).parameters.get(name)
            if declared is None or repr(declared.default) != repr(value):
                non_default[key] = value
    return non_default
