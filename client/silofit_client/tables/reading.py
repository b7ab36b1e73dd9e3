"""The one way into a table, for sites, `check`, `predict` and the rest."""

import csv
import os
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pyarrow as pa

from silofit_client.tables.cures import cleaned, cured
from silofit_client.tables.options import MISSING_MARKERS, ReadOptions
from silofit_client.tables.table import Table, without_remarks, without_totals
from silofit_common.design.plan import Cleaning
from silofit_common.errors import InputError
from silofit_common.job import by_column
from silofit_common.names import key

# Each reader is imported on first use. A file with any other ending is read as text.
READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".gz"), "delimited:read_delimited"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook:read_workbook"),
    **dict.fromkeys((".parquet", ".pq"), "typed:read_parquet"),
    **dict.fromkeys((".sav", ".zsav", ".dta", ".sas7bdat", ".xpt"), "statistical:read_statistical"),
    ".silofit-table": "typed:read_arrow",
}
_TYPED_BY_HAND = ("delimited", "workbook")  # so they may end in remarks and totals
# What the libraries raise for a damaged file. Arrow's own errors are ValueErrors and OSErrors, among others.
_DAMAGE = (
    ValueError,
    LookupError,
    OSError,
    EOFError,
    SyntaxError,
    RuntimeError,
    csv.Error,
    zlib.error,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Source:
    """A path, a data frame or a table that is already read."""

    data: Any
    options: ReadOptions = field(default_factory=ReadOptions)
    label: str = "the data frame"

    @property
    def path(self) -> Path | None:
        return Path(self.data) if isinstance(self.data, str | os.PathLike) else None

    @property
    def stem(self) -> str | None:
        """The file's name without its endings, which names the site."""
        if self.path is None:
            return None
        return Path(self.path.stem).stem if self.path.suffix.lower() == ".gz" else self.path.stem

    def on_disk(self, folder: Path) -> "Source":
        """A table in memory as a file with the same types, for another process to read."""
        from silofit_client.tables.typed import as_arrow

        if self.path:
            return self
        if isinstance(self.data, Table):  # its markers and marks are dealt with, and its factors are still to apply
            factors = tuple(f"{c.name}={c.factor}" for c in self.data.columns.values() if c.factor != 1)
            table, options = (
                self.data.to_arrow(),
                ReadOptions(decimal=".", not_missing=(*MISSING_MARKERS[1:], "."), multiply=factors),
            )
        else:
            table, options = as_arrow(self.data, self.label), self.options
        with pa.ipc.new_file(path := folder / "table.silofit-table", table.schema) as file:
            file.write_table(table.unify_dictionaries())
        return Source(path, options)

    def read(self, verbatim: Collection[str] = ()) -> Table:
        """`verbatim` names the columns to keep as text, as ids are."""
        if isinstance(self.data, Table):
            return self.data
        wanted, new_names = set(map(key, verbatim)), by_column(self.options.rename)

        def is_verbatim(name: str) -> bool:
            return key(new_names.get(key(name), [name])[-1]) in wanted

        if self.path is None:
            from silofit_client.tables.typed import read_frame

            return cured(read_frame(self.data, self.label, self.options, is_verbatim), self.options)
        return cured(_read_file(self.path, self.options, is_verbatim), self.options)

    def clean(self, table: Table, cleaning: Cleaning, na: tuple[str, ...] = ()) -> Table:
        """What `read` gave, as a job sees it, and held to the dictionary if there is one."""
        table = cleaned(table, cleaning, na)
        if self.options.dictionary is None:
            return table
        from silofit_client.tables.dictionary import Dictionary

        return Dictionary.load(Path(self.options.dictionary)).hold(table)


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}.")


def _read_file(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    require_file(path)
    reader = READERS.get(path.suffix.lower(), READERS[".csv"])
    read: Callable[..., Table] = resolve_name(f"{__package__}.{reader}")
    try:
        table = read(path, options, is_verbatim)
    except InputError:
        raise
    except MemoryError:
        raise InputError(
            f"{path} does not fit in this machine's memory. Leave out columns that no job needs."
        ) from None
    except (*_DAMAGE, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise InputError(
                f"{path} is not {options.encoding or 'UTF-8'} text throughout. Give --encoding, such as windows-1252."
            ) from None
        raise InputError(f"Cannot read {path}, which may be damaged: {str(error)[:300]}") from None
    return without_totals(without_remarks(table)) if reader.startswith(_TYPED_BY_HAND) else table
