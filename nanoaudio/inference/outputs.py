"""Where results go: to standard output, or to a tree of files that mirrors the recordings'."""

import argparse
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from nanoaudio import blobs, storage, textfiles
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.console import InputError, counted, printable, say
from nanoaudio.corpora import Clip, drafts
from nanoaudio.inference import formats, live, places, sources
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.model import Model
from nanoaudio.search import arpa

FIRST_BYTES = {"save_lm": b"\\data\\", "attention": b"\x89PNG", "report": b"<!doctype html>"}  # by the flag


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
    for flag, first_bytes in FIRST_BYTES.items():
        if name := getattr(args, flag):
            storage.guard_named_output(Path(name), first_bytes, args.overwrite)
            Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(args.out or ".").mkdir(parents=True, exist_ok=True)


def _link_audio(audio: Path, textgrid: Path) -> None:
    """A TextGrid names no recording: Praat's users, and preprocess.py, look for one of the same name beside it."""
    beside = textgrid.with_suffix(audio.suffix)
    if beside.exists():
        return
    beside.unlink(missing_ok=True)  # a link to where the recording used to be
    with suppress(OSError, ValueError):  # Windows lets few users make links, and has no path from drive to drive
        return beside.symlink_to(os.path.relpath(audio.resolve(), beside.parent.resolve()))
    with open(audio, "rb") as original, storage.replacing(beside, record=True) as copy:
        shutil.copyfileobj(original, copy)


def _state(path: Path) -> tuple[int, int] | None:
    """It changes whenever the file is saved."""
    with suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_mtime_ns, status.st_size
    return None


def _still_to_do(clips: list[Clip], args: argparse.Namespace) -> dict[Path, Clip]:
    """Each file to write. One that exists is finished, or has been corrected: either way it stays."""
    recordings = [clip.audio for clip in clips]
    paths = places.files_for(recordings, args.audio, Path(args.out), formats.SUFFIXES[args.format])
    kept = set() if args.overwrite else {path for path in paths if os.path.lexists(path)}
    if kept:
        n_edited = len(storage.foreign_files(kept))
        say(f"{args.out}: kept {counted(len(kept), 'file')} ({n_edited} edited or your own); --overwrite replaces all")
    return {path: clip for path, clip in zip(paths, clips, strict=True) if path not in kept}


def _write_file(path: Path, clip: Clip, text: str, state_at_start: tuple[int, int] | None) -> None:
    def is_untouched() -> bool:
        if _state(path) != state_at_start:
            say(f"{path} was saved while this job ran, so it stays as it is")
            return False
        places.claim(path, Path(clip.audio))
        drafts.record(path)
        return True

    with storage.replacing(path, record=True, may_replace=is_untouched) as file:
        file.write(text.encode())


def write_files(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    to_do = _still_to_do(clips, args)
    states = {path: _state(path) if args.overwrite else None for path in to_do}
    complete = True
    answers = model.for_each_clip(list(to_do.values()), blobs.ClipReader(), model.results)
    for path, (clip, result) in zip(to_do, answers, strict=True):
        if result is None:
            complete = False
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if args.format == "textgrid":
            _link_audio(Path(clip.audio), path)
        _write_file(path, clip, formats.render(clip, result, args, path.parent), states[path])
    return complete


def print_results(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    complete = True
    for clip, result in model.for_each_clip(clips, blobs.ClipReader(), model.results):
        if result is None:
            complete = False
            continue
        if args.format == "text" and len(clips) > 1:
            print(printable(clip.audio), end="\t")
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
        shown = printable(row["text"][:80])
        if "score" not in row:
            say(f"left out (not found): {shown}")
        elif row["score"] < (args.min_score or 0):
            say(f"left out (score {row['score']}): {shown}")
        else:
            print(formats.to_json({"audio": str(Path(audio).absolute()), **row}))
            n_kept += 1
    if not n_kept:
        raise InputError(f"{args.align}: none of it was found in {audio}; check that the two belong together")


def save_language_model(model: CtcModel, args: argparse.Namespace) -> None:
    assert model.search and model.search.lm
    with storage.replacing_named(Path(args.save_lm), FIRST_BYTES["save_lm"], args.overwrite) as file:
        file.writelines(
            f"{model.network.vocab.join(line)}\n".encode() for line in arpa.lines_of(model.search.lm.as_one())
        )
