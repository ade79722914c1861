"""Return predictions in the same type of data frame as the input."""

from typing import Any

import polars as pl

from stackrun.config.names import clean_text, find_name
from stackrun.core.predictions import to_durations
from stackrun.schema.definition import Schema


def to_input_frame_type(data: Any, table: pl.DataFrame, schema: Schema) -> Any:
    """Return `table` as pandas with the index of `data` if that is pandas, or else as polars. Ids keep their dtype."""
    if schema.label_type == "duration" and not schema.classes:
        table = pl.DataFrame(
            [
                pl.Series(column.name, to_durations(column.to_numpy())) if column.dtype.is_float() else column
                for column in table
            ]
        )
    is_pandas = hasattr(data, "iloc")
    columns: dict[str, Any] = {column.name: column.to_numpy() if is_pandas else column for column in table}
    if (name := schema.reading["id"]) in columns and (is_pandas or isinstance(data, pl.DataFrame)):
        keys = {clean_text(str(key)): key for key in data.columns}
        if id_name := find_name(clean_text(name), list(keys)):
            columns[name] = data[keys[id_name]].array if is_pandas else data[keys[id_name]]
    if not is_pandas:
        return pl.DataFrame(columns)
    import pandas as pd

    return pd.DataFrame(columns, index=data.index, copy=True)
