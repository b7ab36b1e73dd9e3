"""Messages on standard error."""

import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

Say = Callable[[str], None]
_is_a_log = False


def printable(text: str) -> str:
    """Return the text without control characters, which could drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" or unicodedata.category(c) == "Zs" else "?" for c in text)


def one_line(text: str) -> str:
    """Return another party's text in a form that cannot pass for a line of ours."""
    return printable(" ".join(text.split()))


def begin_log() -> None:
    """From now on, start each message with the time, and indent its further lines."""
    global _is_a_log
    _is_a_log = True


def say(message: str) -> None:
    if not _is_a_log:
        _write(message)
        return
    with suppress(OSError):  # a full disk must not end a service
        _write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} " + message.replace("\n", "\n    | "))


def _write(message: str) -> None:
    sys.stderr.write(printable(message) + "\n")
    sys.stderr.flush()


def stay_quiet(message: str) -> None:
    """Take a message and show nothing."""
