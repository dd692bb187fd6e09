"""Where results go: to standard output, or to a tree of files that mirrors the recordings'."""

import argparse
import os
import shutil
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from nanoaudio import blobs, storage, textfiles
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.console import InputError, say
from nanoaudio.corpora import Clip
from nanoaudio.inference import formats, live, sources
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.model import Model


def _collide(paths: list[Path]) -> bool:
    return len({str(path).casefold() for path in paths}) < len(paths)  # some disks ignore case


def _place_in_tree(audio: Path, folders: list[Path]) -> Path:
    """A recording's path below the folder that was given for it, or its bare name."""
    for folder in folders:
        if audio.is_relative_to(folder):
            return audio.relative_to(folder)
    return Path(audio.name)


def mirror(clips: list[Clip], inputs: list[str], out: Path, suffix: str) -> list[Path]:
    """The file under `out` for each recording. Where names would clash, more of each path is kept."""
    audios = [Path(os.path.abspath(clip.audio)) for clip in clips]
    folders = [Path(os.path.abspath(name)) for name in inputs if Path(name).is_dir()]
    places = [_place_in_tree(audio, folders) for audio in audios]
    if _collide([place.with_suffix("") for place in places]):
        if len({audio.anchor for audio in audios}) > 1:
            raise InputError(f"{out}: recordings on different drives have one name; give each drive its own --out")
        shared = Path(os.path.commonpath(folders + [audio.parent for audio in audios]))
        places = [audio.relative_to(shared) for audio in audios]
    n_namesakes = Counter(str(place.with_suffix("")).casefold() for place in places)
    paths = []
    for place in places:
        alone = n_namesakes[str(place.with_suffix("")).casefold()] == 1
        name = place.stem if alone else place.name  # talk.wav beside talk.mp3
        paths.append(out / place.parent / (name + suffix))
    if _collide(paths):
        raise InputError(f"{out}: a recording is given twice, or two differ only in case; give each once")
    return paths


def check(clips: list[Clip], args: argparse.Namespace) -> None:
    """Refuse outputs that cannot be written, before the model is loaded."""
    one_file_each = args.out or args.format in formats.DOCUMENTS
    if (args.align or args.attention) and len(clips) != 1:
        raise InputError("--align and --attention take one recording; give one")
    if one_file_each and len(clips) > 1 and not args.out:
        raise InputError(f"--format {args.format} makes a file for each recording; add --out FOLDER")
    if (one_file_each or args.align) and not all(map(sources.is_whole_file, clips)):
        raise InputError("that output is for whole recordings; give the audio files, not a table of parts")
    if args.format == "clips" and any(clip.embedded for clip in clips):
        raise InputError("--format clips names audio files, and this table holds its audio; save that as files")
    named = [Path(name) for name in (args.save_lm, args.attention, args.report) if name]
    storage.guard_outputs(named, args.overwrite)
    for folder in [path.parent for path in named] + [Path(args.out or ".")]:
        folder.mkdir(parents=True, exist_ok=True)


def _link_audio(audio: Path, textgrid: Path) -> None:
    """A TextGrid names no recording: Praat's users, and preprocess.py, look for one of the same name beside it."""
    beside = textgrid.with_suffix(audio.suffix)
    if os.path.lexists(beside):
        if not (beside.exists() and beside.samefile(audio)):
            say(f"warning: {beside} is there already, and may not be {audio}; check it")
        return
    with suppress(OSError, ValueError):  # Windows lets few users make links, and has no path from drive to drive
        return beside.symlink_to(os.path.relpath(audio.resolve(), beside.parent.resolve()))
    with open(audio, "rb") as original, storage.replacing(beside, record=True) as copy:
        shutil.copyfileobj(original, copy)


def _still_to_do(clips: list[Clip], args: argparse.Namespace) -> dict[Path, Clip]:
    """Each file to write. One that exists is finished, or has been corrected: either way it stays."""
    paths = mirror(clips, args.audio, Path(args.out), formats.SUFFIXES[args.format])
    kept = set() if args.overwrite else {path for path in paths if os.path.lexists(path)}
    if kept:
        n_edited = len(storage.foreign_files(kept))
        say(f"{args.out}: kept {len(kept)} files that exist ({n_edited} edited or your own); --overwrite replaces all")
    return {path: clip for path, clip in zip(paths, clips, strict=True) if path not in kept}


def write_files(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    to_do = _still_to_do(clips, args)
    complete = True
    answers = model.for_each_clip(list(to_do.values()), blobs.clip_reader(), model.results)
    for path, (clip, result) in zip(to_do, answers, strict=True):
        if result is None:
            complete = False
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if args.format == "textgrid":
            _link_audio(Path(clip.audio), path)
        with storage.replacing(path, record=True) as file:
            file.write(formats.render(clip, result, args, path.parent).encode())
    return complete


def print_results(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    complete = True
    for clip, result in model.for_each_clip(clips, blobs.clip_reader(), model.results):
        if result is None:
            complete = False
            continue
        if args.format == "text" and len(clips) > 1:
            print(formats.printable(clip.audio), end="\t")
        print(formats.render(clip, result, args, Path.cwd()), end="", flush=True)
    return complete


def print_live(model: Model, args: argparse.Namespace) -> None:
    """Print each utterance of standard input as it ends."""
    if sys.stdin.isatty():
        raise InputError("- reads audio from a pipe; try: arecord -q -f S16_LE -r 16000 | python infer.py MODEL -")
    blocks = live.decode_stream(sys.stdin.buffer, args.sample_rate)
    for start, audio in live.utterances(blocks, 2 * model.window_samples):  # the most that is decoded whole
        (result,) = model.results([audio])
        if result["text"]:
            clip = Clip("-", "-", start=start, end=round(start + len(audio) / SAMPLE_RATE, 3))
            print(formats.render(clip, result, args, Path.cwd()), end="", flush=True)


def print_alignment(model: CtcModel, audio: str, args: argparse.Namespace) -> None:
    transcript = "\n".join(textfiles.read_lines(Path(args.align), args.encoding))
    n_kept = 0
    for row in model.align(audio, transcript, args.max_seconds or 30):
        shown = formats.printable(row["text"][:80])
        if "score" not in row:
            say(f"left out (not found): {shown}")
        elif row["score"] < (args.min_score or 0):
            say(f"left out (score {row['score']}): {shown}")
        else:
            print(formats.to_json({"audio": str(Path(audio).absolute()), **row}))
            n_kept += 1
    if not n_kept:
        raise InputError(f"{args.align}: none of it was found in {audio}; check that the two belong together")
