"""What a reader cannot always know about a file."""

import codecs
from dataclasses import dataclass

from silofit_common.errors import InputError

MISSING_MARKERS = ("", "na", "n/a", "nan", "null", "?", "#n/a")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    missing_markers: tuple[str, ...] = ()
    header_row: int | None = None

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '\r\n"'):
            raise InputError("--separator takes one character, or 'tab'.")
        if self.decimal not in (None, ".", ","):
            raise InputError("--decimal takes '.' or ','.")
        if self.header_row is not None and not 1 <= self.header_row <= 100:
            raise InputError("--header-row takes a row number from 1 to 100.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding: '{self.encoding}' is unknown. Try utf-8, utf-16 or windows-1252.") from None

    @property
    def markers(self) -> list[str]:
        """Every cell text that means missing, in lower case."""
        return [*MISSING_MARKERS, *(marker.strip().lower() for marker in self.missing_markers)]
