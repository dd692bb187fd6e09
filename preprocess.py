"""Turn audio and text into a blob, and a blob into batches.

    python preprocess.py                                   # the embedded demo sets
    python preprocess.py SOURCE... --out data/mine [--val SOURCE]

A SOURCE is a table, a folder or a known corpus: see docs/data.md.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoaudio import SAMPLE_RATE, blobs
from nanoaudio.acoustics import Acoustics
from nanoaudio.alphabet import RULES, Vocab, error_rates, space_out
from nanoaudio.blobs import Batch, Blob, Plan, group, pad, send
from nanoaudio.console import InputError, as_a_command, between, new_parser
from nanoaudio.nn import hardware
from nanoaudio.nn.layers import masked_mean, valid_mask

# What the scripts take from here, besides the functions below.
__all__ = ["SAMPLE_RATE", "InputError", "Vocab", "error_rates", "load", "read_audio", "space_out"]
__all__ += ["Acoustics", "Batch", "Blob", "Plan", "group", "pad", "send"]

DEMOS = {"data/demo": "speech", "data/demo-music": "music"}  # each blob's folder under data/embedded
MAX_SPEECH_SECONDS = 60
MAX_CAPTIONED_SECONDS = 1800
MAX_JOINED_SECONDS = 8  # longer clips have pauses of their own
SHUFFLED_SECONDS = 4  # about the length of the clips that shuffled words make
LOG_MEL_SPREAD = 3  # about the standard deviation of speech's log-mels, which features are divided by


# ---- Sources to a blob. These functions import what reads users' files, so that training never loads it.


def read_audio(path: str | Path) -> np.ndarray:
    """Any audio or video file, as 16 kHz mono samples."""
    from nanoaudio import audiofiles

    return audiofiles.read_audio(path)


def read_sources(args: argparse.Namespace) -> Any:
    """A Corpus, which lists the clips: where the audio of each lies, and what it says. Nothing is decoded yet."""
    from nanoaudio.blobs import choices, labels
    from nanoaudio.corpora import open_corpus, speakers

    corpus = open_corpus(args, choices.choose_rules(args))
    for source in args.sources:
        corpus.add(source)
    for clip in corpus.clips:
        if args.ignore_splits or (clip.split == "val" and args.val_fraction == 0):
            clip.split = ""
    for source in args.val:
        for clip in corpus.add(source):
            clip.split = "val"
    choices.refuse_idle_flags(args, corpus)
    choices.name_the_tiers(corpus)
    labels.without_drafts(corpus)
    speakers.merge_speakers(corpus)
    if args.kind:
        corpus.captions = args.kind == "captions"
    if corpus.captions:
        corpus.clips = labels.merge_captions(corpus.clips)
    return corpus


def prepare(args: argparse.Namespace, only_if_missing: bool = False) -> None:
    """The whole way from sources to a blob. Each step is a file in nanoaudio/blobs/."""
    from nanoaudio.blobs import decoding, labels, report, splits, writing

    out = Path(args.out).expanduser()
    corpus = read_sources(args)
    if args.kind == "audio":
        for clip in corpus.clips:
            clip.texts = []
    else:
        labels.make_labels(corpus)

    max_seconds = args.max_seconds or (MAX_CAPTIONED_SECONDS if corpus.captions else MAX_SPEECH_SECONDS)
    with writing.writing(out, corpus.tables, args.overwrite, wait=only_if_missing) as shards:
        if only_if_missing and (out / blobs.INDEX).exists():
            return  # another job made it while we waited
        stored = decoding.store_audio(corpus, shards, max_seconds, args.workers)
        report.check_losses(corpus, len(stored), args.min_kept, args.sources)
        if not corpus.captions:
            stored = report.fitting(stored, corpus)
        stored = splits.once_each(stored, corpus)
        stored, held_out_by = splits.settle_splits(stored, args.val_fraction, corpus)
        findings = report.make_report(stored, corpus, held_out_by)
        writing.publish(corpus, stored, shards, findings)
    report.print_report(findings, out)


# ---- A blob to batches
#
#     blob = load("data/mine")
#     ids = blob.split("train")
#     plan = Plan(ids, blob.lengths[ids], batch_samples, seed)
#     batch = blob.batch(plan[step], device)


def load(folder: str | Path) -> Blob:
    """Open a preprocessed folder. A demo set is made on first use."""
    folder = Path(folder).expanduser()
    if folder.as_posix() in DEMOS and not (folder / blobs.INDEX).exists():
        prepare(demo_arguments(DEMOS[folder.as_posix()], str(folder)), only_if_missing=True)
    return blobs.open_blob(folder)


# ---- Augmentations of features x: B clips, T frames, D channels. Each draws from torch's generator on the CPU.
# Noise and rooms change the waveform, before any of these: see Acoustics.


def join_pairs(x: Tensor, lengths: Tensor, batch: Batch, vocab: Vocab) -> tuple[Tensor, Tensor, list[str]]:
    """Join short clips' features two by two: new word sequences, and practice at the pauses of a long recording."""
    n_clips = len(batch.texts)
    if n_clips == 1 or batch.lengths.max() >= MAX_JOINED_SECONDS * SAMPLE_RATE:
        return x, lengths, batch.texts
    joined = []
    texts = []
    for first in range(0, n_clips, 2):
        second = (first + 1) % n_clips  # an odd one out goes with clip 0
        joined.append(torch.cat([x[first, : lengths[first]], x[second, : lengths[second]]]))
        texts.append(vocab.gap.join(filter(None, [batch.texts[first], batch.texts[second]])))
    x, lengths = pad(joined, x.device)
    return x, lengths, texts


class _Phrase(NamedTuple):
    x: Tensor  # (T, D)
    text: str


def _phrases(x: Tensor, text: str, spaces: Sequence[float]) -> list[_Phrase]:
    """One clip, cut at about half of its `spaces`. Those are times, as shares of its length."""
    words = text.split(" ")
    phrases = []
    first_word = first_frame = 0
    for next_word, share in enumerate(spaces, start=1):
        if torch.rand(()) < 0.5:
            next_frame = round(share * len(x))
            phrases.append(_Phrase(x[first_frame:next_frame], " ".join(words[first_word:next_word])))
            first_word, first_frame = next_word, next_frame
    return [*phrases, _Phrase(x[first_frame:], " ".join(words[first_word:]))]


def _n_frames(phrases: list[_Phrase]) -> int:
    return sum(len(phrase.x) for phrase in phrases)


def shuffle_words(
    x: Tensor, lengths: Tensor, batch: Batch, vocab: Vocab, spaces: dict[int, list[float]]
) -> tuple[Tensor, Tensor, list[str]]:
    """Cut the clips between words, and deal the phrases into new clips, so that no sentence can be learnt by heart."""
    phrases = []
    for clip, length, text, i in zip(x, lengths, batch.texts, batch.ids, strict=True):
        phrases += _phrases(clip[:length], text, spaces.get(i, ()))
    phrases.sort(key=lambda phrase: -len(phrase.x))  # dealing the longest first leaves the least padding

    n_wanted = round(int(batch.lengths.sum()) / SAMPLE_RATE / SHUFFLED_SECONDS)
    n_affordable = 2 * _n_frames(phrases) // len(phrases[0].x)  # all are padded to the longest phrase
    hands: list[list[_Phrase]] = [[] for _ in range(max(1, min(n_wanted, n_affordable)))]
    for phrase in phrases:
        min(hands, key=_n_frames).append(phrase)
    hands = [[hand[i] for i in torch.randperm(len(hand))] for hand in hands if _n_frames(hand)]

    x, lengths = pad([torch.cat([phrase.x for phrase in hand]) for hand in hands], x.device)
    texts = [vocab.gap.join(phrase.text for phrase in hand if phrase.text) for hand in hands]
    return x, lengths, texts


def _interpolate(x: Tensor, positions: Tensor) -> Tensor:
    """Read x (B, T, D) at fractional `positions` (B, new T)."""
    positions = send(positions, x.device)
    rows = torch.arange(len(x), device=x.device)[:, None]
    last = x.shape[1] - 1
    left = positions.long().clamp(max=last)
    right = (left + 1).clamp(max=last)
    weight = positions.frac()[..., None].to(x.dtype)
    return x[rows, left].lerp(x[rows, right], weight)


def _stretch_time(x: Tensor, lengths: Tensor, speed: float, shortest: Tensor) -> tuple[Tensor, Tensor]:
    """Every clip aims at about the same length, which also removes most of the padding."""
    shared = 2 * torch.rand(()) - 1  # from -1 to 1
    own = (torch.rand(len(x)) - 0.5) / 3  # a sixth of that
    aim = lengths.float().mean() * (1 + speed * (shared + own))
    new_lengths = aim.clamp(lengths * (1 - speed), lengths * (1 + speed)).long()
    new_lengths = new_lengths.maximum(shortest.minimum(lengths))
    strides = (lengths - 1) / (new_lengths - 1).clamp(min=1)
    positions = torch.arange(int(new_lengths.max())) * strides[:, None]  # (B, new T)
    return _interpolate(x, positions), new_lengths


def _warp_frequency(x: Tensor, warp: float) -> Tensor:
    """Scale each clip's frequency axis, as a longer or shorter vocal tract would."""
    bins = torch.arange(x.shape[2])
    factors = 1 + warp * (2 * torch.rand(len(x), 1) - 1)
    return _read_bins(x, bins * factors)


def _read_bins(x: Tensor, sources: Tensor) -> Tensor:
    """Read x (B, T, D) at fractional channels, `sources` (B, D)."""
    bins = torch.arange(x.shape[2])
    sources = sources.clamp(0, len(bins) - 1)
    distances = (bins[:, None] - sources[:, None]).abs()  # (B, D, D)
    weights = (1 - distances).clamp(min=0)
    return x @ send(weights, x.device).to(x.dtype)


def change_speed(x: Tensor, lengths: Tensor, speed: float, warp: float, shortest: Tensor) -> tuple[Tensor, Tensor]:
    """Stretch each clip's features by up to `speed` in time, to no less than `shortest`, and `warp` in frequency."""
    if speed:
        x, lengths = _stretch_time(x, lengths, speed, shortest)
    if warp:
        x = _warp_frequency(x, warp)
    return x, lengths


def _smooth_noise(n_clips: int, size: tuple[int, int], n_knots: tuple[int, int]) -> Tensor:
    """(B, *size): Gaussian at a grid of knots, and linear between them."""
    return F.interpolate(torch.randn(n_clips, 1, *n_knots), size, mode="bilinear", align_corners=True)[:, 0]


def _decibels(x: Tensor, level: Tensor) -> Tensor:
    """A level for each clip, in the units of x."""
    return send(level / 10 * math.log(10) / LOG_MEL_SPREAD, x.device)[:, None, None]


def _add_powers(x: Tensor, other: Tensor) -> Tensor:
    return torch.logaddexp(LOG_MEL_SPREAD * x, LOG_MEL_SPREAD * other) / LOG_MEL_SPREAD


def _add_babble(x: Tensor, lengths: Tensor) -> Tensor:
    """Half of the clips get their neighbour, backwards and 10 to 30 dB down."""
    backwards = -torch.arange(x.shape[1]) % lengths.roll(1)[:, None]  # (B, T)
    neighbours = torch.arange(len(x)).roll(1)[:, None]
    babble = x[send(neighbours, x.device), send(backwards, x.device)]
    level = torch.where(torch.rand(len(x)) < 0.5, -10 - 20 * torch.rand(len(x)), -200)
    return _add_powers(x, babble + _decibels(x, level))


def _add_echo(x: Tensor) -> Tensor:
    """Each frame dies away over the next, by 0.4 to 2 dB a frame. In all, the echo is 0 to 20 dB down."""
    fall = 0.4 + 1.6 * torch.rand(len(x))
    ramp = _decibels(x, fall) * torch.arange(x.shape[1], device=x.device)[:, None]  # (B, T, 1)
    echo = (LOG_MEL_SPREAD * (x + ramp)).logcumsumexp(1) / LOG_MEL_SPREAD - ramp
    unit_sum = 10 * (1 - 10 ** (-fall / 10)).log10()
    return _add_powers(x, echo + _decibels(x, unit_sum - 20 * torch.rand(len(x))))


def distort(x: Tensor, lengths: Tensor, strength: float) -> Tensor:
    """Make log-mels, less their means, sound like another take: other noises, room, rhythm, voice and microphone."""
    n_clips, n_frames, n_bands = x.shape
    frames = torch.arange(n_frames)
    if torch.rand(()) < strength:
        x = _add_babble(x, lengths)
    if torch.rand(()) < 0.3 * strength:
        x = _add_echo(x)
    x = x - masked_mean(x, valid_mask(x, lengths))  # both have raised the means

    lag = 3 * strength * _smooth_noise(n_clips, (1, n_frames), (1, n_frames // 30 + 2))[:, 0]  # in frames
    x = _interpolate(x, (frames + lag).clamp(min=0).minimum(lengths[:, None] - 1))
    bend = n_bands / 50 * strength * _smooth_noise(n_clips, (1, n_bands), (1, 6))[:, 0]  # in bands
    x = _read_bins(x, torch.arange(n_bands) + bend)

    contrast = 1 + 0.15 * strength * (2 * torch.rand(n_clips, 1, 1) - 1)
    colour = 0.15 * strength * _smooth_noise(n_clips, (n_frames, n_bands), (n_frames // 100 + 2, 6))
    return x * send(contrast, x.device) + send(colour, x.device)


def random_spans(lengths: Tensor, size: int, share: float, widest: float) -> Tensor:
    """SpecAugment's masks (arxiv.org/abs/1904.08779, section 2): (B, size), True on about `share` of each length."""
    expected = 2 * share * lengths / widest  # the mean span is half the widest
    counts = (expected + torch.rand(len(lengths))).long()  # rounded at random
    n_spans = int(counts.max())
    is_used = torch.arange(n_spans) < counts[:, None]  # (B, spans)
    widths = torch.rand(len(lengths), n_spans) * widest
    widths = widths.minimum(lengths[:, None] / 3) * is_used  # no span hides more than a third
    starts = torch.rand_like(widths) * (lengths[:, None] - widths)
    positions = torch.arange(size)[:, None, None]
    inside = (positions >= starts) & (positions < starts + widths)  # (size, B, spans)
    return inside.any(2).T


# ---- The command


def _parser() -> argparse.ArgumentParser:
    from nanoaudio.audiofiles.silence import MIN_SECONDS
    from nanoaudio.corpora import add_source_flags

    parser = new_parser(__doc__)
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help="a folder, a table, a recording or its transcript")
    add("--out", help="the folder to write, such as data/mine")
    add("--val", action="append", default=[], metavar="SOURCE", help="validation data; by default it is split off")
    add("--ignore-splits", action="store_true", help="train also on clips that their source holds out")
    add("--overwrite", action="store_true", help="also replace files in --out that are edited, or not nanoaudio's")

    add = parser.add_argument_group("text").add_argument
    add("--keep", action="append", default=[], metavar="SIGNS", help='signs that are letters here, as in "\':˥˩"')
    add("--remove", action="append", default=[], metavar="SIGNS", help="signs that look like letters, and are not")
    add("--drop", action="append", default=[], metavar="PATTERN", help="remove what this regular expression matches")
    add("--replace", action="append", default=[], metavar="FROM=TO", help="replace one spelling by another, as in ş=ș")
    add("--without", action="append", default=[], metavar="RULE", help=f"turn off a rule: {', '.join(RULES)}")
    add("--like", metavar="FOLDER", help="take the choices about text, and --tier, from a blob or a run")
    add("--keep-case", action="store_true", help="keep capital letters")
    add("--keep-punctuation", action="store_true", help="keep punctuation and signs")
    add("--kind", choices=["speech", "captions", "audio"], help="what the texts are; audio ignores them (detected)")

    add = parser.add_argument_group("clips").add_argument
    add("--val-fraction", type=between(float, 0, 0.99), help="the share of clips to validate on (0.05 to 0.1)")
    add("--max-seconds", type=between(float, MIN_SECONDS), help="skip clips over this length (60; 1800 for captions)")
    add("--min-kept", type=between(float, 0, 1), default=0.5, help="stop if a smaller share of clips is usable (0.5)")
    n_cores = min(16, hardware.usable_cores())
    add("--workers", type=between(int, 1), default=n_cores, help="how many files to decode at once (one a core)")
    add_source_flags(parser)
    return parser


def demo_arguments(name: str, out: str) -> argparse.Namespace:
    table = Path(__file__).parent / "data/embedded" / name / "manifest.csv"
    return _parser().parse_args([str(table), "--out", out])


@as_a_command()
def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args == parser.parse_args([]):
        for out, name in DEMOS.items():
            prepare(demo_arguments(name, out))
    elif args.sources and args.out:
        prepare(args)
    else:
        raise InputError("give a SOURCE and --out data/NAME, or no arguments at all for the demo sets")


if __name__ == "__main__":
    main()
