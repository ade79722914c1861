"""Convert a result, with all the fits and results that it depends on, to ONNX tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from stackrun.core.predictions import Kind, Predictions
from stackrun.core.task import FeatureId
from stackrun.features.tensor_rows import TensorRows
from stackrun.inference.graph import PredictionGraph
from stackrun.learners import conversion
from stackrun.model.ensemble import Ensemble, Stack
from stackrun.model.fit import Model
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.tensors import tile_row


def convert_graph(graph: PredictionGraph, rows: TensorRows) -> Predictions:
    """Return the predictions as tensors. A NotConvertibleError names the member that cannot be converted."""
    fits = {name: node for name, node in graph.nodes.items() if isinstance(node, Model)}

    @cache
    def select_rows(feature_ids: tuple[FeatureId, ...] | None) -> TensorRows:
        encoders = [fit.encoder for key, fit in fits.items() if graph.fit_features.get(key) == feature_ids]
        return replace(rows.select(feature_ids), encoders=encoders)

    outputs: dict[str, Predictions] = {}
    for name, node in graph.nodes.items():
        if isinstance(node, Ensemble):
            try:
                outputs |= {
                    key: conversion.convert_model(fits[key], select_rows(graph.fit_features.get(key)))
                    for key in node.required_sources
                    if key not in outputs
                }
                outputs[name] = _convert_ensemble(node, outputs, rows, graph.kind)
            except NotConvertibleError as error:
                raise NotConvertibleError(error.part, name) from None
    return outputs[graph.name]


def _convert_ensemble(ensemble: Ensemble, outputs: Mapping[str, Predictions], rows: Any, kind: Kind) -> Predictions:
    if ensemble.external_source is not None:
        raise NotConvertibleError(
            "a model from another run" if ensemble.external_source else "a file of external predictions"
        )
    if ensemble.constant is not None:
        constant = {ensemble.name: Predictions(tile_row(ensemble.constant, rows.count_rows()), kind)}
        return replace(ensemble, constant=None).predict(constant, rows, kind)
    combiner: Any = _MetaModel(ensemble.combiner) if isinstance(ensemble.combiner, Stack) else ensemble.combiner
    return replace(ensemble, combiner=combiner).predict(outputs, rows, kind)


@dataclass
class _MetaModel:
    """The tensor counterpart of a `Stack`."""

    stack: Stack

    @property
    def used(self) -> np.ndarray:
        return self.stack.used

    def combine(self, members: Sequence[Predictions | None], rows: TensorRows) -> Predictions:
        stack = self.stack
        columns = stack.stack_predictions(members, stack.on_labels, stack.center, stack.scale)
        stacked = rows.select(stack.feature_ids).prepend_values(columns)
        return conversion.convert_model(stack.model, replace(stacked, encoders=[stack.model.encoder]))
