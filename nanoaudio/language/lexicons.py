"""The headwords of a dictionary from Toolbox, FLEx or a spreadsheet. Its glosses are not words of the language."""

import re
from pathlib import Path
from xml.etree.ElementTree import ParseError, fromstring

from nanoaudio import textfiles
from nanoaudio.console import InputError
from nanoaudio.textfiles.delimited import split_line
from nanoaudio.textfiles.rows import column_name

EXPORT = "for a dictionary, export only its headwords, one on each line"
_HEADWORD_COLUMNS = ("headword", "head_word", "lexeme", "lexeme_form", "citation_form", "lemma", "lx", "word", "form")
_FIELD = re.compile(r"\\([^\W\d]\w*)(?:\s+(.*))?")  # a line of a Toolbox file
_WORD_AND_MORE = re.compile(r"[^\d\s]+\t+\S")
_TOP_LINES = 50


def _from_lift(text: str, path: Path) -> list[str]:
    if "<lift" not in text or "<!ENTITY" in text:
        raise InputError(f"{path}: it is XML, and no LIFT file; give plain text or, {EXPORT}")
    try:
        entries = fromstring(text).iterfind("entry")
    except ParseError as error:
        raise InputError(f"{path}: not valid XML ({error}); export it again") from error
    forms = [entry.find(f"{field}/form/text") for entry in entries for field in ("lexical-unit", "citation")]
    return ["".join(form.itertext()) for form in forms if form is not None]


def headwords(lines: list[str], path: Path) -> list[str] | None:
    """None if these are not the lines of a dictionary."""
    top = [line.strip() for line in lines[:_TOP_LINES] if line.strip()] or [""]
    if top[0].startswith(("<?xml", "<lift")):
        return _from_lift("\n".join(lines).strip(), path)
    if 2 * sum(bool(_FIELD.fullmatch(line)) for line in top) > len(top):
        fields = filter(None, map(_FIELD.fullmatch, map(str.strip, lines)))
        if words := [field[2] for field in fields if field[1] in ("lx", "lc", "se") and field[2]]:
            return words
        raise InputError(f"{path}: this Toolbox file has no field \\lx; give plain text or, {EXPORT}")
    for delimiter in "\t,;":
        names = list(map(column_name, split_line(top[0], delimiter)))
        columns = [names.index(name) for name in _HEADWORD_COLUMNS if name in names]
        if columns and (len(names) > 1 or path.suffix.lower() == ".csv" and not re.search("[\t,;]", top[0])):
            rows = [split_line(line, delimiter) for line in lines if line.strip()][1:]
            return [row[columns[0]] for row in rows if len(row) > columns[0]]
    is_table = path.suffix.lower() == ".csv" and len(top) > 1 and all(re.search(r"[,;]\s*\S", line) for line in top)
    if 2 * sum(bool(_WORD_AND_MORE.match(line)) for line in top) > len(top) or is_table:
        raise InputError(f"{path}: it has columns, and none is called headword; name one so or, {EXPORT}")
    return None


def read_lines(path: Path, encoding: str | None) -> list[str]:
    """A text's lines, or a dictionary's headwords."""
    lines = textfiles.read_lines(path, encoding)
    words = headwords(lines, path)
    return lines if words is None else words
