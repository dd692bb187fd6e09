"""Rows from JSON of any shape: a list, an object keyed by id, or either of those under some key."""

from typing import Any

from nanoaudio.corpora.columns import Columns
from nanoaudio.corpora.paths import is_audio
from nanoaudio.corpora.splits import split_of
from nanoaudio.textfiles.rows import Row, column_name

_USUAL_KEYS = ("segments", "utterances", "sentences", "data")  # other lists beside these hold the same speech again
_INHERITED = ("audio", "speaker", "split", "channel", "model_labelled", "corrected_draft")  # by its segments
_MAX_DEPTH = 4
NO_ROW = 'it has no audio; write {"audio": ..., "text": ...}'


def _cells(value: dict[str, Any], columns: Columns) -> dict[str, Any]:
    cells = {column_name(key): cell.strip() if isinstance(cell, str) else cell for key, cell in value.items()}
    audio = columns.find("audio", cells)
    part = cells.get(audio)
    if isinstance(part, dict) and "file" in part:  # SpeechBrain: {"file": ..., "start": ..., "stop": ...}
        cells[audio] = part["file"]
        if "stop" in part:
            cells |= {"start_samples": part.get("start", "0"), "end_samples": part["stop"]}
    return cells


def unnest(place: str, value: Any, columns: Columns, inherited: dict[str, Any], depth: int = 0) -> list[Row]:
    """The rows within a value, or the one that it is. An item of a list of rows counts even if it is faulty."""
    if depth > _MAX_DEPTH or not isinstance(value, (list, dict)):
        return []
    cells = _cells(value, columns) if isinstance(value, dict) else {}
    if columns.rate_header(cells) > 1:
        return [Row(place, inherited | cells)]
    names = [columns.find(role, cells) for role in _INHERITED]
    passed_on = inherited | {name: cells[name] for name in names if isinstance(cells.get(name), (str, bool))}

    found = {}
    members = value if isinstance(value, dict) else {str(number): item for number, item in enumerate(value, 1)}
    for key, member in members.items():
        if is_audio(key) and isinstance(member, (str, dict)):
            member = {"audio": key} | (member if isinstance(member, dict) else {"text": member})
        is_row = isinstance(member, dict) and columns.rate_header(_cells(member, columns))
        split = {"split": split_of(key)} if not is_row and split_of(key) else {}
        found[key] = unnest(f"{place}/{key}", member, columns, passed_on | split, depth + 1)
        if isinstance(value, list) and not found[key]:
            found[key] = [Row(f"{place}/{key}", fault=NO_ROW)]
    usual = next((key for key in _USUAL_KEYS if found.get(key)), None)
    rows = found[usual] if usual else [row for own in found.values() for row in own]
    if any(row.cells for row in rows):
        return rows
    return [Row(place, inherited | cells)] if columns.rate_header(cells) else []
