"""From a file's bytes to its text and its lines."""

import codecs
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
_SAMPLE_BYTES = 1_000_000
_STRAY_SHARE = 0.2  # in other encodings, far more of the letters are no UTF-8
_TELLING_BYTES = 20  # so many that continue a letter do not form UTF-8 by chance
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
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


def _stray_byte(data: bytes) -> int | None:
    """The place of the first byte that is not UTF-8, in a file whose other letters mostly are."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        around = data[max(0, error.start - _SAMPLE_BYTES) : error.start + _SAMPLE_BYTES].decode(errors="replace")
        n_bad = around.count("\ufffd")
        n_beyond_ascii = len(around) - len(around.encode("ascii", "ignore"))
        return error.start if n_bad <= _STRAY_SHARE * n_beyond_ascii else None
    return None


def _not_text(path: Path, data: bytes, place: int, encoding: str) -> InputError:
    line = 1 + data.count(b"\n", 0, place)
    return InputError(f"{path}:{line}: not text in {encoding}; retype that line, or give the right --encoding")


def _decode(data: bytes, path: Path, encoding: str | None, warn: Warn) -> str:
    """An encoding that is given wins over any guess, but not over a byte order mark."""
    import chardet

    if encoding and not data.startswith(_MARKS):
        as_utf8 = data.decode(errors="replace")
        if "\ufffd" not in as_utf8 and len(data) - len(as_utf8) >= _TELLING_BYTES and "utf" not in encoding.lower():
            warn(path, f"read as {encoding}, though it looks like UTF-8; if so, save the others as UTF-8 too")
    else:
        if (place := _stray_byte(data)) is not None:
            raise _not_text(path, data, place, "UTF-8, as the rest is")
        guess = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data))["encoding"]
        encoding = (guess or "utf-8").lower()
        if not encoding.startswith(("utf", "ascii")):
            sample = re.search(rb"[ -~]{0,20}[\x80-\xff\x1b][^\r\n]{0,40}", data[:_SAMPLE_BYTES])
            shown = sample[0].decode(encoding, "ignore") if sample else ""
            warn(path, f"not UTF-8, so read as {encoding}, as in {shown!r}; if that is wrong, give --encoding")
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown; try a name such as cp1251 or shift_jis") from error
    except UnicodeError as error:
        raise _not_text(path, data, getattr(error, "start", 0), encoding) from error


def read_text(path: Path, encoding: str | None = None, warn: Warn = _warn) -> str:
    """A file's text, gzipped or not."""
    data = _read_bytes(path)
    text = _decode(data, path, encoding, warn) if data else ""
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
