"""The mean of the members' ranks. Ranks are interpolated in a stored table, so they do not depend on the batch."""

import numpy as np

from stackrun.ensembling.strategies import CombinerInput
from stackrun.model.ensemble import Pool

_MAX_TABLE_SIZE = 4096
# Scores this close, relative to their size, share a rank. Otherwise rounding error, which differs between Python and
# ONNX, would change the rank of a saturated probability such as 1 - 1e-15.
_TIE_TOLERANCE = 1e-10


def fit_combiner(inputs: CombinerInput) -> Pool:
    ranks = [_build_rank_table(member.values[:, 1]) for member in inputs.members]
    return Pool("rank", inputs.user_weights / inputs.user_weights.sum(), ranks=ranks)


def _build_rank_table(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, counts = np.unique(scores, return_counts=True)
    tie_starts = np.flatnonzero(np.diff(distinct, prepend=-np.inf) > _TIE_TOLERANCE * distinct)
    distinct, counts = distinct[tie_starts], np.add.reduceat(counts, tie_starts)
    ranks = (np.cumsum(counts) - counts / 2) / len(scores)
    indices = np.unique(np.linspace(0, len(distinct) - 1, _MAX_TABLE_SIZE).round().astype(int))
    return distinct[indices], ranks[indices]
