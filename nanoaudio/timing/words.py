"""Words with their times."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import regex

from nanoaudio.alphabet import UNSPACED, Vocab
from nanoaudio.timing.viterbi import Token

# word, start, end, confidence and score; and space_before, where the script would mislead text_of().
Word = dict[str, Any]

# Where text with no spaces may be parted: before a letter that stands alone.
UNSPACED_BREAK = regex.compile(
    rf"""
    (?<![\p{{Logical_Order_Exception}}\u17d2\u1039\u200d])  # a vowel that is written first, or a mark that stacks
    (?!(?<=[\u0f40-\u0fbc]) \p{{Tibetan}})                  # a Tibetan syllable runs to its dot
    (?![\p{{M}}\p{{P}}ะาำๅๆະາຳໆーゃゅょャュョ])                # these lean on the letter before
    (?={UNSPACED.pattern})
    """,
    regex.VERBOSE,
)
_ENDS_UNSPACED = regex.compile(rf"{UNSPACED.pattern}[\p{{M}}\p{{P}}]*$")


def _usually_spaced(before: str, after: str) -> bool:
    return not (UNSPACED.match(after) and _ENDS_UNSPACED.search(before))


def _group(tokens: Sequence[Token], symbols: Sequence[str]) -> list[list[Token]]:
    """The tokens of each word, with any spaces before it."""
    groups: list[list[Token]] = [[]]
    last = ""  # the latest character of the word under way
    for token in tokens:
        symbol = symbols[token.label]
        if last and (symbol.startswith(" ") or UNSPACED_BREAK.match(last + symbol, pos=1)):
            groups.append([])
        groups[-1].append(token)
        last = symbol.strip()[-1:]
    return groups if last else groups[:-1]


def timed_words(tokens: Sequence[Token], vocab: Vocab, frame_seconds: float, seconds: float) -> list[Word]:
    """Group tokens into words. Confidence is the least probability of a word's symbols, and score their mean."""
    words: list[Word] = []
    for group in _group(tokens, vocab.symbols):
        letters = [token for token in group if vocab.symbols[token.label].strip()]
        word: Word = {
            "word": vocab.decode(token.label for token in letters),
            "start": min(round(letters[0].start * frame_seconds, 3), seconds),
            "end": min(round(letters[-1].end * frame_seconds, 3), seconds),
            "confidence": round(min(token.p for token in letters), 3),
            "score": round(fmean(token.p for token in letters), 3),
        }
        spaced = vocab.symbols[group[0].label].startswith(" ")
        if words and spaced != _usually_spaced(words[-1]["word"], word["word"]):
            word["space_before"] = spaced
        words.append(word)
    return words


def text_of(words: Sequence[Word]) -> str:
    """The words as they were written: with spaces between, but not within a script that has none."""
    parts = [word["word"] for word in words[:1]]
    for before, word in pairwise(words):
        if word.get("space_before", _usually_spaced(before["word"], word["word"])):
            parts.append(" ")
        parts.append(word["word"])
    return "".join(parts)


def join(words: Iterable[str]) -> str:
    """text_of, for words with no times."""
    return text_of([{"word": word} for word in words])
