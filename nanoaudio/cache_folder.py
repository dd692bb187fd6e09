"""The folder of things that can be computed again, and the bound on its size."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nanoaudio.console import InputError

_USUAL_GIGABYTES = 10  # 25 to 50 hours of w2v-BERT's features
_HEX = "[0-9a-f]"
_OUR_FILES = (f"features/{16 * _HEX}/{40 * _HEX}.np[yz]", f"int8/{16 * _HEX}.pt")  # the folder may hold the user's too


def root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "nanoaudio")
    return Path(os.environ.get("NANOAUDIO_CACHE", usual)).expanduser()


def _most_bytes() -> float:
    given = os.environ.get("NANOAUDIO_CACHE_GB", str(_USUAL_GIGABYTES))
    with suppress(ValueError):
        if float(given) >= 0:
            return 1e9 * float(given)
    raise InputError(f"NANOAUDIO_CACHE_GB is {given!r}; give a number of gigabytes, such as 10")


def note_use(path: Path) -> None:
    with suppress(OSError):  # it may be another user's
        os.utime(path)


def trim(in_use: Collection[Path], room_bytes: float = 0) -> None:
    """Delete what was used longest ago, until the cache is within its bound. The files `in_use` stay."""
    files = {}
    for pattern in _OUR_FILES:
        for path in root().glob(pattern):
            with suppress(OSError):
                files[path] = path.stat()
    excess = room_bytes + sum(file.st_size for file in files.values()) - _most_bytes()
    for path in sorted(files.keys() - in_use, key=lambda path: files[path].st_mtime):
        if excess <= 0:
            break
        excess -= files[path].st_size
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # if that was its last
