"""Text embeddings as additional numeric features. They use no labels, so they are computed once, outside the folds."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from stackrun.core.task import Feature, FeatureId, Rows
from stackrun.features.embeddings.text_model import TextModel

Embed = Callable[[TextModel, Sequence[str]], np.ndarray]
_PART_SEPARATOR = " #"  # in `Feature.part`, between the model's name and the component's number


def get_embedding_model_name(feature: Feature) -> str | None:
    return feature.part.rpartition(_PART_SEPARATOR)[0] or None


class Embeddings:
    """Each model's vector for each text column. They follow the other columns of `Rows.values`."""

    def __init__(self, model_locations: Mapping[str, str | Path], features: Sequence[Feature]) -> None:
        """`model_locations` maps each model's name in the config to its directory or hub name."""
        self.model_locations = dict(model_locations)
        self.text_features = [feature for feature in features if feature.kind == "text" and not feature.is_optional]
        self.start_index = sum(feature.kind != "text" for feature in features)
        self._models: dict[str, TextModel] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": {}}

    def get_model(self, name: str) -> TextModel:
        if name not in self._models:
            self._models[name] = TextModel.open(self.model_locations[name])
        return self._models[name]

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        return tuple(
            Feature(text.column, "number", part=f"{name}{_PART_SEPARATOR}{index + 1}", is_optional=True)
            for name, text in product(self.model_locations, self.text_features)
            for index in range(self.get_model(name).width)
        )

    @cached_property
    def _feature_indices(self) -> dict[FeatureId, int]:
        return {feature.id: index for index, feature in enumerate(self.features, self.start_index)}

    def allocate_columns(self, rows: Rows) -> Rows:
        """Return `rows` with a column of zeros for each of `features`."""
        if not self.features:
            return rows
        values = np.pad(rows.values, ((0, 0), (0, len(self.features))))
        return Rows(values, rows.texts, {**rows.feature_indices, **self._feature_indices})

    def fill(self, rows: Rows, embed: Embed) -> None:
        start = self.start_index
        for name, text in product(self.model_locations, self.text_features):
            model = self.get_model(name)
            rows.values[:, start : start + model.width] = embed(model, list(rows.get_cells(text)))
            start += model.width

    def append_columns(self, rows: Rows, cores: int) -> Rows:
        rows = self.allocate_columns(rows)
        self.fill(rows, lambda model, texts: model.embed(texts, cores))
        return rows
