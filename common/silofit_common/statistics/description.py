"""Requests of a description. Each table has a row for each group, and a last one for all the rows."""

from itertools import pairwise
from typing import Annotated

import numpy as np

from silofit_common.packet import Array, Packet
from silofit_common.results.description import OTHER
from silofit_common.statistics.request import PlanRequest, Says, Sum

QUARTILES = (0.25, 0.5, 0.75)


class Describing(PlanRequest):
    """Its plan has levels, and no terms."""

    @property
    def groups(self) -> tuple[str, ...]:
        by = self.plan.selection.by
        return (*self.plan.levels.get(by, ()), OTHER) if by else ()

    @property
    def variables(self) -> list[str]:
        return [name for name in self.plan.selection.features if name != self.plan.selection.by]

    @property
    def numbers(self) -> list[str]:
        return [name for name in self.variables if name not in self.plan.selection.categorical]

    def levels(self, variable: str) -> tuple[str, ...]:
        return (*self.plan.levels.get(variable, ()), OTHER) if variable in self.plan.selection.categorical else ()

    @property
    def spans(self) -> dict[str, slice]:
        """Each variable's columns among the cells: its levels, and then its n. The group sizes are the last column."""
        ends = np.cumsum([0, *(len(self.levels(name)) + 1 for name in self.variables)]).tolist()
        return {name: slice(*each) for name, each in zip(self.variables, pairwise(ends), strict=True)}


class Tally(Describing):
    route = "query.tally"
    centres: Array | None = None  # by group and number

    def sums(self) -> dict[str, Sum]:
        cells = len(self.groups) + 1, max((each.stop for each in self.spans.values()), default=0) + 1
        return {
            "cells": Sum("counts by group and level, without the small ones", cells),
            "hidden": Sum("which of those cells the site suppresses", cells),
            "moments": Sum("sums and sums of squares by group", (2, cells[0], len(self.numbers))),
            "grouping": Sum("whether the site's policy counts sorted values in groups", (1,)),
        }


class WeightedTally(Describing):
    """Under propensity weights. What `Tally` suppresses is 0 here too."""

    route = "query.weighted_tally"
    centres: Array | None = None

    def sums(self) -> dict[str, Sum]:
        sums = Tally(plan=self.plan).sums()
        says = "weighted totals by group and level, and weighted sums and sums of squares"
        shape = sums["cells"].shape
        return {
            "cells": Sum(says, shape),
            "squared_weights": Sum(says, shape),
            "moments": Sum(says, sums["moments"].shape),
        }


class TallyBelow(Describing):
    route = "query.tally_below"
    thresholds: Array  # by group and number, and then any count of them

    def sums(self) -> dict[str, Sum]:
        return {"counts": Sum("counts of values below shared thresholds", self.thresholds.shape)}


_OWN = Says("the site's own counts, means, sds and quartiles", summary=True)


class OwnFigures(Packet):
    cells: Annotated[Array | None, _OWN] = None
    hidden: Annotated[Array | None, _OWN] = None
    numbers: Annotated[Array | None, _OWN] = None  # for each: the mean, the sd and the quartiles


class OwnTally(Describing):
    route = "query.own_tally"
    clear = OwnFigures
