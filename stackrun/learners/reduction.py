"""Replace the library objects in a fitted `Model` with stackrun's own classes, if they predict the same."""

import warnings
from copy import copy
from typing import Any

import numpy as np
from scipy import sparse

from stackrun.features.base import Transformer
from stackrun.features.frame import FrameEncoder
from stackrun.learners.adapter import CHECKED_ROW_COUNT, describe_class
from stackrun.learners.registry import get_adapter
from stackrun.model.fit import Model
from stackrun.model.form import Form, Outputs

_FLOAT32_TOLERANCE = 2e-5  # relative to the outputs' magnitude; each operation has a rounding error of about 1e-7
_MAX_DENSE_PROBE_WIDTH = 2000


def reduce_model(model: Model, matrix: Any = None) -> Model:
    """Return `model` with a `Form` as its estimator, or else with a `reduction_obstacle`. `model` is not modified.

    The form is compared with the library on some rows of the encoded `matrix`, or on synthetic rows if that is None.
    If they differ, it issues a warning.
    """
    model = copy(model)  # `replace` would drop the attributes of a subclass
    if isinstance(model.estimator, Form):
        return model
    try:
        reduced = _reduce_estimator(model, matrix)
    except Exception as error:  # another release of the library may store its state differently
        reduced = _warn_of_mismatch(model, f"reading its fitted state raised {type(error).__name__}: {error}")
    if isinstance(reduced, str):
        model.reduction_obstacle = reduced
    else:
        library_steps = (step for step in model.encoder.steps if not isinstance(step, Transformer))
        model.estimator, model.reduction_obstacle = reduced, next(map(describe_class, library_steps), None)
        model.predict_options, model.link, model.integer_column_indices = {}, "identity", ()
    return model


def _reduce_estimator(model: Model, matrix: Any) -> Form | str:
    adapter = get_adapter(model.estimator)
    form = "`preprocess: frame`" if isinstance(model.encoder, FrameEncoder) else adapter.reduce(model)
    if isinstance(form, str):
        return form
    if matrix is not None:
        matrix = matrix[np.unique(np.linspace(0, matrix.shape[0] - 1, CHECKED_ROW_COUNT).astype(int))]
    if (sample := adapter.choose_checked_rows(model.estimator, form, matrix)) is None:
        sample = _make_probe_rows(model, form)
    if isinstance(sample, str):
        return sample
    if not sample.shape[0]:
        return form
    is_float32 = adapter.computes_in_float32 or sample.dtype == np.float32
    with warnings.catch_warnings(action="ignore"):  # of overflow on synthetic rows, for example
        actual, expected = form.compute_outputs(sample), model.compute_outputs(sample.copy())
    difference = _describe_difference(actual, expected, _FLOAT32_TOLERANCE if is_float32 else adapter.float64_tolerance)
    return _warn_of_mismatch(model, difference) if difference else form


def _describe_difference(actual: Outputs, expected: Outputs, tolerance: float) -> str | None:
    (values, labels), (expected_values, expected_labels) = actual, expected
    if values.shape != expected_values.shape:
        return f"its reduced form has the output shape {values.shape}, not {expected_values.shape}"
    magnitudes = np.abs(np.nan_to_num(expected_values, posinf=0, neginf=0)).max(axis=1, keepdims=True)
    limits = tolerance * np.maximum(magnitudes, magnitudes.mean())
    if not np.isclose(values, expected_values, rtol=0, atol=limits, equal_nan=True).all():
        return f"its reduced form differs from it by up to {np.abs(values - expected_values).max():.3g}"
    if expected_labels is not None:
        labels, rows = values.argmax(axis=1) if labels is None else labels, np.arange(len(values))
        if (np.abs(values[rows, labels] - values[rows, expected_labels]) > 2 * limits[:, 0]).any():  # not a tie
            return "its reduced form predicts other labels"
    return None


def _warn_of_mismatch(model: Model, problem: str) -> str:
    name = type(model.estimator).__name__
    warnings.warn(f"the run keeps the {name} object, and depends on its library's version: {problem}", stacklevel=1)
    return f"{name} ({problem})"


def _make_probe_rows(model: Model, form: Form) -> Any:
    """Return encoded rows with values of many magnitudes, and with missing values if the library accepts them."""
    random, width = np.random.default_rng(0), get_adapter(model.estimator).count_columns(model.estimator)
    shape = (CHECKED_ROW_COUNT, width)
    if model.encoder.keeps_sparse and width > _MAX_DENSE_PROBE_WIDTH:
        return sparse.csr_matrix(sparse.random_array(shape, density=50 / width, dtype=model.encoder.dtype, rng=random))
    # In half of the rows, all values have the scale of standardized columns.
    exponents = random.integers(-2, 5, shape) * (np.arange(CHECKED_ROW_COUNT)[:, None] % 2)
    rows = (random.normal(size=shape) * 10.0**exponents).astype(model.encoder.dtype)
    if code_columns := sorted({*form.list_categorical_indices(), *model.integer_column_indices}):
        rows[:, code_columns] = np.floor(32 ** random.random((len(rows), len(code_columns)))) - 1
    if form.requires_finite_input:
        return rows
    with_missing = np.where(random.random(shape) < 0.1, np.nan, rows)
    try:
        model.compute_outputs(with_missing.copy())
    except ValueError:
        return rows
    return with_missing
