"""Turn the texts that sources give into labels."""

from collections import Counter
from typing import Any

from nanoaudio.alphabet import Changes, Rules, describe_changes, normalise
from nanoaudio.blobs.notes import Notes
from nanoaudio.console import say
from nanoaudio.corpora import Clip, Corpus

_MAX_READINGS = 2  # more transcripts than this for one whole file mean that its times were not found


def merge_captions(clips: list[Clip]) -> list[Clip]:
    """Make one clip of the rows that describe the same audio."""
    merged: dict[tuple[Any, ...], Clip] = {}
    for clip in clips:
        first = merged.setdefault((clip.audio, clip.channel, clip.start, clip.end, clip.split), clip)
        if first is not clip:
            first.texts += clip.texts
            first.model_labelled |= clip.model_labelled
    return list(merged.values())


def _count_readings(clips: list[Clip]) -> Counter[tuple[str, int | None]]:
    """How many different transcripts each channel of each file has that run to its end."""
    readings = {(clip.audio, clip.channel, clip.texts[0]) for clip in clips if clip.texts and clip.end is None}
    return Counter((audio, channel) for audio, channel, _ in readings)


def normalise_labels(corpus: Corpus, rules: Rules, notes: Notes) -> None:
    """Normalise every text in place, and skip the clips whose text cannot be right."""
    listed = corpus.clips
    if listed and not any(clip.texts for clip in listed):
        say("warning: found no text, so this blob is for pretraining only; docs/data.md lists the layouts with text")
    n_readings = _count_readings(listed)
    corpus.clips = []
    changes = []
    for clip in listed:
        normalised = []
        for text in clip.texts:
            changes.append(Changes())
            normalised.append(normalise(text, **rules, changes=changes[-1]))
        clip.texts = [text for text in normalised if text]
        if normalised and not clip.texts:
            corpus.skip(clip.source, f"{clip.audio} has no words in its text, tags and signs apart; fill it in")
        elif clip.model_labelled and clip.split in ("val", "test"):
            corpus.skip(clip.source, "a model's label cannot judge a model; correct it and unmark it, or train on it")
        elif clip.end is None and n_readings[clip.audio, clip.channel] > _MAX_READINGS and not corpus.captions:
            corpus.skip(clip.source, f"{clip.audio} has many transcripts and no end times; name columns start and end")
        else:
            corpus.clips.append(clip)
    notes.removed_signs, warnings = describe_changes(changes, rules)
    notes.warnings += warnings
