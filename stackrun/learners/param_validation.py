"""Let a model's library validate the user's parameters, before the run fits anything.

Libraries check many values, and most combinations, only when they train. So this module trains two rounds on a small
synthetic matrix and, if that fails, finds the parameters that cause the failure.
"""

import io
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from stackrun.core.machine import disable_forking
from stackrun.core.task import Targets
from stackrun.features.target_scale import compute_center_and_scale
from stackrun.learners.adapter import TEST_FIT_ROUNDS, Params, Sample
from stackrun.learners.class_weights import encode_class_params
from stackrun.learners.construction import build_estimator
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.registry import get_adapter
from stackrun.user_code.importing import ErrorFactory

_SAMPLE_ROW_COUNT = 200
_MIN_ROWS_PER_CLASS = 10
# The timestamp and source location that precede a library's message.
_LOG_PREFIX = re.compile(r"^(\[[\d:]+\] )?(\S+\.(cc|cpp|h):\d+: )?")
_output_lock = threading.Lock()  # overlapping redirections would restore the wrong streams


def validate_params(
    estimator_class: type,
    params: Params,
    user_params: Params,
    targets: Targets,
    has_categories: bool,
    stops_early: bool,
    make_error: ErrorFactory,
) -> None:
    """Raise InputError, naming the parameters, if the library rejects `params` because of `user_params`."""
    adapter = get_adapter(estimator_class)
    if (test_params := adapter.get_test_fit_params(estimator_class, params)) is None:
        return
    if adapter.starts_threads:
        disable_forking()
    default_params = adapter.get_test_fit_params(estimator_class, {}) or {}

    def find_error(excluded_keys: Sequence[str], max_row_count: int = _SAMPLE_ROW_COUNT) -> str | None:
        subset = default_params | {key: value for key, value in test_params.items() if key not in excluded_keys}
        row_count = max(min(len(targets), max_row_count), _MIN_ROWS_PER_CLASS * len(targets.classes))
        with _suppress_output():
            try:
                estimator = build_estimator(estimator_class, subset, not targets.classes, 0, make_error)
                encode_class_params(estimator, targets.classes, make_error)
                _run_test_fit(estimator, targets, row_count, has_categories, stops_early)
            except Exception as error:  # each library has its own exception types
                return " ".join(_LOG_PREFIX.sub("", str(error)).partition("Stack trace:")[0].split()) or repr(error)
        return None

    # A parameter that is a fraction of the rows can fail on the sample alone.
    if (message := find_error(())) is None or find_error((), len(targets)) is None:
        return
    aliases = adapter.get_aliases(estimator_class)
    user_keys = {
        aliases[key]: key for key in user_params if aliases[key] in test_params and user_params[key] is not None
    }
    # If no parameter is responsible, the synthetic rows may be, so the real fit decides.
    if keys := [user_keys[key] for key in _find_causes(list(user_keys), message, find_error)]:
        settings = " and ".join(f"{key}={user_params[key]!r}" for key in keys)
        raise make_error(f"{estimator_class.__name__} cannot fit {settings}: {message}", keys[0])


@contextmanager
def _suppress_output() -> Iterator[None]:
    sink = io.StringIO()
    with _output_lock, redirect_stdout(sink), redirect_stderr(sink), warnings.catch_warnings(action="ignore"):
        yield


def _find_causes(keys: list[str], message: str, find_error: Callable[[Sequence[str]], str | None]) -> list[str]:
    """Return a minimal subset of `keys` that reproduces the error `message`."""
    irrelevant_keys: list[str] = []
    for key in keys:
        if find_error([*irrelevant_keys, key]) == message:
            irrelevant_keys.append(key)
    return [key for key in keys if key not in irrelevant_keys]


def _run_test_fit(estimator: Any, targets: Targets, row_count: int, has_categories: bool, stops_early: bool) -> None:
    """Fit and predict synthetic rows that have the classes, or the range, of `targets`."""
    adapter, class_count = get_adapter(estimator), len(targets.classes)
    dtype = int if adapter.needs_integer_dtype else float
    matrix = np.random.default_rng(0).integers(4, size=(row_count, 2)).astype(dtype)
    target: np.ndarray
    if class_count:
        target = np.arange(row_count) % class_count
    else:
        center, scale = compute_center_and_scale(targets.values, adapter.get_target_rule(estimator))
        target = (np.linspace(targets.values.min(), targets.values.max(), row_count) - center) / scale
    sample = Sample(matrix, target, None)
    options = adapter.prepare_fit(estimator, [0] if has_categories else [], 2)
    if stops_early:
        monitor = EarlyStoppingMonitor(TEST_FIT_ROUNDS)
        adapter.fit_with_early_stopping(estimator, sample, options, [sample, sample], monitor)
        predict_options = adapter.get_predict_options(monitor.get_best_rounds()[-1])
    else:
        adapter.fit(estimator, sample, options, None, 1)
        predict_options = adapter.get_predict_options()
    has_probabilities = class_count and hasattr(estimator, "predict_proba")
    predict = estimator.predict_proba if has_probabilities else estimator.predict
    output = np.asarray(predict(matrix, **predict_options))
    expected_count = class_count if has_probabilities else 1
    if output.size != row_count * expected_count or len(output) != row_count:
        raise ValueError(f"it predicts {output.size / row_count:g} values for each row, not {expected_count}.")
