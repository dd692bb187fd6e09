"""Where results go: to standard output, or to a tree of files that mirrors the recordings'."""

import argparse
import os
import secrets
import shlex
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from nanoaudio import SAMPLE_RATE, checkpoints, storage
from nanoaudio.audiofiles.streams import decode_stream
from nanoaudio.blobs import choices
from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.console import InputError, counted, printable, say, say_or_count
from nanoaudio.corpora import Author, Clip, drafts, open_corpus, turns
from nanoaudio.inference import aligning, formats, live, places, sources
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.model import Model, Result
from nanoaudio.search import arpa
from nanoaudio.timing.utterances import MAX_SECONDS, in_turns

FIRST_BYTES = {
    "save_lm": b"\\data\\",
    "attention": b"\x89PNG",
    "report": b"<!doctype html>",
    "out_file": b"{",
}  # by flag
State = tuple[int, int] | None


def check(clips: list[Clip], args: argparse.Namespace) -> None:
    """Refuse outputs that cannot be written, before the model is loaded."""
    is_document = not set(formats.DOCUMENTS).isdisjoint(args.format)
    if args.attention and len(clips) != 1:
        raise InputError("--attention takes one recording; give one")
    if args.align and not os.path.exists(args.align):
        raise InputError(f"{args.align}: no such file or folder; check the path")
    if args.align and len(clips) != 1 and not os.path.isdir(args.align):
        raise InputError("one text is for one recording; for several, give --align a folder of texts named like them")
    if args.align and not clips:
        raise InputError(f"found no recordings; put them beside their texts, or give them before --align {args.align}")
    if is_document and len(clips) > 1 and not args.out:
        raise InputError(f"--format {args.format[0]} makes a file for each recording; add --out FOLDER")
    if (args.out or is_document or args.align) and not all(map(sources.is_whole_file, clips)):
        raise InputError("that output is for whole recordings; give the audio files, or use --fill for segments")
    if "clips" in args.format and any(clip.embedded for clip in clips):
        raise InputError("--format clips names audio files, and this table holds its audio; save that as files")
    for flag, first_bytes in FIRST_BYTES.items():
        if name := getattr(args, flag):
            storage.guard_named_output(Path(name), first_bytes, args.overwrite)
            Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(args.out or ".").mkdir(parents=True, exist_ok=True)


@contextmanager
def printing_into(args: argparse.Namespace) -> Iterator[None]:
    """--out FILE.jsonl takes what would be printed, line by line. Only a finished job replaces an earlier file."""
    if not args.out_file:
        yield
        return
    path, unfinished = Path(args.out_file), Path(f"{args.out_file}.unfinished-{secrets.token_hex(2)}")
    is_done = False
    try:
        with open(unfinished, "x", encoding="utf-8", newline="") as file, redirect_stdout(file):
            yield
        is_done = True
    finally:
        lines = unfinished.read_bytes()
        if is_done or (lines and not path.exists()):
            with storage.replacing_named(path, FIRST_BYTES["out_file"], args.overwrite) as whole:
                whole.write(lines)
        elif lines:
            path = unfinished
        if path != unfinished:
            unfinished.unlink()
        if lines or is_done:
            say(f"wrote {counted(len(lines.splitlines()), 'line')} to {path}{'' if is_done else ', and stopped'}")


def make_folder(folder: Path, model: Model, args: argparse.Namespace) -> None:
    """At or under --out. It leads back to the run, so that the next round needs none of the first one's flags."""
    folder.mkdir(parents=True, exist_ok=True)
    if run := checkpoints.folder_of(model.name):
        for each in {folder, Path(args.out)}:
            choices.note_model(each, run)


def link_audio(audio: Path, beside: Path) -> None:
    """A TextGrid names no recording: Praat's users, and preprocess.py, look for one of the same name beside it."""
    if beside.exists():
        return
    beside.unlink(missing_ok=True)  # a link to where the recording used to be
    with suppress(OSError, ValueError):  # Windows lets few users make links, and has no path from drive to drive
        return beside.symlink_to(os.path.relpath(audio.resolve(), beside.parent.resolve()))
    with open(audio, "rb") as original, storage.replacing(beside, record=True) as copy:
        shutil.copyfileobj(original, copy)


def state_of(path: Path) -> State:
    """It changes whenever the file is saved."""
    with suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_mtime_ns, status.st_size
    return None


def write_unless_saved(path: Path, content: bytes, at_start: State, audio: Path | None, is_draft: bool) -> bool:
    """False if someone has saved the file since the job began. Only a draft may later be replaced unasked."""

    def is_untouched() -> bool:
        if state_of(path) != at_start:
            say(f"{path} was saved while this job ran, so it stays as it is")
            return False
        if audio:
            places.claim(path, audio)
        if is_draft:
            drafts.note_in_ledger(path)
        written.append(path)
        return True

    written: list[Path] = []
    with storage.replacing(path, record=is_draft, may_replace=is_untouched) as file:
        file.write(content)
    return bool(written)


def _still_to_do(clips: list[Clip], args: argparse.Namespace) -> dict[int, dict[str, Path]]:
    """For each clip's number, the file of each format. One that exists is finished, or corrected, and stays."""
    recordings = [clip.audio for clip in clips]
    to_do: dict[int, dict[str, Path]] = defaultdict(dict)
    kept = []
    for form in args.format:
        for i, path in enumerate(places.files_for(recordings, args.audio, Path(args.out), formats.SUFFIXES[form])):
            if args.overwrite or not os.path.lexists(path):
                to_do[i][form] = path
            else:
                kept.append(path)
    if kept:
        n_edited = len(storage.foreign_files(kept))
        say(f"{args.out}: kept {counted(len(kept), 'file')} ({n_edited} edited or your own); --overwrite replaces all")
    return dict(sorted(to_do.items()))


def _answers(model: Model, clips: list[Clip], args: argparse.Namespace) -> Iterator[tuple[Clip, Result | None]]:
    """The model's text, in the turns of any RTTM file; or with --align, the transcript's."""
    corpus = open_corpus(args, model.rules)
    if args.align:
        assert isinstance(model, CtcModel)
        yield from aligning.align(model, clips, corpus, args)
        return
    for clip, result in model.for_each_clip(clips, ClipReader(), model.results):
        rttm = turns.rttm_beside(Path(clip.audio)) if sources.is_whole_file(clip) else None
        if rttm and result and "words" in result:
            try:
                spoken = turns.turns(rttm, clip.audio, corpus)
                longest = args.max_seconds or MAX_SECONDS
                result["utterances"] = in_turns(result["words"], spoken, result["seconds"], longest)
            except InputError as error:
                say_or_count(f"error: {error}")
                result = None
        yield clip, result


def _render(model: Model, clip: Clip, result: Result, form: str, args: argparse.Namespace, folder: Path) -> str:
    return formats.render(clip, result, form, args, folder, model.language.tier if isinstance(model, CtcModel) else "")


def write_files(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    to_do = _still_to_do(clips, args)
    states = {path: state_of(path) if args.overwrite else None for paths in to_do.values() for path in paths.values()}
    complete = True
    written: Counter[str] = Counter()
    answers = _answers(model, [clips[i] for i in to_do], args)
    for paths, (clip, result) in zip(to_do.values(), answers, strict=True):
        if result is None:
            complete = False
            continue
        for form, path in paths.items():
            audio = Path(clip.audio)
            make_folder(path.parent, model, args)
            if form == "textgrid":
                link_audio(audio, path.with_suffix(audio.suffix))
            content = _render(model, clip, result, form, args, path.parent).encode()
            is_draft = result.get("author", Author.DRAFT) >= Author.MODEL
            written[form] += write_unless_saved(path, content, states[path], audio, is_draft)
    if written.total():
        say(f"wrote {' and '.join(counted(n, f'{form} file') for form, n in written.items())} to {args.out}")
        if args.align:
            say(f"next: python preprocess.py {shlex.quote(args.out)} --out data/mine")
    return complete


def print_results(model: Model, clips: list[Clip], args: argparse.Namespace) -> bool:
    """Returns whether every clip could be read."""
    (form,) = args.format
    complete = True
    for clip, result in _answers(model, clips, args):
        if result is None:
            complete = False
            continue
        if form == "text" and len(clips) > 1:
            print(printable(clip.audio), end="\t")
        print(_render(model, clip, result, form, args, Path.cwd()), end="", flush=True)
    return complete


def print_live(model: Model, args: argparse.Namespace) -> None:
    """Print each utterance of standard input as it ends."""
    if sys.stdin.isatty():
        raise InputError("- reads audio from a pipe; try: arecord -q -f S16_LE -r 16000 | python infer.py MODEL -")
    blocks = decode_stream(sys.stdin.buffer, args.sample_rate)
    for start, audio in live.utterances(blocks, 2 * model.window_samples):  # the most that is decoded whole
        (result,) = model.results([audio])
        if result["text"]:
            clip = Clip("-", "-", start=start, end=round(start + len(audio) / SAMPLE_RATE, 3))
            print(_render(model, clip, result, args.format[0], args, Path.cwd()), end="", flush=True)


def save_language_model(model: CtcModel, args: argparse.Namespace) -> None:
    assert model.search and model.search.lm
    with storage.replacing_named(Path(args.save_lm), FIRST_BYTES["save_lm"], args.overwrite) as file:
        file.writelines(
            f"{model.network.vocab.join(line)}\n".encode() for line in arpa.lines_of(model.search.lm.as_one())
        )
