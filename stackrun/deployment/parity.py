"""Check that an ONNX graph reproduces the run's Python predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stackrun.core.predictions import Predictions, encode_one_hot
from stackrun.core.scales import compute_scale
from stackrun.deployment.parity_samples import ParitySample
from stackrun.errors import StackrunError
from stackrun.inference.graph import PredictionGraph
from stackrun.model.ensemble import Ensemble, Stack
from stackrun.model.fit import Model

TOLERANCE = 1e-4  # absolute for a probability; relative to the target's standard deviation for a number


class MismatchError(StackrunError):
    def __init__(self, graph: PredictionGraph, problem: str) -> None:
        super().__init__(f"The ONNX output of {graph.name} {problem}")
        self.result = graph.name


@dataclass
class ParityResult:
    row_counts: dict[str, int] = field(default_factory=dict)  # by sample description
    largest_difference: float = 0.0
    allows_nan: bool = True


def check_parity(
    runtimes: Sequence[Callable[[ParitySample], Predictions]],
    graph: PredictionGraph,
    samples: Sequence[ParitySample],
    target: np.ndarray,
    cores: int,
) -> ParityResult:
    """Raise a MismatchError unless each of the ONNX `runtimes` reproduces the predictions of `graph`."""
    summary = ParityResult()
    for sample in samples:
        try:
            with np.errstate(all="ignore"):
                expected = graph.predict(sample.rows, cores)
        except ValueError:  # a model with `preprocess: none` rejects missing values
            summary.allows_nan = False
            continue
        for predict in runtimes:
            try:
                actual = predict(sample)
            except Exception as error:  # onnxruntime's exception types have no other common base class
                reason = " ".join(str(error).split())
                raise MismatchError(graph, f"cannot be computed for the {sample.description}: {reason}") from None
            differences = _compute_differences(graph, sample, actual, expected, target)
            if mismatch_count := np.count_nonzero(~(differences <= TOLERANCE)):
                raise MismatchError(
                    graph,
                    f"differs from the Python prediction on {mismatch_count:,} of {len(differences):,} "
                    f"{sample.description} (maximum difference {differences.max():.2g}, tolerance {TOLERANCE:g})",
                )
            summary.largest_difference = max(summary.largest_difference, float(differences.max()))
        summary.row_counts[sample.description] = len(sample.rows)
    if not summary.row_counts:
        raise MismatchError(graph, "could not be checked, because a model rejects the sample's missing values")
    return summary


def _compute_differences(
    graph: PredictionGraph, sample: ParitySample, actual: Predictions, expected: Predictions, target: np.ndarray
) -> np.ndarray:
    """Return each row's largest difference, on the scale of TOLERANCE. A different label counts as 1."""
    differences = np.abs(actual.values - expected.values).max(axis=1)
    if expected.kind == "numbers":
        overflows = np.isinf(expected.values[:, 0])  # as exp() does in float32 on an extreme row; nothing to compare
        return np.where(overflows, 0, differences) / _compute_scales(expected.values[:, 0], target)
    is_same = (actual.labels == expected.labels) | _is_tie(graph, sample, expected, actual.labels)
    return np.maximum(differences, ~is_same)


def _compute_scales(numbers: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the target's standard deviation, or a share of the prediction's distance from the median if larger.

    The share is 1 beyond 100 standard deviations, where exp() in float32 is off by more than TOLERANCE / 10.
    """
    scale = compute_scale(target)
    spread, distances = (target / scale).std() * scale or scale, np.abs(numbers - np.median(target))
    return np.where(distances > 100 * spread, distances, np.maximum(spread, distances / 10))


def _is_tie(graph: PredictionGraph, sample: ParitySample, expected: Predictions, labels: np.ndarray) -> np.ndarray:
    """Return whether a change within TOLERANCE would give `labels`. Rounding error then decides, and both are valid."""
    final = graph.nodes[graph.name]
    assert isinstance(final, Ensemble)
    rule = replace(final, sources=[], combiner=None, calibrator=None, constant=None)

    def decide_labels(values: np.ndarray) -> np.ndarray:
        return rule.predict({rule.name: Predictions(values, expected.kind)}, sample.rows, expected.kind).labels

    perturbed = expected.values + TOLERANCE * (2 * encode_one_hot(labels, expected.values.shape[1]) - 1)
    # A model that predicts its labels separately from its probabilities has no such ties.
    return (decide_labels(perturbed) == labels) & (decide_labels(expected.values) == expected.labels)


def iter_models_by_result(graph: PredictionGraph) -> Iterator[tuple[str, Model]]:
    for name, node in graph.nodes.items():
        if isinstance(node, Ensemble):
            meta_models = [node.combiner.model] if isinstance(node.combiner, Stack) else []
            sources = (*meta_models, *map(graph.nodes.get, node.required_sources))
            yield from ((name, source) for source in sources if isinstance(source, Model))
