"""Tables that would give wrong clips if a column that was not recognised were simply ignored."""

from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Undecided
from nanoaudio.corpora.columns import CAPTION
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.table_files import Table
from nanoaudio.corpora.times import seconds

_SAMPLE_ROWS = 200


def _times(table: Table, name: str) -> list[float]:
    """The top of a column, if it reads as times."""
    try:
        return [
            seconds(row.cells[name], name) for row in table.rows[:_SAMPLE_ROWS] if row.cells.get(name) not in ("", None)
        ]
    except InputError:
        return []


def _check_times(table: Table, context: Context) -> None:
    roles = context.columns.roles(table.names)
    unknown = context.columns.unknown(table.names)
    suspects = [name for name in unknown if _times(table, name)]
    recordings = [str(row.cells.get(roles["audio"])) for row in table.rows if row.cells]
    has_parts = len(set(recordings)) < len(recordings)
    has_captions = any(map(CAPTION.fullmatch, table.names))

    def refusal(problem: str, flags: str, choices: list[str]) -> Undecided:
        among = f" (one of {', '.join(choices)})" if choices else ""
        return Undecided(f"{table.path}: {problem}; name the columns start and end, or give {flags}{among}")

    if roles["end"] and not roles["start"] and (unknown or has_parts):
        raise refusal(f"it has the column {roles['end']} but no start column", "--start-column", suspects or unknown)
    if has_captions or roles["end"]:
        return
    if roles["start"] and not roles["duration"]:
        starts = _times(table, roles["start"])
        if suspects and (has_parts or any(starts)):
            raise refusal(f"it has the column {roles['start']} but no end column", "--end-column", suspects)
    if not roles["start"] and has_parts and context.columns.texts(table.names):
        if len(suspects) >= (1 if roles["duration"] else 2) and 2 * len(set(recordings)) <= len(recordings):
            problem = "its recordings have several rows each and no end times"
            raise refusal(problem, "--start-column and --end-column", suspects)


def check_columns(table: Table, context: Context) -> None:
    columns = context.columns
    for role, name in columns.named.items():
        if name not in table.names:
            choices = ", ".join(table.names)
            raise Undecided(f"{table.path}: no column is named {name}; give --{role}-column one of {choices}")
    unknown = columns.unknown(table.names)
    if unknown and not columns.texts(table.names):
        context.warn(table.path, f"no text column; if it is one of {', '.join(sorted(unknown))}, use --text-column")
    _check_times(table, context)
