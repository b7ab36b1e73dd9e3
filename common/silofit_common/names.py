"""How the names of columns, levels and sites are compared, ordered and suggested."""

import difflib
import math
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from silofit_common.errors import InputError
from silofit_common.limits import MAX_NAME_BYTES


def tidy(name: str) -> str:
    """Return the name in composed Unicode form, without stray spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


@lru_cache(maxsize=2**14)
def key(name: str) -> str:
    """Return what two spellings of one name have in common."""
    return tidy(name).casefold()


def spell(number: float) -> str:
    """Return a number as a level: 1.0 is spelled 1."""
    return str(int(number)) if float(number).is_integer() and abs(number) < 1e16 else repr(float(number))


def as_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return None if math.isnan(number) or "_" in text else number


@lru_cache(maxsize=2**14)
def level_key(level: str, cased: bool = False) -> str:
    """Return what two spellings of a level have in common. With `cased`, Aa is not aa. 0389 is never 389."""
    return tidy(level) if cased else key(level)


def plain_level(level: str) -> str:
    """Spell a level that is a number as a column of numbers does: 01 and 1.0 are 1. A word stays as it is."""
    number = as_number(level)
    if number is None:
        return level
    is_long_code = abs(number) >= 2.0**53 and level.strip().isdecimal()  # a float would lose its last digits
    return level.strip().lstrip("0") if is_long_code else spell(number)


def find_level(wanted: str, levels: Iterable[str], cased: bool = False) -> str | None:
    """Return the level that a user means. A number may be spelled otherwise, unless a level is spelled just so."""
    by_key = {level_key(level, cased): level for level in levels}
    return by_key.get(level_key(wanted, cased), by_key.get(level_key(plain_level(wanted), cased)))


def level_order(level: str) -> tuple[bool, float, str, str]:
    """Sort key: numbers first and as numbers, then text."""
    number = None if level == "INF" else as_number(level)
    return number is None, number or 0.0, key(level), level


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or nothing if none is near."""
    spellings = {key(other): other for other in known}
    nearest = difflib.get_close_matches(key(name), spellings, n=1)
    return f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""


def listing(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def joined_by_and(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def site_name(name: str) -> str:
    name = tidy(name)
    if not name or not name.isprintable() or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(f"{name[:80]!r} cannot name a site: a name is 1 to {MAX_NAME_BYTES} bytes of printable text.")
    return name
