"""The one way into a table, for sites, `check`, `predict` and the rest.

Arrow is imported only to read. The server of a local run just names its sites' tables, and so starts without it.
"""

import csv
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from silofit_client.tables.options import MISSING_MARKERS, PARQUET_ENDINGS, ReadOptions
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.fields import by_column
from silofit_common.names import key

if TYPE_CHECKING:
    from silofit_client.tables.table import Table

# Each reader is imported on first use. A file with any other ending is read as text.
READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".gz"), "delimited:read_delimited"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook:read_workbook"),
    **dict.fromkeys(PARQUET_ENDINGS, "typed:read_parquet"),
    **dict.fromkeys((".sav", ".zsav", ".por", ".dta", ".sas7bdat", ".xpt"), "typed:read_statistical"),
    ".silofit-table": "typed:read_arrow",
}
FOLDER_READER = "batches:read_folder"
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
    """A path, a database, a data frame or a table that is already read."""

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

    @property
    def stamp(self) -> tuple[int, int, int] | None:
        """It changes when the file does. Anything but one file has none."""
        if self.path is None or not self.path.is_file():
            return None
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns

    def on_disk(self, folder: Path) -> "Source":
        """Return a table in memory as a file with the same types, for another process to read."""
        if self.path:
            return self
        import pyarrow as pa

        from silofit_client.tables.table import Table
        from silofit_client.tables.typed import as_arrow

        if isinstance(self.data, Table):  # its markers and marks are dealt with, and its factors are still to apply
            factors = tuple(f"{c.name}={c.factor}" for c in self.data.columns.values() if c.factor != 1)
            table = self.data.to_arrow()
            stated = {each for column in self.data.columns.values() for each in column.not_missing}
            options = ReadOptions(decimal=".", not_missing=(*MISSING_MARKERS[1:], ".", *stated), multiply=factors)
        else:
            table = as_arrow(self.data, self.label)
            options = self.options
        with pa.ipc.new_file(path := folder / "table.silofit-table", table.schema) as file:
            file.write_table(table.unify_dictionaries())
        return Source(path, options)

    def read(self, verbatim: Collection[str] = ()) -> "Table":
        """Read the whole table. `verbatim` names the columns to keep as text, as ids are."""
        from silofit_client.tables.cures import cured
        from silofit_client.tables.database import Database
        from silofit_client.tables.footer import without_footer
        from silofit_client.tables.table import Table

        if isinstance(self.data, Table):
            return self.data
        is_verbatim = self._verbatim(verbatim)
        if self.path is None:
            from silofit_client.tables.batches import joined
            from silofit_client.tables.typed import read_frame

            frame = joined(self.data.batches(2**24), self.label) if isinstance(self.data, Database) else self.data
            return cured(read_frame(frame, self.label, self.options, is_verbatim), self.options)
        require_file(self.path)
        read: Callable[..., Table] = resolve_name(f"{__package__}.{self._reader}")
        with _damage_named(self.path, self.options):
            table = read(self.path, self.options, is_verbatim)
        if self._reader.startswith(_TYPED_BY_HAND):
            table = without_footer(table, self.options.skip_footer)
        return cured(table, self.options)

    def _verbatim(self, names: Collection[str]) -> Callable[[str], bool]:
        wanted = set(map(key, names))
        new_names = by_column(self.options.rename)
        return lambda name: key(new_names.get(key(name), [name])[-1]) in wanted

    @property
    def _reader(self) -> str:
        if self.path is None:
            return ""
        return FOLDER_READER if self.path.is_dir() else READERS.get(self.path.suffix.lower(), READERS[".csv"])

    def has_more_cells_than(self, most: int) -> bool:
        """Return False for what cannot be read in batches, such as a workbook. Text is judged by the file's size."""
        from silofit_client.tables.database import Database

        if isinstance(self.data, Database):
            return any(total > most for total in accumulate(len(b) * b.num_columns for b in self.data.batches(2**20)))
        if self.path is None or not self.path.exists():
            return False
        if self._reader == READERS[".csv"]:
            return self.path.stat().st_size * (4 if self.path.suffix.lower() == ".gz" else 1) > 5 * most
        from silofit_client.tables.batches import parquet_cells

        with _damage_named(self.path, self.options):
            return self._reader in (READERS[".parquet"], FOLDER_READER) and parquet_cells(self.path) > most

    def batches(self, cells: int) -> Iterator[tuple["Table", list[Any]]]:
        """Yield tables of about so many cells, each with its columns as they are stored."""
        from silofit_client.tables.batches import parquet_batches
        from silofit_client.tables.cures import cured
        from silofit_client.tables.delimited import delimited_batches
        from silofit_client.tables.footer import Earlier
        from silofit_client.tables.typed import read_frame

        path = self.path
        start = 0
        is_verbatim = self._verbatim(())
        with _damage_named(path or self.label, self.options):
            if path and self._reader == READERS[".csv"]:
                ahead: Iterator[Any] = chain(delimited_batches(path, self.options, is_verbatim), [None])
                earlier = Earlier()
                for (table, stored), following in pairwise(ahead):
                    table = earlier.without_footer(table, following and following[0], self.options.skip_footer)
                    if len(table):
                        yield cured(table, self.options), [each[: len(table)] for each in stored]
                return
            for frame in parquet_batches(path, cells) if path else self.data.batches(cells):
                table = read_frame(frame, str(path or self.label), self.options, is_verbatim)
                yield cured(replace(table, places=table.places + start), self.options), frame.columns
                start += len(table)

    def clean(self, table: "Table", cleaning: Cleaning, na: tuple[str, ...] = (), noisy: bool = False) -> "Table":
        """Return what `read` gave, as a job sees it, and held to the dictionary if there is one.

        A job with noise cannot recode a table out of its dictionary, since the fault would show that a value is here.
        """
        from silofit_client.tables.cures import cleaned

        seen = cleaned(table, cleaning, na)
        if self.options.dictionary is None:
            return seen
        from silofit_client.tables.dictionary import Dictionary

        dictionary = Dictionary.load(Path(self.options.dictionary))
        fits = noisy and not dictionary.breaches(cleaned(table, Cleaning(), na))
        return dictionary.applied(seen) if fits else dictionary.hold(seen)


def require_file(path: Path) -> None:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"There is no file {path}.", can_pass=True)


@contextmanager
def _damage_named(path: Path | str, options: ReadOptions) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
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
        raise InputError(
            f"Cannot read {path}, which may be damaged: {str(error)[:300]}", can_pass=bool(getattr(error, "errno", 0))
        ) from None
