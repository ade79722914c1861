"""Explanations as tables: each column's contribution to a row's prediction, or the main reasons in words."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl

from stackrun.config.names import make_unique_name
from stackrun.errors import InputError
from stackrun.explanation.column_mixing import ColumnMixer, RunRows, list_run_chunks
from stackrun.explanation.shapley import ProgressCallback, ShapleyEstimator
from stackrun.features.characters import find_word_spans
from stackrun.inference.prediction_tables import build_prediction_table, build_table
from stackrun.inference.predictor import MemberFileError, Predictor
from stackrun.inference.session import Chunk
from stackrun.schema.cells import as_text

_LONG_FRACTION = re.compile(r"-?\d+\.\d{8,}(?:e-\d+)?")
_MAX_TESTED_WORDS, _MAX_NAMED_WORDS = 200, 3  # per text
_TEXTS_PER_BATCH = 100
_MAX_CELL_LENGTH = 40


@contextmanager
def reject_prediction_files() -> Iterator[None]:
    """Replace a MemberFileError from loading the result, because --member cannot make it explainable."""
    try:
        yield
    except MemberFileError:
        raise InputError(
            "This result uses a model that is only a file of predictions, so its reasons cannot be known. "
            "Choose another result with --use."
        ) from None


@dataclass(frozen=True)
class Explanation:
    """A chunk's rows, each with the index of the explained output and the contributions to it."""

    chunk: Chunk
    outputs: np.ndarray  # a class's code, or 0 for a number
    contributions: np.ndarray  # (rows, columns)


class Explainer:
    def __init__(
        self, predictor: Predictor, background: RunRows, effort: int = 1, progress: ProgressCallback | None = None
    ) -> None:
        if effort < 1:
            raise InputError("The effort must be 1 or more.")
        self.predictor, self.schema, self.mixer = predictor, predictor.schema, ColumnMixer(predictor)
        self.shapley = ShapleyEstimator(self.mixer, background, predictor.report["config"]["seed"], effort)
        self.progress = progress

    def explain(self, chunks: Iterable[Chunk]) -> Iterator[Explanation]:
        for chunk in chunks:
            class_count, predictions = len(self.schema.classes), chunk.predictions
            default_output = self.predictor.report["data"]["positive"] if class_count else 0
            outputs = predictions.labels if class_count > 2 else np.full(len(predictions), default_output)
            contributions = self.shapley.compute_contributions(
                RunRows.from_chunk(chunk), predictions.values, outputs, self.progress
            )
            yield Explanation(chunk, outputs, contributions)

    def iter_tables(
        self, chunks: Iterable[Chunk], top: int | None = None, typed: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Yield the contributions; or with `top`, the prediction and that many reasons in words."""
        if top is not None and top < 1:
            raise InputError("The number of reasons must be 1 or more.")
        for explanation in self.explain(chunks):
            ids = explanation.chunk.ids
            if top is None:
                yield self._build_contribution_table(explanation, ids)
            else:
                yield build_prediction_table(
                    explanation.chunk.predictions,
                    self.schema,
                    ids,
                    False,
                    typed,
                    self._build_reason_columns(explanation, top),
                )

    def _build_contribution_table(self, explanation: Explanation, ids: pl.Series | None) -> pl.DataFrame:
        base = make_unique_name("base", (*self.mixer.columns, self.schema.reading["id"]))
        columns = map(pl.Series, self.mixer.columns, np.ascontiguousarray(explanation.contributions.T), strict=True)
        return build_table([pl.Series(base, self.shapley.base_values[explanation.outputs]), *columns], ids)

    def _build_reason_columns(self, explanation: Explanation, top: int) -> list[pl.Series]:
        magnitudes = np.abs(explanation.contributions)
        top_columns = np.argsort(-magnitudes, axis=1, kind="stable")[:, :top]
        is_nonzero = np.take_along_axis(magnitudes, top_columns, axis=1) > self.shapley.rounding_error
        sentences = np.full(top_columns.shape, None, object)
        for column in np.unique(top_columns[is_nonzero]):
            rows, ranks = np.nonzero((top_columns == column) & is_nonzero)
            sentences[rows, ranks] = self._describe_effects(explanation, column, rows)
        return [pl.Series(f"reason_{rank + 1}", cells.tolist(), pl.String) for rank, cells in enumerate(sentences.T)]

    def _describe_effects(self, explanation: Explanation, column: int, rows: np.ndarray) -> list[str]:
        name, target = self.mixer.columns[column], self.schema.target
        output_names = [f"the probability that {target} is {label}" for label in self.schema.classes] or [
            "the prediction"
        ]
        effects = [
            f"{'raises' if amount > 0 else 'lowers'} {output_names[output]} by {_format_amount(abs(amount))}"
            for amount, output in zip(explanation.contributions[rows, column], explanation.outputs[rows], strict=True)
        ]
        texts = self.mixer.get_texts(RunRows.from_chunk(explanation.chunk), column)
        if texts is None:
            cells = _get_cells(explanation.chunk, name).gather(rows)
            return [
                f"{name} is {_format_cell(cell)}, which {effect}" for cell, effect in zip(cells, effects, strict=True)
            ]
        batches = (rows[start : start + _TEXTS_PER_BATCH] for start in range(0, len(rows), _TEXTS_PER_BATCH))
        words = [
            row_words
            for batch in batches
            for row_words in self._find_influential_words(explanation, column, texts, batch)
        ]
        return [
            f"{name} {effect}, most of all through " + ", ".join(f'"{word}"' for word in row_words)
            if row_words
            else f"{name} is {_format_cell(text)}, which {effect}"
            for effect, row_words, text in zip(effects, words, texts[rows], strict=True)
        ]

    def _find_influential_words(
        self, explanation: Explanation, column: int, texts: np.ndarray, rows: np.ndarray
    ) -> list[list[str]]:
        """Return, for each of `rows`, the words whose removal cancels most of the text's contribution."""
        trials = [(row, *trial) for row in rows for trial in _iter_word_ablations(texts[row])]
        if not trials:
            return [[] for _ in rows]
        trial_rows, words, edited = zip(*trials, strict=True)
        row_indices = np.array(trial_rows)
        run_rows, outputs = RunRows.from_chunk(explanation.chunk)[row_indices], explanation.outputs[row_indices]
        ablated = self.mixer.predict(self.mixer.replace_texts(run_rows, column, edited))[
            np.arange(len(row_indices)), outputs
        ]
        losses = explanation.chunk.predictions.values[row_indices, outputs] - ablated
        losses *= np.sign(explanation.contributions[row_indices, column])
        words_by_row = []
        for row in rows:
            trial_indices = np.flatnonzero(row_indices == row)
            best = trial_indices[np.argsort(-losses[trial_indices], kind="stable")[:_MAX_NAMED_WORDS]]
            min_loss = max(losses[best].max(initial=0) / 5, self.shapley.rounding_error)
            words_by_row.append([words[index] for index in best if losses[index] > min_loss])
        return words_by_row


def _iter_word_ablations(text: str) -> Iterator[tuple[str, str]]:
    """Yield each distinct word, and `text` with all its occurrences removed."""
    spans: dict[str, list[tuple[int, int]]] = {}
    for start, end in find_word_spans(text):
        spans.setdefault(text[start:end].lower(), []).append((start, end))
    for word, word_spans in list(spans.items())[:_MAX_TESTED_WORDS]:
        ends = [0, *(end for span in word_spans for end in span), len(text)]
        yield word, " ".join("".join(text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)).split())


def _get_cells(chunk: Chunk, name: str) -> pl.Series:
    """Return the column `name` as the user wrote it, or as a feature function returned it."""
    tables = (run_chunk.feature_table for run_chunk in list_run_chunks(chunk))
    return next(as_text(table.get_column(match)) for table in tables if (match := table.find_column(name)))


def _format_cell(cell: str | None) -> str:
    text = " ".join((cell or "").split())
    if _LONG_FRACTION.fullmatch(text):  # such as a ratio that a function made
        text = f"{float(text):.6g}" if abs(float(text)) < 1e4 else f"{float(text):.2f}"
    return text[: _MAX_CELL_LENGTH - 3] + "..." if len(text) > _MAX_CELL_LENGTH else text or "blank"


def _format_amount(amount: float) -> str:
    return f"{amount:,.0f}" if 100 <= amount < 1e15 else f"{amount:.3g}"
