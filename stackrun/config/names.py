"""Match the names and labels that users type to those in their files."""

import unicodedata
from collections.abc import Container, Sequence
from decimal import Decimal

BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "1"), 1) | dict.fromkeys(("false", "f", "no", "n", "0"), 0)


def clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip().strip("\ufeff")


def normalize_name(text: str) -> str:
    return " ".join(clean_text(text).casefold().split())


def find_name(name: str, names: Sequence[str]) -> str | None:
    """Return `name` if it is in `names`, or else the only one that differs just in case or whitespace, or None."""
    if name in names:
        return name
    matches = [candidate for candidate in names if normalize_name(candidate) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def parse_finite_float(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if abs(number) < float("inf") and "_" not in text else None


def find_label(label: str, labels: Sequence[str]) -> int | None:
    """Return the index of `label`, matched as in `find_name`, or by value: 1.0 matches 1 and true."""
    if (match := find_name(label, labels)) is not None:
        return labels.index(match)
    value = _parse_label_value(label)
    return next(
        (
            index
            for index, candidate in enumerate(labels)
            if value is not None and _parse_label_value(candidate) == value
        ),
        None,
    )


def _parse_label_value(label: str) -> float | Decimal | None:
    number = {"true": 1.0, "false": 0.0}.get(normalize_name(label), parse_finite_float(label))
    return Decimal(label) if number and abs(number) >= 2**53 else number  # float64 merges larger integers


def make_unique_name(name: str, taken: Container[object]) -> str:
    """Append underscores to `name` until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name
