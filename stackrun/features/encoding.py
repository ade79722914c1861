"""Fit a recipe on the rows of one fit, by fitting each registered feature kind."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.impute import SimpleImputer

from stackrun.config.registry import FEATURE_MODULES
from stackrun.core.task import Rows, Targets
from stackrun.features.base import Block
from stackrun.features.frame import build_frame_encoder
from stackrun.features.means import KeyTable
from stackrun.features.recipe import Recipe
from stackrun.features.reduction import can_reduce_step, fit_step
from stackrun.features.target_scale import compute_center_and_scale
from stackrun.features.training import TrainingSet
from stackrun.model.fit import Encoder

_KINDS = [import_module(f"stackrun.features.{name}") for name in FEATURE_MODULES]


def fit_encoder(recipe: Recipe, rows: Rows, targets: Targets) -> tuple[Encoder, Any]:
    """Return the fitted encoder, and the encoded `rows`, whose target encodings are cross-fitted.

    `rows`, and all rows that the encoder later gets, must be `rows.select(recipe.feature_ids)`.
    """
    if recipe.style == "frame":
        encoder = build_frame_encoder(recipe)
        return encoder, encoder.transform(rows)
    if not targets.classes:
        center, scale = compute_center_and_scale(targets.values, "free")
        targets = replace(targets, values=(targets.values - center) / scale)
    training = TrainingSet(recipe, rows, targets)
    encoder = Encoder([], recipe.choose_dtype(len(rows), len(targets.classes)), recipe.allows_sparse)
    parts = []
    for block in _fit_all_blocks(training):
        encoder.blocks.append((block.columns, block.transformer))
        is_float = block.encoded.dtype.kind == "f"
        parts.append(block.encoded.astype(encoder.dtype, copy=False) if is_float else block.encoded)
    matrix = encoder.join(parts)
    del block, parts
    steps = [clone(step) for step in recipe.steps]
    if recipe.select:
        imputers = [SimpleImputer(keep_empty_features=True)] * (recipe.style == "native")  # the F-test rejects NaN
        steps = [*imputers, training.create_selector(min(recipe.select, matrix.shape[1])), *steps]
    for step in steps:
        if can_reduce_step(step, encoder.steps):
            step, matrix = fit_step(step, matrix, targets.values)
        else:
            matrix = step.fit_transform(matrix, targets.values)
        encoder.steps.append(step)
    return encoder, matrix


def _fit_all_blocks(training: TrainingSet) -> Iterator[Block]:
    """Yield the blocks of every kind, or a constant column if there are none, because estimators need a column."""
    is_empty = True
    for kind in _KINDS:
        for block in kind.fit_blocks(training):
            is_empty = False
            yield block
    if is_empty:
        constant = KeyTable((), np.empty(0, np.uint64), np.zeros((1, 1)), ["constant"])
        yield Block(None, constant, constant.transform(training.rows))
