"""Files that are never half written and never run code."""

import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from nanoaudio.console import InputError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, sync, then rename: a reader sees the old file or the new one, whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        cause = getattr(error, "strerror", None) or "the disk may be full"
        raise InputError(
            f"{path}: could not be written ({cause}); what was there is intact: make room, rerun"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Be the only writer of a folder. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder}: another job is writing here; wait for it, or choose another --out") from None
    try:
        for partial in folder.glob(".*.partial"):
            partial.unlink()
        yield
    finally:
        lock.release()


def save_tensors(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format": f"nanoaudio {kind}", "version": version, **content}, file)


def load_tensors(path: Path, kind: str, version: int, fix: str, verify: bool = True) -> dict[str, Any]:
    """Map what save_tensors wrote. `verify` reads it all once to compare checksums, which torch does not."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; {fix}")
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if verify and archive.testzip():
                raise ValueError("wrong checksum")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive can fail in any way
        raise InputError(f"{path}: damaged, or not a nanoaudio {kind}; {fix}") from error
    if not isinstance(content, dict) or content.get("format") != f"nanoaudio {kind}" or "version" not in content:
        raise InputError(f"{path}: not a nanoaudio {kind}; {fix}")
    if content["version"] not in range(1, version + 1):
        raise InputError(f"{path}: format {content['version']} is newer than this code's {version}; upgrade nanoaudio")
    return content
