"""--align: give times to the words of transcripts that a person has written."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.console import InputError, printable, progress, say, say_or_count
from nanoaudio.corpora import Author, Clip, Corpus, recordings, speakers
from nanoaudio.corpora.clips import author_of, clips_of, skips_of
from nanoaudio.corpora.paths import files_under, fold
from nanoaudio.corpora.subtitles import SUBTITLES
from nanoaudio.corpora.transcripts import PLAIN, TIERED
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.model import Result
from nanoaudio.search.beam import Emissions
from nanoaudio.timing.edges import spread
from nanoaudio.timing.sentences import find_sentences, words_within
from nanoaudio.timing.utterances import Utterance, utterance_of
from nanoaudio.timing.words import shifted

_LOOSENESS = 0.2  # seconds by which a word may stick out of its segment
_MAX_SECONDS = 30
_SUFFIXES = (*PLAIN, *TIERED, *SUBTITLES)  # in order of preference


def _in_segments(model: CtcModel, emissions: Emissions, clips: list[Clip], audio: np.ndarray) -> list[Utterance]:
    """A timed transcript keeps its segments, and each of those its author."""
    hop, frame_seconds = model.network.encoder.hop, model.frame_seconds
    rows = []
    for clip in clips:
        end = clip.end or len(audio) / SAMPLE_RATE
        first = max(0, int((clip.start - _LOOSENESS) / frame_seconds))
        last = int((end + _LOOSENESS) / frame_seconds)
        words = words_within(emissions.part(slice(first, last)), clip.texts[0], model.network.vocab, frame_seconds)
        words = spread(words, audio[first * hop : last * hop]) if words else []
        words = [shifted(word, first * frame_seconds, clip.start, end) for word in words]
        words = words or [{"word": clip.texts[0], "start": clip.start, "end": end, "confidence": 0.0, "score": 0.0}]
        words[-1]["ends_utterance"] = True
        row = utterance_of(words) | {"start": clip.start, "end": end, "text": clip.texts[0], "author": clip.author}
        rows.append(row | {"speaker": clip.speaker} if clip.speaker else row)
    return rows


def _turns(path: Path, corpus: Corpus) -> list[tuple[str, str]]:
    """A name at the start of a line is the speaker's, until the next. Any other line stays as it is."""
    lines = corpus.read_lines(path)
    clips = speakers.take_names([Clip(f"{path}:{n}", "", [line]) for n, line in enumerate(lines, 1)], corpus)
    turns = [("", "")]
    for clip, line in zip(clips, lines, strict=True):
        speaker, text = (clip.speaker, "") if clip.speaker else turns.pop()
        turns.append((speaker, text + (clip.texts[0] if clip.speaker else line) + "\n"))
    if names := sorted({speaker for speaker, _ in turns} - {""}):
        say(f"{path}: took these for the speakers' names: {printable(', '.join(names))}")
    return turns


def _mark_doubtful(rows: list[Utterance], author: Author, path: Path, args: argparse.Namespace) -> None:
    """What was not found, scores too low, or is untouched in a person's file, is not trained on until it is touched."""
    fate = "left out" if args.format == ["clips"] else "marked for you to check, and not trained on until then"
    for row in rows:
        if "unplaced" in row or row["score"] < (args.min_score or 0):
            reason = "not found" if "unplaced" in row else f"score {row['score']}"
            say(f"{path}: {fate} ({reason}, near {row['start']:.0f} s): {printable(row['text'][:80])}")
        elif row.get("author") != Author.DRAFT or author == Author.DRAFT:
            continue
        for part in row, *row["words"]:
            part["unplaced"] = True
        row["words"][-1]["ends_utterance"] = True


def _aligned(model: CtcModel, clip: Clip, path: Path, corpus: Corpus, args: argparse.Namespace) -> Result:
    """As a result of apply(), with `utterances` that are the transcript's own, and its `author`."""
    found = recordings.read_transcript(path, clip.audio, corpus)
    for fault in skips_of(found):
        say_or_count(f"skipped {fault.source}: {fault.reason}")
    clips = clips_of(found)
    if not clips:
        raise InputError(f"{path}: it has no words; write in it what is said")
    audio = ClipReader()(clip)
    (emissions,) = model.emissions([audio])
    if any(clip.end for clip in clips):
        rows = _in_segments(model, emissions, clips, audio)
    else:
        turns, longest = _turns(path, corpus), args.max_seconds or _MAX_SECONDS
        try:
            rows = find_sentences(emissions, turns, model.network.vocab, model.frame_seconds, audio, longest)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    if all("unplaced" in row for row in rows):
        raise InputError(f"{path}: it is not the text of {clip.audio}; check that the two belong together")
    if (best := max(row["score"] for row in rows)) < (args.min_score or 0):
        raise InputError(f"{path}: it fits, but all of it scores under --min-score (at most {best}); leave that out")
    _mark_doubtful(rows, author_of(found), path, args)
    words = sorted((word for row in rows for word in row["words"]), key=lambda word: word["start"])
    result = {"text": " ".join(row["text"] for row in rows), "seconds": len(audio) / SAMPLE_RATE, "words": words}
    return result | {"utterances": rows, "author": author_of(found)}


def _text_of(audio: Path, texts: list[Path], folder: Path) -> Path:
    """Of the texts that have a recording's name, the one whose folders are named most like its own."""

    def unlikeness(text: Path) -> tuple[int, int]:
        pairs = zip(text.absolute().parents, audio.absolute().parents, strict=False)
        return -sum(own.name == other.name for own, other in pairs), _SUFFIXES.index(text.suffix.lower())

    ranked = sorted([text for text in texts if text.parent == audio.parent] or texts, key=unlikeness)
    if not ranked:
        raise InputError(f"{audio}: found no text for it; put {audio.stem}.txt in {folder}")
    if len(ranked) > 1 and unlikeness(ranked[0]) == unlikeness(ranked[1]):
        raise InputError(f"{audio}: its text may be {ranked[0]} or {ranked[1]}; put the right one beside it")
    return ranked[0]


def align(
    model: CtcModel, clips: list[Clip], corpus: Corpus, args: argparse.Namespace
) -> Iterator[tuple[Clip, Result | None]]:
    """Each recording with its text. A pair that is faulty is named, and gets None."""
    source = Path(args.align)
    if not source.is_dir():
        yield from ((clip, _aligned(model, clip, source, corpus, args)) for clip in clips)
        return
    texts = defaultdict(list)
    for path in files_under(source):
        if path.suffix.lower() in _SUFFIXES:
            texts[fold(path.stem)].append(path)
    for clip in progress(clips, "recordings", len(clips)):
        audio = Path(clip.audio)
        try:
            result = _aligned(model, clip, _text_of(audio, texts[fold(audio.stem)], source), corpus, args)
        except (InputError, OSError) as error:
            say(f"error: {error}")
            result = None
        yield clip, result
