"""--align: give times to the words of a transcript that a person has written."""

from pathlib import Path

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.console import InputError, printable, say
from nanoaudio.corpora import Author, Clip, Corpus, recordings, speakers
from nanoaudio.corpora.clips import author_of, clips_of, skips_of
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.model import Result
from nanoaudio.search.beam import Emissions
from nanoaudio.timing.edges import spread
from nanoaudio.timing.sentences import Row, find_sentences, words_within

_LOOSENESS = 0.2  # seconds by which a word may stick out of its segment


def _in_segments(model: CtcModel, emissions: Emissions, clips: list[Clip], seconds: float) -> list[Row]:
    """A timed transcript keeps its segments."""
    rows = []
    for clip in clips:
        end = min(clip.end or seconds, seconds)
        first = max(0, int((clip.start - _LOOSENESS) / model.frame_seconds))
        frames = slice(first, int((end + _LOOSENESS) / model.frame_seconds))
        part = emissions.part(frames)
        row = words_within(part, clip.texts[0], model.network.vocab, model.frame_seconds, first)
        rows.append(row | {"start": clip.start, "end": end} | ({"speaker": clip.speaker} if clip.speaker else {}))
    return rows


def _in_sentences(model: CtcModel, emissions: Emissions, lines: list[str], seconds: float, longest: float) -> list[Row]:
    """A name at the start of a line is the speaker's, until the next."""
    clips = speakers.take_names([Clip("", "", [line]) for line in lines], Corpus())
    turns = [["", ""]]
    for clip in clips:
        if clip.speaker:
            turns.append([clip.speaker, ""])
        turns[-1][1] += clip.texts[0] + "\n"
    spoken = [(speaker, text) for speaker, text in turns]
    return find_sentences(emissions, spoken, model.network.vocab, model.frame_seconds, seconds, longest)


def _keep_within(row: Row) -> None:
    for word in row["words"]:
        word["start"], word["end"] = np.clip([word["start"], word["end"]], row["start"], row["end"]).tolist()


def align(
    model: CtcModel, audio: np.ndarray, clip: Clip, path: Path, corpus: Corpus, longest: float, min_score: float
) -> Result:
    """As a result of apply(), with `utterances` that are the transcript's own, and its `author`."""
    found = recordings.read_transcript(path, clip.audio, corpus)
    corpus.skipped += skips_of(found)
    corpus.say_skipped()
    clips = clips_of(found)
    seconds = len(audio) / SAMPLE_RATE
    (emissions,) = model.emissions([audio])
    if any(clip.end for clip in clips):
        rows = _in_segments(model, emissions, clips, seconds)
    else:
        rows = _in_sentences(model, emissions, corpus.read_lines(path) if clips else [], seconds, longest)

    kept = []
    for row in rows:
        shown = printable(row["text"][:80])
        if "score" not in row:
            say(f"left out (not found): {shown}")
        elif row["score"] < min_score:
            say(f"left out (score {row['score']}): {shown}")
        else:
            kept.append(row)
    if not kept:
        raise InputError(f"{path}: none of it was found in {clip.audio}; check that the two belong together")
    words = sorted((word for row in kept for word in row["words"]), key=lambda word: word["start"])
    for word, stretched in zip(words, spread(words, audio), strict=True):
        word |= stretched
    for row in kept:
        _keep_within(row)
        row["words"][-1]["ends_utterance"] = True
    text = " ".join(row["text"] for row in kept)
    author: Author = author_of(found)
    return {"text": text, "seconds": seconds, "words": words, "utterances": kept, "author": author}
