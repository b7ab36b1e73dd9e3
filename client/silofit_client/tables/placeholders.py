"""What a file holds where it has no value to give, such as `-` or 9999-12-31 as the date of death of the living.

Nothing here makes a cell missing. It finds the cells whose meaning the user must state.
"""

from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np

from silofit_client.tables.column import Column
from silofit_client.tables.dates import compact_days
from silofit_common.arrays import Flags, Floats

Values = Literal["date", "number"]

_MOST_KINDS = 10  # of placeholders in one column. More different words than that are a text in their own right
_DASHES = r"^[-‐‑‒–—−_/ ]+$"


def _days(*dates: str) -> Floats:
    return np.array(dates, "datetime64[D]").astype(np.float64)


_FIRST_DAY, _LAST_DAY = _days("1200-01-01", "2899-12-31")  # wide enough for Hijri and Buddhist years
_EPOCHS_IN_LIVING_MEMORY = _days("1960-01-01", "1969-12-31", "1970-01-01")  # of SAS and Stata, and of Unix
_FEWEST_DATES = 20  # to tell such an epoch from somebody's birthday
_NEAR_DAYS = 3660
_USUAL_DAYS = _days(
    # Where the calendars of SPSS, Windows, pandas, SQL Server, MUMPS and Excel begin and end.
    *("1582-10-14", "1582-10-15", "1601-01-01", "1677-09-21", "1677-09-22", "2262-04-11", "1753-01-01", "2079-06-06"),
    *("1840-12-31", "1899-12-30", "1904-01-01"),
    # What people make up.
    *("1901-01-01", "2049-12-31", "2050-01-01", "2050-12-31", "2222-02-22"),
    *(
        f"{century + shift}-{day}"
        for century in range(1300, 2900, 100)
        if century != 2000
        for shift in (-1, 0)
        for day in ("01-01", "12-31")
    ),
)


def placeholder_dates(column: Column) -> Flags:
    """Return the cells whose date is impossible, or is a usual placeholder that stands out from the other dates."""
    moments = _days_in_any_calendar(column)
    days = np.floor(moments)
    found = (days < _FIRST_DAY) | (days > _LAST_DAY)
    has_many = np.count_nonzero(~np.isnan(days)) >= _FEWEST_DATES
    is_usual = np.isin(days, [*_USUAL_DAYS, *(_EPOCHS_IN_LIVING_MEMORY if has_many else ())])
    if is_usual.any():
        others, counts = np.unique(days[~(is_usual | found | np.isnan(days))], return_counts=True)
        for day in np.unique(days[is_usual]):
            cells = days == day
            is_alone = not (np.abs(others - day) <= _NEAR_DAYS).any()
            is_heaped = cells.sum() > 10 * counts.max(initial=1)
            holds_times_of_day = len(np.unique(moments[cells])) > 2  # many programs store those on their first day
            if (is_alone or is_heaped) and not holds_times_of_day:
                found |= cells
    return np.asarray(found & ~_stated(column))


def values_in(column: Column, elsewhere: Values | None = None) -> Values | None:
    """Return what the column holds apart from its placeholders, which may fill most of it, or all.

    `elsewhere` is what it holds at other sites, or in other parts of the table.
    """
    if column.kind in ("labelled", "empty"):
        return None
    is_date = column.date_like()
    if column.may_be_dates or elsewhere == "date":
        is_date = is_date | ~np.isnan(compact_days(column.numbers))
    dates, numbers, words = (
        column.take(np.flatnonzero(cells & ~column.is_missing)).distinct()
        for cells in (is_date, ~is_date & ~column.is_word, ~is_date & column.is_word)
    )
    if column.kind == "date" or ((dates or elsewhere == "date") and numbers + words <= dates + _MOST_KINDS):
        return "date"
    if column.typed_category or column.as_spelled:
        return None
    if column.kind == "mixed" or ((numbers or elsewhere == "number") and words <= numbers + _MOST_KINDS):
        return "number"
    return None


def strays(column: Column, values: Values | None) -> Flags:
    """Return the filled cells that hold no such value. In a text those are bare dashes, unless a + shows a sign."""
    if values == "date":
        found = np.isnan(_days_in_any_calendar(column)) & ~column.is_missing
    elif values == "number":
        found = column.is_word
    else:
        found = column.matching(_DASHES) & ~column.holding("+").any()
    return found & ~_stated(column)


def _days_in_any_calendar(column: Column) -> Floats:
    """Return the day of each cell that is a date in some century, with its day or its month first."""
    days = column.days
    for order in ("dmy", "mdy"):
        if (np.isnan(days) & column.is_word).any():
            own = column.calendar
            calendar = replace(own, order=own.order or order, first_year=own.first_year or 1950)
            days = np.where(np.isnan(days), calendar.days(column.words), days)
    return days


def _stated(column: Column) -> Flags:
    """Return the cells that --not-missing says are values."""
    return reduce(np.logical_or, map(column.holding, column.not_missing), np.zeros(len(column.numbers), bool))
