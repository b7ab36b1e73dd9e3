"""The size rule: every group that is counted or summed holds nobody, or enough people.

A group that is too small here is a doubt. The other sites' people may make it large enough.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from silofit_client.answers.uses import Use
from silofit_client.gate.parts import UsedRows
from silofit_client.gate.policy import Policy
from silofit_client.gate.sets import PeopleSet
from silofit_client.rows.cover import Name
from silofit_common.arrays import Ints
from silofit_common.statistics.screening import POWER

MOST_COUNTED = 10_000  # people with several rows are counted up to this many
MANY_SMALL_LEVELS = 5
NAMED = "(is named)"  # it ends the name of the group that decides whether a level is named


@dataclass(eq=False)
class CountedGroup:
    """A group's people, over all the parts of the table."""

    of: PeopleSet
    count: int = 0
    _people: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, part: PeopleSet, people: Ints | None) -> None:
        need = max(self.of.need, part.need)
        reason = part.reason if part.need > self.of.need else self.of.reason
        self.of = replace(
            part,
            members=part.members[:0].copy(),
            need=need,
            reason=reason,
            only_counts=self.of.only_counts and part.only_counts,
        )
        if people is None:
            self.count += part.size
        elif self.count < MOST_COUNTED:
            self._people = np.union1d(self._people, people[part.members])
            self.count = len(self._people)

    @property
    def is_small(self) -> bool:
        return 0 < self.count < self.of.need and not (self.of.only_counts or self.of.is_tallied)

    @property
    def wants_a_tally(self) -> bool:
        return self.of.is_cell or (self.of.is_tallied and self.count < self.of.need)

    def count_only_new(self, counted: set[int]) -> None:
        """Count no more people than are needed, and none who is `counted` already. Add them to those."""
        if len(self._people):
            new = [person for person in self._people.tolist() if person not in counted][: self.of.need]
            counted.update(new)
            self.count = len(new)

    def share_of(self, need: int) -> tuple[float, float]:
        """What this site adds to a group that needs so many people, and the power of what it could take out again.

        The group must stay large enough when any one site takes its own people out. But a tally is of all the
        people, and for a level's name it is enough that one site names it.
        """
        if self.of.name[-1] == NAMED:
            return float(self.count >= self.of.need), 0.0
        share = min(self.count / need, 1.0)
        return share, 0.0 if self.of.is_tallied else share**POWER


class Census:
    """The groups of one use."""

    def __init__(self, use: Use) -> None:
        self.use = use
        self.groups: dict[Name, CountedGroup] = {}
        self.declared: dict[str, dict[str, None]] = defaultdict(
            dict
        )  # each category's levels that the analysis spells out

    def add(self, sets: Iterable[PeopleSet], used: UsedRows) -> None:
        for each in {each.name: each for each in sets}.values():
            self.groups.setdefault(each.name, CountedGroup(each)).add(each, used.people)
        for name in used.rows.categories:
            self.declared[name] |= dict.fromkeys(
                self.use.level_name(name, label) for label in used.rows.declared_levels(name)
            )

    @property
    def people(self) -> int:
        return next((each.count for each in self.groups.values() if each.of.is_whole), 0)

    def is_too_small_alone(self, policy: Policy) -> bool:
        """Whether it has a small group that can be neither suppressed nor left unnamed."""
        small = (each for name, each in self.groups.items() if each.is_small and name[-1] != NAMED)
        return self.people < policy.min_rows or any(not each.of.hides for each in small)

    def levels(self) -> dict[str, list[CountedGroup]]:
        found = defaultdict(list)
        for each in self.groups.values():
            if each.of.level:
                found[each.of.level[0]].append(each)
        return found

    def close(self, policy: Policy) -> Iterator[str]:
        """Decide which levels this site may name. Yields the reasons to refuse that no other site can lift.

        A level's name leaves the site, so names of people and free text must not become levels. A model's level that is
        too rare to name here must be named by another site, or be declared in the formula.
        """
        self._count_each_person_in_one_cell()
        for category, levels in self.levels().items():
            declared = self.declared[category]
            unknown = [each for each in levels if each.of.name[-1] not in declared]
            cure = "Leave it out, or merge levels with --recode"
            if len(unknown) > policy.max_levels:
                yield f"max_levels = {policy.max_levels}: column '{category}' has too many levels. {cure}"
            if any(len(each.of.level[1]) > policy.max_level_length for each in unknown if each.of.level):
                yield f"max_level_length = {policy.max_level_length}: column '{category}' has a very long level. {cure}"
            small = sum(each.count < policy.min_rows for each in unknown)
            too_many = (
                sum(each.count >= policy.min_level_rows for each in unknown) > policy.max_level_share * self.people
            )
            if too_many and not small:
                yield (
                    f"max_level_share = {policy.max_level_share:.3g}: "
                    f"column '{category}' has too many levels for its rows. {cure}"
                )
            may_be_names = too_many or small >= max(MANY_SMALL_LEVELS, len(levels) / 2)
            need = max(policy.min_level_rows, policy.min_rows if may_be_names else 0)
            for each in levels:
                self._add_naming(each, category, need if each in unknown else policy.min_level_rows, each in unknown)

    def _count_each_person_in_one_cell(self) -> None:
        """A span's people are the total of its cells', so somebody with several events must count only once."""
        counted: dict[Name, set[int]] = defaultdict(set)
        for name, group in self.groups.items():
            if group.of.is_cell:
                group.count_only_new(counted[name[:-1]])

    def declared_names(self) -> list[Name]:
        """The levels that the analysis spells out."""
        return [(self.use.name_of(name), level) for name, levels in self.declared.items() for level in levels]

    def _add_naming(self, level: CountedGroup, category: str, need: int, must_be_named: bool) -> None:
        reason = (
            f"level names: column '{category}' has a level that too few people at any one site have, so it may be "
            "a name. "
            f"If it is none, declare the levels, as in factor({category}, levels = c(...))"
        )
        only_counts = not must_be_named or self.use.selection.describes
        naming = PeopleSet((*level.of.name, NAMED), level.of.members, need, reason, only_counts=only_counts)
        self.groups[naming.name] = CountedGroup(naming, level.count)

    def named_here(self) -> list[Name]:
        """The levels that enough people have at this site."""
        return [name[1:-1] for name, each in self.groups.items() if name[-1] == NAMED and each.count >= each.of.need]
