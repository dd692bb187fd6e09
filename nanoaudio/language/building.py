"""A run's own language model: its training transcripts, mixed with any further text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from nanoaudio.alphabet import Vocab, is_unspaced
from nanoaudio.language import texts
from nanoaudio.language.texts import Sentence
from nanoaudio.search.beam import BeamSearch
from nanoaudio.search.language_model import LanguageModel, TextModel
from nanoaudio.search.ngram import NGram

_UNSPACED_ORDER = 5  # there a word is one character
_EVERY_TENTH = 10  # transcript is set aside to weigh the texts, until validation does that


def _sentences(transcripts: Iterable[str], vocab: Vocab) -> list[Sentence]:
    """A prompt that many people have read counts once, but a short phrase as often as it is said."""
    sentences = texts.sentences_of(transcripts, vocab)
    return list({" ".join(words) if len(words) > 2 else i: words for i, words in enumerate(sentences)}.values())


def _model_of(sentences: list[Sentence], order: int) -> TextModel:
    return TextModel(NGram.build(sentences or [[]], order))


def build(transcripts: list[str], files: Sequence[Path], held_out: list[str], vocab: Vocab) -> LanguageModel:
    """No sentence that is `held_out` gets in through the files."""
    order = _UNSPACED_ORDER if is_unspaced(transcripts) else texts.ORDER
    sentences = _sentences(transcripts, vocab)
    if not files:
        return LanguageModel([_model_of(sentences, order)])
    others = [texts.from_file(path.expanduser(), vocab, order, _sentences(held_out, vocab)) for path in files]
    rest = [words for i, words in enumerate(sentences) if i % _EVERY_TENTH]
    shares = LanguageModel([_model_of(rest, order), *others]).fitted(sentences[::_EVERY_TENTH]).shares
    return LanguageModel([_model_of(sentences, order), *others], shares)


def with_transcripts(model: LanguageModel, transcripts: list[str], vocab: Vocab) -> LanguageModel:
    """The same mixture, with these in place of its own."""
    own, *others = model.texts
    return LanguageModel([_model_of(_sentences(transcripts, vocab), own.words.order), *others], model.shares)


def expecting(search: BeamSearch, sentences: list[Sentence]) -> BeamSearch:
    """A search that also favours the words of these sentences."""
    return replace(search, hotwords={*search.hotwords, *(word for words in sentences for word in words)})
