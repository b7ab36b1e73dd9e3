"""A date is held as the days since 1970-01-01, as in R. A time of day is a fraction of its day."""

import re
from datetime import date

import numpy as np

from silofit_common.arrays import Floats

_EPOCH = date(1970, 1, 1).toordinal()
_ISO = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)")


def day_number(year: int, month: int, day: int) -> float | None:
    """None for a day that the calendar does not have."""
    try:
        return float(date(year, month, day).toordinal() - _EPOCH)
    except ValueError:
        return None


def iso_day(text: str) -> float | None:
    """A date in a job is written with its year first, so that it means the same everywhere."""
    found = _ISO.fullmatch(text.strip())
    return day_number(*map(int, found.groups())) if found else None


def iso_text(day: float) -> str:
    return str(np.datetime64(int(day), "D"))


def years_of(days: Floats) -> Floats:
    return np.asarray(1970 + _months_since_1970(days) // 12)


def months_of(days: Floats) -> Floats:
    return np.asarray(1 + _months_since_1970(days) % 12)


def _months_since_1970(days: Floats) -> Floats:
    known = np.abs(days) < 1e9
    whole_days = np.floor(np.where(known, days, 0)).astype(np.int64).astype("datetime64[D]")
    return np.where(known, whole_days.astype("datetime64[M]").astype(np.int64), np.nan)
