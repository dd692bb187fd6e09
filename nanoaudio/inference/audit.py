"""Find wrong transcripts: rank clips by how badly their labels fit what a CTC model hears.

A model learns its training labels by heart, the wrong ones too, and makes far more mistakes on other clips. So a clip
that was trained on is also heard by the model as it was early in its run, and each clip is ranked among its own kind.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanoaudio import SAMPLE_RATE, checkpoints
from nanoaudio.alphabet import Vocab
from nanoaudio.blobs.identity import Sound
from nanoaudio.console import InputError
from nanoaudio.corpora import Author, Clip, Corpus
from nanoaudio.inference import loading, scoring, sources
from nanoaudio.inference.ctc import IMPOSSIBLE, CtcModel
from nanoaudio.inference.model import Model, Result
from nanoaudio.inference.scoring import Evaluation
from nanoaudio.search import viterbi
from nanoaudio.search.beam import BLANK, Emissions

MAX_SECONDS = 180  # time and memory grow with the frames times the words
_SHORT_LABEL = 5  # symbols that are added to every label's length, or slips in one-word clips would come first
_FEWEST_OF_A_KIND = 10  # fewer clips are ranked among all
_USUAL, _HIGH = 0.5, 0.9  # quantiles, between which a score rises from 0 to 1


class Misfit(NamedTuple):
    """Two ways in which a label can be wrong, in nats. Audio that is merely hard raises neither much."""

    omission: float  # what the label gains if one stretch of speech, between two of its words, is passed over
    mismatch: float  # how much less likely it is than the model's own reading, for each of its symbols


_LEAST_SPREAD = Misfit(omission=2, mismatch=0.15)  # where a model agrees with nearly every label


def _prefix_likelihoods(emissions: Emissions, labels: Sequence[int], ends: Sequence[int]) -> np.ndarray:
    """(T + 1, ends): log P(the first t frames spell labels[:end]), by CTC's forward algorithm.

    A symbol that a frame does not list is as likely as the last that it does.
    """
    states = np.full(2 * len(labels) + 1, BLANK)  # a blank before each label and after the last
    states[1::2] = labels
    hop_bonus = np.where((states != BLANK) & (states != np.roll(states, 2)), 0, -np.inf)
    frame = np.empty(1 + max(states.max(), emissions.ids.max(initial=0)))
    alpha = np.full(2 + len(states), -np.inf)  # after two of padding
    alpha[2] = 0
    blanks = 2 + 2 * np.array(ends)
    rows = [alpha[blanks]]
    for log_p, ids in zip(emissions.log_p, emissions.ids, strict=True):
        frame[:] = log_p[-1]
        frame[ids] = log_p
        arriving = np.logaddexp(np.logaddexp(alpha[2:], alpha[1:-1]), alpha[:-2] + hop_bonus)
        alpha[2:] = arriving + frame[states]
        rows.append(np.logaddexp(alpha[blanks - 1], alpha[blanks]))
    return np.array(rows)


def log_likelihood(emissions: Emissions, labels: Sequence[int]) -> float:
    return float(_prefix_likelihoods(emissions, labels, [len(labels)])[-1, 0])


def _word_edges(labels: Sequence[int], vocab: Vocab) -> list[int]:
    """The places among the labels where a word could be missing."""
    if not any(symbol.startswith(" ") for symbol in vocab.symbols):
        return list(range(len(labels) + 1))
    before_spaces = [i for i, label in enumerate(labels) if vocab.symbols[label].startswith(" ")]
    after_spaces = [i + 1 for i in before_spaces if vocab.symbols[labels[i]] == " "]
    return sorted({0, *before_spaces, *after_spaces, len(labels)})


def misfit(emissions: Emissions, text: str, vocab: Vocab) -> Misfit:
    labels = vocab.encode(vocab.normalise(text))
    edges = _word_edges(labels, vocab)
    before = _prefix_likelihoods(emissions, labels, edges)
    as_labelled = before[-1, -1]
    if as_labelled == -np.inf:  # it has more letters than frames
        return Misfit(omission=0, mismatch=-IMPOSSIBLE)
    backwards = emissions.part(slice(None, None, -1))
    after = _prefix_likelihoods(backwards, labels[::-1], [len(labels) - edge for edge in edges])[::-1]
    freely = np.cumsum([0, *emissions.log_p[:, 0]])[:, None]  # the likeliest symbol of each frame, whatever it is
    with_a_gap = (np.maximum.accumulate(before - freely) + freely + after).max()

    heard = vocab.decode(token.label for token in viterbi.greedy(emissions))
    own = vocab.encode(vocab.normalise(heard))  # not the tokens: a model may double spaces, or choose other pieces
    excess = max(0, log_likelihood(emissions, own) - as_labelled)
    return Misfit(omission=np.clip(with_a_gap - as_labelled, 0, excess), mismatch=excess / (len(labels) + _SHORT_LABEL))


def suspicions(misfits: np.ndarray, is_trained_on: np.ndarray) -> np.ndarray:
    """From (clips, 2) misfits: about 0 for a usual clip, and 1 for one that fits worse than nine in ten of its kind."""
    scores = np.zeros(len(misfits))
    for kind in is_trained_on, ~is_trained_on:
        peers = misfits[kind] if kind.sum() >= _FEWEST_OF_A_KIND else misfits
        usual, high = np.quantile(peers, [_USUAL, _HIGH], axis=0, method="lower")
        standard = (misfits[kind] - usual) / np.maximum(high - usual, _LEAST_SPREAD)
        scores[kind] = standard.max(1, initial=0)
    return scores


def _short_enough(read: sources.Read, clip: Clip) -> tuple[np.ndarray, Sound]:
    audio, sound = read(clip)
    if len(audio) > MAX_SECONDS * SAMPLE_RATE:
        raise InputError(f"{clip.source}: over {MAX_SECONDS} s, too long to audit; --align scores its sentences")
    return audio, sound


def _row(clip: Clip, heard: str, is_trained_on: bool | None, score: float) -> Result:
    row = sources.place_of(clip) | {"source": clip.source, "split": clip.split, "trained_on": is_trained_on}
    if clip.author == Author.CORRECTED:
        row["corrected_draft"] = True
    return row | {"text": clip.texts[0], "heard": heard, "score": round(score, 3)}


def _early_models(model: CtcModel) -> list[CtcModel]:
    """The one that its own run kept, if that lies beside it."""
    folder = checkpoints.folder_of(model.name)
    if not folder or not (path := folder / checkpoints.EARLY).exists():
        return []
    early = loading.load_as(CtcModel, path, str(model.device), precision=model.precision)
    early.keep_features()
    return [early] if early.saved.get("run") == model.saved.get("run") else []


def audit(
    model: CtcModel, source: str | Path, split: str | None, corpus: Corpus, rivals: Sequence[Model] = ()
) -> tuple[list[Result], Evaluation]:
    """A row for each clip, and what each model heard in each, both with the most suspect first."""
    vocab = model.network.vocab
    labelled = sources.labelled(source, split or "all", corpus, or_all=False)
    labelled.read = partial(_short_enough, labelled.read)
    judges = [model, *_early_models(model)]
    works: list[scoring.Work] = [judge.emissions_in_context for judge in judges]
    works += [rival.texts_in_context for rival in rivals]
    evaluation = scoring.evaluate([*judges, *rivals], works, labelled, trained_too=True)

    is_trained_on = np.array([sound in model.data_record.trained for sound in evaluation.sounds])
    misfits = []
    for clip, outputs, is_known in zip(evaluation.clips, evaluation.outputs, is_trained_on, strict=True):
        opinions = outputs[: len(judges) if is_known else 1]
        misfits.append(np.mean([misfit(emissions, clip.texts[0], vocab) for emissions in opinions], 0))
        outputs[: len(judges)] = [model.network.vocab.decode(token.label for token in viterbi.greedy(outputs[0]))]
    scores = suspicions(np.array(misfits), is_trained_on)

    order = np.argsort(-scores, kind="stable").tolist()
    rows = []
    for i in order:
        can_tell = is_trained_on[i] or model.data_record.is_complete
        trained_on = bool(is_trained_on[i]) if can_tell else None
        rows.append(_row(evaluation.clips[i], evaluation.outputs[i][0], trained_on, float(scores[i])))
    evaluation.reorder(order)
    return rows, evaluation
