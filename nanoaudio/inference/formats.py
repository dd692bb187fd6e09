"""A result as text, in each --format. File names and words stay text in all of them."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from nanoaudio.console import UNPRINTABLE, printable
from nanoaudio.corpora import Clip, drafts
from nanoaudio.inference.model import Result
from nanoaudio.inference.sources import place_of
from nanoaudio.timing import editors
from nanoaudio.timing.subtitles import subtitles
from nanoaudio.timing.utterances import MAX_SECONDS, utterances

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


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that is valid UTF-8, with every script readable and nothing lost."""

    def escape(found: re.Match[str]) -> str:
        return json.dumps(found[0]).strip('"')

    lines = json.dumps(value, ensure_ascii=False, indent=indent).split("\n")
    return "\n".join(UNPRINTABLE.sub(escape, line) for line in lines)


def _from_recording_start(row: dict[str, Any], clip: Clip) -> dict[str, Any]:
    return row | {edge: round(row[edge] + clip.start, 3) for edge in ("start", "end")}


def _json_line(clip: Clip, result: Result) -> str:
    row: Result = place_of(clip) | result | {"model_labelled": True}
    if "words" in row:
        row["words"] = [_from_recording_start(word, clip) for word in row["words"]]
    return to_json(row) + "\n"


def _labelled_clips(clip: Clip, result: Result, max_seconds: float, min_score: float) -> str:
    """The utterances that the model is sure of, as rows that preprocess.py reads."""
    lines = []
    for utterance in utterances(result["words"], result["seconds"], max_seconds):
        if utterance["score"] < min_score:
            continue
        row = place_of(clip) | _from_recording_start(utterance, clip)
        row |= {"audio": os.path.abspath(clip.audio), "model_labelled": True}
        if clip.speaker:
            row["speaker"] = clip.speaker
        del row["words"]
        lines.append(to_json(row) + "\n")
    return "".join(lines)


def render(clip: Clip, result: Result, args: argparse.Namespace, folder: Path) -> str:
    """`folder` is where it will be saved."""
    seconds = result["seconds"]
    max_seconds = args.max_seconds or MAX_SECONDS
    match args.format:
        case "jsonl":
            return _json_line(clip, result)
        case "srt" | "vtt":
            return drafts.marked_subtitles(subtitles(result["words"], seconds, vtt=args.format == "vtt"))
        case "eaf":
            return editors.eaf(utterances(result["words"], seconds, max_seconds), Path(clip.audio), folder)
        case "textgrid":
            return editors.textgrid(utterances(result["words"], seconds, max_seconds), seconds)
        case "clips":
            min_score = MIN_CLIP_SCORE if args.min_score is None else args.min_score
            return _labelled_clips(clip, result, max_seconds, min_score)
    return printable(result["text"]) + "\n"
