"""The sets of rows that a site has answered for. Sums over two sets that differ by one row show that row.

It is an SQLite file, whose transactions keep two processes apart and survive a crash. A set is kept as sorted keyed
hashes under several views: of its rows' cells in all the table's columns, in the job's, in its numeric ones, and in the
target alone. A later export may have other columns or codes, and any one view is enough to know the rows again.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from silofit_client.gate.row_hashes import RowHasher
from silofit_client.tables.table import Table
from silofit_common.arrays import Ints, Words
from silofit_common.errors import InputError
from silofit_common.migrations.formats import LEDGER_FORMAT

LOCK_SECONDS = 120.0
FIRST_LOOK = 1000  # rows
_TABLES = (
    "CREATE TABLE secret (key BLOB NOT NULL)",
    "CREATE TABLE row_sets (time TEXT NOT NULL, size INTEGER NOT NULL, columns TEXT NOT NULL, hashes BLOB NOT NULL, "
    "summed TEXT NOT NULL, narrow INTEGER NOT NULL)",
    "CREATE TABLE readings (name TEXT NOT NULL, reading TEXT NOT NULL, rare INTEGER NOT NULL, "
    "UNIQUE (name, reading, rare))",
    "CREATE TABLE spending (time TEXT NOT NULL, account TEXT NOT NULL, run TEXT NOT NULL, purpose TEXT NOT NULL, "
    "cost REAL NOT NULL, study TEXT NOT NULL)",
    f"PRAGMA user_version = {LEDGER_FORMAT}",
)


class RowSet(NamedTuple):
    rows: Ints
    columns: Sequence[str]  # those that are summed over them
    narrow: bool = False  # it matters only beside sums of the same columns, as for one column of a description


class _Entry(NamedTuple):
    time: str
    size: int
    view: str
    hashes: bytes
    summed: str
    narrow: bool


class Ledger:
    def __init__(self, path: Path | None) -> None:
        """With no path, it lasts as long as this process."""
        self.path = path
        self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._hasher: tuple[bytes, Table, RowHasher] | None = None

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """Only one process at a time is inside. Without `writes`, a ledger that does not exist yet is not made."""
        try:
            with self._connect(writes) as database:
                database.execute("BEGIN IMMEDIATE")
                try:
                    self._prepare(database)
                    yield database
                except BaseException:
                    database.rollback()
                    raise
                database.commit()
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"Cannot use the ledger {self.path}: {error}. Mend that, or restore it from a backup."
            ) from None

    @contextmanager
    def _connect(self, writes: bool) -> Iterator[sqlite3.Connection]:
        if self.path is None or not (writes or self.path.exists()):
            yield self._memory
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)
        with closing(sqlite3.connect(self.path, LOCK_SECONDS, isolation_level=None)) as database:
            yield database

    def _prepare(self, database: sqlite3.Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > LEDGER_FORMAT:
            raise InputError(f"The ledger {self.path} is of format {version}, which is newer. Upgrade silofit.")
        if not version:
            for statement in _TABLES:
                database.execute(statement)
            database.execute("INSERT INTO secret VALUES (?)", (os.urandom(32),))

    def near(
        self,
        table: Table,
        views: Iterable[Iterable[str]],
        sets: Sequence[RowSet],
        min_count: int,
        record: bool,
    ) -> tuple[int, str] | None:
        """If one of the sets differs from an earlier one by 1 to `min_count` − 1 rows: by how many, and when that was.

        With `record` the sets are entered in the same step, if none is near.
        """
        views = list(views)
        if record:  # the slow part comes first, so that others need not wait for it
            with self.transaction() as database:
                hasher = self._hasher_for(database, table)
            for each in hasher.tags_of(views):
                hasher.hashes(each.split())
        with self.transaction(record) as database:
            hasher = self._hasher_for(database, table)
            found = None
            fresh = list[_Entry]()
            now = datetime.now(UTC).isoformat(timespec="seconds")
            query = "SELECT * FROM row_sets WHERE abs(size - ?) < ?"
            for rows, columns, narrow in sets if hasher.columns else ():
                known = set()
                summed = set(map(hasher.tag, columns))

                @cache
                def hashed(view: str, rows: Ints = rows) -> Words:
                    return np.sort(hasher.hashes(view.split())[rows])

                for old in [*map(_Entry._make, database.execute(query, (len(rows), min_count))), *fresh]:
                    theirs = set(old.summed.split())
                    related = summed & theirs or not (narrow or old.narrow)
                    if (
                        related
                        and abs(old.size - len(rows)) < min_count
                        and hasher.columns.keys() >= set(old.view.split())
                    ):
                        apart = (
                            _apart(np.frombuffer(old.hashes, "<u8"), hashed(old.view), min_count)
                            if old.view
                            else abs(old.size - len(rows))
                        )
                        known |= {old.view} if not apart and summed <= theirs and old.narrow <= narrow else set()
                        found = found or ((apart, old.time) if 0 < apart < min_count else None)
                for view in hasher.tags_of(views):
                    if view in known or not (record or len(sets) > 1):
                        continue
                    # Unrelated sets of rows can look alike in a few columns of few values.
                    if view.count(" ") + 1 == len(hasher.columns) or 2 * np.count_nonzero(np.diff(hashed(view))) >= len(
                        rows
                    ):
                        fresh.append(
                            _Entry(now, len(rows), view, hashed(view).tobytes(), " ".join(sorted(summed)), narrow)
                        )
            if record and not found:
                database.executemany("INSERT INTO row_sets VALUES (?, ?, ?, ?, ?, ?)", fresh)
            return found

    def near_in_size(self, size: int, min_count: int, record: bool) -> str | None:
        """For rows too many to hash in memory: when a set of nearly, but not quite, that size was entered."""
        with self.transaction(record) as database:
            earlier = database.execute(
                "SELECT time, size FROM row_sets WHERE abs(size - ?) < ?", (size, min_count)
            ).fetchall()
            found = next((time for time, theirs in earlier if theirs != size), None)
            if record and not earlier:
                now = datetime.now(UTC).isoformat(timespec="seconds")
                database.execute("INSERT INTO row_sets VALUES (?, ?, '', x'', '', 0)", (now, size))
            return found

    def rehearse(self) -> None:
        """From now on, work on a copy in memory."""
        if self.path is not None and self.path.exists():
            with self.transaction(), closing(sqlite3.connect(self.path)) as stored:
                stored.backup(self._memory)
        self.path = None

    def read_otherwise(self, table: Table, readings: Mapping[str, tuple[str, bool]], record: bool) -> str | None:
        """A column that an earlier job read in another way, where one of the two ways recodes only a few cells.

        `readings` has each column's way in words, and whether it does that.
        """
        with self.transaction(record) as database:
            tag = self._hasher_for(database, table).tag
            entries = {name: (tag(name), tag(f"reading {way}"), rare) for name, (way, rare) in readings.items()}
            query = "SELECT 1 FROM readings WHERE name = ? AND reading != ? AND (rare OR ?)"
            found = next((name for name, entry in entries.items() if database.execute(query, entry).fetchone()), None)
            if record and not found:
                database.executemany("INSERT OR IGNORE INTO readings VALUES (?, ?, ?)", entries.values())
            return found

    def _hasher_for(self, database: sqlite3.Connection, table: Table) -> RowHasher:
        [secret] = database.execute("SELECT key FROM secret").fetchone()
        if self._hasher is None or self._hasher[0] != secret or self._hasher[1] is not table:
            self._hasher = secret, table, RowHasher(secret, table)
        return self._hasher[2]


def _apart(first: Words, second: Words, enough: int) -> int:
    """The rows that only one of two sorted sets has. Equal rows count as often as they occur.

    The count may stop once it is `enough`.
    """
    if np.array_equal(first, second):
        return 0
    if len(first) > FIRST_LOOK:
        starts = [each[: np.searchsorted(each, first[FIRST_LOOK])] for each in (first, second)]
        if (count := _apart(starts[0], starts[1], enough)) >= enough:
            return count
    values, counts = np.unique(first, return_counts=True)
    theirs = np.searchsorted(second, values, "right") - np.searchsorted(second, values)
    return len(first) + len(second) - 2 * int(np.minimum(counts, theirs).sum())
