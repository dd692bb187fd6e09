"""A run's own language model: its training transcripts, mixed with any further text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from nanoaudio.alphabet import Vocab, is_unspaced
from nanoaudio.language import texts
from nanoaudio.language.texts import Sentence
from nanoaudio.search.beam import BeamSearch
from nanoaudio.search.language_model import LanguageModel, TextLm
from nanoaudio.search.ngram import NGram

_UNSPACED_ORDER = 5  # there a word is one character
_TEXTS_SHARE = 0.5  # of what is added to a run's own language model, until validation weighs them
_LISTS_SHARE = 0.15
_EXPECTING: dict[str, Any] = {"weight": 1.5, "word_bonus": 1.5, "letter_bonus": 1.3, "min_log_p": -8.0, "margin": 12.0}


def _sentences(transcripts: Iterable[str], vocab: Vocab) -> list[Sentence]:
    """A prompt that many people have read counts once, but a short phrase as often as it is said."""
    sentences = texts.sentences_of(transcripts, vocab)
    return list({" ".join(words) if len(words) > 2 else i: words for i, words in enumerate(sentences)}.values())


def _order_for(transcripts: list[str]) -> int:
    return _UNSPACED_ORDER if is_unspaced(transcripts) else texts.ORDER


def _model_of(sentences: list[Sentence], order: int) -> TextLm:
    return TextLm(NGram.build(sentences or [[]], order))


def build(transcripts: list[str], files: Sequence[Path], held_out: list[str], vocab: Vocab) -> LanguageModel:
    """No sentence that is `held_out` gets in through the files."""
    order = _order_for(transcripts)
    sentences = _sentences(transcripts, vocab)
    others = [texts.from_file(path.expanduser(), vocab, order, _sentences(held_out, vocab)) for path in files]
    return cast(LanguageModel, with_further(LanguageModel([_model_of(sentences, order)]), others))


def with_transcripts(model: LanguageModel, transcripts: list[str], vocab: Vocab) -> LanguageModel:
    """The same mixture, with these in place of its own."""
    own, *others = model.texts
    return LanguageModel([_model_of(_sentences(transcripts, vocab), own.words.order), *others], model.shares)


def with_further(model: LanguageModel | None, others: list[TextLm]) -> LanguageModel | None:
    """A list says only which words there are, so it gets a smaller share than a text."""
    if not (model and others):
        return LanguageModel(others) if others else model
    are_lists = all(text.words.order == 1 for text in others)
    return model.with_texts(others, _LISTS_SHARE if are_lists else _TEXTS_SHARE)


def expecting(search: BeamSearch, transcripts: list[str], vocab: Vocab) -> BeamSearch:
    """For the rest of the recordings that these transcripts are from. They tell so much that they count for more."""
    sentences = _sentences(transcripts, vocab)
    if not sentences:
        return search
    lm = with_further(search.lm, [_model_of(sentences, _order_for(transcripts))])
    return replace(search, lm=lm, **_EXPECTING) if search.lm else replace(search, lm=lm)
