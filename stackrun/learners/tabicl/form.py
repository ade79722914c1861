"""TabICL trains no weights: it reads its training rows at each prediction. So a fit stores only those rows."""

import hashlib
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stackrun.core.extras import import_extra
from stackrun.core.footprint import UNKNOWN_FOOTPRINT, Footprint
from stackrun.errors import InputError, get_first_line
from stackrun.model.form import Form, Outputs

_lock = threading.Lock()  # a prediction changes the estimator's state, and torch's thread count


@dataclass
class InContextModel(Form):
    class_name: str  # in the package tabicl
    params: dict[str, Any]
    column_names: list[str]
    categorical_indices: list[int]
    matrix: np.ndarray
    target: np.ndarray
    weights_digest: str = ""  # of the checkpoint file; set when that is first loaded
    _estimator: Any = field(default=None, repr=False)  # not pickled

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_estimator": None}

    def load_estimator(self) -> Any:
        """Return the library's estimator, with its weights and the training rows."""
        if self._estimator is not None:
            return self._estimator
        import_extra("tabicl", ["tabicl"], "the model tabicl")
        estimator = getattr(sys.modules["tabicl"], self.class_name)(**self.params)
        try:
            with redirect_stdout(sys.stderr):  # it announces a download
                estimator.fit(self._to_frame(self.matrix), self.target)
        except Exception as error:  # the hub's client and torch have their own exception types
            if hasattr(estimator, "model_"):
                raise
            raise InputError(
                f"tabicl cannot load its weights ({get_first_line(error.__cause__ or error)}). It downloads them from "
                "huggingface.co, or reads the file params.model_path."
            ) from None
        with Path(estimator.model_path_).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if self.weights_digest not in ("", digest):
            raise InputError(
                f"{estimator.model_path_} is not the file of weights that tabicl was scored with. Restore that file, "
                "or fit the run again with --no-cache."
            )
        self.weights_digest, self._estimator = digest, estimator
        return estimator

    def _to_frame(self, matrix: np.ndarray) -> Any:
        """The library recognizes a category by its dtype."""
        import pandas as pd

        frame = pd.DataFrame(matrix, columns=self.column_names)
        return frame.astype({self.column_names[index]: "category" for index in self.categorical_indices})

    def compute_outputs(self, matrix: Any) -> Outputs:
        with _lock:
            estimator = self.load_estimator()
            predict = getattr(estimator, "predict_proba", estimator.predict)
            return np.asarray(predict(self._to_frame(matrix)), float).reshape(len(matrix), -1), None

    def estimate_footprint(self) -> Footprint:
        return UNKNOWN_FOOTPRINT

    def find_conversion_obstacle(self) -> str:
        return "the pretrained model tabicl"
