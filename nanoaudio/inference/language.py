"""Bring a language model and hotwords to a recogniser's spelling, and tune their weights."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from nanoaudio import audiofiles, textfiles
from nanoaudio.alphabet import Vocab, error_rates, is_unspaced, space_out
from nanoaudio.blobs.identity import Sound, Sounds
from nanoaudio.console import InputError, counted, progress, say
from nanoaudio.corpora import Clip, Corpus, lists_clips
from nanoaudio.inference import sources
from nanoaudio.search import ngram
from nanoaudio.search.beam import BeamSearch, Emissions
from nanoaudio.search.ngram import MAX_ORDER, NGram

_SAMPLE_LINES = 20  # these tell a table of clips from prose
_MOST_FOREIGN = 0.5  # a language model with a larger share of words that the model cannot write is refused
_MOST_FOREIGN_UNSPACED = 0.95  # there, a small model knows few of the characters
_WEIGHTS = (0.1, 0.3, 0.5, 0.8, 1.1, 1.5)
_WORD_BONUSES = (-1.0, 0.0, 1.0, 2.0, 3.5)
_ROUNDS = 2
_SEARCH_CLIPS = 200  # the search for weights uses no more than these


class Example(NamedTuple):
    emissions: Emissions
    reference: str


def words_of(text: str, vocab: Vocab) -> list[str]:
    """A text's words as the search meets them. In a script with no spaces, each character is one."""
    return space_out(vocab.spell(vocab.normalise(text))).split()


def spell_hotwords(hotwords: Iterable[str], vocab: Vocab) -> list[str]:
    if isinstance(hotwords, str):
        hotwords = hotwords.split(",")
    phrases = [" ".join(words_of(phrase, vocab)) for phrase in hotwords]
    foreign = set("".join(phrases)) - set(" ".join(vocab.symbols))
    if foreign:
        raise InputError(f"--hotwords: the model cannot write {' '.join(sorted(foreign))}; respell the words")
    return phrases


def _read_arpa(path: Path, vocab: Vocab) -> NGram:
    changes = []

    def respell(word: str) -> str:
        form = vocab.normalise(word) or word
        if form != word:
            changes.append(f"{word} to {form}")
        return vocab.spell(form)

    lm = NGram.read(path, respell)
    if changes:
        say(f"{path}: changed the case or form of {counted(len(changes), 'word')} to the model's, such as {changes[0]}")
    return lm


def _names_audio(line: str) -> bool:
    suffixes = re.findall(r"\.\w+", line.lower())
    return not audiofiles.SUFFIXES.isdisjoint(suffixes)


class SourceClips:
    """The clips whose transcripts a language model was built from."""

    def __init__(self, labelled: sources.Labelled, vocab: Vocab) -> None:
        self.read = labelled.read
        self.normalise = vocab.normalise
        self.by_text = defaultdict(list)
        for clip in labelled.clips:
            self.by_text[vocab.normalise(clip.texts[0])].append(clip)
        self.sounds_of = cache(self._sounds_of)

    def _sounds_of(self, text: str) -> Sounds:
        sounds = []
        for clip in self.by_text.get(text, ()):
            with suppress(InputError):  # a language model needs no audio
                sounds.append(self.read(clip)[1])
        return Sounds(sounds)

    def include(self, clip: Clip, sound: Sound) -> bool:
        """The same sentence from another mouth is no leak. Only clips of the same text are decoded to tell."""
        text = self.normalise(clip.texts[0])
        is_listed = any((own.audio, own.start) == (clip.audio, clip.start) for own in self.by_text.get(text, ()))
        return is_listed or sound in self.sounds_of(text)


def _read_text(path: Path, corpus: Corpus, vocab: Vocab) -> tuple[list[str], SourceClips | None]:
    """The lines of a text file, or a source's training transcripts."""
    if not path.is_dir() and not lists_clips(path):
        lines = textfiles.read_lines(path, corpus.encoding)
        sample = lines[:_SAMPLE_LINES]
        rows = [line for line in sample if _names_audio(line)]
        if len(rows) <= len(sample) / 2:
            return lines, None
    labelled = sources.labelled(path, "train", corpus)
    return [clip.texts[0] for clip in labelled.clips], SourceClips(labelled, vocab)


def _check_alphabet(lm: NGram, vocab: Vocab, path: Path) -> None:
    letters = set("".join(vocab.symbols))
    foreign = sorted(word for word in lm.words if not letters.issuperset(word))
    if not foreign:
        return
    fault = f"{path}: the model cannot write {len(foreign)} of its {len(lm.words)} words, such as {foreign[-1]}"
    limit = _MOST_FOREIGN_UNSPACED if is_unspaced(foreign) else _MOST_FOREIGN
    if len(foreign) > limit * len(lm.words):
        raise InputError(f"{fault}; give text in the model's alphabet and case")
    say(f"warning: {fault}")


def open_model(path: Path, vocab: Vocab, order: int, corpus: Corpus) -> tuple[NGram, SourceClips | None]:
    """Read an ARPA file, or build from a text file or from a source's training transcripts, in the model's spelling."""
    if not 1 <= order <= MAX_ORDER:
        raise InputError(f"a language model's order must be 1 to {MAX_ORDER}; 3 suits most text")
    if path.is_file() and ngram.is_arpa(path):
        lm, clips = _read_arpa(path, vocab), None
    else:
        lines, clips = _read_text(path, corpus, vocab)
        sentences = [words_of(line, vocab) for line in lines]
        sentences = [words for words in sentences if words]
        if not sentences:
            raise InputError(f"{path}: it has no words; give an ARPA file, or text with a sentence on each line")
        lm = NGram.build(sentences, order)
    _check_alphabet(lm, vocab, path)
    return lm, clips


class _Weights(NamedTuple):
    weight: float
    word_bonus: float


def _errors(search: BeamSearch, weights: _Weights, vocab: Vocab, examples: list[Example]) -> tuple[float, float]:
    """The rate to minimise, and CER to break ties."""
    search.weight, search.word_bonus = weights
    references = [example.reference for example in examples]
    hypotheses = [vocab.normalise(vocab.decode(search(example.emissions))) for example in examples]
    rates = error_rates(references, hypotheses)
    return rates["cer" if is_unspaced(references) else "wer"], rates["cer"]


def tune(search: BeamSearch, vocab: Vocab, examples: list[Example]) -> dict[str, float]:
    """Set and return the best weight and word bonus. On these examples, neither the defaults nor no model beat them."""
    defaults = _Weights(BeamSearch.weight, BeamSearch.word_bonus)
    no_model = _Weights(0.0, 0.0)  # with these the search decodes greedily
    sample = examples[:: math.ceil(len(examples) / _SEARCH_CLIPS)]
    on_sample = cache(partial(_errors, search, vocab=vocab, examples=sample))
    on_all = on_sample
    if len(sample) < len(examples):
        on_all = cache(partial(_errors, search, vocab=vocab, examples=examples))

    best = defaults  # one setting at a time; of equals, the earlier stays
    for _ in progress(range(_ROUNDS), "tuning", _ROUNDS):
        best = min([best, *(_Weights(weight, best.word_bonus) for weight in _WEIGHTS)], key=on_sample)
        best = min([best, *(_Weights(best.weight, bonus) for bonus in _WORD_BONUSES)], key=on_sample)
    best = min([defaults, best, no_model], key=on_all)

    tuned, usual, without = (f"{on_all(weights)[0]:.2%}" for weights in (best, defaults, no_model))
    search.weight, search.word_bonus = best
    flags = f"--lm-weight {best.weight} --word-bonus {best.word_bonus}"
    errors = f"{tuned} wrong; {usual} with the defaults, {without} with no --lm"
    say(f"tuned on {counted(len(examples), 'clip')}: {flags} ({errors})")
    return best._asdict()
