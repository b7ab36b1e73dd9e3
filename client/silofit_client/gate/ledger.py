"""What a site remembers: each use of its rows that it has answered for, its refusals, and its privacy spending.

It is an SQLite file, whose transactions keep two processes apart and survive a power cut. It holds questions and keyed
fingerprints, and no row.
"""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from silofit_client.gate.one_ledger import check_is_the_kits, check_may_begin, note_in_the_kit
from silofit_client.interruption import stop_unless_awaited
from silofit_client.rules.suppression import Agreement
from silofit_client.uses.use import StoredUse, Use
from silofit_common.errors import InputError
from silofit_common.migrations.formats import LEDGER_FORMAT
from silofit_common.migrations.ledgers import entries_of_format_1, entry_of_format_2
from silofit_common.packet import Packet

LOCK_SECONDS = 600.0
_TABLES = (
    "CREATE TABLE secret (key BLOB NOT NULL)",
    "CREATE TABLE spending (time TEXT NOT NULL, account TEXT NOT NULL, run TEXT NOT NULL, purpose TEXT NOT NULL, "
    "cost REAL NOT NULL, study TEXT NOT NULL)",
)
_ENTRIES = (
    "CREATE TABLE entries (site TEXT NOT NULL, use TEXT NOT NULL, digest TEXT NOT NULL, roster TEXT NOT NULL, "
    "draw TEXT NOT NULL, released INTEGER NOT NULL, entry BLOB NOT NULL, UNIQUE (site, use, digest, roster))"
)
_TABLES_OF_ANSWERS = (
    "CREATE TABLE refusals (site TEXT NOT NULL, question TEXT NOT NULL, findings TEXT NOT NULL)",
    "CREATE TABLE noisy_answers (account TEXT PRIMARY KEY, question TEXT NOT NULL, answer BLOB NOT NULL)",
)


class LedgerEntry(Packet):
    """A use that has passed the guards. It counts against later studies once an answer has been `released`."""

    use: StoredUse | None = None  # None if a ledger of format 1 recorded it, which kept no question
    digest: str = ""  # of its rows, as the server knows them
    contents: str = ""  # of the same, under the ledger's secret. It outlasts a new kit
    roster: tuple[str, ...] = ()  # the sites of the masked sums that it passed for. With none, it passed for any sum
    relying: tuple[str, ...] = ()  # the sites whose people are hidden among this site's
    agreement: Agreement = Agreement()
    analysis: str = ""
    time: str = ""
    released: bool = False
    is_new: bool = Field(default=False, exclude=True)  # it is being judged now

    @property
    def is_own(self) -> bool:
        """Whether the server may see its sums for this site alone."""
        return not self.roster or bool(self.use and self.use.is_seen_alone)

    @property
    def known_use(self) -> Use:
        """The use of an entry that has one."""
        assert self.use
        return self.use

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.use.key if self.use else "", self.digest, json.dumps(self.roster)

    @property
    def draw(self) -> str:
        """Of the secret weights in its sums. It is empty if they are exact."""
        return self.use.selection.draw if self.use else ""


def distinct_uses(entries: Iterable[LedgerEntry]) -> list[Use]:
    return list({entry.use.key: entry.use for entry in entries if entry.use}.values())


def _begin(database: sqlite3.Connection) -> None:
    """Wait for the lock, for as long as the answer is awaited."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            database.execute("PRAGMA synchronous = EXTRA")  # so the folder is synced too
            database.execute("BEGIN IMMEDIATE")
            database.execute(f"PRAGMA busy_timeout = {LOCK_SECONDS * 1000:.0f}")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        stop_unless_awaited()


class Ledger:
    def __init__(
        self,
        path: Path | None,
        site: str = "",
        is_local: bool = False,
        audit: Path | None = None,
        kit: Path | None = None,
    ) -> None:
        """Open the ledger at this path. With none, it lasts as long as this process.

        What was released under any name counts, since a site may be renamed. Only the sites of a local run, which share
        one ledger, are kept apart.
        """
        self.path = path
        self._audit = audit
        self._kit = kit
        self._is_a_copy = False
        self._site = site
        self._secret = b""
        self._is_local = is_local
        self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """Open it for one process at a time. Without `writes`, a ledger that does not exist yet is not made."""
        with self._naming_it_in_errors(), self._connect(writes) as database:
            _begin(database)
            try:
                self._prepare(database)
                self._keep_to_the_kit(database)
                yield database
            except BaseException:
                database.rollback()
                raise
            database.commit()
            self._keep_to_the_kit(database)

    def _keep_to_the_kit(self, database: sqlite3.Connection) -> None:
        """Refuse another ledger than the kit's. It becomes the kit's once it holds an entry or a cost."""
        if self._kit and self.path and database is not self._memory:
            secret, has_entries = database.execute(
                "SELECT key, EXISTS (SELECT 1 FROM entries) OR EXISTS (SELECT 1 FROM spending) FROM secret"
            ).fetchone()
            check_is_the_kits(self.path, secret, self._kit)
            if has_entries and not database.in_transaction:
                note_in_the_kit(self.path, secret, self._kit)

    @contextmanager
    def _naming_it_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"Cannot use the ledger {self.path}: {error}. Mend that, or restore it from a backup.",
                can_pass=isinstance(error, sqlite3.OperationalError | OSError),
            ) from None

    @contextmanager
    def _connect(self, writes: bool) -> Iterator[sqlite3.Connection]:
        if self.path is None or self._is_a_copy or not (writes or self.path.exists()):
            yield self._memory
            return
        if not (self.path.exists() and self.path.stat().st_size):
            check_may_begin(self.path, self._audit, self._kit)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600)
        with closing(sqlite3.connect(self.path, timeout=1.0, isolation_level=None)) as database:
            yield database

    def work_on_a_copy(self) -> None:
        """Read and write only a copy in memory from now on."""
        if self.path is not None and self.path.exists():
            with self._naming_it_in_errors(), closing(sqlite3.connect(self.path, timeout=LOCK_SECONDS)) as stored:
                stored.backup(self._memory)
        self._is_a_copy = True

    def _prepare(self, database: sqlite3.Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > LEDGER_FORMAT:
            raise InputError(f"The ledger {self.path} is of format {version}, which is newer. Upgrade silofit.")
        if version == LEDGER_FORMAT:
            return
        if version == 0:
            for statement in _TABLES:
                database.execute(statement)
            database.execute("INSERT INTO secret VALUES (?)", (os.urandom(32),))
        if version < 2:
            for statement in _TABLES_OF_ANSWERS:
                database.execute(statement)
        earlier = [("", entry) for entry in entries_of_format_1(database)] if version == 1 else []
        if version == 2:
            stored = database.execute("SELECT site, entry FROM entries ORDER BY released").fetchall()
            earlier = [(site, entry_of_format_2(zlib.decompress(entry))) for site, entry in stored]
            database.execute("DROP TABLE entries")
        database.execute(_ENTRIES)
        for site, entry in earlier:
            OpenLedger(database, site, self._is_local).enter(LedgerEntry.model_validate_json(entry))
        database.execute(f"PRAGMA user_version = {LEDGER_FORMAT}")

    @contextmanager
    def opened(self) -> Iterator["OpenLedger"]:
        with self.transaction() as database:
            opened = OpenLedger(database, self._site, self._is_local)
            self._secret = opened.secret
            yield opened

    @contextmanager
    def copied(self) -> Iterator["OpenLedger"]:
        """Open a copy in memory of what a screening reads. It locks nobody out. What is written to it is lost."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
            for statement in (*_TABLES, _ENTRIES, *_TABLES_OF_ANSWERS):
                copy.execute(statement)
            with self.opened() as ledger:
                for table in ("secret", "entries", "refusals"):
                    rows = ledger.database.execute(f"SELECT * FROM {table} ORDER BY rowid")
                    copy.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows.description))})", rows)
            yield OpenLedger(copy, self._site, self._is_local)

    def secret(self) -> bytes:
        if not self._secret:
            with self.opened():
                pass
        return self._secret


@dataclass(frozen=True)
class OpenLedger:
    """No other process can change it while it is open."""

    database: sqlite3.Connection
    site: str
    is_local: bool

    @property
    def secret(self) -> bytes:
        return bytes(self.database.execute("SELECT key FROM secret").fetchone()[0])

    def _select(self, columns: str, condition: str, *values: object) -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM entries WHERE (site IN ('', ?) OR (released AND ?)) AND {condition}"
        return self.database.execute(query, (self.site, not self.is_local, *values))

    def entries(self, use: Use, digest: str) -> list[LedgerEntry]:
        """Return those of one use of these very rows."""
        return _parsed(self._select("entry", "use = ? AND digest = ?", use.key, digest))

    def entries_of_draw(self, draw: str) -> list[LedgerEntry]:
        """Return those whose sums have these secret weights, or with no draw the exact ones."""
        return _parsed(self._select("entry", "draw = ?", draw))

    def identities(self) -> set[tuple[str, str, str]]:
        return set(self._select("use, digest, roster", "TRUE"))

    def state(self) -> object:
        """Return all that a screening reads here, to tell whether another process has changed it."""
        refusals = self.database.execute("SELECT * FROM refusals WHERE site = ?", (self.site,))
        return self.secret, set(self._select("entry", "TRUE")), set(refusals)

    def last_roster(self) -> tuple[str, ...]:
        """Return the sites of the latest masked answer, if there was one."""
        found = self._select("roster", "released AND roster != '[]' ORDER BY rowid DESC").fetchone()
        return tuple(json.loads(found[0])) if found else ()

    def draws(self) -> int:
        """Count the draws of secret weights that the site has answered with. Each tells a little more."""
        return int(self._select("count(DISTINCT draw)", "released AND draw != ''").fetchone()[0])

    def has_passed_other_rows(self, use: Use) -> bool:
        query = "SELECT 1 FROM entries WHERE site = ? AND use = ?"
        return self.database.execute(query, (self.site, use.key)).fetchone() is not None

    def enter(self, entry: LedgerEntry) -> None:
        stored = zlib.compress(entry.model_dump_json().encode(), 1)
        self.database.execute(
            "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)",
            (self.site, *entry.identity, entry.draw, entry.released, stored),
        )

    def drop_unreleased(self) -> None:
        """Forget what an earlier screening passed and nobody then asked for, so that it is judged again."""
        self.database.execute("DELETE FROM entries WHERE site = ? AND NOT released", (self.site,))

    def refusal_of(self, question: str) -> str | None:
        query = "SELECT findings FROM refusals WHERE site = ? AND question = ?"
        return next((findings for (findings,) in self.database.execute(query, (self.site, question))), None)

    def remember_refusal(self, question: str, verdict: str) -> None:
        self.database.execute("INSERT INTO refusals VALUES (?, ?, ?)", (self.site, question, verdict))


def _parsed(found: sqlite3.Cursor) -> list[LedgerEntry]:
    return [LedgerEntry.model_validate_json(zlib.decompress(stored)) for (stored,) in found]
