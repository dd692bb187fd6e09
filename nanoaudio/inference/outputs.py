"""Where results go, and in what form."""

import argparse
import json
from pathlib import Path

from nanoaudio import storage, textfiles
from nanoaudio.console import InputError, say
from nanoaudio.corpora import Clip
from nanoaudio.inference import sources
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.model import Model, Result, for_each_clip
from nanoaudio.timing.subtitles import subtitles

FILE_FORMATS = ("srt", "vtt")  # each is a whole file about one recording


def _subtitle_path(clip: Clip, args: argparse.Namespace) -> Path:
    return Path(args.out, f"{Path(clip.audio).stem}.{args.format}")


def check(clips: list[Clip], args: argparse.Namespace) -> None:
    """Refuse outputs that cannot be written, before the model is loaded."""
    whole_files = args.format in FILE_FORMATS
    if (args.align or args.attention) and len(clips) != 1:
        raise InputError("--align and --attention take one recording; give one")
    if (whole_files and len(clips) > 1 and not args.out) or (args.out and not whole_files):
        raise InputError("subtitles of several recordings need a folder: --out goes with --format srt or vtt")
    if (whole_files or args.align) and any(map(sources.is_part, clips)):
        raise InputError("subtitles and --align are for whole recordings; give the audio files, not a table of parts")
    paths = [_subtitle_path(clip, args) for clip in clips if args.out]
    for path in paths + [Path(name) for name in (args.save_lm, args.attention) if name]:
        if path.exists() and not args.overwrite:
            raise InputError(f"{path} exists; choose another name, or add --overwrite")
    if args.out:
        if len(set(paths)) < len(clips):
            raise InputError(f"{args.out}: two recordings have the same name; give them in separate runs")
        Path(args.out).mkdir(parents=True, exist_ok=True)


def _json_row(clip: Clip, result: Result) -> str:
    for word in result.get("words", []):  # times count from the start of the recording
        word["start"] = round(word["start"] + clip.start, 3)
        word["end"] = round(word["end"] + clip.start, 3)
    span = {"start": clip.start, "end": clip.end} if sources.is_part(clip) else {}
    return json.dumps({"audio": clip.audio, **span, **result}, ensure_ascii=False)


def _render(clip: Clip, result: Result, form: str, with_name: bool) -> str:
    if form == "jsonl":
        return _json_row(clip, result) + "\n"
    if form == "text":
        name = f"{clip.audio}\t" if with_name else ""
        return f"{name}{result['text']}\n"
    return subtitles(result["words"], result["seconds"], vtt=form == "vtt")


def write_results(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    complete = True
    for clip, result in for_each_clip(clips, sources.clip_reader(), model.results):
        if result is None:
            complete = False
            continue
        content = _render(clip, result, args.format, with_name=len(clips) > 1)
        if args.out:
            with storage.replacing(_subtitle_path(clip, args)) as file:
                file.write(content.encode())
        else:
            print(content, end="", flush=True)
    return complete


def print_alignment(model: CtcModel, audio: str, args: argparse.Namespace) -> None:
    transcript = "\n".join(textfiles.read_lines(Path(args.align), args.encoding))
    n_kept = 0
    for row in model.align(audio, transcript, args.max_seconds or 30):
        if "score" not in row:
            say(f"left out (not found): {row['text']:.80}")
        elif row["score"] < (args.min_score or 0):
            say(f"left out (score {row['score']}): {row['text']:.80}")
        else:
            print(json.dumps({"audio": str(Path(audio).absolute()), **row}, ensure_ascii=False))
            n_kept += 1
    if not n_kept:
        raise InputError(f"{args.align}: none of it was found in {audio}; check that the two belong together")
