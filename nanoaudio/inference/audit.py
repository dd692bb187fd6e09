"""Find wrong transcripts: rank clips by how badly their labels fit what a CTC model hears."""

import math
from pathlib import Path

import numpy as np
import torch

from nanoaudio import models
from nanoaudio.alphabet import Vocab
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.beam import BLANK, Emissions
from nanoaudio.console import InputError
from nanoaudio.corpora import Clip, Corpus
from nanoaudio.inference import sources
from nanoaudio.inference.ctc import IMPOSSIBLE, CtcModel
from nanoaudio.inference.model import Hearing, Result
from nanoaudio.timing import viterbi

MAX_SECONDS = 180  # the loss takes memory for every frame times every letter: 200 MB at this length


def _loss(emissions: Emissions, labels: list[int]) -> float:
    """-log P(labels | audio). A symbol that a frame does not list is as likely as the last that it does."""
    if models.frames_needed(labels) > len(emissions.ids):
        return -IMPOSSIBLE * len(labels)
    column_of = {label: column for column, label in enumerate(sorted({BLANK, *labels}))}
    unlisted = emissions.log_p[:, -1:]
    columns = [np.where(emissions.ids == label, emissions.log_p, unlisted).max(1) for label in column_of]
    log_probs = torch.tensor(np.stack(columns, 1))[None]  # (1, T, the symbols in use)
    n_frames = torch.tensor([len(emissions.ids)])
    return float(models.summed_ctc(log_probs, n_frames, [[column_of[label] for label in labels]]))


def suspicion(emissions: Emissions, text: str, vocab: Vocab) -> float:
    """How much less likely a text is than the model's own reading. Audio that is merely hard lowers both.

    Divided by the length, a model's slips in one-word clips come first; undivided, its slips in long ones do.
    """
    heard = vocab.decode(token.label for token in viterbi.greedy(emissions))
    own = vocab.encode(vocab.normalise(heard))  # not the tokens: a model may double spaces, or choose other pieces
    labels = vocab.encode(vocab.normalise(text))
    excess = _loss(emissions, labels) - _loss(emissions, own)
    return max(0.0, excess) / math.sqrt(max(1, len(labels)))


def audit(model: CtcModel, source: str | Path, split: str | None, corpus: Corpus) -> tuple[list[Result], Hearing]:
    """A row for each clip, and what the model heard in each, both with the most suspect first."""
    vocab = model.network.vocab
    labelled = sources.labelled(source, split or "all", corpus, or_all=False)

    def read_short(clip: Clip) -> np.ndarray:
        audio = labelled.read(clip)
        if len(audio) > MAX_SECONDS * SAMPLE_RATE:
            raise InputError(f"{clip.source}: over {MAX_SECONDS} s, too long to audit; --align scores its sentences")
        return audio

    rows: list[tuple[Clip, Result]] = []
    for clip, emissions in model.for_each_clip(labelled.clips, read_short, model.emissions):
        if emissions is None:
            continue
        heard = model.decode(emissions, len(emissions.ids) * model.frame_seconds)["text"]
        row = sources.place_of(clip) | {"source": clip.source, "split": clip.split, "text": clip.texts[0]}
        score = suspicion(emissions, clip.texts[0], vocab)
        rows.append((clip, row | {"heard": heard, "score": round(score, 3)}))
    if not rows:
        raise InputError(f"{source}: none of its clips could be audited; mend the faults above")
    rows.sort(key=lambda pair: pair[1]["score"], reverse=True)
    clips = [clip for clip, _ in rows]
    ranked = [row for _, row in rows]
    n_skipped = len(labelled.clips) - len(clips) + labelled.n_unlisted
    return ranked, Hearing(clips, [row["heard"] for row in ranked], labelled.read, n_skipped)
