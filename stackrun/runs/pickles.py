"""Load a run's pickles, and migrate the names that earlier releases stored in them."""

import pickle
from functools import cache
from pathlib import Path
from typing import Any

_MODEL_FIELDS = {"own_labels": "has_decision_rule", "whole_columns": "integer_column_indices"}
# A stored class's path in the package -> its current path, and its renamed fields (stored name -> current name).
MIGRATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "net._Net": ("learners.net.estimators._Net", {}),
    "net.NetClassifier": ("learners.net.estimators.NetClassifier", {}),
    "net.NetRegressor": ("learners.net.estimators.NetRegressor", {}),
    "stored.Encoder": ("features.reduction.StoredEncoder", {}),
    "stored.Model": ("model.fit.Model", _MODEL_FIELDS),
    "stored.Pool": ("model.ensemble.Pool", {}),
    "stored.Stack": ("model.ensemble.Stack", {}),
    "stored.Ensemble": ("model.ensemble.Ensemble", {"outside": "external_source"}),
    "stored.Pairs": (
        "features.pairs.Pairs",
        {"is_amount_": "is_amount", "spread_": "spread", "angle_type_": "angle_dtype"},
    ),
    "features.fitted.calendar.Calendar": (
        "features.calendar.Calendar",
        {
            "position": "column_index",
            "as_bumps": "use_basis_functions",
            "index": "time_range",
            "spans": "span_count",
            "since": "origin_index",
        },
    ),
    "features.fitted.frame.FrameColumn": (
        "features.frame.FrameColumn",
        {"position": "value_index", "text": "text_index"},
    ),
    "features.fitted.frame.Frame": ("features.frame.Frame", {}),
    "features.fitted.frame.FrameEncoder": ("features.frame.FrameEncoder", {}),
    "features.fitted.lookups.Lookup": ("features.categories.Lookup", {"meaning": "description"}),
    "features.fitted.lookups.Term": ("features.group_keys.Term", {"position": "column_index"}),
    "features.fitted.lookups.KeyTable": ("features.means.KeyTable", {"meanings": "descriptions"}),
    "features.fitted.ngrams.Ngrams": ("features.ngrams.Ngrams", {"position": "column_index"}),
    "features.fitted.ngrams.TextShape": ("features.text.TextShape", {"position": "column_index"}),
    "features.fitted.scaled.Filled": ("features.base.Standardized", {}),
    "features.fitted.scaled.Rounded": ("features.text.Rounded", {}),
    "features.fitted.sparse.Levels": ("features.linear.KeyOneHot", {}),
    "features.fitted.sparse.LinearScore": ("features.linear.LinearScore", {}),
    "learners.carried.Source": ("user_code.bundles.ModuleSource", {"folders": "search_locations"}),
    "learners.carried.LateModules": ("user_code.bundles.ModuleBundle", {"spares": "optional_sources"}),
    "learners.carried.ModelWithModules": (
        "learners.bundled_model.BundledModel",
        _MODEL_FIELDS | {"late_modules": "module_bundle"},
    ),
    "learners.carried.CarriedFunction": ("user_code.bundles.BundledFunction", {"late_modules": "module_bundle"}),
}


def load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return MigratingUnpickler(file).load()


class MigratingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, stored_path = f"{module}.{name}".partition(".")
        if package != "stackrun" or stored_path not in MIGRATIONS:
            return super().find_class(module, name)
        current_path, renamed_fields = MIGRATIONS[stored_path]
        current_class = super().find_class(*f"stackrun.{current_path}".rsplit(".", 1))
        return _make_field_migrator(current_class, stored_path) if renamed_fields else current_class


@cache
def _make_field_migrator(current_class: type, stored_path: str) -> type:
    """Return a subclass whose instances rename their fields as they are unpickled, and become `current_class`."""
    renamed_fields = MIGRATIONS[stored_path][1]

    def set_state(instance: Any, state: dict[str, Any]) -> None:
        object.__setattr__(instance, "__class__", current_class)  # a frozen dataclass refuses assignment
        state = {renamed_fields.get(name, name): value for name, value in state.items()}
        getattr(instance, "__setstate__", vars(instance).update)(state)

    return type(current_class.__name__, (current_class,), {"__setstate__": set_state})
