"""The errors and warnings that users see, with each error's exit status, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class StackrunError(Exception):
    """The input was valid, but the work failed."""

    exit_status = 1


class InputError(StackrunError, ValueError):
    """Bad config, data or usage."""

    exit_status = 2


class GateError(StackrunError):
    """A quality gate failed."""

    exit_status = 3


class Notice(UserWarning):
    """A warning. Code identifies it by `kind`, never by `text`."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(kind, text)
        self.kind, self.text = kind, text

    def __str__(self) -> str:
        return self.text


def suggest_nearest(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that names the item of `valid` closest to `word`, or "" if none is close."""
    by_casefold = {name.casefold(): name for name in valid}
    matches = get_close_matches(str(word).casefold(), by_casefold, n=1)
    return f"Did you mean {by_casefold[matches[0]]!r}?" if matches else ""


def suggest(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that names the item of `valid` closest to `word`, or lists them if none is close."""
    names = {name.casefold(): name for name in valid}.values()
    return suggest_nearest(word, names) or f"Choose from: {format_list(names, 30)}."


def format_list(names: Iterable[object], max_count: int = 8) -> str:
    texts = [str(name) for name in names]
    more = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + more


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
