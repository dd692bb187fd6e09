"""Recognise a table, a folder or a known corpus, and list its clips. `layouts.py` says what is tried."""

import argparse
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from nanoaudio.console import InputError, counting_repeats, say_or_count
from nanoaudio.corpora import cue_text, layouts
from nanoaudio.corpora.clips import Author, Clip, Skipped, clips_of, skips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.layouts import lists_clips
from nanoaudio.corpora.paths import AudioNotFound

_NOBODY = {"?", "??", "???", "n/a", "nan", "none", "null", "unknown", "unspecified", "unnamed", "not specified"}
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
        self.skipped: list[Skipped] = []

    def add(self, source: str | Path) -> list[Clip]:
        """Read one source, and return the clips that it added."""
        path = Path(source).expanduser()
        with counting_repeats():
            found = layouts.read_source(path, self)
            clips = clips_of(found)
            if not self.captions:
                cue_text.without_constant_speakers(clips, self)
        for clip in clips:
            clip.given_as = str(path)
        if not found:
            raise InputError(f"{path}: found no clips in it; give a table with rows, or a folder with audio")
        self.skipped += skips_of(found)
        self.clips += clips
        return clips

    def skip(self, source: str, reason: str | InputError) -> None:
        self.skipped.append(Skipped(source, reason))

    def say_skipped(self, label: str = "skipped") -> None:
        with counting_repeats():
            for item in self.skipped:
                say_or_count(f"{label} {item.source}: {item.reason}")

    def merge_speakers(self) -> None:
        """Give each speaker one name, or one voice could be on both sides of a split. Call it after the last add()."""
        spellings: dict[str, str] = {}
        for clip in sorted(self.clips, key=lambda clip: clip.author):  # no draft renames anyone
            written = " ".join(unicodedata.normalize("NFC", clip.speaker).split())
            plain = _plain_name(written)
            clip.speaker = spellings.setdefault(plain, written) if plain else ""
            if plain and clip.speaker != written:
                self.warn(f"{clip.source} ({written!r})", f"taken for the speaker {clip.speaker!r}")


@lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    """The same for Ann Lee, ann_lee and ANN LEE., and for 7, 007 and 7.0. Empty for a word that names nobody."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    if number := re.fullmatch(r"0*(\d+?)(\.0+)?", folded):
        return number[1]
    plain = " ".join(re.split(r"[\s._\-\u200b-\u200f\ufeff]+", folded)).strip()
    return "" if plain in _NOBODY else plain


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read a source, for every command that takes one."""
    add = parser.add_argument_group(
        "reading sources", "A column is given by its name, or its number from 1."
    ).add_argument
    add(
        "--tier",
        action="append",
        default=[],
        metavar="NAME",
        help="the name or number of a tier to read; may be repeated",
    )
    for role in _NAMEABLE_COLUMNS:
        off = "; none ignores it" if role == "split" else ""
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual{off}")
    add("--encoding", help="of the text files, such as cp1251 (detected)")


def open_corpus(args: argparse.Namespace) -> Corpus:
    """An empty corpus that reads its sources as the flags say."""
    flags = vars(args)
    columns = {role: flags.get(f"{role}_column") for role in _NAMEABLE_COLUMNS}
    return Corpus(columns, args.encoding, flags.get("tier", ()), wants_text=flags.get("kind") != "audio")
