"""Recognise a table, a folder or a known corpus, and list its clips. `layouts.py` says what is tried."""

import argparse
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora import layouts
from nanoaudio.corpora.clips import Clip, clips_of, skips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.layouts import lists_clips
from nanoaudio.corpora.paths import MISSING
from nanoaudio.corpora.table_files import TABLES

__all__ = ["MISSING", "TABLES", "Clip", "Corpus", "add_source_flags", "lists_clips", "open_corpus"]

_NAMEABLE_COLUMNS = ("audio", "text", "speaker", "start", "end", "split")


class Corpus(Context):
    """The clips of any number of sources, and the rows that had to be left out."""

    def __init__(
        self,
        columns: dict[str, str | None] | None = None,
        encoding: str | None = None,
        tiers: Sequence[str] = (),
        wants_text: bool = True,
    ) -> None:
        super().__init__(columns, encoding, tiers, wants_text)
        self.clips: list[Clip] = []
        self.skipped: list[dict[str, str]] = []
        self.skipped_splits: list[str] = []  # of those rows; empty where it is not known

    def add(self, source: str | Path) -> list[Clip]:
        """Read one source, and return the clips that it added."""
        path = Path(source).expanduser()
        try:
            found = layouts.read_source(path, self)
            clips = clips_of(found)
            self._check_speakers(clips)
        finally:
            self.print_warnings()
        if not found:
            raise InputError(f"{path}: found no clips in it; give a table with rows, or a folder with audio")
        for item in skips_of(found):
            self.skip(item.source, item.reason, item.split)
        self.clips += clips
        return clips

    def skip(self, source: str, reason: str, split: str = "") -> None:
        self.skipped.append({"source": source, "reason": reason})
        self.skipped_splits.append(split)

    def _check_speakers(self, clips: list[Clip]) -> None:
        """One person under two spellings could be on both sides of the validation split."""
        spellings: dict[str, str] = {}
        for clip in clips:
            clip.speaker = " ".join(unicodedata.normalize("NFC", clip.speaker).split())
            plain = unicodedata.normalize("NFKC", clip.speaker).casefold().strip(". ")
            first = spellings.setdefault(plain, clip.speaker)
            if first != clip.speaker:
                pair = f"{first!r} and {clip.speaker!r}"
                self.warn(f"{clip.source} ({pair})", "speakers' names differ only in form; spell each one way")


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read a source, for every command that takes one."""
    add = parser.add_argument_group(
        "reading sources", "A column is given by its name, or its number from 1."
    ).add_argument
    add("--tier", action="append", default=[], metavar="NAME", help="the ELAN or Praat tier to read; may be repeated")
    for role in _NAMEABLE_COLUMNS:
        off = "; none ignores it" if role == "split" else ""
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual{off}")
    add("--encoding", help="of text files that are not Unicode, such as cp1251 (detected)")


def open_corpus(args: argparse.Namespace) -> Corpus:
    """An empty corpus that reads its sources as the flags say."""
    flags = vars(args)
    columns = {role: flags.get(f"{role}_column") for role in _NAMEABLE_COLUMNS}
    return Corpus(columns, args.encoding, flags.get("tier", ()), wants_text=flags.get("kind") != "audio")
