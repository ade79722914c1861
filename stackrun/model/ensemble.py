"""One result: how it combines fits and other results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from stackrun.core.predictions import Kind, Predictions, average, softmax
from stackrun.core.task import FeatureId, Rows
from stackrun.model.fit import Model


@dataclass
class Pool:
    """A weighted sum of the members' predictions, on one of four scales."""

    scale: Literal["mean", "vote", "log", "rank"]
    weights: np.ndarray
    bias: np.ndarray | float = 0.0
    floors: np.ndarray | None = None  # log: added to each member's probabilities, so that none is zero
    ranks: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # rank: (scores, their ranks)
    cut: float | None = None  # rank: the mean rank above which the second class is chosen; None if it is calibrated
    keeps_labels: bool = False  # as a calibrator, it changes the probabilities and not the predicted labels

    @property
    def used(self) -> np.ndarray:
        return self.weights != 0

    def combine(self, members: Sequence[Predictions | None], rows: Rows | None = None) -> Predictions:
        total: Any = self.bias
        kind = next(member.kind for member in members if member is not None)
        for index, member in enumerate(members):
            if member is not None and (self.weights[index] or not self.weights.any()):
                total = total + self.weights[index] * self._transform_member(index, member)
        if self.scale == "log":
            return Predictions(softmax(total), "probabilities")
        if self.scale == "rank":
            labels = None if self.cut is None else (total > self.cut).astype(int)
            return Predictions(np.column_stack([1 - total, total]), "probabilities", labels)
        # Votes are divided last, so that a tie is exact.
        return Predictions(total / self.weights.sum() if self.scale == "vote" else total, kind)

    def _transform_member(self, index: int, member: Predictions) -> np.ndarray:
        if self.scale == "log":
            assert self.floors is not None
            return np.log(member.values + self.floors[index])
        if self.scale == "rank":
            return np.interp(member.values[:, 1], *self.ranks[index])
        return member.one_hot if self.scale == "vote" else member.values


@dataclass
class Stack:
    """A meta model over the members' predictions."""

    model: Model
    on_labels: bool
    passthrough: bool
    weights: np.ndarray | None  # each member's coefficient or importance, where the estimator has one
    used: np.ndarray
    center: float = 0.0  # with `scale`, standardizes predictions of extreme magnitude
    scale: float = 1.0
    feature_ids: tuple[FeatureId, ...] | None = None  # that `passthrough` appends; None means all

    def combine(self, members: Sequence[Predictions | None], rows: Rows | None = None) -> Predictions:
        columns = self.stack_predictions(members, self.on_labels, self.center, self.scale)
        return self.model.predict(self.build_inputs(columns, rows if self.passthrough else None, self.feature_ids))

    @staticmethod
    def stack_predictions(
        members: Sequence[Predictions | None], on_labels: bool, center: float, scale: float
    ) -> np.ndarray:
        placeholder = next(member for member in members if member is not None)
        # An unused member has only zero coefficients, so any values can replace it.
        filled = [placeholder if member is None else member for member in members]
        columns = [member.votes if on_labels else (member.values - center) / scale for member in filled]
        return np.hstack([block[:, 1:] if block.shape[1] == 2 else block for block in columns])

    @staticmethod
    def build_inputs(columns: np.ndarray, rows: Rows | None, feature_ids: Sequence[FeatureId] | None) -> Rows:
        if rows is None:
            return Rows(columns, np.empty((len(columns), 0), object), {})
        rows = rows.select(feature_ids)
        return Rows(np.hstack([columns, rows.values]), rows.texts, {})


@dataclass
class Ensemble:
    """How one result predicts, from fits and from other results."""

    name: str
    sources: list[str] = field(default_factory=list)  # keys of stored Models, or names of results
    combiner: Pool | Stack | None = None  # None averages the sources
    calibrator: Pool | None = None
    class_factors: np.ndarray | None = None  # a tuned decision: the class with the greatest scaled probability
    constant: np.ndarray | None = None  # the baseline's constant prediction
    external_source: str | None = None  # a result of an included run, or "" for a file of predictions
    lowest: float | None = None  # smaller predictions are clipped to this
    # Replaces class_factors. Shape (true, predicted); the label is the argmin of probabilities @ decision_costs.
    decision_costs: np.ndarray | None = None
    # The features that each source Model gets, by key. They are not in the Model, so that a cached one stays valid
    # when columns are renamed or reordered. In runs of formats 1 and 2 it is None, and a Model gets all features.
    fit_features: dict[str, tuple[FeatureId, ...]] | None = None

    @property
    def rule(self) -> np.ndarray | None:
        """The decision rule: `class_factors` or `decision_costs`."""
        return self.class_factors if self.decision_costs is None else self.decision_costs

    @rule.setter
    def rule(self, rule: np.ndarray) -> None:
        self.class_factors, self.decision_costs = (rule, None) if rule.ndim == 1 else (None, rule)

    @property
    def has_probability_output(self) -> bool:
        """False if the output is vote shares or ranks."""
        return bool(self.calibrator) or not isinstance(self.combiner, Pool) or self.combiner.scale in ("mean", "log")

    @property
    def required_sources(self) -> list[str]:
        if self.combiner is None:
            return self.sources
        return [name for name, used in zip(self.sources, self.combiner.used, strict=True) if used] or self.sources[:1]

    def predict(self, source_predictions: Mapping[str, Predictions], rows: Rows, kind: Kind) -> Predictions:
        """`source_predictions` has each required source, or an external model's predictions under its `name`."""
        if self.constant is not None:
            return decide(Predictions(np.tile(self.constant, (len(rows), 1)), kind), self.rule)
        if self.combiner:
            required = set(self.required_sources)
            raw = self.combiner.combine(
                [source_predictions[name] if name in required else None for name in self.sources], rows
            )
        else:
            raw = average([source_predictions[source] for source in self.sources or [self.name]])
        return decide(calibrate(clip_below(raw, self.lowest), self.calibrator), self.rule)


def clip_below(raw: Predictions, lowest: float | None) -> Predictions:
    return raw if lowest is None else Predictions(raw.values.clip(lowest), raw.kind)


def calibrate(raw: Predictions, calibrator: Pool | None) -> Predictions:
    if calibrator is None:
        return raw
    labels = raw.labels if calibrator.keeps_labels else raw.explicit_labels
    return Predictions(calibrator.combine([raw]).values, raw.kind, labels, raw.vote_shares)


def decide(raw: Predictions, rule: np.ndarray | None) -> Predictions:
    """Apply `rule`, which is class factors or a cost table. A tie goes to the first class."""
    if rule is None:
        return raw
    if rule.ndim == 1:
        return Predictions(raw.values, raw.kind, (raw.values * rule).argmax(axis=1))
    perturbed_costs = rule + 1e-12 * np.abs(rule).max() * np.arange(
        len(rule)
    )  # a product's rounding depends on the batch
    return Predictions(raw.values, raw.kind, (raw.values @ perturbed_costs).argmin(axis=1))
