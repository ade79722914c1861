"""Resolve a model that the config names as a class, an estimator object or a factory function."""

import inspect
from typing import Any

from stackrun.config.objects import PREFIX
from stackrun.config.registry import MODELS
from stackrun.config.specs import EstimatorSpec
from stackrun.errors import suggest
from stackrun.learners.adapter import Params
from stackrun.learners.construction import get_effective_params, nest_errors, resolve_estimator_class
from stackrun.learners.registry import get_adapter
from stackrun.user_code.code_identity import is_user_module_name
from stackrun.user_code.functions import format_error_location
from stackrun.user_code.importing import get_module_name, import_object


def resolve_class_and_params(spec: EstimatorSpec, regression: bool) -> tuple[type, Params]:
    """Return the class and parameters from which the estimator of `spec` is constructed."""
    name, make_error = str(spec.model), nest_errors(spec.make_error, "model")
    if name in MODELS or "." not in name or inspect.isclass(estimator := import_object(name, make_error)):
        return resolve_estimator_class(name, regression, make_error), spec.params
    params = dict(spec.params)
    if callable(estimator) and not hasattr(estimator, "get_params"):
        # With a library's function, such as os.system, a config's params could run arbitrary commands.
        if not (name.startswith(PREFIX) or is_user_module_name(get_module_name(getattr(estimator, "func", estimator)))):
            raise make_error(
                f"{name} is not a scikit-learn-compatible class. If it makes an estimator, call it from a function "
                "in your own file, and name that function here."
            )
        estimator = _call_factory(estimator, params, spec)
    if inspect.isclass(estimator) or not all(hasattr(estimator, method) for method in ("fit", "predict", "get_params")):
        raise make_error(
            f"{name} gives a {type(estimator).__name__}, not a scikit-learn-compatible estimator with fit, predict and "
            "get_params."
        )
    current_params = estimator.get_params()
    changed = {key: value for key, value in params.items() if key not in current_params or current_params[key] != value}
    nested = {key: changed.pop(key) for key in list(changed) if "__" in key}
    for key in sorted(nested.keys() - current_params.keys()):
        raise spec.make_error(f"{name} has no parameter {key!r}. {suggest(key, current_params)}", "params", key)
    if nested:
        estimator = get_adapter(estimator).clone(estimator).set_params(**nested)
    aliases = get_adapter(estimator).get_aliases(type(estimator))
    replaced = {aliases.get(key) for key in changed}
    inherited = {
        key: value for key, value in get_effective_params(estimator).items() if aliases.get(key, key) not in replaced
    }
    return type(estimator), inherited | changed


def _call_factory(function: Any, params: Params, spec: EstimatorSpec) -> Any:
    """Call `function` with the items of `params` that it accepts, and remove those from `params`."""
    declared = inspect.signature(function).parameters
    has_var_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    arguments = {
        key: params.pop(key) for key in list(params) if key in declared or (has_var_keywords and "__" not in key)
    }
    try:
        return function(**arguments)
    except Exception as error:  # the user's code can raise anything
        raise spec.make_error(
            f"{spec.model} failed{format_error_location(error)} ({type(error).__name__}: {error}).", "model"
        ) from error
