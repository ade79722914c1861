"""Build a model's `Recipe` from its `preprocess` keys and its registry entry."""

from dataclasses import replace
from typing import Any

import numpy as np

from stackrun import limits
from stackrun.config.names import find_name
from stackrun.config.registry import DERIVED_FEATURES, FEATURE_KINDS, MODELS, ModelEntry, Style
from stackrun.config.specs import ModelSpec, PreprocessSpec, StepSpec
from stackrun.core.task import CELLS, ColumnType, Feature, Task
from stackrun.errors import suggest
from stackrun.features import time_columns
from stackrun.features.embeddings.columns import get_embedding_model_name
from stackrun.features.recipe import Recipe
from stackrun.learners.adapter import Adapter, Params
from stackrun.learners.construction import build_estimator, nest_errors, resolve_estimator_class

UNKNOWN_CLASS = ModelEntry(None, None, "scaled", cost=2)


def make_recipe(
    spec: PreprocessSpec, entry: ModelEntry, params: Params, task: Task, seed: int, adapter: Adapter
) -> Recipe:
    if spec.encode == "frame":
        return _make_frame_recipe(spec, task, seed)
    style = _choose_style(spec, entry, params)
    derive = tuple(name for name in FEATURE_KINDS if name in (*spec.derive, *entry.derive))
    features = _select_features(spec, task, include_views=bool(DERIVED_FEATURES.keys() & derive) and style != "none")
    if style == "none":
        _check_needs_no_encoding(spec, features, task, entry)
        derive = ()
    elif any(feature.kind == "category" for feature in features):
        style = adapter.get_categorical_style(params) or style
    if spec.steps and style == "native":  # most transformers reject missing values
        style = "tree"
    return Recipe(
        style,
        features,
        scaler=entry.scaler if spec.scaler == "auto" and style != "none" else spec.scaler,
        select=spec.select,
        steps=tuple(_build_step(step, task, seed) for step in spec.steps),
        seed=seed,
        max_native_levels=adapter.get_max_native_levels(len(task.rows)),
        pairs=spec.pairs or (entry.pairs and style != "none"),
        derive=derive,
    )


def _build_step(step: StepSpec, task: Task, seed: int) -> Any:
    make_error = nest_errors(step.make_error, "transformer")
    step_class = resolve_estimator_class(step.transformer, False, make_error, "fit_transform")
    is_regression = not task.targets.classes
    return build_estimator(step_class, step.params, is_regression, seed, nest_errors(step.make_error, "params"))


def _make_frame_recipe(spec: PreprocessSpec, task: Task, seed: int) -> Recipe:
    if unsupported_keys := spec.model_dump(exclude_defaults=True).keys() - {"encode", "columns", "drop"}:
        message = "with `frame`, the model does its own preprocessing. Make this a step of its pipeline."
        raise spec.make_error(message, min(unsupported_keys))
    features = [
        feature for feature in _select_features(spec, task, include_views=False) if feature.part in ("", "days")
    ]
    types = {feature.column: task.column_types.get(feature.column, ColumnType()) for feature in features}
    label_columns = {name for name, column_type in types.items() if column_type.kind == "words"}
    texts = (feature for feature in task.features if feature.kind == "text")
    features += [replace(feature, part=CELLS) for feature in texts if feature.column in label_columns]
    return Recipe("frame", tuple(features), seed=seed, frame=tuple(types.items()))


def add_time_and_coordinate_features(recipe: Recipe, spec: PreprocessSpec, task: Task) -> Recipe:
    """With `dataset.time`, calendar features replace the time column."""
    if spec.trend != "auto" and task.targets.times is None:
        raise spec.make_error("a trend needs dataset.time.", "trend")
    if recipe.style in ("none", "frame"):
        return recipe
    features = [feature for feature in recipe.features if feature not in recipe.constrained]
    time_specs = []
    if task.targets.times is not None:
        # Trees keep the latest level and linear models extrapolate, so that a default stack can weight both.
        is_linear = spec.trend == "auto" and recipe.style in ("linear", "sparse")
        trend = "linear" if is_linear and time_columns.supports_trend(task) else spec.trend
        time_specs = time_columns.find_forecast_time_features(task, features, trend)
    if "calendar" in recipe.derive:
        replaced = {feature for time_spec in time_specs for feature in time_spec.replaces}
        time_specs += time_columns.find_time_features(
            task, [feature for feature in features if feature not in replaced]
        )
    coordinate_pairs = time_columns.find_coordinate_pairs(task, features) if recipe.derive else ()
    return replace(recipe, time_features=tuple(time_specs), coordinate_pairs=coordinate_pairs)


def _choose_style(spec: PreprocessSpec, entry: ModelEntry, params: Params) -> Style:
    if spec.encode == "none":
        return "none"
    inner = params.get("estimator")
    inner = inner.get("model") if isinstance(inner, dict) else inner
    if entry.style == "tree" and inner is not None:  # bagging over k-NN needs the preprocessing of k-NN
        return "tree" if MODELS.get(str(inner), UNKNOWN_CLASS).style in ("tree", "native") else "scaled"
    return entry.style


def check_encoded_size(recipe: Recipe, task: Task, spec: ModelSpec) -> None:
    byte_count = recipe.estimate_encoded_bytes(len(task.rows), len(task.targets.classes))
    if byte_count > limits.ENCODED_BYTES:
        raise spec.make_error(
            f"its encoded features would take {byte_count / 2**30:.1f} GiB, and the limit is "
            f"{limits.ENCODED_BYTES / 2**30:g} GiB. Choose fewer columns with preprocess.columns."
        )


def _select_features(spec: PreprocessSpec, task: Task, include_views: bool) -> tuple[Feature, ...]:
    """`include_views` adds the optional text views from which features can be derived."""
    available = task.columns

    def resolve_column(name: str, key: str) -> str:
        column = find_name(name, available)
        if column is None:
            raise spec.make_error(f"{name!r} is not a feature. {suggest(name, available)}", key)
        return column

    columns = {resolve_column(name, "columns") for name in spec.columns} or set(available)
    columns -= {resolve_column(name, "drop") for name in spec.drop}
    if not columns:
        raise spec.make_error(
            "no feature is left for this model. Check preprocess.columns and preprocess.drop.", "drop"
        )
    features = [feature for feature in task.features if feature.column in columns]
    embedded = [feature for feature in features if spec.embed and get_embedding_model_name(feature) == spec.embed]
    if spec.embed and not embedded:
        raise spec.make_error("the model has no text column to embed. List one in dataset.texts.", "embed")
    selected = [
        feature for feature in features if not feature.is_optional or (include_views and feature.is_derived_from)
    ]
    return (*selected, *(replace(feature, is_optional=False) for feature in embedded))


def _check_needs_no_encoding(
    spec: PreprocessSpec, features: tuple[Feature, ...], task: Task, entry: ModelEntry
) -> None:
    if spec.derive:
        message = "with encode: none, the columns are used as they are, so nothing can be derived."
        raise spec.make_error(message, "derive")
    allows_nan = entry.style in ("native", "tree") or entry is UNKNOWN_CLASS or spec.steps
    for feature in features:
        if feature.kind != "number":
            problem = f"is a {feature.kind} column"
        elif not allows_nan and np.isnan(task.rows.get_cells(feature)).any():
            problem = "has missing values, which the model does not accept"
        else:
            continue
        raise spec.make_error(
            f"with `none` the model gets the columns as they are, but {feature.column!r} {problem}. Use `auto`."
        )
