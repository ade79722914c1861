"""The dependency graph of one result, which predicts rows on several cores."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import batched, pairwise

import numpy as np

from stackrun.core.predictions import Kind, Predictions, concatenate
from stackrun.core.task import Feature, FeatureId, Rows
from stackrun.core.threads import map_in_threads
from stackrun.core.thresholds import to_class_factors
from stackrun.errors import InputError
from stackrun.model.ensemble import Ensemble, Stack
from stackrun.model.fit import Model

_MIN_ROWS_PER_THREAD = 500  # below this, a thread costs more than it saves
_MIN_TASK_COUNT = 8  # fits x slices, so that a result with few fits still uses all cores
_MAX_SLICE_CELLS = 2_000_000  # features and predictions in one call of a model


class PredictionGraph:
    """One result, with all the results and fits that it predicts from."""

    def __init__(self, name: str, kind: Kind, load: Callable[[str], Ensemble | Model]) -> None:
        self.name, self.kind = name, kind
        self.nodes: dict[str, Ensemble | Model] = {}  # in topological order
        self.fit_features: dict[str, tuple[FeatureId, ...]] = {}  # as in `Ensemble`
        self._add_node(name, load)

    def _add_node(self, name: str, load: Callable[[str], Ensemble | Model]) -> None:
        if name not in self.nodes:
            node = load(name)
            if isinstance(node, Ensemble):
                self.fit_features |= node.fit_features or {}
                for source in node.required_sources:
                    self._add_node(source, load)
            self.nodes[name] = node

    def predict(
        self, rows: Rows, cores: int, external_predictions: Mapping[str, Predictions] | None = None
    ) -> Predictions:
        """Predict in slices that do not depend on `cores`: a matrix product's last digits can depend on its size."""
        if not len(rows):
            raise InputError("There are no rows to predict.")
        class_count = max((fit.class_count for fit in self._fits.values()), default=0)
        cell_count = len(rows) * (rows.values.shape[1] + 5 * class_count + 1)
        min_slice_count = min(-(-_MIN_TASK_COUNT // max(len(self._fits), 1)), len(rows) // _MIN_ROWS_PER_THREAD)
        slice_count = min(max(-(-cell_count // _MAX_SLICE_CELLS), min_slice_count), len(rows))
        slices = [slice(*bounds) for bounds in pairwise(np.linspace(0, len(rows), slice_count + 1, dtype=int))]
        thread_count = cores if len(rows) >= _MIN_ROWS_PER_THREAD else 1
        predictions = []
        for batch in batched(slices, thread_count, strict=False):
            predictions += self._predict_slices(rows, batch, thread_count, external_predictions or {})
        return concatenate(predictions)

    def apply_threshold(self, threshold: float, classes: Sequence[str], positive: int) -> PredictionGraph:
        """Return a graph with the same models that predicts the positive class from the probability `threshold`."""
        final = self.nodes[self.name]
        assert isinstance(final, Ensemble)
        if len(classes) != 2:
            task_description = f"has {len(classes)} classes" if classes else "is a regression"
            raise InputError(f"A threshold decides between two classes, and this run {task_description}.")
        if not 0 < threshold < 1:
            raise InputError(f"A threshold is a probability between 0 and 1, such as 0.1, and not {threshold:g}.")
        if not final.has_probability_output:
            raise InputError(
                f"A threshold needs probabilities, and {self.name} gives ranks or shares of votes. "
                "Use another result, or fit it with `calibrate: true`."
            )
        graph = copy(self)
        graph.nodes = self.nodes | {
            self.name: replace(final, class_factors=to_class_factors(threshold, positive), decision_costs=None)
        }
        return graph

    def needs_embeddings(self, schema_features: Sequence[Feature]) -> bool:
        """Return whether it may read a feature other than `schema_features`."""
        combiners = (node.combiner for node in self.nodes.values() if isinstance(node, Ensemble))
        if any(isinstance(combiner, Stack) and combiner.passthrough for combiner in combiners):
            return True
        read_ids = {feature_id for name in self._fits for feature_id in self.fit_features.get(name, ())}
        # A fit from a run of format 2 indexes all the values, in which the embeddings are last.
        width = sum(feature.kind != "text" for feature in schema_features)
        blocks = (columns for fit in self._fits.values() for columns, _ in fit.encoder.blocks)
        has_larger_index = any(isinstance(columns, list) and max(columns) >= width for columns in blocks)
        return has_larger_index or not read_ids <= {feature.id for feature in schema_features}

    @property
    def _fits(self) -> dict[str, Model]:
        return {name: node for name, node in self.nodes.items() if isinstance(node, Model)}

    def _predict_slices(
        self, rows: Rows, slices: Sequence[slice], thread_count: int, external: Mapping[str, Predictions]
    ) -> list[Predictions]:
        fits = self._fits
        outputs = [{name: values[row_slice] for name, values in external.items()} for row_slice in slices]

        def predict(task: tuple[str, int]) -> None:
            name, index = task
            outputs[index][name] = fits[name].predict(rows[slices[index]].select(self.fit_features.get(name)))

        def combine(index: int) -> Predictions:
            for name, node in self.nodes.items():
                if isinstance(node, Ensemble):
                    outputs[index][name] = node.predict(outputs[index], rows[slices[index]], self.kind)
            return outputs[index][self.name]

        map_in_threads(predict, [(name, index) for name in fits for index in range(len(slices))], thread_count)
        return map_in_threads(combine, range(len(slices)), thread_count)
