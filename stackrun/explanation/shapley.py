"""Shapley values of a row's columns, relative to background rows.

The value of a coalition of columns is the mean prediction of the background rows, with those columns replaced by the
explained row's.
"""

from collections.abc import Callable, Iterator
from math import comb

import numpy as np

from stackrun.explanation.column_mixing import ColumnMixer, RunRows

type ProgressCallback = Callable[[int], None]  # receives the number of newly completed rows

MAX_EXACT_COLUMNS = 4  # up to here, evaluating every coalition costs little more than sampling
_PERMUTATION_PAIRS = 50  # per row, at least, unless the table is wide
_MAX_BATCH_CELLS, _MAX_BATCH_ROWS = 4_000_000, 50_000  # of mixed rows in one prediction
_MAX_BATCH_STEPS = 250_000  # permutation steps that are indexed at once
# Relative to the mean absolute deviation of the background's predictions:
_ADDITIVITY_TOLERANCE = 1e-5  # the rounding error of float32 models is about a tenth of this
_VARIANT_TOLERANCE = 0.02


def compute_background_size(column_count: int) -> int:
    """Return 10 to 50, decreasing with `column_count`, because each permutation costs one prediction per column."""
    return int(np.clip(100 * _PERMUTATION_PAIRS // column_count, 10, _PERMUTATION_PAIRS))


def _iter_batches(indices: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (indices[start : start + max(size, 1)] for start in range(0, len(indices), max(size, 1)))


class ShapleyEstimator:
    """All random draws happen at construction, so a row's contributions do not depend on the other rows."""

    def __init__(self, mixer: ColumnMixer, background: RunRows, seed: int, effort: int = 1) -> None:
        self.mixer, self.background, self.column_count = mixer, background, len(mixer.columns)
        self.background_predictions = mixer.predict(background)
        self.base_values = self.background_predictions.mean(axis=0)
        self.spread = float(np.abs(self.background_predictions - self.base_values).mean())
        self.rounding_error = 1e-9 * self.spread + 1e-13 * np.abs(self.base_values).max()
        self.batch_rows = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // mixer.width)
        self.mean_effects = self._compute_mean_effects() if self.column_count > MAX_EXACT_COLUMNS else None
        self._draw_permutations(np.random.default_rng(seed), effort)

    def compute_contributions(
        self, run_rows: RunRows, predicted: np.ndarray, outputs: np.ndarray, progress: ProgressCallback | None = None
    ) -> np.ndarray:
        """Return shape (rows, columns). With its base value, a row's contributions sum to `predicted` at its output."""
        totals = predicted[np.arange(len(run_rows)), outputs] - self.base_values[outputs]
        contributions, remaining = np.empty((len(run_rows), self.column_count)), np.arange(len(run_rows))
        if self.mean_effects is not None:
            for batch in _iter_batches(remaining, _MAX_BATCH_STEPS // self.column_count):
                effects = self._compute_effects(run_rows[batch]) - self.mean_effects
                contributions[batch] = effects[np.arange(len(batch)), :, outputs[batch]]
            remaining = remaining[np.abs(contributions.sum(axis=1) - totals) > _ADDITIVITY_TOLERANCE * self.spread]
        method = self._compute_exact if self.column_count <= MAX_EXACT_COLUMNS else self._estimate_by_permutations
        for batch in _iter_batches(remaining, _MAX_BATCH_STEPS // self.permutations.size):
            contributions[batch] = method(run_rows[batch], predicted[batch], outputs[batch])
            if progress:
                progress(len(batch))
        if progress:
            progress(len(run_rows) - len(remaining))
        weights = np.abs(contributions)  # distribute the sampling error by magnitude, so that a zero stays zero
        weights[~weights.any(axis=1)] = 1
        return contributions + weights * ((totals - contributions.sum(axis=1)) / weights.sum(axis=1))[:, None]

    def _compute_effects(self, run_rows: RunRows) -> np.ndarray:
        """Return shape (rows, columns, outputs): the effect of copying one cell into the first background row."""
        effects = np.zeros((len(run_rows), self.column_count, len(self.base_values)))
        rows, columns = np.nonzero(self.mixer.find_differences(run_rows, self.background[:1])[:, 0])
        for batch in _iter_batches(np.arange(len(rows)), self.batch_rows):
            mixed = self.mixer.mix_rows(
                run_rows[rows[batch]], self.background[:1], columns[batch, None] == np.arange(self.column_count)
            )
            effects[rows[batch], columns[batch]] = self.mixer.predict(mixed) - self.background_predictions[0]
        return effects

    def _compute_mean_effects(self) -> np.ndarray | None:
        """Return the background's mean effects if its predictions are additive in the columns, as in a linear model.

        A contribution is then the row's effect minus the mean effect. Each explained row is also checked for
        additivity.
        """
        if len(self.background) < 10:  # too few rows to test additivity
            return None
        for part in (slice(3), slice(None)):  # most results fail on the first three rows
            effects = self._compute_effects(self.background[part])
            errors = self.background_predictions[0] + effects.sum(axis=1) - self.background_predictions[part]
            if np.abs(errors).max() > _ADDITIVITY_TOLERANCE * self.spread:
                return None
        return effects.mean(axis=0)

    def _compute_exact(self, run_rows: RunRows, predicted: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        count, bits = self.column_count, 1 << np.arange(self.column_count)
        coalitions = (np.arange(2**count)[:, None] & bits) > 0
        # Coalitions that differ only where the row equals the background row give the same mixed row.
        differing = (self.mixer.find_differences(run_rows, self.background) @ bits)[:, :, None]
        canonical = np.arange(len(coalitions)) & differing
        values = np.where(
            canonical == 0,
            self.background_predictions[:, outputs].T[:, :, None],
            predicted[np.arange(len(run_rows)), outputs, None, None],
        )
        is_needed = (canonical == np.arange(len(coalitions))) & (canonical > 0) & (canonical != differing)
        for batch in _iter_batches(np.argwhere(is_needed), self.batch_rows):
            rows, background_rows, selected = batch.T
            mixed = self.mixer.mix_rows(run_rows[rows], self.background[background_rows], coalitions[selected])
            values[rows, background_rows, selected] = self.mixer.predict(mixed)[np.arange(len(batch)), outputs[rows]]
        coalition_values = np.take_along_axis(values, canonical, axis=2).mean(axis=1)
        weights = np.array([1 / (count * comb(count - 1, size)) for size in range(count)])
        contributions = np.empty((len(run_rows), count))
        for column, bit in enumerate(bits):
            without = np.flatnonzero(~coalitions[:, column])
            marginal_values = coalition_values[:, without | bit] - coalition_values[:, without]
            contributions[:, column] = marginal_values @ weights[coalitions[without].sum(axis=1)]
        return contributions

    def _draw_permutations(self, rng: np.random.Generator, effort: int) -> None:
        """Draw the orders in which a background row is changed into the explained row, one column at a time.

        Each background row has independent permutations, so their errors cancel. Each permutation is also used in
        reverse, which makes main effects and pairwise interactions exact.
        """
        size = len(self.background)
        pairs = np.arange(size * effort * -(-compute_background_size(self.column_count) // size))
        orders = rng.permuted(np.tile(np.arange(self.column_count), (len(pairs), 1)), axis=1)
        self.permutations, self.start_rows = np.vstack([orders, orders[:, ::-1]]), np.tile(pairs % size, 2)
        self.column_steps = self.permutations.argsort(axis=1).astype(np.int32)
        # If the result is close to the mean of its variants, each permutation needs only one variant.
        self.predictions_by_variant: dict[int | None, np.ndarray] = {None: self.background_predictions}
        if self.mixer.variant_count > 1 and self.column_count > MAX_EXACT_COLUMNS:
            by_variant = {
                variant: self.mixer.predict(self.background, variant) for variant in range(self.mixer.variant_count)
            }
            errors = np.mean(list(by_variant.values()), axis=0) - self.background_predictions
            if np.abs(errors).mean() <= _VARIANT_TOLERANCE * self.spread:
                self.predictions_by_variant = dict(by_variant.items())
        self.permutation_variants = np.tile(pairs % size + pairs // size, 2) % len(self.predictions_by_variant)

    def _estimate_by_permutations(self, run_rows: RunRows, predicted: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        differs = self.mixer.find_differences(run_rows, self.background)
        totals = np.zeros(len(run_rows) * self.column_count)
        for index, (variant, starts) in enumerate(self.predictions_by_variant.items()):
            selected = np.flatnonzero(self.permutation_variants == index)
            # Skip the steps that change no cell.
            rows, orders, steps = np.nonzero(differs[:, self.start_rows[selected, None], self.permutations[selected]])
            if not len(rows):
                continue
            orders, background_rows = selected[orders], self.start_rows[selected[orders]]
            is_first = np.r_[True, (rows[1:] != rows[:-1]) | (orders[1:] != orders[:-1])]
            ends = predicted if variant is None else self.mixer.predict(run_rows, variant)
            values, intermediate = ends[rows, outputs[rows]], np.flatnonzero(~np.r_[is_first[1:], True])
            for batch in _iter_batches(intermediate, self.batch_rows):
                is_replaced = self.column_steps[orders[batch]] <= steps[batch, None]
                mixed = self.mixer.mix_rows(run_rows[rows[batch]], self.background[background_rows[batch]], is_replaced)
                values[batch] = self.mixer.predict(mixed, variant)[np.arange(len(batch)), outputs[rows[batch]]]
            previous = np.where(is_first, starts[background_rows, outputs[rows]], np.roll(values, 1))
            cell_indices = rows * self.column_count + self.permutations[orders, steps]
            totals += np.bincount(cell_indices, values - previous, len(totals))
        return totals.reshape(len(run_rows), self.column_count) / len(self.permutations)
