"""A site's own query to SQLite or PostgreSQL, through ADBC. Neither comes from the server."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from silofit_common.errors import InputError, UnreachableError

ORIGIN = "the query"

# The words of libpq, PostgreSQL and SQLite for what time can mend. A wrong password or query is none of these.
_PASSING = re.compile(
    "Is the server running|could not translate host name|timeout expired|server closed the connection|"
    "terminating connection|the database system is|too many c|remaining connection slots|database is locked"
)
_SQL_TOKEN = re.compile(r"""(?P<filler>--[^\n]*|/\*.*?\*/|;)|'[^']*'|"[^"]*"|\S""", re.DOTALL)


@dataclass(frozen=True)
class Database:
    uri: str = field(repr=False)
    query: str

    def __post_init__(self) -> None:
        if not self.uri.startswith(("sqlite:///", "postgresql://", "postgres://")):
            raise InputError("--database takes sqlite:///PATH or postgresql://USER@HOST/NAME.")
        if not self.query.strip():
            raise InputError("--query is empty.")

    def _connect(self) -> Any:
        """Connect read-only, so that a query can change nothing."""
        is_sqlite = self.uri.startswith("sqlite")
        try:
            driver = import_module(f"adbc_driver_{'sqlite' if is_sqlite else 'postgresql'}.dbapi")
        except ImportError:
            raise InputError('--database needs its drivers: pip install "silofit[database]".') from None
        if is_sqlite:
            if not Path(path := self.uri.removeprefix("sqlite:///")).is_file():
                raise InputError(
                    f"There is no database file {path}. An absolute path takes four slashes.", can_pass=True
                )
            return driver.connect(f"file:{quote(path)}?mode=ro")
        connection = driver.connect(self.uri, autocommit=True)
        with connection.cursor() as cursor:
            cursor.execute("SET default_transaction_read_only = on")
            cursor.execute("SET DateStyle = ISO")
        return connection

    def batches(self, cells: int) -> Iterator[Any]:
        """Yield Arrow tables of about so many cells."""
        try:
            with self._connect() as connection, connection.cursor() as cursor:
                source = f"(\n{_without_ending(self.query)}\n) AS query"
                rows = _from_sqlite if self.uri.startswith("sqlite") else _from_postgresql
                for table in rows(cursor, source, _quoted_names(cursor, source)):
                    size = max(cells // max(table.num_columns, 1), 1)
                    yield from (table.slice(start, size) for start in range(0, len(table), size))
        except InputError:
            raise
        except Exception as error:  # each driver has its own kinds
            kind = UnreachableError if _PASSING.search(str(error)) else InputError
            raise kind(f"The database gave an error: {self._without_password(str(error))[:400]}") from None

    def _without_password(self, text: str) -> str:
        """Hide the password in the driver's text, or all of the text if a malformed URI may be quoted in pieces."""
        credentials = self.uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
        found = [credentials, *re.findall(r"password=([^&]*)", self.uri)]
        if any(re.search(r"[@/?#\[\]\s]|%(?![0-9A-Fa-f]{2})", each) for each in found):
            return "it cannot be reached. Percent-encode the password's special characters, or put it in PGPASSWORD."
        for secret in filter(None, (*found, *map(unquote, found))):
            text = text.replace(secret, "***")
        return text


def _without_ending(query: str) -> str:
    """Drop the semicolon and the comments at the query's end, so that it can stand in brackets."""
    return query[: max((token.end() for token in _SQL_TOKEN.finditer(query) if not token["filler"]), default=0)]


def _quoted_names(cursor: Any, source: str) -> list[str]:
    cursor.execute(f"SELECT * FROM {source} LIMIT 0")
    names = cursor.fetch_arrow_table().column_names
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The query gives two columns named '{twice[0]}'. Name one otherwise with AS.")
    return ['"' + name.replace('"', '""') + '"' for name in names]


def _from_sqlite(cursor: Any, source: str, names: list[str]) -> Iterator[Any]:
    cursor.execute(_with_typed_row(cursor, source, names))
    for index, batch in enumerate(cursor.fetch_record_batch()):
        yield pa.table(batch if index else batch.slice(1))


def _with_typed_row(cursor: Any, source: str, names: list[str]) -> str:
    """Return a query whose first row has the right types, since SQLite's driver goes by the first rows."""
    ranks = (f"max(CASE typeof({name}) WHEN 'real' THEN 1 WHEN 'text' THEN 2 WHEN 'blob' THEN 3 END)" for name in names)
    cursor.execute(f"SELECT {', '.join(ranks)} FROM {source}")
    kinds = [("INTEGER", "REAL", "TEXT", "BLOB")[rank or 0] for rank in cursor.fetchone()]
    first, rest = (
        ", ".join(f"CAST({cell} AS {kind}) AS {name}" for cell, kind, name in zip(cells, kinds, names, strict=True))
        for cells in (["0"] * len(names), names)
    )
    return f"SELECT {first} UNION ALL SELECT {rest} FROM {source}"


# PostgreSQL's driver would hand over money as cents, and many other types as bytes.
# The driver's own types will do for these. Any other that is not listed below is read as its text.
_AS_THEY_ARE = ("bool", "int2", "int4", "int8", "float4", "float8", "text", "varchar", "bytea")
_NUMBERS = ("numeric", "money")
_EXPRESSIONS = {
    "money": "{}::numeric::text",
    "timestamptz": "{}::timestamp::text",  # as the clock of the database's time zone showed it
    "interval": "(extract(epoch FROM {}) * 1000)::int8",
}
# A domain is named for the type that it rests on.
_TYPE = """
WITH RECURSIVE chain AS (
    SELECT oid, typbasetype FROM pg_type WHERE oid = {oid}
    UNION ALL SELECT t.oid, t.typbasetype FROM pg_type t JOIN chain ON t.oid = chain.typbasetype
)
SELECT typname::text, typcategory::text,
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
FROM chain JOIN pg_type t USING (oid) WHERE chain.typbasetype = 0
"""


class _Type(NamedTuple):
    name: str
    category: str
    levels: list[str]  # of an enum

    def selecting(self, column: str) -> str:
        is_kept = self.name in _AS_THEY_ARE or self.category == "A"  # an array, which no job can use
        return _EXPRESSIONS.get(self.name, "{}" if is_kept else "{}::text").format(column)

    def typed(self, cells: Any) -> Any:
        if self.levels:
            levels = pa.array(self.levels, pa.string())
            return pa.DictionaryArray.from_arrays(pc.index_in(cells, levels), levels, ordered=True)
        if self.name in _NUMBERS:
            is_whole = not pc.match_substring_regex(cells, r"^-?\d{1,38}$").false_count
            return cells.cast(pa.decimal128(38) if is_whole else pa.float64())  # a long id keeps its digits
        return cells.cast(pa.duration("ms")) if self.name == "interval" else cells


def _from_postgresql(cursor: Any, source: str, names: list[str]) -> Iterator[Any]:
    """Yield Arrow tables of the rows of `source`, whose columns have these quoted names."""
    types = _types(cursor, source, names)
    selected = ", ".join(f"{kind.selecting(name)} AS {name}" for name, kind in zip(names, types, strict=True))
    cursor.execute(f"SELECT {selected} FROM {source}")
    for batch in cursor.fetch_record_batch():
        yield pa.table(
            [kind.typed(cells) for kind, cells in zip(types, batch.columns, strict=True)], batch.schema.names
        )


def _types(cursor: Any, source: str, names: list[str]) -> list[_Type]:
    asked = ", ".join(f"pg_typeof(nothing.{name})::oid::int8" for name in names)
    cursor.execute(
        f"SELECT ARRAY[{asked}] FROM (SELECT) AS one LEFT JOIN (SELECT * FROM {source} LIMIT 0) AS nothing ON true"
    )
    [oids] = cursor.fetchone()
    types = {}
    for oid in set(oids):
        cursor.execute(_TYPE.format(oid=int(oid)))
        types[oid] = _Type(*cursor.fetchone())
    return [types[oid] for oid in oids]
