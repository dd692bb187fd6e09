"""Recognise a table, a folder or a known corpus, and list its clips. `layouts.py` says what is tried."""

import argparse
from pathlib import Path

from nanoaudio.alphabet import Rules
from nanoaudio.console import InputError, counting_repeats
from nanoaudio.corpora import layouts, speakers
from nanoaudio.corpora.clips import Author, Clip, Skipped, clips_of, skips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.layouts import lists_clips
from nanoaudio.corpora.paths import AudioNotFound

NAMEABLE_COLUMNS = ("audio", "text", "speaker", "start", "end", "split")


class Corpus(Context):
    """The clips of any number of sources, and the rows that had to be left out."""

    def add(self, source: str | Path) -> list[Clip]:
        """Read one source, and return the clips that it added."""
        path = Path(source).expanduser()
        with counting_repeats():
            found = layouts.read_source(path, self)
        if not found:
            raise InputError(f"{path}: found no clips in it; give a table with rows, or a folder with audio")
        clips = clips_of(found)
        if not self.captions:
            speakers.take_names([clip for clip in clips if clip.texts], self, is_dialogue=False)
        for clip in clips:
            clip.given_as = str(path)
        self.skipped += skips_of(found)
        self.clips += clips
        return clips


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read a source, for every command that takes one."""
    add = parser.add_argument_group("reading sources", "Give a column's name, or its number from 1.").add_argument
    add("--tier", action="append", default=[], metavar="NAME", help="an ELAN or Praat tier to read; may be repeated")
    for role in NAMEABLE_COLUMNS:
        off = "; none ignores it" if role == "split" else ""
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual{off}")
    add("--encoding", help="the encoding of the text files, such as cp1251 (detected)")


def open_corpus(args: argparse.Namespace, rules: Rules | None = None) -> Corpus:
    """An empty corpus that reads its sources as the flags say."""
    flags = vars(args)
    columns = {role: flags.get(f"{role}_column") for role in NAMEABLE_COLUMNS}
    return Corpus(columns, args.encoding, flags.get("tier", ()), flags.get("kind") != "audio", rules)
