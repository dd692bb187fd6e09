"""The user's choices about text: from the command, or else from an earlier blob or run."""

import argparse
import os
import unicodedata
from pathlib import Path

from nanoaudio.alphabet import RULES, RULES_VERSION, Rulebook, Rules
from nanoaudio.alphabet.survey import quoted
from nanoaudio.blobs.blob import INDEX, VERSION
from nanoaudio.console import InputError, say, suggest
from nanoaudio.corpora import NAMEABLE_COLUMNS, Author, Corpus
from nanoaudio.storage import load_tensors, replacing

_TEXT_FLAGS = ("keep", "remove", "drop", "replace", "keep_case", "keep_punctuation")
_DRAFTED_BY = ".nanoaudio-model"  # in a folder of drafts, the way to the run that wrote them
_RECORD = "data-record.pt"


def note_model(drafts: Path, run: Path) -> None:
    """So that the next round finds the run's choices. They are not copied, since drafts are sent to others."""
    if (run / _RECORD).exists() and run.resolve().anchor == drafts.resolve().anchor:
        note = drafts / _DRAFTED_BY
        way = os.fsencode(os.path.relpath(run.resolve(), drafts.resolve()))
        if not note.is_file() or note.read_bytes() != way:  # this is called for every draft
            with replacing(note) as file:
                file.write(way)


def _remembered(args: argparse.Namespace) -> Rules:
    """Those of --like, or of the run whose drafts are the last among the sources."""
    like = Path(args.like).expanduser() if args.like not in (None, "none") else None
    for source in args.sources if args.like is None else []:
        path = Path(source).expanduser().resolve()
        for note in filter(os.path.isfile, [path.parent / _DRAFTED_BY, path / _DRAFTED_BY]):
            run = (note.parent / os.fsdecode(note.read_bytes()[:1000]).replace("\0", "")).resolve()
            if os.path.isfile(run / _RECORD):
                like = run
    if not like:
        return {}
    file, kind = (INDEX, "blob") if (like / INDEX).exists() else (_RECORD, "data record")
    rules = load_tensors(like / file, kind, VERSION, "give --like a blob, or a run with its record")["rules"]
    flags = [f"--{name.replace('_', '-')}" for name in (*_TEXT_FLAGS, "without", "tier") if rules.get(name)]
    if flags:
        say(f"using the {', '.join(flags)} of {like}, besides your own; --like none ignores them")
    return rules


def _signs(values: list[str]) -> set[str]:
    return set(unicodedata.normalize("NFC", "".join(values))) - {" "}


def choose_rules(args: argparse.Namespace) -> Rules:
    """A flag adds to what is remembered, and wins where the two disagree."""
    before = _remembered(args)
    rules: Rules = {"version": RULES_VERSION, "tier": args.tier or before.get("tier", [])}
    for name in "drop", "replace", "without":
        values = [unicodedata.normalize("NFC", value) for value in [*before.get(name, []), *getattr(args, name)]]
        rules[name] = list(dict.fromkeys(values))
    for name, rule in {"keep_case": "capitals", "keep_punctuation": "punctuation"}.items():
        rules[name] = getattr(args, name) or before.get(name, False) or rule in rules["without"]
    keep, remove = _signs(args.keep), _signs(args.remove)
    if keep & remove:
        raise InputError(f"--keep and --remove both have {quoted(''.join(sorted(keep & remove)))}; choose one")
    rules["keep"] = "".join(sorted(keep | (set(before.get("keep", "")) - remove)))
    rules["remove"] = "".join(sorted(remove | (set(before.get("remove", "")) - keep)))

    for name in args.without:
        if name not in RULES:
            raise InputError(f"--without {name}: no rule has that name; {suggest(name, list(RULES))}")
    book = Rulebook(rules)
    book.normalise("")  # a bad pattern is refused before any file is read
    for pair in rules["replace"]:
        new = pair[1:].partition("=")[2]
        if book.normalise(new, names=["replace"]) != new:
            fix = "respell the files themselves, for corrected drafts and scores would pass through both"
            raise InputError(f"--replace {pair}: another --replace changes {new} again; {fix}")
    return rules


def name_the_tiers(corpus: Corpus) -> None:
    """A tier's number is not remembered, for in another file it may be a translation's."""
    patterns = {name for name in corpus.rules["tier"] if not name.isdecimal()}
    if patterns != set(corpus.rules["tier"]):
        read = {clip.tier for clip in corpus.clips if clip.author == Author.PERSON}
        corpus.rules["tier"] = sorted(name for name in patterns | read if name and not name.isdecimal())


def refuse_idle_flags(args: argparse.Namespace, corpus: Corpus) -> None:
    """A flag that these sources give nothing to do is a slip."""
    has_text = args.kind != "audio" and any(clip.texts for clip in corpus.clips)
    needs = {
        "no text is read": ([*_TEXT_FLAGS, "tier"], has_text),
        "no file has tiers": (["tier"], corpus.has_tiers),
        "no table is read": ([f"{role}_column" for role in NAMEABLE_COLUMNS], corpus.tables),
        "no text file is read": (["encoding"], corpus.tables or corpus.used),
    }
    if args.val_fraction and any(clip.split == "val" for clip in corpus.clips):
        say("warning: --val-fraction has no effect, since the sources say which clips validate; leave it out")
    for reason, (flags, is_met) in needs.items():
        for flag in filter(vars(args).get, flags):
            if corpus.clips and not is_met:
                raise InputError(f"--{flag.replace('_', '-')} would have no effect, since {reason}; leave it out")
