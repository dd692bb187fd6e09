"""--fill: copies of ELAN and Praat files, in which what is empty or untouched is drafted with the person's words."""

import argparse
import os
from collections import Counter
from pathlib import Path

from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.console import InputError, counted, say, say_or_count
from nanoaudio.corpora import Clip, Corpus, elan, recordings, turns
from nanoaudio.corpora.paths import files_under, is_audio
from nanoaudio.corpora.transcripts import TIERED
from nanoaudio.inference import outputs, places, sources
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.timing.forms import ElanForm, Form, PraatForm
from nanoaudio.timing.utterances import NOWHERE, hosts_of
from nanoaudio.timing.words import Word


def _files(source: Path, out: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source}: no such file or folder; check the path")
    if out.resolve() == source.resolve():
        raise InputError(f"{out}: the copy of each file would replace it; choose another --out")
    return [path for path in sorted(files_under(source)) if out.resolve() not in path.resolve().parents]


def _shares(model: CtcModel, form: Form) -> list[list[Word]]:
    """The words of each segment. Each recording is heard whole."""
    shares: list[list[Word]] = [[] for _ in form.segments]
    for audio in {segment.heard.audio for segment in form.segments if segment.is_open}:
        (result,) = model.results([ClipReader()(Clip(str(form.path), audio))])
        numbers = [i for i, segment in enumerate(form.segments) if segment.heard.audio == audio]
        spans = [(form.segments[i].heard.start, form.segments[i].heard.end or 0) for i in numbers]
        hosts = hosts_of(result["words"], spans, [form.segments[i].is_pause for i in numbers])
        for word, host in zip(result["words"], hosts, strict=True):
            if host != NOWHERE and form.segments[numbers[host]].is_open:
                shares[numbers[host]].append(word)
    return shares


def _copy(model: CtcModel, form: Form, corpus: Corpus, args: argparse.Namespace) -> Counter[str]:
    """Write a file's copy, and count what was written."""
    audio = Path(form.audio)
    copy = places.file_for_copy(form.path, audio, args.fill, Path(args.out))
    if copy.exists() and copy.samefile(form.path):
        raise InputError(f"{args.out}: the copy of {form.path} would replace it; choose another --out")
    if os.path.lexists(copy) and not args.overwrite:
        say_or_count(f"{copy} exists, and is kept; choose another --out, or --overwrite replaces it")
        return Counter()
    state = outputs.state_of(copy)
    shares = _shares(model, form)
    outputs.make_folder(copy.parent, model, args)
    if not (isinstance(form, ElanForm) and any(map(os.path.isfile, elan.linked_media(form.path, corpus)))):
        outputs.link_audio(audio, copy.with_suffix(audio.suffix))
    outputs.write_unless_saved(copy, form.filled(shares, copy.parent).encode(), state, audio, is_draft=any(shares))
    return Counter(files=1, own=len(form.own_texts()), drafted=sum(map(bool, shares)))


def fill(model: CtcModel, corpus: Corpus, args: argparse.Namespace) -> bool:
    """Returns whether every file could be read."""
    source, out = Path(args.fill), Path(args.out)
    files = _files(source, out)
    tiered = [path for path in files if path.suffix.lower() in TIERED]
    segmented = {path.with_suffix("") for path in tiered}
    candidates = corpus.finder.audio_named(source) if source.suffix.lower() == ".rttm" else files
    diarised = [path for path in candidates if is_audio(path.name) and turns.rttm_beside(path)]
    diarised = [path for path in diarised if path.with_suffix("") not in segmented]
    if not tiered and not diarised:
        raise InputError(f"{source}: found no ELAN, Praat or RTTM file; to draft bare recordings, use --format eaf")

    forms: list[Form] = []
    for path in tiered:
        try:
            kind = ElanForm if path.suffix.lower() == ".eaf" else PraatForm
            forms.append(kind(path, recordings.recording_of(path, corpus), model.language.tier, corpus))
        except InputError as error:
            corpus.skip(str(path), error)
    own_texts = [text for form in forms for text in form.own_texts()]
    written: Counter[str] = Counter()
    with model.expecting(own_texts):
        for form in forms:
            try:
                written += _copy(model, form, corpus, args)
            except InputError as error:
                corpus.skip(str(form.path), error)
    corpus.say_skipped("error:")
    complete = not corpus.skipped
    if forms:
        contents = f"{counted(written['own'], 'utterance')} of yours, and {written['drafted']} newly drafted"
        say(f"wrote {counted(written['files'], 'file')} to {out}, with {contents}")
    if diarised:
        args.audio = [args.fill]
        complete &= outputs.write_files(model, sources.recordings(list(map(str, diarised)), corpus), args)
    return complete
