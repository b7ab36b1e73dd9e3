"""The forms in which users write names and COLUMN=VALUE pairs, as field types that accept each spelling."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from silofit_common.errors import InputError
from silofit_common.limits import LARGEST_MAGNITUDE, MAX_LABEL_CHARS
from silofit_common.names import as_number, key, level_key, tidy


def split_names(value: object) -> object:
    return [tidy(name) for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _as_pairs(value: object) -> object:
    """COLUMN=VALUE texts from one text, a list of them or a table."""
    if isinstance(value, Mapping):
        listed = {name: each if isinstance(each, list | tuple) else [each] for name, each in value.items()}
        return [f"{name}={one}" for name, each in listed.items() for one in each]
    pairs = [value] if isinstance(value, str) else value
    if isinstance(pairs, list | tuple) and not all("=" in str(pair) for pair in pairs):
        raise ValueError("should look like COLUMN=VALUE")
    return pairs


def _as_joined(mark: str, value: object) -> object:
    """In a table, each column's list is one value."""
    if isinstance(value, Mapping):
        value = {n: mark.join(map(str, each)) if isinstance(each, list | tuple) else each for n, each in value.items()}
    return _as_pairs(value)


def ranges(texts: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    """COLUMN=LOW:HIGH texts by each column's key."""
    found = {}
    for column, each in by_column(texts).items():
        low, _, high = map(as_number, each[-1].partition(":"))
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
        return [f"{column}:{old}={new}" for column, each in value.items() for old, new in each.items()]
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple) and not all(_RECODING.fullmatch(str(text)) for text in texts):
        raise ValueError("should look like COLUMN:OLD=NEW")
    return texts


_RECODING = re.compile(r"([^:]+):(.*?[^<>])=(.*)")


Label = Annotated[str, Field(max_length=MAX_LABEL_CHARS)]


Names = Annotated[tuple[Label, ...], BeforeValidator(split_names)]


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
        column, found, value = pair.partition("=")
        if not found:
            raise InputError(f"'{pair}' should look like COLUMN=VALUE.")
        values.setdefault(key(column), []).append(value)
    return values


def recodings(texts: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """COLUMN:OLD=NEW texts as each column's key, with the new spelling of each old level."""
    found: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := _RECODING.fullmatch(text)):
            raise InputError(f"--recode '{text}' should look like COLUMN:OLD=NEW.")
        found.setdefault(key(parts[1]), {})[parts[2]] = parts[3].strip()
    return found


def declared_levels(texts: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """COLUMN=A,B,C texts as the levels of each column's key. Two spellings of one level count once."""
    found = {}
    for column, lists in by_column(texts).items():
        levels = filter(None, map(tidy, lists[-1].split(",")))
        found[column] = tuple({level_key(level): level for level in levels}.values())
    return found
