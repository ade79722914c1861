"""Choose a server's engine: an ONNX graph if it reproduces the run's predictions, and otherwise Python."""

from collections.abc import Mapping

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows
from stackrun.deployment.compiled_graph import compile_graph
from stackrun.errors import StackrunError
from stackrun.inference.predictor import Predictor


class ServingEngine:
    """Replaces the engine of `predictor`, which it keeps as a fallback."""

    def __init__(self, predictor: Predictor) -> None:
        self._fallback = predictor.engine
        try:
            self._compiled, self._parity = compile_graph(predictor)
            self.name, self.description = "onnx", "The engine is ONNX."
        except Exception as error:  # Python can serve every run, whatever a converter raises
            reason = error if isinstance(error, StackrunError) else f"converting failed with {error!r:.200}"
            self.name, self.description = "python", f"The engine is Python, which is slower than ONNX: {reason}"

    def predict(self, rows: Rows, cores: int, external: Mapping[str, Predictions]) -> Predictions:
        """Thread-safe. Rows that a model might reject go to the Python model, which reports the reason."""
        if self.name == "onnx" and (self._parity.allows_nan or not np.isnan(rows.values).any()):
            predictions = self._compiled.predict(rows, cores, external)
            if np.isfinite(predictions.values).all():
                return predictions
        return self._fallback.predict(rows, cores, external)
