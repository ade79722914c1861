"""Validate the shape and the range of a model's predictions."""

from typing import Any

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.model.fit import Model

_SAMPLE_ROW_COUNT = 50
_PROBABILITY_TOLERANCE = 1e-3


def check_predictions(predictions: Predictions, row_count: int | None = None) -> None:
    values = predictions.values
    if row_count not in (None, len(values)):
        raise ValueError(f"it gave {len(values)} predictions for {row_count} rows")
    if not np.isfinite(values).all():
        raise ValueError("it predicted NaN or infinity")
    if predictions.kind == "probabilities" and len(values):
        if values.min() < -1e-9 or values.max() > 1 + _PROBABILITY_TOLERANCE:
            raise ValueError(f"its predict_proba gave values from {values.min():.3g} to {values.max():.3g}, not 0 to 1")
        if np.abs(values.sum(axis=1) - 1).max() > _PROBABILITY_TOLERANCE:
            raise ValueError("its predict_proba gave probabilities that do not sum to 1")


def check_unknown_model(model: Model, matrix: Any) -> None:
    """Validate the output of a class that is not in the registry, on the first rows of its training `matrix`."""
    sample = matrix[:_SAMPLE_ROW_COUNT]
    outputs = np.asarray(model.estimator.predict(model.to_estimator_input(sample.copy()), **model.predict_options))
    if outputs.size != sample.shape[0]:
        raise ValueError(f"its predict gave the shape {outputs.shape} for {sample.shape[0]} rows")
    if model.class_count:
        codes = np.arange(len(model.seen_classes))
        if not np.isin(outputs, codes).all():
            raise ValueError(
                "its predict gave values that are not the classes that it was fitted on. Is it a regressor?"
            )
        if not np.array_equal(getattr(model.estimator, "classes_", codes), codes):
            raise ValueError("its classes_ are not in sorted order, so its probabilities would go to the wrong classes")
    check_predictions(model.predict_encoded(sample.copy()))
