"""Recognise a table, a folder or a known corpus, and list its clips. `layouts.py` says what is tried."""

import argparse
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora import layouts
from nanoaudio.corpora.clips import Clip, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import MISSING
from nanoaudio.corpora.tables import TABLES

__all__ = ["MISSING", "TABLES", "Clip", "Corpus", "add_source_flags", "open_corpus"]

_NAMEABLE_COLUMNS = ("audio", "text", "speaker")


class Corpus(Context):
    """The clips of any number of sources, and the rows that had to be left out."""

    def __init__(self, columns: dict[str, str | None] | None = None, encoding: str | None = None) -> None:
        super().__init__(columns or {}, encoding)
        self.clips: list[Clip] = []
        self.skipped: list[dict[str, str]] = []
        self.skipped_splits: list[str] = []  # of those rows; empty where it is not known

    def add(self, source: str | Path) -> list[Clip]:
        """Read one source, and return the clips that it added."""
        path = Path(source).expanduser()
        found = layouts.read_source(path, self)
        if not found:
            raise InputError(f"{path}: found no clips in it; give a table with rows, or a folder with audio")
        clips = []
        for item in found:
            if isinstance(item, Skipped):
                self.skip(item.source, item.reason, item.split)
            else:
                clips.append(item)
        self.clips += clips
        return clips

    def skip(self, source: str, reason: str, split: str = "") -> None:
        self.skipped.append({"source": source, "reason": reason})
        self.skipped_splits.append(split)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read a source, for every command that takes one."""
    add = parser.add_argument_group("reading sources").add_argument
    for role in _NAMEABLE_COLUMNS:
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual")
    add("--encoding", help="of text files that are not Unicode, such as cp1251")


def open_corpus(args: argparse.Namespace) -> Corpus:
    """An empty corpus that reads its sources as the flags say."""
    columns = {role: getattr(args, f"{role}_column") for role in _NAMEABLE_COLUMNS}
    return Corpus(columns, args.encoding)
