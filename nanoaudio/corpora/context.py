"""What every layout is handed: the user's choices, and what has been learnt so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from nanoaudio.alphabet import RULES_VERSION, Rulebook, Rules
from nanoaudio.console import InputError, counting_repeats, say_or_count
from nanoaudio.corpora.clips import Clip, Skipped
from nanoaudio.corpora.columns import Columns
from nanoaudio.corpora.paths import Finder
from nanoaudio.storage import Ledger
from nanoaudio.textfiles.lines import read_lines


class Context(Rulebook):
    def __init__(
        self,
        columns: dict[str, str | None] | None = None,
        encoding: str | None = None,
        tiers: Sequence[str] = (),
        wants_text: bool = True,
        rules: Rules | None = None,
    ) -> None:
        super().__init__({"version": RULES_VERSION} if rules is None else rules)
        self.columns = Columns(columns or {})
        self.encoding = encoding
        self.tiers = list(tiers)
        self.wants_text = wants_text  # if not, no tier has to be chosen
        self.finder = Finder(self)
        self.ledger_of = cache(Ledger)
        self.captions = False  # whether a table had caption columns
        self.has_tiers = False
        self.tables: dict[Path, None] = {}  # those that were read, in order
        self.used: set[Path] = set()  # every other file that gave clips or their text
        self.transcript_of: dict[str, Path] = {}  # for each recording of the latest source, that of a person
        self.warnings: dict[str, None] = {}  # in order
        self.remarks: list[str] = []
        self.clips: list[Clip] = []
        self.skipped: list[Skipped] = []  # what is faulty
        self.left_out: dict[str, list[str]] = defaultdict(list)  # the places of sound clips, by the reason

    def read_lines(self, path: Path) -> list[str]:
        if self.encoding or not self.is_on("encodings"):
            return read_lines(path, self.encoding or "utf-8", self.warn)
        return read_lines(path, None, self._warn_of_guess)

    def _warn_of_guess(self, path: object, message: str) -> None:
        self.may("encodings", path, "bytes", message)
        self.warn(path, message)

    def filled_lines(self, path: Path) -> Iterator[tuple[str, str]]:
        """The place and the stripped text of each line that is not blank."""
        self.used.add(path)
        for number, line in enumerate(self.read_lines(path), 1):
            if line.strip():
                yield f"{path}:{number}", line.strip()

    def warn(self, where: object, message: str) -> None:
        """Say a doubt, once for each place."""
        line = f"{where}: {message}"
        if line not in self.warnings:
            self.warnings[line] = None
            say_or_count(f"warning: {line}")

    def skip(self, source: str, reason: str | InputError) -> None:
        self.skipped.append(Skipped(source, reason))

    def say_skipped(self, label: str = "skipped") -> None:
        with counting_repeats():
            for item in self.skipped:
                say_or_count(f"{label} {item.source}: {item.reason}")

    def rewrite(self, rule: str, clip: Clip, text: str) -> None:
        if self.applies(rule, clip.source, clip.texts[0], text):
            clip.texts = [text]

    def leaves_out(self, rule: str, clip: Clip, reason: str) -> bool:
        """Whether a rule may leave out a clip. If so, that is counted."""
        may = self.applies(rule, clip.source, clip.texts[0], "")
        if may:
            self.left_out[f"{reason} (--without {rule} keeps them)"].append(clip.source)
        return may
