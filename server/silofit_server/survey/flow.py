"""The pooled counts of the rows that are left out, beside those that each site gives for itself."""

from silofit_common.statistics.survey import Declaration


def with_pooled_flow(
    declared: dict[str, Declaration], totals: dict[str, float]
) -> tuple[dict[str, Declaration], dict[str, int]]:
    """The declarations as the result may show them, and the totals that it may show.

    A total less the sites' own counts is what the other sites keep back. If that is a few people, the smallest count
    that was given is withdrawn, which then hides them.
    """
    few = max(each.min_count for each in declared.values())
    declared = dict(declared)
    shown = {step: round(total) for step, total in totals.items() if total >= few}
    for step, total in shown.items():
        own = {site: count for site, each in declared.items() if (count := _count(each, step))}
        if own and 0 < total - sum(own.values()) < few:
            site = min(own, key=own.__getitem__)
            declared[site] = declared[site].but(excluded=0, dropped=0, missing={}, undefined={}, withdrawn=True)
    return declared, shown


def _count(declared: Declaration, step: str) -> int:
    cause, _, name = step.partition(" ")
    return int(getattr(declared, cause).get(name, 0) if name else getattr(declared, cause))
