"""JSON lines and JSON documents. Numbers stay as they were written, since a transcript may look like one."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nanoaudio.console import InputError
from nanoaudio.textfiles.rows import CODE_FENCE

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_VALUE_START = re.compile(r"[^\s,\[\]]")
_COMMENTS = ("#", "//", CODE_FENCE)


class Value(NamedTuple):
    line: int
    value: Any
    fault: str = ""  # why the line could not be read


def _cause(error: Exception) -> str:
    return f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})"


def _document_values(text: str, path: Path) -> Iterator[Value]:
    """The items of one list, or objects printed over several lines each."""
    line, position = 1, 0
    while found := _VALUE_START.search(text, position):
        start = found.start()
        line += text.count("\n", position, start)
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{getattr(error, 'lineno', line)}: {_cause(error)}; mend it") from error
        yield Value(line, value)
        line += text.count("\n", start, position)


def _line_values(lines: list[str]) -> Iterator[Value]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line:
            try:
                yield Value(number, _DECODER.decode(line.rstrip(",")))
            except (ValueError, RecursionError) as error:
                yield Value(number, None, f"{_cause(error)}; mend the line")


def json_values(lines: list[str], path: Path) -> Iterator[Value]:
    """The outermost values of a file, or the items of its one list."""
    lines = ["" if line.lstrip().startswith(_COMMENTS) else line for line in lines]
    first = next((line.strip() for line in lines if line.strip()), "")
    goes_on = first.endswith(("{", "[", ",")) and first.count("{") > first.count("}")
    if first.startswith("[") or goes_on:
        return _document_values("\n".join(lines), path)
    return _line_values(lines)
