"""Words with their times."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress, count, pairwise
from typing import Any

import regex

from nanoaudio.alphabet import UNSPACED, Vocab
from nanoaudio.search.viterbi import Token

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


@lru_cache(maxsize=1 << 16)
def _starts_a_word(before: str, symbol: str) -> bool:
    last = before.strip()[-1:]  # the latest character of the word under way
    return bool(last and (symbol.startswith(" ") or UNSPACED_BREAK.match(last + symbol, pos=1)))


def _group(symbols: list[str]) -> Iterable[tuple[int, int]]:
    """Where the symbols of each word start and end, with any spaces before it."""
    if not symbols:
        return []
    starts = list(compress(count(1), map(_starts_a_word, symbols, symbols[1:])))
    last_end = [len(symbols)] if symbols[-1].strip() else []
    return pairwise([0, *starts, *last_end])


def timed_word(text: str, tokens: Sequence[Token], frame_seconds: float) -> Word:
    """Confidence is the least probability of a word's symbols, and score their mean."""
    p = [token.p for token in tokens]
    return {
        "word": text,
        "start": _thousandths(tokens[0].start * frame_seconds),
        "end": _thousandths(tokens[-1].end * frame_seconds),
        "confidence": _thousandths(min(p)),
        "score": _thousandths(sum(p) / len(p)),
    }


def append_word(words: list[Word], word: Word, spaced: bool) -> None:
    if words and spaced != _usually_spaced(words[-1]["word"], word["word"]):
        word["space_before"] = spaced
    words.append(word)


def timed_words(tokens: Sequence[Token], vocab: Vocab, frame_seconds: float, seconds: float) -> list[Word]:
    """Group tokens into words."""
    symbols = [vocab.symbols[token.label] for token in tokens]
    words: list[Word] = []
    for first, end in _group(symbols):
        spaced = symbols[first].startswith(" ")
        while not symbols[first].strip():
            first += 1
        word = timed_word(vocab.join("".join(symbols[first:end])).strip(), tokens[first:end], frame_seconds)
        append_word(words, word if word["end"] <= seconds else shifted(word, 0, 0, seconds), spaced)
    return words


def shifted(word: Word, seconds: float, first: float, last: float) -> Word:
    """Later by so many seconds, but between `first` and `last`."""
    return word | {edge: min(max(_thousandths(word[edge] + seconds), first), last) for edge in ("start", "end")}


def _thousandths(number: float) -> float:
    return round(1000 * number) / 1000  # round(number, 3) goes through decimal digits, and takes four times as long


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
