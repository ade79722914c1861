"""The adapter for stackrun's neural network."""

import sys
from collections.abc import Sequence
from typing import Any

from stackrun.features.recipe import Recipe
from stackrun.features.target_scale import TargetRule
from stackrun.learners.adapter import Adapter, Params, Sample, get_class_key
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.learners.net.estimators import NetClassifier, NetRegressor
from stackrun.learners.net.reduction import reduce_net
from stackrun.model.fit import Model
from stackrun.model.form import Form


class NetAdapter(Adapter):
    library = "stackrun"
    supports_early_stopping = True
    computes_in_float32 = True

    def supports_class(self, estimator_class: type) -> bool:
        return issubclass(estimator_class, NetClassifier | NetRegressor)

    def get_target_rule(self, estimator: Any) -> TargetRule:
        return "standard"

    def limit_rounds(self, estimator: Any, round_count: int | None, stopping_rounds: int) -> None:
        estimator.set_params(last_epoch=round_count)  # None runs the whole schedule

    def fit_with_early_stopping(
        self, estimator: Any, train: Sample, options: Params, halves: Sequence[Sample], monitor: EarlyStoppingMonitor
    ) -> None:
        def report_losses(epoch: int) -> list[int]:
            losses = [estimator.compute_loss(half.matrix, half.target, half.weights) for half in halves]
            monitor.should_stop(epoch, losses)
            return monitor.best_rounds

        # The learning rate decays to zero at the last epoch, so the network always trains to the end.
        monitor.stopping_rounds = sys.maxsize
        estimator.fit(train.matrix, train.target, select_checkpoints=report_losses, **train.weight_options)

    def get_predict_options(self, round_count: int | None = None) -> Params:
        return {} if round_count is None else {"epoch": round_count}

    def estimate_width_factor(self, recipe: Recipe, row_count: int, class_count: int) -> float:
        return 0.6 + recipe.estimate_width(row_count, class_count) / 150  # the hidden layers dominate the time

    def reduce(self, model: Model) -> Form | str:
        return reduce_net(model) if get_class_key(model.estimator) == "stackrun.Net" else super().reduce(model)

    def count_columns(self, estimator: Any) -> int:
        _, _, embedding_weights, first_weights, *_ = estimator.get_layers()
        return len(first_weights) - embedding_weights.shape[0] * embedding_weights.shape[1]
