"""Splits text in any script into the terms by which it is found."""

import functools
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator

import regex
import snowballstemmer  # type: ignore[import-untyped]

# These scripts put no space between words, or in Korean between a word and its particles.
_UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
)
_IN_A_WORD = r"[\p{L}\p{M}\p{N}]"
_RUNS = regex.compile(
    rf"([[{_UNSPACED}]&&{_IN_A_WORD}]+)|([{_IN_A_WORD}--[{_UNSPACED}]]+|\p{{Emoji_Presentation}})",
    regex.VERSION1,
)
# People often leave these out: accents, vowel points, and the selectors behind an emoji.
_OPTIONAL_MARKS = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}])\p{Mn}+|\p{Variation_Selector}"
)
_HAN = regex.compile(r"\p{Han}")
_LONGEST_TERM = 64
# Normalising can make text 18 times as long, so it is done a piece at a time.
_PIECES = regex.compile(r".{1,8192}\S{0,256}", regex.DOTALL)
# `preload_memory` searches for a user's whole message, whose question is at one of its ends.
_QUERY_END = 2000
# A novel has fewer. Past them, one pasted table would crowd its user's index out of the cache.
_MOST_TERMS, _MOST_DISTINCT_TERMS = 200_000, 20_000


def terms_of_entry(text: str) -> Counter[str]:
    terms = Counter[str]()
    for piece in _PIECES.finditer(text):
        found: list[str] = []
        for unspaced, word in _runs(piece[0]):
            found += [_stem(word[:_LONGEST_TERM])] if word else [*unspaced, *_pairs(unspaced)]
        terms.update(found)
        if len(terms) >= _MOST_DISTINCT_TERMS or terms.total() >= _MOST_TERMS:
            break
    return terms


def terms_of_query(text: str) -> list[str]:
    """Each once. One or two characters of an unspaced script are taken to be one word."""
    if len(text) > 2 * _QUERY_END:
        text = f"{text[:_QUERY_END]} {text[-_QUERY_END:]}"
    terms = []
    for unspaced, word in _runs(text):
        if word:
            terms.append(_stem(word[:_LONGEST_TERM]))
        elif len(unspaced) <= 2:
            terms.append(unspaced)
        else:
            terms += [*_pairs(unspaced), *_HAN.findall(unspaced)]
    return list(dict.fromkeys(terms))


def _runs(text: str) -> list[tuple[str, str]]:
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text).casefold()
        # The Turkish dotless i has the same capital as ours.
        text = text.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
        text = unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", text))
    return _RUNS.findall(text.lower())


def _pairs(run: str) -> Iterator[str]:
    return map("".join, itertools.pairwise(run))


@functools.lru_cache(maxsize=32768)
def _stem(word: str) -> str:
    # A stemmer has state, so threads cannot share one.
    stem: str = snowballstemmer.stemmer("english").stemWord(word)
    return stem
