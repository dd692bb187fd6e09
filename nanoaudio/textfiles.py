"""Read text, tables and YAML the way people, Windows and spreadsheets save them."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from nanoaudio.console import InputError, say

MAX_LINE = 1_000_000  # characters
DELIMITERS = "\t,;|"
Rows = Iterator[tuple[int, dict[str, Any] | str]]  # a line number, and its cells by column or what is wrong with it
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


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell).lower()).strip("_")


def _quoted(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The first record under CSV's quoting rules and the lines it spans; no cells if it breaks those rules."""
    gap = re.escape(delimiter)
    reader = csv.reader(
        (re.sub(f'" +(?={gap}|$)', '"', line) + "\n" for line in lines),
        delimiter=delimiter, strict=True, skipinitialspace=True,
    )  # fmt: skip
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def find_header(lines: list[str], is_header: Callable[[list[str]], int]) -> tuple[int, str, list[str]] | None:
    """The index, delimiter and column names of the line near the top that `is_header` rates highest."""
    found, best = None, 0
    for index, line in enumerate(lines[:50]):
        for delimiter in DELIMITERS:
            names = [column_name(cell) for cell in _quoted([line], delimiter)[0] or line.split(delimiter)]
            if (rating := is_header(names)) > best:
                found, best = (index, delimiter, names), rating
    return found


def delimited_rows(
    lines: list[str], start: int, delimiter: str, names: list[str], is_row: Callable[[dict[str, str]], bool] | None
) -> Rows:
    """Rows from line index `start` on. With no `is_row`, quotes are plain text, as in Common Voice and LJSpeech.

    Otherwise a quoted cell may span lines, unless `is_row` says that one of them is a row in its own right:
    then the quote was never closed, and is text.
    """
    widths = Counter(line.count(delimiter) + 1 for line in lines[start:] if '"' not in line and line.strip())
    widest = max(len(names), max(widths, key=widths.__getitem__, default=0))  # some tools end every row with a comma
    end = start
    while (index := end) < len(lines):
        cells, end = lines[index].split(delimiter), index + 1
        if is_row and '"' in lines[index]:
            quoted, span = _quoted(lines[index : index + 200], delimiter)
            inside = (dict(zip(names, line.split(delimiter), strict=False)) for line in lines[end : index + span])
            if quoted and not any(map(is_row, inside)):
                cells, end = quoted, index + span
        cells = [cell.strip() for cell in cells]
        if not any(cells) or (index < start + 1 or len(cells) > 1) and list(map(column_name, cells)) == names:
            continue  # a blank row, or the header again where two tables were joined
        unnamed = any(cell for cell, name in zip(cells[1:], names[1:], strict=False) if not name)
        if len(cells) > widest or any(cells[len(names) :]) or unnamed:
            yield index + 1, f"more cells than the header names; put quotes around text that holds {delimiter!r}"
        else:
            yield index + 1, dict(zip(names, cells, strict=False))


def json_rows(lines: list[str], path: Path) -> Rows:
    """JSON lines, or one JSON list. Numbers stay as they were written: a transcript may look like one."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)

    def row(value: Any) -> dict[str, Any] | str:
        if not isinstance(value, dict):
            return 'not a JSON object; write {"audio": ..., "text": ...}'
        return {column_name(key): cell.strip() if isinstance(cell, str) else cell for key, cell in value.items()}

    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("[") or first == "{":  # one list, or objects printed over several lines
        text, position = "\n".join(lines), 0
        gap, number = re.compile(r"[\s,\[\]]*"), 1
        while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            number += text.count("\n", position, start)
            try:
                value, position = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}:{number}: not valid JSON ({error}); mend it") from error
            yield number, row(value)
            number += text.count("\n", start, position)
        return
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                yield number, row(decoder.decode(line.strip().rstrip(",")))
            except (ValueError, RecursionError) as error:
                yield number, f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')}); mend the line"


def read_settings(path: Path) -> Iterator[tuple[str, str, str | None]]:
    """Place, key and value of each setting in a flat YAML file. Values stay text, for the setting's type to read."""
    lines = [line.replace("\xa0", " ").expandtabs(4) for line in read_lines(path)]
    try:
        documents = [node for node in yaml.compose_all("\n".join(lines), yaml.SafeLoader) if node.value]
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", "unreadable")
        raise InputError(f"{path}:{mark.line + 1 if mark else 1}: {problem}; write one `key: value` a line") from error
    seen = set()
    for document in documents:
        for key, value in document.value if isinstance(document, yaml.MappingNode) else [(document, None)]:
            where = f"{path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
                raise InputError(f"{where}: not a plain setting; write one `key: value` a line")
            if (name := column_name(key.value)) in seen:
                raise InputError(f"{where}: {name} is set twice; keep one")
            seen.add(name)
            yield where, name, None if value.tag.endswith(":null") else value.value.strip()
