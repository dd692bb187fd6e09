"""What every layout yields: a clip, or the reason why a row gave none."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from nanoaudio.console import InputError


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
    model_labelled: bool = False  # its text is a model's guess, so it must not be validated on
    embedded: Callable[[], bytes] | None = None  # fetches audio held inside a table; `audio` is then only a unique name


@dataclass(slots=True)
class Skipped:
    source: str
    reason: str
    split: str = ""


Found = Clip | Skipped


class Undecided(InputError):
    """A file holds clips, but only the user can say how to read them. Skipping it would lose them all."""


def clips_of(found: Iterable[Found]) -> list[Clip]:
    return [item for item in found if isinstance(item, Clip)]


def skips_of(found: Iterable[Found]) -> list[Skipped]:
    return [item for item in found if isinstance(item, Skipped)]
