"""Fit one candidate on some rows. Every estimator that stackrun fits is fitted here."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder

from stackrun.core.folds import make_inner_splits, split_by_time
from stackrun.core.predictions import Predictions, assemble
from stackrun.core.task import Targets
from stackrun.errors import InputError
from stackrun.features.output_columns import describe_encoded_columns
from stackrun.features.target_scale import compute_center_and_scale
from stackrun.learners.adapter import Params, Sample, is_estimator
from stackrun.learners.candidates import Candidate
from stackrun.learners.class_weights import remap_class_params
from stackrun.learners.column_params import translate_column_param
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.output_checks import check_unknown_model
from stackrun.model.fit import Encoder, Model
from stackrun.model.form import Form

_VALIDATION_FRACTION = 0.15  # with `time`, early stopping validates on this fraction of the training rows


@dataclass(frozen=True)
class EncodedRows:
    """An encoder's output, with the targets of its rows."""

    matrix: Any
    targets: Targets

    def __getitem__(self, index: np.ndarray) -> EncodedRows:
        is_frame = hasattr(self.matrix, "iloc")
        matrix = self.matrix.iloc[index].reset_index(drop=True) if is_frame else self.matrix[index]
        return EncodedRows(matrix, self.targets[index])


@dataclass(frozen=True)
class TrainedModel:
    model: Model
    rounds: int | None = None  # the round that early stopping selected
    held_out: Predictions | None = None  # set if early stopping used the held-out rows, and so predicted them


def fit_model(
    candidate: Candidate,
    encoder: Encoder,
    train: EncodedRows,
    held_out: EncodedRows | None = None,
    rounds: int | None = None,
    threads: int = 1,
) -> TrainedModel:
    """A candidate with early stopping validates on `held_out`. If that is None, it trains for `rounds` rounds."""
    for message in candidate.fit_warnings:
        warnings.warn(message, stacklevel=1)
    if not train.targets.row_weights.any():  # as in an early fold, where the oldest rows were given no weight
        warnings.warn("all the training rows of one fold have a weight of zero, so they counted equally", stacklevel=1)
        train = EncodedRows(train.matrix, replace(train.targets, weights=None))
    if candidate.half_life:
        train = EncodedRows(train.matrix, _apply_time_decay(train.targets, candidate.half_life))
    if candidate.adapter.drops_zero_weight_classes and train.targets.classes:
        codes = train.targets.values
        if not (is_kept := np.isin(codes, codes[train.targets.row_weights > 0])).all():
            train = train[np.flatnonzero(is_kept)]
    train, validation = _split_validation_rows(train, held_out if candidate.stopping_rounds else None)
    model = _create_unfitted_model(candidate, encoder, train.targets)
    if len(model.seen_classes) == 1:
        model.estimator = DummyClassifier().fit(train.matrix, _encode_target(model, train.targets))
        return TrainedModel(model)
    options = _configure_estimator(model, candidate, train)
    model.trend = _fit_trend(model, candidate, train)
    if validation is not None and (halves := _split_halves(model, validation, candidate.recipe.seed)):
        trained = _fit_with_early_stopping(model, candidate, train, options, validation, halves)
        trained = trained if validation is held_out else replace(trained, held_out=None)
    else:
        trained = _fit_without_early_stopping(model, candidate, train, options, rounds, threads)
    model.estimator = candidate.adapter.finalize_estimator(model.estimator)
    if not (candidate.is_registered or isinstance(model.estimator, Form)):
        check_unknown_model(model, train.matrix)
    return trained


def _split_validation_rows(train: EncodedRows, held_out: EncodedRows | None) -> tuple[EncodedRows, EncodedRows | None]:
    """Return training and validation rows. With `time`, `held_out` is the future, so the latest of `train` validate."""
    if held_out is None or train.targets.times is None:
        return train, held_out
    try:
        past, recent = split_by_time(train.targets, _VALIDATION_FRACTION)
    except InputError:  # all rows have the same time
        return train, None
    return train[past], train[recent]


def _create_unfitted_model(candidate: Candidate, encoder: Encoder, targets: Targets) -> Model:
    adapter = candidate.adapter
    estimator = adapter.clone(candidate.estimator)
    if not targets.classes:
        model = Model(encoder, estimator, 0, np.empty(0, int), False, candidate.log_target)
        target = _encode_target(model, targets)
        model.log_ceiling = float(target.max() + 0.1 * np.ptp(target))
        model.target_center, model.target_scale = compute_center_and_scale(target, candidate.target_rule)
        return model
    # The estimator gets the classes of this fit as 0..k-1, because some libraries allow no gaps.
    seen_classes = np.unique(targets.values)[:: -1 if candidate.reverses_classes else 1]
    remap_class_params(estimator, seen_classes)
    # Most of the registry's models predict their most probable class, which saves a second pass over the rows.
    has_decision_rule = not candidate.is_registered or adapter.has_decision_rule(estimator)
    return Model(encoder, estimator, len(targets.classes), seen_classes, has_decision_rule)


def _configure_estimator(model: Model, candidate: Candidate, train: EncodedRows) -> Params:
    """Set the estimator's categorical columns, constraints and inner splits, and return the options for its fit."""
    adapter, estimator, recipe = candidate.adapter, model.estimator, candidate.recipe
    native_features, categories = set(recipe.get_native_categories()), []
    if native_features or candidate.column_params:
        encoded = describe_encoded_columns(model.encoder, recipe.features) or []
        categories = [
            i for i, column in enumerate(encoded) if column.is_direct and column.sources[0] in native_features
        ]
        for param in candidate.column_params:
            value = translate_column_param(param, encoded, recipe.columns)
            if param.kind == "categories":
                categories = sorted({*categories, *value})
            else:
                estimator.set_params(**{param.key: adapter.format_column_param(param.kind, value)})
    _set_inner_splits(estimator, train.targets, recipe.seed)
    options = adapter.prepare_fit(estimator, categories, train.matrix.shape[1])
    if adapter.needs_column_names:
        columns = describe_encoded_columns(model.encoder, recipe.features) or []
        options["column_names"] = [column.name for column in columns]
    model.integer_column_indices = tuple(categories) if adapter.needs_integer_dtype else ()
    model.link = adapter.get_link(estimator, len(model.seen_classes))
    model.predict_options = adapter.get_predict_options()
    return options


def _fit_trend(model: Model, candidate: Candidate, train: EncodedRows) -> tuple[int, float] | None:
    """Return the time index's column and slope, or None. Trees cannot extrapolate, so they fit the residuals."""
    recipe = candidate.recipe
    time_features = [spec.feature for spec in recipe.time_features if spec.trend == "linear"]
    if model.class_count or not time_features or not recipe.is_for_trees or candidate.target_rule == "none":
        return None
    names = [column.name for column in describe_encoded_columns(model.encoder, recipe.features) or []]
    if (name := f"{time_features[0].name}: time index") not in names:
        return None
    weights, times = train.targets.row_weights, train.matrix[:, names.index(name)].astype(float)
    times -= np.average(times, weights=weights)
    slope = (weights * times) @ _encode_target(model, train.targets) / ((weights * times) @ times or 1)
    return names.index(name), float(slope)


def _apply_time_decay(targets: Targets, half_life: float) -> Targets:
    assert targets.times is not None
    age = (targets.times.max() - targets.times) / (np.ptp(targets.times) or 1)
    decay = 0.5 ** (age / half_life)
    return replace(targets, weights=targets.row_weights * decay / decay.mean())


def _set_inner_splits(estimator: Any, targets: Targets, seed: int) -> None:
    """Make the internal cross-validation of `estimator` respect groups and time order."""
    fold_count = estimator.get_params(deep=False).get("cv", "")
    # A target encoder would shuffle its folds with no seed.
    if isinstance(fold_count, int | None) and (targets.is_constrained or isinstance(estimator, TargetEncoder)):
        estimator.set_params(cv=make_inner_splits(targets, fold_count or 5, seed) or fold_count)
    elif fold_count == "" and (
        isinstance(estimator, Pipeline | TransformedTargetRegressor) or hasattr(estimator, "transform")
    ):
        for key, component in estimator.get_params().items():  # its components get the same rows
            if "__" not in key and is_estimator(component):
                _set_inner_splits(component, targets, seed)


def _fit_without_early_stopping(
    model: Model, candidate: Candidate, train: EncodedRows, options: Params, rounds: int | None, threads: int
) -> TrainedModel:
    adapter, validation = candidate.adapter, None
    if candidate.stopping_rounds:
        adapter.limit_rounds(model.estimator, rounds, candidate.stopping_rounds)
    if split := adapter.split_validation_rows(model.estimator, train.targets, candidate.recipe.seed):
        train, validation = train[split[0]], _make_sample(model, train[split[1]])
    adapter.fit(model.estimator, _make_sample(model, train), options, validation, threads)
    return TrainedModel(model)


def _fit_with_early_stopping(
    model: Model,
    candidate: Candidate,
    train: EncodedRows,
    options: Params,
    validation: EncodedRows,
    halves: list[np.ndarray],
) -> TrainedModel:
    """Predict each half of `validation` at the round that the other half selects."""
    adapter, monitor = candidate.adapter, EarlyStoppingMonitor(candidate.stopping_rounds)
    scorable_halves = [half[_is_scorable(model, validation.targets[half])] for half in halves]
    samples = [_make_sample(model, validation[half]) for half in scorable_halves]
    adapter.fit_with_early_stopping(model.estimator, _make_sample(model, train), options, samples, monitor)
    first_round, second_round, best_round = monitor.get_best_rounds()
    model.predict_options = adapter.get_predict_options(best_round)
    predictions = []
    for half, round_count in zip(halves, (second_round, first_round), strict=True):
        truncated_model = replace(model, predict_options=adapter.get_predict_options(round_count))
        predictions.append(truncated_model.predict_encoded(validation[half].matrix))
    return TrainedModel(model, best_round, assemble(predictions, halves))


def _make_sample(model: Model, rows: EncodedRows) -> Sample:
    target = _encode_target(model, rows.targets)
    target = target - model.compute_trend(rows.matrix).ravel() if model.trend else target
    return Sample(model.to_estimator_input(rows.matrix), target, rows.targets.weights)


def _encode_target(model: Model, targets: Targets) -> np.ndarray:
    if model.class_count:
        order = np.argsort(model.seen_classes)
        return order[np.searchsorted(model.seen_classes, targets.values, sorter=order)]
    target = np.log1p(targets.values) if model.log_target else targets.values
    return (target - model.target_center) / model.target_scale


def _is_scorable(model: Model, targets: Targets) -> np.ndarray:
    is_seen = np.isin(targets.values, model.seen_classes) if model.class_count else np.ones(len(targets), bool)
    return is_seen & (targets.row_weights > 0)


def _split_halves(model: Model, validation: EncodedRows, seed: int) -> list[np.ndarray]:
    """Return the indices of two halves of `validation`, or an empty list unless both have a scorable row."""
    halves = [half for _, half in make_inner_splits(validation.targets, 2, seed)]
    return halves if all(_is_scorable(model, validation.targets[half]).any() for half in halves) else []
