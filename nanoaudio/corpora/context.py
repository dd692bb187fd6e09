"""What every layout is handed: the user's choices, and what has been learnt so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from nanoaudio.console import InputError, say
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
        self._remarks: list[str] = []
        self._warnings: dict[str, list[str]] = defaultdict(list)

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
        """Note a doubt. Each message is printed once for a source, with a count."""
        self._warnings[message].append(str(where))

    def remark(self, message: str) -> None:
        self._remarks.append(message)

    def fresh(self) -> "Context":
        """One with the same choices of tiers and encoding, for a look whose messages nobody sees."""
        return Context(None, self.encoding, self.tiers, self.wants_text)

    def print_warnings(self) -> None:
        for message in self._remarks:
            say(message)
        self._remarks.clear()
        for message, places in self._warnings.items():
            first, *others = dict.fromkeys(places)
            more = f" and {len(others)} more" if others else ""
            say(f"warning: {first}{more}: {message}")
        self._warnings.clear()
