"""Reduce the models of an earlier run, unless that changes the predictions of a result."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from stackrun import runs
from stackrun.core.predictions import Predictions, get_prediction_kind
from stackrun.core.run_pickles import PythonVersionError
from stackrun.core.task import Rows
from stackrun.deployment.parity_samples import ParitySample, generate_synthetic_inputs
from stackrun.errors import Notice, format_list
from stackrun.features.embeddings.columns import Embeddings
from stackrun.inference.loading import get_node_path, load_node
from stackrun.inference.profile import PROFILE_FILE, Profile
from stackrun.learners.reduction import reduce_model
from stackrun.model.ensemble import Ensemble, Stack
from stackrun.model.fit import Model
from stackrun.model.neighbors import NearestNeighbors
from stackrun.schema.definition import Schema
from stackrun.user_code.pickling import pickle_by_value

_TOLERANCE = 1e-5  # relative to the largest prediction; some libraries compute in float32
_NOT_REDUCED = "Because of {}, these results still need the run's versions"
_AVERAGES_TIES = "Nearest neighbors now average over tied training rows, which can change a rare prediction of"


def convert_models(source: Path, report: runs.Report, destination: Path) -> list[Notice]:
    """Replace the pickles in `destination`, a copy of the run `source`. Each warning names the results it concerns."""
    converter = _Converter(source, report, destination)
    conversions = {result["name"]: converter.convert(result["name"]) for result in report["results"]}
    function_texts = [_NOT_REDUCED.format(f"the function {path}") for path in report["config"].get("features", [])]
    kept = {
        need for name, conversion in conversions.items() if conversion.differs for need in (name, *conversion.needs)
    }
    for path in (get_node_path(report, name) for name in kept):
        (destination / path).write_bytes((source / path).read_bytes())
    names_by_text: dict[str, list[str]] = {}
    for name, conversion in conversions.items():
        needs = [converter.conversions[other] for other in (name, *conversion.needs) if other not in kept]
        texts = function_texts + [text for node in needs for text in node.warnings]
        if kept & {name, *conversion.needs}:
            texts.append(_NOT_REDUCED.format("rounding differences that would change a result"))
        for text in dict.fromkeys(texts):
            names_by_text.setdefault(text, []).append(name)
    return [Notice("migration", f"{text}: {format_list(names)}.") for text, names in names_by_text.items()]


@dataclass(frozen=True)
class _Conversion:
    warnings: list[str]
    needs: list[str]  # its sources, at any depth
    predictions: list[Predictions]  # of synthetic rows, before and after the reduction; empty if it cannot predict them

    @property
    def differs(self) -> bool:
        if not self.predictions:
            return False
        before, after = (predictions.values for predictions in self.predictions)
        return bool(np.abs(after - before).max() > _TOLERANCE * np.abs(before).max())


class _Converter:
    """Writes each node once, and holds only its predictions."""

    def __init__(self, source: Path, report: runs.Report, destination: Path) -> None:
        self._source, self._report, self._destination = source, report, destination
        self._schema = Schema.from_run(source, report)
        self.conversions: dict[str, _Conversion] = {}

    @cached_property
    def _rows(self) -> Rows:
        profile = Profile.load(self._source) if (self._source / PROFILE_FILE).exists() else None
        rows = ParitySample.from_inputs("", generate_synthetic_inputs(self._schema, profile), self._schema).rows
        model_paths = {name: self._source / path for name, path in self._report["embeddings"].items()}
        return Embeddings(model_paths, self._schema.features).append_columns(rows, 1)

    def convert(self, name: str) -> _Conversion:
        if name not in self.conversions:
            try:
                node = load_node(self._source, self._report, name)
            except PythonVersionError:  # the file stays a copy
                text = _NOT_REDUCED.format(f"code that needs Python {self._report['versions']['python']}")
                return self.conversions.setdefault(name, _Conversion([text], [], []))
            sources = {source: self.convert(source) for source in getattr(node, "required_sources", ())}
            with warnings.catch_warnings(action="ignore"):
                reduced, texts = _reduce_node(node)
                (self._destination / get_node_path(self._report, name)).write_bytes(pickle_by_value(reduced))
                predictions = self._predict([node, reduced], sources)
            needs = [need for source, conversion in sources.items() for need in (source, *conversion.needs)]
            self.conversions[name] = _Conversion(texts, list(dict.fromkeys(needs)), predictions)
        return self.conversions[name]

    def _predict(self, versions: list[Ensemble | Model], sources: dict[str, _Conversion]) -> list[Predictions]:
        rows, kind, predictions = self._rows, get_prediction_kind(self._schema.classes), []
        if not all(source.predictions for source in sources.values()):
            return []
        width = len(self._schema.classes) or 1
        external = Predictions(np.full((len(rows), width), 1 / width), kind)
        for index, node in enumerate(versions):
            inputs = {name: source.predictions[index] for name, source in sources.items()}
            try:
                if isinstance(node, Model):  # in an earlier format, it reads all the features
                    predictions.append(node.predict(rows))
                else:
                    predictions.append(node.predict({node.name: external} | inputs, rows, kind))
            except Exception:  # the user's code may reject synthetic rows in any way
                return []
        return predictions


def _reduce_node(node: Ensemble | Model) -> tuple[Ensemble | Model, list[str]]:
    """Return the reduced copy of `node`, and the warnings about it."""
    if isinstance(node, Model):
        return (model := reduce_model(node)), _list_warnings(model)
    if not isinstance(node.combiner, Stack):
        return node, []
    model = reduce_model(node.combiner.model)
    return replace(node, combiner=replace(node.combiner, model=model)), _list_warnings(model)


def _list_warnings(model: Model) -> list[str]:
    texts = [_NOT_REDUCED.format(model.reduction_obstacle)] if model.reduction_obstacle else []
    return texts + [_AVERAGES_TIES] * isinstance(model.estimator, NearestNeighbors)
