"""A language model with an open vocabulary: a mixture of texts, each known by its words and by how they are spelt."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import regex

from nanoaudio.search import arpa
from nanoaudio.search.ngram import END_ID, SPECIALS, UNKNOWN_ID, Context, NGram

State = tuple[Context, ...]  # one for each text

SPELLING_ORDER = 6
_MOST_SPELT_WORDS = 200_000  # more would teach it little, and take long
_CACHED = 100_000
_LAST_CHARACTER = "\U0010ffff"
_EM_ROUNDS = 30
_LEAST_SHARE = 0.02  # a validation set is small, and other speech may need the text that it does not
_TINY = 1e-300

# Marks that lean on a letter, and the parts of a Hangul syllable, can stand only after certain kinds of character.
_KINDS = regex.compile(
    r"""(?P<vowel_sign>\p{InSC=Vowel_Dependent}) | (?P<virama>\p{InSC=Virama}|\p{InSC=Invisible_Stacker})
    | (?P<mark>\p{M}) | (?P<lead>\p{HST=L}) | (?P<vowel>\p{HST=V}) | (?P<tail>\p{HST=T})
    | (?P<edge>\ ) | (?P<whole_vowel>\p{InSC=Vowel_Independent}) | (?P<letter>.)""",
    regex.VERBOSE | regex.DOTALL,
)
_FREE_KINDS = {"edge", "whole_vowel", "letter"}


@lru_cache(_CACHED)
def _kind_of(character: str) -> str:
    return _KINDS.match(character).lastgroup  # type: ignore[union-attr, return-value]


class TextLm:
    """One text: an n-gram model of its words and, for those that it lacks, one of their letters."""

    def __init__(self, words: NGram, letters: NGram | None = None) -> None:
        """Each word counts once for the letters, since new words are like the rare ones."""
        stride = math.ceil(len(words.words) / _MOST_SPELT_WORDS) or 1
        self.words = words
        self.letters = letters or NGram.build(words.words[::stride] or [""], SPELLING_ORDER)
        unigrams = np.exp(words.levels[0].log_p.astype(float))
        self._p_unknown = float(unigrams[UNKNOWN_ID])
        self._p_before = np.append(0, unigrams[len(SPECIALS) :].cumsum()).data  # of all the earlier words
        self._spelt = lru_cache(_CACHED)(self._spell)

    def _spell(self, start: str) -> tuple[float, Context]:
        """The probability of these first letters, and the context that they leave. A search adds one at a time."""
        if not start:
            return 1.0, self.letters.start
        p, context = self._spelt(start[:-1])
        log_p, context = self.letters.score(context, self.letters.id_of(start[-1]))
        return p * math.exp(log_p), context

    def p_starting(self, start: str) -> float:
        """That a word starts so, whatever comes before it."""
        first = bisect_left(self.words.words, start)
        last = bisect_left(self.words.words, start + _LAST_CHARACTER, first)
        return self._p_before[last] - self._p_before[first] + self._p_unknown * self._spelt(start)[0]

    def p_word(self, context: Context, word: str, least_spelling: float = 0) -> tuple[float, Context]:
        """P(word | context), and the next word's context."""
        for end in range(1, len(word), 100):  # or a long word would recurse too deep
            self._spelt(word[:end])
        p_letters, letters = self._spelt(word)
        p_spelling = p_letters * math.exp(self.letters.score(letters, END_ID)[0])
        log_p, next_context = self.words.score(context, UNKNOWN_ID)
        p = math.exp(log_p) * max(p_spelling, least_spelling)
        if (token := self.words.id_of(word)) != UNKNOWN_ID:
            log_p, next_context = self.words.score(context, token)
            p += math.exp(log_p)
        return p, next_context

    def neighbours(self) -> set[tuple[str, str]]:
        """The kinds of character that stand side by side in its words. A space stands for a word's edge."""
        characters = [" "] * len(SPECIALS) + self.letters.words
        before, after = np.divmod(self.letters.levels[1].keys, self.letters.n_tokens)
        return {(_kind_of(characters[a]), _kind_of(characters[b])) for a, b in zip(before, after, strict=True)}


class LanguageModel:
    """Scores are natural logs."""

    def __init__(self, texts: Sequence[TextLm], shares: Sequence[float] | None = None) -> None:
        self.texts = list(texts)
        self.shares = list(shares or [1 / len(texts)] * len(texts))
        self.start: State = tuple(text.words.start for text in texts)
        self._neighbours = set().union(*(text.neighbours() for text in texts))
        self.score = lru_cache(_CACHED)(self._score)
        self.starting = lru_cache(_CACHED)(self._starting)
        self.n_impossible = lru_cache(_CACHED)(self._n_impossible)

    def _mixed(self, probabilities: Iterable[float]) -> float:
        return math.log(_TINY + sum(share * p for share, p in zip(self.shares, probabilities, strict=True)))

    def _each_text(self, state: State, word: str, least_spelling: float = 0) -> tuple[tuple[float, ...], State]:
        pairs = zip(self.texts, state, strict=True)
        probabilities, contexts = zip(*(text.p_word(context, word, least_spelling) for text, context in pairs))  # noqa: B905
        return probabilities, contexts

    def _score(self, state: State, word: str, least_spelling: float = 0) -> tuple[float, State]:
        """Of a word after a state, and the next state. A word that is vouched for has a `least_spelling`."""
        probabilities, state = self._each_text(state, word, least_spelling)
        return self._mixed(probabilities), state

    def _starting(self, start: str) -> float:
        return self._mixed(text.p_starting(start) for text in self.texts)

    def knows(self, word: str) -> bool:
        return any(text.words.id_of(word) != UNKNOWN_ID for text in self.texts)

    def with_texts(self, texts: Sequence[TextLm], share: float) -> "LanguageModel":
        """Further texts, which have that share between them."""
        shares = [own * (1 - share) for own in self.shares] + [share / len(texts)] * len(texts)
        return LanguageModel([*self.texts, *texts], shares)

    def ending(self, state: State) -> float:
        pairs = zip(self.texts, state, strict=True)
        return self._mixed(math.exp(text.words.score(context, END_ID)[0]) for text, context in pairs)

    def _n_impossible(self, characters: str) -> int:
        """How many neighbours among these are of kinds that the script binds, and that no text has side by side."""
        pairs = pairwise(map(_kind_of, characters))
        return sum(pair not in self._neighbours and not _FREE_KINDS.issuperset(pair) for pair in pairs)

    def fitted(self, sentences: Iterable[Sequence[str]]) -> "LanguageModel":
        """With the shares that make these sentences likeliest, by expectation-maximisation."""
        rows = []
        for sentence in sentences:
            state = self.start
            for word in sentence:
                probabilities, state = self._each_text(state, word)
                rows.append(probabilities)
        p = np.array(rows or [tuple(self.shares)]) + _TINY  # (words, texts)
        shares = np.full(len(self.texts), 1 / len(self.texts))
        for _ in range(_EM_ROUNDS):
            credit = shares * p
            shares = (credit / credit.sum(1, keepdims=True)).mean(0)
        shares = shares.clip(min=_LEAST_SHARE)
        return LanguageModel(self.texts, (shares / shares.sum()).tolist())

    def as_one(self) -> NGram:
        """The texts' models of words as one. It has all their n-grams, and backs off so that each context sums to 1."""
        if len(self.texts) == 1:
            return self.texts[0].words
        grams: set[tuple[str, ...]] = set()
        for text in self.texts:
            names = [*SPECIALS, *text.words.words]
            grams.update(tuple(names[i] for i in ids) for level in text.words.grams() for ids in level.tolist())

        @lru_cache(_CACHED)
        def log_p(gram: tuple[str, ...]) -> float:
            return self._mixed(_p_in(text.words, gram) for text in self.texts)

        listed: dict[tuple[str, ...], np.ndarray] = defaultdict(lambda: np.zeros(2))  # here, and after backing off
        for gram in grams:
            if len(gram) > 1:
                listed[gram[:-1]] += np.exp([log_p(gram), log_p(gram[1:])])
        entries = arpa.Entries()
        for gram in sorted(grams):
            left, left_below = (1 - listed.get(gram, np.zeros(2))).clip(min=1e-9)
            entries.add(gram, log_p(gram), math.log(left / left_below))
        return entries.model()


def _p_in(model: NGram, gram: Sequence[str]) -> float:
    """Of an n-gram's last word after the others. A word that the model lacks gets nothing."""
    context: Context = ()
    for word in gram:
        token = SPECIALS.index(word) if word in SPECIALS else model.id_of(word)
        log_p, context = model.score(context, token)
    return math.exp(log_p) if token != UNKNOWN_ID or word in SPECIALS else 0
