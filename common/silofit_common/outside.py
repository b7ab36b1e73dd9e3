"""Loading a user's own code, which its owner names on their own machine. No message ever names any."""

import runpy
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

from silofit_common.errors import InputError


def load_named(option: str, reference: str) -> Any:
    """Return what FILE.py:NAME or MODULE:NAME stands for."""
    place, _, name = reference.rpartition(":")
    if not place:
        raise InputError(f"{option} takes FILE.py:NAME, and '{reference}' has no colon.")
    try:
        return _names_in(place, Path(place).read_bytes())[name] if place.endswith(".py") else resolve_name(reference)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{option} {reference} cannot be loaded ({error_in_words(error)}).") from None


def load_rule(reference: str) -> Callable[[Any], Any]:
    """Return the function that --local names."""
    rule = load_named("--local", reference)
    if not callable(rule):
        raise InputError(f"--local {reference} is no function.")
    return cast(Callable[[Any], Any], rule)


@lru_cache
def _names_in(file: str, content: bytes) -> dict[str, Any]:
    """The file is run again only if its content has changed."""
    return runpy.run_path(file)


def error_in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
