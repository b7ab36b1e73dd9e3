"""Messages on standard error."""

import sys
import unicodedata
from collections.abc import Callable

Say = Callable[[str], None]


def printable(text: str) -> str:
    """Return the text without control characters, which could drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" or unicodedata.category(c) == "Zs" else "?" for c in text)


def say(message: str) -> None:
    sys.stderr.write(printable(message) + "\n")
    sys.stderr.flush()


def stay_quiet(message: str) -> None:
    """Take a message and show nothing."""
