"""Excel and OpenDocument workbooks. A sheet becomes tab-separated lines, to be read like any other table."""

import re
import zipfile
from datetime import timedelta
from pathlib import Path
from typing import Any

from nanoaudio.console import InputError
from nanoaudio.textfiles.lines import check_size

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_MOST_EMPTY_CELLS = 10_000_000
_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^<>]{0,200}?\br="(?P<column>[A-Z]{1,3})(?P<row>\d{1,7})"[^<>]{0,200}(?<!/)>')
_OWNER_FILE = "~$"  # Excel keeps one beside each open workbook


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOKS and not path.name.startswith(_OWNER_FILE)


def _text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return " ".join(str(cell).replace("\t", " ").splitlines())


def _line(row: list[Any]) -> str:
    if row.count("") == len(row):  # one stray cell may lie a million rows down
        return ""
    return "\t".join('"' + _text(cell).replace('"', '""') + '"' for cell in row)


def _check_areas(path: Path, archive: zipfile.ZipFile) -> None:
    """The reader takes memory for every cell up to a sheet's last, and aborts the process if there is none."""
    for name in filter(_SHEET.fullmatch, archive.namelist()):
        n_cells = n_rows = 0
        last_column = b""
        for cell in _FILLED_CELL.finditer(archive.read(name)):
            n_cells += 1
            n_rows = max(n_rows, int(cell["row"]))
            last_column = max(last_column, cell["column"].rjust(3, b"@"))  # @ comes just before A
        n_columns = sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(last_column)))
        if n_rows * n_columns - n_cells > _MOST_EMPTY_CELLS:
            corner = f"column {last_column.decode().lstrip('@')} and row {n_rows}"
            raise InputError(f"{path}: a sheet reaches {corner}, and is nearly empty; delete the stray cells out there")


def read_sheets(path: Path) -> dict[str, list[str]]:
    """The lines of each visible sheet."""
    import python_calamine as calamine

    sheets = {}
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(member.file_size for member in archive.infolist()))
                _check_areas(path, archive)
        with open(path, "rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        for sheet in workbook.sheets_metadata:
            if sheet.visible == calamine.SheetVisibleEnum.Visible:
                rows = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
                sheets[sheet.name] = [_line(row) for row in rows]
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: the workbook cannot be read ({error}); save it again, or as CSV") from error
    return sheets
