"""The policy, applied to the rows and columns behind a sum. A refusal names the rule and carries no data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from weakref import ref

import numpy as np

from silofit_client.design.rows import Rows
from silofit_client.release.guards import Look, level_risks, own_terms
from silofit_client.release.ledger import Ledger, RowSet
from silofit_client.release.policy import Policy
from silofit_client.release.risk import Risk
from silofit_client.release.shaping import cluster_risks, condition_risks, filter_risks, undefined_risks, weight_risks
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.design.plan import Selection
from silofit_common.design.terms import Term
from silofit_common.job import recodings
from silofit_common.names import key
from silofit_common.protocol.request import refusal

SAME_ROWS = (
    "these rows are nearly, but not quite, those of an earlier answer, and the difference would single people out. Use "
    "one set of complete rows for all models (same_rows in a study, or --complete), with the same missing "
    "codes, filter and held-out share"
)


@dataclass
class _Verdict:
    """What has been allowed for one selection of one table."""

    table: ref[Table]
    digest: str
    strict: bool
    terms: int = 0
    built: set[tuple[Term, ...]] = field(default_factory=set)  # designs with curves whose leverage is known
    folds: set[int] = field(default_factory=set)
    compared: set[int] = field(default_factory=set)  # with the ledger, by number of folds
    recorded: set[int] = field(default_factory=set)


class RowRules:
    def __init__(self, site: Site, policy: Policy) -> None:
        self.site, self.policy, self.ledger = site, policy, Ledger(policy.ledger)
        site.fewest_rows = policy.min_level_rows * self.guards
        self.warnings: list[Risk] = []  # since the gate last took them
        self._verdicts: dict[Selection, _Verdict] = {}
        self._last: tuple[ref[Rows], _Verdict] | None = None

    @property
    def guards(self) -> bool:
        return self.policy.disclosure != "ignore"

    @property
    def refuses(self) -> bool:
        return self.policy.disclosure == "refuse"

    def meet(self, risks: Iterable[Risk], always: bool = False) -> None:
        """Refuse or warn, as the policy says. With `always`, "warn" refuses too."""
        for risk in risks if self.guards else ():
            if self.refuses or always:
                raise refusal(risk.rule, risk.reason, risk.local)
            self.warnings.append(risk)

    def rows(self, selection: Selection, terms: int = 0, folds: int = 1, strict: bool = False) -> Rows:
        """The selected rows, if sums over them, or over each of their folds, single nobody out."""
        self.check_selection(selection)
        rows = self.site.rows(selection)
        verdict = self._verdict_on(rows, strict)
        if terms > verdict.terms:
            verdict.terms, verdict.folds = terms, set()
        if folds not in verdict.folds:
            self._check_terms(rows.counts[0] // folds if rows.large else len(rows.train), verdict.terms, _scope(rows))
            for chosen in _folds(rows, folds):
                self.check_rows(rows, chosen, verdict.terms, " in a cross-validation fold")
                self.meet(self.look(rows, chosen, " in a cross-validation fold").risks(), verdict.strict)
            verdict.folds.add(folds)
        return rows

    def look(self, rows: Rows, chosen: Ints, scope: str = "") -> Look:
        return Look(rows, chosen, self.policy.min_level_rows, scope or _scope(rows))

    def check_built(self, rows: Rows, terms: tuple[Term, ...]) -> None:
        """The knots of a curve come from pooled sums, so its leverage can be judged only once it is built."""
        if self.guards and terms not in (verdict := self._verdict_on(rows)).built:
            self.meet(replace(self.look(rows, rows.train), terms=terms).high_leverage(), always=True)
            verdict.built.add(terms)

    def _shaping_risks(self, rows: Rows) -> Iterator[Risk]:
        yield from filter_risks(rows, self.policy.min_level_rows)
        yield from undefined_risks(rows, self.policy.min_level_rows, chosen=True)
        yield from condition_risks(rows, self.policy.min_level_rows)
        if rows.selection.cluster:
            yield from cluster_risks(rows, self.policy.min_level_rows, self.policy.min_rows)
        if rows.weights is not None:
            yield from weight_risks(rows.weights[rows.train], self.policy.min_rows, "the weights", "Trim the largest")

    def _verdict_on(self, rows: Rows, strict: bool = False) -> _Verdict:
        if self._last is None or self._last[0]() is not rows or strict > self._last[1].strict:
            strict = strict or rows.selection.strict
            table, verdict = self.site.head(rows.selection.id_column), self._verdicts.get(rows.selection)
            if (
                verdict is None
                or verdict.table() is not table
                or verdict.digest != rows.digest
                or strict > verdict.strict
            ):
                terms = 0 if rows.selection.describes else len(own_terms(rows))
                self.check_rows(rows, rows.train, 0 if rows.large else terms)
                self.meet(self._rare_changes(rows), always=True)
                self.meet(level_risks(rows, self.policy), strict)
                self.meet(self._shaping_risks(rows), always=True)
                if self.policy.ledger is None:  # a ledger would know whether such a model was ever fitted
                    self.meet(undefined_risks(rows, self.policy.min_level_rows, chosen=False))
                self.meet(() if rows.selection.describes else self.look(rows, rows.train).risks(), strict)
                self._verdicts = {each: v for each, v in self._verdicts.items() if v.table() is table}
                verdict = self._verdicts[rows.selection] = _Verdict(ref(table), rows.digest, strict, terms)
            self._last = ref(rows), verdict
        return self._last[1]

    def _fewest_recoded(self, rows: Rows, name: str) -> int:
        """The fewest cells that one of the job's changes to this column touches, or 0 if that is not too few."""
        cleaning = rows.selection.cleaning
        if rows.large or not (changes := recodings(cleaning.recode).get(key(name))):
            return 0
        column = self.site.cleaned(cleaning.but(recode=()), rows.selection.id_column)[name]
        counts = (int(column.holding(old)[rows.train].sum()) for old in changes)
        return min((count for count in counts if 0 < count < self.policy.min_level_rows), default=0)

    def _rare_changes(self, rows: Rows) -> Iterator[Risk]:
        """Sums with and without a change to a few cells differ by just those rows.

        Merging a rare level is the cure for it, so for a category the ledger judges instead.
        """
        for name, column in rows.sources.items():
            if (
                name not in rows.selection.categorical
                and not column.is_word.any()
                and (count := self._fewest_recoded(rows, name))
            ):
                reason = f"--recode changes too few cells of column '{name}'"
                yield Risk(f"min_level_rows = {self.policy.min_level_rows}", reason, f"It changes {count}.")

    def _other_readings(self, rows: Rows, record: bool) -> Iterator[Risk]:
        selection, changes = rows.selection, recodings(rows.selection.cleaning.recode)
        readings = {
            name: (
                repr((name in selection.categorical, c.cased, sorted(changes.get(key(name), {}).items()))),
                self._fewest_recoded(rows, name) > 0,
            )
            for name, c in rows.sources.items()
        }
        if name := self.ledger.read_otherwise(self.site.table(selection.id_column), readings, record, not self.refuses):
            reason = (
                f"an earlier job read a rare value of column '{name}' in another way. Use one coding for all models"
            )
            yield Risk("ledger", reason, "The two sums would differ by the few rows that hold it.")

    def compare_with_ledger(self, selection: Selection, folds: int = 1, record: bool = False) -> None:
        """A set of rows must equal each earlier one, or differ from it by min_level_rows. `record` enters it."""
        if not self.guards or self.policy.min_level_rows < 2:
            return
        rows = self.site.rows(selection)
        verdict = self._verdict_on(rows)
        if folds in (done := verdict.recorded if record else verdict.compared):
            return
        if rows.large:
            for name, count in rows.gaps.items():
                if count < self.policy.min_level_rows:  # its mean is over the rows that have it
                    self.meet([Risk("ledger", SAME_ROWS, f"'{name}' is filled in {count} row(s).")])
            if found := self.ledger.near_in_size(rows.counts[0], self.policy.min_level_rows, record, not self.refuses):
                self.meet(
                    [Risk("ledger", SAME_ROWS, f"Their number is nearly that of the rows answered for at {found}.")]
                )
            done.add(folds)
            return
        sets = [rows.train, *_folds(rows, folds)]
        if len(rows.test):  # the error totals of the two parts add up to those of the whole
            sets += [rows.test, np.concatenate([rows.train, rows.test])]
        if selection.missing == "mean":  # a column's mean is over the rows that have it
            sets += [rows.train[~gaps] for c in rows.columns.values() if (gaps := c.is_missing[rows.train]).any()]
        self.meet(self._other_readings(rows, record))
        self.meet(
            self.ledger_risks(
                rows, _described_sets(rows, self.policy.min_level_rows) if selection.describes else sets, record
            )
        )
        done.add(folds)

    def unseen_level_risks(self, rows: Rows, levels: Mapping[str, Sequence[str]]) -> Iterator[Risk]:
        """Held-out rows with a level that the fit never saw are not scored, so the others are a set of their own."""
        if not (self.guards and levels and rows.counts[1]):
            return
        unseen = sum(len(part.test) - len(part.with_known_levels(levels, part.test)) for part in rows.parts())
        if unseen and not rows.large:
            yield from self.ledger_risks(rows, [rows.with_known_levels(levels, rows.test)], record=True)
        elif 0 < unseen < self.policy.min_level_rows:
            yield Risk("ledger", SAME_ROWS, f"{unseen} held-out row(s) have a level that the fit never saw.")

    def ledger_risks(self, rows: Rows, sets: Sequence[Ints | RowSet], record: bool) -> Iterator[Risk]:
        least, table = self.policy.min_level_rows, self.site.table(rows.selection.id_column)
        numeric = [name for name in rows.sources if name not in rows.selection.categorical]
        views = rows.sources, numeric, rows.selection.sources_of(rows.selection.target)
        summed = rows.selection.sources_of(*rows.columns)
        entries = [each if isinstance(each, RowSet) else RowSet(each, summed) for each in sets]
        if found := self.ledger.near(table, views, entries, least, record, despite=not self.refuses):
            local = (
                f"They differ by {found[0]} row(s) from those answered for at {found[1]}. Ask for the earlier "
                f"rows, or for rows that differ by at least {least}. Start a new ledger only if no earlier result has "
                "reached anybody."
            )
            yield Risk("ledger", SAME_ROWS, local)

    def check_selection(self, selection: Selection) -> None:
        if self.policy.deny_columns or self.policy.allow_columns is not None:
            self.check_columns(selection.sources)

    def check_columns(self, names: Iterable[str]) -> None:
        policy = self.policy
        for name in names:
            if key(name) in map(key, policy.deny_columns):
                raise refusal("deny_columns", f"column '{name}' may not be used")
            if policy.allow_columns is not None and key(name) not in map(key, policy.allow_columns):
                raise refusal("allow_columns", f"column '{name}' is not on the list")

    def check_rows(self, rows: Rows, chosen: Ints, terms: int = 0, scope: str = "") -> None:
        policy, scope = self.policy, scope or _scope(rows)
        if len(chosen) < policy.min_rows:
            causes = ", ".join(f"{name} ({count:,})" for name, count in rows.missing.items())
            local = f"{len(chosen):,} usable rows{scope}." + (f" Missing cells: {causes}." if causes else "")
            raise refusal(f"min_rows = {policy.min_rows}", f"too few usable rows{scope}", local)
        self._check_terms(len(chosen), terms, scope)
        for name in rows.columns if policy.min_level_rows > 1 and not rows.selection.describes else ():
            for group, count in _groups(rows, name, chosen, policy.min_level_rows).items():
                if 0 < count < policy.min_level_rows:
                    raise refusal(
                        f"min_level_rows = {policy.min_level_rows}",
                        f"column '{name}' has a rare level{scope}",
                        f"'{name}' is {group} in {count} row(s){scope}.",
                    )
        # Sums with and without them differ by just the rows in which they are not their usual value.
        for what, values in (("the weights are", rows.weights), ("the offset is", rows.offsets)):
            for group, count in ({} if values is None else _unusual(values, chosen, policy.min_level_rows)).items():
                if 0 < count < policy.min_level_rows:
                    raise refusal(
                        f"min_level_rows = {policy.min_level_rows}",
                        f"{what} the same in all but a few rows{scope}",
                        f"{what.capitalize()} {group} in {count} row(s){scope}.",
                    )

    def _check_terms(self, rows: int, terms: int, scope: str) -> None:
        if rows < (each := self.policy.min_rows_per_term) * terms:
            raise refusal(
                f"min_rows_per_term = {each:g}",
                f"too few rows{scope} for the job's terms",
                f"{rows:,} rows for {terms:,} terms.",
            )


def _described_sets(rows: Rows, least: int) -> list[RowSet]:
    """The rows of each group that have each column. A group that is small, or nearly everybody, is suppressed."""
    groups, by = [rows.train], rows.selection.by
    if by:
        codes = rows.columns[by].categories.codes[rows.train]
        groups += [
            each for code in np.unique(codes) if least <= len(each := rows.train[codes == code]) <= len(codes) - least
        ]
    gaps = {name: column.is_missing for name, column in rows.columns.items() if name != by}
    whole = [name for name, each in gaps.items() if not each[rows.train].any()]
    sets = [RowSet(each, whole, True) for each in groups if whole]
    sets += [RowSet(each[~gaps[name][each]], [name], True) for each in groups for name in gaps if name not in whole]

    return [each for each in sets if len(each.rows) >= least]


def _folds(rows: Rows, folds: int) -> list[Ints]:
    fold_of = rows.fold_of(folds) if folds > 1 and not rows.large else None
    return [rows.train[fold_of == fold] for fold in range(folds) if fold_of is not None]


def _scope(rows: Rows) -> str:
    if rows.selection.held_out:
        return " among the held-out rows"
    return " in the overlap" if rows.selection.matched else ""


def _groups(rows: Rows, name: str, chosen: Ints, least: int) -> dict[str, int]:
    """The sets of rows that this column singles out. A number that is nearly constant does so as a category would."""
    column = rows.columns[name]
    gaps = int(column.is_missing[chosen].sum()) if column.is_missing.any() else 0
    groups = {"filled in": len(chosen) - gaps} if gaps else {}
    if name in rows.selection.categorical:
        return groups | {f"'{level}'": count for level, count in rows.level_counts(name, chosen).items()}
    return groups | _unusual(column.numbers, chosen, least)


def _unusual(numbers: Floats, chosen: Ints, least: int) -> dict[str, int]:
    """The rows that differ from the usual value, unless they are surely many."""
    if len(np.unique(numbers[chosen[:255]])) > least + 1:
        return {}
    values = numbers[chosen][~np.isnan(numbers[chosen])]
    usual = np.sort(values[:255])[len(values[:255]) // 2] if len(values) else 0.0
    return {f"other than {usual:g}": int(np.count_nonzero(values != usual))}
