"""Build a validated plan from a config and its data. Every error that can be detected without a fit is raised here."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stackrun.config.specs import AUTO, Config, ModelSpec, Spec
from stackrun.core.folds import Folds, make_folds
from stackrun.core.task import Dataset, Targets
from stackrun.ensembling.baseline import get_baseline_name
from stackrun.ensembling.cross_fitting import THRESHOLD_SUFFIX, needs_cross_fold_ranking
from stackrun.ensembling.strategies import Strategy
from stackrun.errors import InputError, Notice, format_count
from stackrun.execution.members import Scope, plan_jobs
from stackrun.learners.candidates import Candidate, get_model_name, make_candidate
from stackrun.learners.seeds import add_seed_copies, format_seed_name
from stackrun.metrics.base import Metric
from stackrun.metrics.cost import check_costs
from stackrun.metrics.selection import choose_metric
from stackrun.search.portfolio import PortfolioEntry, select_portfolio
from stackrun.search.splitters import make_splitter_folds
from stackrun.search.strategy_planning import list_strategy_specs, plan_strategies
from stackrun.search.tuning import check_search_space, list_trial_names

_CELLS_PER_SECOND = 3000  # of the time limit, up to which `auto` can afford ten folds


@dataclass
class Plan:
    config: Config
    dataset: Dataset
    folds: Folds
    metric: Metric
    candidates: list[Candidate] = field(default_factory=list)  # including all that `auto` may try
    options: dict[str, PortfolioEntry] = field(default_factory=dict)  # the portfolio of `auto`, by candidate name
    external_models: list[ModelSpec] = field(default_factory=list)
    strategies: list[Strategy] = field(default_factory=list)

    @property
    def targets(self) -> Targets:
        return self.dataset.task.targets

    @property
    def scope(self) -> Scope:
        return Scope(np.arange(len(self.targets)), self.folds, self.dataset.test_rows is not None)

    def make_outer_scopes(self) -> list[Scope]:
        """Return one scope for each fold's training rows under nested evaluation, and otherwise none."""
        if self.config.evaluation != "nested":
            return []
        scopes = []
        for index, (train, valid) in enumerate(self.folds.splits):
            try:
                folds = _make_folds(self.config, self.dataset, train)
            except InputError:
                raise self._make_nesting_error(index, train) from None
            scopes.append(Scope(train, folds, True, valid, f"outer fold {index + 1}, "))
        return scopes

    def _make_nesting_error(self, index: int, train: np.ndarray) -> InputError:
        targets, remedy = self.targets[train], "Use fewer folds"
        if self.dataset.fold_labels is not None:
            cause, remedy = "all in one fold", "Give at least 3 folds"
        elif targets.times is not None:
            cause = f"from only {format_count(len(np.unique(targets.times)), 'distinct time')}"
            cause += "" if targets.groups is None else f" and {format_count(targets.count_units(), 'group')}"
        else:
            cause = f"only {format_count(targets.count_units(), 'row' if targets.groups is None else 'group')}"
        return self.config.make_error(
            f"nested splits each fold's training rows into folds again, but those of fold {index + 1} are {cause}. "
            f"{remedy}, or remove evaluation: nested.",
            "evaluation",
        )

    def is_stacked_naively(self, candidate: Candidate) -> bool:
        stacks = [strategy.spec.models for strategy in self.strategies if strategy.entry.uses_training_predictions]
        return any(not models or {candidate.family, candidate.name} & set(models) for models in stacks)

    def count_fits(self) -> int:
        """Return an upper bound on the number of base fits."""
        scopes = [self.scope, *self.make_outer_scopes()]
        return sum(
            len(plan_jobs(candidate, scope, self.is_stacked_naively(candidate)))
            * (candidate.spec.trials if candidate.spec.tune else 1)
            * candidate.spec.seeds
            for candidate in self.candidates
            for scope in scopes
        )


def make_plan(config: Config, dataset: Dataset) -> Plan:
    targets = dataset.task.targets
    if config.has_auto_search and "folds" not in config.model_fields_set and _can_afford_ten_folds(config, dataset):
        config = config.model_copy(update={"folds": config.folds.model_copy(update={"count": 10})})
    plan = Plan(config, dataset, _make_folds(config, dataset), choose_metric(config, targets))
    _check_folds_for_metric(plan)
    plan.make_outer_scopes()  # raises if nested folds cannot be made
    if not isinstance(config.threshold, bool) and targets.kind != "binary":
        message = f"a threshold decides between two classes, and this is a {targets.kind} task."
        raise config.make_error(message, "threshold")
    dataset.notices.extend(check_costs(config, plan.metric, targets.classes))
    for spec in config.base_models:
        _add_model(plan, spec)
    strategy_specs = list_strategy_specs(config, targets, plan.metric)
    model_specs = [*config.base_models, *(entry.spec for entry in plan.options.values())]
    named_specs: list[tuple[str, Spec]] = [(get_model_name(spec), spec) for spec in model_specs]
    named_specs += [(spec.name or spec.strategy, spec) for spec in strategy_specs]
    _check_unique_names(named_specs, _list_generated_names(plan))
    plan.strategies = plan_strategies(strategy_specs, config, dataset, plan.candidates, plan.external_models)
    return plan


def _make_folds(config: Config, dataset: Dataset, outer_rows: np.ndarray | None = None) -> Folds:
    """Split all training rows, or make a single repeat within `outer_rows`."""
    is_inner = outer_rows is not None
    rows = slice(None) if outer_rows is None else outer_rows
    spec, targets = config.folds, dataset.task.targets[rows]
    if spec.splitter:
        return make_splitter_folds(spec, targets, config.seed, dataset.source_row_indices[rows], is_inner)
    spec = spec.model_copy(update={"repeats": 1}) if is_inner else spec
    return make_folds(spec, targets, config.seed, None if dataset.fold_labels is None else dataset.fold_labels[rows])


def _add_model(plan: Plan, spec: ModelSpec) -> None:
    config, task = plan.config, plan.dataset.task
    if sum(bool(source) for source in (spec.model, spec.run, spec.oof)) != 1:
        raise spec.make_error("give exactly one of `model`, `run` and `oof`.")
    if spec.model == AUTO:
        for key in sorted(spec.model_fields_set - {"model", "preprocess"}):
            raise spec.make_error("auto chooses this itself. The only key that you can give it is `preprocess`.", key)
        plan.options = select_portfolio(spec, config, task, plan.metric)
        plan.candidates += [make_candidate(entry.spec, config, task, AUTO) for entry in plan.options.values()]
    elif spec.model:
        if spec.model_fields_set & {"result", "test"}:
            raise spec.make_error("`result` goes with `run`, and `test` with `oof`.")
        plan.candidates.append(add_seed_copies(make_candidate(spec, config, task), config, task))
        check_search_space(spec, config, task)
    else:
        _check_external_model(spec, config)
        plan.external_models.append(spec)


def _check_folds_for_metric(plan: Plan) -> None:
    metric, folds, targets = plan.metric, plan.folds, plan.targets
    if needs_cross_fold_ranking(metric, targets, folds):
        text = (
            f"Most folds hold only one class, so {metric.name} has to compare rows of different folds. "
            "The score will be too low. Use fewer, larger folds, or metric: log_loss."
        )
        plan.dataset.notices.append(Notice("ranked_across_folds", text))
    is_scored_by_period = folds.is_forward and targets.classes and metric.pooling != "always"
    if is_scored_by_period and not any(np.ptp(targets.values[valid]) for _, valid in folds.splits[1:]):
        raise plan.config.make_error(
            f"{metric.name} compares the classes within each period of dataset.time, and no scored period holds "
            "two classes. Use fewer folds, or metric: log_loss.",
            "metric",
        )


def _can_afford_ten_folds(config: Config, dataset: Dataset) -> bool:
    """Ten folds give each fit more rows and each average more fits, but take twice as long as five."""
    targets, time_limit = dataset.task.targets, config.time_limit or 0
    cell_count = len(targets) * (len(dataset.task.features) + 5 * len(targets.classes) + 10)
    is_random = not targets.is_constrained or targets.inferred_groups == "duplicates"
    is_eligible = is_random and targets.count_units() >= 200
    return is_eligible and cell_count < time_limit * _CELLS_PER_SECOND and time_limit >= 60


def _check_external_model(spec: ModelSpec, config: Config) -> None:
    allowed_keys = {"name", "run", "result"} if spec.run else {"name", "oof", "test"}
    for key in sorted(spec.model_fields_set - allowed_keys):
        raise spec.make_error("this does not apply to predictions that were made elsewhere.", key)
    if config.evaluation == "nested":
        message = "evaluation: nested must fit each model again, so it cannot use predictions made elsewhere."
        raise spec.make_error(message)


def _list_generated_names(plan: Plan) -> dict[str, str]:
    """Return the result names that the run generates, each with a description for error messages."""
    names = {trial: f"a trial of {model.name}" for model in plan.candidates for trial in list_trial_names(model)}
    if plan.config.threshold is True and plan.metric.needs_decision_rule:
        models = [*names, *(model.name for model in plan.candidates), *map(get_model_name, plan.external_models)]
        names |= {name + THRESHOLD_SUFFIX: f"{name} with a tuned threshold" for name in models}
    for model in plan.candidates:
        for name in (model.name, *list_trial_names(model)):
            names |= {format_seed_name(name, seed): f"a seed of {name}" for seed in range(2, model.spec.seeds + 1)}
    return names | {get_baseline_name(plan.metric, plan.targets): "the baseline"}


def _check_unique_names(named_specs: Sequence[tuple[str, Spec]], used_names: dict[str, str]) -> None:
    for name, spec in named_specs:
        if name in used_names:
            raise spec.make_error(f"the name {name!r} is taken by {used_names[name]}. Give this entry its own `name`.")
        used_names[name] = "an earlier entry"
