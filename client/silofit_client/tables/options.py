"""What a reader cannot know about a file, and what a site changes in it without editing it."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from silofit_common.errors import InputError
from silofit_common.fields import by_column, recodings
from silofit_common.names import suggestion

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!")
MISSING_MARKERS = ("", "na", "n/a", "nan", "null", "?", *SPREADSHEET_ERRORS)
DATE_ORDERS = ("dmy", "mdy", "ymd")
PARQUET_ENDINGS = (".parquet", ".parq", ".pq")
REPEATABLE = ("missing_markers", "not_missing", "rename", "recode", "multiply")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    missing_markers: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    header_row: int | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    date_order: str | None = None
    first_year: int | None = None
    row_names: bool = False
    rename: tuple[str, ...] = ()
    recode: tuple[str, ...] = ()
    multiply: tuple[str, ...] = ()
    dictionary: Path | None = None

    def __post_init__(self) -> None:
        for name in REPEATABLE:
            given = getattr(self, name)
            object.__setattr__(self, name, tuple(map(str, given if isinstance(given, list | tuple) else [given])))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '\r\n"'):
            raise InputError("--separator takes one character, or 'tab'.")
        if self.decimal not in (None, ".", ","):
            raise InputError("--decimal takes '.' or ','.")
        if self.header_row is not None and not 1 <= self.header_row <= 100:
            raise InputError("--header-row takes a row number from 1 to 100.")
        if not 0 <= (self.skip_rows or 0) <= 50:
            raise InputError("--skip-rows takes a number from 0 to 50.")
        if (self.skip_footer or 0) < 0:
            raise InputError("--skip-footer takes a number of rows.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise InputError("--date-order takes dmy, mdy or ymd.")
        if self.first_year is not None and not 1000 <= self.first_year <= 9000:
            raise InputError("--first-year takes a year of four digits, such as 1930.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding: '{self.encoding}' is unknown. Try utf-8, utf-16 or windows-1252.") from None
        by_column(self.rename), recodings(self.recode), self.factors

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        known = [field.name for field in fields(cls)]
        for name in (given or {}).keys() - set(known):
            raise InputError(f"`read` has no option '{name}'.{suggestion(name, known)}")
        return cls(**(given or {}))

    @property
    def markers(self) -> list[str]:
        """Every cell text that means missing, in lower case."""
        return [*MISSING_MARKERS, *(marker.strip().lower() for marker in self.missing_markers)]

    @property
    def factors(self) -> dict[str, Fraction]:
        factors = {}
        for column, texts in by_column(self.multiply).items():
            try:
                above, _, below = texts[-1].partition("/")
                factors[column] = Fraction(str(float(above))) / Fraction(str(float(below or 1)))
            except (ValueError, ZeroDivisionError):
                factors[column] = Fraction(0)
            if not 1e-30 < abs(factors[column]) < 1e30:
                raise InputError(f"--multiply takes a factor such as 2.54 or 1/12, not '{texts[-1]}'.")
        return factors


def catalogue_beside(path: Path) -> Path | None:
    """Return the file in which SAS keeps this table's value labels, if there is one."""
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    return next((each for each in beside if each.is_file()), None) if path.suffix.lower() == ".sas7bdat" else None
