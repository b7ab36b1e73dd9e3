"""The one way into a table, for sites, `check`, `predict` and the rest."""

import csv
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from silofit_client.tables.column import Column
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.spelling import blank_missing
from silofit_client.tables.table import Table, without_totals
from silofit_common.errors import InputError
from silofit_common.names import key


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
        return None if self.path is None else Path(self.path.name.removesuffix(".gz")).stem

    def to_arrow(self) -> Any:
        """A table in memory with its own types, for another process to read from Parquet."""
        from silofit_client.tables.typed import frame_columns

        if isinstance(self.data, Table):
            return self.data.to_arrow()
        names, arrays = frame_columns(self.data, self.label)
        return pa.table(arrays, names=names)

    def read(self, verbatim: Collection[str] = ()) -> Table:
        """`verbatim` names the columns to keep as text, as ids are."""
        if isinstance(self.data, Table):
            return self.data
        keys = {key(name) for name in verbatim}
        if self.path is None:
            from silofit_client.tables.typed import read_frame

            table = read_frame(self.data, self.label, self.options, lambda name: key(name) in keys)
        else:
            table = _read_file(self.path, self.options, keys)
        kept = {name: self._blanked(table.columns[name]) for name in keys & table.columns.keys()}
        return replace(table, columns=table.columns | kept)

    def _blanked(self, column: Column) -> Column:
        return column if column.words is None else replace(column, words=blank_missing(column.words, self.options))


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}.")


def _read_file(path: Path, options: ReadOptions, verbatim: set[str]) -> Table:
    require_file(path)

    def is_verbatim(name: str) -> bool:
        return key(name) in verbatim

    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            from silofit_client.tables.typed import read_parquet

            return read_parquet(path, options, is_verbatim)
        if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            from silofit_client.tables.workbook import read_workbook

            return without_totals(read_workbook(path, options, is_verbatim))
        from silofit_client.tables.delimited import read_delimited

        return without_totals(read_delimited(path, options, is_verbatim))
    except (UnicodeError, LookupError, OSError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise InputError(
                f"{path} is not {options.encoding or 'UTF-8'} text throughout. Give --encoding, such as windows-1252."
            ) from None
        raise InputError(f"Cannot read {path}: {error}") from None
