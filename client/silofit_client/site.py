"""What a site holds: its table, the rows and design of the present request, and its keys.

Answers work on this. The policy is not here but in the gate, which decides whether an answer is worked out at all.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from silofit_client.design.bounded import bounded_blocks
from silofit_client.design.imputing import Chains
from silofit_client.design.matrix import Block, Design
from silofit_client.design.rows import Rows, select_rows
from silofit_client.memory import Memory
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags
from silofit_common.console import Say, say
from silofit_common.crypto.kit import Kit
from silofit_common.design.plan import Cleaning, Plan, Selection
from silofit_common.protocol.survey import Finish
from silofit_common.protocol.training import Fold


@dataclass(kw_only=True)
class Site:
    name: str
    source: Source
    na: tuple[str, ...] = ()
    kit: Kit | None = None
    digest_key: bytes = b""  # keeps the server from testing guesses against a fingerprint of the data
    out: Path | None = None
    overwrite: bool = False
    predictions: Path | None = None
    backend: str | None = None
    device: str = "cpu"
    say: Say = say
    fewest_imputed: int = 0  # the gate sets it

    # Set while a run lasts. All but `memory` is a cache: on a SuperNode each message meets a new process.
    memory: Memory = field(default_factory=Memory, init=False)
    greeted: bool = field(default=False, init=False)
    finished: Finish | None = field(default=None, init=False)
    _table: tuple[str | None, Table] | None = field(default=None, init=False)
    _told: set[str] = field(default_factory=set, init=False)
    _rows: Rows | None = field(default=None, init=False)
    _selection: Selection | None = field(default=None, init=False)
    _design: Design | None = field(default=None, init=False)
    _bounded: tuple[bytes, list[Block]] | None = field(default=None, init=False)
    _chains: Chains | None = field(default=None, init=False)

    def forget(self) -> None:
        """Read the file anew for the next run."""
        self.greeted, self._told = False, set()
        self.finished = self._table = self._rows = self._design = self._chains = self._bounded = None

    def rematch(self) -> None:
        self._rows = self._design = None

    def table(self, id_column: str | None = None) -> Table:
        if self._table is None or self._table[0] != id_column:
            told = self._table is not None
            self._table = self._rows = self._design = None
            self._table = id_column, self.source.read([id_column] if id_column else [])
            for note in () if told else self._table[1].notes:
                self.say(note)
        return self._table[1]

    def cleaned(self, cleaning: Cleaning, id_column: str | None = None) -> Table:
        return self.source.clean(self.table(id_column), cleaning, self.na)

    def tell(self, remark: str, opening: str = "At") -> None:
        """Say it once in a run."""
        if remark not in self._told:
            self._told.add(remark)
            self.say(f"{opening} '{self.name}', {remark}")

    def rows(self, selection: Selection) -> Rows:
        if self._rows is None or not (self._selection is selection or self._selection == selection):
            self._rows = self._design = None
            matched = self.memory.matched_rows() if selection.matched else None
            rows = select_rows(
                self.cleaned(selection.cleaning, selection.id_column),
                selection,
                self.name,
                matched,
                self.fewest_imputed,
            )
            for remark in rows.remarks():
                self.tell(remark)
            self._rows = replace(rows, digest_key=self.digest_key)
        self._selection = selection  # the next round brings this very object, which is quicker to recognise
        return self._rows

    def design(self, plan: Plan) -> Design:
        rows = self.rows(plan.selection)
        if self._design is None or self._design.plan.wire != plan.wire:
            rows = (
                self.chains(plan.imputed.base.but(selection=plan.selection)).completed(plan.imputed)
                if plan.imputed
                else rows
            )
            self._design = Design(rows, rows.train, plan, self.name)
        return self._design

    def bounded(self, plan: Plan) -> list[Block]:
        if self._bounded is None or self._bounded[0] != plan.wire:
            self._bounded = plan.wire, bounded_blocks(self.cleaned(plan.selection.cleaning), plan)
        return self._bounded[1]

    def chains(self, plan: Plan) -> Chains:
        rows = self.rows(plan.selection)
        if self._chains is None or self._chains.design.rows is not rows or self._chains.design.plan.wire != plan.wire:
            self._chains = Chains(Design(rows, rows.train, plan, self.name))
        return self._chains

    def in_fold(self, plan: Plan, fold: Fold | None) -> Flags | None:
        """Which rows of the design count, or None for all."""
        if fold is None:
            return None
        return np.asarray((self.rows(plan.selection).fold_of(fold.folds) == fold.index) == fold.held_out)
