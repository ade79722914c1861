"""Any estimator as the meta model. cv_stacking, naive_stacking and blending differ only in its training rows."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from stackrun.core.folds import make_inner_splits
from stackrun.ensembling.strategies import CombinerInput
from stackrun.features.encoding import fit_encoder
from stackrun.features.target_scale import compute_center_and_scale
from stackrun.learners.candidates import Candidate
from stackrun.learners.fitting import EncodedRows, fit_model
from stackrun.learners.output_checks import check_predictions
from stackrun.learners.reduction import reduce_model
from stackrun.model.ensemble import Stack
from stackrun.model.fit import Model

_CHECKED_ROW_COUNT = 50


def fit_combiner(inputs: CombinerInput) -> Stack:
    spec, meta = inputs.strategy.spec, inputs.strategy.meta
    assert meta is not None
    on_labels = spec.stack_on == "labels"
    center, scale = compute_center_and_scale(inputs.targets.values, "none" if inputs.targets.classes else "free")
    columns = Stack.stack_predictions(inputs.members, on_labels, center, scale)
    feature_ids = meta.recipe.feature_ids if spec.passthrough else ()
    rows = Stack.build_inputs(columns, inputs.rows, feature_ids)
    width = columns.shape[1]
    recipe = meta.recipe.prepend_member_features(width, spec.passthrough)
    if not spec.passthrough and (inputs.targets.classes or recipe.style in ("linear", "sparse", "tree", "native")):
        recipe = replace(recipe, style="none")  # predictions need no encoding, and have a common scale
    meta = replace(meta, recipe=recipe)
    encoder, matrix = fit_encoder(meta.recipe, rows, deepcopy(inputs.targets))  # a step or the model may mutate them
    model = fit_model(meta, encoder, *_split_validation(meta, EncodedRows(matrix, deepcopy(inputs.targets)))).model
    check_predictions(model.predict(rows[:_CHECKED_ROW_COUNT]))
    weights, used = None, np.ones(len(inputs.members), bool)
    if matrix.shape[1] == width and not encoder.steps:
        weights, used = _get_member_weights(model, len(inputs.members))
    return Stack(reduce_model(model, matrix), on_labels, spec.passthrough, weights, used, center, scale, feature_ids)


def _split_validation(meta: Candidate, rows: EncodedRows) -> tuple[EncodedRows, EncodedRows | None]:
    """Return the training rows, and a fifth of `rows` for validation if `meta` uses early stopping."""
    splits = make_inner_splits(rows.targets, 5, meta.recipe.seed) if meta.stopping_rounds else []
    if not splits:
        return rows, None
    train, valid = splits[-1]
    return rows if rows.targets.times is not None else rows[train], rows[valid]  # fit_model splits by time itself


def _get_member_weights(model: Model, member_count: int) -> tuple[np.ndarray | None, np.ndarray]:
    """Return each member's coefficient or importance, or None, and a mask of the members that `model` uses."""
    if (coefficients := getattr(model.estimator, "coef_", None)) is not None:
        by_member = np.atleast_2d(coefficients).reshape(len(np.atleast_2d(coefficients)), member_count, -1)
        output_count, _, column_count = by_member.shape
        # For multiclass, the mean coefficient from a member's probability of a class to that same class.
        is_square = output_count == column_count
        weights = np.einsum("cmc->m", by_member) / column_count if is_square else np.abs(by_member).mean((0, 2))
        return weights, np.abs(by_member).sum(axis=(0, 2)) > 0
    importances = getattr(model.estimator, "feature_importances_", None)
    if importances is None or not importances.any():
        return None, np.ones(member_count, bool)
    return importances.reshape(member_count, -1).sum(axis=1) / importances.sum(), np.ones(member_count, bool)
