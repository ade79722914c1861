"""Predict rows that mix the columns of two rows, through a run and its included runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows
from stackrun.inference.graph import PredictionGraph
from stackrun.inference.predictor import Predictor
from stackrun.inference.session import Chunk
from stackrun.model.ensemble import Ensemble
from stackrun.model.fit import Model

_MAX_VARIANTS = 10


def list_run_chunks(chunk: Chunk) -> list[Chunk]:
    """Return `chunk`, and then its included runs' chunks, in the order of `Predictor.list_included_predictors`."""
    children = list(chunk.included.values())
    return [chunk, *children, *(descendant for child in children for descendant in list_run_chunks(child)[1:])]


@dataclass(frozen=True)
class RunRows:
    """The same rows as each run reads them: first the outer run, then those that it includes."""

    rows: list[Rows]

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> RunRows:
        return cls([run_chunk.rows for run_chunk in list_run_chunks(chunk)])

    @classmethod
    def concatenate(cls, parts: Sequence[RunRows]) -> RunRows:
        return cls([Rows.concatenate(rows) for rows in zip(*(part.rows for part in parts), strict=True)])

    def __len__(self) -> int:
        return len(self.rows[0])

    def __getitem__(self, index: np.ndarray | slice) -> RunRows:
        return RunRows([rows[index] for rows in self.rows])


class ColumnMixer:
    """A result as a function of the input columns. All the features of one column are replaced together."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictors = [predictor, *predictor.list_included_predictors()]
        names = (column.name for run in self.predictors for column in run.schema.feature_columns)
        self.columns = list(dict.fromkeys(names))
        indices = {name: index for index, name in enumerate(self.columns)}
        # For each run, the index in `self.columns` of each column of Rows.values, and of each column of Rows.texts.
        self.column_indices: list[tuple[np.ndarray, np.ndarray]] = []
        for run in self.predictors:
            features = run.schema.features + run.embeddings.features
            value_indices = [indices[feature.column] for feature in features if feature.kind != "text"]
            text_indices = [indices[feature.column] for feature in features if feature.kind == "text"]
            self.column_indices.append((np.array(value_indices, int), np.array(text_indices, int)))
        self.width = sum(len(values) + len(texts) for values, texts in self.column_indices)
        counts = [len(_list_fold_fits(node, run)) for run in self.predictors for node in run.graph.nodes.values()]
        self.variant_count = max(count for count in range(1, _MAX_VARIANTS + 1) if (gcd(*counts) or 1) % count == 0)
        self._graphs = [
            [self._build_variant(run, variant) for run in self.predictors] for variant in range(self.variant_count)
        ]

    def _build_variant(self, run: Predictor, index: int) -> PredictionGraph:
        def load(name: str) -> Ensemble | Model:
            node = run.graph.nodes[name]
            if isinstance(node, Ensemble) and _list_fold_fits(node, run):
                return replace(node, sources=node.sources[index :: self.variant_count])
            return node

        return PredictionGraph(run.graph.name, run.graph.kind, load)

    def predict(self, run_rows: RunRows, variant: int | None = None) -> np.ndarray:
        """Return shape (rows, outputs). A `variant` uses only 1 / `variant_count` of each model's fold fits."""
        graphs = [run.graph for run in self.predictors] if variant is None else self._graphs[variant]
        outputs: dict[Predictor, Predictions] = {}
        for run, graph, rows in reversed(list(zip(self.predictors, graphs, run_rows.rows, strict=True))):
            outputs[run] = graph.predict(
                rows, run.cores, {name: outputs[child] for name, child in run.included.items()}
            )
        return outputs[self.predictors[0]].values

    def mix_rows(self, first: RunRows, second: RunRows, from_first: np.ndarray) -> RunRows:
        """Take each column from `first` where the mask `from_first`, of shape (rows, columns), is true."""
        return RunRows(
            [
                Rows(
                    np.where(from_first[:, values], left.values, right.values),
                    np.where(from_first[:, texts], left.texts, right.texts),
                    left.feature_indices,
                )
                for (values, texts), left, right in zip(self.column_indices, first.rows, second.rows, strict=True)
            ]
        )

    def find_differences(self, first: RunRows, second: RunRows) -> np.ndarray:
        """Return a mask of shape (rows of `first`, rows of `second`, columns): whether the two cells differ."""
        differs = np.zeros((len(self.columns), len(first), len(second)), bool)
        for run, (values, texts), first_rows, second_rows in zip(
            self.predictors, self.column_indices, first.rows, second.rows, strict=True
        ):
            for index, column in enumerate(values[: run.embeddings.start_index]):  # embeddings follow the text
                left, right = first_rows.values[:, index, None], second_rows.values[:, index]
                differs[column] |= (left != right) & ~(np.isnan(left) & np.isnan(right))
            for index, column in enumerate(texts):
                differs[column] |= first_rows.texts[:, index, None] != second_rows.texts[:, index]
        return differs.transpose(1, 2, 0)

    def get_texts(self, run_rows: RunRows, column: int) -> np.ndarray | None:
        """Return the cells of `column`, or None if it is not free text."""
        for run, rows in zip(self.predictors, run_rows.rows, strict=True):
            for feature in run.embeddings.text_features:
                if feature.column == self.columns[column]:
                    return rows.get_cells(feature)
        return None

    def replace_texts(self, run_rows: RunRows, column: int, cells: Sequence[str]) -> RunRows:
        changed = []
        for run, (_, texts), rows in zip(self.predictors, self.column_indices, run_rows.rows, strict=True):
            edited = np.where(texts == column, np.array(cells, object)[:, None], rows.texts)
            values = rows.values[:, : run.embeddings.start_index]
            changed.append(run.embeddings.append_columns(Rows(values, edited, rows.feature_indices), run.cores))
        return RunRows(changed)


def _list_fold_fits(node: Ensemble | Model, run: Predictor) -> list[str]:
    """Return the sources of `node` if it is the mean of several fits of one model, and otherwise nothing."""
    if not isinstance(node, Ensemble) or node.combiner is not None or len(node.sources) < 2:
        return []
    return node.sources if all(isinstance(run.graph.nodes[name], Model) for name in node.sources) else []
