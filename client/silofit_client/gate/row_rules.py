"""The rules on the rows behind a sum: enough of them, and nobody who stands out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from weakref import ref

import numpy as np

from silofit_client.gate.guards import Inspection, level_risks, own_terms
from silofit_client.gate.policy import Policy
from silofit_client.gate.risk import Risk
from silofit_client.gate.shaping import (
    cluster_risks,
    condition_risks,
    filter_risks,
    recoding_risks,
    undefined_risks,
    weight_risks,
)
from silofit_client.rows.cells import RowCells
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Term
from silofit_common.statistics.request import refusal

IN_A_FOLD = " in a cross-validation fold"


@dataclass
class _Allowed:
    """What has passed for one selection of one table, so that the next round need not look again."""

    table: ref[Table]
    digest: str
    terms: int
    built: set[tuple[Term, ...]] = field(default_factory=set)  # designs with curves whose leverage is known
    folds: set[int] = field(default_factory=set)


class RowRules:
    def __init__(self, site: Site, policy: Policy) -> None:
        self.site = site
        self.policy = policy
        self._allowed: dict[Selection, _Allowed] = {}
        self._last: tuple[ref[Rows], _Allowed] | None = None

    def allowed_rows(self, selection: Selection, terms: int = 0, folds: int = 1) -> Rows:
        """The selected rows, if sums over them, or over each of their folds, single nobody out."""
        self.policy.check_columns(selection.sources)
        rows = self.site.rows(selection)
        allowed = self._judged(rows)
        if terms > allowed.terms:
            allowed.terms = terms
            allowed.folds = set()
        if folds not in allowed.folds:
            count = rows.counts[0] // folds if rows.large else len(rows.train)
            self._check_rows_per_term(count, allowed.terms, _scope(rows))
            for chosen in rows.folds(folds):
                self.check_sizes(rows, chosen, allowed.terms, IN_A_FOLD)
                self.policy.refuse_if(self.inspect(rows, chosen, IN_A_FOLD).risks())
            allowed.folds.add(folds)
        return rows

    def inspect(self, rows: Rows, chosen: Ints, scope: str = "") -> Inspection:
        return Inspection(rows, chosen, self.policy.min_level_rows, scope or _scope(rows))

    def check_built(self, rows: Rows, terms: tuple[Term, ...]) -> None:
        """The knots of a curve come from pooled sums, so its leverage can be judged only once it is built."""
        allowed = self._judged(rows)
        if self.policy.guards and terms not in allowed.built:
            self.policy.refuse_if(replace(self.inspect(rows, rows.train), terms=terms).high_leverage())
            allowed.built.add(terms)

    def _judged(self, rows: Rows) -> _Allowed:
        if self._last is not None and self._last[0]() is rows:
            return self._last[1]
        table = self.site.head(rows.selection.id_column)
        self._allowed = {selection: each for selection, each in self._allowed.items() if each.table() is table}
        allowed = self._allowed.get(rows.selection)
        if allowed is None or allowed.digest != rows.digest:
            terms = 0 if rows.selection.describes else len(own_terms(rows))
            self.check_sizes(rows, rows.train, 0 if rows.large else terms)
            self.policy.refuse_if(self._risks(rows))
            allowed = self._allowed[rows.selection] = _Allowed(ref(table), rows.digest, terms)
        self._last = ref(rows), allowed
        return allowed

    def _risks(self, rows: Rows) -> Iterator[Risk]:
        """Every guard on a selection's rows. A new guard is a generator of risks, and a line here."""
        policy = self.policy
        min_count = policy.min_level_rows
        yield from recoding_risks(self.site, rows, min_count)
        yield from level_risks(rows, policy)
        yield from filter_risks(rows, min_count)
        yield from undefined_risks(rows, min_count, chosen=True)
        yield from condition_risks(rows, min_count)
        if rows.selection.cluster:
            yield from cluster_risks(rows, min_count, policy.min_rows)
        if rows.row_weights is not None:
            yield from weight_risks(rows.row_weights[rows.train], policy.min_rows, "the weights", "Trim the largest")
        if policy.ledger is None:  # a ledger would know whether a model without those rows was ever fitted
            yield from undefined_risks(rows, min_count, chosen=False)
        if not rows.selection.describes:
            yield from self.inspect(rows, rows.train).risks()

    def check_sizes(self, rows: Rows, chosen: Ints, terms: int = 0, scope: str = "") -> None:
        """The policy's smallest sizes. They hold with the guards off too."""
        policy = self.policy
        scope = scope or _scope(rows)
        if len(chosen) < policy.min_rows:
            causes = ", ".join(f"{name} ({count:,})" for name, count in rows.missing.items())
            local = f"{len(chosen):,} usable rows{scope}." + (f" Missing cells: {causes}." if causes else "")
            raise refusal(f"min_rows = {policy.min_rows}", f"too few usable rows{scope}", local)
        self._check_rows_per_term(len(chosen), terms, scope)
        min_count = policy.min_level_rows
        if min_count < 2 or rows.selection.describes:
            return
        for name in rows.columns:
            self._check_groups(
                _groups(rows, name, chosen, min_count), f"column '{name}' has a rare level", f"'{name}' is", scope
            )
        if outcome := rows.selection.outcome:
            counts = outcome.counts(RowCells(rows.columns, chosen))
            self._check_groups(counts, f"column '{outcome.name}' has a rare level", f"'{outcome.name}' is", scope)
        # Sums with and without them differ by just the rows in which they are not their usual value.
        for what, values in (("the weights are", rows.row_weights), ("the offset is", rows.offsets)):
            if values is not None:
                reason = f"{what} the same in all but a few rows"
                self._check_groups(_unusual(values, chosen, min_count), reason, what.capitalize(), scope)

    def _check_groups(self, counts: dict[str, int], reason: str, subject: str, scope: str) -> None:
        min_count = self.policy.min_level_rows
        for group, count in counts.items():
            if 0 < count < min_count:
                raise refusal(
                    f"min_level_rows = {min_count}", reason + scope, f"{subject} {group} in {count} row(s){scope}."
                )

    def _check_rows_per_term(self, rows: int, terms: int, scope: str) -> None:
        wanted = self.policy.min_rows_per_term
        if rows < wanted * terms:
            reason = f"too few rows{scope} for the job's terms"
            raise refusal(f"min_rows_per_term = {wanted:g}", reason, f"{rows:,} rows for {terms:,} terms.")


def _scope(rows: Rows) -> str:
    if rows.selection.held_out:
        return " among the held-out rows"
    return " in the overlap" if rows.selection.matched else ""


def _groups(rows: Rows, name: str, chosen: Ints, min_count: int) -> dict[str, int]:
    """The sets of rows that this column singles out. A number that is nearly constant does so as a category would."""
    column = rows.columns[name]
    gaps = int(column.is_missing[chosen].sum()) if column.is_missing.any() else 0
    groups = {"filled in": len(chosen) - gaps} if gaps else {}
    if name in rows.selection.categorical:
        return groups | {f"'{level}'": count for level, count in rows.level_counts(name, chosen).items()}
    return groups | _unusual(column.numbers, chosen, min_count)


def _unusual(numbers: Floats, chosen: Ints, min_count: int) -> dict[str, int]:
    """The rows that differ from the usual value, unless they are surely many."""
    if len(np.unique(numbers[chosen[:255]])) > min_count + 1:
        return {}
    values = numbers[chosen][~np.isnan(numbers[chosen])]
    usual = np.sort(values[:255])[len(values[:255]) // 2] if len(values) else 0.0
    return {f"other than {usual:g}": int(np.count_nonzero(values != usual))}
