"""Guards against the ways in which sums over some rows can single one person out. None of them needs the ledger."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

import numpy as np

from silofit_client.answers.exact import gram_of
from silofit_client.gate.policy import Policy
from silofit_client.gate.risk import Risk
from silofit_client.rows.cells import RowCells
from silofit_client.rows.matrix import Design
from silofit_client.rows.selected import Rows
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.design.terms import Interaction, Level, Number, Term
from silofit_common.limits import MAX_TERMS
from silofit_common.names import joined_by_and
from silofit_common.statistics.request import FaultError

MOST_LEVERAGE = 0.9
MOST_SHARE = 2 / 3  # of a sum of squares, for one row
SAMPLE_ROWS = 4000  # of a large table. They give bounds that usually spare a pass over the rest


def level_risks(rows: Rows, policy: Policy) -> Iterator[Risk]:
    """Levels are published, so names and free text must not become levels."""
    for name in rows.selection.categorical:
        levels = rows.level_counts(name, rows.train)
        cure = "Leave it out, or merge levels with --recode"
        found = f"'{name}' has {len(levels):,} levels in {len(rows.train):,} rows."
        if len(levels) > policy.max_levels:
            yield Risk(f"max_levels = {policy.max_levels}", f"column '{name}' has too many levels. {cure}", found)
        elif len(levels) > policy.max_level_share * len(rows.train):
            reason = f"column '{name}' has too many levels for its rows. {cure}"
            yield Risk(f"max_level_share = {policy.max_level_share:.3g}", reason, found)
        if (longest := max(map(len, levels), default=0)) > policy.max_level_length:
            reason = f"column '{name}' has a very long level. {cure}"
            found = f"It has {longest} characters."
            yield Risk(f"max_level_length = {policy.max_level_length}", reason, found)


def own_terms(rows: Rows) -> tuple[Term, ...]:
    """The job's terms if this were the only site. Other sites' levels add only columns of zeros here."""
    terms: list[Term] = []
    for name in rows.selection.features:
        if name in rows.selection.categorical:
            terms += [Level(column=name, level=level) for level in list(rows.level_counts(name, rows.train))[1:]]
        else:
            terms.append(Number(column=name))
    own = {name: [term for term in terms if term.reads[0][0] == name] for name in rows.selection.features}
    for names in rows.selection.crossed:
        if len(terms) + math.prod(len(own[name]) for name in names) > MAX_TERMS:
            raise FaultError("input", f"the interactions would give more than {MAX_TERMS:,} terms")
        terms += [Interaction(parts=parts) for parts in product(*(own[name] for name in names))]
    return tuple(terms)


@dataclass(frozen=True)
class Inspection:
    """A look at the rows behind one sum."""

    rows: Rows
    chosen: Ints
    min_count: int  # the fewest rows in a cell
    scope: str = ""  # such as " in a cross-validation fold"
    terms: tuple[Term, ...] | None = None  # by default, the site's own

    def risks(self) -> Iterator[Risk]:
        if len(self.chosen) > 1:
            yield from self.dominant_rows()
            yield from self.small_cells()
            yield from self.small_crossings()
            yield from self.high_leverage()

    @cached_property
    def _sample(self) -> Ints:
        return self.chosen[:: len(self.chosen) // SAMPLE_ROWS or 1]

    @cached_property
    def _ranges(self) -> dict[str, tuple[float, float]]:
        """Of the numeric columns that vary."""
        cells = RowCells(self.rows.columns, self.chosen)
        numeric = (name for name in self.rows.columns if name not in self.rows.selection.categorical)
        ends = {name: (np.fmin.reduce(v := cells.numbers(name)), np.fmax.reduce(v)) for name in numeric}
        return {name: (float(low), float(high)) for name, (low, high) in ends.items() if low < high}

    def _values(self, name: str, rows: Ints) -> Floats:
        values = self.rows.columns[name].numbers[rows]
        return np.asarray(values[~np.isnan(values)])

    def _place(self, row: int) -> str:
        return f"row {self.rows.places[self.chosen[row]]}"

    def dominant_rows(self) -> Iterator[Risk]:
        """One huge value follows from the mean and the sd."""
        for name, (low, high) in self._ranges.items():
            sample = self._values(name, self._sample)
            if len(sample) and (high - low) ** 2 < MOST_SHARE * len(sample) * sample.var():
                continue
            values = self.rows.columns[name].numbers[self.chosen]
            squares = np.nan_to_num(values - np.nanmean(values)) ** 2
            if squares.max() > MOST_SHARE * squares.sum():
                yield Risk(
                    "dominance",
                    f"one row holds most of the variation of column '{name}'{self.scope}. Take its logarithm, or "
                    "leave it out",
                    f"That is {self._place(int(squares.argmax()))}, with {squares.max() / squares.sum():.0%}.",
                )

    @cached_property
    def _categories(self) -> list[str]:
        found = list(self.rows.selection.categorical)
        for name, ends in self._ranges.items():
            if all(np.isin(self._values(name, rows), ends).all() for rows in (self.chosen[:50], self.chosen)):
                found.append(name)
        return found

    def small_crossings(self) -> Iterator[Risk]:
        """An interaction's cells are crossed with each other category, the outcome included."""
        for names in self.rows.selection.crossed:
            if len(own := [name for name in names if name in self._categories]) < 2:
                continue
            cells = self._cells_of(own, np.zeros(len(self.chosen), np.int64))
            for other in self._categories:
                if (fewest := np.bincount(self._cells_of([other], cells)).min()) < self.min_count:
                    crossed = joined_by_and(f"'{name}'" for name in dict.fromkeys([*own, other]))
                    reason = f"columns {crossed} have a rare combination{self.scope}. Leave the interaction out"
                    yield Risk(f"min_level_rows = {self.min_count}", reason, f"It has {fewest} row(s).")
                    return

    def _cells_of(self, names: list[str], cells: Ints) -> Ints:
        for categories in (self.rows.columns[name].categories for name in names):
            codes = cells * (len(categories.labels) + 1) + categories.codes[self.chosen] + 1
            cells = np.unique(codes, return_inverse=True)[1]
        return cells

    def small_cells(self) -> Iterator[Risk]:
        """A Gram matrix holds the cross table of every two categories. A column of two values is one too."""
        columns = self.rows.columns
        crossed = self._categories
        for first, second in combinations(crossed, 2):
            ours = columns[first].categories
            theirs = columns[second].categories
            codes = ours.codes[self.chosen], theirs.codes[self.chosen]
            counts = np.bincount((codes[0] * len(theirs.labels) + codes[1])[(codes[0] >= 0) & (codes[1] >= 0)])
            for cell in np.flatnonzero((counts > 0) & (counts < self.min_count))[:1]:
                one, other = divmod(int(cell), len(theirs.labels))
                yield Risk(
                    f"min_level_rows = {self.min_count}",
                    f"columns '{first}' and '{second}' have a rare combination{self.scope}. Leave one out, or merge "
                    "levels with --recode",
                    f"{counts[cell]} row(s) have {first}={ours.labels[one]} and {second}={theirs.labels[other]}.",
                )
                return

    @cached_property
    def _plan(self) -> Plan:
        """The site's own design, at about unit size."""
        selection = self.rows.selection
        terms = self.terms or own_terms(self.rows)
        reads = [read for term in terms for read in term.reads]
        levels = {
            name: tuple({str(level) for column, level in reads if column == name}) for name in selection.categorical
        }
        cells = RowCells(self.rows.columns, self._sample)
        present = [values[~np.isnan(values)] for values in (term.values(cells) for term in terms)]
        means, sds = np.array([(v.mean(), v.std() or 1.0) if len(v) else (0.0, 1.0) for v in present]).reshape(-1, 2).T
        return Plan.unscaled(selection, terms, levels).but(fill=means, centre=means, scale=sds)

    @cached_property
    def sample(self) -> Block:
        return Design(self.rows, self._sample, self._plan, sampled=True).whole

    def _largest_norm(self) -> float:
        """A bound on the squared norm of any row of the design."""
        total = 1.0
        for term, centre, scale in zip(self._plan.terms, self._plan.centre, self._plan.scale, strict=True):
            if not term.is_plain or self.rows.row_weights is not None:
                return math.inf
            ends = self._ranges.get(term.name, (centre, centre)) if term.number else (0.0, 1.0)
            total += max((end - centre) ** 2 for end in ends) / scale**2
        return total

    def high_leverage(self) -> Iterator[Risk]:
        """With leverage 1, some combination of the terms is zero for all the other rows. Its sums are that row's."""
        if self._largest_norm() < MOST_LEVERAGE * np.linalg.eigvalsh(self.sample.z.T @ self.sample.z)[0]:
            return  # further rows only lower a leverage
        design = Design(self.rows, self.chosen, self._plan, sampled=True)
        values, vectors = np.linalg.eigh(gram_of(design.blocks(hold=False))[:-1, :-1])
        useful = values > 1e-13 * values[-1]
        white = vectors[:, useful] / np.sqrt(values[useful])
        leverage = np.concatenate([np.square(b.as_plain().z @ white).sum(axis=1) for b in design.blocks(hold=False)])
        if leverage.max() > MOST_LEVERAGE:
            yield Risk(
                "leverage",
                f"a combination of the terms singles out one row{self.scope}. Use fewer terms, or merge levels",
                f"That is {self._place(int(leverage.argmax()))}, with leverage {leverage.max():.2f}.",
            )

    def own_fit(self) -> Floats:
        """The sample's values under the site's own least-squares fit, which stands in for the pooled one."""
        return np.asarray(self.sample.z @ np.linalg.lstsq(self.sample.z, self.sample.y)[0])


def dominant_residual(residuals: Floats) -> Iterator[Risk]:
    """A sum that is weighted by squared residuals is then nearly that one row's."""
    squares = residuals**2
    if len(squares) > 1 and squares.max() > MOST_SHARE * squares.sum():
        reason = "one row holds most of the squared residuals, so robust errors would show it. Use classical errors"
        yield Risk("dominance", reason, f"It holds {squares.max() / squares.sum():.0%}.")
