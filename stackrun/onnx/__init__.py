"""Build ONNX graphs from numpy-style expressions. Features and learners convert themselves with this package.

The standard converters compare in float32 and lack stackrun's features, so most operators are built directly.
"""

from stackrun.errors import InputError


class NotConvertibleError(InputError):
    """Names the `part` of a model that has no exact ONNX equivalent."""

    def __init__(self, part: str, result: str = "") -> None:
        super().__init__(f"{result} uses {part}, which has no exact form in ONNX" if result else part)
        self.part, self.result = part, result
