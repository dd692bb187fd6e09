"""N-gram language models: read and write ARPA files, or build one from text. Scores are natural logs."""

import gzip
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO

from nanoaudio.console import InputError, OutOfMemory

Gram = tuple[str, ...]
START, END, UNKNOWN = "<s>", "</s>", "<unk>"

MAX_ORDER = 20
MAX_NGRAMS = 50_000_000  # about 12 GB

_MAX_LINE = 100_000  # characters
_MAX_PREAMBLE_LINES = 10_000  # before \data\
_LN10 = math.log(10)
_NEVER = -99  # ARPA's log10 of zero
_CLOSED = -30  # a model that gives unknown words less than this has a closed vocabulary,
_UNLIKELY = -20.0  # and then they get this, so that they are not impossible
_DISCOUNTS = (0.3, 0.95)  # bounds for the estimate, which little text makes wild
_CELL = re.compile(r"[^ \t\r\n]+")  # other kinds of space may be part of a word
_DATA = "\\data\\"
_GZIP = b"\x1f\x8b"
_UTF16 = (b"\xff\xfe", b"\xfe\xff")


class NGram:
    def __init__(self, log_p: dict[Gram, float], backoff: dict[Gram, float]) -> None:
        self.log_p = log_p
        self.backoff = backoff
        self.order = max(map(len, log_p))
        if log_p.get((UNKNOWN,), -math.inf) < _CLOSED:
            log_p[UNKNOWN,] = _UNLIKELY
        self.words = {gram[0] for gram in log_p if len(gram) == 1} - {START, END, UNKNOWN}

    def score(self, context: Gram, word: str) -> tuple[float, Gram]:
        """log P(word | context), and the next word's context."""
        if (word,) not in self.log_p:
            word = UNKNOWN
        gram = (*context, word)
        next_context = gram[max(0, len(gram) + 1 - self.order) :]
        backed_off = 0.0
        while gram not in self.log_p:
            backed_off += self.backoff.get(gram[:-1], 0)
            gram = gram[1:]
        return backed_off + self.log_p[gram], next_context

    @classmethod
    def build(cls, sentences: Iterable[Sequence[str]], order: int = 3) -> "NGram":
        """Interpolated Kneser-Ney. Unseen words get the share of the words that were seen once (Good-Turing)."""
        seen = _count(sentences, order)
        n_once = Counter(seen[1].values())[1]
        p_unknown = (n_once + 0.5) / (2 + seen[1].total() + len(seen[1]))  # smoothed, for very little text
        p: dict[Gram, float] = {(UNKNOWN,): p_unknown}
        backoff = {}

        counts = _kneser_ney_counts(seen, 1)
        total = counts.total()
        for gram, count in counts.items():
            p[gram] = (1 - p_unknown) * count / total

        for n in range(2, order + 1):
            counts = _kneser_ney_counts(seen, n)
            discount = _discount(counts)
            totals: Counter[Gram] = Counter()
            n_followers: Counter[Gram] = Counter()
            for gram, count in counts.items():
                totals[gram[:-1]] += count
                n_followers[gram[:-1]] += 1
            for gram, count in counts.items():
                context = gram[:-1]
                spared = discount * n_followers[context] / totals[context]
                p[gram] = (count - discount) / totals[context] + spared * p[gram[1:]]
                backoff[context] = math.log(spared)

        log_p = {gram: math.log(value) for gram, value in p.items()}
        log_p[START,] = _NEVER * _LN10
        return cls(log_p, backoff)

    @classmethod
    def read(cls, path: Path, respell: Callable[[str], str] = str) -> "NGram":
        """Read an ARPA file, gzipped or not. Of n-grams that `respell` makes equal, the likelier stays."""
        reader = _ArpaReader(respell)
        try:
            with _open(path) as file:
                reader.read(file)
        except OverflowError:
            raise InputError(f"{path}: over {MAX_NGRAMS:,} n-grams; prune it") from None
        except MemoryError:
            reader.log_p.clear()
            raise OutOfMemory(f"{path}: not enough memory for its n-grams, of 250 bytes each; prune it") from None
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            place = f"{path}:{reader.line_number}"
            raise InputError(f"{place}: not a whole UTF-8 ARPA file ({error}); copy or build it again") from error
        return cls(reader.log_p, reader.backoff)

    def arpa(self) -> str:
        sections: dict[int, list[str]] = {n: [] for n in range(1, self.order + 1)}
        for gram, log_p in self.log_p.items():
            line = f"{log_p / _LN10:.6f}\t{' '.join(gram)}"
            if gram in self.backoff:
                line += f"\t{self.backoff[gram] / _LN10:.6f}"
            sections[len(gram)].append(line)
        lines = [_DATA]
        lines += [f"ngram {n}={len(section)}" for n, section in sections.items()]
        for n, section in sections.items():
            lines += ["", f"\\{n}-grams:", *section]
        return "\n".join([*lines, "", "\\end\\", ""])


# ---- Building


def _count(sentences: Iterable[Sequence[str]], order: int) -> dict[int, Counter[Gram]]:
    """How often each n-gram occurs, by n."""
    seen: dict[int, Counter[Gram]] = {n: Counter() for n in range(1, order + 1)}
    for sentence in sentences:
        words = (START, *sentence, END)
        for n, counts in seen.items():
            counts.update(words[i : i + n] for i in range(len(words) - n + 1))
    del seen[1][START,]  # it is never predicted
    return seen


def _kneser_ney_counts(seen: dict[int, Counter[Gram]], n: int) -> Counter[Gram]:
    """Below the top order, an n-gram counts once for each different word that comes before it."""
    if n + 1 not in seen:
        return seen[n]
    counts = Counter(gram[1:] for gram in seen[n + 1])
    counts.update({gram: count for gram, count in seen[n].items() if gram[0] == START})  # nothing comes before these
    return counts


def _discount(counts: Counter[Gram]) -> float:
    """Ney's estimate, from the n-grams that were seen once and twice."""
    n_seen = Counter(counts.values())
    estimate = n_seen[1] / max(1, n_seen[1] + 2 * n_seen[2])
    least, most = _DISCOUNTS
    return min(most, max(least, estimate))


# ---- ARPA files


def _open(path: Path) -> IO[str]:
    with open(path, "rb") as file:
        magic = file.read(2)
    if magic == _GZIP:
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return open(path, encoding="utf-16" if magic in _UTF16 else "utf-8-sig")


def _lines(file: IO[str]) -> Iterator[str]:
    while True:
        line = file.readline(_MAX_LINE)
        if not line:
            return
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
    log10 = float(cell)
    if not log10 <= -_NEVER:  # nor is nan
        raise ValueError(f"{cell} is no log-probability")
    return max(_NEVER, log10) * _LN10


class _ArpaReader:
    def __init__(self, respell: Callable[[str], str]) -> None:
        self.log_p: dict[Gram, float] = {}
        self.backoff: dict[Gram, float] = {}
        self.line_number = 0
        self._respell = respell
        self._spellings = {START: START, END: END, UNKNOWN: UNKNOWN, UNKNOWN.upper(): UNKNOWN}

    def read(self, file: IO[str]) -> None:
        lines = _lines(file)
        for line in lines:  # anything may come first, even a specimen of the format
            self.line_number += 1
            if line.strip() == _DATA:
                break
        else:
            raise ValueError(f"it has no {_DATA} line")
        n = 0  # of the section's n-grams
        n_declared = 0
        for line in lines:
            self.line_number += 1
            cells = _CELL.findall(line)
            if cells == ["\\end\\"] and self.log_p:
                return
            if len(cells) == 1 and cells[0].endswith("-grams:"):
                n = int(cells[0].removeprefix("\\").removesuffix("-grams:"))
                if not 1 <= n <= MAX_ORDER:
                    raise ValueError(f"the order must be 1 to {MAX_ORDER}")
            elif n and cells:
                self._add(cells, n)
            elif cells[:1] == ["ngram"]:
                n_declared += int(line.rpartition("=")[2])
            if max(n_declared, len(self.log_p)) > MAX_NGRAMS:
                raise OverflowError
        raise ValueError("it stops before \\end\\")

    def _add(self, cells: list[str], n: int) -> None:
        """A line holds a log-probability, n words and perhaps a back-off weight."""
        if len(cells) not in (n + 1, n + 2):
            raise ValueError(f"expected a {n}-gram")
        gram = tuple(map(self._spell, cells[1 : n + 1]))
        log_p = _natural_log(cells[0])
        if log_p > self.log_p.get(gram, -math.inf):
            self.log_p[gram] = log_p
            if len(cells) == n + 2:
                self.backoff[gram] = _natural_log(cells[-1])

    def _spell(self, word: str) -> str:
        if word not in self._spellings:
            self._spellings[word] = self._respell(word)
        return self._spellings[word]
