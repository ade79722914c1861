"""Find which columns a result's predictions depend on, and in which direction.

An additive surrogate model is fitted to a sample of the predictions: a curve for each number, and a step for each level
or word. That costs far less than Shapley values, so every run records it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from scipy import sparse

from stackrun.core.predictions import softmax
from stackrun.core.scales import compute_scale
from stackrun.core.task import Feature, Rows, Task
from stackrun.evaluation.summary import to_json_value
from stackrun.inference.profile import compute_sample_size
from stackrun.report.formatting import SECONDS_PER_DAY
from stackrun.runs.records import ColumnEffects, Driver, Drivers
from stackrun.schema.definition import Column, Schema

_MAX_ROWS = 4000
_MAX_TERMS = 25
_MAX_LEVELS = 100
_MAX_CLASSES = 30
_MAX_DETAILED_COLUMNS = 8
_MAX_REPORTED_STEPS = 8
_MIN_SUPPORT = 5  # rows with a level, a word or a missing value
_KNOTS = np.array([0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98])
_DATE_KNOTS = np.linspace(0.01, 0.99, 15)
_MIN_GAIN = 0.001  # as a share of the predictions' variance
_RIDGE_PENALTY = 1.0
_MIN_SEASONAL_DAYS = 540
_SMOOTHING = 0.05  # of its class's share, added to each probability so that a zero has a logarithm


@dataclass(frozen=True)
class _Term:
    feature: Feature
    shape: str  # curve, levels or words
    points: list[Any]  # the value of each basis column; None is a missing value, or all the rare levels
    basis: sparse.csc_array


@dataclass(frozen=True)
class _LinkValues:
    """Predictions on the scale where effects are additive: numbers unchanged, and probabilities as logarithms.

    On the probability scale, a column that is the product of two others would absorb their effects.
    """

    values: np.ndarray  # (rows, outputs)
    scale: float
    labels: list[str]  # empty for numbers

    @classmethod
    def from_predictions(cls, predictions: np.ndarray, classes: list[str]) -> Self:
        if not classes:
            return cls(predictions / (scale := compute_scale(predictions)), scale, [])
        shares = predictions.mean(axis=0)
        codes = np.sort(np.argsort(-shares, kind="stable")[:_MAX_CLASSES])
        logs = np.log(predictions[:, codes].clip(0) + _SMOOTHING * shares[codes] + 1e-12)
        return cls(logs - logs.mean(axis=1, keepdims=True), 1.0, [classes[code] for code in codes])

    def to_predictions(self, change: np.ndarray | float) -> np.ndarray:
        return softmax(self.values + change) if self.labels else self.values + change

    def compute_strength(self, parts: list[tuple[_Term, np.ndarray]]) -> np.ndarray:
        """Return, for each output, the mean absolute change in the predictions due to `parts`."""
        changes = np.sum([term.basis @ effects for term, effects in parts], axis=0)
        return np.abs(self.to_predictions(0) - self.to_predictions(changes.mean(axis=0) - changes)).mean(axis=0)


def compute_drivers(
    result_name: str, schema: Schema, task: Task, row_indices: np.ndarray, predictions: np.ndarray
) -> Drivers:
    """Return the columns that drive `predictions`, which are for `row_indices` of `task`, strongest first."""
    sample = np.random.default_rng(0).permutation(len(row_indices))[: min(compute_sample_size(task.rows), _MAX_ROWS)]
    rows, link = task.rows[row_indices[sample]], _LinkValues.from_predictions(predictions[sample], schema.classes)
    centered = link.values - link.values.mean(axis=0)
    columns = {column.name: column for column in schema.feature_columns}
    features = _select_features(schema.features, rows)
    terms = [_build_term(feature, columns[feature.column], rows, centered) for feature in features]
    fitted, explained_share = _select_terms([term for term in terms if term.points], centered)
    parts_by_column: dict[str, list[tuple[_Term, np.ndarray]]] = {}
    for term, effects in fitted:
        parts_by_column.setdefault(term.feature.column, []).append((term, effects))
    strengths = {name: float(link.compute_strength(parts).sum()) for name, parts in parts_by_column.items()}
    drivers: list[Driver] = []
    for name in sorted(strengths, key=lambda name: -strengths[name]):
        drivers.append({"name": name, "share": round(strengths[name] / (sum(strengths.values()) or 1), 4)})
        if len(drivers) <= _MAX_DETAILED_COLUMNS:
            part = max(parts_by_column[name], key=lambda part: link.compute_strength([part]).sum())
            outputs = np.argsort(-link.compute_strength([part]), kind="stable")[:2].tolist()
            outputs = [task.targets.positive] if len(schema.classes) == 2 else outputs
            drivers[-1] = {**drivers[-1], **_describe_effects(*part, link, outputs)}
    return to_json_value(Drivers(result=result_name, explained=round(explained_share, 4), columns=drivers))


def _describe_effects(term: _Term, effects: np.ndarray, link: _LinkValues, outputs: list[int]) -> ColumnEffects:
    """Return the change in the mean prediction if every row has a value; for a word, against its absence."""
    counts, indices = term.basis.sum(axis=0), np.flatnonzero([point is not None for point in term.points])
    if term.shape == "words" or (term.shape == "levels" and not term.feature.part):
        mean_effect = 0 if term.shape == "words" else counts @ effects[:, outputs[0]] / counts.sum()
        relevance = np.abs(effects[indices, outputs[0]] - mean_effect) * counts[indices] ** 0.5
        indices = indices[np.argsort(-relevance, kind="stable")[:_MAX_REPORTED_STEPS]]
    fitted = term.basis @ effects

    def compute_effect(point: int, output: int) -> float:
        current = term.basis[:, [point]] @ effects[[point]] if term.shape == "words" else fitted
        before = link.to_predictions(-current if term.shape == "words" else 0)
        return _round_effect(
            link.scale * float((link.to_predictions(effects[point] - current) - before)[:, output].mean())
        )

    has_missing = term.shape == "curve" and counts[-1] >= _MIN_SUPPORT
    names = {output: link.labels[output] if link.labels else "" for output in outputs}
    return {
        "shape": term.shape,
        "part": term.feature.part,
        "points": [term.points[index] for index in indices],
        "effects": {
            name: [compute_effect(point, output) for point in indices.tolist()] for output, name in names.items()
        },
        "blank": {name: compute_effect(-1, output) for output, name in names.items() if has_missing},
    }


def _round_effect(value: float) -> float:
    return float(f"{value:.4g}")


def _select_features(features: tuple[Feature, ...], rows: Rows) -> Iterator[Feature]:
    """Skip the date parts that duplicate the date's curve: the year, and the month unless seasons repeat."""
    day_span = 0.0
    for feature in (feature for feature in features if not feature.is_optional and feature.part != "year"):
        if feature.part == "days":  # a date's first part
            cells = rows.get_cells(feature)
            day_span = np.fmax.reduce(cells) - np.fmin.reduce(cells)
        if feature.part != "month" or day_span > _MIN_SEASONAL_DAYS:
            yield feature


def _build_term(feature: Feature, column: Column, rows: Rows, centered: np.ndarray) -> _Term:
    if feature.kind == "text":
        return _build_word_term(feature, rows.get_cells(feature), centered)
    cells = rows.get_cells(feature)
    if feature.kind == "category" or feature.part in ("month", "weekday"):
        return _build_level_term(feature, cells, column.levels)
    return _build_curve_term(
        feature, cells * SECONDS_PER_DAY if feature.part == "days" else np.ldexp(cells, -column.exponent)
    )


def _build_basis(
    weights: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sparse.csc_array:
    return sparse.csc_array((weights, (rows, columns)), shape, dtype=float)


def _build_level_term(feature: Feature, cells: np.ndarray, names: list[str]) -> _Term:
    codes, code_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    support = np.where(np.isnan(codes), 0, counts)
    common = np.sort(np.argsort(-support, kind="stable")[: min(np.count_nonzero(support >= _MIN_SUPPORT), _MAX_LEVELS)])
    basis_columns = np.full(len(codes), len(common))
    basis_columns[common] = np.arange(len(common))
    points = [*(names[int(code)] if names else int(code) for code in codes[common]), None]
    basis = _build_basis(
        np.ones(len(cells)), np.arange(len(cells)), basis_columns[code_indices], (len(cells), len(points))
    )
    return _Term(feature, "levels", points if len(common) else [], basis)


def _build_curve_term(feature: Feature, cells: np.ndarray) -> _Term:
    """Return a piecewise linear basis between quantiles, with an indicator for missing values."""
    is_missing = np.isnan(cells)
    ordered = np.sort(cells[~is_missing])
    if not len(ordered):
        return _Term(feature, "curve", [], sparse.csc_array((len(cells), 1)))
    knots = np.unique(ordered[((_DATE_KNOTS if feature.part == "days" else _KNOTS) * len(ordered)).astype(int)])
    knots = knots if len(knots) > 1 else np.unique(ordered[[0, -1]])
    positions = np.where(is_missing, len(knots), np.interp(cells, knots, np.arange(len(knots))))
    below, rows = positions.astype(int), np.arange(len(cells))
    weights, columns = np.r_[1 - positions + below, positions - below], np.r_[below, np.ceil(positions).astype(int)]
    basis = _build_basis(weights, np.r_[rows, rows], columns, (len(cells), len(knots) + 1))
    return _Term(feature, "curve", [*knots.tolist(), None], basis)


def _build_word_term(feature: Feature, texts: np.ndarray, centered: np.ndarray) -> _Term:
    """Return indicators of the words that correlate most with the predictions."""
    words = pl.Series(texts.tolist(), dtype=pl.String).str.slice(0, 2000).str.to_lowercase().str.extract_all(r"\w\w+")
    pairs = pl.DataFrame({"word": words.list.unique()}).with_row_index().explode("word").drop_nulls()
    pairs = pairs.filter(pl.len().over("word") >= _MIN_SUPPORT).sort("word", "index")
    if pairs.is_empty():
        return _Term(feature, "words", [], sparse.csc_array((len(texts), 1)))
    names, columns = pairs["word"].unique(maintain_order=True), pairs["word"].rle_id().to_numpy()
    basis = _build_basis(np.ones(len(pairs)), pairs["index"].to_numpy(), columns, (len(texts), len(names)))
    selected = np.argsort(-((basis.T @ centered) ** 2).sum(axis=1) / basis.sum(axis=0), kind="stable")
    selected = selected[: min(2 * _MAX_LEVELS, 1 + len(texts) // 10)]
    return _Term(feature, "words", names.gather(selected).to_list(), basis[:, selected])


def _select_terms(terms: list[_Term], centered: np.ndarray) -> tuple[list[tuple[_Term, np.ndarray]], float]:
    """Forward selection: add the term with the largest gain and refit, until no gain exceeds chance.

    Return each selected term with its coefficients, and the adjusted share of variance that they explain.
    """
    row_count, total = len(centered), float(np.sum(centered**2))
    if not terms or not total > row_count * 1e-20:
        return [], 0.0
    all_bases = sparse.hstack([term.basis for term in terms], format="csc").T
    sizes, starts = all_bases.sum(axis=1), np.cumsum([0, *(len(term.points) for term in terms)])
    degrees_of_freedom = np.add.reduceat(sizes > 0, starts[:-1])
    null_gains = degrees_of_freedom + (2 * degrees_of_freedom * 2 * np.log(len(terms) + 1)) ** 0.5
    selected: list[int] = []
    design, gram = np.ones((1, row_count)), np.array([[float(row_count)]])
    effects, residuals = np.zeros((1, centered.shape[1])), centered
    while len(selected) < min(_MAX_TERMS, len(terms)) and len(design) < row_count / 2:
        gains = np.add.reduceat(((all_bases @ residuals) ** 2).sum(axis=1) / (sizes + _RIDGE_PENALTY), starts[:-1])
        gains -= null_gains * np.sum(residuals**2) / row_count
        gains[selected] = -np.inf
        if gains.max() < _MIN_GAIN * total:
            break
        selected.append(int(gains.argmax()))
        basis = terms[selected[-1]].basis.T.toarray()
        cross_products = design @ basis.T
        gram = np.block(
            [[gram, cross_products], [cross_products.T, basis @ basis.T + _RIDGE_PENALTY * np.eye(len(basis))]]
        )
        design = np.vstack([design, basis])
        effects = np.linalg.solve(gram, design @ centered)
        residuals = centered - design.T @ effects
    ends = np.cumsum([1, *(len(terms[index].points) for index in selected)])
    fitted = list(zip((terms[index] for index in selected), np.split(effects, ends)[1:-1], strict=True))
    return fitted, max(0.0, 1 - float(np.sum(residuals**2)) / total * row_count / max(row_count - len(design), 1))
