"""What every kind of model does: read recordings, batch them by length, answer in order, and score."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE, blobs
from nanoaudio.alphabet import Rules, in_words
from nanoaudio.audiofiles import MAX_RATE, MIN_RATE, read_audio
from nanoaudio.audiofiles.silence import is_silent
from nanoaudio.blobs.identity import Sound, hash_samples
from nanoaudio.checkpoints import Checkpoint, digest
from nanoaudio.console import InputError, counted, progress, progress_bar, say, say_or_count
from nanoaudio.corpora import Clip, Corpus
from nanoaudio.data_record import DataRecord
from nanoaudio.inference import analysis, scoring, sources
from nanoaudio.inference.scoring import Evaluation
from nanoaudio.nn import hardware
from nanoaudio.nn.layers import Frames
from nanoaudio.training import feature_cache

Audio = str | Path | np.ndarray | Tensor  # a file, or mono samples in [-1, 1]
Result = dict[str, Any]
Work = Callable[[list[np.ndarray]], list[Any]]  # gives a result for each recording

_POOL_SECONDS = 300  # files are read this far ahead, to be batched by length, ...
_POOL_BATCHES = 8  # ... or far enough for this many batches
_WINDOW_SECONDS = (4, 20)  # the least and the most
_FEW_BATCHES = 10  # no more than these need no progress bar
_FEW_CLIPS = 3


def window_samples(clip_seconds: float) -> int:
    """How much audio a network is given at once: a little more than the clips that it was trained on."""
    return int(np.clip(1.25 * clip_seconds, *_WINDOW_SECONDS) * SAMPLE_RATE)


def to_samples(audio: Audio, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """16 kHz float32 samples. `sample_rate` is that of an array; a file states its own."""
    if isinstance(audio, (str, Path)):
        return read_audio(audio)
    if isinstance(audio, Tensor):
        audio = audio.detach().cpu()
    samples = np.asarray(audio)
    is_mono_float = samples.ndim == 1 and samples.dtype.kind == "f"
    if is_mono_float:
        samples = samples.astype(np.float32, copy=False)
    if not is_mono_float or not np.isfinite(np.einsum("i->", samples)):
        raise InputError("audio in memory must be one channel of finite floats; convert it, or give a file")
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise InputError(f"a sample_rate of {sample_rate} is outside {MIN_RATE} to {MAX_RATE}; give it in Hz")
    return samples if sample_rate == SAMPLE_RATE else soxr.resample(samples, sample_rate, SAMPLE_RATE)


def pooled(recordings: Iterable[np.ndarray], work: Work, pool_samples: float) -> Iterator[Any]:
    """Apply `work` to some minutes of recordings at a time, and yield its result for each."""
    pool = []
    n_samples = 0
    for audio in recordings:
        pool.append(audio)
        n_samples += len(audio)
        del audio  # or a long recording would outlive its pool
        if n_samples > pool_samples:
            yield from work(pool)
            pool = []
            n_samples = 0
    yield from work(pool)


class Model:
    """What infer.load() returns: a network, and how to apply it to recordings of any length."""

    own_flags: tuple[str, ...] = ()  # those of infer.py that not every kind of model takes
    writes_captions = False

    def __init__(
        self,
        name: str,
        network: Any,
        saved: Checkpoint,
        device: torch.device,
        precision: str,
        batch_seconds: float | None,
    ) -> None:
        """`saved` is the rest of the checkpoint that `network` came from."""
        self.name = name
        self.saved = saved
        self.data_record = DataRecord.of(saved)
        self.features: feature_cache.FeatureCache | None = None
        self.is_caching = False
        if network.encoder.has_frozen_bottom and saved.get("n_frozen", 0) >= feature_cache.ON_DISK_FROM_PARAMETERS:
            identity = saved["frozen"].removeprefix("frozen-").removesuffix(".pt")
            self.features = feature_cache.FeatureCache(self._lower_afresh, device, precision, 0, identity)
        self.network = network
        self.device = device
        self.precision = precision
        self.batch_samples = (batch_seconds or hardware.batch_seconds(device)) * SAMPLE_RATE
        self.pool_samples = max(_POOL_SECONDS * SAMPLE_RATE, _POOL_BATCHES * self.batch_samples)
        self.window_samples = window_samples(saved["clip_seconds"])

    @property
    def rules(self) -> Rules:
        """The choices of preprocess.py that it was trained under."""
        return self.network.options["rules"] if self.writes_captions else self.network.vocab.rules

    def transcribe(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> str:
        """The transcript, or the caption, of one recording."""
        (result,) = self.apply([audio], sample_rate)
        return result["text"]

    def apply(self, recordings: Iterable[Audio], sample_rate: int = SAMPLE_RATE) -> Iterator[Result]:
        """For each recording, in order: `text`, `seconds` and, from a CTC model, `words`."""
        if isinstance(recordings, (str, Path)):
            raise InputError(f"{recordings}: apply takes several recordings; put this one in a list, or use transcribe")
        return pooled(map(partial(to_samples, sample_rate=sample_rate), recordings), self.results, self.pool_samples)

    def for_each_clip(
        self, clips: list[Clip], read: Callable[[Clip], np.ndarray], work: Work
    ) -> Iterator[tuple[Clip, Any]]:
        """Each clip, in order, with the result of `work`. One that cannot be read is named, and gets None.

        They are read recording by recording, so that each is decoded once.
        """
        failed = set()

        def read_or_nothing(i: int) -> np.ndarray:
            try:
                return read(clips[i])
            except InputError as error:
                say_or_count(f"error: {error}")
                failed.add(i)
                return np.zeros(0, np.float32)

        def counted_work(pool: list[np.ndarray]) -> list[Any]:
            results = work(pool)
            bar.update(len(pool))  # all at once: the first alone would seem to have taken the whole pool's time
            return results

        order = sources.by_recording(clips)
        ready = {}
        n_given = 0
        with progress_bar("clips", len(clips), hidden=len(clips) <= _FEW_CLIPS) as bar:
            results = pooled(map(read_or_nothing, order), counted_work, self.pool_samples)
            for i, result in zip(order, results, strict=True):
                ready[i] = None if i in failed else result
                while n_given in ready:
                    yield clips[n_given], ready.pop(n_given)
                    n_given += 1

    def score(
        self, source: str | Path, split: str | None = None, details: int = 0, corpus: Corpus | None = None
    ) -> Result:
        """Score a labelled source: its test split if it has one, else its validation split, else all of it.

        Clips that the model was trained on are left out, unless `split` is "train".
        """
        return self.scores(self.evaluate(source, split, corpus or Corpus()), details)

    def evaluate(
        self, source: str | Path, split: str | None, corpus: Corpus, rivals: Sequence["Model"] = ()
    ) -> Evaluation:
        corpus.rules = self.rules
        labelled = sources.labelled(source, split or "test val", corpus, self.writes_captions, or_all=split is None)
        models = [self, *rivals]
        works: list[scoring.Work] = [model.texts_in_context for model in models]
        return scoring.evaluate(models, works, labelled, trained_too=split == "train")

    @property
    def decoder(self) -> str:
        """How it gets from frames to text, in words. What has only been tuned stands last, in brackets."""
        return "the network's own method"

    def scores(self, evaluation: Evaluation, details: int) -> Result:
        for model in evaluation.models:
            say(f"{model.name} is decoded by {model.decoder}")
        if len({model.decoder.partition("(")[0] for model in evaluation.models}) > 1:
            evaluation.warn("the two models are not decoded alike; --lm none compares them without language models")
        counts = {"clips": len(evaluation.clips), "skipped": evaluation.n_skipped}
        rates = self.compare(evaluation.clips, evaluation.of_model(0), details)
        if not self.writes_captions:
            say(f"on {counted(len(evaluation.clips), 'clip')}, {self.name} gets {in_words(rates)} wrong")
        return rates | counts | scoring.provenance(evaluation) | {"precision": self.precision, "decoder": self.decoder}

    def leaks(self, clip: Clip, sound: Sound) -> list[str]:
        """The ways, short of training, in which this model has met a clip."""
        met = {"pretraining": self.data_record.pretrained, "validation": self.data_record.validated}
        return [way for way, sounds in met.items() if sound in sounds]

    def texts_in_context(self, clips: list[np.ndarray], sounds: list[Sound]) -> list[str]:
        """Of clips whose places in their recordings are known."""
        return [result["text"] for result in self.results(clips)]

    def keep_features(self) -> None:
        """From now on, keep a large frozen encoder's output on disk, unless a GPU computes it, which is quicker.

        It is for commands, in which nothing changes a network once it is loaded.
        """
        if self.features and self.device.type == "cpu":
            with suppress(AttributeError):  # a class from a notebook has no file
                self.features.making = self._making()
            self.features.store.holds_on = False  # opened now, before any threads start
            self.is_caching = True

    def _making(self) -> str:
        """All but the frozen weights that decides the encoder's output: its code, its sizes and the arithmetic."""
        encoder = self.network.encoder
        names = {kind.__module__ for layer in encoder.modules() for kind in type(layer).__mro__[:-1]}
        names |= {name for name in sys.modules if name.startswith("nanoaudio.nn.")}
        code = [Path(str(sys.modules[name].__file__)).read_bytes() for name in sorted(names)]
        adapters = digest(self.saved["adapters"])
        arithmetic = self.precision, torch.__version__, torch.cpu.get_capabilities()
        return repr([code, encoder.config, adapters, arithmetic])

    def _lower_afresh(self, audio: Tensor, lengths: Tensor, *_: Any) -> Frames:
        return self.network.encoder.lower(audio, lengths)

    def lower(self, audio: Tensor, lengths: Tensor) -> Frames:
        """encoder.lower, from the cache if that is in use."""
        if not self.features:
            return self._lower_afresh(audio, lengths)
        if not self.is_caching:
            x, lengths = self._lower_afresh(audio, lengths)
            return x.half().float(), lengths  # rounded as the cache rounds it
        clips = [clip[:length].numpy() for clip, length in zip(audio, lengths, strict=True)]
        return self.features(audio, lengths, [hash_samples(clip).hex() for clip in clips])

    def compare(self, clips: list[Clip], texts: list[str], details: int) -> Result:
        """The scores of `texts` against the clips' own."""
        normalise = self.network.vocab.normalise
        return analysis.report(
            references=[normalise(clip.texts[0]) for clip in clips],
            hypotheses=[normalise(text) for text in texts],
            names=[clip.audio for clip in clips],
            speakers=[clip.speaker for clip in clips],
            details=details,
        )

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        """What apply() yields for each of these. Every kind of model has its own."""
        raise NotImplementedError

    def _n_frames(self, n_samples: int) -> int:
        return max(1, int(self.network.encoder.n_frames(torch.tensor(n_samples))))

    def in_batches(self, pieces: list[np.ndarray], compute: Callable[[Tensor, Tensor], list[Any]]) -> list[Any]:
        """`compute` on batches of like length; the results come in the pieces' order, with None for silence."""
        results: list[Any] = [None] * len(pieces)
        sounding = [i for i, piece in enumerate(pieces) if not is_silent(piece)]
        lengths = np.array([len(pieces[i]) for i in sounding])
        one_at_a_time = self.precision == "int8"  # it is as fast, and int8 would magnify what a batch does to rounding
        groups = blobs.group(lengths, 0 if one_at_a_time else self.batch_samples)
        batches = [[sounding[i] for i in group] for group in groups]

        def answer(members: list[int]) -> list[Any]:
            with torch.inference_mode(), hardware.autocast(self.device, self.precision):
                return compute(*blobs.pad_samples([pieces[i] for i in members], self.device))

        work = partial(blobs.in_halves_if_need_be, answer)
        answers = hardware.side_by_side(work, batches, self.device) if one_at_a_time else map(work, batches)
        if len(batches) > _FEW_BATCHES:
            answers = progress(answers, "batches", len(batches))
        for members, answered in zip(batches, answers, strict=True):
            for i, result in zip(members, answered, strict=True):
                results[i] = result
        hardware.wait_for(self.device)
        return results
