"""A date is held as the days since 1970-01-01, as in R. A time of day is a fraction of its day."""

import re
from datetime import date

_EPOCH = date(1970, 1, 1).toordinal()
_ISO = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)")


def day_number(year: int, month: int, day: int) -> float | None:
    """None for a day that the calendar does not have."""
    try:
        return float(date(year, month, day).toordinal() - _EPOCH)
    except ValueError:
        return None


def iso_day(text: str) -> float | None:
    """Read a date in a job. It is written with its year first, so that it means the same everywhere."""
    found = _ISO.fullmatch(text.strip())
    return day_number(*map(int, found.groups())) if found else None


def iso_text(day: float) -> str:
    return date.fromordinal(min(max(int(day) + _EPOCH, 1), date.max.toordinal())).isoformat()
