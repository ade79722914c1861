"""A list in a cell, such as `Action|Comedy`: an indicator for each of the most frequent items."""

from collections.abc import Iterator

import numpy as np

from stackrun.features.base import Block
from stackrun.features.ngrams import Ngrams, hash_ngrams
from stackrun.features.training import TrainingSet

_MAX_ITEM_COUNT = 40
_MIN_ROW_COUNT = 10


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    recipe = training.recipe
    for feature in recipe.get_source_features("text"):
        if feature.part == "items" and "lists" in recipe.derive:
            index = recipe.get_index(feature)
            hashed = hash_ngrams(training.rows.texts[:, index], "items")
            buckets, row_counts = np.unique(hashed.indices, return_counts=True)
            item_count = min(_MAX_ITEM_COUNT, (row_counts >= _MIN_ROW_COUNT).sum())
            if item_count:
                frequent_buckets = buckets[np.argsort(-row_counts, kind="stable")[:item_count]]
                indicators = Ngrams(index, "items", frequent_buckets, np.ones(item_count, np.float32), 0)
                yield Block(None, indicators, indicators.apply_weights(hashed))
