"""Which levels of a category may be named. A level's name leaves the site, so people's names must not become levels.

A model's level that is too rare to name here must be named by another site, or be declared in the formula.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from silofit_client.rules.inputs import Limits, Name, people_by_code
from silofit_client.rules.size import Census, CountedGroup, Group, IfSmall
from silofit_common.arrays import Ints

MANY_SMALL_LEVELS = 5
_NAMED = "(is named)"


def judge_names(
    census: Census, declared: Mapping[str, Collection[str]], limits: Limits, if_unnamed: IfSmall
) -> Iterator[str]:
    """Add a group for the name of each level, and yield the reasons to refuse that no other site can lift.

    `declared` has the levels of each category that the analysis spells out. Naming those shows nothing of the data.
    """
    by_category: dict[str, dict[str, CountedGroup]] = {}
    for each in census.groups.values():
        if each.of.level:
            by_category.setdefault(each.of.level.category, {})[each.of.level.label] = each
    for category, levels in by_category.items():
        unknown = {label: each for label, each in levels.items() if each.of.name[-1] not in declared[category]}
        cure = "Leave it out, or merge levels with --recode"
        if len(unknown) > limits.max_levels:
            yield f"max_levels = {limits.max_levels}: column '{category}' has too many levels. {cure}"
        if any(len(label) > limits.max_level_length for label in unknown):
            yield f"max_level_length = {limits.max_level_length}: column '{category}' has a very long level. {cure}"
        small = sum(each.count < limits.min_rows for each in unknown.values())
        nameable = sum(each.count >= limits.min_level_rows for each in unknown.values())
        too_many = nameable > limits.max_level_share * census.people
        if too_many and not small:
            rule = f"max_level_share = {limits.max_level_share:.3g}"
            yield f"{rule}: column '{category}' has too many levels for its rows. {cure}"

        may_be_names = too_many or small >= max(MANY_SMALL_LEVELS, len(levels) / 2)
        reason = (
            f"level names: column '{category}' has a level that too few people at any one site have, so it may be "
            f"a name. If it is none, declare the levels, as in factor({category}, levels = c(...))"
        )
        for label, level in levels.items():
            need = max(limits.min_level_rows, limits.min_rows if may_be_names and label in unknown else 0)
            if_small = if_unnamed if label in unknown else IfSmall.NOTHING
            naming = Group((*level.of.name, _NAMED), level.of.members, need, if_small, reason, names_a_level=True)
            census.groups[naming.name] = CountedGroup(of=naming, count=level.count)


def name_of(level: CountedGroup) -> Name:
    """Return the category and the level of such a group, as `named_here` gives them."""
    return level.of.name[1:]


def named_here(census: Census) -> list[Name]:
    """Return the category and the level of each name that enough people have at this site."""
    return [name[1:-1] for name, each in census.groups.items() if each.of.names_a_level and each.count >= each.of.need]


def common_levels(labels: Sequence[str], codes: Ints, person: Ints | None, limits: Limits) -> tuple[str, ...]:
    """Return the levels of a column that may be named whatever the rows of an analysis. A missing cell's code is −1."""
    people = people_by_code(codes + 1, person, len(labels) + 1)[1:]
    need = max(limits.min_rows, limits.min_count)
    common = tuple(label for label, count in zip(labels, people, strict=True) if count >= need)
    fits = len(common) <= limits.max_levels and all(len(label) <= limits.max_level_length for label in common)
    return common if fits else ()
