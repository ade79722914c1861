"""Character classes and word tokenization for any script. Stored runs depend on these rules, so keep them."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stackrun.onnx.characters import Characters

Predicate = Callable[[str], bool]
# Character classes. Each is one letter, so that a regular expression can match the classes of a text.
LETTER, STANDALONE, MARK, IGNORED, APOSTROPHE, SEPARATOR = "LSMIA "
_UNSPACED_SCRIPTS = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf"  # Tai scripts, Balinese, Javanese
    "\u3005-\u312f\u31a0-\u31ff\uff66-\uff9f"  # kana, Bopomofo
    "\u3400-\ua48f\uf900-\ufaff\U00020000-\U0003ffff]"  # Han, Yi
)
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, as in the `token_pattern` of runs of formats 1 and 2.
LEGACY_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
# Variation selectors and the Arabic tatweel change only how a word is drawn, as do Unicode's format characters.
_PRESENTATION_CHARACTERS = re.compile("[\u0640\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_ZERO_WIDTH_SPACE = "\u200b"
_ASCII_WORD = re.compile("[0-9A-Za-z]+")
_WORD = re.compile("SM*|L[LM]*")
_DISPLAY_WORD = re.compile("(?:S[MI]*){1,2}|L[LMI]*(?:AL[LMI]*)*")
# The characters that `derive: shape` counts.
SHAPE_PREDICATES: dict[str, Predicate] = {
    "length": bool,
    "words": str.isspace,
    "capitals": str.isupper,
    "digits": str.isdigit,
    "punctuation": lambda character: unicodedata.category(character)[0] == "P",
    "symbols": lambda character: unicodedata.category(character)[0] == "S",
    "exclamations": lambda character: character in "!\uff01\xa1",
    "questions": lambda character: character in "?\uff1f\xbf\u061f",
}


def is_word_character(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def is_regex_word_character(character: str) -> bool:
    return character.isalnum() or character == "_"


def is_legacy_unspaced(character: str) -> bool:
    return bool(re.match(f"[{LEGACY_UNSPACED}]", character))


def classify_character(character: str) -> int:
    """Return the code point of the letter of the class of `character`.

    A STANDALONE character is a word by itself: a pictograph, or a letter of a script that has no word spaces.
    """
    category = unicodedata.category(character)
    if _PRESENTATION_CHARACTERS.match(character) or (category == "Cf" and character != _ZERO_WIDTH_SPACE):
        return ord(IGNORED)
    if category[0] in "LN":
        return ord(STANDALONE if _UNSPACED_SCRIPTS.match(character) else LETTER)
    if category[0] == "M":
        return ord(MARK)
    if category == "So":
        return ord(STANDALONE)
    return ord(APOSTROPHE if character in "'\u2019" else SEPARATOR)


class _ClassTable(dict[int, str]):
    """A table for `str.translate` that classifies each code point on first use."""

    def __missing__(self, code_point: int) -> str:
        return self.setdefault(code_point, chr(classify_character(chr(code_point))))


_CLASS_TABLE = _ClassTable()


def split_words(text: str) -> list[str]:
    """Return the words of `text`, with their combining marks and without IGNORED characters.

    A text with no word gives one empty token, so that no vocabulary is empty.
    """
    if text.isascii():
        return _ASCII_WORD.findall(text) or [""]
    classes = text.translate(_CLASS_TABLE)
    if IGNORED in classes:
        return split_words("".join(character for character in text if _CLASS_TABLE[ord(character)] != IGNORED))
    return [text[match.start() : match.end()] for match in _WORD.finditer(classes)] or [""]


def find_word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of words to show to a user. They keep apostrophes, and pair STANDALONE characters."""
    return (match.span() for match in _DISPLAY_WORD.finditer(text.translate(_CLASS_TABLE)))


def to_code_points(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the code points of the concatenated `texts`, and for each the index of its text."""
    points = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), np.uint32)
    return points, np.repeat(np.arange(len(texts), dtype=np.int32), [len(text) for text in texts])


def evaluate_predicates(points: np.ndarray, predicates: Sequence[Predicate]) -> list[np.ndarray]:
    """Return a mask of `points` for each of `predicates`, which is called once for each distinct character."""
    distinct = np.flatnonzero(np.bincount(points, minlength=1))
    table = np.zeros((len(predicates), points.max(initial=0) + 1), bool)
    table[:, distinct] = [[predicate(chr(point)) for point in distinct] for predicate in predicates]
    return [mask[points] for mask in table]


def to_tensor_characters(texts: Any) -> Characters:
    """Split the tensor `texts`, with every property that this module defines, so that a file needs only one table."""
    from stackrun.onnx.characters import Characters

    properties = (is_word_character, is_regex_word_character, is_legacy_unspaced, classify_character)
    return Characters.from_texts(texts, (*SHAPE_PREDICATES.values(), *properties))
