"""Find the best model within a time or size budget: a result of the run, or a blend of its stored predictions."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from functools import cached_property
from math import inf

from stackrun.config.loading import load_config
from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.deployment.parity import MismatchError, ParityResult
from stackrun.deployment.shipping.onnx_file import OnnxFile
from stackrun.deployment.shipping.shipper import Nodes, Shipment, Shipper
from stackrun.ensembling.cross_fitting import Result
from stackrun.ensembling.slimming import Slimming, get_default_pool
from stackrun.errors import InputError, Notice, format_list
from stackrun.evaluation.summary import to_json_value
from stackrun.execution.cache import Cache
from stackrun.execution.jobs import load_model
from stackrun.execution.scheduler import Resources
from stackrun.learners.candidates import get_model_name
from stackrun.metrics.base import Metric
from stackrun.metrics.selection import choose_metric, list_suitable_metrics
from stackrun.model.ensemble import Ensemble
from stackrun.onnx import NotConvertibleError
from stackrun.search.plan import make_plan
from stackrun.user_code.loading import register_stored_scorer
from stackrun.workflow.training import train

_BLEND = "the blend"
_MAX_ESTIMATED_SHARE = 1.6  # of the budget; members share inputs and tables, so they cost less than their sum


@dataclass(frozen=True)
class Budget:
    milliseconds: float | None = None
    megabytes: float | None = None

    def __post_init__(self) -> None:
        for option, limit in (("--max-ms", self.milliseconds), ("--max-mb", self.megabytes)):
            if limit is not None and not 0 < limit < inf:
                raise InputError(f"{option} must be a number above zero.")

    def __bool__(self) -> bool:
        return bool(self.milliseconds or self.megabytes)


@dataclass(frozen=True)
class _Measurement:
    name: str  # of the result
    members: list[str]
    dependencies: set[str]  # every result and fit that it predicts from
    milliseconds: float | None  # None without a time budget
    megabytes: float
    share: float  # of the tighter budget


def _format_rounded_up(value: float) -> str:
    """Round up to two significant digits, so that the text works as a budget."""
    return f"{Context(2, ROUND_CEILING).create_decimal(repr(value)):f}"


class BudgetSearch:
    """Search among the members of the result `within`, or among all results if it is None."""

    def __init__(self, shipper: Shipper, budget: Budget, within: str | None = None) -> None:
        self.shipper, self.budget, self.within = shipper, budget, within
        self.excluded: dict[str, str] = {}  # the reason, for each result without an exact ONNX form
        self._measurements: list[_Measurement] = []
        self._refits: dict[str, Nodes] = {}

    def find_best(self) -> tuple[Shipment, ParityResult] | None:
        """Return the best shipment that passes the parity check, or None."""
        while shipment := self._find_best_unchecked():
            try:
                return shipment, self.shipper.check_file(shipment.file)
            except MismatchError as error:
                self.excluded[error.result] = str(error)
        return None

    def build_error(self) -> InputError:
        if (nearest := self._find_nearest()) is None:
            reasons = " ".join(f"{reason}." for reason in dict.fromkeys(self.excluded.values()))
            return InputError(f"{reasons} No model is left to ship. `stackrun serve` can serve any result.")
        name = f"a new blend of {format_list(nearest.members)}" if nearest.name == _BLEND else nearest.name
        duration = f"{_format_rounded_up(nearest.milliseconds)} ms for a row, and " if nearest.milliseconds else ""
        return InputError(
            f"Nothing fits this budget. The nearest, {name}, takes {duration}{_format_rounded_up(nearest.megabytes)} "
            "MB. Raise the budget, or add a smaller model to the run."
            + "".join(f" {notice}" for notice in self.shipper.notices if notice.kind == "no_refit")
        )

    def _find_nearest(self) -> _Measurement | None:
        usable = (measured for measured in self._measurements if not self.excluded.keys() & measured.dependencies)
        return min(usable, key=lambda measured: measured.share, default=None)

    def _find_best_unchecked(self) -> Shipment | None:
        first = self.within or self.shipper.report["best"]
        if self._is_usable(first) and self._measure_share(self.shipper.get_file(first)) <= 1:
            return self.shipper.get_stored_shipment(first)
        candidates = [
            shipment for shipment in (next(self._iter_results(), None), next(self._iter_blends(), None)) if shipment
        ]
        candidates = candidates or list(self._find_single_models())
        sign, metric = self._metric.sign, self._metric.name
        return max(
            candidates,
            key=lambda shipment: -inf if (score := shipment.cv[metric]) is None else sign * score,
            default=None,
        )

    def _is_usable(self, name: str) -> bool:
        if self.excluded.keys() & self.shipper.build_graph(name).nodes:
            return False
        try:
            self.shipper.get_file(name)
        except NotConvertibleError as error:
            self.excluded[error.result or name] = str(error)
            return False
        return True

    def _measure_share(self, file: OnnxFile) -> float:
        """Measure `file`, and return its share of the tighter budget."""
        shipper, graph = self.shipper, file.graph
        milliseconds, share = None, file.megabytes / (self.budget.megabytes or inf)
        if self.budget.milliseconds:
            milliseconds = file.measure_latency_ms(shipper.samples[0].inputs)
            share = max(share, milliseconds / self.budget.milliseconds)
        measurement = _Measurement(
            graph.name, shipper.list_members(graph), set(graph.nodes), milliseconds, file.megabytes, share
        )
        self._measurements.append(measurement)
        return share

    @cached_property
    def _shares(self) -> dict[str, float]:
        """The share of the budget that each convertible base model takes."""
        shipper = self.shipper
        if self.within:
            names = shipper.list_members(shipper.build_graph(self.within))
        else:
            names = [
                name for name, result in shipper.results.items() if result["kind"] == "model" and not result["leaky"]
            ]
            names = [name for name in names if shipper.list_members(shipper.build_graph(name)) == [name]]
        return {name: self._measure_share(shipper.get_file(name)) for name in names if self._is_usable(name)}

    def _iter_results(self) -> Iterator[Shipment]:
        """Yield the stored results that fit the budget, best first."""
        shipper = self.shipper
        for name, result in shipper.results.items():
            if result["ranked"] or name == shipper.report["recommended"]:
                shares = [self._shares.get(member, inf) for member in shipper.list_members(shipper.build_graph(name))]
                if (
                    (sum(shares) <= _MAX_ESTIMATED_SHARE or not result["ranked"])  # a slim blend may have fewer fits
                    and self._is_usable(name)
                    and self._measure_share(shipper.get_file(name)) <= 1
                ):
                    yield shipper.get_stored_shipment(name)

    def _iter_blends(self) -> Iterator[Shipment]:
        """Yield the blends that fit the budget, best first. One refit may replace a member's fold models."""
        if not (costs := self._estimate_costs()) or _BLEND in self.excluded:
            return
        slimming = self._create_slimming(costs)
        for step in (step for step in slimming.path if step.cost <= _MAX_ESTIMATED_SHARE):
            result = slimming.blend(step.cost, _BLEND)
            assert result is not None
            for refitted, nodes in self._iter_refit_options(result.ensemble):
                if shipment := self._build_blend(result, refitted, nodes):
                    yield shipment
                    break

    def _find_single_models(self) -> Iterator[Shipment]:
        """Yield the single models that fit, and measure each that could be the nearest to the budget.

        The blends are chosen by estimated costs, so they can miss the smallest file.
        """
        for name, cost in sorted(self._estimate_costs().items(), key=lambda item: item[1]):
            nearest = self._find_nearest()
            if self._shares[name] <= 1:
                yield self.shipper.get_stored_shipment(name)
            elif nearest and cost < nearest.share and self._count_fold_models(name) > 1 and _BLEND not in self.excluded:
                result = self._create_slimming({name: cost}).blend(cost, _BLEND)
                assert result is not None
                self._refit([name])
                if shipment := self._build_blend(result, (name,), self._refits[name]):
                    yield shipment

    def _estimate_costs(self) -> dict[str, float]:
        """Return a lower bound on each usable base model's share of the budget, were it fitted once."""
        shares = self._shares.items()
        return {name: share / self._count_fold_models(name) for name, share in shares if name not in self.excluded}

    def _create_slimming(self, costs: Mapping[str, float]) -> Slimming:
        stored, threshold = self.shipper.out_of_fold, self.shipper.report["config"]["threshold"]
        members, method = {name: stored[name] for name in costs}, get_default_pool(stored.targets)
        return Slimming(members, costs, stored.targets, stored.folds, self._metric, method, threshold=threshold)

    def _build_blend(self, result: Result, refitted: tuple[str, ...], nodes: Nodes) -> Shipment | None:
        """Return None if its file exceeds the budget. `nodes` replace those of the `refitted` members."""
        shipper, stored = self.shipper, self.shipper.out_of_fold
        file = OnnxFile(shipper.build_graph(_BLEND, {**nodes, _BLEND: result.ensemble}), shipper.schema)
        if self._measure_share(file) > 1:
            return None
        assert result.out_of_fold is not None
        cv = self._compute_scores(
            stored.targets[stored.folds.scored_positions], result.out_of_fold[stored.folds.scored_positions]
        )
        return Shipment(file, None, cv, self._compute_test_scores(file), refitted)

    def _iter_refit_options(self, blend: Ensemble) -> Iterator[tuple[tuple[str, ...], Nodes]]:
        """Yield ever more refitted members, most expensive first: the fold mean is usually better than a refit."""
        shares = {name: self._shares[name] for name in blend.required_sources}
        by_cost = sorted((name for name in shares if self._count_fold_models(name) > 1), key=lambda name: -shares[name])
        for count in range(len(by_cost) + 1):
            names = tuple(by_cost[:count])
            refitted = {name: shares[name] / self._count_fold_models(name) for name in names}
            if sum((shares | refitted).values()) <= _MAX_ESTIMATED_SHARE:
                self._refit(names)
                yield names, {key: node for name in names for key, node in self._refits[name].items()}

    def _count_fold_models(self, name: str) -> int:
        """Return the factor by which a refit would reduce the cost of `name`; 1 if it cannot be refitted."""
        folds = self.shipper.report["data"]["folds"]
        if not self.budget or self.shipper.results[name]["fits"] % folds or self.shipper.out_of_fold.folds.is_forward:
            return 1
        if isinstance(problem := self.shipper.dataset, InputError):
            notice = Notice("no_refit", f"{problem} So no model could be refitted to make it smaller.")
            self.shipper.notices += [notice] * all(other.kind != notice.kind for other in self.shipper.notices)
            return 1
        return folds

    def _refit(self, names: Sequence[str]) -> None:
        """Fit `names` on all rows. The fold fits, which set a booster's number of rounds, may come from the cache."""
        if not (names := [name for name in names if name not in self._refits]):
            return
        directory = self.shipper.run_directory
        config = load_config(directory / "config.yaml")
        models = [
            model.model_copy(update={"refit": True}) for model in config.base_models if get_model_name(model) in names
        ]
        plain_config = {"base_models": models, "strategies": [], "meta_model": None, "evaluation": "cross_fit"}
        with register_stored_scorer(directory, self.shipper.report), closing(Cache(directory.parent)) as cache:
            # The stored schema and split apply, because the file reads its inputs by that schema.
            assert not isinstance(self.shipper.dataset, InputError)
            plan = make_plan(config.model_copy(update=plain_config), self.shipper.dataset)
            outcome = train(plan, Resources(self.shipper.cores, None, cache), time.monotonic())
        for name in names:
            ensemble = outcome.results[name].ensemble
            fits = {key: load_model(outcome.cross_fitter.fits[key].model or b"") for key in ensemble.sources}
            self._refits[name] = {name: ensemble, **fits}

    @cached_property
    def _metric(self) -> Metric:
        with register_stored_scorer(self.shipper.run_directory, self.shipper.report):
            return choose_metric(
                load_config(self.shipper.run_directory / "config.yaml"), self.shipper.out_of_fold.targets
            )

    def _compute_scores(self, targets: Targets, predictions: Predictions) -> dict[str, float | None]:
        metrics = (self._metric, *list_suitable_metrics(self.shipper.out_of_fold.targets))
        return to_json_value({metric.name: metric(targets, predictions) for metric in metrics})

    def _compute_test_scores(self, file: OnnxFile) -> dict[str, float | None] | None:
        data = self.shipper.dataset
        if isinstance(data, InputError) or not (data.test_rows and data.test_targets) or data.labeled_test_rows is None:
            return None
        return self._compute_scores(
            data.test_targets, file.graph.predict(data.test_rows[data.labeled_test_rows], self.shipper.cores)
        )
