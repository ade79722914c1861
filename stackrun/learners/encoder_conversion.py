"""The ONNX form of an `Encoder`."""

from stackrun.features.base import Blocks, Transformer
from stackrun.features.tensor_rows import TensorRows
from stackrun.model.fit import Encoder
from stackrun.onnx.matrices import to_dense


def convert_encoder(encoder: Encoder, rows: TensorRows) -> Blocks:
    """Trace `Encoder.transform`, without the cast to `encoder.dtype`."""
    blocks: Blocks = []
    for columns, transformer in encoder.blocks:
        if columns is None:
            blocks.append(transformer.to_onnx(rows))
        else:
            inputs = [(rows.texts if isinstance(columns, int) else rows.values)[:, columns]]
            blocks += inputs if transformer is None else transformer.convert_blocks(inputs)
    for step in encoder.steps:
        blocks = step.convert_blocks(blocks) if isinstance(step, Transformer) else _convert_library_step(step, blocks)
    return blocks


def _convert_library_step(step: object, blocks: Blocks) -> Blocks:
    """A tensor is always dense, so this can reduce a step that `can_reduce_step` rejects."""
    from stackrun.features.reduction import reduce_transformer
    from stackrun.learners.sklearn.skl2onnx_conversion import convert_with_skl2onnx

    if reduced := reduce_transformer(step):
        return reduced.convert_blocks(blocks)
    return [convert_with_skl2onnx(step, to_dense(blocks))[0]]
