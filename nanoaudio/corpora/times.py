"""Times as people and tools write them."""

import math
import re
import unicodedata
from typing import Any

from nanoaudio.alphabet import Rulebook
from nanoaudio.console import InputError

_SECONDS = ("_s", "_sec", "_secs", "_seconds", "_ss_msec", "_hh_mm_ss_ms")  # the last two are ELAN's
_MILLISECONDS = ("_ms", "_msec", "_milliseconds")
SAMPLES = ("_sample", "_samples")
UNITS = ("", *_SECONDS, *_MILLISECONDS, *SAMPLES)  # the endings that a column's name may have

_GROUPED = re.compile(r"([1-9]\d{0,2}(?:([,. '])\d{3})(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")  # 1,234.5 or 1.234,5 or 1 234
_DECIMAL_MARK = re.compile(r"([.,])(?:\d\d?|\d{4,})$")  # one that cannot mark thousands
_UNIT = re.compile(r"(?<=\d) ?(ms|s|sec)$")


def remove_thousands(rows: list[dict[str, Any]], columns: list[str], book: Rulebook, place: object) -> None:
    """Alone, 1,203 is a little over one. Its comma marks thousands if another time has a decimal point."""
    cells = [(row, name) for row in rows for name in columns if isinstance(row.get(name), str)]
    decimal_marks = {found[1] for row, name in cells if (found := _DECIMAL_MARK.search(row[name]))}
    for row, name in cells if len(decimal_marks) == 1 else []:
        if (grouped := _GROUPED.fullmatch(row[name])) and grouped[2] not in decimal_marks:
            whole = row[name].replace(grouped[2], "")
            if book.applies("thousands", place, row[name], whole, is_text=False):
                row[name] = whole


def _without_thousands(text: str, column: str) -> str:
    grouped = _GROUPED.fullmatch(text)
    if not grouped:
        return text
    whole, mark, fraction = grouped.groups()
    if mark in ".," and whole.count(mark) == 1 and not fraction:  # 1,500 is a fraction, if it counts seconds
        if mark == "," and column.endswith(_MILLISECONDS + SAMPLES) and not column.endswith(_SECONDS):
            raise InputError(f"in {column} {text!r} the comma could mark thousands or decimals; write no separator")
        return text
    return f"{whole.replace(mark, '')}.{fraction or 0}"


def seconds(value: Any, column: str) -> float:
    """Seconds from 1.5, 1,5, 1500 ms or 00:00:01.500. A column whose name ends in _ms counts milliseconds."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    in_milliseconds = column.endswith(_MILLISECONDS) and not column.endswith(_SECONDS) and ":" not in text
    unit = _UNIT.search(text)
    if unit:
        in_milliseconds = unit[1] == "ms"
        text = text[: unit.start()]
    text = _without_thousands(text, column)
    try:
        parts = [float(part) for part in text.replace(",", ".").split(":")]
    except ValueError:
        parts = []
    total = sum(part * 60**place for place, part in enumerate(reversed(parts[:3])))
    if not 1 <= len(parts) <= 3 or min(parts) < 0 or not math.isfinite(total):
        raise InputError(f"{column} {str(value)[:40]!r} is not a time; write seconds, as in 12.5")
    return total / 1000 if in_milliseconds else total


def span(start: Any, end: Any, columns: tuple[str, str] = ("start", "end")) -> tuple[float, float]:
    """The start and the end of something that lasts a while."""
    first, last = map(seconds, (start, end), columns)
    if last <= first:
        raise InputError(f"it ends at {last:g} s, not after its start; mend the times, and mark no thousands")
    return first, last
