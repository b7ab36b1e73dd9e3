"""The rows of survival curves. People of one status are summed only in spans of time, so a status may be rare."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from silofit_client.rows.follow_up import passages_in
from silofit_client.rules.inputs import Limits, Name
from silofit_client.rules.size import Group, IfSmall
from silofit_client.rules.suppression import Agreement
from silofit_client.uses.model import ModelUse
from silofit_client.uses.use import UsedRows, Vector, digest_of
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.selection import ForCurves, Selection
from silofit_common.formula.status import PLAIN_LEVELS
from silofit_common.maths.grouping import members_of
from silofit_common.maths.times import ENTRY, cells_of

MOST_IN_A_CELL = 200  # rows. No more are needed to tell that it has enough people


class CurveUse(ModelUse):
    kind = "curves"
    title = "curves"
    turn = 1

    @classmethod
    def of(cls, selection: Selection) -> Self:
        """Keep the status's levels once there is a grid, since the spans depend on which means censored."""
        return cls(selection=selection) if selection.grid else super().of(selection)

    def as_approved(self, approved: Selection) -> Selection:
        """Leave out the grid, which follows from the pooled follow-up."""
        return self.selection.but(made_for=ForCurves())

    @property
    def spans(self) -> tuple[str, str]:
        """Weights have no part in the spans, and the status's levels are known only once there is a grid."""
        selection = self.selection.but(row_weights=None)
        before = CurveUse.of(selection.but(made_for=ForCurves()))
        return before._curves_name, CurveUse.of(selection)._curves_name * bool(selection.grid)

    def declared_levels(self, variable: str) -> Sequence[str]:
        return *(PLAIN_LEVELS if variable == self.selection.target else ()), *super().declared_levels(variable)

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        """Add each kind of passage in each cell of the grid, and each cause's events, which the log-rank test sums."""
        yield from super().groups(used, limits)
        if not self.selection.grid:
            return
        rows = used.rows
        need = limits.min_level_rows
        for each in passages_in(rows, rows.inputs.whole):
            cells = cells_of(self.selection.grid, each.times)
            for own in members_of(cells):
                name = self._cell_name(each.group, each.kind, int(cells[own[0]]))
                yield Group(name, each.rows[own[:MOST_IN_A_CELL]], need, IfSmall.TALLY, is_cell=True)
        kinds = rows.target(rows.train)
        for cause in np.unique(kinds[kinds > 0]):
            name = self.cause_name(int(cause))
            yield Group(name, rows.train[kinds == cause], need, IfSmall.SUPPRESS, hides=name)

    def levels_of(self, name: str, used: UsedRows, limits: Limits) -> Iterator[Group]:
        if name != self.selection.target:
            return super().levels_of(name, used, limits)
        levels = super().levels_of(name, used, replace(limits, min_blurred=0))
        return (replace(each, if_small=IfSmall.TALLY) for each in levels)

    def sides_of_conditions(self, name: str, used: UsedRows, limits: Limits) -> Iterator[Group]:
        return iter(()) if name == self.selection.target else super().sides_of_conditions(name, used, limits)

    def vectors_of(self, name: str, used: UsedRows) -> list[Vector]:
        return [] if name == self.selection.target else super().vectors_of(name, used)

    def people_by_cell(self, group: str, own: Floats, agreement: Agreement) -> tuple[Ints, Flags]:
        """Return, by kind and cell, the people whom the screening counted, and whether it found any row.

        Without guards, those are the site's `own` counts.
        """
        if agreement.tallies is None:
            return own.astype(np.int64), own > 0
        kinds = [*range(len(own) - 1), ENTRY]
        names = ((self._cell_name(group, kind, cell) for cell in range(own.shape[1])) for kind in kinds)
        people = np.array([list(map(agreement.tally, each)) for each in names], np.float64)  # None becomes NaN
        return np.nan_to_num(people).astype(np.int64), ~np.isnan(people) | (own > 0)

    def _cell_name(self, group: str, kind: int, cell: int) -> Name:
        features = self.selection.features
        level = self.level_key(features[0], group) if features else ""
        return "cell", self._curves_name, level, str(kind), str(cell)

    def cause_name(self, cause: int) -> Name:
        return "cause", self._curves_name, str(cause)

    @cached_property
    def _curves_name(self) -> str:
        selection = self.selection
        columns = (*selection.features, *(selection.outcome.values if selection.outcome else ()))
        return digest_of([self.rows_name, *map(self.name_of, columns), selection.grid])
