"""What the totals of follow-up say: how many people there are, and what can be compared within sites."""

from collections.abc import Iterator, Mapping

from silofit_common.statistics.request import Sums
from silofit_common.statistics.survival import FollowUp

# A level that hardly varies within sites: its smaller sides there hold under this share of its pooled smaller side,
SMALL_SHARE = 0.1
FEW_ROWS = 50  # and fewer rows than this


def people_in(sums: Sums) -> int | None:
    """Return the number of people, or None if some site cannot tell whose each row is."""
    people, is_unknown, _ = sums["people"].tolist()
    return None if is_unknown else round(people)


def is_split_among_unknown_people(sums: Sums) -> bool:
    """Return whether some site's follow-up seems to be split into rows, with nothing to tell whose each row is."""
    return bool(sums["people"][2])


def nearly_by_site(request: FollowUp, sums: Sums, rows: int) -> Iterator[str]:
    """Yield the levels that nearly everybody at a site either has or lacks, though many have them and many do not."""
    for (column, level), (having, within) in zip(request.indicators, sums["within_sites"].tolist(), strict=True):
        if within < min(SMALL_SHARE * min(having, rows - having), FEW_ROWS):
            yield f"{column}={level}"


def numbers_nearly_by_site(request: FollowUp, sums: Sums, pooled_squares: Mapping[str, float]) -> Iterator[str]:
    """Yield the numbers that few rows tell apart within a site, though the sites differ much."""
    for name, (squares, differing) in zip(request.numbers, sums["spread_within"].tolist(), strict=True):
        if squares < SMALL_SHARE * pooled_squares[name] and differing < FEW_ROWS:
            yield name
