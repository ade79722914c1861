"""Numbers: imputed with missing-value indicators, scaled, or expanded to splines. Native codes pass through."""

from collections.abc import Iterator

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import SplineTransformer

from stackrun.features.base import Block
from stackrun.features.recipe import SPLINE_KNOT_COUNT
from stackrun.features.steps import Chain, Concatenation
from stackrun.features.training import TrainingSet

_MAX_BLOCK_CELLS = 4_000_000  # transformers copy their input, so a large matrix is split by column


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    recipe = training.recipe
    numeric_columns = [recipe.get_index(feature) for feature in recipe.get_features("number")]
    raw_columns = [recipe.get_index(feature) for feature in recipe.get_native_categories()]
    if recipe.allows_nan and recipe.effective_scaler == "none":
        raw_columns += numeric_columns
        numeric_columns = []
        # With constraints, codes stay first: the histogram booster moves them there, and not its interaction_cst.
        if not recipe.constrained:
            raw_columns.sort()
    if raw_columns:
        yield training.fit_block(raw_columns)
    block_width = max(1, _MAX_BLOCK_CELLS // len(training.rows))
    for start in range(0, len(numeric_columns), block_width):
        steps = training.create_scalers()
        if not recipe.allows_nan:
            steps.insert(0, SimpleImputer(add_indicator=True, keep_empty_features=True))
        block = training.fit_block(numeric_columns[start : start + block_width], *steps)
        yield _append_splines(training, block) if recipe.style == "spline" else block


def _append_splines(training: TrainingSet, block: Block) -> Block:
    """Return `block`, followed by the spline basis of the rank of each of its columns."""
    unfitted = [training.create_quantile_transformer("uniform"), SplineTransformer(SPLINE_KNOT_COUNT)]
    steps, basis = training.fit_steps(block.encoded, unfitted)
    assert block.transformer
    transformer = Chain([block.transformer, Concatenation([Chain([]), Chain(steps)])])
    return Block(block.columns, transformer, np.hstack([block.encoded, basis]))
