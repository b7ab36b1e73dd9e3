"""SPSS, Stata and SAS store a date as a number. Only the column's display format says what it counts, and from when."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_common.arrays import Floats

_SAS_FORMATS = {
    "seconds": (
        "DATETIME|DATEAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(E|B|IS)8601(DN|DT|DX|DZ|LX)|MDYAMPM|NLDATM[A-Z]*|EURDFDT"
    ),
    "days": (
        "DATE|DAY|DOWNAME|JUL(DAY|IAN)|PDJUL[GI]|MON(NAME|TH|YY)|QTRR?|YEAR|YYMON|WEEK(DATE|DATX|DAY|[UVW])|WORDDAT[EX]"
        "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYWEEK[UVW]|(E|B|IS)8601DA|NLDATE[A-Z]*"
        "|EURDF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|NENGO|MINGUO|HDATE|HEBDATE"
    ),
    "duration": "TIME|TIMEAMPM|HHMM|HOUR|MMSS|TOD|(E|B|IS)8601(TM|TX|TZ|LZ)|NLTIM(E|AP)",
}
_SPSS_FORMATS = {"seconds": "[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS", "duration": "[DM]?TIME"}
_STATA_UNITS = {"d": "days", "c": "milliseconds", "w": "weeks", "m": "months", "q": "quarters", "h": "half-years"}
_SECONDS_IN = {"days": 86400, "seconds": 1, "milliseconds": 1e-3}
_MONTHS_IN = {"months": 1, "quarters": 3, "half-years": 6}
_FIRST = np.datetime64("0001-01-01", "s")
_LAST = np.datetime64("9999-12-31T23:59:59", "s")


def as_dates(values: Any, ending: str, display: str) -> Any:
    """Return the column as dates in text, or as durations, if its format says so. A number that is no date stays."""
    is_spss = ending in (".sav", ".zsav", ".por")
    if not (unit := _stata_unit(display) if ending == ".dta" else _unit(display, is_spss)):
        return values
    numbers = np.asarray(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
    is_usable = np.abs(numbers) * _SECONDS_IN.get(unit, 1) < 1e12
    usable = np.where(is_usable, numbers, 0.0)
    if unit == "duration":
        return pa.array(np.round(usable * 1000).astype("timedelta64[ms]"), mask=~is_usable)
    moments = _moments(usable, unit, np.datetime64("1582-10-14" if is_spss else "1960-01-01", "s"))
    is_date = is_usable & (moments >= _FIRST) & (moments <= _LAST)
    texts = pc.replace_substring(pa.array(moments, mask=~is_date).cast(pa.string()), " 00:00:00", "")
    return pc.coalesce(texts, values.cast(pa.string()))


def _stata_unit(display: str) -> str | None:
    found = re.match(r"%-?(?:t([dcwmqh])|(d))", display, re.IGNORECASE)
    return _STATA_UNITS[(found[1] or found[2]).lower()] if found else None


def _unit(display: str, is_spss: bool) -> str | None:
    formats = _SPSS_FORMATS if is_spss else _SAS_FORMATS
    return next((unit for unit, names in formats.items() if re.fullmatch(rf"({names})[\d.]*", display.upper())), None)


def _moments(numbers: Floats, unit: str, epoch: np.datetime64) -> Any:
    """Return the moments that these counts stand for. A week, a month or a longer period is its first day."""
    if unit in _SECONDS_IN:
        return epoch + np.round(numbers * _SECONDS_IN[unit]).astype("timedelta64[s]")
    count = np.clip(np.floor(numbers), -1e7, 1e7).astype(np.int64)
    if unit == "weeks":  # Stata's year has 52, and the last is longer
        year = epoch.astype("datetime64[Y]") + count // 52
        return (year.astype("datetime64[D]") + 7 * (count % 52)).astype("datetime64[s]")
    return (epoch.astype("datetime64[M]") + count * _MONTHS_IN[unit]).astype("datetime64[s]")
