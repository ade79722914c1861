"""Choose the default strategies of a run, and validate each strategy's options, members and meta model."""

from collections.abc import Sequence

from stackrun.config.registry import MODELS, POOL_STRATEGIES, STRATEGIES
from stackrun.config.specs import AUTO, Config, EstimatorSpec, ModelSpec, PreprocessSpec, StrategySpec
from stackrun.core.task import Dataset, Targets, Task
from stackrun.ensembling.slimming import get_default_pool
from stackrun.ensembling.strategies import Strategy
from stackrun.errors import suggest
from stackrun.learners.candidates import Candidate, get_model_name, make_candidate
from stackrun.metrics.base import Metric

_COMMON_KEYS = {"strategy", "name", "models", "calibrate"}


def list_strategy_specs(config: Config, targets: Targets, metric: Metric) -> list[StrategySpec]:
    """Return `config.strategies`, or the defaults if that is not set."""
    if config.strategies is not None:
        return config.strategies
    if not (config.base_models[1:] or config.has_auto_search or config.base_models[0].tune or config.meta_model):
        return []  # a single model has nothing to be combined with
    if config.has_auto_search:  # weak strategies would only cost time
        names = ["cv_stacking", "nnls"] + ([] if metric.objective.is_default else ["greedy"])
    else:
        pool = get_default_pool(targets) if config.meta_model else None  # without one, cv_stacking is that pool
        names = [
            name
            for name, entry in STRATEGIES.items()
            if targets.kind in entry.tasks
            and not entry.uses_training_predictions
            and (metric.needs == "ranking" or not entry.is_for_ranking)
            and (name == pool or not entry.default_pool_for)
        ]
    return [StrategySpec.model_validate(name) for name in names]


def plan_strategies(
    specs: Sequence[StrategySpec],
    config: Config,
    dataset: Dataset,
    candidates: Sequence[Candidate],
    external_models: Sequence[ModelSpec],
) -> list[Strategy]:
    if config.meta_model:  # validated even if no stack uses it
        _make_meta_candidate(config.meta_model, StrategySpec.model_validate("cv_stacking"), config, dataset.task)
    fitted_names = [candidate.name for candidate in candidates] + [AUTO] * config.has_auto_search
    model_names = fitted_names + [get_model_name(spec) for spec in external_models]
    searched_names = {AUTO, *(candidate.name for candidate in candidates if candidate.spec.tune)}
    strategies: list[Strategy] = []
    for spec in specs:
        _check_options(spec, dataset)
        earlier_names = [strategy.name for strategy in strategies if strategy.spec.meta_rows != "test"]
        _check_member_names(spec, model_names + earlier_names)
        _check_members(spec, spec.models or model_names, fitted_names, searched_names)
        strategies.append(_make_strategy(spec, config, dataset.task))
    return strategies


def _check_options(spec: StrategySpec, dataset: Dataset) -> None:
    name, targets = spec.strategy, dataset.task.targets
    if name not in STRATEGIES:
        raise spec.make_error(f"unknown strategy {name!r}. {suggest(name, STRATEGIES)}", "strategy")
    if targets.kind not in STRATEGIES[name].tasks:
        choices = [other for other, entry in STRATEGIES.items() if targets.kind in entry.tasks]
        raise spec.make_error(f"{name} does not suit a {targets.kind} task. Choose from: {', '.join(choices)}.")
    for key in sorted(spec.model_fields_set - _COMMON_KEYS - set(STRATEGIES[name].options)):
        owners = [other for other, entry in STRATEGIES.items() if key in entry.options]
        raise spec.make_error(f"{name} has no option {key!r}. It belongs to {', '.join(owners)}.", key)
    if not targets.classes and (spec.stack_on == "labels" or spec.calibrate):
        key = "calibrate" if spec.calibrate else "stack_on"
        raise spec.make_error("this needs classes, and the task is regression.", key)
    if spec.meta_rows == "test" and dataset.test_targets is None:
        raise spec.make_error("there are no labelled test rows to fit on.", "meta_rows")


def _check_member_names(spec: StrategySpec, valid_names: list[str]) -> None:
    for index, name in enumerate(spec.models):
        if name not in valid_names:
            hint = suggest(name, valid_names)
            raise spec.make_error(f"{name!r} is not a base model or an earlier strategy. {hint}", "models", index)
        if name in spec.models[:index]:
            raise spec.make_error(f"{name!r} is listed twice.", "models", index)


def _check_members(spec: StrategySpec, members: list[str], fitted_names: list[str], searched_names: set[str]) -> None:
    unfitted = [name for name in members if name not in fitted_names]
    if unfitted and STRATEGIES[spec.strategy].uses_training_predictions:
        message = f"{spec.strategy} needs models that this run fits, and {unfitted[0]!r} is not one."
        raise spec.make_error(message, "models")
    if spec.weights is None:
        return
    if searched_names.intersection(members):
        message = "weights cannot be given with auto or a tuned model, as their members are not known yet."
        raise spec.make_error(message, "weights")
    if len(spec.weights) != len(members) or not any(spec.weights):
        raise spec.make_error(f"give {len(members)} weights, not all zero, for: {', '.join(members)}.", "weights")


def _make_strategy(spec: StrategySpec, config: Config, task: Task) -> Strategy:
    name = spec.name or spec.strategy
    if "meta_model" not in STRATEGIES[spec.strategy].options:
        return Strategy(name, spec)
    meta = spec.meta_model or config.meta_model or _get_default_meta_model(spec, task.targets)
    return Strategy(name, spec.model_copy(update={"meta_model": meta}), _make_meta_candidate(meta, spec, config, task))


def _get_default_meta_model(spec: StrategySpec, targets: Targets) -> EstimatorSpec:
    if spec.passthrough or spec.stack_on == "labels":
        return EstimatorSpec.model_validate("logistic_regression" if targets.classes else "ridge")
    return EstimatorSpec.model_validate(get_default_pool(targets))


def _make_meta_candidate(meta: EstimatorSpec, spec: StrategySpec, config: Config, task: Task) -> Candidate | None:
    """Validate `meta`. Return None if it is a pool strategy rather than an estimator."""
    if meta.model is None:
        raise meta.make_error("the key 'model' is missing.")
    if meta.model in POOL_STRATEGIES:
        if task.targets.kind not in STRATEGIES[meta.model].tasks:
            raise meta.make_error(f"{meta.model} does not suit a {task.targets.kind} task.", "model")
        if meta.params or spec.passthrough or spec.stack_on == "labels":
            message = f"{meta.model} only weights predictions, so it takes no params, passthrough or stack_on."
            raise meta.make_error(message)
        return None
    if meta.model not in MODELS and "." not in meta.model:
        hint = suggest(meta.model, [*MODELS, *POOL_STRATEGIES])
        raise meta.make_error(f"unknown model {meta.model!r}. {hint}", "model")
    # The run's preprocessing is for features. Only `encode: none` also applies to a meta model.
    encode = "none" if spec.passthrough and config.preprocess.encode == "none" else "auto"
    preprocess = meta.preprocess or PreprocessSpec.model_validate(encode)
    if preprocess.encode == "frame":
        message = "a meta model learns from its members' predictions, so it cannot get a frame."
        raise meta.make_error(message, "preprocess")
    model_spec = ModelSpec.model_validate(dict(meta) | {"preprocess": preprocess}).copy_location(meta)
    return make_candidate(model_spec, config, task, receives_features=spec.passthrough)
