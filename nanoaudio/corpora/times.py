"""Times as people and tools write them."""

import math
from typing import Any

from nanoaudio.console import InputError


def seconds(value: Any, column: str) -> float:
    """Seconds from 1.5, 1,5 or 00:00:01.500. A column whose name ends in _ms counts milliseconds."""
    try:
        parts = [float(part) for part in str(value).replace(",", ".").split(":")]
    except ValueError:
        parts = []
    if not 1 <= len(parts) <= 3 or not all(0 <= part < math.inf for part in parts):
        raise InputError(f"{column} {value!r} is not a time; write seconds, as in 12.5")
    total = sum(part * 60**place for place, part in enumerate(reversed(parts)))
    return total / 1000 if column.endswith("_ms") else total
