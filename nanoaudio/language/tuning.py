"""Choose how much a language model counts, on clips that were not trained on."""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nanoaudio.alphabet import Vocab, error_rates, is_unspaced
from nanoaudio.language import texts
from nanoaudio.search.beam import BeamSearch, Emissions

_WEIGHTS = (0.15, 0.3, 0.5, 0.7, 1.0, 1.5)
_WORD_BONUSES = (-1.0, 0.0, 1.0, 2.0, 3.5)
_ROUNDS = 2
_SEARCHED_CHARACTERS = 8000  # the search for weights uses about so much of the text, ...
_SEARCHED_DOUBTS = 30_000  # ... or less where the model is unsure: its time goes with the symbols that it must try
_HOPELESS_CER = 0.7  # no language model mends that, and the search would be very slow
_WORD_ERROR = 1 / 4  # what the word error rate counts for, beside the character error rate


class Example(NamedTuple):
    emissions: Emissions
    reference: str


class Weights(NamedTuple):
    weight: float = BeamSearch.weight
    word_bonus: float = BeamSearch.word_bonus


OFF = Weights(0.0, 0.0)  # with these the search decodes greedily


def rates_with(weights: Weights, search: BeamSearch, vocab: Vocab, examples: list[Example]) -> dict[str, float]:
    search.weight, search.word_bonus = weights
    hypotheses = [vocab.normalise(vocab.decode(search(example.emissions))) for example in examples]
    return error_rates([example.reference for example in examples], hypotheses)


def cost(weights: Weights, search: BeamSearch, vocab: Vocab, examples: list[Example]) -> float:
    rates = rates_with(weights, search, vocab, examples)
    has_words = not is_unspaced([example.reference for example in examples])
    return rates["cer"] + _WORD_ERROR * has_words * rates["wer"]


def _sample(search: BeamSearch, examples: list[Example]) -> list[Example]:
    n_characters = sum(len(example.reference) for example in examples)
    n_doubts = sum(int((example.emissions.log_p[:, 1:] >= search.min_log_p).sum()) for example in examples)
    excess = max(1, n_characters / _SEARCHED_CHARACTERS, n_doubts / _SEARCHED_DOUBTS)
    return examples[:: math.ceil(excess)]


def new_to(search: BeamSearch, vocab: Vocab, examples: list[Example]) -> list[Example]:
    """Those whose sentence the language model does not hold. The others would flatter it."""
    assert search.lm
    known = search.lm.texts
    return [example for example in examples if not texts.is_held(example.reference, known, vocab)]


def tune(search: BeamSearch, vocab: Vocab, examples: list[Example], prior_characters: int = 0) -> Weights:
    """Set the texts' shares, and set and return the weights. Neither the usual ones nor none do better on the examples.

    The best weights for a little text are partly chance, so they are averaged with the usual ones, which count for
    `prior_characters` of text.
    """
    assert search.lm
    choices = [OFF]
    new = new_to(search, vocab, examples)
    if rates_with(OFF, search, vocab, examples)["cer"] <= _HOPELESS_CER:
        choices.append(Weights())
        if n_characters := sum(len(example.reference) for example in new):
            search.lm = search.lm.fitted(texts.sentences_of([example.reference for example in new], vocab))
            best = _best_weights(search, vocab, _sample(search, new))
            blend = np.average([best, Weights()], 0, [n_characters, prior_characters])
            choices.append(Weights(*blend.round(2).tolist()))
    chosen = min(choices, key=partial(cost, search=search, vocab=vocab, examples=new or examples))
    search.weight, search.word_bonus = chosen
    return chosen


def _best_weights(search: BeamSearch, vocab: Vocab, examples: list[Example]) -> Weights:
    cost_of = cache(partial(cost, search=search, vocab=vocab, examples=examples))
    best = Weights()  # one setting at a time; of equals, the earlier stays
    for _ in range(_ROUNDS):
        best = min([best, *(Weights(weight, best.word_bonus) for weight in _WEIGHTS)], key=cost_of)
        best = min([best, *(Weights(best.weight, bonus) for bonus in _WORD_BONUSES)], key=cost_of)
    return best
