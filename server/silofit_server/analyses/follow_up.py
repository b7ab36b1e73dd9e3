"""What the totals of follow-up say: how many people there are, and what can be compared within sites."""

from collections.abc import Iterator

from silofit_common.statistics.request import Sums
from silofit_common.statistics.survival import FollowUp

# A level that hardly varies within sites: its smaller sides there hold under this share of its pooled smaller side,
SMALL_SHARE = 0.1
FEW_ROWS = 50  # and fewer rows than this


def people_in(sums: Sums) -> int | None:
    """None if some site cannot tell whose each row is."""
    people, is_unknown, _ = sums["people"].tolist()
    return None if is_unknown else round(people)


def is_split_among_unknown_people(sums: Sums) -> bool:
    """Whether some site's follow-up seems to be split into rows, with nothing to tell whose each row is."""
    return bool(sums["people"][2])


def nearly_by_site(request: FollowUp, sums: Sums, rows: int) -> Iterator[str]:
    """The levels that nearly everybody at a site either has or lacks, though many have them and many do not."""
    for (column, level), (having, within) in zip(request.indicators, sums["within_sites"].tolist(), strict=True):
        if within < min(SMALL_SHARE * min(having, rows - having), FEW_ROWS):
            yield column if level is None else f"{column}={level}"
