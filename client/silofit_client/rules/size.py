"""The size rule: every group that is counted or summed holds nobody, or enough people.

A group that is too small at this site is a *doubt*. Under masks, the other sites' people may make it large enough.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from silofit_client.rules.inputs import Limits, Name, People, Stream, people_by_code
from silofit_common.arrays import Flags, Ints

MOST_COUNTED = 10_000  # people with several rows are counted up to this many
FEWEST_BLURRED = 10  # people. The weights of fewer would hide little of a change, and could be searched for
FEW_VALUES = 20  # a number with more different values is no category in disguise


class IfSmall(Enum):
    REFUSE = auto()  # the study does not run
    SUPPRESS = auto()  # the figures that the group `hides` stay at the site
    TALLY = auto()  # the sites learn how many people it has in all, up to its need, and join it with others
    EVEN = auto()  # it is those with one number of rows, so the study must even its clusters
    NOTHING = auto()  # it is no concern here. It is counted because its people may hide another site's


class Level(NamedTuple):
    category: str
    label: str


@dataclass(frozen=True)
class Group:
    """Some of the rows of one block of the stream. The blocks' groups of one name make one group."""

    name: Name
    members: Flags | Ints  # a flag for each row of the block, or the numbers of some rows
    need: int  # it must hold nobody, or this many people
    if_small: IfSmall = IfSmall.REFUSE
    reason: str = ""  # of a refusal: the rule, what is too small, and the cure
    hides: Name = ()
    level: Level | None = None  # if it is the people who have one level
    is_whole: bool = False  # it is all the rows of its analysis
    is_cell: bool = False  # of a curve. The sites join such cells into spans, so all must know of each
    names_a_level: bool = False  # its size decides whether a level's name may leave the site


def small_group(name: Name, members: Flags | Ints, limits: Limits, what: str, matters: bool = True) -> Group:
    """Return a group that needs min_level_rows people. `what` says what is too small, and the cure."""
    need = limits.min_level_rows
    return Group(
        name, members, need, IfSmall.REFUSE if matters else IfSmall.NOTHING, f"min_level_rows = {need}: {what}"
    )


def for_blur(limits: Limits, terms: int) -> Limits:
    """Return the limits of sums with secret weights. With more terms than people, a level's could be solved for."""
    return replace(limits, min_blurred=max(FEWEST_BLURRED, terms))


def summed_group(name: Name, members: Flags | Ints, limits: Limits, what: str, matters: bool = True) -> Group:
    """Return a group that has sums of its own, such as a level. With secret weights it needs more people."""
    group = small_group(name, members, limits, what, matters)
    if limits.min_blurred <= group.need:
        return group
    rule = f"blur: with secret weights, each group needs {FEWEST_BLURRED} people and as many as the model has terms"
    return replace(group, need=limits.min_blurred, reason=f"{rule}, and {what}")


def whole_group(name: Name, members: Flags, limits: Limits, terms: int, scope: str, cure: str) -> Group:
    """Return the group of all the rows of a fit. It needs min_rows people, and min_rows_per_term for each term."""
    need = math.ceil(limits.min_rows_per_term * terms)
    reason = f"min_rows_per_term = {limits.min_rows_per_term:g}: too few people{scope} for the model's terms. {cure}"
    if need <= limits.min_rows:
        need = limits.min_rows
        reason = f"min_rows = {need}: too few people{scope} have usable rows. {cure}"
    return Group(name, members, need, reason=reason)


def exceptions(block: People, limits: Limits) -> Iterator[tuple[float, Flags | Ints, bool]]:
    """Yield each value of a number that has few, the rows that differ from it, and whether it matters if they are few.

    It does for 0 and 1, as with events, and for any value that many people share. A number with many values may have
    few at a smaller site, so some of its rows are still counted, to hide that site's.
    """
    values, mask = block.values, np.asarray(block.weights, bool)
    first = int(mask.argmax())
    start = slice(first, first + 100 * FEW_VALUES)
    early = first + np.flatnonzero(mask[start] & ~np.isnan(values[start]))
    one_each = early if block.person is None else early[np.unique(block.person[early], return_index=True)[1]]
    if len(np.unique(values[one_each])) > FEW_VALUES + 1:
        for value in (0.0, 1.0):
            yield value, early[values[early] != value], False
        return
    present = mask & ~np.isnan(values)
    distinct = np.unique(values[present])
    person = None if block.person is None else block.person[present]
    counts = people_by_code(np.searchsorted(distinct, values[present]), person, max(len(distinct), 1))[: len(distinct)]
    commonest = np.argsort(-counts, kind="stable")[:FEW_VALUES]
    holders = dict(zip((distinct[commonest] + 0.0).tolist(), counts[commonest].tolist(), strict=True))
    for value, count in ({0.0: 0, 1.0: 0} | holders).items():
        yield value, present & (values != value), count >= limits.min_rows or (count > 0 and value in (0, 1))


@dataclass(eq=False)
class Headcount:
    """The different people among some rows of each block."""

    count: int = 0
    people: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, block: People, members: Flags | Ints) -> None:
        if block.person is None:
            self.count += int(np.count_nonzero(members)) if members.dtype == bool else len(members)
        elif self.count < MOST_COUNTED:
            self.people = np.union1d(self.people, block.person[members])
            self.count = len(self.people)


@dataclass(eq=False, kw_only=True)
class CountedGroup(Headcount):
    """A group's people, over all the blocks."""

    of: Group

    @property
    def is_small(self) -> bool:
        return 0 < self.count < self.of.need and self.of.if_small not in (IfSmall.TALLY, IfSmall.NOTHING)

    @property
    def refuses(self) -> bool:
        return self.is_small and self.of.if_small in (IfSmall.REFUSE, IfSmall.EVEN)

    @property
    def wants_a_tally(self) -> bool:
        return self.of.is_cell or (self.of.if_small == IfSmall.TALLY and self.count < self.of.need)

    def share_of(self, need: int) -> tuple[float, float]:
        """Return the share of a need that this site meets, and the share that it could take out of the total again.

        The pooled group must stay large enough when any one site takes its own people out. But a tally is of all the
        people, and for a level's name it is enough that one site may name it.
        """
        if self.of.names_a_level:
            return float(self.count >= self.of.need), 0.0
        share = min(self.count / need, 1.0)
        return share, 0.0 if self.of.if_small == IfSmall.TALLY else share


class Census:
    """All the groups of one analysis's rows."""

    def __init__(self) -> None:
        self.groups: dict[Name, CountedGroup] = {}

    def add(self, block: People, groups: Iterable[Group]) -> None:
        for group in {each.name: each for each in groups}.values():
            counted = self.groups.setdefault(group.name, CountedGroup(of=group))
            counted.add(block, group.members)
            stricter = max(counted.of, group, key=lambda each: (each.if_small != IfSmall.NOTHING, each.need))
            counted.of = replace(stricter, members=group.members[:0].copy())

    def count_each_person_in_one_cell(self) -> None:
        """Count somebody with several events only once, since a span's people are the total of its cells'."""
        counted: dict[Name, set[int]] = {}
        for name, cell in self.groups.items():
            if cell.of.is_cell and len(cell.people):
                earlier = counted.setdefault(name[:-1], set())
                new = [person for person in cell.people.tolist() if person not in earlier][: cell.of.need]
                earlier.update(new)
                cell.count = len(new)

    @property
    def people(self) -> int:
        return next((each.count for each in self.groups.values() if each.of.is_whole), 0)

    def is_too_small_alone(self, limits: Limits) -> bool:
        """Return whether figures for this site alone would rest on too few people."""
        refusing = (each for each in self.groups.values() if each.refuses and not each.of.names_a_level)
        return self.people < limits.min_rows or any(refusing)

    def reason_against_an_own_mean(self, limits: Limits) -> str | None:
        """Judge a site effect. It makes the site a level of the model, which has only this site's people."""
        if not 0 < self.people < limits.min_level_rows:
            return None
        return (
            f"min_level_rows = {limits.min_level_rows}: this site has too few people for an effect or a cluster of its "
            "own. Leave it out with --skip-refusing-sites, or fit without site effects"
        )


@dataclass(frozen=True)
class Crowd:
    """People whom no screening can foresee, such as those whose ids match. No other site's people can add to them."""

    stream: Stream
    too_few: str
    terms: int = 0
    may_be_nobody: bool = False

    def refusal(self, limits: Limits) -> str | None:
        people = Headcount()
        for block in self.stream():
            people.add(block, block.weights != 0)
        if people.count < limits.min_rows_per_term * self.terms:
            return f"min_rows_per_term = {limits.min_rows_per_term:g}: {self.too_few}"
        if people.count < limits.min_rows and (people.count or not self.may_be_nobody):
            return f"min_rows = {limits.min_rows}: {self.too_few}"
        return None
