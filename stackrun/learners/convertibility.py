"""Whether a fitted model has an exact ONNX form. It imports no ONNX library, so `fit` can ask without the extra."""

from collections.abc import Iterable, Mapping

from stackrun.core.task import Feature
from stackrun.features.base import Transformer, iter_transformers
from stackrun.features.embeddings.columns import get_embedding_model_name
from stackrun.features.frame import FrameEncoder
from stackrun.features.reduction import reduce_transformer
from stackrun.features.steps import Projection
from stackrun.learners.adapter import describe_class
from stackrun.model.fit import Model
from stackrun.model.form import Form


def find_conversion_obstacle(model: Model) -> str | None:
    """Describe the part of `model` that is not known to convert, or return None if all of it converts.

    It is conservative. For example, skl2onnx may convert a class that stackrun has no converter for.
    """
    if not isinstance(model.estimator, Form):
        return model.reduction_obstacle or describe_class(model.estimator)
    for step in model.encoder.steps:
        if not isinstance(step, Transformer):
            return describe_class(step)
    is_rank_deficient = any(projection.is_rank_deficient for projection in _find_projections(model))
    if is_rank_deficient and model.estimator.is_histogram_booster:
        return "PCA or TruncatedSVD with more components than the features have dimensions"
    return find_unsupported_setting(model)


def find_input_obstacle(features: Iterable[Feature], function_names: Mapping[str, str | None]) -> str | None:
    """Describe the feature that ONNX cannot compute. `function_names` maps a column to the function that adds it."""
    for feature in features:
        if function_name := function_names.get(feature.column):
            return f"the column {feature.column!r}, made by your function {function_name}"
        if get_embedding_model_name(feature):
            return "a pretrained text model"
    return None


def find_unsupported_setting(model: Model) -> str | None:
    """Describe the setting for which `convert_model` rejects `model`, or return None."""
    if type(model) is not Model:  # a subclass imports the user's modules while it predicts
        return describe_class(model.estimator)
    if isinstance(model.encoder, FrameEncoder):
        return "`preprocess: frame`"
    if not isinstance(model.estimator, Form):
        # skl2onnx may convert a class that has no form, but is not tried for a setting.
        return None if model.reduction_obstacle == describe_class(model.estimator) else model.reduction_obstacle
    if setting := model.estimator.find_conversion_obstacle():
        return setting
    # The last digits of a matrix product differ between runtimes.
    if model.estimator.splits_at_exact_values and _find_projections(model):
        return "`PCA` or `TruncatedSVD` before its trees"
    return None


def _find_projections(model: Model) -> list[Projection]:
    transformers = iter_transformers([reduce_transformer(step) for step in model.encoder.steps])
    return [transformer for transformer in transformers if isinstance(transformer, Projection)]
