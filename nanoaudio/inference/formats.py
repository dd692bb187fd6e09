"""A result as text, in each --format. File names and words stay text in all of them."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from nanoaudio.console import UNPRINTABLE, printable
from nanoaudio.corpora import Author, Clip, drafts
from nanoaudio.inference.model import Result
from nanoaudio.inference.sources import place_of
from nanoaudio.timing import editors
from nanoaudio.timing.subtitles import subtitles
from nanoaudio.timing.utterances import MAX_SECONDS, Utterance, utterances

SUFFIXES = {
    "text": ".txt",
    "jsonl": ".jsonl",
    "srt": ".srt",
    "vtt": ".vtt",
    "eaf": ".eaf",
    "textgrid": ".TextGrid",
    "clips": ".clips.jsonl",
}
DOCUMENTS = ("srt", "vtt", "eaf", "textgrid")  # each is a whole file about one recording
WITH_TIMES = (*DOCUMENTS, "clips")
MIN_CLIP_SCORE = 0.7
_AUTHORSHIP: dict[Author, Result] = {
    Author.PERSON: {},
    Author.CORRECTED: {"corrected_draft": True},
    Author.MODEL: {"model_labelled": True},
    Author.DRAFT: {"model_labelled": True},
}


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that is valid UTF-8, with every script readable and nothing lost."""

    def escape(found: re.Match[str]) -> str:
        return json.dumps(found[0]).strip('"')

    lines = json.dumps(value, ensure_ascii=False, indent=indent).split("\n")
    return "\n".join(UNPRINTABLE.sub(escape, line) for line in lines)


def _from_recording_start(row: dict[str, Any], clip: Clip) -> dict[str, Any]:
    return row | {edge: round(row[edge] + clip.start, 3) for edge in ("start", "end")}


def _json_line(clip: Clip, result: Result) -> str:
    row: Result = place_of(clip) | {key: value for key, value in result.items() if key not in ("utterances", "author")}
    if "words" in row:
        row["words"] = [_from_recording_start(word, clip) for word in row["words"]]
    return to_json(row | _AUTHORSHIP[result.get("author", Author.DRAFT)]) + "\n"


def _labelled_clips(clip: Clip, rows: list[Utterance], author: Author) -> str:
    """Utterances as rows that preprocess.py reads."""
    lines = []
    for utterance in rows:
        row = (
            place_of(clip)
            | ({"speaker": clip.speaker} if clip.speaker else {})
            | _from_recording_start(utterance, clip)
        )
        row |= {"audio": os.path.abspath(clip.audio)} | _AUTHORSHIP[utterance.get("author", author)]
        row = {key: value for key, value in row.items() if key not in ("words", "author")}
        lines.append(to_json(row) + "\n")
    return "".join(lines)


def render(clip: Clip, result: Result, form: str, args: argparse.Namespace, folder: Path, tier: str = "") -> str:
    """`folder` is where it will be saved. A result may bring its own `utterances` and `author`."""
    if form == "text":
        return printable(result["text"]) + "\n"
    if form == "jsonl":
        return _json_line(clip, result)
    seconds, author = result["seconds"], result.get("author", Author.DRAFT)
    if form in ("srt", "vtt"):
        return drafts.marked_subtitles(subtitles(result["words"], seconds, vtt=form == "vtt"), author)
    rows = result.get("utterances") or utterances(result["words"], seconds, args.max_seconds or MAX_SECONDS)
    if form == "clips":
        min_score = (0 if args.align else MIN_CLIP_SCORE) if args.min_score is None else args.min_score
        kept = [row for row in rows if row["score"] >= min_score and "unplaced" not in row]
        return _labelled_clips(clip, kept, author)
    draft = editors.Transcript(rows, tier, author)
    return editors.eaf(draft, Path(clip.audio), folder) if form == "eaf" else editors.textgrid(draft, seconds)
