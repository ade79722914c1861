"""Parameters that name classes. Users give labels, and each fit numbers the classes that it sees from 0."""

from typing import Any

import numpy as np

from stackrun.config.names import find_label
from stackrun.errors import format_list, suggest
from stackrun.learners.construction import list_nested_estimators, nest_errors
from stackrun.learners.registry import get_adapter
from stackrun.user_code.importing import ErrorFactory


def _find_class_weight_params(estimator: Any) -> dict[str, Any]:
    """Return those of `estimator` and of its nested estimators. A list is in the order of the classes."""
    params = estimator.get_params().items()
    suffixes = ("class_weight", "class_weights")
    return {key: value for key, value in params if key.endswith(suffixes) and isinstance(value, dict | list)}


def encode_class_params(estimator: Any, classes: tuple[str, ...], make_error: ErrorFactory) -> None:
    """Replace the labels in the parameters of `estimator` by their indices in `classes`."""
    for key, weights in _find_class_weight_params(estimator).items():
        if isinstance(weights, list) and len(weights) != len(classes):
            raise make_error(f"give one weight for each of the classes {format_list(classes)}.", key)
        by_code = dict.fromkeys(range(len(classes)), 1.0)
        for label, weight in zip(classes, weights, strict=True) if isinstance(weights, list) else weights.items():
            by_code[_find_class_code(label, classes, nest_errors(make_error, key))] = weight
        estimator.set_params(**{key: by_code})
    for component, key in _find_label_params(estimator):
        component.set_params(**{key: _find_class_code(getattr(component, key), classes, nest_errors(make_error, key))})


def remap_class_params(estimator: Any, seen_classes: np.ndarray) -> None:
    """Replace the class codes in the parameters of `estimator` by their indices in `seen_classes`."""
    for key, weights in _find_class_weight_params(estimator).items():
        estimator.set_params(**{key: {index: weights[code] for index, code in enumerate(seen_classes)}})
    for component, key in _find_label_params(estimator):
        if (code := getattr(component, key)) not in seen_classes:
            raise ValueError(f"no training row of this fold has the class that `{key}` names")
        component.set_params(**{key: seen_classes.tolist().index(code)})


def _find_label_params(estimator: Any) -> list[tuple[Any, str]]:
    """Return each distinct component that has a class label as a parameter, with that parameter's name."""
    components = {id(component): component for component in (estimator, *list_nested_estimators(estimator))}.values()
    pairs = ((component, get_adapter(component).find_class_label_param(component)) for component in components)
    return [(component, key) for component, key in pairs if key]


def _find_class_code(label: object, classes: tuple[str, ...], make_error: ErrorFactory) -> int:
    if (code := find_label(str(label), classes)) is None:
        raise make_error(f"there is no class {label!r}. {suggest(label, classes)}")
    return code
