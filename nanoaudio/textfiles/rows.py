"""What every kind of table is read into."""

import re
from dataclasses import dataclass, field
from typing import Any

CODE_FENCE = "```"  # around a table that was copied from a page


@dataclass(slots=True)
class Row:
    place: int | str  # a line counted from 1, or a sheet and a row, or a key
    cells: dict[str, Any] = field(default_factory=dict)  # by column name
    fault: str = ""  # why it could not be read


def column_name(cell: str) -> str:
    """One spelling for `File Name`, `fileName` and `file-name`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell)
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")
