"""Names, texts and numbers, written so that SQLite and PostgreSQL read them alike."""

import math
from collections.abc import Iterable

from silofit_common.errors import InputError


def refusal(reason: str) -> InputError:
    return InputError(f"This model cannot be written as SQL: {reason}. Score the rows with silofit predict.")


def identifier(name: str) -> str:
    if not name:
        raise InputError("The name of a table or a schema cannot be empty.")
    return _quoted(name, '"')


def text(value: str) -> str:
    if "\\" not in value:
        return _quoted(value, "'")
    # With standard_conforming_strings off, PostgreSQL takes a backslash for an escape. This gives one either way.
    doubled = _quoted(value.replace("\\", "\\\\"), "'")
    return rf"replace({doubled}, '\\', substr('\\', 1, 1))"


def texts(values: Iterable[str]) -> str:
    """Return the list that follows IN."""
    return f"({', '.join(map(text, values))})"


def _quoted(value: str, mark: str) -> str:
    if any(each == "\0" or "\ud800" <= each <= "\udfff" for each in value):
        raise InputError(f"{value[:80]!a} has a character that SQL cannot hold. Rename it.")
    return mark + value.replace(mark, mark * 2) + mark


def double(sql: str) -> str:
    return f"CAST({sql} AS DOUBLE PRECISION)"


IN_SQLITE = double("'Infinity'") + " = 0"  # only PostgreSQL knows that spelling
_INFINITY = double(f"CASE WHEN {IN_SQLITE} THEN '9e999' ELSE 'Infinity' END")


def number(value: float) -> str:
    if math.isnan(value):
        return double("NULL")
    spelled = _INFINITY if math.isinf(value) else repr(abs(float(value)))
    return f"(-{spelled})" if value < 0 else spelled


def case(arms: Iterable[tuple[str, str]], otherwise: str = "NULL") -> str:
    """Return the result of the first arm whose condition holds. Neither database works out the other results."""
    whens = " ".join(f"WHEN {condition} THEN {result}" for condition, result in arms)
    if not whens:
        return otherwise
    return f"CASE {whens} END" if otherwise == "NULL" else f"CASE {whens} ELSE {otherwise} END"


def joined(operator: str, parts: list[str]) -> str:
    """Join the parts, in brackets of 30, since SQLite refuses a chain of 1,000."""
    if len(parts) > 30:
        return joined(operator, [joined(operator, parts[start : start + 30]) for start in range(0, len(parts), 30)])
    return parts[0] if len(parts) == 1 else f"({f' {operator} '.join(parts)})"


def any_of(conditions: Iterable[str]) -> str:
    return joined("OR", list(dict.fromkeys(conditions)) or ["FALSE"])
