"""The products of a model's terms, weighted by a fit or by its squared residuals: Hessians and sandwiches.

Such a sum has an entry for each pair of levels. A rare one does not refuse the study. The sums are roughened instead,
as answers/roughening.py describes.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from silofit_client.rules.inputs import Limits, Name
from silofit_client.rules.size import FEWEST_BLURRED, Group, IfSmall
from silofit_client.rules.suppression import Agreement, Suppression
from silofit_client.uses.additions import Addition
from silofit_client.uses.use import Summed, UsedRows, digest_of, levels_in
from silofit_common.arrays import Flags, Ints

CODES = (0, 1, 2)  # by which a number usually stands for two levels
MOST_LEVELS_THAT_HELP = 100  # with more, the pairs that are common here are too many to count for other sites
MOST_ROWS = 2000  # of a group. No more are needed to tell that it is large


class _Level(NamedTuple):
    variable: str
    name: str
    members: Flags
    matters: bool  # false for one value of a number that has more than two here


class _Cell(NamedTuple):
    name: Name
    counted: Ints
    need: int
    matters: bool
    rare: Flags | Ints  # the rows that are rare if it is too small


class ProductsUse(Addition):
    kind = "weighted products"
    has_vectors = False
    of_residuals: bool = False

    @property
    def anybody(self) -> Name:
        """The name under which the sites agree that somebody is rare in this model."""
        selection = self.selection
        names = sorted(map(self.name_of, (*selection.features, str(selection.target))))
        return self.rows_name, "rare in", str(self.of_residuals), *names

    @property
    def any_size(self) -> Name:
        """The same for a rare number of rows in a cluster. The steps of GEE would part the clusters of each size."""
        return self.rows_name, "rare sizes of", self.name_of(str(self.selection.cluster))

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        return iter(())

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        anybody = self.anybody
        for name, counted, need, matters, _ in self._cells(used, limits):
            if_small = IfSmall.SUPPRESS if matters else IfSmall.NOTHING
            yield Group(name, counted, need, if_small, hides=name)
            yield Group((*name, digest_of(anybody)), counted, need, if_small, hides=anybody)
        for name, counted, need, _, _ in self._sizes(used, limits):
            yield Group(name, counted, need, IfSmall.SUPPRESS, hides=name)
            yield Group((*name, "in any"), counted, need, IfSmall.SUPPRESS, hides=self.any_size)

    def rare_rows(self, used: UsedRows, suppression: Suppression) -> Flags:
        found = np.zeros(len(used.mask), bool)
        limits = suppression.limits
        for cell in (*self._cells(used, limits, all_of_them=False), *self._sizes(used, limits)):
            if suppression.is_rare(cell.name):
                found[cell.rare] = True
        return found

    def _sizes(self, used: UsedRows, limits: Limits) -> Iterator[_Cell]:
        if self.selection.clusters_are_correlated and not self.of_residuals:
            for size in np.unique(used.cluster_sizes[used.mask]).tolist():
                members = used.mask & (used.cluster_sizes == size)
                yield _Cell((*self.any_size, str(size)), _some(members), limits.min_level_rows, True, members)

    def _cells(self, used: UsedRows, limits: Limits, all_of_them: bool = True) -> Iterator[_Cell]:
        """Yield each pair of levels. Also each small level, or for residuals each level's events and non-events."""
        need = limits.min_level_rows
        selection = self.selection
        target = str(selection.target)
        is_ordered = target in used.rows.categories and not used.sides
        levels = [each for name in (*selection.features, *[target] * is_ordered) for each in self._levels(name, used)]
        levels += (cell for names in selection.crossed for cell in self._cells_of_an_interaction(names, used))
        for level in levels:
            name: Name = self.rows_name, "rare", level.name
            if not self.of_residuals:
                enough = max(need, FEWEST_BLURRED) if need > 1 else need
                yield _Cell(name, _some(level.members), enough, level.matters, level.members)
            elif level.variable != target:
                for side in self._sides(used):
                    counted = _some(level.members & side.members)
                    yield _Cell((*name, side.name), counted, need, level.matters and side.matters, level.members)

        person = used.rows.person
        most_rows = 1 if person is None else np.unique(person, return_counts=True)[1].max(initial=1)
        surely_enough = (
            np.inf if all_of_them and len(levels) <= MOST_LEVELS_THAT_HELP else FEWEST_BLURRED * need * most_rows
        )
        bits = np.array([np.packbits(each.members) for each in levels])
        for place, first in enumerate(levels):
            together = np.bitwise_count(bits[place] & bits[:place]).sum(axis=1)
            for second in (levels[each] for each in np.flatnonzero((together > 0) & (together < surely_enough))):
                both = _some(first.members & second.members)
                name = self.rows_name, "rare", *sorted([first.name, second.name])
                yield _Cell(name, both, need, first.matters and second.matters, both)

    def _levels(self, name: str, used: UsedRows) -> Iterator[_Level]:
        if name in used.rows.categories:
            for label, members in levels_in(used.rows.categories[name], used.mask):
                yield _Level(name, "=".join(self.level_name(name, label)), members, True)
            return
        numbers = used.rows.columns[name].numbers
        if not np.isin(numbers[used.rows.train[:MOST_ROWS]], CODES).any():
            return
        codes = {code: members for code in CODES if (members := used.mask & (numbers == code)).any()}
        has_others = sum(map(np.count_nonzero, codes.values())) < np.count_nonzero(used.mask & ~np.isnan(numbers))
        for code, members in codes.items():
            yield _Level(name, "=".join(self.level_name(name, str(code))), members, not has_others and len(codes) < 3)

    def _cells_of_an_interaction(self, names: tuple[str, ...], used: UsedRows) -> Iterator[_Level]:
        """Yield each cell as one more level, since a sum also has an entry for it with every other level."""
        factors = [found for name in sorted(names, key=self.name_of) if (found := list(self._levels(name, used)))]
        for cell in product(*factors) if len(factors) > 1 else ():
            members = np.logical_and.reduce([each.members for each in cell])
            if members.any():
                yield _Level("", ":".join(each.name for each in cell), members, all(each.matters for each in cell))

    def _sides(self, used: UsedRows) -> list[_Level]:
        target = str(self.selection.target)
        if not used.sides:
            return list(self._levels(target, used))
        return [_Level(target, f"{self.name_of(target)} {side}", has, True) for side, has in used.sides.items()]


def _some(members: Flags) -> Ints:
    return np.flatnonzero(members)[:MOST_ROWS].copy()
