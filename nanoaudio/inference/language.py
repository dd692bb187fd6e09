"""The language models that --lm names: ARPA files, texts, and the training transcripts of sources."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from nanoaudio import audiofiles, textfiles
from nanoaudio.alphabet import Vocab
from nanoaudio.blobs.identity import Sound, Sounds
from nanoaudio.console import InputError
from nanoaudio.corpora import Clip, Corpus, lists_clips
from nanoaudio.inference import sources
from nanoaudio.language import texts
from nanoaudio.search import arpa
from nanoaudio.search.language_model import TextModel
from nanoaudio.search.ngram import MAX_ORDER

_SAMPLE_LINES = 20  # these tell a table of clips from prose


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


def open_text(path: Path, vocab: Vocab, order: int, corpus: Corpus) -> tuple[TextModel, SourceClips | None]:
    """In the model's spelling. A source also tells which clips it was made of."""
    if not 1 <= order <= MAX_ORDER:
        raise InputError(f"a language model's order must be 1 to {MAX_ORDER}; 3 suits most text")
    if path.is_file() and arpa.is_arpa(path):
        return texts.from_arpa(path, vocab), None
    lines, clips = _read_text(path, corpus, vocab)
    return texts.from_sentences(texts.sentences_of(lines, vocab), vocab, order, path), clips
