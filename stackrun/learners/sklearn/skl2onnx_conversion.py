"""Convert any other scikit-learn class to ONNX through skl2onnx, in float64.

No registry model depends on skl2onnx, because its releases can lag behind those of scikit-learn.
"""

import warnings
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.base import is_classifier, is_regressor

from stackrun.learners.adapter import describe_class
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.serialization import OPSETS
from stackrun.onnx.tensors import ML_DOMAIN, Node, Tensor, make_constant
from stackrun.user_code.importing import get_module_name


def convert_with_skl2onnx(estimator: Any, matrix: Any) -> tuple[Any, Any]:
    """Return the matrix of probabilities, predictions or transformed columns; and a classifier's labels, or None."""
    error = NotConvertibleError(describe_class(estimator))
    method = "predict_proba" if is_classifier(estimator) else "predict" if is_regressor(estimator) else "transform"
    if not get_module_name(type(estimator)).startswith("sklearn.") or not hasattr(estimator, method):
        raise error
    example_row = np.ones((1, matrix.width))
    options = {id(estimator): {"zipmap": False} if is_classifier(estimator) else {}}
    with warnings.catch_warnings(action="ignore"):
        try:
            from skl2onnx import to_onnx

            model = to_onnx(estimator, example_row, options=options, target_opset={"": OPSETS[""], ML_DOMAIN: 3})
        except Exception:  # skl2onnx raises many types for what it does not support, such as a newer scikit-learn
            raise error from None
        output_width = getattr(estimator, method)(example_row).size
    # Most operators outside the default domain return float32, and the names in a subgraph could collide with ours.
    nodes = [node for node in model.graph.node if node.op_type != "ArrayFeatureExtractor"]
    if any(node.domain or any(attribute.HasField("g") for attribute in node.attribute) for node in nodes):
        raise error
    *labels, values = _import_graph(model, matrix)
    return values.reshape(-1, output_width), labels[0].reshape(-1) if labels else None


def _import_graph(model: onnx.ModelProto, matrix: Any) -> list[Any]:
    """Return the outputs of `model` as tensors, with `matrix` as its input."""
    graph = onnx.version_converter.convert_version(model, OPSETS[""]).graph
    tensors: dict[str, Any] = {array.name: make_constant(numpy_helper.to_array(array)) for array in graph.initializer}
    tensors |= {graph.input[0].name: matrix, "": None}
    dtypes = {info.name: helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type) for info in graph.output}
    for proto in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        node = Node(proto.op_type, [tensors[name] for name in proto.input], attributes, proto.domain, len(proto.output))
        for index, name in enumerate(proto.output):
            tensors[name] = Tensor(node, dtypes.get(name, float), index=index)
    return [tensors[info.name] for info in graph.output]
