"""A job, which fits one model on one fold, and its result."""

import io
import pickle
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from stackrun.core.footprint import Footprint
from stackrun.core.predictions import Predictions
from stackrun.learners.candidates import Candidate
from stackrun.model.fit import Model
from stackrun.user_code.bundles import ModuleBundle

Blob = Path | bytes  # a pickled Model: in a file, or in memory where there is no run directory


@dataclass(frozen=True)
class Job:
    candidate: Candidate
    label: str  # such as "fold 2"
    train: np.ndarray
    valid: np.ndarray | None = None  # predicted as the part "valid"
    parts: dict[str, np.ndarray | None] = field(default_factory=dict)  # more rows to predict; None: the test rows
    is_final_model: bool = True  # the run predicts with this model
    rounds: int | None = None
    later_job_count: int = 0  # similar jobs that must follow before the deadline, for this one to be of use
    # Set by the scheduler:
    keep_model: bool = True
    encoding_key: str = ""  # the same for all fits that preprocess the same rows in the same way
    destination: Path | None = None
    fitted: Blob | None = None  # if set, the job only predicts with this model
    threads: int = 1
    module_bundle: ModuleBundle = field(default_factory=ModuleBundle)
    is_self_contained: bool = False  # its model goes into a run directory, which must predict without the user's files


@dataclass
class Fit:
    predictions: dict[str, Predictions]
    model: Blob | None = None
    digest: str = ""
    size: int = 0
    seconds: float = 0.0
    seconds_per_row: float = 0.0  # to predict
    footprint: Footprint = field(default_factory=Footprint)
    onnx_obstacle: str | None = None  # the part of the model that is not known to convert
    rounds: int | None = None
    warnings: list[str] = field(default_factory=list)
    key: str = ""
    reads_files: bool = False  # unknown code read a data file, whose content is not part of the key
    libraries: frozenset[str] = frozenset()  # import names of the libraries that a fitted user class needs


@dataclass(frozen=True)
class Failure:
    reason: str
    is_storage_error: bool = False  # the disk failed, not the model

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        return cls(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


def load_model(blob: Blob) -> Model:
    with blob.open("rb") if isinstance(blob, Path) else io.BytesIO(blob) as file:
        return pickle.load(file)


def format_warnings(caught: list[warnings.WarningMessage]) -> list[str]:
    """Return one line for each distinct warning."""
    lines = [
        "it reached its iteration limit before it converged. Raise params.max_iter for a closer fit."
        if issubclass(warning.category, ConvergenceWarning)
        else " ".join(str(warning.message).split())[:300]
        for warning in caught
        # F-tests warn about constant features, which they correctly rank last.
        if "feature_selection" not in warning.filename and not issubclass(warning.category, ResourceWarning)
    ]
    return list(dict.fromkeys(lines))
