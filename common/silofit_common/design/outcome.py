"""The outcome of a model. It knows its columns, the values that it cannot have, and what the guards must count."""

from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.terms import Cells
from silofit_common.fields import Label
from silofit_common.packet import Packet, sent_by_kind


class Impossible(NamedTuple):
    """The rows in which a column has a value that this kind of outcome cannot have."""

    column: str
    rows: Flags
    trouble: str
    cure: str


class Outcome(Packet):
    kind: ClassVar[str]
    is_yes_or_no: ClassVar[bool] = False  # so it may be written in words, and a fit has an AUC
    is_count: ClassVar[bool] = False

    name: Label  # a column of the table, or a derived one

    @property
    def columns(self) -> tuple[str, ...]:
        """A row needs a value in each of these."""
        return (self.name,)

    def response(self, cells: Cells) -> Floats:
        """What a likelihood gets as y."""
        return cells.numbers(self.name)

    def impossible(self, cells: Cells) -> list[Impossible]:
        return []

    def counts(self, cells: Cells) -> dict[str, int]:
        """The sets of people that the outcome sets apart, with their sizes. The guards allow no small one."""
        return {}

    @classmethod
    def possible_mean(cls, mean: float, sd: float) -> float:
        """The nearest mean that such an outcome can have. Noise can give an impossible one."""
        return mean


class NumericOutcome(Outcome):
    kind = "number"


class YesOrNo(Outcome):
    """1 for the event and 0 otherwise, or the share of events among a row's trials."""

    kind = "yes/no"
    is_yes_or_no = True

    def impossible(self, cells: Cells) -> list[Impossible]:
        y = self.response(cells)
        cure = f"Name the event, as in I({self.name} == 2) ~ ..."
        return [Impossible(self.name, (y < 0) | (y > 1), "a value outside 0 to 1", cure)]

    def counts(self, cells: Cells) -> dict[str, int]:
        y = self.response(cells)
        return {"other than 0": int(np.count_nonzero(y > 0)), "other than 1": int(np.count_nonzero(y < 1))}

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


class EventCount(Amount):
    kind = "count"
    is_count = True

    def impossible(self, cells: Cells) -> list[Impossible]:
        cure = "Mend it, or declare it missing with --na"
        return [Impossible(self.name, self.response(cells) < 0, "a negative count", cure)]

    def counts(self, cells: Cells) -> dict[str, int]:
        return {"other than 0": int(np.count_nonzero(self.response(cells) > 0))}


OUTCOMES: dict[str, type[Outcome]] = {kind.kind: kind for kind in (NumericOutcome, YesOrNo, Amount, EventCount)}
SentOutcome = Annotated[Outcome, *sent_by_kind(Outcome, OUTCOMES, "outcome")]
