"""How every command speaks to its user: messages on standard error, and mistakes without a traceback."""

import argparse
import errno
import io
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any, NoReturn

from tqdm import tqdm

_STATUS_INTERRUPTED = 130  # as a shell reports SIGINT
_STATUS_BROKEN_PIPE = 141  # and SIGPIPE
_TORCH_OUT_OF_MEMORY = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")
_NO_PAGING_FILE = 1455  # Windows' number for it, in any language
_SHOWN_OF_A_KIND = 5
_SHOWN_KINDS = 20
_OTHER_KINDS = "other advice"
# Controls, line separators, and the stand-ins for bytes of a file name that are not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
MEMORY_FIX = "close other programs, raise any limit such as ulimit's, use smaller inputs, or give --device cpu"


class InputError(Exception):
    """A mistake the user can mend. The message names the file, the cause and the fix."""


class OutOfMemory(InputError):
    """The input may be sound, and there is no room for it."""


def is_out_of_memory(error: BaseException) -> bool:
    """Python, the system and torch each have their own way to say it."""
    if isinstance(error, OSError):
        on_windows = getattr(error, "winerror", 0) == _NO_PAGING_FILE or f"(os error {_NO_PAGING_FILE})" in str(error)
        return error.errno == errno.ENOMEM or on_windows
    if isinstance(error, RuntimeError):
        return any(words in str(error) for words in _TORCH_OUT_OF_MEMORY)
    return isinstance(error, (MemoryError, OutOfMemory))


class _Messages:
    """Standard error, for as long as it lasts. Work goes on when the terminal, or a `tee`, has gone."""

    def __eq__(self, other: object) -> bool:
        """tqdm clears the bars of a stream that equals the one it writes to."""
        return other is self or other is sys.stderr

    @property
    def encoding(self) -> str | None:
        return getattr(sys.stderr, "encoding", None)

    def fileno(self) -> int:
        return sys.stderr.fileno()

    @property
    def closed(self) -> bool:
        return sys.stderr is None or sys.stderr.closed

    def write(self, text: str) -> None:
        if self.closed:
            return
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:  # send the rest nowhere, so that libraries and the last flush do not fail either
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())

    def flush(self) -> None:
        """Each write is flushed."""


_messages: Any = _Messages()
_tallies: list[Counter[str]] = []  # of the command that is running: how often each kind of message has come


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0]).strip("'"), text)


def _harmless(message: str) -> str:
    return re.sub(r"[^\n\t]+", lambda line: printable(line[0]), message)


def counted(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n} {noun}s"


def some(names: Sequence[str], most: int = _SHOWN_OF_A_KIND) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def say(message: str) -> None:
    """Print a line on standard error, above any progress bar."""
    tqdm.write(_harmless(message), file=_messages)


def _kind_of(message: str) -> str:
    """Its advice, after the last `; `, with no numbers."""
    advice = message.rpartition("; " if "; " in message else ": ")[2]
    return re.sub(r"\d+(\.\d+)?", "N", advice)


def say_or_count(message: str) -> None:
    """For what may be said of each of many files. Within counting_repeats, only the first few of a kind are printed."""
    if _tallies:
        tally, kind = _tallies[-1], _kind_of(message)
        if kind not in tally and len(tally) >= _SHOWN_KINDS:
            kind = _OTHER_KINDS
        tally[kind] += 1
        if tally[kind] > _SHOWN_OF_A_KIND:
            return
    say(message)


@contextmanager
def counting_repeats() -> Iterator[None]:
    """Every command runs within it. At its end, it says how many messages of each kind it held back."""
    _tallies.append(Counter())
    try:
        yield
    finally:
        for kind, count in _tallies.pop().items():
            if count > _SHOWN_OF_A_KIND:
                say(f"... and {count - _SHOWN_OF_A_KIND} more that end with: {kind}")


def progress_bar(what: str, total: int, hidden: bool = False) -> Any:
    """One that does not flood a log file. Use it in a `with`, and call update(n) when n more are done."""
    if hidden or _messages.closed:
        return tqdm(disable=True)
    on_screen = sys.stderr.isatty()
    timing: dict[str, Any] = {"dynamic_ncols": True} if on_screen else {"mininterval": 30, "delay": 30}
    return tqdm(None, what, total, leave=False, file=_messages, **timing)


def progress(items: Iterable[Any], what: str, total: int) -> Iterator[Any]:
    """The items, under a progress bar."""
    with progress_bar(what, total) as bar:
        for item in items:
            yield item
            bar.update()


def suggest(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, 1)
    return f"did you mean {close[0]}?" if close else "see --help"


class _Once(argparse.Action):
    """argparse would take the last of two values, in silence."""

    given: Any = None

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if flag and self.given not in (None, value):
            raise InputError(f"{flag} is given twice, as {self.given} and as {value}; keep one")
        self.given = value
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}; see --help")  # and not a page of usage


def new_parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    parser = _Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
    parser.register("action", None, _Once)
    return parser


def between(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    """A type for argparse. It refuses nan, which lies between nothing."""

    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not a number from {least} to {most}")
        return kind(text)

    return number


@contextmanager
def needs(package: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{purpose} needs an optional package: pip install {package}") from error


def _fail(message: object) -> NoReturn:
    sys.exit(_harmless(f"error: {message}"))


@contextmanager
def as_a_command() -> Iterator[None]:
    """End a user's mistake with one message and status 1. It serves as a decorator too."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with counting_repeats():
            yield
    except InputError as error:
        _fail(error)
    except BrokenPipeError:  # piped into `head`
        sys.exit(_STATUS_BROKEN_PIPE)
    except KeyboardInterrupt:
        sys.exit(_STATUS_INTERRUPTED)
    except Exception as error:
        if is_out_of_memory(error):
            _fail(f"out of memory; {MEMORY_FIX}")
        if isinstance(error, OSError):
            where = f"{error.filename}: " if error.filename else ""
            _fail(f"{where}{error.strerror or error}; check the path, its permissions and the free space")
        raise
