"""The groups of people that a use of rows counts or sums over. The size rule judges these."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from silofit_client.answers.uses import ALL_ROWS, Use
from silofit_client.gate.parts import UsedRows
from silofit_client.gate.policy import Policy
from silofit_client.rows.cover import Name
from silofit_client.rows.passages import passages_in
from silofit_client.rows.people import first_rows, has_starts, person_of_each
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.selection import OFFSET
from silofit_common.limits import MAX_TERMS
from silofit_common.maths.grouping import members_of
from silofit_common.maths.spans import cells_of
from silofit_common.names import joined_by_and
from silofit_common.results.description import OTHER
from silofit_common.spec.meaning import tree_meaning
from silofit_common.statistics.request import FaultError

MOST_IN_A_CELL = 200  # rows. No more are needed to tell that it has enough people
FEW_VALUES = 20  # a number with more different values is no category in disguise


@dataclass(frozen=True)
class PeopleSet:
    name: Name
    members: Flags | Ints  # a flag for each row of the table, or the numbers of some rows
    need: int  # it must hold nobody, or this many people
    reason: str = ""  # the rule, what is too small, and the cure
    hides: Name = ()  # or else: the part of a table that is suppressed if it is too small
    is_whole: bool = False  # it is all the rows of its use
    level: tuple[str, str] | None = None  # if it is a level: the category and the level's label
    only_counts: bool = False  # its size is of use to other sites, and is no concern here
    is_tallied: bool = False  # it may be small. The sites learn how many people it has in all, up to its need
    is_cell: bool = False  # of a curve. The sites join such cells into spans, so all must know of each

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.members)) if self.members.dtype == bool else len(self.members)


def sets_of(use: Use, used: UsedRows, policy: Policy) -> Iterator[PeopleSet]:
    if use.folds > 1:
        yield from _folds(use, used, policy)
    elif use.curves or use.by_site:
        return
    elif use.selection.describes:
        yield from _table_cells(use, used, policy)
    else:
        yield from _model_sets(use, used, policy)
        yield from _later_rows(use, used, policy)
        if use.selection.is_for_curves and use.selection.grid:
            yield from _curve_cells(use, used, policy)


def levels_in(column: Column, mask: Flags) -> Iterator[tuple[str, Flags]]:
    """Each level that some of the rows have, and those rows."""
    categories = column.categories
    present = np.bincount(categories.codes[mask] + 1, minlength=len(categories.labels) + 1)[1:]
    for code in np.flatnonzero(present):
        yield categories.labels[code], mask & (categories.codes == code)


def groups_in(used: UsedRows) -> list[tuple[str, Flags]]:
    """A description's groups. Those whose group is missing make one too."""
    by = used.rows.selection.by
    if by is None:
        return []
    column = used.rows.columns[by]
    ungrouped = used.mask & column.is_missing
    return [*levels_in(column, used.mask), *([(OTHER, ungrouped)] if ungrouped.any() else [])]


def term_count(used: UsedRows) -> int:
    """If this were the only site."""
    rows = used.rows
    selection = rows.selection
    widths = dict.fromkeys(selection.features, 1)
    for name in selection.categorical:
        widths[name] = max(len(rows.level_counts(name, rows.train)) - 1, 0)
    count = sum(widths.values()) + sum(math.prod(widths[name] for name in names) for names in selection.crossed)
    if count > MAX_TERMS:
        raise FaultError("input", f"the model would have more than {MAX_TERMS:,} terms")
    return count


def _rows_needed(use: Use, used: UsedRows, policy: Policy, scope: str, cure: str) -> tuple[int, str]:
    """The learner of a transfer has few labels by definition, and its fit is shrunk. So only min_rows binds those."""
    for_terms = 0 if use.is_shrunk else math.ceil(policy.min_rows_per_term * term_count(used))
    if for_terms > policy.min_rows:
        return (
            for_terms,
            f"min_rows_per_term = {policy.min_rows_per_term:g}: too few people{scope} for the model's terms. {cure}",
        )
    return policy.min_rows, f"min_rows = {policy.min_rows}: too few people{scope} have usable rows. {cure}"


def _folds(use: Use, used: UsedRows, policy: Policy) -> Iterator[PeopleSet]:
    need, reason = _rows_needed(use, used, policy, " in a cross-validation fold", "Use fewer folds")
    for fold in range(use.folds):
        yield PeopleSet((use.rows_name, f"fold {fold} of {use.folds}"), used.in_fold(fold), need, reason)


def _model_sets(use: Use, used: UsedRows, policy: Policy) -> Iterator[PeopleSet]:
    rows = used.rows
    selection = rows.selection
    mask = used.mask
    rule = f"min_level_rows = {policy.min_level_rows}"
    rare_status = selection.target if selection.is_for_curves else None  # its levels may be rare

    def small(what: str, members: Flags, *name: str) -> PeopleSet:
        return PeopleSet((use.rows_name, *name), members, policy.min_level_rows, f"{rule}: {what}")

    scope = " among the held-out rows" if selection.held_out else " in the overlap" if selection.matched else ""
    need, reason = _rows_needed(use, used, policy, scope, "Use a wider filter, or fewer variables")
    yield PeopleSet((use.rows_name,), mask, need, reason, is_whole=True)

    for name, column in rows.categories.items():
        what = (
            f"{rule}: column '{name}' has a rare level{scope}. "
            "Merge it with a like level by --recode, or leave its rows out of the whole study"
        )
        if name == selection.target and selection.outcome and selection.outcome.is_timed:
            what = f"{rule}: '{name}' has too few events, or too few people without one. Use a wider filter"
        for label, members in levels_in(column, mask):
            known_as = use.rows_name, use.name_of(name), use.level_name(name, label)
            yield PeopleSet(
                known_as, members, policy.min_level_rows, what, level=(name, label), is_tallied=name == rare_status
            )
    for names in selection.crossed:
        if len(categories := [name for name in names if name in selection.categorical]) > 1:
            crossing = joined_by_and(f"'{name}'" for name in categories)
            what = (
                f"the interaction of {crossing} has a cell with too few people. "
                "Merge levels, or leave the interaction out"
            )
            for cell in product(*(levels_in(rows.columns[name], mask) for name in categories)):
                named = sorted(
                    f"{use.name_of(name)}={use.level_name(name, label)}"
                    for name, (label, _) in zip(categories, cell, strict=True)
                )
                yield small(what, np.logical_and.reduce([members for _, members in cell]), *named)

    numbers = {name: column.numbers for name, column in rows.columns.items() if name not in rows.categories}
    numbers |= {
        name: values
        for name, values in ((selection.row_weights, rows.row_weights), (OFFSET, rows.offsets))
        if name and values is not None
    }
    for name, values in numbers.items():
        what = f"{rule}: '{name}' has one value for all but a few people{scope}. Leave it out"
        if name == selection.target:
            what = f"{rule}: the outcome '{name}' has too few events, or too few without one{scope}. Use a wider filter"
        for value, others, matters in _exceptions(values, mask, policy.min_rows):
            known_as = use.rows_name, use.name_of(name), f"other than {value!r}"
            yield PeopleSet(known_as, others, policy.min_level_rows, what, only_counts=not matters)
    if selection.missing == "mean":
        for name in selection.features:
            gaps = mask & rows.columns[name].is_missing
            if gaps.any():
                yield small(
                    f"too few people have a value of '{name}'. Leave it out",
                    mask & ~gaps,
                    use.name_of(name),
                    "has a value",
                )
                cure = (
                    f'Leave those few out, with complete = ["{selection.sources_of(name)[0]} ~ 1"] for the whole study'
                )
                yield small(
                    f"too few cells of '{name}' would be filled in. {cure}", gaps, use.name_of(name), "is filled in"
                )
    if selection.cluster:  # errors by cluster and by row differ by just the rows that share one
        sizes = np.bincount(rows.clusters[mask] + 1, minlength=rows.clusters.max() + 2)
        sharing = mask & (sizes[rows.clusters + 1] > 1)
        what = f"too few rows share a cluster of '{selection.cluster}'. Use --errors hc1"
        yield small(what, sharing, use.name_of(selection.cluster), "is shared")
        yield from _unusual_clusters(use, used, policy, sizes[rows.clusters + 1])
    for name, test, values in (each for each in rows.conditions() if each[0] != rare_status):
        what = f"a condition in '{name}' sets too few people apart. Choose a cut with more on each side"
        yield small(what, mask & (np.abs(values) > 0), tree_meaning(test), "holds")
        yield small(what, mask & (values == 0), tree_meaning(test), "fails")


def _unusual_clusters(use: Use, used: UsedRows, policy: Policy, sizes: Ints) -> Iterator[PeopleSet]:
    """A random effect weighs a cluster by its size. If nearly all have one size, two sums would part the others."""
    name = str(use.selection.cluster)
    reason = (
        f"min_level_rows = {policy.min_level_rows}: all but one or two groups of '{name}' have the same number of "
        f"rows, so random effects would show those. Use --cluster {name} in their place"
    )
    found = _exceptions(sizes.astype(float), used.mask, policy.min_rows) if use.selection.clusters_have_effects else ()
    for size, members, matters in found:
        known_as = use.rows_name, use.name_of(name), f"of another size than {size!r}"
        yield PeopleSet(known_as, members, policy.min_level_rows, reason, only_counts=not matters)


def _later_rows(use: Use, used: UsedRows, policy: Policy) -> Iterator[PeopleSet]:
    """Counts of people and of rows differ by just the rows that go on with somebody's follow-up."""
    rows = used.rows
    people = person_of_each(rows, policy.identity) if has_starts(rows) and rows.inputs.whole else None
    if people is not None:
        later = rows.train[~first_rows(rows, people)]
        yield PeopleSet(use.later_rows_name, later, policy.min_level_rows, hides=use.later_rows_name)


def _curve_cells(use: Use, used: UsedRows, policy: Policy) -> Iterator[PeopleSet]:
    """Each kind of passage in each cell of the grid. And each cause's events, which the log-rank test sums."""
    rows = used.rows
    few = policy.min_level_rows
    for each in passages_in(rows, rows.inputs.whole):
        cells = cells_of(rows.selection.grid, each.times)
        for own in members_of(cells):
            name = use.cell_name(each.group, each.kind, int(cells[own[0]]))
            yield PeopleSet(name, each.rows[own[:MOST_IN_A_CELL]], few, is_tallied=True, is_cell=True)
    kinds = rows.target(rows.train)
    for cause in np.unique(kinds[kinds > 0]):
        name = use.cause_name(int(cause))
        yield PeopleSet(name, rows.train[kinds == cause], few, hides=name)


def _exceptions(values: Floats, mask: Flags, usual_from: int) -> Iterator[tuple[float, Flags | Ints, bool]]:
    """For a number with few values: the rows that differ from each, and whether it would matter if they were few.

    It does for 0 and 1, as with events, and for any value that many rows share. A number with many values may have few
    at a smaller site, so some of its rows are still counted, to hide that site's.
    """
    first = int(mask.argmax())
    start = slice(first, first + 100 * FEW_VALUES)
    early = first + np.flatnonzero(mask[start] & ~np.isnan(values[start]))
    if len(np.unique(values[early])) > FEW_VALUES + 1:
        for value in (0.0, 1.0):
            yield value, early[values[early] != value], False
        return
    present = mask & ~np.isnan(values)
    distinct, counts = np.unique(values[present], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:FEW_VALUES]
    holders = {0.0: 0, 1.0: 0} | dict(
        zip((distinct[commonest] + 0.0).tolist(), counts[commonest].tolist(), strict=True)
    )
    for value, count in holders.items():
        yield value, present & (values != value), count >= usual_from or (count > 0 and value in (0, 1))


def _table_cells(use: Use, used: UsedRows, policy: Policy) -> Iterator[PeopleSet]:
    """A description is not refused for a small cell. The cell is suppressed."""
    rows = used.rows
    selection = rows.selection
    few = policy.min_level_rows
    for name in selection.categorical:
        for label, members in levels_in(rows.columns[name], used.mask):
            known_as = use.rows_name, use.name_of(name), use.level_name(name, label)
            yield PeopleSet(known_as, members, few, level=(name, label), only_counts=True)
    for group, in_group in [*groups_in(used), (ALL_ROWS, used.mask)]:
        size = use.table_part(None, group)
        yield PeopleSet(size, in_group, few, hides=size, is_whole=group == ALL_ROWS)
        if group != ALL_ROWS:
            yield PeopleSet((*size, "beside the others"), in_group, few, hides=use.table_part(None, None))
        for name in selection.features:
            column = rows.columns[name]
            if name == selection.by:
                continue
            if name in selection.categorical:
                for label, members in levels_in(column, in_group):
                    cell = use.table_part(name, group, label)
                    yield PeopleSet(cell, members, few, hides=cell)
                continue
            # One group's figures follow from those of the others and of all. So they are suppressed together.
            hides = use.table_part(name, ALL_ROWS if group == ALL_ROWS else None)
            cell = use.table_part(name, group)
            present = in_group & ~column.is_missing
            yield PeopleSet(cell, present, max(policy.min_rows, few), hides=hides)
            for value, others, matters in _exceptions(column.numbers, present, policy.min_rows):
                yield PeopleSet((*cell, f"other than {value!r}"), others, few, hides=hides, only_counts=not matters)
