"""--fill: copies of ELAN and Praat files, with their empty segments transcribed."""

import argparse
import os
from pathlib import Path

from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.console import InputError, counted, say, say_or_count
from nanoaudio.corpora import Clip, Corpus, blanks, recordings, turns
from nanoaudio.corpora.transcripts import TIERED
from nanoaudio.inference import outputs, sources
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.timing.utterances import share_out
from nanoaudio.timing.words import text_of


def _files(source: Path, out: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source}: no such file or folder; check the path")
    return [path for path in sorted(source.rglob("[!.]*")) if out.resolve() not in path.resolve().parents]


def _forms(
    model: CtcModel, files: list[Path], source: Path, out: Path, corpus: Corpus, overwrite: bool
) -> dict[Path, blanks.Form]:
    """By where each copy goes."""
    forms = {}
    for path in files:
        copy = out / (path.relative_to(source) if source.is_dir() else path.name)
        if copy.exists() and copy.samefile(path):
            raise InputError(f"{out}: the copy of {path} would replace it; choose another --out")
        if os.path.lexists(copy) and not overwrite:
            say_or_count(f"{copy} exists, and is kept; --overwrite replaces it")
            continue
        try:
            forms[copy] = blanks.open_form(path, recordings.recording_of(path, corpus), model.language.tier, corpus)
        except InputError as error:
            corpus.skip(str(path), error)
    corpus.say_skipped("error:")
    return forms


def fill(model: CtcModel, corpus: Corpus, args: argparse.Namespace) -> bool:
    """Returns whether every file could be read. Each recording is heard whole, and each word goes to its segment."""
    source, out = Path(args.fill), Path(args.out)
    files = _files(source, out)
    tiered = [path for path in files if path.suffix.lower() in TIERED]
    forms = _forms(model, tiered, source, out, corpus, args.overwrite)
    segmented = {path.with_suffix("") for path in tiered}
    candidates = corpus.finder.audio_named(source) if source.suffix.lower() == ".rttm" else files
    diarised = [path for path in candidates if recordings.is_recording(path) and turns.rttm_beside(path)]
    diarised = [path for path in diarised if path.with_suffix("") not in segmented]
    if not tiered and not diarised:
        raise InputError(f"{source}: found no ELAN, Praat or RTTM file; to draft bare recordings, use --format eaf")

    complete = not corpus.skipped
    states = {copy: outputs.state_of(copy) for copy in forms}
    n_filled = 0
    clips = [Clip(str(form.path), form.audio) for form in forms.values()]
    answers = model.for_each_clip(clips, ClipReader(), model.results)
    for (copy, form), (_, result) in zip(forms.items(), answers, strict=True):
        if result is None:
            complete = False
            continue
        shares = share_out(result["words"], [(item.clip.start, item.clip.end or 0) for item in form.segments])
        texts = {i: text_of(words) for i, words in enumerate(shares) if words and form.segments[i].fill}
        n_filled += len(texts)
        copy.parent.mkdir(parents=True, exist_ok=True)
        outputs.link_audio(Path(form.audio), copy.with_suffix(Path(form.audio).suffix))
        outputs.write_unless_saved(copy, form.filled(texts), states[copy], audio=None, is_draft=bool(texts))
    if tiered:
        say(f"{out}: filled {counted(n_filled, 'segment')} in {counted(len(forms), 'file')}")
    if diarised:
        args.audio = [args.fill]
        complete &= outputs.write_files(model, sources.recordings(list(map(str, diarised)), corpus), args)
    return complete
