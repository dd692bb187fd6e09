"""Parquet tables. Audio that is embedded in one stays on disk until it is asked for."""

import json
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from nanoaudio.console import InputError, needs
from nanoaudio.textfiles.rows import Row, column_name

_BATCH_ROWS = 16
_BATCHES_KEPT = 4  # threads ask for rows nearly in order, but not quite
_BUFFER_BYTES = 1 << 20
_LOCK = threading.Lock()


def _open(path: Path) -> Any:
    with needs("pyarrow", f"{path}: reading parquet"):
        import pyarrow.parquet
    return pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path}: not a whole parquet file ({error}); download it again, or run git lfs pull")


class _Column(NamedTuple):
    path: Path
    name: str
    modified: int  # so that a file written anew is opened anew


class _Cursor:
    """Goes through a column in small batches, and keeps the last few."""

    def __init__(self, column: _Column) -> None:
        self.file = _open(column.path)
        self.name = column.name
        self.batches: Iterator[Any] = iter(())
        self.kept: deque[Any] = deque(maxlen=_BATCH_ROWS * _BATCHES_KEPT)
        self.next_row = 0
        self.group_end = 0

    def _seek(self, row: int) -> None:
        """Go to the start of the row group that holds a row."""
        self.group_end = 0
        for group in range(self.file.num_row_groups):
            self.next_row = self.group_end
            self.group_end += self.file.metadata.row_group(group).num_rows
            if row < self.group_end:
                self.batches = self.file.iter_batches(_BATCH_ROWS, [group], [self.name], use_threads=False)
                return

    def cell(self, row: int) -> Any:
        if not self.next_row - len(self.kept) <= row < self.group_end:
            was_at = self.next_row
            self._seek(row)
            if self.next_row != was_at:
                self.kept.clear()
        while self.next_row <= row:
            cells = next(self.batches).column(0).to_pylist()
            self.kept.extend(cells)
            self.next_row += len(cells)
        return self.kept[row - self.next_row]


_cursor = lru_cache(maxsize=2)(_Cursor)  # a set may have hundreds of files


@dataclass(slots=True)
class Embedded:
    """One cell of audio. Calling it gives the bytes of an audio file."""

    column: _Column
    row: int
    name: str  # of the file that it came from, where the table says

    def __call__(self) -> bytes:
        try:
            with _LOCK:
                cell = _cursor(self.column).cell(self.row)
        except (OSError, ValueError) as error:
            raise _damaged(self.column.path, error) from error
        data = cell["bytes"] if isinstance(cell, dict) else cell
        if not data:
            raise InputError(f"{self.column.path}:{self.row + 1}: the row holds no audio; export the table again")
        return data


def _has_values(file: Any, leaf: int) -> bool:
    """False for a column that is null throughout, as `audio.bytes` is when the table only names its files."""
    for group in range(file.num_row_groups):
        chunk = file.metadata.row_group(group).column(leaf)
        if not chunk.statistics or chunk.statistics.null_count != chunk.num_values:
            return True
    return False


def _class_names(file: Any) -> dict[str, list[str]]:
    """Hugging Face stores a class as a number, and its names with the schema."""
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}


def _rows(path: Path) -> Iterator[Row]:
    file = _open(path)
    leaves = [file.schema.column(leaf) for leaf in range(len(file.schema))]
    embedded = {}
    light = []
    for number, leaf in enumerate(leaves):
        is_bytes = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        is_numbers = leaf.max_repetition_level > 0 and leaf.physical_type != "BYTE_ARRAY"  # features, or tokens
        if (is_bytes and leaf.max_repetition_level) or (is_numbers and ".array." in leaf.path):
            column = leaf.path.partition(".")[0]
            raise InputError(f"{path}: {column} holds lists, and not one audio file a row; save the audio as files")
        if is_bytes and _has_values(file, number):
            modified = path.stat().st_mtime_ns
            embedded[leaf.path.removesuffix(".bytes")] = _Column(path.absolute(), leaf.path, modified)
        elif not is_bytes and not is_numbers and leaf.logical_type.type != "TIMESTAMP":
            light.append(leaf.path.split(".list.")[0])

    values = file.read(columns=light, use_threads=False).to_pylist()
    classes = _class_names(file)
    for index in range(file.metadata.num_rows):
        cells = values[index] if light else {}
        for name, column in embedded.items():
            described = cells.get(name) or {}
            cells[name] = Embedded(column, index, described.get("path") or "")
        for name, names in classes.items():
            if cells.get(name) in range(len(names)):
                cells[name] = names[cells[name]]
        yield Row(index + 1, {column_name(name): cell for name, cell in cells.items()})


def parquet_rows(path: Path) -> list[Row]:
    try:
        return list(_rows(path))
    except (OSError, ValueError, NotImplementedError) as error:
        raise _damaged(path, error) from error
