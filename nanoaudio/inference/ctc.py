"""Apply a CTC model: greedily or by beam search, with word times, and to align a transcript."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.blobs import fetch
from nanoaudio.blobs.identity import Sound, Sounds
from nanoaudio.console import InputError, say
from nanoaudio.corpora import Author, Clip, Corpus
from nanoaudio.inference import language, scoring, silence, sources, windows
from nanoaudio.inference.model import Audio, Model, Result, to_samples
from nanoaudio.inference.text import TextModel
from nanoaudio.search import viterbi
from nanoaudio.search.beam import BLANK, BeamSearch, Emissions
from nanoaudio.timing.sentences import find_sentences
from nanoaudio.timing.words import timed_words

LM_FLAGS = ("lm_order", "lm_weight", "word_bonus", "tune", "save_lm")
_SEARCH_FLAGS = ("beam", "lm", "hotwords", "hotword_bonus")
_TOP_SYMBOLS = 32  # kept of each frame
IMPOSSIBLE = -30  # the log-probability of a letter in silence


class CtcModel(Model):
    own_flags = (*TextModel.own_flags, *LM_FLAGS, *_SEARCH_FLAGS, "align", "min_score", "max_seconds", "audit")
    search: BeamSearch | None = None
    lm_clips: language.SourceClips | None = None  # those whose text the language model was built from
    tuned_on = Sounds()

    @property
    def frame_seconds(self) -> float:
        return self.network.encoder.hop / SAMPLE_RATE

    def use_search(
        self,
        lm: str | Path | None = None,
        hotwords: Iterable[str] = (),
        order: int = 3,
        corpus: Corpus | None = None,
        **weights: Any,
    ) -> None:
        """Decode by beam search from now on. `weights` are width, weight, word_bonus and hotword_bonus."""
        vocab = self.network.vocab
        phrases = language.spell_hotwords(hotwords, vocab)
        language_model, self.lm_clips = None, None
        if lm:
            language_model, self.lm_clips = language.open_model(Path(lm), vocab, order, corpus or Corpus())
        self.tuned_on = Sounds()
        self.search = BeamSearch(vocab.symbols, language_model, hotwords=phrases, **weights)

    def tune(self, source: str | Path, corpus: Corpus | None = None) -> dict[str, float]:
        """Choose the language model's weights on a source's validation split, or on all of it if it has no splits."""
        if not self.search or not self.search.lm:
            raise InputError("--tune sets the weights of a language model; give one with --lm")
        vocab = self.network.vocab
        labelled = sources.labelled(source, "val", corpus or Corpus())
        labelled.clips = [clip for clip in labelled.clips if clip.author == Author.PERSON]
        if not labelled.clips:
            raise InputError(f"{source}: corrected drafts lean towards a model; tune on clips transcribed without one")
        evaluation = scoring.evaluate([self], [self.emissions], labelled, trained_too=False)
        pairs = list(zip(evaluation.clips, evaluation.sounds, strict=True))
        n_in_lm = sum("language_model" in self.leaks(*pair) for pair in pairs)
        if n_in_lm:
            say(f"warning: the language model holds the text of {n_in_lm} of these clips, so it will be overrated")
        references = [vocab.normalise(clip.texts[0]) for clip in evaluation.clips]
        self.tuned_on = Sounds(evaluation.sounds)
        return language.tune(self.search, vocab, list(map(language.Example, evaluation.of_model(0), references)))

    def leaks(self, clip: Clip, sound: Sound) -> list[str]:
        ways = super().leaks(clip, sound)
        if sound in self.tuned_on:
            ways.append("tuning")
        if self.lm_clips and self.lm_clips.include(clip, sound):
            ways.append("language_model")
        return ways

    def align(
        self, audio: Audio, transcript: str, max_seconds: float = 30, sample_rate: int = SAMPLE_RATE
    ) -> list[Result]:
        """The transcript's sentences, each with `text` and, if it was found, `start`, `end` and `score`."""
        samples = to_samples(audio, sample_rate)
        seconds = len(samples) / SAMPLE_RATE
        (emissions,) = self.emissions([samples])
        return find_sentences(emissions, transcript, self.network.vocab, self.frame_seconds, seconds, max_seconds)

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        pairs = zip(self.emissions(recordings), recordings, strict=True)
        return [self.decode(emissions, len(audio) / SAMPLE_RATE) for emissions, audio in pairs]

    def decode(self, emissions: Emissions, seconds: float) -> Result:
        vocab = self.network.vocab
        if self.search:
            labels = self.search(emissions)
            tokens = list(viterbi.align(emissions, labels).values())
        else:
            tokens = viterbi.greedy(emissions)
        return {
            "text": vocab.decode([token.label for token in tokens]),
            "seconds": seconds,
            "words": timed_words(tokens, vocab, self.frame_seconds, seconds),
        }

    def emissions(self, recordings: list[np.ndarray]) -> list[Emissions]:
        """The frames of whole recordings. The network is not shown long stretches of hiss or silence.

        It hears the rest in one piece, since a lone cough between two pauses would be scaled up into words.
        """
        spans_of = [silence.sounding_spans(audio, self.network.encoder.hop) for audio in recordings]
        sounds = [silence.join(audio, spans) for audio, spans in zip(recordings, spans_of, strict=True)]
        each = zip(self._windowed(sounds), spans_of, recordings, strict=True)
        return [self._with_pauses(emissions, spans, len(audio)) for emissions, spans, audio in each]

    def _with_pauses(self, emissions: Emissions, spans: list[slice], n_samples: int) -> Emissions:
        """Put the frames of joined spans back at their times, with silence around them."""
        if spans == [slice(0, n_samples)]:
            return emissions
        hop = self.network.encoder.hop
        seams = np.cumsum([(span.stop - span.start) // hop for span in spans[:-1]], dtype=int)
        sounds = map(Emissions, np.split(emissions.log_p, seams), np.split(emissions.ids, seams))
        parts = []
        n_frames = 0
        for span, sound in zip(spans, sounds, strict=False):  # there may be no span
            pause = self._silence(span.start // hop - n_frames)
            parts += [pause, sound]
            n_frames += len(pause.ids) + len(sound.ids)
        parts.append(self._silence(self._n_frames(n_samples) - n_frames))
        return windows.concatenate(parts)

    def _windowed(self, recordings: list[np.ndarray]) -> list[Emissions]:
        """Run long recordings in overlapping windows, and join those so that each frame appears once."""
        return windows.overlapping(recordings, self.window_samples, self.network.encoder.hop, self._emit)

    def _emit(self, pieces: list[np.ndarray]) -> list[Emissions]:
        outputs = zip(pieces, self.in_batches(pieces, self._top_symbols), strict=True)
        return [output or self._silence(self._n_frames(len(piece))) for piece, output in outputs]

    def _top_symbols(self, audio: Tensor, lengths: Tensor) -> list[Emissions]:
        log_probs, n_frames = self.network(audio, lengths)  # (B, T, V)
        top = log_probs.topk(min(_TOP_SYMBOLS, log_probs.shape[2]))
        log_p = fetch(top.values).numpy()
        ids = fetch(top.indices.int()).numpy()
        return [Emissions(log_p[i, :n], ids[i, :n]) for i, n in enumerate(n_frames.tolist())]

    def _silence(self, n_frames: int) -> Emissions:
        """What silence emits: blanks, and a space among them."""
        vocab = self.network.vocab
        blank_first = np.arange(min(_TOP_SYMBOLS, len(vocab)), dtype=np.int32)
        ids = np.tile(blank_first, (max(0, n_frames), 1))
        log_p = np.where(ids == BLANK, 0, IMPOSSIBLE).astype(np.float32)
        if n_frames > 0:
            space = vocab.ids.get(" ", BLANK)
            ids[n_frames // 2] = (blank_first + space) % len(vocab)
        return Emissions(log_p, ids)
