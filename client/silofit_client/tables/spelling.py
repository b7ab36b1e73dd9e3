"""From the text of cells to numbers: decimal marks, thousands separators, TRUE and FALSE."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_client.tables.column import (
    LONG,
    Column,
    blank_out,
    by_text,
    distinct_spellings,
    flags,
    floats,
    spelled_twice,
)
from silofit_common.arrays import Flags

_SPACES = " '’\u00a0\u202f"
_PATTERNS = {
    mark: rf"^[-+−]?(([1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}
_NAMED = {"true": 1.0, "false": 0.0} | {
    sign + name: float(sign + "inf") for sign in ("", "+", "-") for name in ("inf", "infinity", "∞")
}


def trimmed(cells: Any) -> Any:
    """Return the cells without stray spaces, or the quotes that a space after the separator leaves on."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.starts_with(cells, '"').true_count:
        cells = pc.replace_substring_regex(cells, r'^"\s*(.*?)\s*"$', r"\1")
    if pc.starts_with(cells, "'").true_count:  # the apostrophe that keeps a spreadsheet from running text
        cells = pc.replace_substring_regex(cells, "^'([-=+@])", r"\1")
    return cells


def blank_missing(cells: Any, markers: Collection[str]) -> Any:
    return blank_out(
        cells, flags(by_text(cells, lambda texts: pc.is_in(pc.utf8_lower(texts), pa.array(markers, pa.string()))))
    )


def reads_either_way(cells: Any) -> bool:
    """Return whether each of these numbers would also be one if its point separated thousands."""
    dotted = cells.filter(pc.match_substring(cells, "."))
    return not pc.match_substring_regex(dotted, _PATTERNS[","]).false_count


@dataclass(frozen=True)
class Spelled:
    """A column's cells, and which of them are numbers under each decimal mark."""

    name: str
    cells: Any
    fits: dict[str, Flags]

    @classmethod
    def of(cls, name: str, cells: Any) -> "Spelled":
        tests = {mark: partial(pc.match_substring_regex, pattern=each) for mark, each in _PATTERNS.items()}
        return cls(name, cells, {mark: flags(by_text(cells, test)) for mark, test in tests.items()})

    @property
    def mark(self) -> str | None:
        """The decimal mark that this column shows, if it shows one."""
        point = self.fits["."].sum()
        comma = self.fits[","].sum()
        return None if point == comma else "." if point > comma else ","

    def _first_number_with(self, pattern: str) -> str | None:
        fitting = self.cells.filter(self.fits["."])
        found = flags(pc.match_substring_regex(fitting, pattern))
        return str(fitting[int(found.argmax())].as_py()) if found.any() else None

    def guess(self, file_mark: str | None) -> tuple[str, ...]:
        """Return a remark if cells that fit both marks are read as thousands, or as decimals with no sign of it."""
        if self.mark or not (example := self._first_number_with("," if file_mark == "." else "[.]")):
            return ()
        meaning = "thousands, as the file's other columns suggest" if file_mark else "a decimal"
        other = "." if file_mark == "," else ","
        return (f"'{example}' is read as {meaning}. If that is wrong, give --decimal {other}",)

    def read(self, file_mark: str | None, plain_point: bool) -> Column:
        """Return the column. `plain_point` says that with no other evidence, 1.234 is a decimal."""
        mark = self.mark or file_mark
        is_mostly_numbers = 2 * self.fits["."].sum() >= len(self.cells) - self.cells.null_count
        if mark is None and (example := self._first_number_with("," if plain_point else "[.,]")):
            if not is_mostly_numbers:  # among words, a cell such as 1,200 is one more word
                return Column(self.name, np.full(len(self.cells), np.nan), self.cells)
            problem = f"'{example}' could be a decimal or thousands. Give the decimal mark: --decimal . or --decimal ,"
            return Column(self.name, np.zeros(len(self.cells)), problem=problem)
        mark = mark or "."
        numbers = np.full(len(self.cells), np.nan)
        is_number = self.fits[mark].copy()
        digits = pc.replace_substring_regex(fitting := self.cells.filter(is_number), rf"[^-−\deE{mark}]", "")
        plain = pc.replace_substring(pc.replace_substring(digits, ",", "."), "−", "-")
        numbers[is_number] = floats(plain)
        spellings = distinct_spellings(plain)
        spelled = None
        if spelled_twice(spellings or ()):
            spelled = plain.take(pa.array(np.cumsum(is_number) - 1, mask=~is_number))
        named = by_text(self.cells, lambda texts: pc.index_in(pc.utf8_lower(texts), pa.array(list(_NAMED))))
        is_named = flags(named.is_valid()) & ~flags(pc.equal(self.cells, "INF"))  # in capitals, it is a level's code
        numbers[is_named] = np.array(list(_NAMED.values()))[named.filter(is_named).to_numpy()]
        is_long = np.abs(numbers) >= LONG
        digits = None
        if is_long.any():
            digits = blank_out(self.cells, ~(is_long & flags(pc.utf8_is_decimal(self.cells))))
        used = mark if pc.match_substring_regex(fitting, "[.,]").true_count else None
        words = blank_out(self.cells, is_number | is_named)
        return Column(self.name, numbers, words, digits=digits, mark=used, spellings=spellings, spelled=spelled)


def marks_shown(columns: Iterable[Spelled], seen_point: bool) -> set[str]:
    """Return the decimal marks that a file's columns of numbers show."""
    marks = {column.mark for column in columns if 2 * max(f.sum() for f in column.fits.values()) > len(column.cells)}
    return {mark for mark in (*marks, "." if seen_point else None) if mark}
