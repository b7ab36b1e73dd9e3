"""One column, held as numbers and, for the cells that are not numbers, as words."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_client.tables.dates import (
    BELOW_ANY_COMPACT_DATE,
    LOOKS_LIKE_A_DATE,
    Calendar,
    are_compact_dates,
    compact_days,
)
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.days import iso_day
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import as_number, key, level_key, level_order, plain_level, spell, tidy

Kind = Literal["number", "text", "category", "labelled", "date", "empty", "mixed"]
LONG = 2.0**53  # from here on, a float cannot tell whole numbers apart
DOT = r"^\.[a-z_]?$"  # how SAS and Stata write a missing value

# Meant as a number, but not one: 12%, $5, (300), 1,5 among 2.5s. As categories these would spoil a model quietly.
_NEARLY_A_NUMBER = r"^[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*([%$€£¥)]|EUR|USD|GBP|CHF|VND)?$"
PADDED = r"^0\d"


@dataclass(frozen=True)
class Categories:
    labels: list[str]  # sorted, with one spelling for each level
    codes: Ints  # -1 where the cell is missing
    cased: bool
    merged: dict[str, int]  # the other spellings, with their counts
    of_numbers: bool = False  # so the level 1 also answers to 01 and 1.0

    @cached_property
    def _code_of(self) -> dict[str, int]:
        return {level_key(label, self.cased): code for code, label in enumerate(self.labels)}

    def code_of(self, level: str) -> int:
        """Return the level's code, or -2 if no row has it."""
        return self._code_of.get(level_key(plain_level(level) if self.of_numbers else level, self.cased), -2)


@dataclass(frozen=True)
class Column:
    name: str
    numbers: Floats  # NaN where the cell is missing or is a word
    words: Any = None  # an Arrow string array, null where the cell is missing or is a number
    _: KW_ONLY
    problem: str | None = None  # why no job can use the column
    remarks: tuple[str, ...] = ()  # on how it was read, for whoever uses it
    label: str | None = None
    typed_category: bool = False
    single: bool = False  # stored as float32, so a level is spelled with that precision
    cased: bool = False  # letter case tells its levels apart
    not_missing: tuple[str, ...] = ()  # what the user says is a value, though it looks like a marker
    factor: Fraction = Fraction(1)  # for its unit, not yet applied
    digits: Any = None  # Arrow strings for the whole numbers that are too long for a float, and otherwise null
    mark: str | None = None  # the decimal mark that its texts were read with, if that made a difference
    coded: Floats | None = None  # the codes behind value labels
    value_labels: Mapping[float, str] = field(default_factory=dict)  # by code, those that no cell holds included
    order: tuple[str, ...] = ()  # of its levels, where the file stores one
    calendar: Calendar = field(default_factory=Calendar)
    may_be_dates: bool = True  # if it holds numbers such as 20200301
    # Of a column that was read from text: each spelling of its numbers, unless they are too many to be codes.
    spellings: frozenset[str] | None = None
    spelled: Any = None  # each number as it is spelled, where two spellings share a number. Arrow strings
    as_spelled: bool = False  # a number is a level as it is spelled, which `digits` then holds

    @property
    def dot_is_level(self) -> bool:
        return "." in self.not_missing

    @cached_property
    def is_word(self) -> Flags:
        return _no_cells(len(self.numbers)) if self.words is None else flags(self.words.is_valid())

    @cached_property
    def is_missing(self) -> Flags:
        if self.words is not None:
            return np.isnan(self.numbers) & ~self.is_word
        gaps = np.isnan(self.numbers)
        return gaps if gaps.any() else _no_cells(len(gaps))

    @cached_property
    def largest_magnitude(self) -> float:
        return float(max(np.fmax.reduce(self.numbers, initial=0.0), -np.fmin.reduce(self.numbers, initial=0.0)))

    @cached_property
    def kind(self) -> Kind:
        filled = len(self.numbers) - int(np.count_nonzero(self.is_missing))
        words = 0 if self.words is None else np.count_nonzero(self.is_word)
        if filled and self.coded is not None:
            return "labelled"
        if not filled:
            return "empty"
        if not words and (self.typed_category or self.as_spelled):
            return "category"
        if not words:
            may_be_dates = self.may_be_dates and self.largest_magnitude > BELOW_ANY_COMPACT_DATE
            return "date" if may_be_dates and are_compact_dates(self.numbers, filled) else "number"
        if self.typed_category or self.as_spelled:
            return "text"
        if 2 * self.date_like().sum() > filled:
            return "date"
        nearly = self.matching(_NEARLY_A_NUMBER).sum() + (0 if self.dot_is_level else self.matching(DOT).sum())
        return "mixed" if 2 * (filled - words + nearly) >= filled else "text"

    @cached_property
    def days(self) -> Floats:
        """NaN in each cell that is not plainly a date."""
        compact = compact_days(self.numbers)
        return compact if self.words is None else np.where(self.is_word, self.calendar.days(self.words), compact)

    @cached_property
    def as_typed(self) -> Floats:
        """The numbers as they were typed: 5.7, and not the 5.69999981 that four bytes hold. A threshold needs that."""
        numbers = self.numbers if self.coded is None else self.coded
        return floats(pa.array(numbers.astype(np.float32)).cast(pa.string())) if self.single else numbers

    @cached_property
    def twice_spelled(self) -> list[str]:
        """The spellings that share their number with another."""
        return [] if self.spelled is None else spelled_twice(pc.unique(self.spelled).drop_null().to_pylist())

    def as_codes(self) -> "Column":
        """Return the column in which each number is a level as the file spells it."""
        spelled = self.spelled
        if spelled is None and self.spellings:
            texts = pa.array(sorted(self.spellings), pa.string())
            spelled = texts.take(pc.index_in(pa.array(self.numbers), texts.cast(pa.float64())))
        return replace(self, as_spelled=True, digits=self.digits if spelled is None else spelled, spelled=None)

    def matching(self, pattern: str) -> Flags:
        if self.words is None:
            return self.is_word
        return flags(by_text(self.words, lambda texts: pc.match_substring_regex(texts, pattern, ignore_case=True)))

    def date_like(self) -> Flags:
        has_digit = self.matching(r"\d")  # the whole pattern takes milliseconds to compile
        return self.matching(LOOKS_LIKE_A_DATE) if has_digit.any() else has_digit

    def distinct(self) -> int:
        """Return an upper bound on the levels that is cheap even for an id column."""
        texts = sum(pc.count_distinct(each).as_py() for each in (self.words, self.digits) if each is not None)
        numbers = self.numbers[np.abs(self.numbers) < LONG] if self.digits else self.numbers[~np.isnan(self.numbers)]
        return int(len(np.unique(numbers)) + texts)

    @cached_property
    def categories(self) -> Categories:
        is_number = ~np.isnan(self.numbers)
        values, positions = np.unique(self.numbers[is_number], return_inverse=True)
        spellings = [spell(float(str(np.float32(value))) if self.single else value) for value in values.tolist()]
        codes = np.full(len(self.numbers), -1)
        codes[is_number] = positions
        for texts in (each for each in (self.words, self.digits) if each is not None):
            encoded = texts.drop_null().dictionary_encode()
            codes[flags(texts.is_valid())] = encoded.indices.to_numpy() + len(spellings)
            is_plain = texts is self.digits and not self.as_spelled
            spellings += map(plain_level if is_plain else tidy, encoded.dictionary.to_pylist())
        counts = Counter[str]()
        for text, count in zip(
            spellings, np.bincount(codes + 1, minlength=len(spellings) + 1)[1:].tolist(), strict=True
        ):
            counts[text] += count
        ranked = sorted((count, text) for text, count in counts.items() if count)
        keys = {text: level_key(text, self.cased) for text in counts}
        commonest = {keys[text]: text for _, text in ranked}
        labels = sorted(commonest.values(), key=level_order)
        place = {keys[label]: index for index, label in enumerate(labels)}
        merged = {text: count for count, text in ranked if text != commonest[keys[text]]}
        codes = np.array([*(place.get(keys[text], -1) for text in spellings), -1])[codes]
        return Categories(labels, codes, self.cased, merged, of_numbers=bool(len(values)) and not self.as_spelled)

    def take(self, rows: Ints) -> "Column":
        by_cell = {name: getattr(self, name) for name in ("numbers", "words", "digits", "spelled", "coded")}
        return replace(self, **{name: cells.take(rows) for name, cells in by_cell.items() if cells is not None})

    def holding(self, value: str) -> Flags:
        """Return the cells that hold this value, however it is spelled."""
        found = self._holding_number(value)
        if (day := iso_day(value)) is not None and (self.words is not None or self.kind == "date"):
            found = np.floor(self.days) == day
        if self.words is not None:
            same = tidy if self.cased else key
            spellings = [word for word in pc.unique(self.words.drop_null()).to_pylist() if same(word) == same(value)]
            found = found | flags(pc.is_in(self.words, pa.array(spellings, pa.string())))
        return found

    def _holding_number(self, value: str) -> Flags:
        if (number := as_number(value)) is None:
            return np.zeros(len(self.numbers), bool)
        if self.digits is not None and (self.as_spelled or abs(number) >= LONG):
            is_stored = ~flags(self.digits.is_valid()) & (abs(number) < LONG or not value.strip().isdecimal())
            return np.asarray(flags(pc.equal(self.digits, value.strip())) | (is_stored & (self.numbers == number)))
        # The second is how a float32 column holds it.
        forms = [number, float(np.float32(number))] if abs(number) < 1e38 else [number]
        return np.isin(self.numbers if self.coded is None else self.coded, forms)

    def without(self, codes: Sequence[str]) -> "Column":
        """Return the column with these values missing."""
        return self.recoded(dict.fromkeys(codes, ""))

    def recoded(self, changes: Mapping[str, str]) -> "Column":
        """Return the column with all the changes at once, so two levels can swap. An empty new value is missing.

        What becomes of a cell never depends on another cell, which noise could not hide.
        """
        if not changes:
            return self
        column = self
        coded = self.coded
        for where, new in [(self.holding(old), new) for old, new in changes.items()]:
            if self.coded is not None:
                new, code = self._label_and_code(new)
                coded = None if coded is None or code is None else np.where(where, code, coded)
            column = column.with_value(where, new) if where.any() else column
        if self.order:
            column = replace(column, order=self._order_after(changes))
        return column if self.coded is None else replace(column, coded=coded)

    def _order_after(self, changes: Mapping[str, str]) -> tuple[str, ...]:
        """Return the levels' order. A renamed one keeps its place, and one that joins another takes that one's."""
        new_names = {key(self._label_and_code(old)[0]): self._label_and_code(new)[0] for old, new in changes.items()}
        staying = {key(level) for level in self.order} - new_names.keys()
        renamed = (
            new_names.get(key(level), level)
            for level in self.order
            if key(level) in staying or key(new_names[key(level)]) not in staying
        )
        return tuple(dict.fromkeys(filter(None, renamed)))

    def _label_and_code(self, value: str) -> tuple[str, float | None]:
        """Return both for a value of a labelled column, which may be given by either. A new word has no code."""
        if not value:
            return value, np.nan
        if (number := as_number(value)) is not None:
            return self.value_labels.get(number, value), number
        return value, next((code for code, label in self.value_labels.items() if key(label) == key(value)), None)

    def with_value(self, where: Flags, value: str) -> "Column":
        number = as_number(value)
        words = self.words
        if value and number is None:
            words = pc.if_else(where, value, pa.nulls(len(where), pa.string()) if words is None else words)
        elif words is not None:
            words = blank_out(words, where)
        digits, spelled = (None if each is None else blank_out(each, where) for each in (self.digits, self.spelled))
        if self.as_spelled and number is not None and digits is not None:
            digits = pc.if_else(where, value.strip(), digits)
        numbers = np.where(where, np.nan if number is None else number, self.numbers)
        return replace(self, numbers=numbers, words=words, digits=digits, spelled=spelled)

    def cell(self, row: int) -> str:
        return str(self.words[row].as_py()) if self.is_word[row] else spell(self.numbers[row])


@lru_cache(maxsize=4)
def _no_cells(rows: int) -> Flags:
    """Return flags that are all False. Columns share them, which saves a table of numbers a fifth of its memory."""
    none = np.zeros(rows, bool)
    none.setflags(write=False)
    return none


def by_text(cells: Any, work: Callable[[Any], Any]) -> Any:
    """Return the work's result for each cell. Where texts repeat, as levels do, it is done once for each."""
    if len(cells) < 10_000 or pc.count_distinct(cells[:5000]).as_py() > 2000:
        return work(cells)
    coded = cells.dictionary_encode()
    coded = coded.combine_chunks() if isinstance(coded, pa.ChunkedArray) else coded
    return work(coded.dictionary).take(coded.indices)


def flags(booleans: Any) -> Flags:
    """Return Arrow booleans as NumPy's, with False for null."""
    return np.asarray((booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(zero_copy_only=False))


def floats(numbers: Any) -> Floats:
    """Return Arrow numbers, or their text, as float64 with NaN for null."""
    return np.asarray(numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def blank_out(cells: Any, where: Any) -> Any:
    return pc.if_else(where, pa.scalar(None, pa.string()), cells)


def distinct_spellings(cells: Any) -> frozenset[str] | None:
    """Return how these numbers are spelled, or None for measurements: many, and none padded with a zero."""
    sample = cells[: 3 * MAX_LEVELS]
    is_padded = bool(pc.match_substring_regex(sample, PADDED).true_count)
    if not is_padded and len(pc.unique(sample)) > MAX_LEVELS:
        return None
    found = pc.unique(cells).drop_null()
    return frozenset(found.to_pylist()) if len(found) <= (100 if is_padded else 1) * MAX_LEVELS else None


def spelled_twice(spellings: Iterable[str]) -> list[str]:
    """Return the spellings that share their number with another, as 0389 and 389 do. Those are two codes."""
    numbers = {each: plain_level(each) for each in spellings}
    counts = Counter(numbers.values())
    return sorted(each for each, number in numbers.items() if counts[number] > 1)
