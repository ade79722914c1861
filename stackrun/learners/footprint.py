"""Estimate the footprint of a fitted model: by its adapter where that knows the estimator, or else by its arrays."""

from typing import Any

import numpy as np
from scipy import sparse

from stackrun.core.footprint import Footprint
from stackrun.features.base import iter_transformers
from stackrun.features.group_keys import KeyedTransformer
from stackrun.features.ngrams import Ngrams
from stackrun.learners.adapter import Params
from stackrun.learners.registry import get_adapter
from stackrun.model.fit import Model
from stackrun.model.form import Form

_BLOCK_FOOTPRINT = Footprint(500, 100)  # the minimum for a block of features
_COLUMN_FOOTPRINT = Footprint(0, 60)
_TEXT_FOOTPRINT = Footprint(0, 5000)  # for one fit's products with the tokens of a text
_KEY_FOOTPRINT = Footprint(0, 50, 90_000)
_NGRAM_FOOTPRINT = Footprint(20_000, 0, 130_000)  # for a category, whose levels' products are stored
_STRING_FOOTPRINT = Footprint(16, 0)
_MAX_DEPTH = 8  # of nested objects; a user's class may refer to itself


def estimate_model_footprint(model: Model) -> Footprint:
    # An encoder's arrays are mostly lookup tables, whose size takes no time.
    total = Footprint(_estimate_recursively(model.encoder, {}).bytes)
    total += _estimate_recursively(model.estimator, model.predict_options)
    for columns, _ in model.encoder.blocks:
        total += _TEXT_FOOTPRINT if isinstance(columns, int) else _BLOCK_FOOTPRINT
        total += _COLUMN_FOOTPRINT.scale(len(columns) if isinstance(columns, list) else 1)
    for transformer in iter_transformers(model.encoder):
        if isinstance(transformer, KeyedTransformer | Ngrams):
            total += _NGRAM_FOOTPRINT if isinstance(transformer, Ngrams) else _KEY_FOOTPRINT
    return total


def _estimate_recursively(value: Any, options: Params, ancestor_ids: tuple[int, ...] = ()) -> Footprint:
    if isinstance(value, Form):
        return value.estimate_footprint()
    if isinstance(value, str):
        return _STRING_FOOTPRINT
    if sparse.issparse(value) or (isinstance(value, np.ndarray) and value.dtype != object):
        return Footprint.from_weights(value.size)
    if id(value) in ancestor_ids or len(ancestor_ids) > _MAX_DEPTH or isinstance(value, type):
        return Footprint()
    if hasattr(value, "fit") and (footprint := _estimate_with_adapter(value, options)):
        return footprint
    ancestor_ids += (id(value),)
    return sum((_estimate_recursively(child, {}, ancestor_ids) for child in _list_children(value)), Footprint())


def _estimate_with_adapter(estimator: Any, options: Params) -> Footprint | None:
    try:
        return get_adapter(estimator).estimate_footprint(estimator, options)
    except Exception:  # an ensemble also holds its unfitted template, and a user's subclass can raise anything
        return None


def _list_children(value: Any) -> Any:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, list | tuple):
        return value
    is_model_part = hasattr(value, "get_params") or type(value).__module__.startswith("stackrun.")
    return vars(value).values() if hasattr(value, "__dict__") and (is_model_part or hasattr(value, "fit")) else ()
