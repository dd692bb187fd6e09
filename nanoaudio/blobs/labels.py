"""Turn the texts that sources give into labels."""

from collections import defaultdict
from typing import Any

from nanoaudio.alphabet import Changes, Rules, describe_changes, normalise
from nanoaudio.blobs.notes import Notes
from nanoaudio.console import say
from nanoaudio.corpora import Clip, Corpus

_MAX_TRANSCRIBERS = 3  # more transcripts than this for one whole file mean that its times were not found

Track = tuple[str, int | None]  # a file, and its channel


def merge_captions(clips: list[Clip]) -> list[Clip]:
    """Make one clip of the rows that describe the same audio."""
    merged: dict[tuple[Any, ...], Clip] = {}
    for clip in clips:
        first = merged.setdefault((clip.audio, clip.channel, clip.start, clip.end, clip.split), clip)
        if first is not clip:
            first.texts += clip.texts
            first.model_labelled |= clip.model_labelled
    return list(merged.values())


def _lacking_ends(clips: list[Clip], notes: Notes) -> set[Track]:
    """The tracks whose transcripts all run to their end, but can only be of parts. A few may be by different people."""
    readings: dict[Track, dict[str, float]] = defaultdict(dict)  # each transcript, and its start
    for clip in clips:
        if clip.texts and clip.end is None:
            readings[clip.audio, clip.channel][clip.texts[0]] = clip.start
    in_parts = set()
    retold = []
    for track, starts in readings.items():
        if len(starts) > _MAX_TRANSCRIBERS or len(set(starts.values())) > 1:
            in_parts.add(track)
        elif len(starts) > 1:
            retold.append(track[0])
    if retold:
        notes.warnings.append(
            f"{len(retold)} recordings, such as {retold[0]}, have several transcripts, each taken for the whole; "
            "if they are of parts, add the columns start and end"
        )
    return in_parts


def normalise_labels(corpus: Corpus, rules: Rules, notes: Notes) -> None:
    """Normalise every text in place, and skip the clips whose text cannot be right."""
    listed = corpus.clips
    if listed and not any(clip.texts for clip in listed):
        say("warning: found no text, so this blob is for pretraining only; docs/data.md lists the layouts with text")
    lacking_ends = set() if corpus.captions else _lacking_ends(listed, notes)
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
        elif clip.end is None and (clip.audio, clip.channel) in lacking_ends:
            corpus.skip(clip.source, f"{clip.audio} has many transcripts and no end times; name columns start and end")
        else:
            corpus.clips.append(clip)
    notes.removed_signs, warnings = describe_changes(changes, rules)
    notes.warnings += warnings
