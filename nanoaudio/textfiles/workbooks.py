"""Excel and OpenDocument workbooks. A sheet becomes tab-separated lines, to be read like any other table."""

import zipfile
from datetime import timedelta
from pathlib import Path
from typing import Any

from nanoaudio.console import InputError
from nanoaudio.textfiles.lines import check_size

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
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


def read_sheets(path: Path) -> dict[str, list[str]]:
    """The lines of each visible sheet."""
    import python_calamine as calamine

    sheets = {}
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(member.file_size for member in archive.infolist()))
        with open(path, "rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        for sheet in workbook.sheets_metadata:
            if sheet.visible == calamine.SheetVisibleEnum.Visible:
                rows = workbook.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                sheets[sheet.name] = [_line(row) for row in rows]
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: the workbook cannot be read ({error}); save it again, or as CSV") from error
    return sheets
