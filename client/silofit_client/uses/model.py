"""The rows of a model. Its sums are the products of all its terms and its outcome with each other."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from silofit_client.rows.follow_up import first_rows, has_starts, person_of_each
from silofit_client.rows.imputing import starting_weights
from silofit_client.rules.inputs import Limits, Name
from silofit_client.rules.size import Group, IfSmall, exceptions, small_group, summed_group, whole_group
from silofit_client.rules.suppression import Agreement
from silofit_client.uses.use import Summed, Use, UsedRows, Vector, levels_in
from silofit_common.arrays import Flags
from silofit_common.design.selection import OFFSET
from silofit_common.formula.tree import Expr, applied, constant
from silofit_common.formula.values import numbers_of
from silofit_common.limits import MAX_TERMS
from silofit_common.names import joined_by_and
from silofit_common.spec.meaning import tree_meaning
from silofit_common.statistics.request import FaultError

FEWEST_TO_TELL = 50  # rows
_TESTS = ("<", "<=", ">", ">=", "==", "is", "%in%", "is.na", "&", "|")


class ModelUse(Use):
    kind = "model"
    title = "a model"

    @property
    def scope(self) -> str:
        """Which of the site's rows these are, for messages."""
        return ""

    @property
    def later_rows_name(self) -> Name:
        """The rows that go on with somebody's follow-up."""
        return self.rows_name, "(later rows)"

    def term_count(self, used: UsedRows) -> int:
        selection = self.selection
        widths = dict.fromkeys(selection.features, 1)
        for name in selection.categorical:
            widths[name] = max(len(used.rows.level_counts(name, used.rows.train)) - 1, 0)
        count = sum(widths.values()) + sum(math.prod(widths[name] for name in names) for names in selection.crossed)
        if count > MAX_TERMS:
            raise FaultError("input", f"the model would have more than {MAX_TERMS:,} terms")
        return count

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        cure = "Use a wider filter, or fewer variables"
        whole = whole_group((self.rows_name,), used.mask, limits, self.term_count(used), self.scope, cure)
        yield replace(whole, is_whole=True)
        for name in used.rows.categories:
            yield from self.levels_of(name, used, limits)
        yield from self._cells_of_interactions(used, limits)
        yield from self._events_behind_slopes(used, limits)
        yield from self._rare_values(used, limits)
        yield from self._filled_cells(used, limits)
        yield from self._clusters(used, limits)
        for name in self.selection.trees:
            yield from self.sides_of_conditions(name, used, limits)
        yield from self._later_rows(used, limits)

    def levels_of(self, name: str, used: UsedRows, limits: Limits) -> Iterator[Group]:
        outcome = self.selection.outcome
        what = (
            f"column '{name}' has a rare level{self.scope}. "
            "Merge it with a like level by --recode, or leave its rows out of the whole study"
        )
        if outcome and outcome.is_timed and name == outcome.name:
            what = f"'{name}' has too few events, or too few people without one. Use a wider filter"
        return self.level_groups(name, used.rows.categories[name], used, summed_group((), used.mask, limits, what))

    def _cells_of_interactions(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        for names in self.selection.crossed:
            categories = [name for name in names if name in self.selection.categorical]
            if len(categories) < 2:
                continue
            what = (
                f"the interaction of {joined_by_and(map(repr, categories))} has a cell with too few people. "
                "Merge levels, or leave the interaction out"
            )
            for cell in product(*(levels_in(used.rows.columns[name], used.mask) for name in categories)):
                labels, members = zip(*cell, strict=True)
                levels = sorted(map("=".join, map(self.level_name, categories, labels)))
                yield summed_group((self.rows_name, *levels), np.logical_and.reduce(members), limits, what)

    def _events_behind_slopes(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        """Yield the events of each level that has a slope of its own, whose score is the number's total over them."""
        categorical = self.selection.categorical
        for names in self.selection.crossed:
            what = (
                f"a level in '{':'.join(names)}' has a slope of its own, and too few events or too few people without "
                "one. Merge levels, or leave the interaction out"
            )
            for slope in (name for name in names if name not in categorical):
                others = [name for name in names if name != slope]
                are_levels = all(name in categorical or _has_two_values(used, name) for name in others)
                matters = are_levels and not _has_two_values(used, slope)
                for cell in product(*(self._levels_or_codes(name, used) for name in others)):
                    labels, members = zip(*cell, strict=True)
                    known_as = self.rows_name, *sorted(map("=".join, map(self.level_name, others, labels)))
                    for side, has in used.sides.items():
                        in_cell = np.logical_and.reduce([*members, has])
                        yield small_group((*known_as, self.name_of(slope), side), in_cell, limits, what, matters)

    def _levels_or_codes(self, name: str, used: UsedRows) -> Iterable[tuple[str, Flags]]:
        """Return the levels of a category, or the values by which a number usually codes two levels."""
        column = used.rows.columns[name]
        if name in self.selection.categorical:
            return levels_in(column, used.mask)
        return [(str(value), used.mask & (column.numbers == value)) for value in (0, 1, 2)]

    def _rare_values(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        rows = used.rows
        numbers = {name: column.numbers for name, column in rows.columns.items() if name not in rows.categories}
        for extra, values in ((self.selection.row_weights, rows.row_weights), (OFFSET, rows.offsets)):
            if extra and values is not None:
                numbers[extra] = values
        for name, values in numbers.items():
            what = f"'{name}' has one value for all but a few people{self.scope}. Leave it out"
            if name == self.selection.target:
                what = (
                    f"the outcome '{name}' has too few events, or too few without one{self.scope}. Use a wider filter"
                )
            for value, others, matters in exceptions(replace(used.people, values=values), limits):
                known_as = self.rows_name, self.name_of(name), f"other than {value!r}"
                yield summed_group(known_as, others, limits, what, matters)

    def _filled_cells(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        for name in self.selection.features if self.selection.missing == "mean" else ():
            gaps = used.mask & used.rows.columns[name].is_missing
            known_as = self.rows_name, self.name_of(name)
            what = f"too few people have a value of '{name}'. Leave it out"
            yield small_group((*known_as, "has a value"), used.mask & ~gaps, limits, what, matters=bool(gaps.any()))
            if gaps.any():
                what = (
                    f"too few cells of '{name}' would be filled in. Leave those few out, with "
                    f'complete = ["{self.selection.sources_of(name)[0]} ~ 1"] for the whole study'
                )
                yield small_group((*known_as, "is filled in"), gaps, limits, what)

    def _clusters(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        """Errors by cluster and by row differ by just the rows that share one.

        A random effect weighs a cluster by its size, so sums at several variances part the clusters of each size.
        """
        if not (name := self.selection.cluster):
            return
        sizes = used.cluster_sizes
        known_as = self.rows_name, self.name_of(name)
        cure = f"Use --cluster {name} in their place"
        what = f"too few rows share a cluster of '{name}'. Use --errors hc1"
        yield small_group((*known_as, "is shared"), used.mask & (sizes > 1), limits, what)
        if_small = IfSmall.REFUSE if self.selection.evens_clusters else IfSmall.EVEN

        def of_another_size(what: str) -> Iterator[tuple[Group, bool]]:
            for size, others, matters in exceptions(replace(used.people, values=sizes.astype(float)), limits):
                yield small_group((*known_as, f"of another size than {size!r}"), others, limits, what, matters), matters

        if self.selection.clusters_have_effects and used.rows.identity.column:
            what = f"too few people share their number of rows in '{name}', so random effects would show them. {cure}"
            for size in np.unique(sizes[used.mask]).tolist():
                of_that_size = small_group((*known_as, f"of {size} rows"), used.mask & (sizes == size), limits, what)
                yield replace(of_that_size, if_small=if_small)
        elif self.selection.clusters_are_correlated:  # a rare size is roughened, unless it is the only other one
            what = f"all but one or two groups of '{name}' have the same number of rows, so GEE would show those"
            for group, matters in of_another_size(what):
                yield replace(group, if_small=if_small) if matters else group
        elif self.selection.clusters_have_effects:
            what = (
                f"all but one or two groups of '{name}' have the same number of rows, so random effects would show "
                f"those. {cure}"
            )
            yield from (group for group, _ in of_another_size(what))

    def sides_of_conditions(self, name: str, used: UsedRows, limits: Limits) -> Iterator[Group]:
        what = f"a condition in '{name}' sets too few people apart. Choose a cut with more on each side"
        for test in filter(None, map(_condition_in, self.selection.trees[name].walk())):
            values = numbers_of(test, used.rows.inputs)
            for side, members in (("holds", np.abs(values) > 0), ("fails", values == 0)):
                yield small_group((self.rows_name, tree_meaning(test), side), used.mask & members, limits, what)

    def _later_rows(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        """Counts of people and of rows differ by just these. A table that is read in parts counts only rows."""
        rows = used.rows
        people = person_of_each(rows) if has_starts(rows) and rows.inputs.whole else None
        if people is not None:
            name = self.later_rows_name
            yield Group(
                name, rows.train[~first_rows(rows, people)], limits.min_level_rows, IfSmall.SUPPRESS, hides=name
            )

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        return self.summed_with(used, self.terms(used))

    def terms(self, used: UsedRows) -> list[Vector]:
        """Return the constant, the features and the outcome, their interactions, and the offset."""
        rows = used.rows
        one = self.constant(used)
        of_each = {name: self.vectors_of(name, used) for name in rows.columns}
        terms = [one]
        for names in [*((name,) for name in rows.columns), *self.selection.crossed]:
            terms += (reduce(Vector.times, factors) for factors in product(*(of_each[name] for name in names)))
            if self.selection.missing == "mean":  # a missing cell is filled with a value of the server's
                gaps = used.mask & np.logical_or.reduce([rows.columns[name].is_missing for name in names])
                if gaps.any():
                    term = " ".join(["(is missing)", *sorted(map(self.name_of, names))])
                    terms.append(replace(one.of(term, gaps, *names), marks_gaps=True))
        return terms if rows.offsets is None else [*terms, one.of(self.name_of(OFFSET), rows.offsets, OFFSET)]

    def vectors_of(self, name: str, used: UsedRows) -> list[Vector]:
        """Return one for a number, and one for each level of a category."""
        if name in used.rows.categories:
            levels = levels_in(used.rows.categories[name], used.mask)
            return [self.level_vector(used, name, label, members) for label, members in levels]
        return [self.constant(used).of(self.name_of(name), used.rows.columns[name].numbers, name)]

    def weighted(self, used: UsedRows, terms: Sequence[Vector]) -> list[Vector]:
        if used.rows.row_weights is None:
            return []
        name = str(self.selection.row_weights)
        weights = self.constant(used).of(self.name_of(name), used.rows.row_weights, name)
        return [each.times(weights) for each in terms]

    def summed_with(self, used: UsedRows, terms: Sequence[Vector]) -> Iterator[Summed]:
        """Yield the terms as the survey sums them, which is without weights, and as the fit does."""
        vectors = [*terms, *self.weighted(used, terms)]
        if self.selection.imputes:  # an imputation starts from the complete rows, by weights of its own
            start = self.constant(used).of(f"(start of {self.key})", starting_weights(used.rows))
            vectors += [each.times(start) for each in vectors if not each.marks_gaps]
        yield Summed(self.summed, vectors)


def _has_two_values(used: UsedRows, name: str) -> bool:
    """Return whether a number has no more. A short part of a large table cannot tell."""
    values = used.rows.columns[name].numbers[used.mask]
    can_tell = used.rows.inputs.whole or len(values) >= FEWEST_TO_TELL
    return can_tell and len(np.unique(values[~np.isnan(values)])) <= 2


def _condition_in(part: Expr) -> Expr | None:
    """Return what decides which branch of this operation a row takes."""
    if part.op in ("pmin", "pmax", "abs"):
        return applied("<", *(*part.args, constant(0.0))[:2])
    return part if part.op in _TESTS else part.args[0] if part.op == "ifelse" else None
