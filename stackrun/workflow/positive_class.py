"""Select the positive class of a binary target when `dataset.positive` is not set."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stackrun.config.names import BOOLEAN_WORDS, normalize_name, parse_finite_float
from stackrun.config.specs import Config, DatasetSpec
from stackrun.core.task import Dataset, Targets
from stackrun.metrics import get_metric_class
from stackrun.search.plan import Plan

if TYPE_CHECKING:
    from stackrun.schema.definition import Schema

_MAX_MINORITY_SHARE = 0.4
_TRUTH_BY_WORD = BOOLEAN_WORDS | dict.fromkeys(("positive", "pos"), 1) | dict.fromkeys(("negative", "neg"), 0)
_TRUTH_BY_NUMBER: dict[float | None, int] = {1: 1, 0: 0, -1: 0}


def select_positive_class(targets: Targets, spec: DatasetSpec, prefer_minority: bool) -> int:
    """Return the index of the positive class, from the training rows' `targets`.

    In order of precedence: `spec.positive` or `spec.order`; a true label beside a false one; a clear minority by
    row weight, if `prefer_minority`; the last class.
    """
    if targets.kind != "binary" or spec.positive is not None or spec.order:
        return targets.positive
    truths = [
        _TRUTH_BY_WORD.get(normalize_name(label), _TRUTH_BY_NUMBER.get(parse_finite_float(label)))
        for label in targets.classes
    ]
    if set(truths) == {0, 1}:
        return truths.index(1)
    class_weights = np.bincount(targets.values, targets.row_weights, minlength=2)
    has_minority = class_weights.min() <= _MAX_MINORITY_SHARE * class_weights.sum()
    return int(class_weights.argmin()) if prefer_minority and has_minority else targets.positive


def assign_positive_class(config: Config, dataset: Dataset) -> Dataset:
    """Return `dataset` with the positive class that suits `config.metric`. A user's scorer has its own `pos_label`."""
    prefer_minority = get_metric_class(config.metric).uses_positive_class
    positive = select_positive_class(dataset.task.targets, config.dataset, prefer_minority)
    return replace(
        dataset,
        task=replace(dataset.task, targets=replace(dataset.task.targets, positive=positive)),
        test_targets=dataset.test_targets and replace(dataset.test_targets, positive=positive),
    )


def check_positive_class(plan: Plan, schema: Schema | None = None) -> None:
    """Require `dataset.positive` if the first class was selected and a setting may have been written for the last.

    With `schema`, the prediction files of external models are checked too.
    """
    spec, targets = plan.config.dataset, plan.targets
    if targets.kind != "binary" or targets.positive == 1 or spec.positive is not None:
        return
    if setting := next(_find_class_dependent_settings(plan, schema), None):
        first_label, last_label = targets.classes
        raise spec.make_error(
            f"{setting} refers to the positive class, which is ambiguous: {first_label!r} by default for this target "
            f"and metric, but {last_label!r} in sorted order. Set `positive` to the intended class.",
            "positive",
        )


def _find_class_dependent_settings(plan: Plan, schema: Schema | None) -> Iterator[str]:
    if not isinstance(plan.config.threshold, bool):
        yield f"threshold: {plan.config.threshold:g}"
    user_candidates = [candidate for candidate in plan.candidates if candidate.name not in plan.options]
    for candidate in (*user_candidates, *(strategy.meta for strategy in plan.strategies if strategy.meta)):
        tuned_params = {key.rpartition("__")[2] for key in candidate.spec.tune}
        is_tuned = any(key in candidate.adapter.positive_class_params or "monoton" in key for key in tuned_params)
        if candidate.reverses_classes or is_tuned:
            yield f"a parameter of {candidate.name}, such as scale_pos_weight or a monotone constraint,"
    if schema is None:
        return
    from stackrun.inference.prediction_files import PredictionFile  # loads polars, which the estimators avoid

    for path in (Path(model.oof) for model in plan.external_models if model.oof):
        first, second = (PredictionFile(path, schema, index).predictions.values for index in (0, 1))
        if not np.array_equal(first, second):
            yield f"the probability column of {path}"
