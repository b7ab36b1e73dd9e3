"""One site: its settings, which never come from the server, and the gate between a request and its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from silofit_client.design import Design, build_design
from silofit_client.memory import Memory
from silofit_client.policy import Policy
from silofit_client.rows import Rows, select_rows
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags
from silofit_common.console import Say, say
from silofit_common.crypto.keys import derive
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError
from silofit_common.names import site_name
from silofit_common.protocol.plan import Plan, Selection
from silofit_common.protocol.survey import Finish
from silofit_common.protocol.training import Fold


def _append_line(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


@dataclass
class Site:
    name: str
    source: Source
    policy: Policy = field(default_factory=Policy)
    na: tuple[str, ...] = ()
    kit: Kit | None = None
    audit: Path | None = None
    out: Path | None = None
    overwrite: bool = False
    predictions: Path | None = None
    backend: str | None = None
    device: str = "cpu"
    throwaway_kit: bool = False  # a resumed local run has new kits, so they cannot key its fingerprints
    say: Say = say
    complain: Say = say  # takes the details of a fault, which stay at the site

    # Set while a run lasts. All but `memory` is a cache: on a SuperNode each message meets a new process.
    memory: Memory = field(default_factory=Memory, init=False)
    greeted: bool = field(default=False, init=False)
    finished: Finish | None = field(default=None, init=False)
    _table: tuple[str | None, Table] | None = field(default=None, init=False)
    _rows: Rows | None = field(default=None, init=False)
    _selection: Selection | None = field(default=None, init=False)
    _design: tuple[bytes, Design] | None = field(default=None, init=False)
    _allowed_folds: int = field(default=1, init=False)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Site":
        """From a SuperNode's --node-config, whose keys are the options of `silofit client`."""

        def text(name: str) -> str | None:
            return str(settings[name]) if name in settings else None

        def path(name: str) -> Path | None:
            return Path(str(settings[name])) if name in settings else None

        def lines(name: str) -> tuple[str, ...]:
            return tuple(filter(None, (text(name) or "").split("|")))

        if (data := path("data")) is None:
            raise InputError("The SuperNode has no table. Start it with --node-config 'data=\"FILE\"'.")
        kit = Kit.load(folder, site=True) if (folder := path("kit")) else None
        options = ReadOptions(
            text("separator"),
            text("decimal"),
            text("encoding"),
            text("sheet"),
            lines("missing-marker"),
            int(row) if (row := text("header-row")) else None,
        )
        return cls(
            kit.name if kit else site_name(text("name") or str(Source(data).stem)),
            Source(data, options),
            Policy.load(path("policy")),
            lines("na"),
            kit,
            path("audit"),
            path("out"),
            predictions=path("predictions"),
            backend=text("backend"),
            device=text("device") or "cpu",
            throwaway_kit="throwaway-kit" in settings,
            complain=partial(_append_line, log) if (log := path("log")) else say,
        )

    def forget(self) -> None:
        """Read the file anew for the next run."""
        self.greeted = False
        self.finished = self._table = self._rows = self._design = None

    def table(self, id_column: str | None = None) -> Table:
        if self._table is None or self._table[0] != id_column:
            told = self._table is not None
            self._table = self._rows = self._design = None
            self._table = id_column, self.source.read([id_column] if id_column else [])
            for note in () if told else self._table[1].notes:
                self.say(note)
        return self._table[1]

    def unchecked_rows(self, selection: Selection) -> Rows:
        """For work whose result is no sum over these rows. The policy's column rules still hold."""
        self.policy.check_selection(selection)
        matched = self.memory.matched_rows() if selection.matched else None
        rows = select_rows(self.table(selection.id_column), selection, self.name, self.na, matched)
        if self.kit is None or self.throwaway_kit:
            return rows
        return replace(rows, digest_key=derive(self.kit.key_pem, "fingerprint"))

    def rows(self, selection: Selection, terms: int = 0) -> Rows:
        if self._rows is None or not (self._selection is selection or self._selection == selection):
            self._rows = self._design = None
            rows = self.unchecked_rows(selection)
            self.policy.check_rows(rows, rows.train)
            self._rows, self._allowed_folds = rows, 1
        self._selection = selection  # the next round brings this very object, which is quicker to recognise
        if len(self._rows.train) < self.policy.min_rows_per_term * terms:
            self.policy.check_rows(self._rows, self._rows.train, terms)
        return self._rows

    def rematch(self) -> None:
        self._rows = self._design = None

    def design(self, plan: Plan) -> Design:
        rows = self.rows(plan.selection, len(plan.terms))
        if self._design is None or self._design[0] != plan.wire:
            if plan.sites:
                self.policy.check_site_effects()
            self._design, self._allowed_folds = None, 1
            self._design = plan.wire, build_design(rows, plan, self.name, rows.train)
        return self._design[1]

    def in_fold(self, plan: Plan, fold: Fold | None) -> Flags | None:
        """Which rows of the design count, or None for all."""
        if fold is None:
            return None
        rows = self.rows(plan.selection)
        if self._allowed_folds != fold.folds:
            self.policy.check_folds(rows, fold.folds, len(plan.terms))
            self._allowed_folds = fold.folds
        return np.asarray((rows.fold_of(fold.folds) == fold.index) == fold.held_out)
