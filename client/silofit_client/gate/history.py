"""The rule on earlier answers: a set of rows must equal each earlier one, or differ from it by min_level_rows."""

from collections.abc import Iterator, Mapping, Sequence
from weakref import ref

import numpy as np

from silofit_client.gate.ledger import Ledger, RowSet
from silofit_client.gate.policy import Policy
from silofit_client.gate.risk import Risk
from silofit_client.gate.shaping import fewest_recoded
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_common.arrays import Ints
from silofit_common.design.selection import Selection
from silofit_common.fields import recodings
from silofit_common.names import key

SAME_ROWS = (
    "these rows are nearly, but not quite, those of an earlier answer, and the difference would single people out. Use "
    "one set of complete rows for all models (same_rows in a study, or --complete), with the same missing "
    "codes, filter and held-out share"
)


class History:
    def __init__(self, site: Site, policy: Policy) -> None:
        self.site = site
        self.policy = policy
        self.ledger = Ledger(policy.ledger)
        self._table: ref[Table] | None = None
        self._compared: set[tuple[Selection, str, int, bool]] = set()
        self._last: tuple[ref[Rows], int, bool] | None = None

    def compare(self, selection: Selection, folds: int = 1, record: bool = False) -> None:
        """Refuse rows that are too near an earlier answer's. With `record`, enter them in the ledger."""
        if self.policy.min_count < 2:
            return
        rows = self.site.rows(selection)
        if self._last and self._last[0]() is rows and self._last[1:] == (folds, record):
            return
        table = self.site.head(selection.id_column)
        if self._table is None or self._table() is not table:
            self._table = ref(table)
            self._compared = set()
        question = selection, rows.digest, folds, record
        if question not in self._compared:
            self.policy.refuse_if(self._of_large(rows, record) if rows.large else self._of(rows, folds, record))
            self._compared.add(question)
        self._last = ref(rows), folds, record

    def _of(self, rows: Rows, folds: int, record: bool) -> Iterator[Risk]:
        yield from self._other_readings(rows, record)
        if rows.selection.describes:
            yield from self.near_earlier(rows, _described_sets(rows, self.policy.min_count), record)
            return
        sets = [rows.train, *rows.folds(folds)]
        if len(rows.test):  # the error totals of the two parts add up to those of the whole
            sets += [rows.test, np.concatenate([rows.train, rows.test])]
        if rows.selection.missing == "mean":  # a column's mean is over the rows that have it
            gaps = (column.is_missing[rows.train] for column in rows.columns.values())
            sets += [rows.train[~each] for each in gaps if each.any()]
        yield from self.near_earlier(rows, [summed_over(rows, each) for each in sets], record)

    def _of_large(self, rows: Rows, record: bool) -> Iterator[Risk]:
        for name, count in rows.gaps.items():
            if count < self.policy.min_count:  # its mean is over the rows that have it
                yield Risk("ledger", SAME_ROWS, f"'{name}' is filled in {count} row(s).")
        if found := self.ledger.near_in_size(rows.counts[0], self.policy.min_count, record):
            yield Risk("ledger", SAME_ROWS, f"Their number is nearly that of the rows answered for at {found}.")

    def _other_readings(self, rows: Rows, record: bool) -> Iterator[Risk]:
        selection = rows.selection
        changes = recodings(selection.cleaning.recode)
        readings = {}
        for name, column in rows.sources.items():
            way = repr((name in selection.categorical, column.cased, sorted(changes.get(key(name), {}).items())))
            readings[name] = way, fewest_recoded(self.site, rows, name, self.policy.min_count) > 0
        if found := self.ledger.read_otherwise(self.site.table(selection.id_column), readings, record):
            reason = (
                f"an earlier job read a rare value of column '{found}' in another way. Use one coding for all models"
            )
            yield Risk("ledger", reason, "The two sums would differ by the few rows that hold it.")

    def unseen_level_risks(self, rows: Rows, levels: Mapping[str, Sequence[str]]) -> Iterator[Risk]:
        """Held-out rows with a level that the fit never saw are not scored, so the others are a set of their own."""
        if not levels:
            return
        unseen = sum(len(part.test) - len(part.with_known_levels(levels, part.test)) for part in rows.parts())
        if unseen and not rows.large:
            yield from self.near_earlier(
                rows, [summed_over(rows, rows.with_known_levels(levels, rows.test))], record=True
            )
        elif 0 < unseen < self.policy.min_count:
            yield Risk("ledger", SAME_ROWS, f"{unseen} held-out row(s) have a level that the fit never saw.")

    def near_earlier(self, rows: Rows, sets: Sequence[RowSet], record: bool) -> Iterator[Risk]:
        min_count = self.policy.min_count
        selection = rows.selection
        numeric = [name for name in rows.sources if name not in selection.categorical]
        views = rows.sources, numeric, selection.sources_of(selection.target)
        if found := self.ledger.near(self.site.table(selection.id_column), views, sets, min_count, record):
            local = (
                f"They differ by {found[0]} row(s) from those answered for at {found[1]}. Ask for the earlier rows, or "
                f"for rows that differ by at least {min_count}. Start a new ledger only if no earlier result has "
                "reached anybody."
            )
            yield Risk("ledger", SAME_ROWS, local)


def summed_over(rows: Rows, chosen: Ints) -> RowSet:
    return RowSet(chosen, rows.selection.sources_of(*rows.columns))


def _described_sets(rows: Rows, min_count: int) -> list[RowSet]:
    """The rows of each group that have each column. A group that is small, or nearly everybody, is suppressed."""
    groups = [rows.train]
    by = rows.selection.by
    if by:
        codes = rows.columns[by].categories.codes[rows.train]
        groups += [
            each
            for code in np.unique(codes)
            if min_count <= len(each := rows.train[codes == code]) <= len(codes) - min_count
        ]
    gaps = {name: column.is_missing for name, column in rows.columns.items() if name != by}
    whole = [name for name, each in gaps.items() if not each[rows.train].any()]
    sets = [RowSet(each, whole, True) for each in groups if whole]
    sets += [RowSet(each[~gaps[name][each]], [name], True) for each in groups for name in gaps if name not in whole]

    return [each for each in sets if len(each.rows) >= min_count]
