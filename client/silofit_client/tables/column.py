"""One column, held as numbers and, for the cells that are not numbers, as words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.names import as_number, key, level_key, level_order, spell, tidy

Kind = Literal["number", "text", "date", "empty", "mixed"]

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|(19|20)\d\d[-/][01]\d|\d\d?[-/.] ?\d\d?[-/.] ?\d{2,4}|\d\d?:\d\d(:\d\d)?"
    rf"|([a-z]+, )?(\d\d?[a-z]{{0,2}}[-. ]*{_MONTH}[-,. ]*\d{{2,4}}"
    rf"|{_MONTH}[-. ]*(\d\d?[a-z]{{0,2}},? )?\d{{2,4}}))([ T:.,].*)?$"
)
# Meant as a number, but not one: 12%, $5, (300), 1,5 among 2.5s. As categories these would spoil a model quietly.
_NEARLY_A_NUMBER = r"^[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*([%$€£¥)]|EUR|USD|GBP|CHF|VND)?$"


@dataclass(frozen=True)
class Categories:
    labels: list[str]  # sorted, with one spelling for each level
    codes: Ints  # -1 where the cell is missing

    @cached_property
    def code_of(self) -> dict[str, int]:
        """By each level's key."""
        return {level_key(label): code for code, label in enumerate(self.labels)}


@dataclass(frozen=True)
class Column:
    name: str
    numbers: Floats  # NaN where the cell is missing or is a word
    words: Any = None  # an Arrow string array, null where the cell is missing or is a number
    problem: str | None = None  # why no job can use the column

    @cached_property
    def is_word(self) -> Flags:
        return np.zeros(len(self.numbers), bool) if self.words is None else flags(self.words.is_valid())

    @cached_property
    def is_missing(self) -> Flags:
        return np.isnan(self.numbers) & ~self.is_word

    @cached_property
    def kind(self) -> Kind:
        filled, words = np.count_nonzero(~self.is_missing), np.count_nonzero(self.is_word)
        if not words:
            return "number" if filled else "empty"
        if 2 * self._matching(_DATE) > filled:
            return "date"
        return "mixed" if 2 * (filled - words + self._matching(_NEARLY_A_NUMBER)) >= filled else "text"

    def _matching(self, pattern: str) -> int:
        return int(pc.match_substring_regex(self.words, pattern, ignore_case=True).true_count)

    def distinct(self) -> int:
        """An upper bound on the levels that is cheap even for an id column."""
        words = 0 if self.words is None else pc.count_distinct(self.words).as_py()
        return int(len(np.unique(self.numbers[~np.isnan(self.numbers)])) + words)

    @cached_property
    def categories(self) -> Categories:
        is_number = ~np.isnan(self.numbers)
        values, positions = np.unique(self.numbers[is_number], return_inverse=True)
        spellings = [spell(value) for value in values.tolist()]
        codes = np.full(len(self.numbers), -1)
        codes[is_number] = positions
        if self.words is not None:
            encoded = self.words.drop_null().dictionary_encode()
            codes[self.is_word] = encoded.indices.to_numpy() + len(spellings)
            spellings += [tidy(word) for word in encoded.dictionary.to_pylist()]
        counts = np.bincount(codes + 1, minlength=len(spellings) + 1)[1:].tolist()
        commonest = {level_key(text): text for _, text in sorted(zip(counts, spellings, strict=True))}
        labels = sorted(commonest.values(), key=level_order)
        place = {level_key(label): index for index, label in enumerate(labels)}
        return Categories(labels, np.array([*(place[level_key(text)] for text in spellings), -1])[codes])

    def take(self, rows: Ints) -> "Column":
        return replace(self, numbers=self.numbers[rows], words=None if self.words is None else self.words.take(rows))

    def without(self, codes: Sequence[str]) -> "Column":
        """The column with these values missing."""
        if not codes:
            return self
        values = [number for code in codes if (number := as_number(code)) is not None]
        values += [float(np.float32(value)) for value in values if abs(value) < 1e38]  # as a float32 column holds them
        numbers, words = np.where(np.isin(self.numbers, values), np.nan, self.numbers), self.words
        if words is not None:
            unwanted = {key(code) for code in codes}
            spellings = [word for word in pc.unique(words.drop_null()).to_pylist() if key(word) in unwanted]
            words = blank_out(words, pc.is_in(words, pa.array(spellings, pa.string())))
        return replace(self, numbers=numbers, words=words)

    def cell(self, row: int) -> str:
        return str(self.words[row].as_py()) if self.is_word[row] else spell(self.numbers[row])


def flags(booleans: Any) -> Flags:
    """Arrow booleans as NumPy's, with False for null."""
    return np.asarray(booleans.fill_null(False).to_numpy(zero_copy_only=False))


def floats(numbers: Any) -> Floats:
    """Arrow numbers, or their text, as float64 with NaN for null."""
    return np.asarray(numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def blank_out(cells: Any, where: Any) -> Any:
    return pc.if_else(where, pa.scalar(None, pa.string()), cells)
