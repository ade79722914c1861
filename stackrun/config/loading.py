"""Load a config, apply `--set` overrides, and convert pydantic's errors to messages for users."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from stackrun import limits
from stackrun.config.document import Document, KeyPath, Locations, to_yaml
from stackrun.config.objects import extract_objects
from stackrun.config.specs import Config, Spec, make_error_at
from stackrun.errors import InputError, suggest


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    try:
        with path.open("rb") as file:
            text = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(text) > limits.CONFIG_BYTES:
        raise InputError(f"{path}: the config is larger than the limit of {limits.CONFIG_BYTES:,} bytes.")
    locations: Locations = {}
    values = Document(str(path), locations).read(text)
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a YAML mapping with the keys `dataset` and `base_models`.")
    for override in overrides:
        _apply_override(values, locations, override)
    values["name"] = values.get("name") or path.stem
    return _validate_config(values, locations, path.parent)


def parse_config(values: Mapping[str, Any]) -> Config:
    """Validate a config mapping. Its paths are relative to the working directory."""
    copied = _copy_with_string_paths(values)
    objects = extract_objects(copied)
    return _validate_config(copied, {}, Path.cwd()).attach_objects(objects)


def parse_dataset_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the values of `--set dataset.KEY=VALUE`, for the commands that take no config."""
    values: dict[str, Any] = {"dataset": {}, "base_models": "auto"}
    locations: Locations = {}
    for override in overrides:
        _apply_override(values, locations, "dataset." + override.removeprefix("dataset."))
    dataset = _validate_config(values, locations, Path.cwd()).dataset
    return dataset.model_dump(exclude_unset=True)


def dump_config(config: Config) -> dict[str, Any]:
    """Return the config as plain values, with every default that affects the run, and without empty keys."""
    values = config.model_dump(exclude_none=True, exclude={"base_models", "strategies", "meta_model"})
    for section in ("dataset", "preprocess"):
        values[section] = {key: value for key, value in values[section].items() if value != []}
    if not config.features:
        del values["features"]
    if config.dataset.test_path:
        del values["dataset"]["test_size"]
    if config.folds.column or config.folds.splitter:
        values["folds"] = config.folds.model_dump(include={"column", "splitter", "group_duplicates"}, exclude_none=True)
    values["base_models"] = [spec.model_dump(exclude_defaults=True) for spec in config.base_models]
    if config.meta_model:
        values["meta_model"] = config.meta_model.model_dump(exclude_defaults=True)
    values["strategies"] = [spec.model_dump(exclude_defaults=True) for spec in config.strategies or []]
    try:
        to_yaml(values)
    except yaml.YAMLError as error:
        raise InputError(f"A run stores its config as YAML, which cannot hold {error.args[-1]!r}.") from None
    return values


def _copy_with_string_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy_with_string_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_with_string_paths(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value if callable(value) or isinstance(value, Iterator) else copy.copy(value)


def _validate_config(values: dict[str, Any], locations: Locations, directory: Path) -> Config:
    try:
        config = Config.model_validate(values).locate(locations)
    except ValidationError as error:
        # A misspelled key also makes the correct one missing, so report the unknown key first.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise _convert_validation_error(first, locations) from None
    owners: list[tuple[Spec, KeyPath, Sequence[str]]] = [(config.dataset, ("dataset",), ("path", "test_path"))]
    for index, model in enumerate(config.base_models):
        owners.append((model, ("base_models", index), ("run", "oof", "test")))
    for spec, path, keys in owners:
        for key in keys:
            if text := getattr(spec, key):
                file_path = Path(text).expanduser()
                # A path in `--set` may come from shell completion, so try the working directory first.
                from_shell = locations.get((*path, key), "").startswith("--set") and file_path.exists()
                setattr(spec, key, str((file_path if from_shell else directory / file_path).resolve()))
    for preprocess in config.preprocess_specs:
        if (
            preprocess.embed and (model_directory := directory / Path(preprocess.embed).expanduser()).is_dir()
        ):  # else a hub name
            preprocess.embed = str(model_directory.resolve())
    return config


def _convert_validation_error(problem: Any, locations: Locations) -> InputError:
    path, value, kind = problem["loc"], problem["input"], problem["type"]
    if kind == "extra_forbidden":
        owner = _find_spec_at_path(path[:-1])
        hint = suggest(path[-1], owner.model_fields if owner else [])
        if path[0] == "base_models" and len(path) == 3 and not hint.startswith("Did"):
            hint += " An estimator's parameters go under `params`."
        return make_error_at(locations, path, f"unknown key {path[-1]!r}. {hint}")
    if kind == "missing":
        return make_error_at(locations, path[:-1], f"the key {path[-1]!r} is missing.")
    if kind == "literal_error":
        choices = [choice.strip("'") for choice in problem["ctx"]["expected"].replace(" or ", ", ").split(", ")]
        return make_error_at(locations, path, f"{value!r} is not valid. {suggest(value, choices)}")
    messages = {"model_type": "should be a mapping of keys", "string_pattern_mismatch": "has a control character"}
    message = messages.get(kind) or problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return make_error_at(locations, path, f"{value!r:.80} is not valid: {message}.")


def _find_spec_at_path(path: KeyPath) -> type[Spec] | None:
    """Return the class that defines the mapping at `path`, or None inside free-form values."""
    spec: type[Spec] | None = Config
    for key in path:
        if isinstance(key, str):
            field = spec.model_fields.get(key) if spec else None
            spec = _find_spec_in_annotation(field.annotation) if field else None
    return spec


def _find_spec_in_annotation(annotation: Any) -> type[Spec] | None:
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        return annotation
    return next(filter(None, map(_find_spec_in_annotation, get_args(annotation))), None)


def _apply_override(values: dict[str, Any], locations: Locations, override: str) -> None:
    source = f"--set {override}"
    dotted_key, equals, text = override.partition("=")
    if not equals or not dotted_key.strip():
        raise InputError(f"{source}: write it as KEY=VALUE, for example --set folds=3.")
    *parents, last = dotted_key.strip().split(".")
    container: Any = values
    path: KeyPath = ()
    for part in parents:
        key = _resolve_key(container, part, source)
        path = (*path, key)
        child = container.get(key) if isinstance(container, dict) else container[key]
        if not isinstance(child, dict | list):
            spec = _find_spec_at_path(path)
            child = {spec.shorthand: child} if child is not None and spec and spec.shorthand else {}
            container[key] = child
            locations.setdefault(path, source)
        container = child
    key = _resolve_key(container, last, source)
    is_separator = len(text) == 1 and text in ",;|\t -?"  # not valid YAML on their own
    container[key] = (
        text if is_separator else Document(source, locations, has_line_numbers=False).read(text, (*path, key))
    )


def _resolve_key(container: Any, part: str, source: str) -> str | int:
    """Return the key or index for `part`. A list item is selected by its name or its index."""
    if not isinstance(container, list):
        return part
    names = [
        str(item.get("name") or item.get("model") or item.get("strategy") if isinstance(item, dict) else item)
        for item in container
    ]
    if part in names:
        return names.index(part)
    if part.isdecimal() and int(part) < len(container):
        return int(part)
    raise InputError(f"{source}: the list has no entry {part!r}. {suggest(part, names)}")
