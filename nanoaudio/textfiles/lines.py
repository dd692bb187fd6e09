"""From a file's bytes to its text and its lines."""

import gzip
import io
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from nanoaudio.console import InputError, say

MAX_LINE = 1_000_000  # characters
MAX_BYTES = 1_000_000_000  # of one file, once unpacked
_BLOCK_BYTES = 4 * MAX_LINE + 1  # more than the longest line takes in any encoding
_GZIP = b"\x1f\x8b"
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"%PDF-", b"{\\rtf")
_DOCUMENTS = (".json", ".eaf")  # these may be one long line

Warn = Callable[[object, str], None]  # takes a place and a message


def _warn(where: object, message: str) -> None:
    say(f"warning: {where}: {message}")


def unpacked(path: Path) -> Path:
    """The name without its .gz."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def suffix_of(path: Path) -> str:
    return unpacked(path).suffix.lower()


def check_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise InputError(f"{path}: it holds more than {MAX_BYTES // 10**6:,} MB; split it into several files")


def _blocks(file: io.BufferedIOBase, path: Path) -> bytes:
    blocks: list[bytes] = []
    while block := file.read(_BLOCK_BYTES):
        blocks.append(block)
        check_size(path, (len(blocks) - 1) * _BLOCK_BYTES + len(block))
        is_one_line = len(block) == _BLOCK_BYTES and b"\n" not in block and b"\r" not in block
        if is_one_line and suffix_of(path) not in _DOCUMENTS:
            raise InputError(f"{path}: a line is longer than {MAX_LINE:,} characters; break it up")
    return b"".join(blocks)


def _read_bytes(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    with open(path, "rb") as file:
        head = file.peek()
        if head.startswith(_CONTAINERS):
            raise InputError(f"{path}: a document, a spreadsheet or an archive, not text; save it as text or unpack it")
        if not head.startswith(_GZIP):
            return _blocks(file, path)
        try:
            return _blocks(gzip.GzipFile(fileobj=file), path)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path}: a damaged gzip file ({error}); copy it again") from error


def read_text(path: Path, encoding: str | None = None, warn: Warn = _warn) -> str:
    """A file's text, gzipped or not. `encoding` serves for files that are not Unicode."""
    import chardet

    data = _read_bytes(path)
    if not data:
        return ""
    guess = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data))["encoding"]
    guess = (guess or "utf-8").lower()
    if guess.startswith("utf") or not encoding:
        encoding = guess
        if not guess.startswith(("utf", "ascii")):
            warn(path, f"not UTF-8, so read as {guess}; if letters look wrong, give --encoding or save it as UTF-8")
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown; try a name such as cp1251 or shift_jis") from error
    except UnicodeError as error:
        raise InputError(f"{path}: not text in {encoding}; save it as UTF-8, or give the right --encoding") from error
    return text.replace("\ufeff", "").rstrip("\x1a\0")  # joined files keep their marks, and DOS ends with one


def read_lines(path: Path, encoding: str | None = None, warn: Warn = _warn) -> list[str]:
    """A file's lines, whatever their endings."""
    text = read_text(path, encoding, warn).replace("\r\r\n", "\n")
    lines = re.split(r"\r\n|\n|\r", text)
    limit = MAX_BYTES if suffix_of(path) in _DOCUMENTS else MAX_LINE
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise InputError(f"{path}:{number}: a NUL byte, which text does not hold; remove it, or save it as UTF-8")
        if len(line) > limit:
            raise InputError(f"{path}:{number}: the line is longer than {MAX_LINE:,} characters; break it up")
    return lines
