"""From dates as people spell them to days. What a spelling leaves open is asked for, and never guessed."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_common.arrays import Flags, Floats
from silofit_common.days import day_number

BELOW_ANY_COMPACT_DATE = 19e6  # such as 20200301
ASK_FOR_ORDER = "Give --date-order dmy if the day comes first, or --date-order mdy if the month does"
ASK_FOR_CENTURY = "Give the earliest year that it may be, as in --first-year 1930"

# How each month's name begins, in English, German, French, Spanish, Italian, Dutch and Portuguese.
_MONTHS = (
    "jan|jän|gen|ene", "feb|fév|fev", "mar|mär|mrz|mrt|maa", "apr|avr|abr", "may|mai|mag|mei", "jun|juin|giu",
    "jul|juil|lug", "aug|aoû|aou|ago", "sep|set", "oct|okt|ott|out", "nov", "dec|dez|déc|dic",
)  # fmt: skip
_NAME = rf"(?P<m>(?:{'|'.join(_MONTHS)})[a-zçéû]*)"
# Without a day, only these count as months: `set 10` and `marker 2020` are levels.
_ENGLISH = (
    "(?P<m>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|(?:nov|dec)(?:ember)?)"
)
_IN_FULL = (
    "(?P<m>januar|februar|märz|mai|juni|juli|oktober|dezember|janvier|février|mars|avril|juin|juillet|août|"
    "(?:sept|nov|déc)embre|octobre|enero|febrero|marzo|abril|mayo|junio|julio|agosto|(?:sept|nov|dic)iembre|octubre)"
)
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th|er)?"
_YEAR = r"(?P<y>\d{4}|\d\d)"
_FULL_YEAR = r"(?P<y>(?:19|20)\d\d)"
_GAP = r"(?: de |[-/., ]*)"
_IN_ANY_ORDER = r"(?P<a>\d\d?)[-/.] ?(?P<b>\d\d?)[-/.] ?(?P<c>\d{4}|\d\d)"
_SPELLINGS = (
    r"(?P<y>\d{4})[-/.年] ?(?P<m>\d\d?)[-/.月] ?(?P<d>\d\d?)日?",
    _IN_ANY_ORDER,
    rf"{_DAY}{_GAP}{_NAME}{_GAP}{_YEAR}",
    rf"{_NAME}{_GAP}{_DAY}[-/, ]+{_YEAR}",
    rf"(?P<y>\d{{4}}){_GAP}{_NAME}{_GAP}{_DAY}",
    rf"{_FULL_YEAR}[-/](?P<m>[01]\d)",
    rf"(?P<m>[01]?\d)/{_FULL_YEAR}",
    rf"{_ENGLISH}[-. ]*{_YEAR}",
    rf"{_IN_FULL}{_GAP}{_FULL_YEAR}",
)
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]\.?m\.?)?"
    r" ?(?:z|utc|gmt|[a-z]{1,3}t)? ?(?:[-+]\d\d(?::?\d\d)?)?"  # a time is read as its clock showed it
)
_WEEKDAY = r"(?:[a-z]+, |(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* )?"
_WHOLE = [*(rf"{_WEEKDAY}{each}\.?(?:[ t:,]+{_TIME})?" for each in _SPELLINGS), _TIME]
LOOKS_LIKE_A_DATE = "^(?:" + re.sub(r"\?P<\w+>", "?:", "|".join(_WHOLE)) + ")$"


@dataclass(frozen=True)
class Calendar:
    """What spellings such as 01/02/03 leave open."""

    order: str | None = None
    first_year: int | None = None  # a year of two digits lies in the hundred years from this one
    is_from_cells: bool = False  # the order was not given, but shown by a day over 12

    def days(self, words: Any) -> Floats:
        """Return each cell's day, and NaN where it is missing, is no date, or is open to doubt."""
        try:
            moments = words.cast(pa.timestamp("us")).cast(pa.int64())
            return np.asarray(moments.to_numpy(zero_copy_only=False) / 86400e6)
        except pa.ArrowInvalid:
            coded = words.dictionary_encode()
        days = np.array([*map(self._day, coded.dictionary.to_pylist()), None], np.float64)
        return np.asarray(days[coded.indices.fill_null(-1).to_numpy()])

    def in_iso(self, words: Any) -> Any:
        """Return the dates in a spelling that needs no calendar. Any other word stays."""
        days = self.days(words)
        moments = pa.array(np.round(days * 86400), mask=np.isnan(days)).cast(pa.int64()).cast(pa.timestamp("s"))
        return pc.coalesce(pc.replace_substring(moments.cast(pa.string()), " 00:00:00", ""), words)

    def doubt(self, text: str) -> str | None:
        """Return what the user must say before this text can be read, if anything."""
        parts = _parts(text)
        if parts.get("a") and not self.order:
            return ASK_FOR_ORDER
        if len(self._in_order(parts).get("y") or "") == 2 and self.first_year is None:
            return ASK_FOR_CENTURY
        return None

    def _in_order(self, parts: dict[str, str]) -> dict[str, str]:
        if not parts.get("a") or not self.order:
            return parts
        return parts | dict(zip(self.order, (parts["a"], parts["b"], parts["c"]), strict=True))

    def _day(self, text: str) -> float | None:
        parts = self._in_order(_parts(text))
        if not parts or self.doubt(text):
            return None
        day: float | None = 0.0
        if "y" in parts:
            year = int(parts["y"])
            if len(parts["y"]) <= 2 and self.first_year is not None:
                year = self.first_year + (year - self.first_year) % 100
            day = day_number(year, _month(parts["m"]), int(parts.get("d", 1)))
        return None if day is None else day + _time_of_day(parts)


def _parts(text: str) -> dict[str, str]:
    text = " ".join(text.lower().split())
    found = next(filter(None, (re.fullmatch(pattern, text) for pattern in _WHOLE)), None)
    return {name: part for name, part in found.groupdict().items() if part} if found else {}


def _month(text: str) -> int:
    if text.isdecimal():
        return int(text)
    return next(number for number, starts in enumerate(_MONTHS, 1) if re.match(starts, text))


def _time_of_day(parts: dict[str, str]) -> float:
    hour = int(parts.get("hour", 0))
    if half := parts.get("half"):
        hour = hour % 12 + 12 * half.startswith("p")
    seconds = 3600 * hour + 60 * int(parts.get("minute", 0)) + float(parts.get("second", "0").replace(",", "."))
    return seconds / 86400


def orders_shown(words: Any) -> set[str]:
    """Return the orders of day and month that the dates prove: a number over 12 can only be a day.

    With a year of two digits, the first number could be the year as well.
    """
    pattern = rf"^(?i){_WEEKDAY}{_IN_ANY_ORDER}"
    if not pc.match_substring_regex(words.drop_null()[:100], pattern).true_count:
        return set()
    parts = pc.extract_regex(pc.unique(words), pattern).drop_null()
    first, second, last = (parts.field(name).cast(pa.int64()).to_numpy() for name in "abc")
    year_is_last = (last > 31).any()
    shown = {"dmy": year_is_last and (first > 12).any(), "mdy": (second > 12).any()}
    return {order for order, is_shown in shown.items() if is_shown}


def compact_days(numbers: Floats) -> Floats:
    """Return the days of dates that are written as 20200301, and NaN for any other number."""
    days = np.full(len(numbers), np.nan)
    fits = _in_compact_range(numbers)
    values, places = np.unique(numbers[fits].astype(np.int64), return_inverse=True)
    found = [day_number(value // 10000, value // 100 % 100, value % 100) for value in values.tolist()]
    days[fits] = np.array(found, np.float64)[places]
    return days


def are_compact_dates(numbers: Floats, filled: int) -> bool:
    if 2 * np.count_nonzero(_in_compact_range(numbers)) <= filled:
        return False
    return bool(2 * np.count_nonzero(~np.isnan(compact_days(numbers))) > filled)


def _in_compact_range(numbers: Floats) -> Flags:
    return np.asarray((numbers > BELOW_ANY_COMPACT_DATE) & (numbers < 21e6) & (numbers == np.floor(numbers)))
