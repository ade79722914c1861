"""Convert a `Model` to ONNX: its encoder, its estimator, and the step from the estimator's output to predictions."""

from dataclasses import dataclass, replace
from typing import Any

from stackrun.core.predictions import Predictions
from stackrun.features.frame import FrameEncoder
from stackrun.features.quantiles import has_interpolation
from stackrun.features.tensor_rows import TensorRows
from stackrun.learners.convertibility import find_unsupported_setting
from stackrun.learners.encoder_conversion import convert_encoder
from stackrun.learners.registry import get_adapter
from stackrun.learners.sklearn.skl2onnx_conversion import convert_with_skl2onnx
from stackrun.model.fit import Model
from stackrun.model.form import Form, Outputs
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.matrices import BlockMatrix


def convert_model(model: Model, rows: TensorRows) -> Predictions:
    """Trace `Model.predict`."""
    model = reduce_stored_model(model)
    if setting := find_unsupported_setting(model):
        raise NotConvertibleError(setting)
    encoder = model.encoder
    matrix = BlockMatrix(
        convert_encoder(encoder, rows), encoder.dtype, rows.max_level_count, has_interpolation(encoder)
    )
    if not isinstance(model.estimator, Form):
        model = replace(model, estimator=_Skl2onnxEstimator(model.estimator))
    return model.predict_encoded(matrix)


def reduce_stored_model(model: Model) -> Model:
    """Reduce a fit of an earlier format. The form is not checked here, because the caller checks the whole graph."""
    is_frame = isinstance(model.encoder, FrameEncoder)
    if isinstance(model.estimator, Form) or model.reduction_obstacle or is_frame or type(model) is not Model:
        return model
    form = get_adapter(model.estimator).reduce(model)
    return replace(model, reduction_obstacle=form) if isinstance(form, str) else replace(model, estimator=form)


@dataclass
class _Skl2onnxEstimator(Form):
    """A library object in the role of a form, for symbolic input only."""

    estimator: Any

    def compute_outputs(self, matrix: Any) -> Outputs:
        return convert_with_skl2onnx(self.estimator, matrix.toarray())
