"""Word n-gram language models: read and write ARPA files, or build one from text. Scores are natural logs."""

import gzip
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from nanoaudio.console import InputError

Gram = tuple[str, ...]
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_LN10 = math.log(10)


def _open(path: Path) -> IO[str]:
    with open(path, "rb") as file:
        magic = file.read(2)
    encoding = "utf-16" if magic in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return (gzip.open if magic == b"\x1f\x8b" else open)(path, "rt", encoding=encoding)  # type: ignore[operator]


def is_arpa(path: Path) -> bool:
    try:
        with _open(path) as file:
            return "\\data\\" in file.read(4096) or ".arpa" in path.suffixes
    except (UnicodeError, EOFError, OSError, zlib.error):
        return ".arpa" in path.suffixes


class NGram:
    def __init__(self, log_p: dict[Gram, float], backoff: dict[Gram, float]) -> None:
        self.log_p, self.backoff, self.order = log_p, backoff, max(map(len, log_p))
        if log_p.get((UNKNOWN,), -math.inf) < -30:  # a closed vocabulary: make other words unlikely, not impossible
            log_p[UNKNOWN,] = -20.0
        self.words = {gram[0] for gram in log_p if len(gram) == 1} - {START, END, UNKNOWN}

    def score(self, context: Gram, word: str) -> tuple[float, Gram]:
        """log P(word | context), and the next word's context."""
        gram, total = (*context, word if (word,) in self.log_p else UNKNOWN), 0.0
        following = gram[max(0, len(gram) + 1 - self.order) :]
        while gram not in self.log_p:
            total, gram = total + self.backoff.get(gram[:-1], 0), gram[1:]
        return total + self.log_p[gram], following

    @classmethod
    def build(cls, sentences: Iterable[list[str]], order: int = 3) -> "NGram":
        """Interpolated Kneser-Ney. Unseen words get the share of the words that were seen once (Good-Turing)."""
        seen: list[Counter[Gram]] = [Counter() for _ in range(order)]
        for sentence in sentences:
            words = (START, *sentence, END)
            for n, counts in enumerate(seen, 1):
                counts.update(words[i : i + n] for i in range(n == 1, len(words) - n + 1))
        unknown = (sum(count == 1 for count in seen[0].values()) + 0.5) / (2 + seen[0].total() + len(seen[0]))
        p: dict[Gram, float] = {(UNKNOWN,): unknown}
        backoff: dict[Gram, float] = {}
        for n, counts in enumerate(seen, 1):
            if n < order:  # below the top order, count the different words that come before
                counts = Counter(gram[1:] for gram in seen[n]) + Counter(
                    {g: c for g, c in counts.items() if g[0] == START}
                )
            often = Counter(counts.values())
            discount = min(0.95, max(0.3, often[1] / max(1, often[1] + 2 * often[2])))
            followers = defaultdict(list)
            for gram, count in counts.items():
                followers[gram[:-1]].append(count)
            totals = {context: sum(values) for context, values in followers.items()}
            spared = {context: discount * len(values) / totals[context] for context, values in followers.items()}
            for gram, count in counts.items():
                if n == 1:
                    p[gram] = (1 - unknown) * count / totals[()]
                else:
                    p[gram] = (count - discount) / totals[gram[:-1]] + spared[gram[:-1]] * p[gram[1:]]
            backoff |= {context: math.log(share) for context, share in spared.items() if context}
        return cls({gram: math.log(value) for gram, value in p.items()} | {(START,): -99 * _LN10}, backoff)

    @classmethod
    def read(cls, path: Path, respell: Callable[[str], str] = str) -> "NGram":
        """Read an ARPA file, gzipped or not. Of n-grams that `respell` makes equal, the likelier stays."""
        log_p: dict[Gram, float] = {}
        backoff: dict[Gram, float] = {}
        spellings = {START: START, END: END, UNKNOWN: UNKNOWN, UNKNOWN.upper(): UNKNOWN}
        n = number = 0
        try:
            with _open(path) as file:
                for number, line in enumerate(file, 1):  # noqa: B007
                    cells = re.findall(r"[^ \t\r\n]+", line)
                    if cells == ["\\end\\"] and log_p:
                        return cls(log_p, backoff)
                    if len(cells) == 1 and cells[0].endswith("-grams:"):
                        n = int(cells[0][1:-7])
                    elif n and cells:
                        if len(cells) not in (n + 1, n + 2):
                            raise ValueError(f"expected a {n}-gram")
                        gram = tuple(spellings.get(w) or spellings.setdefault(w, respell(w)) for w in cells[1 : n + 1])
                        if (value := max(-99, float(cells[0])) * _LN10) > log_p.get(gram, -math.inf):
                            log_p[gram] = value
                            backoff |= {gram: float(cells[-1]) * _LN10} if len(cells) == n + 2 else {}
                raise ValueError("it stops before \\end\\")
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{path}:{number}: not a whole UTF-8 ARPA file ({error}); copy or build it again"
            ) from error

    def arpa(self) -> str:
        sizes = Counter(map(len, self.log_p))
        lines = ["\\data\\", *(f"ngram {n}={sizes[n]}" for n in sorted(sizes))]
        for n in sorted(sizes):
            lines += ["", f"\\{n}-grams:"]
            for gram in (gram for gram in self.log_p if len(gram) == n):
                tail = f"\t{self.backoff[gram] / _LN10:.6f}" if gram in self.backoff else ""
                lines.append(f"{self.log_p[gram] / _LN10:.6f}\t{' '.join(gram)}{tail}")
        return "\n".join([*lines, "", "\\end\\", ""])
