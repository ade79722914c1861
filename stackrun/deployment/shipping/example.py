"""Call model.onnx with the inputs that model.json describes. This file does not need stackrun.

    pip install onnxruntime numpy chardet
    python example.py             # predicts one synthetic row
    python example.py rows.csv    # prints a prediction for each row of a delimited file

A cell in a format that model.json does not list raises ValueError, so no value is guessed.
"""

import csv
import io
import json
import math
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
BATCH_ROWS = 1000
ISO_FORMAT = "ISO8601"
NUMBER_PATTERN = r"(?:[0-9]+(?:[ .,'\u2019][0-9]+)*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
WORD_PATTERN = r"[^\d\s.,/:-]+"
EPOCH = datetime(1970, 1, 1)


def load_card() -> Json:
    return json.loads(Path(__file__).with_name("model.json").read_bytes())


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def parse_digits(text: str, decimal_mark: str) -> Decimal:
    """Parse an unsigned number, whose integer part may have group separators."""
    separator = "[ '\u2019" + ("," if decimal_mark == "." else ".") + "]"
    integer = rf"\d*|[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"
    if not re.fullmatch(rf"(?:{integer})(?:[{decimal_mark}]\d+)?(?:[eE][-+]?\d+)?", text):
        raise ValueError(f"{text!r} is not a number with the decimal mark {decimal_mark!r}")
    return Decimal(re.sub(separator, "", text).replace(decimal_mark, "."))


def get_number_format(cell: str) -> str:
    """Return `cell` without a leading sign and with `#` for each number: `-2h 50m` has the format `#h #m`."""
    return re.sub(NUMBER_PATTERN, "#", re.sub("^[-+]", "", cell))


def parse_number(cell: str, column: Json) -> float:
    """Return the sum of the numbers in `cell`, each multiplied by its factor in the column's `formats`."""
    if cell.lower() in ("true", "false"):
        return float(cell.lower() == "true")
    if (factors := column["formats"].get(get_number_format(cell))) is None:
        raise ValueError(f"{cell!r} has none of the formats {list(column['formats'])}")
    numbers = [parse_digits(text, column["decimal"]) for text in re.findall(NUMBER_PATTERN, cell)]
    terms = (  # Decimal arithmetic makes 7% exactly 0.07.
        float(number / 100) if factor == 0.01 and "%" in cell else float(number) * factor
        for number, factor in zip(numbers, factors, strict=True)
    )
    return sum(terms) * (-1 if cell.startswith("-") else 1)


def replace_month_names(cell: str, month_names: dict[str, int]) -> str:
    return re.sub(WORD_PATTERN, lambda word: str(month_names.get(word[0].lower(), word[0])), cell)


def parse_date(cell: str, column: Json) -> float:
    """Return seconds since 1970, by the first of the column's `formats` that matches `cell`."""
    text = replace_month_names(cell, column.get("month_names", {}))
    for date_format in column["formats"]:
        try:
            if date_format != ISO_FORMAT:
                timestamp = datetime.strptime(text, date_format)
            elif re.match(r"\d{4}-\d\d-\d\d", cell):
                timestamp = datetime.fromisoformat(cell)
            else:
                continue
        except ValueError:
            continue
        if "%y" in date_format:
            start = column["century_start"]
            timestamp = timestamp.replace(year=start + (timestamp.year - start) % 100)
        offset = timestamp.utcoffset() if column["utc"] else None
        return (timestamp.replace(tzinfo=None) - EPOCH - (offset or timedelta())).total_seconds()
    raise ValueError(f"{cell!r} is not a date in any of the formats {column['formats']}")


def parse_cell(cell: str, column: Json, missing: list[str]) -> str | float:
    """A string is only normalized: the model itself decides whether `None` or `NA` is a level or a missing value."""
    cell = normalize_text(cell)
    if column["type"] == "string":
        return cell
    if cell.lower() in missing or cell.lower() in column.get("missing", ()):
        return math.nan
    return parse_date(cell, column) if column["role"] == "date" else parse_number(cell, column)


def read_records(path: str | Path, card: Json) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number of each row, and its cells by input name."""
    import chardet

    def normalize_name(name: str) -> str:
        return " ".join(normalize_text(name).casefold().split())

    content, layout, names = Path(path).read_bytes(), card["file"], [column["name"] for column in card["inputs"]]
    encodings = ["utf-8", "utf-8-sig", "utf-16", layout["encoding"]]
    encoding = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=encodings, no_match_encoding=layout["encoding"]
    )["encoding"]
    csv.field_size_limit(max(len(content), csv.field_size_limit()))
    stream = io.StringIO(content.decode(encoding or layout["encoding"]), newline=None)
    reader = csv.reader(stream, delimiter=layout["separator"], skipinitialspace=True)
    rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]

    required_names = set(map(normalize_name, names))
    for index, (_, row) in enumerate(rows):  # A title can precede the header.
        if required_names <= set(map(normalize_name, row)):
            header, rows = list(map(normalize_text, row)), rows[index + 1 :]
            break
    else:
        if not layout["header"]:
            raise ValueError(f"{path} has no header with the columns {names}, separated by {layout['separator']!r}")
        has_target = bool(rows) and len(rows[0][1]) == len(layout["header"])
        header = [name for name in layout["header"] if has_target or name != card["target"]]
    indices = {
        name: header.index(name) if name in header else list(map(normalize_name, header)).index(normalize_name(name))
        for name in names
    }
    for line_number, row in rows:
        if len(row) <= max(indices.values()) or any(map(str.strip, row[len(header) :])):
            raise ValueError(f"{path}, line {line_number}: {len(row)} cells, but {len(header)} columns")
        yield line_number, {name: row[index] for name, index in indices.items()}


def read_inputs(path: str | Path, card: Json) -> dict[str, list[Any]]:
    """Return the values of each model input, from a file with the training file's separator and formats."""
    inputs: dict[str, list[Any]] = {column["name"]: [] for column in card["inputs"]}
    for line_number, record in read_records(path, card):
        for column in card["inputs"]:
            try:
                inputs[column["name"]].append(parse_cell(record[column["name"]], column, card["file"]["missing"]))
            except ValueError as error:
                raise ValueError(f"{path}, line {line_number}, column {column['name']!r}: {error}") from None
    return inputs


def run_model(inputs: dict[str, list[Any]], card: Json) -> dict[str, np.ndarray]:
    """Return the model's outputs by name: the prediction, and for classes also the probabilities."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))
    arrays = {
        column["name"]: np.array(inputs[column["name"]], object if column["type"] == "string" else np.float64)
        for column in card["inputs"]
    }
    if not (row_count := max(map(len, arrays.values()))):
        raise ValueError("There are no rows to predict")
    batches = [
        session.run(None, {name: array[start : start + BATCH_ROWS] for name, array in arrays.items()})
        for start in range(0, row_count, BATCH_ROWS)
    ]
    return {
        output.name: np.concatenate([batch[index] for batch in batches])
        for index, output in enumerate(session.get_outputs())
    }


def predict_file(path: str | Path) -> dict[str, np.ndarray]:
    card = load_card()
    return run_model(read_inputs(path, card), card)


def main() -> None:
    card = load_card()
    if len(sys.argv) < 2:
        inputs = {column["name"]: [column["example"]] for column in card["inputs"]}
        for name, values in run_model(inputs, card).items():
            print(name, values[0])
        return
    try:
        predictions, *probabilities = predict_file(sys.argv[1]).values()
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([card["target"], *(f"proba_{label}" for label in card["classes"])])
    writer.writerows(zip(predictions, *(column for matrix in probabilities for column in matrix.T), strict=True))


if __name__ == "__main__":
    main()
