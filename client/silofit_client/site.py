"""What a site holds: its table, the rows and design of the present request, and its keys.

Answers work on this. The policy is not here but in the gate, which decides whether an answer is worked out at all.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from silofit_client.free_memory import free_memory
from silofit_client.interruption import stop_unless_awaited
from silofit_client.memory import Memory
from silofit_client.rows.blurring import blurred
from silofit_client.rows.bounded import bounded_blocks
from silofit_client.rows.imputing import Chains
from silofit_client.rows.large import JOINED, head_of, needs_whole_table, select_large
from silofit_client.rows.large_imputing import LargeChains
from silofit_client.rows.matrix import Design
from silofit_client.rows.selected import Rows, select_rows, too_large_for
from silofit_client.rows.spool import PART_CELLS
from silofit_client.rules.inputs import Identity
from silofit_client.rules.suppression import Suppression
from silofit_client.tables.column import Column
from silofit_client.tables.reading import Source
from silofit_client.tables.table import GUESSED_ENCODING, Table
from silofit_common.arrays import Flags, Floats
from silofit_common.console import Say, say
from silofit_common.crypto.keys import derive
from silofit_common.crypto.kit import Kit
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan, Recipe
from silofit_common.design.selection import Cleaning, Selection
from silofit_common.errors import InputError
from silofit_common.limits import MAX_LANES
from silofit_common.statistics.imputation import Models
from silofit_common.statistics.request import FaultError, FaultKind
from silofit_common.statistics.screening import Exported
from silofit_common.statistics.survey import Finish
from silofit_common.statistics.training import Fold

PROCESS_BYTES = 220 * 10**6  # before any table
BYTES_PER_CELL = 24


@dataclass
class _AtHand:
    """What an analysis last asked about."""

    selection: Selection | None = None
    rows: Rows | None = None
    design: Design | None = None
    bounded: tuple[bytes, list[Block]] | None = None
    chains: tuple[bytes, Chains] | None = None


def _without_mods(request: Any, train: Callable[[Any], Any]) -> Any:
    return train(request)


@dataclass(kw_only=True)
class Site:
    name: str
    source: Source
    na: tuple[str, ...] = ()
    kit: Kit | None = None
    digest_key: bytes = b""  # keeps the server from testing guesses against a fingerprint of the data
    out: Path | None = None
    reports: Path | None = None  # takes a folder for each submitted study
    stays: bool = False  # when a submitted study has ended
    overwrite: bool = False
    predictions: Path | None = None
    backend: str | None = None
    rule: Callable[[Any], Any] | None = None  # its own way of training, from --local
    device: str = "cpu"
    say: Say = say
    announce: Say = say  # takes what the server's console shows too
    memory_limit: int | None = None  # in bytes. By default, half of what is free
    on_end: Callable[[str], None] | None = None  # takes the id of a submitted study that has ended
    identity: Identity = field(default_factory=Identity)  # the gate sets it
    secret: Callable[[], bytes] | None = None  # the gate sets it, if the site has a ledger on disk
    suppression: Suppression = field(default_factory=Suppression)  # the gate sets it, for each request

    # Set while a run lasts. On a SuperNode each message meets a new process, and only `memory` lasts.
    memory: Memory = field(default_factory=Memory, init=False)
    around_training: Callable[..., Any] = field(default_factory=lambda: _without_mods, init=False)
    finished: Finish | None = field(default=None, init=False)
    proposed: set[str] = field(default_factory=set, init=False)  # the submitted studies whose end it would leave at
    findings: dict[str, str | None] = field(default_factory=dict, init=False)  # the gate's, about this table
    rule_states: dict[int, tuple[dict[str, Any], Floats]] = field(default_factory=dict, init=False)  # by round
    _table: tuple[str | None, Table] | None = field(default=None, init=False)
    _told: set[str] = field(default_factory=set, init=False)
    _lanes: dict[int, _AtHand] = field(default_factory=dict, init=False)
    _head: Table | None = field(default=None, init=False)
    _stamp: object = field(default=None, init=False)  # of the file, when it was read
    _export: tuple[object, Exported] | None = field(default=None, init=False)  # with the stamp of its file
    _checksum: int | None = field(default=None, init=False)  # of the table, when it was first read through

    @property
    def _at_hand(self) -> _AtHand:
        lane = self.memory.lane
        return self._lanes.get(lane) or self._lanes.setdefault(lane, _AtHand())

    def leave_lane(self) -> None:
        if self.memory.lane:
            self._lanes.pop(self.memory.lane, None)

    @property
    def has_room_for_lanes(self) -> bool:
        return not self.source.has_more_cells_than(self.room // MAX_LANES)

    def forget(self) -> None:
        """Read the file anew for the next run."""
        self._stamp = self._checksum = None
        self._told = set()
        self.findings = {}
        self.finished = self._table = self._head = None
        self._lanes = {}
        vars(self).pop("is_large", None)

    def refresh(self) -> None:
        """Read the table anew if it has changed, so that a study sees it as it is when the study starts."""
        self.rule_states = {}
        self._lanes = {lane: each for lane, each in self._lanes.items() if not lane}
        if self._stamp is None or self._stamp != self.source.stamp:
            self.forget()

    def let_go_if_large(self) -> None:
        """Drop a table that is too large to be held twice, or that would be read anew anyway."""
        with suppress(InputError, OSError):
            if self.source.stamp is not None and self.has_room_for_lanes:
                return
        told = self._told
        self.forget()
        self._told = told

    def rematch(self) -> None:
        self._lanes = {}

    @cached_property
    def room(self) -> int:
        """The cells of a table that fit in memory, with its design and what is worked out from them."""
        memory = self.memory_limit or free_memory() // 2
        return max(memory - PROCESS_BYTES, 0) // BYTES_PER_CELL

    @cached_property
    def is_large(self) -> bool:
        return self.source.has_more_cells_than(self.room)

    def head(self, id_column: str | None = None) -> Table:
        """Return the table, or its first rows if it is large. It tells the columns and their kinds."""
        if id_column or not self.is_large:
            return self.table(id_column)
        if self._head is None:
            self._stamp = self.source.stamp
            self._head = head_of(self.parts())
            if self._head is None:
                return self.table()
            pa.default_memory_pool().release_unused()
            self.say(f"The table of '{self.name}' is larger than memory allows, so it is read in parts.")
        return self._head

    def parts(self) -> Iterator[Table]:
        """Yield a large table part by part. It is read many times, and must be the same each time."""
        checksum = 0
        for table, _ in self.source.batches(PART_CELLS):
            stop_unless_awaited()
            checksum = (checksum + table.checksum()) % 2**64
            yield table
        if self._checksum not in (None, checksum):
            kind: FaultKind = "changed" if self.stays else "input"  # a standing server then starts the study over
            raise FaultError(kind, "its data has changed since the study began. Serve a copy that stays as it is")
        self._checksum = checksum

    @property
    def checksum(self) -> int:
        """Of the whole table, as it was read."""
        if self._checksum is None:
            self._checksum = sum(part.checksum() for part in (self.parts() if self.is_large else [self.head()])) % 2**64
        return self._checksum

    def export(self) -> Exported:
        """Say which export this is. The mark is keyed, so the server cannot test a guess of the table against it."""
        if self._export is None or self._export[0] is None or self._export[0] != (self._stamp or self.source.stamp):
            mark = derive(self.digest_key, "export", self.checksum.to_bytes(8)).hex()[:12]
            path = self.source.path
            is_as_read = path and self._stamp and self._stamp == self.source.stamp
            saved = (
                f"{datetime.fromtimestamp(path.stat().st_mtime, UTC):%Y-%m-%d %H:%M} UTC" if path and is_as_read else ""
            )
            self._export = self._stamp, Exported(export=mark, saved=saved)
        return self._export[1]

    def keyed(self, *labels: str | int) -> str:
        """Return a secret that outlasts a restart. A site without a ledger has only its table to make it from."""
        return derive(self.secret() if self.secret else self.checksum.to_bytes(8), *labels).hex()

    def batches(self, cleaning: Cleaning) -> Iterator[Table]:
        return (self.source.clean(table, cleaning, self.na) for table in self.parts())

    def _select(self, selection: Selection) -> Rows:
        if self.is_large:
            if not (work := needs_whole_table(selection, self.head())):
                return select_large(self.batches(selection.cleaning), selection, self.name, self.identity)
            if self.memory_limit:
                raise too_large_for(work)
        return self.select_in_memory(selection)

    def select_in_memory(self, selection: Selection) -> Rows:
        matched = self.memory.matched_rows() if selection.is_matched else None
        table = self.cleaned(selection.cleaning, selection.id_column)
        return select_rows(table, selection, self.name, matched, identity=self.identity)

    def select_in_part(self, table: Table, selection: Selection) -> Rows:
        """Select from one part of a large table, as it was read. None of the rows is held out."""
        cleaned = self.source.clean(table, selection.cleaning, self.na)
        return select_rows(cleaned, selection.but(test_fraction=0.0), self.name, whole=False, identity=self.identity)

    def table(self, id_column: str | None = None) -> Table:
        if id_column and self.memory_limit and self.is_large:
            raise too_large_for(JOINED)
        if self._table is None or self._table[0] != id_column:
            told = self._table is not None
            self._table = None
            self._lanes = {}
            self._stamp = self.source.stamp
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
        kept = self._at_hand
        if kept.rows is None or not (kept.selection is selection or kept.selection == selection):
            kept.rows = kept.design = kept.chains = None
            rows = self._select(selection)
            for remark in rows.remarks():
                self.tell(remark)
            if selection.draw:
                rows = blurred(rows, self.keyed("blur", selection.draw))
            kept = self._at_hand  # reading the table may have replaced it
            kept.rows = replace(rows, digest_key=self.digest_key)
        kept.selection = selection  # the next round brings this very object, which is quicker to recognise
        return kept.rows

    def design(self, plan: Plan) -> Design:
        rows = self.rows(plan.selection)
        kept = self._at_hand
        if kept.design is None or kept.design.plan.wire != plan.wire:
            if imputed := plan.imputed:
                chains = self.chains(imputed.analysis, imputed.recipe)
                rows = chains.completed_rows(imputed.draws, imputed.chain)
                if self.suppression.is_in_force:
                    rows = blurred(rows, chains.seed_of(imputed.draws, imputed.chain, "fit"))
            room = self.room // MAX_LANES if self.memory.lane else self.room if self.memory_limit else None
            kept.design = Design(rows, rows.train, plan, self.name, room=room)
        return kept.design

    def noisy_tables(self, cleaning: Cleaning) -> Iterator[Table]:
        tables = self.parts() if self.is_large else [self.table()]
        return (self.source.clean(table, cleaning, self.na, noisy=True) for table in tables)

    def check_nothing_is_guessed(self, columns: Iterable[str]) -> None:
        """Noise hides what one row adds to a sum. It cannot hide that one row changed how the others were read."""
        table = self.head()
        used = [table[name] for name in columns if name in table]
        if any(note.endswith(GUESSED_ENCODING) for note in table.notes):
            option = "its encoding, as in --encoding windows-1252"
        elif not self.source.options.decimal and any(column.mark == "," and column.kind != "text" for column in used):
            option = "its decimal mark, as in --decimal ,"
        elif any(column.kind == "date" and _dates_need_options(column) for column in used):
            option = "--date-order for dates such as 01/02/2020, and --first-year for years of two digits"
        else:
            return
        local = f"With noise, nothing about {table.origin} may be guessed. Give {option}"
        raise FaultError("input", "with noise, its client must be told how to read its table", local)

    def bounded(self, plan: Plan) -> Iterable[Block]:
        if self._at_hand.bounded is None or self._at_hand.bounded[0] != plan.wire:
            tables = self.noisy_tables(plan.selection.cleaning)
            blocks = (block for table in tables for block in bounded_blocks(table, plan))
            if self.is_large:
                return blocks
            self._at_hand.bounded = plan.wire, list(blocks)
        return self._at_hand.bounded[1]

    def chains(self, analysis: Plan, recipe: Recipe) -> Chains:
        rows = self.rows(analysis.selection)
        kept = self._at_hand
        mark = analysis.wire + recipe.model_dump_json().encode()
        if kept.chains is None or kept.chains[0] != mark:
            kind = LargeChains if rows.large else Chains
            kept.chains = mark, kind(rows, Models(analysis, recipe), self.name, rows.secret_label)
        return kept.chains[1]

    def in_fold(self, plan: Plan, fold: Fold | None) -> Flags | None:
        """Return which rows of the design count, or None for all."""
        if fold is None:
            return None
        return np.asarray((self.rows(plan.selection).fold_of(fold.folds) == fold.index) == fold.held_out)


def _dates_need_options(column: Column) -> bool:
    given = replace(column.calendar, order=None) if column.calendar.is_from_cells else column.calendar
    return column.words is not None and any(map(given.doubt, column.words.drop_null()[:100].to_pylist()))
