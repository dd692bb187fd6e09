"""What every layout is handed: the user's choices, and what has been learnt so far."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from nanoaudio.console import InputError, say_or_count
from nanoaudio.corpora.columns import Columns
from nanoaudio.corpora.paths import Finder
from nanoaudio.storage import Ledger
from nanoaudio.textfiles.lines import read_lines

ONLY_RECORDING = "no recording has its name, so it was taken for the text of the only one beside it"


class Context:
    def __init__(
        self,
        columns: dict[str, str | None] | None = None,
        encoding: str | None = None,
        tiers: Sequence[str] = (),
        wants_text: bool = True,
    ) -> None:
        self.columns = Columns(columns or {})
        self.encoding = encoding
        self.tiers = list(tiers)
        self.wants_text = wants_text  # if not, no tier has to be chosen
        self.finder = Finder()
        self.captions = False  # whether a table had caption columns
        self.tables: dict[Path, None] = {}  # those that were read, in order
        self.ledger_of = cache(Ledger)
        self.warnings: dict[str, None] = {}  # in order
        self.is_quiet = False

    def read_lines(self, path: Path) -> list[str]:
        return read_lines(path, self.encoding, self.warn)

    def filled_lines(self, path: Path) -> Iterator[tuple[str, str]]:
        """The place and the stripped text of each line that is not blank."""
        for number, line in enumerate(self.read_lines(path), 1):
            if line.strip():
                yield f"{path}:{number}", line.strip()

    def recording_of(self, text: Path) -> str:
        named = self.finder.audio_near(text)
        if named:
            return named
        only = self.finder.only_audio(text)
        if not only:
            raise InputError(f"{text}: found no recording for it; put {text.stem}.wav, or the like, beside it")
        self.warn(text, ONLY_RECORDING)
        return only

    def warn(self, where: object, message: str) -> None:
        """Say a doubt, once for each place."""
        line = f"{where}: {message}"
        if line not in self.warnings and not self.is_quiet:
            self.warnings[line] = None
            say_or_count(f"warning: {line}")

    def fresh(self) -> "Context":
        """One with the same choices of tiers and encoding, for a look whose messages nobody sees."""
        context = Context(None, self.encoding, self.tiers, self.wants_text)
        context.is_quiet = True
        return context
