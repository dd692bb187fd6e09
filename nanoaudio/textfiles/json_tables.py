"""JSON lines and JSON documents. Numbers stay as they were written, since a transcript may look like one."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanoaudio.console import InputError
from nanoaudio.textfiles.rows import Row, column_name

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_VALUE_START = re.compile(r"[^\s,\[\]]")


def _row(number: int, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(number, fault='not a JSON object; write {"audio": ..., "text": ...}')
    cells = {}
    for key, cell in value.items():
        cells[column_name(key)] = cell.strip() if isinstance(cell, str) else cell
    return Row(number, cells)


def _document_rows(text: str, path: Path) -> Iterator[Row]:
    """The items of one list, or objects printed over several lines each."""
    number, position = 1, 0
    while found := _VALUE_START.search(text, position):
        start = found.start()
        number += text.count("\n", position, start)
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}: not valid JSON ({error}); mend it") from error
        yield _row(number, value)
        number += text.count("\n", start, position)


def _line_rows(lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith(("#", "//")):
            continue
        try:
            yield _row(number, _DECODER.decode(line.rstrip(",")))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            yield Row(number, fault=f"not valid JSON ({cause}); mend the line")


def json_rows(lines: list[str], path: Path) -> Iterator[Row]:
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("[") or first == "{":
        return _document_rows("\n".join(lines), path)
    return _line_rows(lines)
