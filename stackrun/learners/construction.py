"""Build the estimator that a config names, with its parameters checked by name."""

import inspect
from typing import Any

from stackrun.config.registry import MODELS
from stackrun.errors import suggest
from stackrun.learners.adapter import THREAD_PARAMS, Params, is_estimator
from stackrun.learners.registry import get_adapter
from stackrun.user_code.importing import ErrorFactory, import_object

_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
SEED_PARAMS = ("random_state", "seed", "random_seed")


def resolve_estimator_class(name: str, is_regression: bool, make_error: ErrorFactory, method: str = "predict") -> type:
    if name in MODELS:
        path = MODELS[name].get_class_path(is_regression)
        if path is None:
            suitable = [other for other, entry in MODELS.items() if entry.get_class_path(is_regression)]
            task = "regression" if is_regression else "classification"
            raise make_error(f"{name} cannot be used for {task}. {suggest(name, suitable)}")
    elif "." in name:
        path = name
    else:
        raise make_error(f"unknown model {name!r}. {suggest(name, MODELS)}")
    imported = import_object(path, make_error)
    if not (inspect.isclass(imported) and all(hasattr(imported, key) for key in ("fit", "get_params", method))):
        raise make_error(f"{path} is not a scikit-learn-compatible class with fit, {method} and get_params.")
    return imported


def nest_errors(make_error: ErrorFactory, *path: str) -> ErrorFactory:
    """Return an error factory whose locations are below `path` in the config."""
    return lambda message, *keys: make_error(message, *path, *keys)


def normalize_param_names(estimator_class: type, params: Params, make_error: ErrorFactory) -> Params:
    """Return `params` under their canonical names, without thread counts."""
    aliases = get_adapter(estimator_class).get_aliases(estimator_class)
    user_keys: dict[str, str] = {}
    for key in params:
        if key not in aliases:
            raise make_error(f"{estimator_class.__name__} has no parameter {key!r}. {suggest(key, aliases)}", key)
        if params[key] is not None and (reason := get_adapter(estimator_class).unsupported_params.get(aliases[key])):
            raise make_error(f"{key!r} is not supported: {reason}", key)
        if aliases[key] in user_keys:
            other_key = user_keys[aliases[key]]
            raise make_error(f"{other_key!r} and {key!r} are two names for one setting. Keep one of them.", key)
        if key not in THREAD_PARAMS:
            user_keys[aliases[key]] = key
    return {name: params[key] for name, key in user_keys.items()}


def get_effective_params(estimator: Any) -> Params:
    """Return the parameters of `estimator`, without any default that an alias overrides."""
    adapter, params = get_adapter(estimator), estimator.get_params(deep=False)
    aliases, defaults = adapter.get_aliases(type(estimator)), adapter.get_declared_params(type(estimator))
    overridden = {aliases[key] for key in params if aliases.get(key, key) != key}
    return {key: value for key, value in params.items() if key not in overridden or value != defaults.get(key)}


def build_estimator(
    estimator_class: type, params: Params, is_regression: bool, seed: int, make_error: ErrorFactory
) -> Any:
    """`make_error` takes a message, and the name of the parameter that the message is about."""
    adapter = get_adapter(estimator_class)
    defaults = adapter.get_declared_params(estimator_class)
    values = {
        key: _build_param_value(key, value, defaults.get(key), is_regression, seed, nest_errors(make_error, key))
        for key, value in normalize_param_names(estimator_class, params, make_error).items()
    }
    try:
        estimator = estimator_class(**values | _get_overrides(estimator_class, values, seed))
        adapter.validate(estimator)
    except (TypeError, ValueError) as error:
        named_keys = [key for key in params if repr(key) in str(error)]
        raise make_error(str(error), *named_keys[:1]) from None
    return estimator


def list_nested_estimators(estimator: Any) -> list[Any]:
    """Return the estimators and transformers inside `estimator`, at any depth."""
    return [value for value in estimator.get_params().values() if is_estimator(value)]


def get_canonical_params(estimator: Any) -> Params:
    """Return the effective parameters of `estimator` under their canonical names."""
    aliases = get_adapter(estimator).get_aliases(type(estimator))
    return {aliases.get(key, key): value for key, value in get_effective_params(estimator).items()}


def _get_overrides(estimator_class: type, params: Params, seed: int) -> Params:
    adapter = get_adapter(estimator_class)
    is_seeded = any(params.get(key) is not None for key in SEED_PARAMS)
    seed_key = None if is_seeded else adapter.get_aliases(estimator_class).get("random_state")
    return adapter.get_overrides(estimator_class, params) | ({seed_key: seed} if seed_key else {})


def _build_param_value(
    key: str, value: Any, default: Any, is_regression: bool, seed: int, make_error: ErrorFactory
) -> Any:
    if key in ("estimator", "base_estimator", "final_estimator", "regressor") and isinstance(value, str):
        value = {"model": value}
    if isinstance(value, dict) and "model" in value:
        for unknown_key in value.keys() - {"model", "params"}:
            raise make_error(f"unknown key {unknown_key!r}. {suggest(unknown_key, ['model', 'params'])}", unknown_key)
        params = value.get("params") or {}
        if not isinstance(params, dict):
            raise make_error(f"{params!r} should be a mapping of parameters.", "params")
        estimator_class = resolve_estimator_class(str(value["model"]), is_regression, make_error, "fit")
        return build_estimator(estimator_class, params, is_regression, seed, nest_errors(make_error, "params"))
    if isinstance(default, bool) and isinstance(value, str):
        return _BOOLEAN_WORDS.get(value.lower(), value)
    value = _copy_with_overrides(value, seed)
    return tuple(value) if isinstance(default, tuple) and isinstance(value, list) else value


def _copy_with_overrides(value: Any, seed: int) -> Any:
    """Return a copy in which every estimator object, such as a pipeline's step, has one thread and a seed."""
    if type(value) in (list, tuple):
        return type(value)(_copy_with_overrides(item, seed) for item in value)
    if not is_estimator(value):
        return value
    copy = get_adapter(value).clone(value)
    if copy is value:  # a frozen estimator is its own clone
        return value
    for component in (copy, *list_nested_estimators(copy)):
        params = component.get_params(deep=False)
        threads = {key: 1 for key in THREAD_PARAMS if params.get(key) is not None}
        component.set_params(**threads | _get_overrides(type(component), params, seed))
    return copy
