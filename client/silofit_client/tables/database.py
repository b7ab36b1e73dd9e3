"""A site's own query to SQLite or PostgreSQL, through ADBC. Neither comes from the server."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from silofit_common.errors import InputError

ORIGIN = "the query"


@dataclass(frozen=True)
class Database:
    uri: str = field(repr=False)
    query: str

    def __post_init__(self) -> None:
        if not self.uri.startswith(("sqlite:///", "postgresql://", "postgres://")):
            raise InputError("--database takes sqlite:///PATH or postgresql://USER@HOST/NAME.")

    def _connect(self) -> Any:
        """Read-only, so that a query can change nothing."""
        is_sqlite = self.uri.startswith("sqlite")
        try:
            driver = import_module(f"adbc_driver_{'sqlite' if is_sqlite else 'postgresql'}.dbapi")
        except ImportError:
            raise InputError('--database needs its drivers: pip install "silofit[database]".') from None
        if is_sqlite:
            return driver.connect(f"file:{quote(self.uri.removeprefix('sqlite:///'))}?mode=ro")
        connection = driver.connect(self.uri, autocommit=True)
        with connection.cursor() as cursor:
            cursor.execute("SET default_transaction_read_only = on")
        return connection

    def batches(self, cells: int) -> Iterator[Any]:
        """Arrow tables of about so many cells."""
        try:
            with self._connect() as connection, connection.cursor() as cursor:
                if self.uri.startswith("sqlite"):  # it has no types, so its driver judges them from the first batch
                    cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": "50000"})
                cursor.execute(self.query)
                for batch in cursor.fetch_record_batch():
                    size = max(cells // max(batch.num_columns, 1), 1)
                    yield from (pa.table(batch.slice(start, size)) for start in range(0, len(batch), size))
        except InputError:
            raise
        except Exception as error:  # each driver has its own kinds
            raise InputError(f"The database gave an error: {self._without_password(str(error))[:400]}") from None

    def _without_password(self, text: str) -> str:
        """A URI that is not well formed may be quoted in pieces, so then nothing of the driver's text is shown."""
        credentials = self.uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
        found = [credentials, *re.findall(r"password=([^&]*)", self.uri)]
        if any(re.search(r"[@/?#\[\]\s]|%(?![0-9A-Fa-f]{2})", each) for each in found):
            return "it cannot be reached. Percent-encode the password's special characters, or put it in PGPASSWORD."
        for secret in filter(None, (*found, *map(unquote, found))):
            text = text.replace(secret, "***")
        return text
