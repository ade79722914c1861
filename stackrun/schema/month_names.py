"""Rewrite the month names of any language as English abbreviations, with Babel's CLDR data."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import polars as pl

MONTH_ABBREVIATIONS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# These agree on every name, and load quickly. Loading all locales takes about a second.
_DEFAULT_LOCALES = ("en", "de", "fr", "es", "it", "pt", "nl")
_NOT_A_MONTH, _NUMBERED_MONTH = 0, 13  # a weekday or a word such as "de"; the word before a month's number
_HAN = "\u4e00-\u9fff"
_WORD = re.compile(rf"[{_HAN}]|[^\s\d\x00-@\[-`{{-\xbf\u060c\u2000-\u206f\u3000-\u303f{_HAN}]+")
_MAX_NUMBER_COUNT = 10  # in one date, with its time and its zone
_MAX_PATTERN_COUNT = 500  # that take part in the choice of locales

Phrase = tuple[str, ...]
Vocabulary = dict[Phrase, int]  # a month's number, `_NOT_A_MONTH` or `_NUMBERED_MONTH`


@dataclass(frozen=True)
class _Translation:
    pattern: str  # a date with 0 in place of each number
    months: frozenset[int]  # more than one if the locales disagree
    unknown_word_count: int


def find_month_locales(text: pl.Series) -> tuple[str, ...]:
    """Return the locales that explain most of the dates in `text`, or none if the default locales explain as many."""
    patterns = _to_patterns(text).unique(maintain_order=True).head(_MAX_PATTERN_COUNT).to_list()

    def is_explained(pattern: str, locale: str) -> bool:
        translation = _translate_pattern(pattern, locale, False)
        return translation is not None and not translation.unknown_word_count

    default_count = sum(any(is_explained(pattern, locale) for locale in _DEFAULT_LOCALES) for pattern in patterns)
    if default_count == len(patterns):
        return ()
    counts = Counter(
        locale for pattern in patterns for locale in _find_locales(pattern) if is_explained(pattern, locale)
    )
    best_count = max(counts.values(), default=0)
    return tuple(sorted(locale for locale, count in counts.items() if count == best_count > default_count))


def translate_month_names(text: pl.Series, locales: Sequence[str]) -> tuple[pl.Series, pl.Series]:
    """Return `text` with English month abbreviations and no weekdays, and whether each value is ambiguous.

    `locales` take precedence over other languages. A value with no month name, or an ambiguous one, becomes null. Each
    value's result is independent of the other values.
    """
    patterns = _to_patterns(text)
    distinct = patterns.unique()
    translations = [_choose_translation(pattern, tuple(locales)) for pattern in distinct]
    literals = [item.pattern.split("0") if item and len(item.months) == 1 else None for item in translations]
    indices = patterns.cast(pl.Enum(distinct)).to_physical()
    parts = pl.DataFrame(
        {"literals": pl.Series(literals, dtype=pl.List(pl.String))[indices], "numbers": text.str.extract_all("[0-9]+")}
    )
    interleaved = (
        pl.col(name).list.get(index, null_on_oob=True) for index in range(_MAX_NUMBER_COUNT) for name in parts.columns
    )
    translated = pl.when(pl.col("literals").is_not_null()).then(pl.concat_str(interleaved, ignore_nulls=True))
    is_ambiguous = pl.Series([bool(item and len(item.months) > 1) for item in translations], dtype=pl.Boolean)
    return parts.select(translated).to_series(), is_ambiguous[indices]


def has_unknown_words(text: pl.Series, locales: Sequence[str]) -> pl.Series:
    """Return a mask of the values that have a month name, and also a word that is not part of a date."""
    translations = (_choose_translation(pattern, tuple(locales)) for pattern in _to_patterns(text))
    return pl.Series([bool(item and item.unknown_word_count) for item in translations], dtype=pl.Boolean)


def _to_patterns(text: pl.Series) -> pl.Series:
    return text.str.replace_all("[0-9]+", "0")


@lru_cache(4096)
def _choose_translation(pattern: str, locales: tuple[str, ...]) -> _Translation | None:
    """Return the first translation that explains every word, or else the one that explains most."""

    def list_tiers() -> Iterator[tuple[Iterable[str], bool]]:
        yield from ((locales, False), (locales, True))
        yield from (([locale], False) for locale in _DEFAULT_LOCALES)
        yield from ((_find_locales(pattern), False), (_DEFAULT_LOCALES, True))

    best = None
    for tier_locales, allow_contractions in list_tiers():
        translations = [_translate_pattern(pattern, locale, allow_contractions) for locale in tier_locales]
        candidates = sorted(filter(None, translations), key=lambda item: item.unknown_word_count)
        if candidates and (best is None or candidates[0].unknown_word_count < best.unknown_word_count):
            count = candidates[0].unknown_word_count
            months = frozenset().union(*(item.months for item in candidates if item.unknown_word_count == count))
            best = _Translation(candidates[0].pattern, months, count)
            if not count:
                break
    return best


def _translate_pattern(pattern: str, locale: str, allow_contractions: bool) -> _Translation | None:
    """Return None if `pattern` has no month of `locale`. The time and what follows it are left unchanged."""
    vocabulary = _load_vocabulary(locale)
    date, *time = re.split("(0:0.*)", _normalize_text(pattern), maxsplit=1)
    matches = list(_WORD.finditer(date))
    words = tuple(match[0] for match in matches)
    output, month, unknown_word_count, index, offset = "", None, 0, 0, 0
    while index < len(words):
        phrase = next((words[index:end] for end in range(len(words), index, -1) if words[index:end] in vocabulary), ())
        meaning = vocabulary.get(phrase)
        if meaning is None and allow_contractions:
            meaning = _expand_contraction(words[index], vocabulary)
        end = index + (len(phrase) or 1)
        if meaning is None:
            unknown_word_count += not re.fullmatch("[a-z]{1,2}", words[index])  # an ordinal suffix, as in 1st
        else:
            output += date[offset : matches[index].start()] + ("", *MONTH_ABBREVIATIONS, "")[meaning].center(5)
            month, offset = meaning or month, matches[end - 1].end()
            offset += date[offset : offset + 1] == "."
        index = end
    if month is None:
        return None
    output = re.sub(r"\(\s*\)|(?<=\s)[-\s]*,|\u060c", " ", output + date[offset:] + "".join(time))
    if month == _NUMBERED_MONTH:
        output = re.sub(r"(?<=0)[-\s]+(?=0(?!:))", "/", output)
    return _Translation(" ".join(output.split()).strip(" ,-"), frozenset([month]), unknown_word_count)


def _expand_contraction(word: str, vocabulary: Vocabulary) -> int | None:
    """Return the one month whose name has the letters of `word` in order, for forms that CLDR lacks: Sept, Mrz."""
    if len(word) < 3:
        return None
    names = {" ".join(phrase): month for phrase, month in vocabulary.items() if month and phrase[0][0] == word[0]}
    months = {month for name, month in names.items() if name.startswith(word)}
    months = months or {month for name, month in names.items() if re.match(".*".join(map(re.escape, word)), name)}
    return months.pop() if len(months) == 1 else None


def _normalize_text(text: str) -> str:
    """Remove letter case, accents and direction marks. Upper case comes first, as it merges the two Turkish i."""
    decomposed = unicodedata.normalize("NFKD", text.upper())
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f\u200e\u200f]", "", decomposed)).lower()


def _split_words(text: str) -> Phrase:
    return tuple(_WORD.findall(_normalize_text(text)))


def _find_locales(pattern: str) -> list[str]:
    """Return the locales that have a month name which starts with a word of `pattern`."""
    locales_by_word = _index_locales()
    return sorted({locale for word in _split_words(pattern) for locale in locales_by_word.get(word, ())})


@cache
def _index_locales() -> dict[str, set[str]]:
    from babel import localedata

    locales_by_word: dict[str, set[str]] = defaultdict(set)
    previous_vocabularies: list[Vocabulary] = []
    for locale in sorted(localedata.locale_identifiers()):
        if "_" not in locale:  # Babel would keep 200 MB for all languages
            localedata.clear_caches()
            previous_vocabularies.clear()
        if (vocabulary := _load_vocabulary(locale)) not in previous_vocabularies:  # most regions add nothing
            previous_vocabularies.append(vocabulary)
            for word in {phrase[0] for phrase, month in vocabulary.items() if month}:
                locales_by_word[word].add(locale)
    return locales_by_word


@cache
def _load_vocabulary(locale_name: str) -> Vocabulary:
    from babel import Locale

    locale = Locale.parse(locale_name)
    widths = [(context, width) for context in ("format", "stand-alone") for width in ("wide", "abbreviated")]
    weekdays = [name for context, width in widths for name in locale.days[context][width].values()]
    return _build_vocabulary(
        frozenset(item for context, width in widths for item in locale.months[context][width].items()),
        frozenset([*weekdays, locale.eras["abbreviated"].get(1, "")]),
        frozenset(locale.date_formats[length].format for length in ("full", "long", "medium")),
    )


@cache
def _build_vocabulary(
    months: frozenset[tuple[int, str]], ignored_names: frozenset[str], date_formats: frozenset[str]
) -> Vocabulary:
    """`date_formats` are like "%(d)s de %(MMMM)s". Some attach a prefix or a case ending to the month's name."""
    formats = " ".join(sorted(date_formats))
    vocabulary: Vocabulary = {(word,): _NOT_A_MONTH for word in _split_words(re.sub(r"%\(\w+\)s", " ", formats))}
    vocabulary |= dict.fromkeys(map(_split_words, ignored_names), _NOT_A_MONTH)
    affixes = {("", ""), *re.findall(r"(\w*)\0(\w*)", re.sub(r"%\(\w+\)s", " ", re.sub(r"%\(MMM+\)s", "\0", formats)))}
    meanings: dict[Phrase, set[int]] = defaultdict(set)
    for month, name in months:
        for prefix, suffix in affixes:
            meanings[_split_words(prefix + name + suffix)].add(_NUMBERED_MONTH if re.search(r"\d", name) else month)
    vocabulary |= {phrase: months.pop() for phrase, months in meanings.items() if len(months) == 1}
    return {phrase: meaning for phrase, meaning in vocabulary.items() if phrase}
