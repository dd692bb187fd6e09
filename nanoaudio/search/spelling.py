"""How likely a run of letters is to be a word: what a word n-gram model backs off to for words that it lacks."""

import math
from collections.abc import Iterable
from functools import lru_cache

from nanoaudio.search.ngram import END, START, Gram, NGram

_MAX_WORDS = 30_000  # more would teach it little, and take long
_CACHED = 100_000


class Speller:
    """A character n-gram model of a list of words. Each counts once, for new words are like the rare ones."""

    def __init__(self, words: Iterable[str], order: int = 6) -> None:
        words = sorted(words)
        stride = math.ceil(len(words) / _MAX_WORDS)
        self._letters = NGram.build(words[:: max(1, stride)] or [""], order)
        self._after = lru_cache(_CACHED)(self._advance)

    def _advance(self, start: str) -> tuple[float, Gram]:
        """The log-probability of these first letters, and the context that they leave. A search adds one at a time."""
        if not start:
            return 0.0, (START,)
        so_far, context = self._after(start[:-1])
        log_p, context = self._letters.score(context, start[-1])
        return so_far + log_p, context

    def starting(self, start: str) -> float:
        """log P(a word starts so)."""
        return self._after(start)[0]

    def whole(self, word: str) -> float:
        """log P(word)."""
        so_far, context = self._after(word)
        return so_far + self._letters.score(context, END)[0]
