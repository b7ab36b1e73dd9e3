"""The outcome of a model. It knows its columns, the values that it cannot have, and what the guards must count."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.block import Times
from silofit_common.design.terms import Cells
from silofit_common.fields import Label
from silofit_common.maths.times import TOLERANCE, with_ties_joined
from silofit_common.packet import Packet, sent_by_kind

_MOST_STRATA = 2**41  # four columns of the most levels that a large table may have


class Impossible(NamedTuple):
    """The rows in which a column has a value that this kind of outcome cannot have."""

    column: str
    rows: Flags
    trouble: str
    cure: str


class Outcome(Packet):
    kind: ClassVar[str]
    has_events: ClassVar[bool] = False  # its y counts them
    is_yes_or_no: ClassVar[bool] = False  # so it may be written in words, and a fit has an AUC
    is_count: ClassVar[bool] = False
    is_unordered: ClassVar[bool] = False  # its levels are classes in no order, and y is a level's place among them
    is_ordered: ClassVar[bool] = False  # its levels have an order, and y is a level's place in it
    is_timed: ClassVar[bool] = False  # its rows are compared with each other, so a site takes them in one block
    has_causes: ClassVar[bool] = False  # other causes compete with its event
    is_often_zero: ClassVar[bool] = False  # so the rows where it is not may be few, as events may

    name: Label  # a column of the table, or a derived one

    @property
    def columns(self) -> tuple[str, ...]:
        """A row needs a value in each of these."""
        return (self.name,)

    @property
    def values(self) -> tuple[str, ...]:
        """Those of its columns whose values go into sums."""
        return (self.name,)

    def times(self, cells: Cells, codes_of: Callable[[str], tuple[Ints, int]]) -> Times | None:
        """Return when each row was at risk. `codes_of` gives a category's code in each row, and how many it has."""
        return None

    def response(self, cells: Cells) -> Floats:
        """Return what a likelihood gets as y."""
        return cells.numbers(self.name)

    def impossible(self, cells: Cells) -> list[Impossible]:
        return []

    @classmethod
    def possible_mean(cls, mean: float, sd: float) -> float:
        """Return the nearest mean that such an outcome can have. Noise can give an impossible one."""
        return mean


class NumericOutcome(Outcome):
    kind = "number"


class YesOrNo(Outcome):
    """1 for the event and 0 otherwise, or the share of events among a row's trials."""

    kind = "yes/no"
    is_yes_or_no = has_events = True

    def impossible(self, cells: Cells) -> list[Impossible]:
        y = self.response(cells)
        cure = f"Name the event, as in I({self.name} == 2) ~ ..."
        return [Impossible(self.name, (y < 0) | (y > 1), "a value outside 0 to 1", cure)]

    @classmethod
    def possible_mean(cls, mean: float, sd: float) -> float:
        return min(max(mean, 0.01), 0.99)


class Amount(Outcome):
    """A number above zero, such as a cost."""

    kind = "amount"

    def impossible(self, cells: Cells) -> list[Impossible]:
        cure = "Leave such rows out with --where, or use another family"
        return [Impossible(self.name, self.response(cells) <= 0, "a value that is not positive", cure)]

    @classmethod
    def possible_mean(cls, mean: float, sd: float) -> float:
        return max(mean, sd / 100)


class AmountOrNothing(Amount):
    """Such as the cost of a year's claims."""

    kind = "amount or nothing"
    is_often_zero = True

    def impossible(self, cells: Cells) -> list[Impossible]:
        cure = "Mend it, or declare it missing with --na"
        return [Impossible(self.name, self.response(cells) < 0, "a negative amount", cure)]


class EventCount(Amount):
    kind = "count"
    is_count = has_events = True

    def impossible(self, cells: Cells) -> list[Impossible]:
        cure = "Mend it, or declare it missing with --na"
        return [Impossible(self.name, self.response(cells) < 0, "a negative count", cure)]


class OrderedLevel(Outcome):
    """Such as mild, moderate or severe."""

    kind = "ordered level"
    is_ordered = True


class UnorderedLevel(Outcome):
    """Such as the kind of a tumour. The reference level has the place 0."""

    kind = "unordered level"
    is_unordered = True


class TimeToEvent(Outcome):
    """Its y is 0 for a row that is censored, and otherwise the number of the event's cause, from 1."""

    kind = "time to event"
    is_timed = has_events = True

    stop: Label
    start: Label | None = None
    strata: tuple[Label, ...] = Field(default=(), max_length=20)

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.values, *self.strata

    @property
    def values(self) -> tuple[str, ...]:
        return self.name, self.stop, *filter(None, [self.start])

    def times(self, cells: Cells, codes_of: Callable[[str], tuple[Ints, int]]) -> Times:
        strata = np.zeros(len(cells), np.int64)
        for codes, count in map(codes_of, self.strata):  # the parts of a large table must number a stratum alike
            strata = strata * (count + 1) + codes
            if strata.max(initial=0) > _MOST_STRATA:
                strata = np.unique(strata, return_inverse=True)[1]
        if self.start is None:
            return Times(None, with_ties_joined(cells.numbers(self.stop)), strata)
        start, stop = np.split(with_ties_joined(np.append(cells.numbers(self.start), cells.numbers(self.stop))), 2)
        return Times(start, stop, strata)

    def impossible(self, cells: Cells) -> list[Impossible]:
        cure = "Mend it, or leave such rows out with --where"
        stop = cells.numbers(self.stop)
        found = [Impossible(self.stop, stop < 0, "a negative time", cure)]
        if self.start:
            start = cells.numbers(self.start)
            found.append(Impossible(self.start, start < 0, "a negative time", cure))
            found.append(
                Impossible(self.stop, stop <= start * (1 + TOLERANCE), "a stop that is not after its start", cure)
            )
        return found


class PositiveTimeToEvent(TimeToEvent):
    """For a model of the time's logarithm."""

    kind = "positive time to event"

    def impossible(self, cells: Cells) -> list[Impossible]:
        at_once = (cells.numbers(self.stop) == 0) & (self.response(cells) > 0)
        cure = f"Give such events a short time, as in pmax({self.stop}, 0.5)"
        return [*super().impossible(cells), Impossible(self.stop, at_once, "an event at time 0", cure)]


class TimeToFirstCause(TimeToEvent):
    """Its y is 1 for the first cause alone. A row that ends in another one *competes*."""

    kind = "time to the first cause"
    has_causes = True

    def response(self, cells: Cells) -> Floats:
        return np.asarray(cells.numbers(self.name) == 1, np.float64)

    def times(self, cells: Cells, codes_of: Callable[[str], tuple[Ints, int]]) -> Times:
        return replace(super().times(cells, codes_of), competes=cells.numbers(self.name) > 1)


OUTCOMES: dict[str, type[Outcome]] = {
    kind.kind: kind
    for kind in (
        NumericOutcome,
        YesOrNo,
        Amount,
        AmountOrNothing,
        EventCount,
        OrderedLevel,
        UnorderedLevel,
        TimeToEvent,
        PositiveTimeToEvent,
        TimeToFirstCause,
    )
}
SentOutcome = Annotated[Outcome, *sent_by_kind(Outcome, OUTCOMES, "outcome")]


def is_binary(mean: float, sd: float) -> bool:
    """Return whether these are the moments of zeros and ones."""
    return 0 < mean < 1 and math.isclose(sd * sd, mean * (1 - mean), rel_tol=1e-9)
