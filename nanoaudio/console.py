"""How every command speaks to its user: messages on standard error, and mistakes without a traceback."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import wraps
from typing import Any

from tqdm import tqdm


class InputError(Exception):
    """A mistake the user can mend. The message names the file, the cause and the fix."""


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[Any], what: str, total: int) -> Iterable[Any]:
    """A progress bar that does not flood a log file."""
    return tqdm(items, what, total, leave=False, mininterval=0.1 if sys.stderr.isatty() else 30)


def suggest(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, 1)
    return f"did you mean {close[0]}?" if close else "see --help"


@contextmanager
def needs(package: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{purpose} needs an optional package: pip install {package}") from error


def command(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """Make `main(argv)` an entry point that ends a user's mistake with one message and status 1."""

    @wraps(main)
    def guarded(argv: list[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # results are UTF-8 in any locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        try:
            main(argv)
        except InputError as error:
            sys.exit(f"error: {error}")
        except BrokenPipeError:  # piped into `head`
            sys.exit(141)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            sys.exit(f"error: {where}{error.strerror or error}; check the path, its permissions and the free space")
        except KeyboardInterrupt:
            sys.exit(130)

    return guarded
