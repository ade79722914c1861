"""The name of each column of an encoded matrix, and the features that it depends on.

Names are computed from the fitted transformers and not stored, so that a fit does not depend on the column names.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stackrun.core.task import Feature
from stackrun.features.base import InputNames
from stackrun.model.fit import Encoder

_PLACEHOLDER = re.compile(r"\{(\d+)\}")


@dataclass(frozen=True)
class EncodedColumn:
    name: str
    sources: tuple[Feature, ...]
    is_direct: bool  # it equals its only source, apart from imputation and scaling


def describe_encoded_columns(encoder: Encoder, features: Sequence[Feature]) -> list[EncodedColumn] | None:
    """`features` are those of the encoder's recipe. Return None if a user's step does not name its outputs."""
    placeholders = InputNames([], [])
    for index, feature in enumerate(features):
        (placeholders.texts if feature.kind == "text" else placeholders.values).append(f"{{{index}}}")
    templates: list[str] = []
    for columns, transformer in encoder.blocks:
        if columns is None:
            templates += transformer.get_feature_names_out(placeholders)
        elif isinstance(columns, int):
            terms = transformer.get_feature_names_out(None)
            templates += [f"{placeholders.texts[columns]}: {term}" for term in terms]
        else:
            inputs = [placeholders.values[index] for index in columns]
            templates += inputs if transformer is None else transformer.get_feature_names_out(inputs)
    for step in encoder.steps:
        if not hasattr(step, "get_feature_names_out"):
            return None
        templates = list(step.get_feature_names_out(np.array(templates, object)))
    return [_describe_column(template, features) for template in templates]


def _describe_column(template: str, features: Sequence[Feature]) -> EncodedColumn:
    """A `template` with no placeholder, such as the name of a principal component, may depend on all `features`."""
    sources = tuple(dict.fromkeys(features[int(index)] for index in _PLACEHOLDER.findall(template)))
    name = _PLACEHOLDER.sub(lambda match: features[int(match[1])].name, template)
    return EncodedColumn(name, sources or tuple(features), bool(_PLACEHOLDER.fullmatch(template)))
