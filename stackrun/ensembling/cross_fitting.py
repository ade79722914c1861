"""Build results from stored predictions. Every fitted step is scored only on folds that it was not fitted on."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from stackrun.core.folds import Folds
from stackrun.core.footprint import UNKNOWN_FOOTPRINT, Footprint
from stackrun.core.predictions import Predictions, assemble, get_prediction_kind
from stackrun.core.task import Rows, Targets, Task
from stackrun.core.threads import map_in_threads
from stackrun.core.thresholds import to_class_factors
from stackrun.ensembling.baseline import fit_baseline
from stackrun.ensembling.decisions import fit_decision_rule
from stackrun.ensembling.strategies import Combiner, CombinerInput, Strategy
from stackrun.ensembling.strategies.log_pool import fit_pool
from stackrun.execution.jobs import Fit
from stackrun.execution.keys import compute_digest
from stackrun.execution.members import Member, average_over_seeds
from stackrun.learners.footprint import estimate_model_footprint
from stackrun.metrics.base import Metric
from stackrun.model.ensemble import Ensemble, Pool, Stack, calibrate, clip_below, decide

THRESHOLD_SUFFIX = "+threshold"
_MIN_THREADED_CELLS = 10_000  # rows x classes, below which threads cost more time than they save


@dataclass
class Result:
    name: str
    kind: Literal["model", "strategy", "baseline"]
    ensemble: Ensemble
    out_of_fold: Predictions | None  # by position in the folds; None if it was fitted on the test rows
    members: list[str] = field(default_factory=list)
    level: int = 0  # the length of its longest chain of combiners fitted on out-of-fold predictions
    seconds: float = 0.0  # excluding its members
    unranked_reason: str | None = None  # why it cannot be selected
    new_predictions: Predictions | None = None  # of `CrossFitter.new_rows`
    footprint: Footprint = field(default_factory=Footprint)  # excluding its sources
    is_slimmed: bool = False  # built after the best result was selected, so it was not a candidate for that

    @property
    def is_leaky(self) -> bool:
        return self.out_of_fold is None


@dataclass(frozen=True)
class ExternalModel:
    """A base model from another run or from a file, with its predictions of this run's rows."""

    ensemble: Ensemble
    out_of_fold: Predictions
    test: Predictions | None
    kind: Literal["model", "strategy"] = "model"
    level: int = 0
    seconds: float = 0.0
    footprint: Footprint = UNKNOWN_FOOTPRINT

    @property
    def name(self) -> str:
        return self.ensemble.name


def needs_cross_fold_ranking(metric: Metric, targets: Targets, folds: Folds) -> bool:
    """Return whether a ranking metric must pool the folds because most have one class. Forward folds never are."""
    return metric.pooling == "never" and not folds.is_forward and folds.has_single_class_folds(targets)


class FoldLearner:
    """Fits steps on out-of-fold predictions: one per split on its training folds, and a final one on all folds."""

    def __init__(self, targets: Targets, folds: Folds, metric: Metric, threshold: bool | float, cores: int) -> None:
        """`targets` are by position in `folds`."""
        self.targets, self.folds, self.metric, self.threshold = targets, folds, metric, threshold
        self.tunes_decisions = threshold is True and metric.needs_decision_rule
        self.cores = cores if len(targets) * max(len(targets.classes), 1) > _MIN_THREADED_CELLS else 1

    def map_splits(self, function: Callable[[int | None], Any]) -> list[Any]:
        """Call `function` with each split index, and then with None for the final fit."""
        return map_in_threads(function, [*range(len(self.folds.splits)), None], self.cores)

    def get_training_positions(self, split: int | None, last_fold_only: bool = False) -> np.ndarray:
        training_folds = list(range(len(self.folds.splits))) if split is None else self.folds.get_training_folds(split)
        return self.folds.find_positions(training_folds[-1:] if last_fold_only else training_folds)

    def cross_fit(
        self, fit: Callable[[int | None], Any], predict: Callable[[Any, np.ndarray], Predictions]
    ) -> tuple[Predictions, Any]:
        """Return the out-of-fold predictions of `predict(fit(split), positions)`, and the final step, `fit(None)`."""

        def process_split(split: int | None) -> Any:
            return fit(None) if split is None else predict(fit(split), self.folds.positions[split])

        *fold_predictions, final_step = self.map_splits(process_split)
        return assemble(fold_predictions, self.folds.positions), final_step

    def _append_step(
        self,
        result: Result,
        fit: Callable[[Predictions, Targets], Any],
        transform: Callable[[Predictions, Any], Predictions],
    ) -> Any:
        """Cross-fit one more step on `result.out_of_fold`, update that, and return the final step."""
        raw = result.out_of_fold
        assert raw is not None
        is_repeated = self.folds.repeats > 1 and self.targets.groups is None  # a row's repeats are not independent
        targets = replace(self.targets, groups=self.folds.rows) if is_repeated else self.targets

        def fit_split(split: int | None) -> Any:
            positions = self.get_training_positions(split)
            return fit(raw[positions], targets[positions].normalize_weights())

        result.out_of_fold, final_step = self.cross_fit(fit_split, lambda step, valid: transform(raw[valid], step))
        return final_step

    def calibrate(self, result: Result, keeps_labels: bool = False) -> None:
        def fit_calibrator(raw: Predictions, targets: Targets) -> Pool:
            return replace(fit_pool([raw], targets), keeps_labels=keeps_labels)

        result.ensemble.calibrator = self._append_step(result, fit_calibrator, calibrate)

    def tune_decision(self, result: Result) -> None:
        if self.tunes_decisions:
            result.ensemble.rule = self._append_step(result, partial(fit_decision_rule, metric=self.metric), decide)

    def finish(self, result: Result) -> None:
        """Apply the config's fixed threshold and the metric's floor to `result`."""
        if not isinstance(self.threshold, bool) and result.kind != "baseline":
            result.ensemble.rule = to_class_factors(self.threshold, self.targets.positive)
            result.out_of_fold = result.out_of_fold and decide(result.out_of_fold, result.ensemble.rule)
        if self.metric.floor is not None:
            result.ensemble.lowest = self.metric.floor
            result.out_of_fold = result.out_of_fold and clip_below(result.out_of_fold, self.metric.floor)


class CrossFitter(FoldLearner):
    """Builds the results of one set of folds. A result can use those that were added before it."""

    def __init__(
        self, task: Task, folds: Folds, new_rows: Rows | None, metric: Metric, threshold: bool | float, cores: int
    ) -> None:
        self.task, self.new_rows = task, new_rows
        self.ranks_across_folds = needs_cross_fold_ranking(metric, task.targets, folds)
        targets = task.targets[folds.rows] if self.ranks_across_folds else folds.select_targets(task.targets)
        super().__init__(targets, folds, metric, threshold, cores)
        self.members: dict[str, Member] = {}
        self.results: dict[str, Result] = {}
        self.fits: dict[str, Fit] = {}
        self.averages: dict[str, Ensemble] = {}  # of some of a member's fits; stored by key, like fits
        self._new_predictions: dict[str, Predictions] = {}  # by fit key or result name

    def add_baseline(self) -> None:
        targets = self.task.targets
        final_baseline, kind = fit_baseline(self.metric, targets), get_prediction_kind(targets.classes)
        fold_predictions = []
        for train, valid in self.folds.splits:
            # When rows are ranked across folds, per-fold constants would rank them in reverse.
            baseline = final_baseline if self.ranks_across_folds else fit_baseline(self.metric, targets[train])
            fold_predictions.append(baseline.predict({}, Rows.from_numbers(np.empty((len(valid), 0))), kind))
        self.add(
            Result(final_baseline.name, "baseline", final_baseline, assemble(fold_predictions, self.folds.positions))
        )

    def add_member(self, member: Member) -> None:
        candidate = member.candidate
        self.members[candidate.name] = member
        self.fits |= {fit.key: fit for fit in member.fits}
        self._new_predictions |= {fit.key: fit.predictions["new"] for fit in member.fits if "new" in fit.predictions}
        keys = [fit.key for fit in member.final_fits]
        ensemble = Ensemble(candidate.name, keys, fit_features=dict.fromkeys(keys, candidate.recipe.feature_ids))
        result = Result(candidate.name, "model", ensemble, member.assemble_out_of_fold(self.folds))
        result.seconds = sum(fit.seconds for fit in member.fits)
        if self.targets.classes and (candidate.spec.calibrate or candidate.needs_calibration):
            # The scores from a `predict_proba`, such as AdaBoost's, still give the library's own labels.
            keeps_labels = not candidate.spec.calibrate and hasattr(candidate.estimator, "predict_proba")
            self.calibrate(result, keeps_labels)
        self._add_model(result)

    def add_external_model(self, external: ExternalModel) -> None:
        if external.test is not None:
            self._new_predictions[external.name] = external.test
        result = Result(external.name, external.kind, external.ensemble, external.out_of_fold)
        self._add_model(replace(result, level=external.level, seconds=external.seconds, footprint=external.footprint))

    def _add_model(self, result: Result) -> None:
        self.add(result)
        if self.tunes_decisions:  # a separate result, so that no strategy wins only because its threshold is tuned
            name = result.name + THRESHOLD_SUFFIX
            tuned = replace(result, name=name, ensemble=Ensemble(name, [result.name]), footprint=Footprint())
            self.tune_decision(tuned)
            self.add(tuned)

    def add_strategy(
        self, strategy: Strategy, names: list[str], test: tuple[np.ndarray, Targets] | None = None
    ) -> None:
        """Combine the results `names`. `test` has the labeled test rows and their targets, for `meta_rows: test`."""
        start_time = time.perf_counter()
        result = Result(strategy.name, "strategy", Ensemble(strategy.name, names), None, names)
        result.level = max(self.results[name].level for name in names) + strategy.entry.is_cross_fitted
        if strategy.entry.uses_training_predictions:
            self._stack_naively(strategy, result, test)
        else:
            self._combine_out_of_fold(strategy, result)
        if self.targets.classes and not result.is_leaky:
            self._calibrate_and_decide(strategy, result)
        if isinstance(result.ensemble.combiner, Stack):
            result.footprint = estimate_model_footprint(result.ensemble.combiner.model)
        result.seconds = time.perf_counter() - start_time
        self.add(result)

    def _calibrate_and_decide(self, strategy: Strategy, result: Result) -> None:
        """Calibrate every output that is not a probability, then fit the decision rule that the metric needs."""
        entry = strategy.entry
        has_raw_scores = not result.ensemble.has_probability_output  # mean ranks, or vote shares
        is_vote = has_raw_scores and not entry.is_cross_fitted and not strategy.spec.calibrate
        if is_vote:
            self.calibrate(result, keeps_labels=True)
        elif strategy.spec.calibrate or has_raw_scores or (strategy.meta and strategy.meta.needs_calibration):
            self.calibrate(result)
        elif entry.uses_training_predictions and not strategy.meta:  # a pool of in-sample predictions is overconfident
            self.calibrate(result, keeps_labels=True)
        if entry.is_cross_fitted or (self.metric.costs is not None and not is_vote):
            self.tune_decision(result)

    def add(self, result: Result) -> None:
        self.finish(result)
        if self.new_rows is not None:  # predicted by the same object that is saved
            result.new_predictions = self._new_predictions[result.name] = self.predict_new(result.ensemble)
        self.results[result.name] = result

    def predict_new(self, ensemble: Ensemble) -> Predictions:
        assert self.new_rows is not None
        return ensemble.predict(self._new_predictions, self.new_rows, get_prediction_kind(self.targets.classes))

    def _select_passthrough(self, strategy: Strategy, rows: np.ndarray | slice) -> Rows | None:
        return self.task.rows[rows] if strategy.spec.passthrough else None

    def _combine_out_of_fold(self, strategy: Strategy, result: Result) -> None:
        members = [member for name in result.members if (member := self.results[name].out_of_fold) is not None]

        def fit(positions: np.ndarray) -> Combiner:
            predictions = [member[positions] for member in members]
            rows = self._select_passthrough(strategy, self.folds.rows[positions])
            return strategy.fit_combiner(
                CombinerInput(strategy, predictions, self.targets[positions], self.metric, rows)
            )

        def predict(combiner: Combiner, positions: np.ndarray) -> Predictions:
            rows = self._select_passthrough(strategy, self.folds.rows[positions])
            return combiner.combine([member[positions] for member in members], rows)

        if strategy.entry.is_cross_fitted:
            last_fold_only = strategy.entry.learns_from == "one_fold"
            result.out_of_fold, result.ensemble.combiner = self.cross_fit(
                lambda split: fit(self.get_training_positions(split, last_fold_only)), predict
            )
        else:
            result.ensemble.combiner = combiner = fit(np.arange(0))
            result.out_of_fold = combiner.combine(members)

    def _register_seed_average(self, fits: Sequence[Fit]) -> str:
        """Return one source key for a member's `fits`, because a combiner takes one source per member."""
        if len(fits) == 1:
            return fits[0].key
        return self.register_average(Ensemble("", [fit.key for fit in fits]))

    def register_average(self, average: Ensemble) -> str:
        """Return the key by which a result can use `average`, a mean of fits that is not a result itself."""
        key = compute_digest(average.name, *average.sources)
        self.averages[key] = replace(average, name=key)
        if self.new_rows is not None:
            self._new_predictions[key] = self.predict_new(average)
        return key

    def _stack_naively(self, strategy: Strategy, result: Result, test: tuple[np.ndarray, Targets] | None) -> None:
        members = [self.members[name] for name in result.members]
        full_fits = [member.full_fits for member in members]
        result.ensemble.sources = [self._register_seed_average(fits) for fits in full_fits]
        result.ensemble.fit_features = {
            fit.key: member.candidate.recipe.feature_ids for member in members for fit in member.full_fits
        }
        if test is not None:
            labeled_rows, targets = test
            rows = self.new_rows[labeled_rows] if self.new_rows and strategy.spec.passthrough else None
            predictions = [average_over_seeds(fits, "new")[labeled_rows] for fits in full_fits]
            inputs = CombinerInput(strategy, predictions, targets, self.metric, rows)
            result.ensemble.combiner = strategy.fit_combiner(inputs)
            result.unranked_reason = "leaky: its meta model was fitted on the test rows"
            return

        def fit(member_fits: Sequence[Sequence[Fit]], train: np.ndarray | slice) -> Combiner:
            predictions = [average_over_seeds(fits, "train") for fits in member_fits]
            rows = self._select_passthrough(strategy, train)
            inputs = CombinerInput(strategy, predictions, self.task.targets[train], self.metric, rows)
            return strategy.fit_combiner(inputs)

        def process_split(split: int | None) -> Any:
            if split is None:
                return fit(full_fits, slice(None))
            train, valid = self.folds.splits[split]
            member_fits = [member.fold_fits[split] for member in members]
            predictions = [average_over_seeds(fits, "valid") for fits in member_fits]
            return fit(member_fits, train).combine(predictions, self._select_passthrough(strategy, valid))

        *fold_predictions, result.ensemble.combiner = self.map_splits(process_split)
        result.out_of_fold = assemble(fold_predictions, self.folds.positions)
