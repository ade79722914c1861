"""Build a `Candidate`, the immutable specification of a fit, from a model's entry in the config."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sklearn.base import is_classifier, is_regressor

from stackrun.config.registry import MODELS, ModelEntry
from stackrun.config.specs import Config, ModelSpec
from stackrun.core.task import Targets, Task
from stackrun.features.recipe import Recipe
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, Params, get_weight_param
from stackrun.learners.class_weights import encode_class_params
from stackrun.learners.column_checks import check_categorical_columns, check_untranslated_params
from stackrun.learners.column_params import ColumnParam, apply_constraints, pop_column_params
from stackrun.learners.construction import (
    build_estimator,
    get_canonical_params,
    list_nested_estimators,
    nest_errors,
    normalize_param_names,
)
from stackrun.learners.estimator_objects import resolve_class_and_params
from stackrun.learners.param_validation import validate_params
from stackrun.learners.preprocessing import (
    UNKNOWN_CLASS,
    add_time_and_coordinate_features,
    check_encoded_size,
    make_recipe,
)
from stackrun.learners.registry import get_adapter, is_from_known_library

_DEFAULT_STOPPING_ROUNDS = 40


@dataclass(frozen=True)
class Candidate:
    """Every field that is compared can change a fit, and so is part of the fit's key in the cache."""

    name: str = field(compare=False)
    family: str = field(compare=False)  # its name in the config; a trial has the name of the model being tuned
    spec: ModelSpec = field(compare=False)
    entry: ModelEntry = field(compare=False)
    refit: bool = field(compare=False)
    estimator: Any  # unfitted; any class weights are keyed by class code
    recipe: Recipe
    column_params: tuple[ColumnParam, ...]
    stopping_rounds: int  # rounds without improvement after which it stops; 0 disables early stopping
    log_target: bool
    target_rule: TargetRule
    reverses_classes: bool  # so that the positive class is the estimator's second
    fit_warnings: tuple[str, ...]  # issued by each fit
    half_life: float | None  # the fraction of the time range in which a row's weight halves
    seed_copies: tuple[Candidate, ...] = field(default=(), compare=False)  # their predictions are averaged with its

    @cached_property
    def adapter(self) -> Adapter:
        return get_adapter(self.estimator)

    @property
    def components(self) -> list[Any]:
        """The estimator, the transformers, and the objects nested in them."""
        roots = [self.estimator, *self.recipe.steps]
        nested = [value for root in roots for value in root.get_params().values()]
        return roots + [value for value in nested if hasattr(value, "get_params") or callable(value)]

    @cached_property
    def has_unknown_code(self) -> bool:
        """Whether a fit runs code from outside the libraries that have an adapter."""
        return self.recipe.style == "frame" or not all(map(is_from_known_library, self.components))

    @property
    def is_registered(self) -> bool:
        """Whether the estimator's class is in the registry, even if the config names it by its import path."""
        paths = (self.entry.classifier or "", self.entry.regressor or "")
        return not self.has_unknown_code and any(path.endswith(f".{type(self.estimator).__name__}") for path in paths)

    @property
    def needs_calibration(self) -> bool:
        """Whether its output is a score or a vote, which only calibration makes a probability."""
        return not _has_probabilities(self.estimator)

    @cached_property
    def _relative_round_count(self) -> float:
        """The configured number of rounds or trees, relative to the number that the registry's cost assumes."""
        key, aliases = self.adapter.rounds_param, self.adapter.get_aliases(type(self.estimator))
        round_count = None if self.stopping_rounds else self.estimator.get_params(deep=False).get(key)
        if key not in map(aliases.get, self.spec.params) or not isinstance(round_count, int):
            return 1
        return round_count / self.entry.params.get("n_estimators", self.entry.rounds)

    def estimate_seconds(self, row_count: int, class_count: int) -> float:
        width_factor = self.adapter.estimate_width_factor(self.recipe, row_count, class_count)
        # Each tree has a fixed cost, however few the rows.
        size_factor = 0.03 + (row_count / 10_000) ** self.entry.growth * width_factor
        model_count = class_count if self.entry.per_class and class_count > 2 else 1
        fit_seconds = self.entry.cost * self._relative_round_count * size_factor * model_count
        return fit_seconds + self.recipe.estimate_seconds(row_count, class_count)

    def estimate_bytes(self, row_count: int, class_count: int) -> int:
        """Return the memory that one fit needs, for copies of its features and for the model."""
        model_bytes = self.adapter.estimate_fitted_bytes(self.estimator, row_count, class_count)
        return 3 * self.recipe.estimate_encoded_bytes(row_count, class_count) + model_bytes


def get_model_name(spec: ModelSpec) -> str:
    if spec.model:
        return spec.name or spec.model.rpartition(".")[2]
    return spec.name or spec.result or Path(spec.run or spec.oof or "").stem


def make_candidate(
    spec: ModelSpec, config: Config, task: Task, family: str | None = None, receives_features: bool = True
) -> Candidate:
    """`receives_features` is False for a meta model that gets only its members' predictions."""
    assert spec.model is not None
    targets, is_regression = task.targets, not task.targets.classes
    make_error = nest_errors(spec.make_error, "params")
    estimator_class, user_params = resolve_class_and_params(spec, is_regression)
    adapter = get_adapter(estimator_class)
    entry = MODELS.get(spec.model) or _find_registry_entry(estimator_class, is_regression)
    params = adapter.merge_preset(entry.params, normalize_param_names(estimator_class, user_params, make_error))
    stopping_rounds, fit_warnings = _pop_stopping_rounds(spec, entry, adapter, params)
    preprocess = spec.preprocess or config.preprocess
    recipe = make_recipe(preprocess, entry, params, task, config.seed, adapter)
    is_encoded = receives_features and recipe.style != "frame"  # a frame has the user's columns
    column_params = pop_column_params(adapter, params, recipe, preprocess, task, make_error) if is_encoded else ()
    features, constrained = apply_constraints(recipe.features, column_params, make_error)
    recipe = replace(recipe, features=features, constrained=constrained)
    recipe = add_time_and_coordinate_features(recipe, preprocess, task) if receives_features else recipe
    check_encoded_size(recipe, task, spec)
    estimator = build_estimator(estimator_class, params, is_regression, config.seed, make_error)
    encode_class_params(estimator, targets.classes, make_error)
    _check_task_support(estimator, spec, targets)
    if is_encoded:
        check_untranslated_params(estimator, recipe, preprocess, task, spec.make_error)
        check_categorical_columns(estimator, column_params, recipe, task, make_error)
    _check_nested_params(estimator, spec)
    refit = (config.refit or entry.refit) if spec.refit is None else spec.refit
    is_positive_first = targets.kind == "binary" and targets.positive == 0
    candidate = Candidate(
        name=get_model_name(spec),
        family=family or get_model_name(spec),
        spec=spec,
        entry=entry,
        refit=refit or targets.times is not None,  # early forward folds saw little data
        estimator=estimator,
        recipe=recipe,
        column_params=column_params,
        stopping_rounds=stopping_rounds,
        log_target=spec.target_transform == "log",
        target_rule=_get_target_rule(estimator, recipe) if is_regression else "none",
        reverses_classes=is_positive_first and _has_positive_class_params(estimator, column_params, receives_features),
        fit_warnings=fit_warnings,
        half_life=spec.half_life,
    )
    # Under `tune`, an invalid combination fails only its own trial.
    if user_params and family is None and not spec.tune and candidate.is_registered:
        has_categories = bool(recipe.get_native_categories())
        validate_params(
            estimator_class, params, user_params, targets, has_categories, bool(stopping_rounds), make_error
        )
    return candidate


def _find_registry_entry(estimator_class: type, is_regression: bool) -> ModelEntry:
    """Return the entry of the same class, or else of a class in the same module, for a class given by import path."""
    paths = [(entry.get_class_path(is_regression) or "", entry) for entry in MODELS.values() if not entry.about]
    module, name = estimator_class.__module__, estimator_class.__name__
    library = module.partition(".")[0]
    same_class = [entry for path, entry in paths if path.endswith(f".{name}") and path.startswith(library)]
    same_module = [entry for path, entry in paths if path and module.startswith(path.rpartition(".")[0])]
    return (same_class or same_module or [UNKNOWN_CLASS])[0]


def _pop_stopping_rounds(
    spec: ModelSpec, entry: ModelEntry, adapter: Adapter, params: Params
) -> tuple[int, tuple[str, ...]]:
    """Return the rounds without improvement after which the fit stops, or 0, and warnings. Edits `params`."""
    try:
        round_count = adapter.pop_stopping_rounds(params, spec.early_stopping)
    except ValueError as error:
        named_keys = [key for key in spec.params if repr(key) in str(error)]
        raise spec.make_error(str(error), "params", *named_keys[:1]) from None
    if round_count and not adapter.supports_early_stopping:
        raise spec.make_error(
            "this key works only with lightgbm, xgboost, CatBoost and the net presets. For a scikit-learn model, "
            "set early_stopping or n_iter_no_change under `params`.",
            "early_stopping",
        )
    if not adapter.can_truncate_rounds(params):
        warning = "early stopping does not work with these parameters, so it ran for all its rounds"
        return 0, (warning,) if round_count else ()
    if round_count is None:
        return entry.early_stopping, ()
    return _DEFAULT_STOPPING_ROUNDS if round_count is True else int(round_count), ()


def _check_task_support(estimator: Any, spec: ModelSpec, targets: Targets) -> None:
    is_regression, weight_param = not targets.classes, get_weight_param(estimator)
    if hasattr(estimator, "__sklearn_tags__") and (is_classifier if is_regression else is_regressor)(estimator):
        raise spec.make_error(f"{type(estimator).__name__} cannot be used for this {targets.kind} task.", "model")
    adapter = get_adapter(estimator)
    for noun, count, limit in (
        ("training rows", len(targets), adapter.max_row_count),
        ("classes", len(targets.classes), adapter.max_class_count),
    ):
        if count > limit:
            raise spec.make_error(f"the data has {count:,} {noun}, and this model's limit is {limit:,}.", "model")
    if targets.weights is not None and not weight_param:
        raise spec.make_error(
            f"{get_model_name(spec)} cannot take the row weights of dataset.weight. Remove one of them."
        )
    if spec.target_transform == "log" and (not is_regression or targets.values.min() < 0):
        raise spec.make_error("log needs a regression target that is never negative.", "target_transform")
    if spec.half_life and (targets.times is None or not weight_param):
        raise spec.make_error("this needs dataset.time, and a model that takes row weights.", "half_life")
    if spec.calibrate and is_regression:
        raise spec.make_error("only probabilities can be calibrated, and this is regression.", "calibrate")
    has_user_constraint = targets.times is not None or (targets.is_constrained and not targets.inferred_groups)
    for component in (estimator, *list_nested_estimators(estimator)) if has_user_constraint else ():
        adapter = get_adapter(component)
        key = adapter.find_random_holdout_param(component)
        if key and not (component is estimator and adapter.accepts_validation_set):
            raise spec.make_error(
                f"with {key}, {type(component).__name__} holds out random rows, which ignores dataset.group and "
                f"dataset.time. Remove {key}, or use a model that respects them: lightgbm_quick, "
                "hist_gradient_boosting or net.",
                "params",
            )


def _check_nested_params(estimator: Any, spec: ModelSpec) -> None:
    """Check the objective and the stopping parameters of each booster inside a library's estimator."""
    nested = list_nested_estimators(estimator)
    if not all(is_from_known_library(component) for component in (estimator, *nested) if hasattr(component, "predict")):
        return  # a user's class may supply validation rows, and may transform the output
    for component in nested:
        adapter = get_adapter(component)
        if not adapter.stopping_rounds_param:
            continue
        params = get_canonical_params(component)
        keys = set(params)
        try:
            adapter.validate(component)
            if adapter.pop_stopping_rounds(params, None):
                raise ValueError(
                    f"{' and '.join(sorted(keys - params.keys()))} cannot work, because {type(component).__name__} is "
                    "inside another estimator and gets no validation rows. Remove it, or use the booster by itself."
                )
        except ValueError as error:
            raise spec.make_error(str(error), "params") from None


def _has_probabilities(estimator: Any) -> bool:
    """An ensemble outputs probabilities only if the classifiers whose outputs it averages or returns do."""
    adapter = get_adapter(estimator)
    return adapter.has_probabilities(estimator) and all(map(_has_probabilities, adapter.list_output_sources(estimator)))


def _get_target_rule(estimator: Any, recipe: Recipe) -> TargetRule:
    """Return the most restrictive rule of `estimator` and of the regressors nested in it."""
    rule = get_adapter(estimator).get_target_rule(estimator)
    if rule == "standard" and recipe.style == "none":  # which leaves numbers unscaled
        return "free"
    regressors = [nested for nested in list_nested_estimators(estimator) if hasattr(nested, "predict")]
    nested_rules = {get_adapter(regressor).get_target_rule(regressor) for regressor in regressors}
    return "none" if "none" in nested_rules else "units" if "units" in nested_rules and rule == "free" else rule


def _has_positive_class_params(estimator: Any, column_params: tuple[ColumnParam, ...], receives_features: bool) -> bool:
    """Return whether a parameter refers to the second of two classes. A meta model's inputs refer to it too."""
    for component in (estimator, *list_nested_estimators(estimator)):
        adapter, params = get_adapter(component), component.get_params(deep=False)
        monotone = [key for key, kind in adapter.column_params.items() if kind == "monotone" and receives_features]
        if any(params.get(key) is not None for key in (*adapter.positive_class_params, *monotone)):
            return True
    return any(param.kind == "monotone" for param in column_params)
