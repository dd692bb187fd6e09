"""ARPA files, in which other tools keep n-gram models."""

import gzip
import math
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, dropwhile, islice
from pathlib import Path
from typing import IO

import numpy as np

from nanoaudio.console import InputError, OutOfMemory
from nanoaudio.search.ngram import ABSENT, MAX_ORDER, NEVER, SPECIALS, UNKNOWN, UNKNOWN_ID, Level, NGram

MAX_NGRAMS = 100_000_000  # about 8 GB while they are read
_MAX_LINE = 100_000  # characters
_MAX_PREAMBLE_LINES = 10_000  # before \data\
_LN10 = math.log(10)
_CLOSED = -30  # a model that gives unknown words less than this has a closed vocabulary,
_UNLIKELY = -20.0  # and then they get this, so that they are not impossible
_CELL = re.compile(r"[^ \t\r\n]+")  # other kinds of space may be part of a word
_DATA = "\\data\\"
_GZIP = b"\x1f\x8b"
_UTF16 = (b"\xff\xfe", b"\xfe\xff")
_KENLM = b"mmap lm"


class Entries:
    """N-grams in any order, on their way into a model."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = defaultdict(count().__next__)
        self.ids: dict[int, array[int]] = defaultdict(lambda: array("i"))  # by the n-grams' length
        self.scores: dict[int, array[float]] = defaultdict(lambda: array("f"))
        for special in SPECIALS:
            self.add([special], -math.inf, 0)  # any entry of its own replaces this

    def add(self, gram: Sequence[str], log_p: float, backoff: float) -> None:
        self.ids[len(gram)].extend(map(self.numbers.__getitem__, gram))
        self.scores[len(gram)].extend((log_p, backoff))

    def model(self) -> NGram:
        """Of two equal n-grams, the likelier stays. One whose start or whose words are not listed is left out."""
        names = list(self.numbers)
        words = sorted({names[number] for number in self.ids[1]} - set(SPECIALS))
        new_ids = np.full(len(names), ABSENT)
        new_ids[[self.numbers[word] for word in (*SPECIALS, *words)]] = np.arange(len(SPECIALS) + len(words))
        n_tokens = len(SPECIALS) + len(words)
        levels: list[Level] = []
        for n in range(1, max(self.ids) + 1):
            ids = new_ids[np.frombuffer(self.ids.pop(n, b""), np.int32)].reshape(-1, n)
            log_p, backoff = np.frombuffer(self.scores.pop(n, b""), np.float32).reshape(-1, 2).T
            is_whole = (ids != ABSENT).all(1)
            keys = ids[:, 0]
            for level, token in zip(levels, ids.T[1:], strict=True):
                places = level.keys.searchsorted(keys)
                is_whole &= np.append(level.keys, ABSENT)[places] == keys
                keys = places * n_tokens + token
            likeliest_first = np.flatnonzero(is_whole)[np.argsort(-log_p[is_whole], kind="stable")]
            keys, firsts = np.unique(keys[likeliest_first], return_index=True)
            levels.append(
                Level(keys.astype(np.int64), log_p[likeliest_first[firsts]], backoff[likeliest_first[firsts]])
            )
        levels[0].log_p.clip(min=NEVER, out=levels[0].log_p)
        if levels[0].log_p[UNKNOWN_ID] < _CLOSED:
            levels[0].log_p[UNKNOWN_ID] = _UNLIKELY
        return NGram(words, levels)


def lines_of(model: NGram) -> Iterator[str]:
    names = [*SPECIALS, *model.words]
    yield _DATA
    for n, level in enumerate(model.levels, 1):
        yield f"ngram {n}={len(level.keys)}"
    for n, (level, grams) in enumerate(zip(model.levels, model.grams(), strict=True), 1):
        yield f"\n\\{n}-grams:"
        for log_p, gram, backoff in zip(level.log_p, grams, level.backoff, strict=True):
            line = f"{log_p / _LN10:.6f}\t{' '.join(names[i] for i in gram)}"
            yield f"{line}\t{backoff / _LN10:.6f}" if backoff else line
    yield "\n\\end\\"


def _open(path: Path) -> IO[str]:
    with open(path, "rb") as file:
        magic = file.read(len(_KENLM))
    if magic == _KENLM:
        raise InputError(
            f"{path}: KenLM's binary form cannot be read; give the ARPA file or the text that it came from"
        )
    if magic.startswith(_GZIP):
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return open(path, encoding="utf-16" if magic.startswith(_UTF16) else "utf-8-sig")


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(_MAX_LINE):
        if len(line) == _MAX_LINE:
            raise ValueError(f"a line is over {_MAX_LINE} characters long")
        yield line


def is_arpa(path: Path) -> bool:
    if ".arpa" in path.suffixes:
        return True
    try:
        with _open(path) as file:
            return any(line.strip() == _DATA for line in islice(_lines(file), _MAX_PREAMBLE_LINES))
    except (ValueError, EOFError, OSError, zlib.error):
        return False


def _natural_log(cell: str) -> float:
    log = float(cell) * _LN10
    if not log <= -NEVER:  # nor is nan
        raise ValueError(f"{cell} is no log-probability")
    return max(NEVER, log)


def _add_line(entries: Entries, cells: list[str], n: int, spell: Callable[[str], str]) -> None:
    """A line holds a log-probability, n words and perhaps a back-off weight."""
    if len(cells) not in (n + 1, n + 2):
        raise ValueError(f"expected a {n}-gram")
    gram = list(map(spell, cells[1 : n + 1]))
    if all(gram):
        entries.add(gram, _natural_log(cells[0]), _natural_log(cells[-1]) if len(cells) == n + 2 else 0)


def read(path: Path, respell: Callable[[str], str] = str) -> NGram:
    """Gzipped or not. N-grams are left out if `respell` makes nothing of one of their words."""
    specials = {special: special for special in SPECIALS} | {UNKNOWN.upper(): UNKNOWN}
    spell = cache(lambda word: specials.get(word) or respell(word))
    entries = Entries()
    n = 0  # of the section's n-grams
    number = n_declared = n_read = 0
    try:
        with _open(path) as file:  # anything may come before \data\, even a specimen of the format
            for number, line in dropwhile(lambda row: row[1].strip() != _DATA, enumerate(_lines(file), 1)):  # noqa: B007
                cells = _CELL.findall(line)
                if cells == ["\\end\\"] and n_read:
                    return entries.model()
                if len(cells) == 1 and cells[0].endswith("-grams:"):
                    n = int(cells[0].removeprefix("\\").removesuffix("-grams:"))
                    if not 1 <= n <= MAX_ORDER:
                        raise ValueError(f"the order must be 1 to {MAX_ORDER}")
                elif n and cells:
                    _add_line(entries, cells, n, spell)
                    n_read += 1
                elif cells[:1] == ["ngram"]:
                    n_declared += int(line.rpartition("=")[2])
                if max(n_declared, n_read) > MAX_NGRAMS:
                    raise InputError(f"{path}: over {MAX_NGRAMS:,} n-grams; prune it")
        raise ValueError("it stops before \\end\\" if number else f"it has no {_DATA} line")
    except MemoryError:
        raise OutOfMemory(f"{path}: not enough memory for its n-grams, of 80 bytes each; prune it") from None
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}:{number}: not a whole UTF-8 ARPA file ({error}); copy or build it again") from error
