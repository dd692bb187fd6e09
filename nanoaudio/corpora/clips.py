"""What every layout yields: a clip, or the reason why a row gave none."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from nanoaudio.console import InputError


class Author(IntEnum):
    """Who wrote a text, from the most trusted to the least."""

    PERSON = 0
    CORRECTED = 1  # a person, from a model's draft. It leans towards that model, so it is not validated on
    MODEL = 2  # in a table of model-labelled clips
    DRAFT = 3  # in a draft of a whole recording, which nobody has touched


@dataclass(slots=True)
class Clip:
    source: str  # where it is listed, as file:line
    audio: str
    texts: list[str] = field(default_factory=list)  # none, one transcript, or any number of captions
    start: float = 0
    end: float | None = None
    speaker: str = ""
    split: str = ""
    maybe_cut: bool = False  # start and end count in a video, of which the file may hold just that part
    channel: int | None = None  # the one to decode, counted from 0; None mixes them all
    author: Author = Author.PERSON
    given_as: str = field(default="", compare=False)  # the source that led to it
    tier: str = ""  # of an ELAN or Praat file
    embedded: Callable[[], bytes] | None = None  # fetches audio held inside a table; `audio` is then only a unique name

    @property
    def model_labelled(self) -> bool:
        return self.author >= Author.MODEL


@dataclass(slots=True)
class Skipped:
    source: str
    reason: str | InputError
    split: str = ""
    author: Author = Author.PERSON

    def __post_init__(self) -> None:
        if isinstance(self.reason, InputError):  # its traceback would keep every frame's data in memory
            self.reason = type(self.reason)(str(self.reason).removeprefix(f"{self.source}: "))


Found = Clip | Skipped


class Undecided(InputError):
    """A file holds clips, but only the user can say how to read them. Skipping it would lose them all."""


def clips_of(found: Iterable[Found]) -> list[Clip]:
    return [item for item in found if isinstance(item, Clip)]


def author_of(found: Iterable[Found]) -> Author:
    """The most trusted of their authors."""
    return min((item.author for item in found), default=Author.PERSON)


def skips_of(found: Iterable[Found]) -> list[Skipped]:
    return [item for item in found if isinstance(item, Skipped)]
