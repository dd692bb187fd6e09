"""Which clips may judge a model, and what else a score must own up to."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from nanoaudio.blobs.identity import Sound, Sounds
from nanoaudio.console import InputError, counted, say
from nanoaudio.corpora import Author, Clip
from nanoaudio.inference.sources import Labelled

Work = Callable[[list[np.ndarray], list[Sound]], list[Any]]  # gives a result for each clip

_CONTAMINATION = {  # by their names in the result
    "training": "the model was trained on {}",
    "pretraining": "the model was pretrained on the audio of {}",
    "validation": "{} also chose the model's best checkpoint",
    "tuning": "{} also decided how much a language model counts",
    "language_model": "the language model holds the text of {}",
    "speakers": "the speakers of {} were heard in training",
    "copies": "{} are exactly as long as training clips, which suggests copies in another format",
    "drafts": "the text of {} is a corrected draft, which leans towards the model that wrote it",
}


@dataclass
class Evaluation:
    """Labelled clips, and what each of some models made of them."""

    labelled: Labelled
    clips: list[Clip] = field(default_factory=list)
    sounds: list[Sound] = field(default_factory=list)
    outputs: list[list[Any]] = field(default_factory=list)  # for each clip, one for each model
    is_trained_on: list[bool] = field(default_factory=list)  # by any of the models
    n_left_out: int = 0  # for having been trained on
    n_skipped: int = 0  # that could not be read
    caveats: list[str] = field(default_factory=list)  # for a report
    models: Sequence[Any] = ()

    def warn(self, caveat: str) -> None:
        say(f"warning: {caveat}")
        self.caveats.append(caveat)

    def reorder(self, order: list[int]) -> None:
        columns: list[list[Any]] = [self.clips, self.sounds, self.outputs, self.is_trained_on]
        for column in columns:
            column[:] = [column[i] for i in order]

    def of_model(self, number: int) -> list[Any]:
        return [row[number] for row in self.outputs]


def evaluate(models: Sequence[Any], works: Sequence[Work], labelled: Labelled, trained_too: bool) -> Evaluation:
    """Do each model's work on each clip. A clip that any of them was trained on is left out, unless it is asked for."""
    sounds: list[Any] = []  # of the pool in hand

    def is_known(sound: Sound) -> bool:
        return any(sound in model.data_record.trained for model in models)

    def read(clip: Clip) -> np.ndarray:
        sounds.append(None)  # for a clip that cannot be read
        audio, sounds[-1] = labelled.read(clip)
        return audio if trained_too or not is_known(sounds[-1]) else audio[:0]

    def with_each_model(pool: list[np.ndarray]) -> list[Any]:
        rows = list(zip(sounds, *(work(pool, sounds) for work in works), strict=True))
        sounds.clear()
        return rows

    evaluation = Evaluation(labelled, n_skipped=labelled.n_unlisted, models=models)
    for clip, row in models[0].for_each_clip(labelled.clips, read, with_each_model):
        sound, *outputs = row or [None]
        if not row:
            evaluation.n_skipped += 1
        elif is_known(sound) and not trained_too:
            evaluation.n_left_out += 1
        else:
            evaluation.clips.append(clip)
            evaluation.sounds.append(sound)
            evaluation.outputs.append(outputs)
            evaluation.is_trained_on.append(is_known(sound))
    _check(evaluation, labelled.source, models)
    return evaluation


def _check(evaluation: Evaluation, source: str | Path, models: Sequence[Any]) -> None:
    who = " or ".join(dict.fromkeys(model.name for model in models))
    trained_on = f"{who} was trained on {counted(evaluation.n_left_out, 'clip')}"
    if evaluation.n_left_out and not evaluation.clips:
        raise InputError(f"{source}: {trained_on}, and no other is left; give other clips, or --split train for these")
    if not evaluation.clips:
        raise InputError(f"{source}: none of its audio could be read; mend the faults above")
    if evaluation.n_left_out:
        evaluation.warn(f"{source}: {trained_on}, so only the other {len(evaluation.clips)} count")
    for model in models:
        if model.rules.get("keep_punctuation"):
            say(f"{model.name} writes punctuation, so that is scored too")
        if not model.data_record.is_complete:
            evaluation.warn(f"{model.name} cannot tell what it was trained on; be sure that these clips are new to it")


def _n_likely_copies(sounds: list[Sound], trained: Sounds) -> int:
    """A lossy copy has other samples, and the same length. That happens by chance too, but not to nearly all."""
    lengths, counts = np.unique(trained.rows[:, 3], return_counts=True)
    n_new = np.count_nonzero(~np.isin([sound.length for sound in sounds], lengths))
    expected = len(sounds) * np.count_nonzero(counts == 1) / max(1, len(trained))  # Good and Turing's estimate
    return len(sounds) - int(n_new) if n_new < min(expected / 2, expected - 3 * expected**0.5) else 0


def provenance(evaluation: Evaluation) -> dict[str, Any]:
    """For a result: how many clips were left out, if that can be told, and how many flatter it in each way."""
    models = evaluation.models
    counts: Counter[str] = Counter()
    for clip, sound, is_trained_on in zip(evaluation.clips, evaluation.sounds, evaluation.is_trained_on, strict=True):
        counts.update({way for model in models for way in model.leaks(clip, sound)})
        counts["training"] += is_trained_on
        counts["drafts"] += clip.author == Author.CORRECTED
        counts["speakers"] += not is_trained_on and any(clip.speaker in model.data_record.speakers for model in models)
    new = list(compress(evaluation.sounds, np.logical_not(evaluation.is_trained_on)))
    counts["copies"] = max(_n_likely_copies(new, model.data_record.trained) for model in models)
    flattered_by = {way: counts[way] for way in _CONTAMINATION if counts[way]}
    for way, n in flattered_by.items():
        share = f"{n} of the {counted(len(evaluation.clips), 'clip')}"
        evaluation.warn(f"{_CONTAMINATION[way].format(share)}, so this score is optimistic")
    can_tell = evaluation.n_left_out or all(model.data_record.is_complete for model in models)
    return {"trained_on": evaluation.n_left_out if can_tell else None, "flattered_by": flattered_by}
