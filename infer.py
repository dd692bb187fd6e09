"""Apply a trained model to audio files, or score it.

    python infer.py MODEL AUDIO... [--format text|jsonl|srt|vtt]
    python infer.py MODEL --score SOURCE [--details]
    python infer.py MODEL AUDIO... --lm TEXT_OR_ARPA [--tune SOURCE] [--hotwords a,b]
    python infer.py MODEL RECORDING --align TRANSCRIPT > clips.jsonl

MODEL is a run folder, a checkpoint, or a Hugging Face name or folder. AUDIO is a file, a folder or a list of files.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio import (
    analysis,
    audiofiles,
    beam,
    devices,
    int8,
    models,
    ngram,
    plots,
    preprocess,
    storage,
    textfiles,
    timing,
    train_caption,
    train_diffusion,
)
from nanoaudio.console import InputError, command, progress, say
from nanoaudio.corpora import TABLES, Clip, Corpus

Audio = str | Path | np.ndarray | Tensor  # a file, or 16 kHz mono samples in [-1, 1]
Result = dict[str, Any]
subtitles = timing.subtitles
_RATE = preprocess.SAMPLE_RATE
_PRECISIONS = ["fp32", "bf16", "fp16", "int8"]
_TOP_SYMBOLS = 32
_POOL_SECONDS = 300  # files are read this far ahead, to be batched by length


def _samples(audio: Audio) -> np.ndarray:
    if isinstance(audio, (str, Path)):
        return preprocess.read_audio(audio)
    samples = np.asarray(audio.detach().cpu() if isinstance(audio, Tensor) else audio)
    if samples.ndim != 1 or samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise InputError("audio in memory must be one channel of finite floats at 16 kHz; convert it, or give a file")
    return samples.astype(np.float32, copy=False)


def _is_silent(audio: np.ndarray) -> bool:
    return len(audio) < preprocess.MIN_SECONDS * _RATE or np.ptp(audio) < 2 * preprocess.SILENCE


class Model:
    """What load() returns: a network, and how to apply it to recordings of any length."""

    def __init__(self, network: Any, saved: Result, device: str, batch_seconds: float | None, precision: str) -> None:
        network.load_state_dict(saved.pop("weights"))
        self.device, self._precision = devices.pick_device(device), precision
        self.network = network.to(self.device).eval().requires_grad_(False)
        if precision == "int8":
            int8.quantise(network.encoder)
        self._budget = (batch_seconds or (20 if self.device.type == "cpu" else 300)) * _RATE
        self._window = int(min(20, max(4, 1.25 * saved["clip_seconds"])) * _RATE)  # about what it was trained on

    def transcribe(self, audio: Audio) -> str:
        """The transcript, or the caption, of one recording."""
        return str(next(self.apply([audio]))["text"])

    def apply(self, recordings: Iterable[Audio]) -> Iterator[Result]:
        """For each recording, in order: `text`, `seconds` and, from a CTC model, `words`."""
        pool: list[np.ndarray] = []
        for audio in recordings:
            pool.append(_samples(audio))
            del audio  # or a long recording would outlive its pool
            if sum(map(len, pool)) > _POOL_SECONDS * _RATE:
                yield from self._results(pool)
                pool = []
        yield from self._results(pool)

    def score(
        self, source: str | Path, split: str | None = None, details: int = 0, corpus: Corpus | None = None
    ) -> Result:
        """Score a labelled source: its test split if it has one, else its validation split, else all of it."""
        corpus = corpus or Corpus()
        clips, read = _labelled(source, split or "test val", corpus, isinstance(self, _Captioner), split is None)
        scored = [(clip, result) for clip, result in _each(self, clips, read) if result]
        if not scored:
            raise InputError(f"{source}: none of its audio could be read; mend the faults above")
        scores = self._scores([clip for clip, _ in scored], [result["text"] for _, result in scored], details)
        splits = {"", *(clip.split for clip in clips)}  # a fault in another split takes nothing from this score
        unlisted = sum(split == "all" or name in splits for name in corpus.skipped_splits)
        return scores | {"clips": len(scored), "skipped": len(clips) - len(scored) + unlisted}

    def _scores(self, clips: list[Clip], texts: list[str], details: int) -> Result:
        normalise = self.network.vocab.normalise
        references, names = [normalise(clip.texts[0]) for clip in clips], [clip.audio for clip in clips]
        return analysis.report(references, list(map(normalise, texts)), names, [c.speaker for c in clips], details)

    def _results(self, recordings: list[np.ndarray]) -> list[Result]:
        raise NotImplementedError

    def _batched(self, pieces: list[np.ndarray], compute: Callable[[Tensor, Tensor], list[Any]]) -> list[Any]:
        """`compute` on batches of like length; the results come in the pieces' order, with None for silence."""
        results: list[Any] = [None] * len(pieces)
        sounding = np.array([i for i, piece in enumerate(pieces) if not _is_silent(piece)], int)
        groups = preprocess.group(np.array([len(pieces[i]) for i in sounding]), self._budget)
        for members in progress(groups, "batches", len(groups)) if len(groups) > 30 else groups:
            with torch.inference_mode(), devices.autocast(self.device, self._precision):
                batch = preprocess.pad([torch.tensor(pieces[i]) for i in sounding[members]], self.device)
                for i, result in zip(sounding[members], compute(*batch), strict=True):
                    results[i] = result
        return results


class _Ctc(Model):
    search: beam.BeamSearch | None = None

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
        hotwords = hotwords.split(",") if isinstance(hotwords, str) else hotwords
        words = [" ".join(train_caption.split(vocab.normalise(phrase))) for phrase in hotwords]
        if foreign := set("".join(words)) - set(" ".join(vocab.symbols)):
            raise InputError(f"--hotwords: the model cannot write {' '.join(sorted(foreign))}; respell the words")
        language_model = _language_model(Path(lm), vocab, order, corpus or Corpus()) if lm else None
        self.search = beam.BeamSearch(vocab.symbols, language_model, hotwords=words, **weights)

    def tune(self, source: str | Path, corpus: Corpus | None = None) -> dict[str, float]:
        """Choose the language model's weights on a source's validation split, or on all of it if it has no splits."""
        if not self.search or not self.search.lm:
            raise InputError("--tune sets the weights of a language model; give one with --lm")
        search, vocab = self.search, self.network.vocab
        clips, read = _labelled(source, "val", corpus or Corpus(), False, True)
        clips = clips[:: math.ceil(len(clips) / 300)]
        emissions, wanted = self._emissions(list(map(read, clips))), [vocab.normalise(c.texts[0]) for c in clips]
        unit = "cer" if preprocess.is_unspaced(wanted) else "wer"
        grid = list(product((0.1, 0.3, 0.5, 0.8, 1.1, 1.5), (-1.0, 0.0, 1.0, 2.0, 3.5)))
        rates = {}
        for search.weight, search.word_bonus in progress(grid, "tuning", len(grid)):
            scores = preprocess.error_rates(wanted, [vocab.decode(search(frames)) for frames in emissions])
            rates[search.weight, search.word_bonus] = scores[unit], scores["cer"]
        search.weight, search.word_bonus = best = min(grid, key=lambda pair: (rates[pair], math.dist(pair, (0.5, 1))))
        say(f"tuned on {len(clips)} clips: --lm-weight {best[0]} --word-bonus {best[1]} ({unit} {rates[best][0]:.4f})")
        return {"weight": best[0], "word_bonus": best[1]}

    def align(self, audio: Audio, transcript: str, max_seconds: float = 30) -> list[Result]:
        """The transcript's sentences, each with `text` and, if it was found, `start`, `end` and `score`."""
        samples, frame = _samples(audio), self.network.encoder.hop / _RATE
        (emissions,) = self._emissions([samples])
        return timing.sentences(emissions, transcript, self.network.vocab, frame, len(samples) / _RATE, max_seconds)

    def _top_symbols(self, audio: Tensor, lengths: Tensor) -> list[beam.Emissions]:
        log_probs, lengths = self.network(audio, lengths)
        log_p, ids = log_probs.topk(min(_TOP_SYMBOLS, log_probs.shape[2]))
        log_p, ids = log_p.cpu().numpy(), ids.int().cpu().numpy()
        return [beam.Emissions(log_p[i, :n], ids[i, :n]) for i, n in enumerate(lengths.tolist())]

    def _pause(self, n_samples: int) -> beam.Emissions:
        """What silence emits: blanks, and a space among them."""
        vocab, n_frames = self.network.vocab, max(1, int(self.network.encoder.n_frames(torch.tensor(n_samples))))
        ids = np.tile(np.arange(min(_TOP_SYMBOLS, len(vocab)), dtype=np.int32), (n_frames, 1))
        log_p = np.where(ids == 0, 0, -30).astype(np.float32)
        ids[n_frames // 2] = (ids[0] + vocab.ids.get(" ", 0)) % len(vocab)
        return beam.Emissions(log_p, ids)

    def _emissions(self, recordings: list[np.ndarray]) -> list[beam.Emissions]:
        """Run long recordings in overlapping windows, and join those so that each frame appears once."""
        hop = self.network.encoder.hop
        size = self._window // hop  # in frames, as are the starts
        starts, pieces = [], []
        for audio in recordings:
            spare = len(audio) // hop - size
            n_windows = 1 if spare <= size else math.ceil(spare / (0.7 * size)) + 1
            starts.append(np.linspace(0, spare, n_windows).round().astype(int).tolist())
            pieces += [audio[at * hop : None if at == starts[-1][-1] else (at + size) * hop] for at in starts[-1]]
        outputs = self._batched(pieces, self._top_symbols)
        windows = (output or self._pause(len(piece)) for output, piece in zip(outputs, pieces, strict=True))
        return [_stitch([next(windows) for _ in places], places) for places in starts]

    def _results(self, recordings: list[np.ndarray]) -> list[Result]:
        vocab, frame, results = self.network.vocab, self.network.encoder.hop / _RATE, []
        for audio, emissions in zip(recordings, self._emissions(recordings), strict=True):
            search = self.search
            tokens = list(timing.align(emissions, search(emissions)).values()) if search else timing.greedy(emissions)
            text, seconds = vocab.decode(token.label for token in tokens), len(audio) / _RATE
            words = timing.words(tokens, vocab.symbols, frame, seconds)
            results.append({"text": text, "seconds": seconds, "words": words})
        return results


def _stitch(windows: list[beam.Emissions], starts: list[int]) -> beam.Emissions:
    """Pass from each window to the next amid their overlap, where the two have agreed for longest."""
    seams = [0]
    for left, right, a, b in zip(windows, windows[1:], starts, starts[1:], strict=False):
        overlap = len(left.ids) - (b - a)
        disagree = left.ids[b - a :, 0] != right.ids[:overlap, 0]
        cost = np.convolve(disagree, np.ones(7), "same") + 2 * np.abs(np.linspace(-1, 1, overlap))
        seams.append(max(seams[-1], b + int(cost.argmin())))
    spans = [slice(a - at, b - at) for at, a, b in zip(starts, seams, [*seams[1:], sys.maxsize], strict=True)]
    return beam.Emissions(
        *(np.concatenate([w[k][span] for w, span in zip(windows, spans, strict=True)]) for k in (0, 1))
    )


class _Diffusion(Model):
    sampler = train_diffusion.Sampler()
    watch: Callable[[str], None] | None = None

    def use_sampler(self, **settings: Any) -> None:
        """Change any of steps, guidance, resample, jump, progressive and seed."""
        if self.network.absorbing and settings.keys() & {"resample", "jump", "progressive"}:
            raise InputError(
                "resampling is for uniform noise, and this model's is absorbing; train with --noise uniform"
            )
        self.sampler = replace(self.sampler, **settings)

    def _pieces(self, audio: np.ndarray) -> list[np.ndarray]:
        """Cut a long recording at its quietest moments: text written whole cannot be joined frame by frame."""
        pieces, step, whole = list[np.ndarray](), _RATE // 100, len(audio) <= 2 * self._window
        while not whole and len(audio) > self._window:
            ahead = audio[: self._window // step * step].reshape(-1, step)
            loudness = np.convolve(ahead.var(1), np.hanning(25), "valid")[len(ahead) // 3 :]
            at = (len(ahead) // 3 + int(loudness.argmin()) + 12) * step
            pieces, audio = [*pieces, audio[:at]], audio[at:]
        return [*pieces, audio]

    def _results(self, recordings: list[np.ndarray]) -> list[Result]:
        def compute(audio: Tensor, lengths: Tensor) -> list[str]:
            return train_diffusion.transcribe(
                self.network, self.network.encode(audio, lengths), self.sampler, self.watch
            )

        cut, gap = list(map(self._pieces, recordings)), " " if " " in self.network.vocab.ids else ""
        texts = iter(self._batched([piece for pieces in cut for piece in pieces], compute))
        joined = [gap.join(filter(None, [next(texts) for _ in pieces])) for pieces in cut]
        return [{"text": text, "seconds": len(audio) / _RATE} for text, audio in zip(joined, recordings, strict=True)]


class _Captioner(Model):
    width, length_penalty = 3, 1.0

    def _describe(self, audio: Tensor, lengths: Tensor) -> list[tuple[list[str], Tensor]]:
        frames = self.network.encode(audio, lengths)
        return train_caption.describe(self.network, frames, self.width, self.length_penalty)

    def draw_attention(self, audio: Audio, path: str | Path) -> None:
        """Save a PNG of where the model listened for each word."""
        samples = _samples(audio)
        if not (described := self._batched([samples], self._describe)[0]):
            raise InputError(f"{audio}: silent, so there is no caption to draw; check the recording")
        with storage.replacing(Path(path)) as file:
            plots.attention(file, samples, described[0], described[1].numpy())

    def _results(self, recordings: list[np.ndarray]) -> list[Result]:
        described = zip(self._batched(recordings, self._describe), recordings, strict=True)
        return [{"text": timing.join(d[0]) if d else "", "seconds": len(audio) / _RATE} for d, audio in described]

    def _scores(self, clips: list[Clip], texts: list[str], details: int) -> Result:
        rules = self.network.options["rules"]
        references = [[preprocess.normalise(text, **rules) for text in clip.texts] for clip in clips]
        references = [list(filter(None, texts)) or texts for texts in references]
        return train_caption.score(list(map(train_caption.split, texts)), references)


def load(model: str | Path, device: str = "auto", batch_seconds: float | None = None, precision: str = "fp32") -> Any:
    """Open a run folder, a checkpoint, or a Hugging Face name or folder, as a Model."""
    if precision not in _PRECISIONS:
        raise InputError(f"--precision {precision} is unknown; choose from {', '.join(_PRECISIONS)}")
    if precision == "int8" and device not in ("auto", "cpu"):
        raise InputError(f"--precision int8 is for a CPU; leave out --device {device}, or use bf16")
    saved = models.load_checkpoint(model)
    spec = saved["spec"]
    if spec["task"] == "ssl":
        raise InputError(f"{model} is an encoder, and writes no text; fine-tune it: python train_ctc.py --init {model}")
    with models.uninitialised():
        encoder = models.build_encoder(spec["encoder"])
        kind: type[Model]
        network: Any
        if spec["task"] == "caption":
            kind, network = _Captioner, train_caption.Captioner(encoder, spec["words"], spec["options"])
        elif spec["task"] == "diffusion":
            kind = _Diffusion
            network = train_diffusion.Diffusion(encoder, preprocess.Vocab(**spec["vocab"]), spec["options"])
        else:
            kind, network = _Ctc, models.CTC(encoder, preprocess.Vocab(**spec["vocab"]))
    return kind(network, saved, "cpu" if precision == "int8" else device, batch_seconds, precision)


# ---- Inputs


def _reader() -> Callable[[Clip], np.ndarray]:
    recording = lru_cache(1)(preprocess.read_audio)  # the clips of one recording are decoded once
    return lambda clip: (
        preprocess.cut(clip, recording(clip.audio)) if clip.start or clip.end else preprocess.read_audio(clip.audio)
    )


def _labelled(
    source: str | Path, splits: str, corpus: Corpus, captions: bool, or_all: bool
) -> tuple[list[Clip], Callable[[Clip], np.ndarray]]:
    """The labelled clips in the first of `splits` that a source or blob has, and a way to read each."""
    if (Path(source) / "index.pt").exists():
        blob = preprocess.load(source)
        rows = map(json.loads, textfiles.read_lines(blob.folder / "manifest.jsonl")[: len(blob)])
        clips = [
            Clip(str(i), r["audio"], blob.texts[i], r["start"], r["end"], r["speaker"], r["split"])
            for i, r in enumerate(rows)
        ]

        def read(clip: Clip) -> np.ndarray:
            return blob.audio(int(clip.source)).numpy()
    else:
        clips, read = corpus.add(source), _reader()  # type: ignore[assignment]
        for row in corpus.skipped:
            say(f"skipped {row['source']}: {row['reason']}")
    clips = [clip for clip in (preprocess.merge_captions(clips) if captions else clips) if clip.texts]
    for name in splits.split():
        if chosen := [clip for clip in clips if clip.split == name]:
            say(f"{source}: using its {name} split, {len(chosen)} clips")
            return chosen, read
    if not clips or not (splits == "all" or or_all and len({clip.split for clip in clips}) == 1):
        raise InputError(f"{source}: found no {splits if clips else 'labelled'} clips; give a source that has some")
    return clips, read


def _each(model: Model, clips: list[Clip], read: Callable[[Clip], np.ndarray]) -> Iterator[tuple[Clip, Result | None]]:
    """Each clip with its result. One that cannot be read is named, gets None, and stops nothing."""
    failed = set()

    def readable(i: int) -> np.ndarray:
        try:
            return read(clips[i])
        except InputError as error:
            say(f"error: {error}")
            failed.add(i)
            return np.zeros(0, np.float32)

    results = model.apply(map(readable, range(len(clips))))
    for i, result in enumerate(progress(results, "clips", len(clips)) if len(clips) > 3 else results):
        yield clips[i], None if i in failed else result


def _inputs(names: list[str], corpus: Corpus) -> list[Clip]:
    clips = []
    for name in names:
        path = Path(name)
        if path.is_dir():
            files = [f for f in sorted(path.rglob("[!.]*")) if f.suffix.lower() in audiofiles.SUFFIXES and f.is_file()]
            clips += [Clip(str(file), str(file)) for file in files]
            if not files:
                corpus.skip(name, "the folder holds no audio; check the path")
        elif path.suffix.lower() in (".txt", ".lst", ".list", ".csv", ".tsv", ".jsonl", ".json"):
            try:
                clips += corpus.add(path)
            except InputError as error:
                corpus.skip(name, str(error).removeprefix(f"{path}: "))
        else:
            clips.append(Clip(name, name))
    for row in corpus.skipped:
        say(f"error: {row['source']}: {row['reason']}")
    return clips


def _language_model(path: Path, vocab: preprocess.Vocab, order: int, corpus: Corpus) -> ngram.NGram:
    """Read an ARPA file, or build from a text file or from a source's training transcripts, in the model's spelling."""
    if path.is_file() and ngram.is_arpa(path):
        respelt = []

        def respell(word: str) -> str:
            if (spelling := vocab.normalise(word) or word) != word:
                respelt.append(f"{word} to {spelling}")
            return spelling

        lm = ngram.NGram.read(path, respell)
        if respelt:
            say(f"{path}: changed the case or form of {len(respelt)} words to the model's, such as {respelt[0]}")
    else:
        is_source = path.is_dir() or path.suffix.lower() in TABLES
        lines = [] if is_source else textfiles.read_lines(path, corpus.encoding)
        naming_audio = [bool(audiofiles.SUFFIXES & set(re.findall(r"\.\w+", line.lower()))) for line in lines[:20]]
        if is_source or 2 * sum(naming_audio) > len(naming_audio):
            lines = [clip.texts[0] for clip in _labelled(path, "train", corpus, False, True)[0]]
        sentences = [words for line in lines if (words := train_caption.split(vocab.normalise(line)))]
        if not sentences:
            raise InputError(f"{path}: it has no words; give an ARPA file, or text with a sentence on each line")
        lm = ngram.NGram.build(sentences, order)
    letters = set("".join(vocab.symbols))
    if foreign := sorted(word for word in lm.words if not letters.issuperset(word)):
        fault = f"{path}: the model cannot write {len(foreign)} of its {len(lm.words)} words, such as {foreign[-1]}"
        if len(foreign) > len(lm.words) * (0.95 if preprocess.is_unspaced(foreign) else 0.5):
            raise InputError(f"{fault}; give text in the model's alphabet and case")
        say(f"warning: {fault}")
    return lm


# ---- The command


def _positive(kind: type, text: str) -> Any:
    if not 0 < kind(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return kind(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def count(text: str) -> int:
        return int(_positive(int, text))

    def number(text: str) -> float:
        return float(_positive(float, text))

    add = parser.add_argument
    add("model", metavar="MODEL")
    add("audio", nargs="*", metavar="AUDIO")
    add("--format", default="text", choices=["text", "jsonl", "srt", "vtt"])
    add("--out", metavar="FOLDER", help="write a subtitle file for each recording here")
    add("--overwrite", action="store_true", help="replace output files that exist")
    add("--score", metavar="SOURCE", help="print scores on labelled audio, as JSON")
    add("--split", choices=["train", "val", "test", "all"], help="the part to score (test, else val, else all)")
    add("--details", type=count, nargs="?", const=10, metavar="N", help="add speakers, confusions and the worst clips")
    add("--beam", type=count, help="the beam's width (32 for CTC with --lm or --hotwords; 3 for captions)")
    add("--batch-seconds", type=number, help="padded audio in one batch (20 on a CPU, else 300)")
    add("--device", default="auto", choices=["auto", "cuda", "mps", "cpu"])
    add("--precision", default="fp32", choices=_PRECISIONS, help="int8 is faster on a CPU, bf16 and fp16 on a GPU")
    preprocess.add_source_flags(parser)
    add = parser.add_argument_group("CTC models").add_argument
    add("--lm", help="an ARPA file, a text file, or a source or blob whose training text to use")
    add("--lm-order", type=count, help="of a model built from text (3)")
    add("--lm-weight", type=float, help="(0.5)")
    add("--word-bonus", type=float, help="(1)")
    add("--tune", metavar="SOURCE", help="choose those two on validation data")
    add("--save-lm", metavar="FILE", help="write the language model in ARPA format")
    add("--hotwords", help="words to favour, with commas between")
    add("--hotword-bonus", type=float, help="(5)")
    add("--align", metavar="TRANSCRIPT", help="cut the recording into this text's sentences; prints a manifest")
    add("--min-score", type=float, help="leave out aligned clips that score lower (0)")
    add("--max-seconds", type=number, help="cut longer sentences at their pauses (30)")
    add = parser.add_argument_group("diffusion models").add_argument
    add("--steps", type=count, help="sampling steps (8)")
    add("--guidance", type=float, help="classifier-free guidance; the paper has 1.5 (1: none)")
    add("--resample", type=count, help="uniform noise: RePaint's repeats; the paper has 10 (1: none)")
    add("--jump", type=count, help="uniform noise: RePaint's jump (10)")
    add("--progressive", action="store_const", const=True, help="uniform noise: resample from left to right")
    add("--seed", type=int, help="(0)")
    add("--show-steps", action="store_const", const=True, help="show the text emerging, on standard error")
    add = parser.add_argument_group("captioners").add_argument
    add("--length-penalty", type=float, help="higher favours longer captions (1)")
    add("--attention", metavar="FILE.png", help="draw where each word listened")
    return parser


def _configure(model: Model, args: argparse.Namespace) -> None:
    """Hand the model its flags, and refuse those that are for another kind."""

    def given(**names: str) -> dict[str, Any]:
        return {name: getattr(args, flag) for name, flag in names.items() if getattr(args, flag) is not None}

    flags = {
        _Ctc: "beam details lm lm_order lm_weight word_bonus tune save_lm hotwords hotword_bonus "
        "align min_score max_seconds",
        _Diffusion: "details steps guidance resample jump progressive seed show_steps",
        _Captioner: "beam length_penalty attention",
    }
    foreign = [f for f in " ".join(flags.values()).split() if f not in flags[type(model)].split() and given(x=f)]
    if foreign or args.format in ("srt", "vtt") and not isinstance(model, _Ctc):
        flag = foreign[0].replace("_", "-") if foreign else f"format {args.format}"
        raise InputError(f"{args.model}: --{flag} does not apply to a {model.network.spec['task']} model; see --help")
    if isinstance(model, _Ctc):
        if not args.lm and given(a="save_lm", b="lm_weight", c="word_bonus", d="lm_order", e="tune"):
            raise InputError("the language model's flags need one; add --lm")
        if args.lm or args.hotwords or args.beam:
            options = given(order="lm_order", width="beam", weight="lm_weight", word_bonus="word_bonus")
            options |= given(hotword_bonus="hotword_bonus") | {"corpus": preprocess.open_corpus(args)}
            model.use_search(args.lm, (args.hotwords or "").split(","), **options)
        if args.tune:
            model.tune(args.tune, preprocess.open_corpus(args))
        if args.save_lm and model.search and model.search.lm:
            with storage.replacing(Path(args.save_lm)) as file:
                file.write(model.search.lm.arpa().encode())
    elif isinstance(model, _Diffusion):
        model.use_sampler(**given(**{name: name for name in vars(model.sampler)}))
        model.watch = say if args.show_steps else None
    elif isinstance(model, _Captioner):
        vars(model).update(given(width="beam", length_penalty="length_penalty"))


def _print_alignment(model: _Ctc, audio: str, args: argparse.Namespace) -> None:
    transcript, kept = "\n".join(textfiles.read_lines(Path(args.align), args.encoding)), 0
    for row in model.align(audio, transcript, args.max_seconds or 30):
        if "score" in row and row["score"] >= (args.min_score or 0):
            print(json.dumps({"audio": str(Path(audio).absolute()), **row}, ensure_ascii=False))
            kept += 1
        else:
            say(f"left out ({'score ' + str(row['score']) if 'score' in row else 'not found'}): {row['text']:.80}")
    if not kept:
        raise InputError(f"{args.align}: none of it was found in {audio}; check that the two belong together")


def _subtitle_path(clip: Clip, args: argparse.Namespace) -> Path:
    return Path(args.out, f"{Path(clip.audio).stem}.{args.format}")


def _print_results(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    complete = True
    for clip, result in _each(model, clips, _reader()):
        complete &= result is not None
        if result is None:
            continue
        if args.format == "jsonl":
            for word in result.get("words", []):  # times count from the start of the recording
                word |= {edge: round(word[edge] + clip.start, 3) for edge in ("start", "end")}
            span = {"start": clip.start, "end": clip.end} if clip.start or clip.end else {}
            print(json.dumps({"audio": clip.audio, **span, **result}, ensure_ascii=False), flush=True)
        elif args.format == "text":
            print(f"{clip.audio}\t" * (len(clips) > 1) + result["text"], flush=True)
        elif args.out:
            with storage.replacing(_subtitle_path(clip, args)) as file:
                file.write(subtitles(result["words"], result["seconds"], args.format == "vtt").encode())
        else:
            print(subtitles(result["words"], result["seconds"], args.format == "vtt"), end="")
    return complete


@command
def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_intermixed_args(argv)
    if bool(args.audio) == bool(args.score) and (args.audio or not (args.save_lm or args.tune)):
        raise InputError("give either audio files or --score SOURCE")
    corpus, cues = preprocess.open_corpus(args), args.format in ("srt", "vtt")
    clips = _inputs(args.audio, corpus)
    if (args.align or args.attention) and len(clips) != 1:
        raise InputError("--align and --attention take one recording; give one")
    if cues and len(clips) > 1 and not args.out or args.out and not cues:
        raise InputError("subtitles of several recordings need a folder: --out goes with --format srt or vtt")
    if (cues or args.align) and any(clip.start or clip.end for clip in clips):
        raise InputError("subtitles and --align are for whole recordings; give the audio files, not a table of parts")
    outputs = [_subtitle_path(clip, args) for clip in clips if args.out]
    for path in outputs + [Path(name) for name in (args.save_lm, args.attention) if name]:
        if path.exists() and not args.overwrite:
            raise InputError(f"{path} exists; choose another name, or add --overwrite")
    if args.out:
        if len(set(outputs)) < len(clips):
            raise InputError(f"{args.out}: two recordings have the same name; give them in separate runs")
        Path(args.out).mkdir(parents=True, exist_ok=True)
    devices.tune_process()
    model = load(args.model, args.device, args.batch_seconds, args.precision)
    _configure(model, args)
    if args.score:
        scores = model.score(args.score, args.split, args.details or 0, corpus)
        print(json.dumps(scores, ensure_ascii=False, indent=1 if args.details else None))
        complete = not scores["skipped"]
    elif args.align:
        return _print_alignment(model, clips[0].audio, args)
    else:
        complete = _print_results(model, clips, args) and not corpus.skipped
        if args.attention and complete:
            model.draw_attention(clips[0].audio, args.attention)
    if not complete:
        sys.exit("error: some of the input could not be read; it is named above")
    return None


if __name__ == "__main__":
    main()
