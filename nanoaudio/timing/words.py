"""Words with their times."""

from collections.abc import Iterable, Sequence
from typing import Any

import regex

from nanoaudio.alphabet import UNSPACED, Vocab
from nanoaudio.timing.viterbi import Token

Word = dict[str, Any]  # word, start, end and confidence

UNSPACED_LETTER = regex.compile(rf"(?!\p{{M}}){UNSPACED.pattern}")
_NEEDLESS_SPACE = regex.compile(rf"(?<={UNSPACED.pattern}\p{{P}}*) (?={UNSPACED.pattern})")


def timed_words(tokens: Sequence[Token], vocab: Vocab, frame_seconds: float, seconds: float) -> list[Word]:
    """Group tokens into words. Confidence is that of a word's least certain symbol. Unspaced text goes by symbol."""
    groups: list[list[Token]] = [[]]
    for token in tokens:
        symbol = vocab.symbols[token.label]
        if symbol.startswith(" ") or UNSPACED_LETTER.match(symbol):
            groups.append([])
        if symbol.strip():
            groups[-1].append(token)

    def time_of(frame: int) -> float:
        return min(round(frame * frame_seconds, 3), seconds)

    return [
        {
            "word": vocab.decode(token.label for token in group),
            "start": time_of(group[0].start),
            "end": time_of(group[-1].end),
            "confidence": round(min(token.p for token in group), 3),
        }
        for group in groups
        if group
    ]


def join(words: Iterable[str]) -> str:
    """Put spaces between words, but not within a script that has none."""
    return _NEEDLESS_SPACE.sub("", " ".join(words))
