"""Apply a CTC model: greedily or by beam search, with word times, and to align a transcript."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from nanoaudio import SAMPLE_RATE, checkpoints
from nanoaudio.audiofiles import silence
from nanoaudio.blobs.identity import Sound, Sounds
from nanoaudio.blobs.passages import passages
from nanoaudio.console import InputError, counted, say
from nanoaudio.corpora import Author, Clip, Corpus
from nanoaudio.inference import scoring, sources, windows
from nanoaudio.inference.model import Audio, Model, Result, to_samples
from nanoaudio.inference.text import TextModel
from nanoaudio.language import building, lexicons, stored, texts, tuning
from nanoaudio.search import viterbi
from nanoaudio.search.beam import BLANK, TOP_SYMBOLS, BeamSearch, Emissions, emissions_of
from nanoaudio.search.language_model import LanguageModel
from nanoaudio.search.ngram import MAX_ORDER
from nanoaudio.timing import cuts, doubts
from nanoaudio.timing.edges import spread
from nanoaudio.timing.sentences import find_sentences
from nanoaudio.timing.words import timed_words

LM_FLAGS = ("lm_order", "lm_weight", "word_bonus", "tune", "save_lm")
_SEARCH_FLAGS = ("beam", "lm", "hotwords", "hotword_bonus")
IMPOSSIBLE = -30  # the log-probability of a letter in silence
NO_LM = "none"
Name = str | Path


class CtcModel(Model):
    own_flags = (*TextModel.own_flags, *LM_FLAGS, *_SEARCH_FLAGS, "align", "min_score", "max_seconds", "audit", "fill")
    tuned_on = Sounds()
    uses_own_lm = True
    given_weights: dict[str, Any] = {}

    @property
    def frame_seconds(self) -> float:
        return self.network.encoder.hop / SAMPLE_RATE

    @property
    def passage_seconds(self) -> float:
        return self.saved.get("passage_seconds", 0)

    @property
    def decoder(self) -> str:
        search = self.search
        if not search or search.is_off:
            return "greedy search, with no language model"
        hotwords = " and hotwords" if any(search.hotwords) else ""
        if not search.lm:
            return f"a beam search of width {search.width}, with no language model{hotwords}"
        which = "its own language model" if self.uses_own_lm else "the language model of --lm"
        if self.uses_own_lm and search.lm.texts != cast(LanguageModel, self.language.model).texts:
            which += " and the texts of --lm"
        weights = f"weight {search.weight:g}, word bonus {search.word_bonus:g}"
        return f"a beam search of width {search.width}, with {which}{hotwords} ({weights})"

    @cached_property
    def language(self) -> stored.Language:
        """What its run has stored beside it."""
        folder = checkpoints.folder_of(self.name)
        content = stored.read_content(folder) if folder else {}
        if not content:
            return stored.Language()
        if self.saved.get("run", content["run"]) != content["run"]:
            say(f"warning: the {stored.FILE} beside {self.name} belongs to another run, and is not used")
            return stored.Language()
        with checkpoints.interpreting_spec(self.name):
            return stored.language_of(content, self.saved)

    @cached_property
    def search(self) -> BeamSearch | None:
        """Until use_search is called: with the run's own language model, or else None for greedy decoding."""
        own = self.language
        return BeamSearch(self.network.vocab.symbols, own.model, **own.weights._asdict()) if own.model else None

    def use_search(
        self,
        lm: Name | Sequence[Name] | None = None,
        hotwords: Iterable[str] = (),
        order: int = texts.ORDER,
        corpus: Corpus | None = None,
        **weights: Any,
    ) -> None:
        """Decode by beam search from now on. `weights` are width, weight, word_bonus and hotword_bonus.

        `lm` is one or more texts to add to the run's own language model. "none" among them leaves that out.
        """
        vocab, corpus = self.network.vocab, corpus or Corpus()
        phrases = texts.spell_hotwords(hotwords, vocab, corpus.encoding)
        names = [lm] if isinstance(lm, (str, Path)) else list(lm or [])
        self.uses_own_lm = NO_LM not in names and bool(self.language.model)
        self.tuned_on = Sounds()
        self.given_weights = weights
        if NO_LM in names:
            own = stored.Language()
            with suppress(InputError):  # this is the way past a damaged one
                own = stored.Language(tier=self.language.tier)
            self.language = own
        opened = [self._open_text(Path(name), order, corpus) for name in names if name != NO_LM]
        model = building.with_further(self.language.model, opened)
        if self.language.model:
            weights = self.language.weights._asdict() | weights
        is_needed = model or phrases or weights or lm is None
        self.search = BeamSearch(vocab.symbols, model, hotwords=phrases, **weights) if is_needed else None

    def _open_text(self, path: Path, order: int, corpus: Corpus) -> Any:
        """A text, a dictionary, a release's folder with an ARPA file, or a source's training transcripts."""
        if not 1 <= order <= MAX_ORDER:
            raise InputError(f"a language model's order must be 1 to {MAX_ORDER}; 3 suits most text")
        path = next(chain(sorted(path.glob("*.arpa*")), path.glob("*gram*.bin"), [path]))
        if sources.is_source(path, corpus.encoding):
            try:
                transcripts = [clip.texts[0] for clip in sources.labelled(path, "train", corpus).clips]
                return texts.from_lines(transcripts, self.network.vocab, order, path)
            except InputError as error:
                if path.suffix.lower() not in (".csv", ".tsv"):
                    raise InputError(f"{error}; {lexicons.EXPORT}") from error
        return texts.from_file(path, self.network.vocab, order, encoding=corpus.encoding)

    @contextmanager
    def expecting(self, transcripts: list[str]) -> Iterator[None]:
        """Within it, the words and phrases of these transcripts are favoured. Weights that were given still hold."""
        usual, vocab = self.search, self.network.vocab
        if transcripts:
            search = building.expecting(usual or BeamSearch(vocab.symbols), transcripts, vocab)
            self.search = replace(search, **self.given_weights)
        try:
            yield
        finally:
            self.search = usual

    def examples(self, source: str | Path, corpus: Corpus) -> tuple[list[tuning.Example], list[Sound]]:
        """To tune on: a source's validation split, or all of it if it has no splits."""
        corpus.rules = self.rules
        labelled = sources.labelled(source, "val", corpus)
        labelled.clips = [clip for clip in labelled.clips if clip.author == Author.PERSON]
        if not labelled.clips:
            raise InputError(f"{source}: corrected drafts lean towards a model; tune on clips transcribed without one")
        evaluation = scoring.evaluate([self], [self.emissions_in_context], labelled, trained_too=False)
        references = [self.network.vocab.normalise(clip.texts[0]) for clip in evaluation.clips]
        return list(map(tuning.Example, evaluation.of_model(0), references)), evaluation.sounds

    def tune(self, source: str | Path, corpus: Corpus | None = None) -> dict[str, float]:
        """Choose the language model's weights on a source's validation split, or on all of it if it has no splits."""
        if not self.search or not self.search.lm:
            raise InputError("--tune sets the weights of a language model; give one with --lm")
        vocab = self.network.vocab
        examples, sounds = self.examples(source, corpus or Corpus())
        self.tuned_on = Sounds(sounds)
        if n_held := len(examples) - len(tuning.new_to(self.search, vocab, examples)):
            say(f"the language model holds the text of {n_held} of these clips, so the others choose its weights")
        without = tuning.rates_with(tuning.OFF, self.search, vocab, examples)["cer"]
        best = tuning.tune(self.search, vocab, examples)
        tuned = tuning.rates_with(best, self.search, vocab, examples)["cer"]
        flags = f"--lm-weight {best.weight} --word-bonus {best.word_bonus}"
        say(f"tuned on {counted(len(examples), 'clip')}: {flags} (CER {tuned:.2%}, and {without:.2%} with --lm none)")
        return best._asdict()

    def leaks(self, clip: Clip, sound: Sound) -> list[str]:
        ways = super().leaks(clip, sound)
        was_tuned_in_training = self.uses_own_lm and self.language.model and self.language.is_tuned
        if sound in self.tuned_on or (was_tuned_in_training and "validation" in ways):
            ways.append("tuning")
        known = self.search.lm.texts if self.search and self.search.lm else []
        if texts.is_held(clip.texts[0], known[1:] if self.uses_own_lm else known, self.network.vocab):
            ways.append("language_model")
        return ways

    def align(
        self, audio: Audio, transcript: str, max_seconds: float = 30, sample_rate: int = SAMPLE_RATE
    ) -> list[Result]:
        """The transcript's sentences, each with `text` and, if it was found, `start`, `end` and `score`."""
        samples = to_samples(audio, sample_rate)
        (emissions,) = self.emissions([samples])
        rows = find_sentences(
            emissions, [("", transcript)], self.network.vocab, self.frame_seconds, samples, max_seconds
        )
        return [{"text": row["text"]} if "unplaced" in row else row for row in rows]

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        return list(map(self.decode, self.emissions(recordings), recordings))

    def texts_in_context(self, clips: list[np.ndarray], sounds: list[Sound]) -> list[str]:
        return list(map(self.text_of, self.emissions_in_context(clips, sounds)))

    def tokens(self, emissions: Emissions) -> list[viterbi.Token]:
        if self.search:
            return list(viterbi.align(emissions, self.search(emissions)).values())
        return viterbi.greedy(emissions)

    def text_of(self, emissions: Emissions) -> str:
        labels = self.search(emissions) if self.search else [token.label for token in viterbi.greedy(emissions)]
        return self.network.vocab.decode(labels)

    def decode(self, emissions: Emissions, audio: np.ndarray) -> Result:
        vocab, seconds = self.network.vocab, len(audio) / SAMPLE_RATE
        tokens = self.tokens(emissions)
        words = timed_words(tokens, vocab, self.frame_seconds, seconds)
        own, lm = self.language, self.search.lm if self.search else None
        doubts.mark(words, own.doubt_weights, emissions, self.frame_seconds, lm, vocab)
        words = spread(words, audio)
        cuts.mark(words, own.cut_weights, own.cut_lengths, own.model, vocab)
        return {"text": vocab.decode([token.label for token in tokens]), "seconds": seconds, "words": words}

    def emissions_in_context(self, clips: list[np.ndarray], sounds: list[Sound]) -> list[Emissions]:
        """A model that was trained on passages hears a clip with its neighbours. Each word then goes to one of them."""
        filled = [i for i, clip in enumerate(clips) if len(clip)]
        runs = passages([sounds[i] for i in filled], self.passage_seconds)
        runs = [[filled[k] for k in run] for run in runs]
        runs += [[i] for i, clip in enumerate(clips) if not len(clip)]
        joined = [np.concatenate([clips[i] for i in run]) if len(run) > 1 else clips[run[0]] for run in runs]
        parts: dict[int, Emissions] = {}
        for run, emissions in zip(runs, self.emissions(joined), strict=True):
            ends = np.cumsum([len(clips[i]) for i in run[:-1]], dtype=int) // self.network.encoder.hop
            space = self.network.vocab.ids.get(" ", BLANK)
            parts.update(zip(run, windows.part_between_words(emissions, ends.tolist(), space), strict=True))
        return [parts[i] for i in range(len(clips))]

    def emissions(self, recordings: list[np.ndarray]) -> list[Emissions]:
        """The frames of whole recordings. The network is not shown long stretches of hiss or silence.

        It hears the rest in one piece, since a lone cough between two pauses would be scaled up into words.
        """
        hop = self.network.encoder.hop
        spans_of = [silence.sounding_spans(audio, hop) for audio in recordings]
        sounds = [silence.join(audio, spans) for audio, spans in zip(recordings, spans_of, strict=True)]
        wholes = []
        for joined, spans, audio in zip(self._in_pieces(sounds), spans_of, recordings, strict=True):
            seams = np.cumsum([(span.stop - span.start) // hop for span in spans[:-1]], dtype=int)
            parts = map(Emissions, np.split(joined.log_p, seams), np.split(joined.ids, seams))
            wholes.append(self._with_pauses(parts, spans, len(audio)))
        return wholes

    def _in_pieces(self, recordings: list[np.ndarray]) -> list[Emissions]:
        """Long recordings are cut at pauses, where a frame is left free for a space."""
        hop = self.network.encoder.hop
        n_spare_frames = self._n_frames(100 * hop) - 100  # which the encoder makes at the ends of a piece
        gap = max(0, 1 + n_spare_frames) * hop
        reach = windows.SURE_OF_A_PAUSE
        spans_of = [silence.quiet_spans(audio, self.window_samples, reach, hop, gap) for audio in recordings]
        pieces = [audio[span] for audio, spans in zip(recordings, spans_of, strict=True) for span in spans]
        emitted = iter(self._emit(pieces))
        return [self._with_pauses(emitted, spans, spans[-1].stop) for spans in spans_of]

    def _with_pauses(self, sounds: Iterator[Emissions], spans: list[slice], n_samples: int) -> Emissions:
        """Take the frames of each span from `sounds`, and put them at their time, with silence around them."""
        if spans == [slice(0, n_samples)]:
            return next(sounds)
        parts = []
        n_frames = 0
        for span in spans:
            pause = self._silence(span.start // self.network.encoder.hop - n_frames)
            sound = next(sounds)
            parts += [pause, sound]
            n_frames += len(pause.ids) + len(sound.ids)
        parts.append(self._silence(self._n_frames(n_samples) - n_frames))
        return windows.concatenate(parts)

    def _emit(self, pieces: list[np.ndarray]) -> list[Emissions]:
        outputs = zip(pieces, self.in_batches(pieces, self._top_symbols), strict=True)
        return [output or self._silence(self._n_frames(len(piece))) for piece, output in outputs]

    def _top_symbols(self, audio: Tensor, lengths: Tensor) -> list[Emissions]:
        states, n_frames = self.network.encoder.upper(*self.lower(audio, lengths))
        return emissions_of(self.network.emit(states[-1]), n_frames)

    def _silence(self, n_frames: int) -> Emissions:
        """What silence emits: blanks, and a space among them."""
        vocab = self.network.vocab
        blank_first = np.arange(min(TOP_SYMBOLS, len(vocab)), dtype=np.int32)
        ids = np.tile(blank_first, (max(0, n_frames), 1))
        log_p = np.where(ids == BLANK, 0, IMPOSSIBLE).astype(np.float32)
        if n_frames > 0:
            space = vocab.ids.get(" ", BLANK)
            ids[n_frames // 2] = (blank_first + space) % len(vocab)
        return Emissions(log_p, ids)
