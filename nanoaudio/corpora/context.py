"""What every layout is handed: the user's choices, and what has been learnt so far."""

from collections.abc import Iterator
from pathlib import Path

from nanoaudio import textfiles
from nanoaudio.corpora.columns import Columns
from nanoaudio.corpora.paths import Finder


class Context:
    def __init__(self, columns: dict[str, str | None], encoding: str | None) -> None:
        self.columns = Columns(columns)
        self.encoding = encoding
        self.finder = Finder()
        self.captions = False  # whether a table had caption columns
        self.tables: list[Path] = []
        self.text_owners: dict[Path, str] = {}  # the recording that each transcript file was given to

    def read_lines(self, path: Path) -> list[str]:
        return textfiles.read_lines(path, self.encoding)

    def filled_lines(self, path: Path) -> Iterator[tuple[str, str]]:
        """The place and the stripped text of each line that is not blank."""
        for number, line in enumerate(self.read_lines(path), 1):
            if line.strip():
                yield f"{path}:{number}", line.strip()
