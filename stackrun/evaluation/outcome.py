"""The output of training, which is the input of evaluation."""

from dataclasses import dataclass, field

from stackrun.core.predictions import get_prediction_kind
from stackrun.ensembling.cross_fitting import CrossFitter, Result
from stackrun.ensembling.strategies import Strategy
from stackrun.errors import Notice
from stackrun.execution.jobs import load_model
from stackrun.execution.scheduler import Scheduler
from stackrun.inference.graph import PredictionGraph
from stackrun.search.plan import Plan


@dataclass
class Outcome:
    plan: Plan
    cross_fitter: CrossFitter
    scheduler: Scheduler  # has the fit counts, and the failed and skipped models
    strategies: list[Strategy] = field(default_factory=list)  # with their member names resolved
    outer: list[CrossFitter] = field(default_factory=list)  # one per outer fold, under nested evaluation
    warnings: list[Notice] = field(default_factory=list)

    @property
    def results(self) -> dict[str, Result]:
        return self.cross_fitter.results

    def load_graph(self, name: str) -> PredictionGraph:
        """Load the models that the result `name` depends on, in their saved form."""
        ensembles = {key: result.ensemble for key, result in self.results.items()} | self.cross_fitter.averages
        fits = self.cross_fitter.fits
        return PredictionGraph(
            name,
            get_prediction_kind(self.plan.targets.classes),
            lambda key: ensembles[key] if key in ensembles else load_model(fits[key].model or b""),
        )
