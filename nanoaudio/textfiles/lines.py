"""From a file's bytes to its lines."""

import codecs
import re
from pathlib import Path

from nanoaudio.console import InputError, say

MAX_LINE = 1_000_000  # characters
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
# What other code pages look like when read as Western: runs of accents, signs inside words, Czech and Turkish.
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f\xa0…“”’–—]{4}|(?<![a-zA-Z])[À-ÿ]{3}(?![a-zA-Z])"
    r"|[a-z][¡-©«¬®-³µ¶¸¹¼-¿][a-z]|[ƒ†‡ˆ‰˜¹¤¦¨¯¸]|ø[íáì]|[a-z]ì[a-z]|ý[þð]|ðý"
)


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    marked = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    if not marked and not encoding and data[:2000].count(0) > len(data[:2000]) / 8:
        marked = "utf-16-le" if data[1:2000:2].count(0) > data[:2000:2].count(0) else "utf-16-be"
    try:
        return data.decode(marked or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    try:
        text = data.decode(encoding or "cp1252")
        partly_utf8 = marked or not data.decode("utf-8", "ignore").isascii() and re.search("[ÃÂ][\xa0-\xbf]|â€", text)
        if encoding or not (partly_utf8 or _NOT_WESTERN.search(text)):
            if not encoding:
                say(f"warning: {path} is not UTF-8; read as Windows-1252 (if letters look wrong, save it as UTF-8)")
            return text
    except UnicodeDecodeError:
        pass
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown; try a name such as cp1251 or shift_jis") from error
    raise InputError(
        f"{path}:{line}: not {encoding or 'UTF-8'}, and its encoding cannot be told; save it as UTF-8, "
        "or name the encoding, as in --encoding cp1251"
    )


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """A file's lines, whatever their endings. `encoding` serves for files that are not Unicode."""
    with open(path, "rb") as file:
        head = file.read(4 * MAX_LINE + 1)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise InputError(f"{path}: a spreadsheet or an archive, not text; save it as CSV, or unpack it")
        endless = len(head) > 4 * MAX_LINE and b"\n" not in head and b"\r" not in head and path.suffix != ".json"
        text = _decode(head if endless else head + file.read(), path, encoding)
    lines = re.split(r"\r*\n|\r", text.replace("\ufeff", "").rstrip("\x1a\0"))
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise InputError(f"{path}:{number}: binary data, not text; save it as UTF-8")
        if len(line) > MAX_LINE and path.suffix != ".json":
            raise InputError(f"{path}:{number}: the line is longer than {MAX_LINE:,} characters; break it up")
    return lines
