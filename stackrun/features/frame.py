"""Rows as a pandas frame with the user's column names, for a pipeline that does its own preprocessing."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Rows, to_datetimes
from stackrun.features.base import InputNames, Transformer
from stackrun.model.fit import Encoder

if TYPE_CHECKING:
    from stackrun.features.recipe import Recipe


def build_frame_encoder(recipe: Recipe) -> Encoder:
    indices = {(feature.column, feature.kind == "text"): recipe.get_index(feature) for feature in recipe.features}
    columns = tuple(
        FrameColumn(
            name, dtype.kind, dtype.levels, dtype.exponent, indices.get((name, False)), indices.get((name, True))
        )
        for name, dtype in recipe.frame
    )
    return FrameEncoder([(None, Frame(columns))], "float64", False)


@dataclass(frozen=True)
class FrameColumn:
    name: str
    kind: str  # this and the next two are the fields of `ColumnType`
    levels: tuple[str, ...]
    exponent: int
    value_index: int | None = None
    text_index: int | None = None  # for the kind "words", the text has the labels that are not in `levels`

    def decode(self, rows: Rows) -> Any:
        import pandas as pd

        string_dtype = pd.StringDtype(na_value=np.nan)
        if self.value_index is None:
            return pd.array(rows.texts[:, self.text_index], string_dtype)
        values = rows.values[:, self.value_index]
        if self.kind == "number":
            return np.ldexp(values, -self.exponent)
        if self.kind == "date":
            return to_datetimes(values)
        codes = np.nan_to_num(values, nan=-1).astype(int)
        if self.kind == "flag":
            return np.array([{"false": 0, "true": 1}.get(level, np.nan) for level in (*self.levels, "")], float)[codes]
        if self.kind == "words":
            labels = np.array([*self.levels, ""], object)[codes]
            if self.text_index is not None:
                labels = np.where(codes < 0, rows.texts[:, self.text_index], labels)
            labels[labels == ""] = None
            return pd.array(labels, string_dtype)
        levels = [level for level in self.levels if level]  # the level for missing values, if any, is the first
        are_integers = all(level.removeprefix("-").isdecimal() and level == str(int(level)) for level in levels)
        codes = (codes - len(self.levels) + len(levels)).clip(-1)
        categories = list(map(int, levels)) if are_integers else levels
        return pd.Categorical.from_codes(codes, categories, ordered=self.kind == "ordered")


@dataclass
class Frame(Transformer):
    columns: tuple[FrameColumn, ...]

    def transform(self, rows: Rows) -> Any:
        import pandas as pd

        return pd.DataFrame({column.name: column.decode(rows) for column in self.columns})

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        return [
            names.texts[column.text_index or 0] if column.value_index is None else names.values[column.value_index]
            for column in self.columns
        ]


class FrameEncoder(Encoder):
    """An encoder whose only block is a `Frame`."""

    def join(self, parts: list[Any]) -> Any:
        return parts[0]
