"""The adapter for tabicl."""

from pathlib import Path
from typing import Any

import numpy as np

from stackrun.config.names import make_unique_name
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, Params, Sample, get_class_key
from stackrun.learners.tabicl.form import InContextModel

_MAX_NATIVE_LEVELS = 40  # above this, the library warns that its ordinal encoding is poor


class TabICLAdapter(Adapter):
    library = "tabicl"
    needs_column_names = True
    max_row_count = 100_000  # each prediction attends to every training row
    max_class_count = 100  # it is pretrained on 10, and runs once for each group of 10

    def get_overrides(self, estimator_class: type, params: Params) -> Params:
        path = params.get("model_path")  # workers have another working directory, and so may `predict`
        return {"n_jobs": 1} | ({"model_path": str(Path(path).expanduser().absolute())} if path else {})

    def get_test_fit_params(self, estimator_class: type, params: Params) -> None:
        """A test fit would make `check` download the weights."""

    def get_max_native_levels(self, row_count: int) -> int:
        return _MAX_NATIVE_LEVELS

    def get_target_rule(self, estimator: Any) -> TargetRule:
        return "standard"  # it casts the target to float32 before it standardizes it

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        return {"categorical_indices": categorical_indices}

    def fit(self, estimator: Any, train: Sample, options: Params, validation: Sample | None, threads: int) -> None:
        if get_class_key(estimator) != "tabicl.TabICL" or not isinstance(train.matrix, np.ndarray):
            return super().fit(estimator, train, {}, validation, threads)  # a user's subclass, or a data frame
        names: dict[str, None] = {}
        for name in options["column_names"] or map(str, range(train.matrix.shape[1])):
            names[make_unique_name(name, names)] = None
        class_name, params = type(estimator).__name__, estimator.get_params()
        form = InContextModel(class_name, params, [*names], options["categorical_indices"], train.matrix, train.target)
        form.load_estimator()
        estimator.form_ = form

    def finalize_estimator(self, estimator: Any) -> Any:
        return getattr(estimator, "form_", estimator)
