"""Detect the columns that also get a text view: lists of items, and labels that may share words."""

import polars as pl

from stackrun.core.task import ITEM_PADDING, ITEM_SEPARATORS
from stackrun.schema.cells import FactorizedColumn

_SAMPLE_SIZE = 2000
_MIN_LIST_COUNT = 8
_MIN_LABEL_COUNT = 30
_MAX_ROWS_FOR_WORDS = 200_000  # with more, each label has enough rows to be learned directly


def infer_text_view(cells: FactorizedColumn, role: str) -> str:
    labels = cells.values.filter(cells.values != "").head(_SAMPLE_SIZE)
    if _are_lists(labels):
        return "items"
    has_words = role == "category" and len(labels) >= _MIN_LABEL_COUNT and len(cells.codes) <= _MAX_ROWS_FOR_WORDS
    return "words" if has_words else ""


def _are_lists(labels: pl.Series) -> bool:
    """Return whether many `labels` have several items, and the items recur. Names such as `Smith, Ann` do not recur."""
    items = labels.str.extract_all(f"[^{ITEM_SEPARATORS}]+")
    if len(labels) < _MIN_LIST_COUNT or (items.list.len() > 1).sum() < len(labels) / 5:
        return False
    all_items = items.explode().str.strip_chars(ITEM_PADDING)
    return all_items.n_unique() < min(len(all_items) / 3, len(labels))
