"""A site's privacy budget. Each cost is in the ledger before its answer is worked out, and is never given back.

A witness file beside the policy holds the ledger's identity and its total. So a ledger that was lost, emptied or
replaced by an older copy is noticed.
"""

import hashlib
import math
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from silofit_client.gate.approval import REFUSAL, ApprovedSpending
from silofit_client.gate.ledger import Ledger
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.files import write_atomically
from silofit_common.maths.accounting import cost_of, epsilon_of
from silofit_common.names import as_number
from silofit_common.statistics.request import refusal

SLACK = 1 + 1e-9  # for the rounding of a sum of shares


class Spending(NamedTuple):
    time: str
    account: str  # empty, but where the sites of `silofit fit` share one ledger
    run: str
    purpose: str
    cost: float
    study: str  # the approved one that it counts against, if any


@dataclass(frozen=True)
class Budget:
    ledger: Ledger
    policy: Policy
    account: str = ""

    def entries(self) -> list[Spending]:
        with self.ledger.transaction(writes=False) as database:
            return self._read(database)

    def _read(self, database: sqlite3.Connection) -> list[Spending]:
        entries = [Spending(*row) for row in database.execute("SELECT * FROM spending")]
        if database.execute("PRAGMA quick_check(spending)").fetchone() != ("ok",) or not all(
            isinstance(each.cost, float) and each.cost > 0 for each in entries
        ):
            raise sqlite3.DatabaseError("it is damaged")
        if (witness := self.policy.witness) and witness.exists():
            identity, _, total = witness.read_text(errors="replace").partition(" ")
            if identity != _identity(database) or not math.fsum(e.cost for e in entries) * SLACK >= (
                as_number(total) or 0
            ):
                raise InputError(
                    f"The ledger {self.policy.ledger} is missing, or is not the one that was last in use. "
                    "Without it the "
                    f"spent budget is unknown, so this site answers nothing. Restore it. Only to start a new budget on "
                    f"new people's rows, remove {witness}."
                )
        return entries

    def spent(self, entries: Iterable[Spending]) -> float:
        return math.fsum(each.cost for each in entries if not self.account or each.account in ("", self.account))

    def _check(self, entries: list[Spending], cost: float, allowed: ApprovedSpending | None) -> None:
        if allowed and self.spent(e for e in entries if e.study == allowed.study) + cost > allowed.cost * SLACK:
            raise refusal(REFUSAL, "this would spend more than the ε that the site approved")
        limit = self.policy.max_epsilon
        delta = self.policy.max_delta
        spent = self.spent(entries)
        if limit is not None and spent + cost > (cost_of(limit, delta) * SLACK if limit else 0.0):
            left = epsilon_of(max(cost_of(limit, delta) - spent, 0.0), delta) if limit else 0.0
            reason = (
                "the site's privacy budget does not cover this. What is left allows ε = "
                f"{math.floor(left * 1000) / 1000:g}"
            )
            raise refusal(f"max_epsilon = {limit:g}", reason)

    def foresee(self, cost: float, allowed: ApprovedSpending | None = None) -> None:
        """Refuse a cost that is not covered. Write the witness too, so that a failure comes before any pays."""
        with self.ledger.transaction(writes=bool(self.policy.witness)) as database:
            self._check(self._read(database), cost, allowed)
        self._write_witness()

    def charge(self, cost: float, run: str, purpose: str, allowed: ApprovedSpending | None = None) -> None:
        with self.ledger.transaction() as database:
            self._check(self._read(database), cost, allowed)
            now = datetime.now(UTC).isoformat(timespec="seconds")
            entry = Spending(now, self.account, run, purpose, cost, allowed.study if allowed else "")
            database.execute("INSERT INTO spending VALUES (?, ?, ?, ?, ?, ?)", entry)
        self._write_witness()  # only after the entry is safe, so that a crash between the two stops nobody

    def keep_answer(self, question: str, answer: bytes) -> None:
        """Keep a noisy answer. It shows nothing new if it is sent again, so a lost sum can be repeated for nothing."""
        with self.ledger.transaction() as database:
            database.execute("INSERT OR REPLACE INTO noisy_answers VALUES (?, ?, ?)", (self.account, question, answer))

    def last_answer(self, question: str) -> bytes | None:
        with self.ledger.transaction(writes=False) as database:
            query = "SELECT answer FROM noisy_answers WHERE account = ? AND question = ?"
            return next((bytes(answer) for (answer,) in database.execute(query, (self.account, question))), None)

    def _write_witness(self) -> None:
        if self.policy.witness:
            with self.ledger.transaction() as database:
                [total] = database.execute("SELECT total(cost) FROM spending").fetchone()
                write_atomically(self.policy.witness, f"{_identity(database)} {total!r}".encode())


def _identity(database: sqlite3.Connection) -> str:
    [secret] = database.execute("SELECT key FROM secret").fetchone()
    return hashlib.sha256(secret).hexdigest()[:32]
