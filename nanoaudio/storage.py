"""Files that are never half written, never run code, and never replace the user's own."""

import hashlib
import os
import secrets
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from nanoaudio.console import MEMORY_FIX, InputError, OutOfMemory, is_out_of_memory

LEDGER = ".nanoaudio-outputs"  # in each folder that we write to: a hash a line, only ever appended
_PARTIAL = ".nanoaudio.partial"
_SIGNATURE_CHARACTERS = 40
_WINDOWS_WAITS_SECONDS = (0.1, 0.2, 0.5, 1, 2)
_SIGNED_BLOCK_BYTES = 1 << 20
_SIGNED_BLOCKS = 32  # a larger file is known by its size and this many blocks, from its first to its last


# ---- Whose file is it?


def _signature(name: str, content: Path) -> str:
    """A hash of a file's name and content. Dates are left out, so that a copied folder is still ours."""
    size = content.stat().st_size
    digest = hashlib.sha1(os.fsencode(f"{name}/{size}/"))
    last_block = max(0, size - _SIGNED_BLOCK_BYTES)
    stride = max(_SIGNED_BLOCK_BYTES, size // _SIGNED_BLOCKS)
    with open(content, "rb") as file:
        for offset in [*range(0, last_block, stride), last_block]:
            file.seek(offset)
            digest.update(file.read(_SIGNED_BLOCK_BYTES))
    return digest.hexdigest()


def content_id(path: Path) -> str:
    """The same for a file wherever it lies, and whatever its name."""
    return _signature("", path)


def _hash_of(fact: tuple[str, ...]) -> str:
    return hashlib.sha1(ascii(fact).encode()).hexdigest()


class Ledger:
    """What we have written in one folder, as hashes: of each file as we left it, and of any other fact about it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LEDGER

    @cached_property
    def _lines(self) -> dict[str, int]:
        """Where each hash last stands. A full disk may have left half of another before it."""
        lines = self.path.read_text("ascii", "ignore").split() if self.path.is_file() else []
        return {line[-_SIGNATURE_CHARACTERS:]: number for number, line in enumerate(lines, 1)}

    def add_file(self, name: str, content: Path) -> None:
        with open(self.path, "a", encoding="ascii") as ledger:
            ledger.write(_signature(name, content) + "\n")
            ledger.flush()
            os.fsync(ledger.fileno())

    def is_unedited(self, path: Path) -> bool:
        return bool(self._lines) and path.is_file() and _signature(path.name, path) in self._lines

    def add(self, *fact: str) -> None:
        """It is synced with the next file."""
        with open(self.path, "a", encoding="ascii") as ledger:
            ledger.write(_hash_of(fact) + "\n")

    def when(self, *fact: str) -> int:
        """Higher for what was added later, and 0 for what never was."""
        return self._lines.get(_hash_of(fact), 0)


def foreign_files(paths: Iterable[Path]) -> list[Path]:
    """Those of `paths` that exist, and that nanoaudio did not write or that have changed since."""
    ledger_of = cache(Ledger)
    return [path for path in paths if os.path.lexists(path) and not ledger_of(path.parent).is_unedited(path)]


def guard_outputs(paths: Iterable[Path], overwrite: bool = False) -> None:
    """The one rule for every output: replace only what we wrote and nobody has changed, unless told to."""
    foreign = [] if overwrite else foreign_files(paths)
    if foreign:
        others = f" (and {len(foreign) - 1} more)" if len(foreign) > 1 else ""
        raise InputError(
            f"{foreign[0]}{others} would be overwritten, and it is not nanoaudio's or has been edited; "
            "choose another --out, move it away, or give --overwrite"
        )


def guard_named_output(path: Path, begins_with: bytes, overwrite: bool) -> None:
    """For a file whose name the user gives: of our own files too, it replaces only one of its kind."""
    guard_outputs([path], overwrite)
    if path.is_file() and not overwrite:
        with open(path, "rb") as file:
            head = file.read(len(begins_with) + 1).lstrip()
        if head and not head.startswith(begins_with):
            raise InputError(f"{path} would be overwritten, and it is another kind of file; choose another name")


def record_outputs(paths: Iterable[Path]) -> None:
    """Note that these files, as they are now, are ours to replace. Those that do not exist are passed over."""
    for path in paths:
        if path.is_file():
            Ledger(path.parent).add_file(path.name, path)


# ---- Writing


def write_error(path: Path, error: Exception) -> InputError:
    if is_out_of_memory(error):
        return OutOfMemory(f"{path}: not enough memory to write it; what was there is intact: {MEMORY_FIX}")
    cause = getattr(error, "strerror", None) or "the disk may be full"
    if isinstance(error, PermissionError):
        fix = "close any program that has it open" if sys.platform == "win32" else "check the permissions"
    elif isinstance(error, (FileNotFoundError, IsADirectoryError, NotADirectoryError)):
        fix = "check the path"
    else:
        fix = "make room"
    return InputError(f"{path}: could not be written ({cause}); what was there is intact: {fix}, rerun")


def _rename(partial: Path, path: Path) -> None:
    """Windows refuses while any program has the file open, as a virus scanner has for a moment."""
    for seconds in _WINDOWS_WAITS_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(seconds)
    os.replace(partial, path)


@contextmanager
def replacing(path: Path, record: bool = False, may_replace: Callable[[], bool] | None = None) -> Iterator[IO[bytes]]:
    """Write beside `path`, sync, then rename: a reader sees the old file or the new one, whole.

    `record` does what record_outputs does, but before the rename, so that no crash leaves our file unrecorded.
    `may_replace` is asked at the last moment, and if it says no, nothing is written.
    """
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}{_PARTIAL}")
    try:
        with open(partial, "wb") as file:  # unlike a tempfile's, its permissions follow the umask
            yield file
            file.flush()
            os.fsync(file.fileno())
        if may_replace and not may_replace():
            return
        if record:
            Ledger(path.parent).add_file(path.name, partial)
        _rename(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def replacing_named(path: Path, begins_with: bytes, overwrite: bool) -> AbstractContextManager[IO[bytes]]:
    """As guard_named_output allows at the moment of writing, which may be long after the command began."""
    guard_named_output(path, begins_with, overwrite)
    return replacing(path, record=True)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Be the only writer of a folder, and clear what a killed one left half written. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder}: another job is writing here; wait for it, or choose another --out") from None
    try:
        for partial in folder.glob(f".*{_PARTIAL}"):
            partial.unlink()
        yield
    finally:
        lock.release()


# ---- Tensors and plain data


def save_tensors(path: Path, kind: str, version: int, content: dict[str, Any], record: bool = False) -> None:
    with replacing(path, record) as file:
        torch.save({"format": f"nanoaudio {kind}", "version": version, **content}, file)


def load_tensors(
    path: Path, kind: str, version: int, fix: str, verify: bool = True, permanent: bool = False
) -> dict[str, Any]:
    """Map what save_tensors wrote. `verify` reads it all once to compare checksums, which torch does not.

    Windows cannot replace a mapped file, so there only a `permanent` one is mapped, and any other is read.
    """
    mapped = permanent or sys.platform != "win32"
    if not path.is_file():
        raise InputError(f"{path}: no such file; {fix}")
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if verify and archive.testzip():
                raise ValueError("wrong checksum")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive can fail in any way
        if is_out_of_memory(error):
            raise OutOfMemory(f"{path}: not enough memory to open it; {MEMORY_FIX}") from error
        raise InputError(f"{path}: damaged, or not a nanoaudio {kind}; {fix}") from error
    if not isinstance(content, dict) or content.get("format") != f"nanoaudio {kind}":
        raise InputError(f"{path}: not a nanoaudio {kind}; {fix}")
    if not isinstance(content.get("version"), int):
        raise InputError(f"{path}: damaged, for it states no version; {fix}")
    if content["version"] not in range(1, version + 1):
        raise InputError(f"{path}: format {content['version']} is newer than this code's {version}; upgrade nanoaudio")
    return content
