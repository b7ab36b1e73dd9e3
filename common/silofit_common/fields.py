"""The forms in which users write names and COLUMN=VALUE pairs, as field types that accept each spelling."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from silofit_common.days import iso_day
from silofit_common.errors import InputError
from silofit_common.limits import LARGEST_MAGNITUDE, MAX_LABEL_CHARS
from silofit_common.names import as_number, key, plain_level, spell, tidy

_PROTECTED_OR_CHARACTER = re.compile(r"`[^`]*`|\((?:[^()]|\([^()]*\))*\)|.", re.DOTALL)


def unquoted(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] == "`" else name


def _split_outside(text: str, mark: str) -> list[str]:
    """Split at the marks that are outside brackets and `backticks`, so that `Event (choice=Death)` is one name."""
    parts = [""]
    for piece in _PROTECTED_OR_CHARACTER.findall(text):
        if piece == mark:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def split_pair(text: str, mark: str = "=") -> tuple[str, str] | None:
    """Return the column before the first mark, and the rest."""
    column, *rest = _split_outside(text, mark)
    return (unquoted(column), mark.join(rest)) if rest else None


def protected(column: str, mark: str = "=") -> str:
    """Return the name as it must stand before the mark."""
    return column if len(_split_outside(column, mark)) == 1 else f"`{column}`"


def split_names(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [tidy(unquoted(name)) for name in _split_outside(value, ",") if name.strip()]


def _as_pairs(value: object) -> object:
    """COLUMN=VALUE texts from one text, a list of them or a table."""
    if isinstance(value, Mapping):
        listed = {name: each if isinstance(each, list | tuple) else [each] for name, each in value.items()}
        return [f"{protected(str(name))}={one}" for name, each in listed.items() for one in each]
    pairs = [value] if isinstance(value, str) else value
    if isinstance(pairs, list | tuple) and not all("=" in str(pair) for pair in pairs):
        raise ValueError("should look like COLUMN=VALUE")
    return pairs


def _as_joined(mark: str, value: object) -> object:
    """Join the lists of a table, in which each column's list is one value."""
    if isinstance(value, Mapping):
        value = {n: mark.join(map(str, each)) if isinstance(each, list | tuple) else each for n, each in value.items()}
    return _as_pairs(value)


def _number_or_day(text: str) -> float | None:
    return iso_day(text) if as_number(text) is None else as_number(text)


def dated_ranges(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Return the keys of the columns whose bounds are dates."""
    return tuple(column for column, each in by_column(texts).items() if iso_day(each[-1].partition(":")[0]) is not None)


def ranges(texts: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    """COLUMN=LOW:HIGH texts by each column's key."""
    found = {}
    for column, each in by_column(texts).items():
        low, _, high = map(_number_or_day, each[-1].partition(":"))
        if low is None or high is None or not -LARGEST_MAGNITUDE < low < high < LARGEST_MAGNITUDE:
            raise ValueError("should look like COLUMN=LOW:HIGH, with LOW under HIGH")
        found[column] = low, high
    return found


def _check_bounds(texts: tuple[str, ...]) -> tuple[str, ...]:
    ranges(texts)
    return texts


def _as_recodings(value: object) -> object:
    """COLUMN:OLD=NEW texts from one text, a list of them, or a table of tables."""
    if isinstance(value, Mapping) and all(isinstance(each, Mapping) for each in value.values()):
        return [
            f"{protected(str(column), ':')}:{old}={new}" for column, each in value.items() for old, new in each.items()
        ]
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple) and not all(_recoding(str(text)) for text in texts):
        raise ValueError("should look like COLUMN:OLD=NEW")
    return texts


def _recoding(text: str) -> tuple[str, str, str] | None:
    """Return the column, the old level and the new one. The = of a level such as >=65 does not end it."""
    column, change = split_pair(text, ":") or ("", "")
    levels = re.fullmatch(r"(.*?[^<>])=(.*)", change)
    return (column, levels[1], levels[2]) if column and levels else None


Label = Annotated[str, Field(max_length=MAX_LABEL_CHARS)]


Names = Annotated[tuple[Label, ...], BeforeValidator(split_names)]


def _as_level(value: object) -> object:
    """Spell a level, which a job file may write as a number or as true."""
    if isinstance(value, bool):
        return str(value).upper()
    return spell(value) if isinstance(value, int | float) else value


def _as_levels(value: object) -> object:
    value = split_names(_as_level(value))
    return list(map(_as_level, value)) if isinstance(value, list | tuple) else value


LevelName = Annotated[Label, BeforeValidator(_as_level)]


LevelNames = Annotated[tuple[Label, ...], BeforeValidator(_as_levels)]


Pairs = Annotated[tuple[Label, ...], BeforeValidator(_as_pairs)]


Recodings = Annotated[tuple[Label, ...], BeforeValidator(_as_recodings)]


Texts = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


Bounds = Annotated[tuple[Label, ...], BeforeValidator(partial(_as_joined, ":")), AfterValidator(_check_bounds)]


DeclaredLevels = Annotated[tuple[str, ...], BeforeValidator(partial(_as_joined, ","))]


IdMatching = Literal["strict", "loose"]


def by_column(pairs: tuple[str, ...]) -> dict[str, list[str]]:
    """COLUMN=VALUE texts as the values of each column's key."""
    values: dict[str, list[str]] = {}
    for pair in pairs:
        if (parts := split_pair(pair)) is None:
            raise InputError(f"'{pair}' should look like COLUMN=VALUE.")
        column, value = parts
        values.setdefault(key(column), []).append(value)
    return values


def recodings(texts: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """COLUMN:OLD=NEW texts as each column's key, with the new spelling of each old level."""
    found: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := _recoding(text)):
            raise InputError(f"--recode '{text}' should look like COLUMN:OLD=NEW.")
        column, old, new = parts
        found.setdefault(key(column), {})[old] = new.strip()
    return found


def declared_levels(texts: tuple[str, ...], codes: Collection[str] = ()) -> dict[str, tuple[str, ...]]:
    """COLUMN=A,B,C texts as the levels of each column's key. Two spellings of one level count once.

    In the columns of `codes`, a number is a level as it is spelled.
    """
    found = {}
    for column, lists in by_column(texts).items():
        levels = filter(None, map(tidy, lists[-1].split(",")))
        as_spelled = column in map(key, codes)
        found[column] = tuple({key(level if as_spelled else plain_level(level)): level for level in levels}.values())
    return found
