"""Describe how one run differs from another: its features, columns, models and settings."""

from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any

from stackrun.errors import format_list
from stackrun.report.wording import format_setting
from stackrun.runs import Report
from stackrun.runs.records import DataRecord

_MAX_NAMES = 4
# Described separately, or equal in all runs of a group. Column changes show the effect of `drop` and `features`.
_IGNORED_KEYS = ("name", "features", "base_models", "strategies", "metric", "dataset.drop", "dataset.path")


def list_changes(report: Report, other: Report) -> list[str]:
    """List how `report` differs from `other`. Settings use the syntax of `--set`."""
    config, other_config = report["config"], other["config"]
    functions, other_functions = config.get("features", []), other_config.get("features", [])
    changes = [*_describe_set_difference("feature", functions, other_functions)]
    changes += _iter_column_changes(report["data"], other["data"], {*functions} ^ {*other_functions})
    changes += _iter_entry_changes("model", _get_models(report), _get_models(other))
    ignored: tuple[str, ...] = _IGNORED_KEYS
    if config["strategies"] and other_config["strategies"]:
        changes += _iter_entry_changes("strategy", _get_strategies(report), _get_strategies(other))
    elif config["strategies"] or other_config["strategies"]:
        changes.append(f"{'with' if config['strategies'] else 'without'} strategies")
    if not (config.get("meta_model") and other_config.get("meta_model")):  # a run with no stack stores none
        ignored += ("meta_model",)
    settings, other_settings = _flatten(config, ignored), _flatten(other_config, ignored)
    if report["fitted_format"] != other["fitted_format"]:  # the older run had fewer keys to store
        settings = {key: value for key, value in settings.items() if key in other_settings}
        other_settings = {key: other_settings[key] for key in settings}
    return [*changes, *_iter_setting_changes(settings, other_settings)]


def _describe_set_difference(noun: str, items: Collection[str], other_items: Collection[str]) -> Iterator[str]:
    for word, first, second in (("with", items, other_items), ("without", other_items, items)):
        if names := [name for name in first if name not in second]:
            plural = "strategies" if noun == "strategy" else f"{noun}s"
            yield f"{word} {plural if names[1:] else noun} {format_list(names, _MAX_NAMES)}"


def _iter_column_changes(data: DataRecord, other: DataRecord, changed_functions: set[str]) -> Iterator[str]:
    """Yield added, removed and edited feature columns, except those made by `changed_functions`."""
    omitted = {
        column["name"] for column in data["columns"] + other["columns"] if column["made_by"] in changed_functions
    }
    digests, other_digests = (
        {
            column["name"]: column["digest"]
            for column in columns
            if not column["reason"] and column["name"] not in omitted
        }
        for columns in (data["columns"], other["columns"])
    )
    yield from _describe_set_difference("column", digests, other_digests)
    if edited := [name for name, digest in digests.items() if digest and other_digests.get(name) not in (None, digest)]:
        yield f"other values in {format_list(edited, _MAX_NAMES)}"


def _get_models(report: Report) -> dict[str, dict[str, Any]]:
    """Return the model specs by name. The stored config lists every trial, so keep a tuned model's best trial."""
    models = _index_by_name(report["config"]["base_models"])
    for result in report["results"]:  # best first
        if (family := result.get("tuned_from")) and result["name"] in models:
            models.setdefault(family, models.pop(result["name"]))
    return models


def _get_strategies(report: Report) -> dict[str, dict[str, Any]]:
    """Return the strategy specs by name, with trials replaced by the name of the tuned model."""
    families = {result["name"]: result.get("tuned_from", result["name"]) for result in report["results"]}
    return {
        name: spec | {"models": list({families.get(model, model): None for model in spec.get("models", ())}) or "all"}
        for name, spec in _index_by_name(report["config"]["strategies"]).items()
    }


def _index_by_name(entries: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    def get_name(entry: dict[str, Any]) -> str:
        explicit_name = next((entry[key] for key in ("name", "model", "strategy", "result") if entry.get(key)), None)
        return str(explicit_name or PurePath(entry.get("run") or entry["oof"]).name)

    return {get_name(entry): entry for entry in entries}


def _iter_entry_changes(noun: str, specs: dict[str, Any], other_specs: dict[str, Any]) -> Iterator[str]:
    yield from _describe_set_difference(noun, specs, other_specs)
    for name, spec in specs.items():
        if name in other_specs:
            changes = _iter_setting_changes(_flatten(spec, ["name"]), _flatten(other_specs[name], ["name"]))
            yield from (f"{name}.{change}" for change in changes)


def _iter_setting_changes(settings: dict[str, Any], other_settings: dict[str, Any]) -> Iterator[str]:
    for key in settings | other_settings:
        if key not in settings:
            yield f"{key} not set"
        elif key not in other_settings or settings[key] != other_settings[key]:
            yield format_setting(key, settings[key])


def _flatten(values: dict[str, Any], ignored: Collection[str], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if (path := f"{prefix}{key}") not in ignored:
            flat |= _flatten(value, ignored, f"{path}.") if isinstance(value, dict) else {path: value}
    return flat
